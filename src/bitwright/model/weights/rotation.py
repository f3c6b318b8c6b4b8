"""Fold a rotation of the residual stream into all that reads it or writes to it (QuaRot, arXiv 2404.00456).

With an orthogonal Q, the stream x becomes Q x. A matrix that reads the stream becomes W diag(g) Qᵀ, where g is the
weight of the norm in front of it. A matrix that writes to the stream becomes Q W, and every such norm's weight becomes
one. An RMS norm without its weight commutes with Q, so the model computes what it did. But no column of a matrix is far
larger than the rest any more.

Each head of values is rotated too, with the columns of the output projection that read it. That holds in almost any
model, so it is all that is rotated where the stream cannot be.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.model.graph.meta_model import Config, architecture_json
from bitwright.model.graph.provenance import Origin, origin
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import Graph, graph_of, run_without_weights, traceable_model
from bitwright.model.tiny import same_function
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import hadamard, random_signs

_QWEN_PROJECTOR = r"merger(_list\.\d+)?\.linear_fc2"
_IDEFICS_PROJECTOR = r"modality_projection\.proj"
#: The last linear of a tower, whose output takes the place of tokens' embeddings. Text alone cannot show which it is.
_PROJECTORS = {
    "qwen3_vl": _QWEN_PROJECTOR,
    "qwen3_vl_moe": _QWEN_PROJECTOR,
    "qwen3_5": _QWEN_PROJECTOR,
    "qwen3_5_moe": _QWEN_PROJECTOR,
    "idefics3": _IDEFICS_PROJECTOR,
    "smolvlm": _IDEFICS_PROJECTOR,
}
_WIDEST_FACTOR = 64
_PIECE_ELEMENTS = 1 << 22


class Rotation(NamedTuple):
    """What the rotation does to one tensor. Axes are negative, and so count from the last."""

    #: The axis that lies along the stream. None for a norm, whose weight is folded away, and if only heads are rotated.
    axis: int | None
    #: The norm whose weight the tensor takes first.
    norm: str | None = None
    #: What that norm adds to its weight.
    offset: float = 0.0
    #: The axis that lies along the heads of values, which are rotated one by one, and their width.
    heads: tuple[int, int] | None = None

    def applied(self, values: Tensor, load: Callable[[str], Tensor]) -> Tensor:
        """Return the values rotated, in float32, or a norm's neutral weight. `load` reads the norm by its name."""
        if self.axis is None and not self.heads:
            return torch.full_like(values, 1 - self.offset)
        if values.numel() <= _PIECE_ELEMENTS or self.mixes_first_axis(values.dim()):
            return self._applied_at_once(values, load)
        # Each step makes a copy in float32, and the embedding of a large vocabulary would take gigabytes for each.
        rotated = torch.empty_like(values, dtype=torch.float32, memory_format=torch.contiguous_format)
        pieces = math.ceil(values.numel() / _PIECE_ELEMENTS)
        for piece, place in zip(values.chunk(pieces), rotated.chunk(pieces), strict=True):
            place.copy_(self._applied_at_once(piece, load))
        return rotated

    def mixes_first_axis(self, rank: int) -> bool:
        """Return whether a tensor with so many axes must be rotated whole, because its rows are mixed."""
        return self.axis == -rank or (self.heads is not None and self.heads[0] == -rank)

    def transposed(self) -> "Rotation":
        """Return the rotation of the same tensor with its last two axes swapped."""
        return self if self.axis is None else self._replace(axis=-3 - self.axis)

    def from_source_basis(self, H: Tensor) -> Tensor:
        """Return Q H Qᵀ: the Hessian [..., columns, columns] of the matrix's inputs once they are rotated."""
        return self._rotate_both_sides(H, undo=False)

    def to_source_basis(self, H: Tensor) -> Tensor:
        """Return Qᵀ H Q: the Hessian [..., columns, columns] of the matrix's inputs before they were rotated."""
        return self._rotate_both_sides(H, undo=True)

    def _rotate_both_sides(self, H: Tensor, *, undo: bool) -> Tensor:
        """Rotate both sides of H, or undo that. H is returned as it is if the matrix's inputs are not rotated."""
        if self.axis == -1:
            width = H.shape[-1]
        elif self.heads and self.heads[0] == -1:
            width = self.heads[1]
        else:
            return H
        for _side in range(2):
            H = rotate(H.mT.unflatten(-1, (-1, width)), undo=undo).flatten(-2)
        return H

    def _applied_at_once(self, values: Tensor, load: Callable[[str], Tensor]) -> Tensor:
        values = values.float()
        if self.axis is not None:
            along = values.movedim(self.axis, -1)
            if self.norm:
                along = along * (load(self.norm).float() + self.offset)
            values = rotate(along).movedim(-1, self.axis)
        if self.heads:
            axis, width = self.heads
            values = rotate(values.movedim(axis, -1).unflatten(-1, (-1, width))).flatten(-2).movedim(-1, axis)
        return values.contiguous()


#: Stands for the rotation of a matrix that has none. It leaves a Hessian as it is.
UNROTATED = Rotation(None)


class ResidualRotation(Transform):
    """The transform of `--rotate`.

    It rotates the source's stored tensors before they are assembled into weights, so it must be the first transform.
    """

    def __init__(self, rotations: Mapping[str, Rotation]) -> None:
        #: By the name of each stored tensor that changes.
        self.rotations = rotations
        #: Whether the stream is rotated, and not only the heads of values.
        self.has_stream = any(rotation.axis is not None for rotation in rotations.values())
        self.name = "rotated" if self.has_stream else "rotated heads"
        #: The last tensor that had to be rotated whole, which is kept for the next slice of its rows.
        self._last_whole: tuple[str, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidualRotation, (self.rotations,)

    def changes(self, weight: Weight) -> bool:
        """Return whether the weight reads the stream, writes to it, or is a norm that is folded away."""
        return weight.sources[0] in self.rotations

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        """Return a slice of the rotated weight."""
        return before.gather(weight, part, partial(self.load_stored, before))

    def apply_on_device(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        """Rotate each stored tensor on the CPU, and assemble the weight on the device."""
        return before.gather(weight, part, lambda name, rows: self.load_stored(before, name, rows).to(before.device))

    def load_stored(self, before: Weights, name: str, part: slice = slice(None)) -> Tensor:
        """Return one of the source's stored tensors rotated, or a slice of its first axis."""
        assert not before.transforms, "the rotation reads stored tensors, so it would skip an earlier transform"
        source = before.source
        rotation = self.rotations[name]
        if not rotation.mixes_first_axis(len(source.tensors[name].shape)):
            return rotation.applied(source.load(name, part), source.load)
        whole = self._last_whole
        if whole is None or whole[0] != name:
            whole = name, rotation.applied(source.load(name), source.load)
            self._last_whole = whole
        return whole[1][part].clone()


def rotation_of(weights: Weights, weight: Weight) -> Rotation:
    """Return how one of these weights is rotated, in terms of its own axes and not those of its stored tensor."""
    transform = weights.find(ResidualRotation)
    if not transform or not transform.changes(weight):
        return UNROTATED
    rotation = transform.rotations[weight.sources[0]]
    return rotation.transposed() if weight.transposed else rotation


def rotate(x: Tensor, *, undo: bool = False) -> Tensor:
    """Apply Q along the last axis, or Qᵀ with `undo`. Q flips random signs, and then takes a Hadamard transform."""
    signs = random_signs(x.shape[-1]).to(x.device)
    return hadamard_transform(x) * signs if undo else hadamard_transform(x * signs)


def hadamard_transform(x: Tensor) -> Tensor:
    """Multiply the last axis by a Kronecker product of two mixing matrices, which costs little at any width.

    The product is orthogonal and symmetric, so the transform is its own inverse.
    """
    inner = math.gcd(x.shape[-1], _WIDEST_FACTOR)
    outer = x.shape[-1] // inner
    blocks = x.reshape(-1, inner) @ hadamard(inner).to(x.device)
    mixed: Tensor = _mixing_matrix(outer).to(x.device) @ blocks.view(-1, outer, inner)
    return mixed.view(x.shape)


@lru_cache(maxsize=4)
def _mixing_matrix(size: int) -> Tensor:
    """Return the orthonormal Hadamard matrix if the size is a power of two, and Hartley's matrix otherwise."""
    if size.bit_count() == 1:
        return hadamard(size)
    angles = torch.outer(torch.arange(size), torch.arange(size)).remainder(size).double() * (2 * math.pi / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def why_not(inventory: Inventory) -> str | None:
    """Return what rules out rotating the stream, as far as can be seen without running a tiny model."""
    if inventory.tied:
        return "its head is tied to its embedding, and only the head may take the last norm's weight"
    if any(weight.role is Role.MTP for weight in inventory.weights.values()):
        return "its multi-token-prediction block, which --drop-mtp leaves out, shares its head under another norm"
    has_towers = any(weight.role in TOWERS for weight in inventory.weights.values())
    if has_towers and inventory.graph.model_type not in _PROJECTORS:
        return "it is not known where its towers write to the residual stream"
    if _stream_rotations(architecture_json(inventory.config), 0.0) is None:
        return "a norm has a bias, or lies on the way to the residual stream"
    return None


def widest_rotation(inventory: Inventory) -> tuple[ResidualRotation, str | None]:
    """Return the rotation of the stream and the heads or, with the reason, that of the heads alone, which may be empty.

    Either is first proven on a tiny model of the same kind.
    """
    reason = why_not(inventory)
    if not reason:
        proven = _proven_rotations(architecture_json(inventory.config))
        stored = proven and _by_stored_tensor(inventory, proven | _projector_rotations(inventory.graph))
        if stored:
            return ResidualRotation(stored), None
        reason = "a shrunken copy of it computes something else once it is rotated"
        if proven:
            reason = "some of its floats are rearranged as they are loaded"
    return heads_rotation(inventory), reason


def heads_rotation(inventory: Inventory) -> ResidualRotation:
    """Return the rotation of the heads of values alone. It changes nothing in a model that does not allow it."""
    return ResidualRotation(_by_stored_tensor(inventory, _proven_heads(architecture_json(inventory.config))))


def _by_stored_tensor(inventory: Inventory, by_parameter: Mapping[str, Rotation]) -> dict[str, Rotation]:
    """Return the same rotations by stored tensor, or none if a float that they change is rearranged on loading."""
    by_stored_tensor: dict[str, Rotation] = {}
    for weight in inventory.weights.values():
        if weight.role is Role.MTP or not weight.fills or weight.fills[0] not in by_parameter:
            continue
        if weight.fills[0] in inventory.conversions and not weight.quantizable:
            return {}
        rotation = by_parameter[weight.fills[0]]
        if rotation.norm:
            rotation = rotation._replace(norm=inventory.filling[rotation.norm][0].sources[0])
        if weight.transposed:
            rotation = rotation.transposed()
        by_stored_tensor |= dict.fromkeys(weight.sources, rotation)
    return by_stored_tensor


def _projector_rotations(graph: Graph) -> dict[str, Rotation]:
    """Return the rotations of the linears through which a tower writes to the stream."""
    if graph.model_type not in _PROJECTORS:
        return {}
    pattern = rf"{_PROJECTORS[graph.model_type]}\.(?P<kind>weight|bias)$"
    rotations = {}
    for name in graph.shapes:
        if found := re.search(pattern, name):
            rotations[name] = Rotation(-2 if found["kind"] == "weight" else -1)
    return rotations


@lru_cache(maxsize=4)
def _proven_rotations(architecture: str) -> dict[str, Rotation] | None:
    """Return, by parameter, the first variant of the rotations that leaves a tiny model's function as it is.

    There are variants because some norms add one to their weight, and a gate on the attention's output rules out
    rotating its heads.
    """
    for rotate_heads, offset in ((True, 0.0), (False, 0.0), (False, 1.0)):
        rotations_of = partial(_parameter_rotations, rotate_heads=rotate_heads, offset=offset)
        if same_function(json.loads(architecture), partial(_rotated_parameters, rotations_of)):
            return rotations_of(json.loads(architecture))
    return None


@lru_cache(maxsize=4)
def _proven_heads(architecture: str) -> dict[str, Rotation]:
    """Return, by parameter, the rotations of the heads alone if they leave a tiny model's function as it is."""
    rotations = _head_rotations(json.loads(architecture))
    is_same = rotations and same_function(json.loads(architecture), partial(_rotated_parameters, _head_rotations))
    return rotations if is_same else {}


def _rotated_parameters(
    rotations_of: Callable[[Config], dict[str, Rotation]], config: Config, load: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Return the new values of the parameters of a tiny model, which `load` reads."""
    transposed = set()
    for experts in graph_of(config).experts.values():
        if experts.transposed:
            transposed |= {experts.up, experts.down}
    rotated = {}
    for name, rotation in rotations_of(config).items():
        oriented = rotation.transposed() if name in transposed else rotation
        rotated[name] = oriented.applied(load(name), load)
    return rotated


def _parameter_rotations(config: Config, *, rotate_heads: bool, offset: float) -> dict[str, Rotation]:
    """Return the rotations of the stream, by parameter, and with `rotate_heads` those of the heads of values too."""
    rotations = dict(_stream_rotations(architecture_json(config), offset) or {})
    for name, of_heads in _head_rotations(config).items() if rotate_heads else ():
        rotations[name] = rotations.get(name, of_heads)._replace(heads=of_heads.heads)
    return rotations


def _head_rotations(config: Config) -> dict[str, Rotation]:
    """Return the rotations of each value projection's heads, of its bias, and of the output projection's columns."""
    graph = graph_of(config)
    shapes = graph.shapes
    rotations = {}
    for v_proj in [name for name in graph.linears if name.endswith(".v_proj.weight")]:
        o_proj = v_proj.replace("v_proj", "o_proj")
        width = shapes[v_proj][0] // (count(config, "num_key_value_heads", "num_attention_heads") or 1)
        if o_proj not in graph.linears or not width or shapes[v_proj][0] % width or shapes[o_proj][1] % width:
            continue
        rotations[v_proj] = Rotation(None, heads=(-2, width))
        rotations[o_proj] = Rotation(None, heads=(-1, width))
        if _bias_of(v_proj) in shapes:
            rotations[_bias_of(v_proj)] = Rotation(None, heads=(-1, width))
    return rotations


@lru_cache(maxsize=16)
def _stream_rotations(architecture: str, offset: float) -> dict[str, Rotation] | None:
    """Return the rotations of the parameters around the stream, or None if a reader has more than one vector before it.

    The stream is whatever comes from the embedding through no matrix.
    """
    config = json.loads(architecture)
    graph = graph_of(config)
    hidden = graph.shapes[graph.embedding][1]
    inputs = _input_origins(config, graph)
    readers = {name: origins for name, origins in inputs.items() if graph.embedding in origins}
    writers = [name for name in readers.get(graph.head, ()) if name in inputs and name not in readers]
    biases = {_bias_of(name) for name in (*writers, *readers)} & graph.shapes.keys()

    rotations = {graph.embedding: Rotation(-1)}
    for name in writers:
        if graph.shapes[name][-2] == hidden:
            rotations[name] = Rotation(-2)
    for name in biases:
        if name.removesuffix("bias") + "weight" in rotations:
            rotations[name] = Rotation(-1)
    for experts in graph.experts.values():
        rotations[experts.down] = Rotation(-2)
        if experts.biased:
            rotations[f"{experts.down}_bias"] = Rotation(-1)
    for name, origins in readers.items():
        norms = [other for other in origins if graph.shapes.get(other) == (hidden,) and other not in biases]
        if len(norms) > 1:
            return None
        norm = norms[0] if norms else None
        rotations[name] = Rotation(-1, norm, offset)
        if norm:
            rotations[norm] = Rotation(None, offset=offset)
    return rotations


def _input_origins(config: Config, graph: Graph) -> dict[str, Origin]:
    """Trace the model, and return the parameters that each linear's input came from, and each stack of experts'."""
    model = traceable_model(config)
    inputs: dict[str, Origin] = {}

    def note(name: str, _module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        first_argument = next(iter((*args, *kwargs.values())))
        inputs[name] = origin(first_argument)

    for experts in graph.experts.values():
        model.get_submodule(experts.module).register_forward_pre_hook(partial(note, experts.up), with_kwargs=True)
    _, tracer = run_without_weights(model, use_cache=False)
    return inputs | tracer.inputs


def _bias_of(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"
