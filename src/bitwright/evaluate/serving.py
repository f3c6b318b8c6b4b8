"""Make a model round its activations and its cache as the runtime of its checkpoint would."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from torch import Tensor

from bitwright.codecs.activations import FP8_CACHE, Activations
from bitwright.evaluate.plain import round_to_nearest
from bitwright.evaluate.runtimes import LLAMA_CPP, VLLM
from bitwright.formats.read.model import Artifact
from bitwright.model.graph.cache import cache_layers
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Hook
from bitwright.model.run.hooks import CacheHooks, hooked
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis


def round_as_served(
    model: BlockModel, artifact: Artifact, inventory: Inventory | None = None, *, cache: bool = True
) -> None:
    """From now on, round the model's activations and its cache as the artifact declares.

    Give the artifact's `inventory` if the model has other weights than the artifact's. An expert's gate and up read
    one tensor, which is rounded as its gate has it.
    """
    inputs: dict[str, Hook] = {}
    caches: dict[str, CacheHooks] = {}
    scales = artifact.cache_scales() if cache else {}
    for weight, *_ in (inventory or model.inventory).filling.values():
        loaders = [artifact.entries[name].inputs for name in weight.sources]
        stated = [load() for load in loaders if load]
        if len(stated) == len(weight.sources) and weight.fills[0] in model.graph.used | {model.graph.head}:
            inputs |= dict.fromkeys(weight.fills, partial(_rounded, stated))
        attention = weight.sources[0].rsplit(".", 2)[0]
        if weight.quantizable and attention in scales:
            keys, values = (replace(FP8_CACHE, scale=scale) for scale in scales.pop(attention))
            caches[weight.fills[0]] = keys, values
    hooked(model, inputs, caches)


def imitating_arithmetic(model: BlockModel, *, wide_blocks: bool) -> ExitStack:
    """Round each matrix's inputs to 8 bits until the result is closed, to learn how much a runtime's arithmetic costs.

    llama.cpp does so in blocks of 32 or, for K-quants and IQ types, in `wide_blocks` of 256. Other runtimes compute in
    16 bits, which loses less than blocks of 32 do.
    """
    blocks = {
        weight: 256 if wide_blocks and weight.shape[-1] % 256 == 0 else 32
        for weight in model.inventory.weights.values()
        if weight.quantizable
    }
    return rounding_inputs(model, blocks, {})


def rounding_inputs(model: BlockModel, blocks: Mapping[Weight, int], bases: Mapping[Weight, Basis | None]) -> ExitStack:
    """Round these weights' inputs to 8 bits, in these blocks and bases, until the result is closed."""
    rounded_already = {name for experts in model.experts.values() for name in experts.taps}
    hooks: dict[str, Hook] = {}
    for weight, block in blocks.items():
        for name in model.inventory.parameters_of(weight):
            if name in model.graph.used | {model.graph.head} and name not in rounded_already:
                hooks[name] = partial(_rounded_in_basis, Activations("int8", group=block), bases.get(weight))
    return hooked(model, hooks, {})


def _rounded_in_basis(rounding: Activations, basis: Basis | None, x: Tensor, _expert: int | None) -> Tensor:
    return basis.backward(rounding(basis.forward(x))) if basis else rounding(x)


def quantize_cache(model: BlockModel, runtime: str, bits: int, group: int) -> None:
    """From now on, round keys and values as a runtime does whose KV cache has so many bits."""
    rounding: Callable[[Tensor], Tensor] = FP8_CACHE
    if runtime == LLAMA_CPP:
        rounding = Activations("int8", group=group) if bits == 8 else _as_q4_0
    elif runtime != VLLM:
        rounding = partial(round_to_nearest, bits=bits, group=group)
    layers = cache_layers(model.inventory)
    # Each attention that caches keys and values is named by one of its matrices.
    matrices: dict[int, str] = {}
    for weight in model.inventory.weights.values():
        attends = weight.quantizable and weight.role is Role.ATTENTION
        if attends and weight.layer is not None and layers[weight.layer].per_token:
            matrices.setdefault(weight.layer, weight.fills[0])
    hooked(model, {}, dict.fromkeys(matrices.values(), (rounding, rounding)))


def _as_q4_0(x: Tensor) -> Tensor:
    """Round as llama.cpp's Q4_0 does: in each block of 32, the value of the largest magnitude becomes −8 steps."""
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    rounded: Tensor = (blocks / step).nan_to_num_().round_().clamp_(-8, 7).mul_(step)
    return rounded.flatten(-2)


def _rounded(stated: Sequence[Activations], x: Tensor, expert: int | None) -> Tensor:
    """Round a linear's input as its checkpoint states. Experts may have a statement or a scale each."""
    rounding = stated[expert or 0] if len(stated) > 1 else stated[0]
    if expert is not None and rounding.scale is not None and rounding.scale.numel() > 1:
        rounding = replace(rounding, scale=rounding.scale[expert].flatten()[:1])
    return rounding(x)
