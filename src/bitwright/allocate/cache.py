"""Share a machine's memory between the weights, the KV cache and the runtime's buffers."""

import math
import sys
from dataclasses import replace
from typing import NamedTuple

from bitwright.allocate.axquant.schema import KvCache, KvLayer
from bitwright.allocate.plan import MemoryPlan
from bitwright.formats.base import Format
from bitwright.formats.memory import CachePrecision, RuntimeMemory
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory

DEFAULT_CONTEXT = 8192

#: For each width of the cache, a share of the memory and a bpw. The cache keeps that width while it takes at most that
#: share, or while it leaves the weights at least that bpw.
KEPT_WHILE = {16: (0.15, 6.0), 8: (0.35, 3.5), 4: (1.0, 0.0)}
#: A prompt is read in smaller batches where the buffers would take more of the memory than this.
BUFFER_SHARE = 0.1

_REASONS = {
    "full": "keys and values, at the runtime's one setting for all layers",
    "sliding": "keys and values of a sliding layer, at the runtime's one setting for all layers",
    "latent": "a latent cache, which is compressed already",
    "recurrent": "nothing in it grows with the context",
}


class Setup(NamedTuple):
    """One way to start the runtime, and the bytes that it then needs beside the weights."""

    precision: CachePrecision
    batch: int
    cache: int
    buffers: int

    @property
    def nbytes(self) -> int:
        return self.cache + self.buffers


def context_to_fit(target: Format, asked: int | None, default: int) -> int:
    """Return the context for `--fit`: the one asked for, or else `default` within the limits of model and runtime."""
    if asked:
        target.check_context(asked)
        return asked
    return target.default_context(target.inventory.longest(default))


def weight_budget(target: Format, memory: int, context: int, smallest: int) -> int:
    """Return the bytes of `memory` that the weights may take: below `smallest` only if every set-up leaves less."""
    return memory - first_sound_setup(target, memory, context, smallest, target.parameters).nbytes


def first_sound_setup(target: Format, memory: int, context: int, smallest: int, parameters: int) -> Setup:
    """Return the most exact set-up that leaves enough for so many `parameters`, which take at least `smallest`."""
    runtime = target.runtime_memory()
    setups = _setups(runtime, target.inventory, context)
    for setup in setups:
        room = memory - setup.nbytes
        cache_share, ample_bpw = KEPT_WHILE[setup.precision.bits]
        buffers_are_fine = setup.buffers <= BUFFER_SHARE * memory or setup.batch == runtime.batches[-1]
        cache_is_cheap = setup.cache <= cache_share * memory or 8 * room >= ample_bpw * parameters
        cache_is_fine = cache_is_cheap or setup.precision == runtime.precisions[-1]
        if room >= smallest and buffers_are_fine and cache_is_fine:
            return setup
    return setups[-1]


def plan_memory(target: Format, memory: int, context: int, weights: int) -> tuple[MemoryPlan, KvCache]:
    """Plan the most exact cache, and then the largest batch, that weights of so many bytes leave room for."""
    runtime = target.runtime_memory()
    setups = _setups(runtime, target.inventory, context)
    setup = next((setup for setup in setups if weights + setup.nbytes <= memory), setups[-1])
    precision = setup.precision
    command = None
    if runtime.command:
        command = f"{runtime.command.format(context=context, batch=setup.batch)} {precision.flags}".strip()
    memory_plan = MemoryPlan(
        fit_bytes=memory,
        context=context,
        cache_bytes=setup.cache,
        buffer_bytes=setup.buffers,
        runtime=runtime.name,
        command=command,
    )
    layers = [
        KvLayer(
            layer_index=index,
            bits=precision.bits if layer.per_token else 16,
            group_size=precision.group,
            reason=_REASONS[layer.kind],
        )
        for index, layer in enumerate(runtime.layers)
    ]
    cache_plan = KvCache(
        allocation_basis="architecture-prior",
        default_bits=precision.bits,
        default_group_size=precision.group,
        warnings=_warnings(runtime, target.inventory, setup, context, fits=weights + setup.nbytes <= memory),
        layers=layers,
    )
    return memory_plan, cache_plan


def _warnings(runtime: RuntimeMemory, inventory: Inventory, setup: Setup, context: int, *, fits: bool) -> list[str]:
    """List what the user should know about a set-up, above all what its figures leave out."""
    warnings = []
    if not fits:
        warnings.append("That does not fit.")
    if setup.precision.bits < 16:
        warnings.append("The quantized cache adds a loss, which only the measured KL includes.")
    if not setup.cache:
        warnings.append("The cache of this type of model is unknown, and is not counted.")
    positions = inventory.longest(context)
    if positions < context:
        warnings.append(f"The model's config gives it only {positions:,} positions.")
    if inventory.has_towers:
        warnings.append("What the towers need to read images or audio is not counted.")
    if runtime.advice:
        warnings.append(runtime.advice)
    return warnings


def _setups(runtime: RuntimeMemory, inventory: Inventory, context: int) -> list[Setup]:
    """List the ways to start the runtime: the most exact cache first, and for each cache the largest batch first."""
    setups = []
    for precision in runtime.precisions:
        for batch in runtime.batches:
            cache = _cache_bytes(runtime, context, batch, precision)
            buffers = _buffer_bytes(runtime, inventory, context, batch)
            setups.append(Setup(precision, batch, cache, buffers))
    return setups


def _cache_bytes(runtime: RuntimeMemory, context: int, batch: int, precision: CachePrecision) -> int:
    """Return the bytes of one sequence's cache."""
    total = 0
    for layer in runtime.layers:
        # A sliding layer holds the batch that is being read as well as its window.
        window = layer.window and _allocated(runtime, layer.window + batch)
        total += replace(layer, window=window).nbytes(_allocated(runtime, context), precision.stored)
    return total


def _buffer_bytes(runtime: RuntimeMemory, inventory: Inventory, context: int, batch: int) -> int:
    """Estimate a batch's logits, activations, mask and scores, and one layer's cache as it is decoded or grown."""
    widest = 0
    for weight in inventory.weights.values():
        if weight.quantizable and weight.layer is not None:
            active_matrices = inventory.top_k if weight.stacked else 1
            widest = max(widest, max(weight.shape[-2:]) * active_matrices)
    activations = 4 * (inventory.vocabulary + 4 * widest + 8 * inventory.hidden)

    tokens = _allocated(runtime, context)
    value_bits = runtime.precisions[0].stored
    heads = count(inventory.config, "num_attention_heads", "n_head", "n_heads") or 1
    score_bytes = 2 * heads * int(value_bits) // 8 if runtime.holds_scores else 0
    attention = tokens * (6 + score_bytes)

    largest_layer = max(layer.nbytes(tokens, value_bits) for layer in runtime.layers)
    return min(batch, context) * (activations + attention) + largest_layer


def _allocated(runtime: RuntimeMemory, tokens: int) -> int:
    """Round a number of tokens up to the step in which the runtime allocates its cache."""
    return math.ceil(tokens / runtime.step) * runtime.step


def usual_memory(target: Format) -> MemoryPlan:
    """Return what the runtime needs beside the weights, when it is started with its defaults."""
    return plan_memory(target, sys.maxsize, context_to_fit(target, None, DEFAULT_CONTEXT), 0)[0]
