"""A rotation of the residual stream, folded into all that reads it or writes to it (QuaRot, arXiv 2404.00456).

An RMS norm without its weight does not notice a rotation. So each norm's weight goes into the matrices that read its
output, and then the model computes what it did. But no column of a matrix is far larger than the rest any more.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import Config, architecture_of
from bitwright.model.graph.provenance import Origin, origin
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import Graph, graph_of, run_without_weights, traceable_model
from bitwright.model.tiny import same_function
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import hadamard, random_signs

#: The last linear of a tower, whose output takes the place of tokens' embeddings. Text alone cannot show which it is.
_QWEN = r"merger(_list\.\d+)?\.linear_fc2"
_PROJECTORS = dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN)
_PROJECTORS |= dict.fromkeys(("idefics3", "smolvlm"), r"modality_projection\.proj")
_WIDEST_FACTOR = 64
_PIECE_ELEMENTS = 1 << 22


class Rotation(NamedTuple):
    """What becomes of one parameter. Axes count from the last."""

    #: The axis that lies along the stream. None for a norm, whose weight is folded away.
    axis: int | None
    #: The norm whose weight it takes first, and what a norm adds to its weight.
    norm: str | None = None
    offset: float = 0.0
    #: The axis that lies along the heads of values, which are rotated one by one, and their width.
    heads: tuple[int, int] | None = None

    def applied(self, values: Tensor, load: Callable[[str], Tensor]) -> Tensor:
        if self.axis is None and not self.heads:
            return torch.full_like(values, 1 - self.offset)
        if values.numel() <= _PIECE_ELEMENTS or self.mixes_first_axis(values.dim()):
            return self._applied_at_once(values, load)
        # Each step makes a copy in float32, and a table of a large vocabulary would take gigabytes for each.
        turned = torch.empty_like(values, dtype=torch.float32, memory_format=torch.contiguous_format)
        pieces = -(-values.numel() // _PIECE_ELEMENTS)
        for piece, place in zip(values.chunk(pieces), turned.chunk(pieces), strict=True):
            place.copy_(self._applied_at_once(piece, load))
        return turned

    def mixes_first_axis(self, rank: int) -> bool:
        """Whether a tensor with so many axes must be turned whole, because its rows are mixed with each other."""
        return self.axis == -rank or (self.heads is not None and self.heads[0] == -rank)

    def _applied_at_once(self, values: Tensor, load: Callable[[str], Tensor]) -> Tensor:
        values = values.float()
        if self.axis is not None:
            along = values.movedim(self.axis, -1)
            along = along * (load(self.norm).float() + self.offset) if self.norm else along
            values = rotate(along).movedim(-1, self.axis)
        if self.heads:
            axis, width = self.heads
            values = rotate(values.movedim(axis, -1).unflatten(-1, (-1, width))).flatten(-2).movedim(-1, axis)
        return values.contiguous()

    def transposed(self) -> "Rotation":
        return self._replace(axis=self.axis and -3 - self.axis)

    def hessian(self, H: Tensor, *, undo: bool = False) -> Tensor:
        """H [..., columns, columns] of the matrix's inputs, as the turn makes it or as it was before."""
        width = H.shape[-1] if self.axis == -1 else self.heads[1] if self.heads and self.heads[0] == -1 else 0
        for _ in range(2 if width else 0):
            H = rotate(H.mT.unflatten(-1, (-1, width)), undo=undo).flatten(-2)
        return H


UNTURNED = Rotation(None)


def turn_of(weight: Weight, stored: Mapping[str, Rotation]) -> Rotation:
    """With the weight's own axes."""
    turn = stored.get(weight.sources[0], UNTURNED)
    return turn.transposed() if weight.transposed else turn


def rotate(x: Tensor, *, undo: bool = False) -> Tensor:
    """Along the last axis: random signs, then a Kronecker product of flat matrices, which costs little at any width."""
    signs = random_signs(x.shape[-1]).to(x.device)
    return _spread(x) * signs if undo else _spread(x * signs)


def _spread(x: Tensor) -> Tensor:
    """It is its own inverse."""
    inner = math.gcd(x.shape[-1], _WIDEST_FACTOR)
    blocks = x.reshape(-1, inner) @ hadamard(inner).to(x.device)
    spread: Tensor = _flat(x.shape[-1] // inner).to(x.device) @ blocks.view(-1, x.shape[-1] // inner, inner)
    return spread.view(x.shape)


@lru_cache(maxsize=4)
def _flat(size: int) -> Tensor:
    """Hadamard's matrix or, where there is none of Sylvester's, Hartley's."""
    if not size & (size - 1):
        return hadamard(size)
    angles = torch.outer(torch.arange(size), torch.arange(size)).remainder(size).double() * (2 * math.pi / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).float()


def why_not(inventory: Inventory) -> str | None:
    """What rules the rotation out, as far as can be seen without the twin."""
    graph, roles = inventory.graph, {weight.role for weight in inventory.weights.values()}
    if inventory.tied:
        return "its head is tied to its embedding, and only the head may take the last norm's weight"
    if roles & {*TOWERS} and graph.model_type not in _PROJECTORS:
        return "it is not known where its towers write to the residual stream"
    if _traced(_settings(inventory.config), 0.0) is None:
        return "a norm has a bias, or lies on the way to the residual stream"
    return None


def stored_rotations(inventory: Inventory) -> dict[str, Rotation]:
    """By the name of each stored tensor that changes. They are first proven on a shrunken twin of the model."""
    graph, reason = inventory.graph, why_not(inventory)
    turns = None if reason else _proven(_settings(inventory.config))
    if turns is None:
        reason = reason or "a shrunken copy of it computes something else once it is rotated"
        raise BitwrightError(f"This {graph.model_type} model cannot be rotated: {reason}. Drop --rotate.")
    turns, found = turns | dict(_projectors(graph)), dict[str, Rotation]()
    for weight in inventory.weights.values():
        if weight.role is not Role.MTP and weight.fills and (turn := turns.get(weight.fills[0])):
            if weight.fills[0] in inventory.conversions and not weight.quantizable:
                raise BitwrightError(
                    f"{weight.name} is rearranged as it is loaded, and cannot be rotated. Drop --rotate."
                )
            turn = turn._replace(norm=turn.norm and inventory.filling[turn.norm][0].sources[0])
            found |= dict.fromkeys(weight.sources, turn.transposed() if weight.transposed else turn)
    return found


def _settings(config: Config) -> str:
    return json.dumps(architecture_of(config), sort_keys=True)


def _projectors(graph: Graph) -> Iterator[tuple[str, Rotation]]:
    for name in graph.shapes if graph.model_type in _PROJECTORS else ():
        if found := re.search(rf"{_PROJECTORS[graph.model_type]}\.(?P<kind>weight|bias)$", name):
            yield name, Rotation(-2 if found["kind"] == "weight" else -1)


@lru_cache(maxsize=4)
def _proven(settings: str) -> dict[str, Rotation] | None:
    """Some norms add one to their weight, and a gate on the attention's output rules out turning its heads."""
    for heads, offset in ((True, 0.0), (False, 0.0), (False, 1.0)):
        if same_function(json.loads(settings), partial(_changes, heads, offset)):
            return _turns(json.loads(settings), heads, offset)
    return None


def _changes(heads: bool, offset: float, twin: Config, load: Callable[[str], Tensor]) -> dict[str, Tensor]:
    graph = graph_of(twin)
    swapped = {name for own in graph.experts.values() if own.transposed for name in (own.up, own.down)}
    turns = {name: own.transposed() if name in swapped else own for name, own in _turns(twin, heads, offset).items()}
    return {name: turn.applied(load(name), load) for name, turn in turns.items()}


def _turns(config: Config, heads: bool, offset: float) -> dict[str, Rotation]:
    turns, graph = dict(_traced(_settings(config), offset) or {}), graph_of(config)
    for name in [name for name in turns if heads and name.endswith(".v_proj.weight")]:
        output, bias = name.replace("v_proj", "o_proj"), name.removesuffix("weight") + "bias"
        width = graph.shapes[name][0] // (count(config, "num_key_value_heads", "num_attention_heads") or 1)
        if output in turns and width and not graph.shapes[name][0] % width and not graph.shapes[output][1] % width:
            turns |= {name: turns[name]._replace(heads=(-2, width)), output: turns[output]._replace(heads=(-1, width))}
            turns |= {bias: Rotation(None, heads=(-1, width))} if bias in graph.shapes else {}
    return turns


@lru_cache(maxsize=16)
def _traced(settings: str, offset: float) -> dict[str, Rotation] | None:
    """The stream is whatever comes from the embedding through no matrix. None unless each reader has one plain norm."""
    config = json.loads(settings)
    model, graph, inputs = traceable_model(config), graph_of(config), dict[str, Origin]()
    hidden = graph.shapes[graph.embedding][1]

    def note(name: str, _module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        inputs[name] = origin(next(iter((*args, *kwargs.values()))))

    for experts in graph.experts.values():
        model.get_submodule(experts.module).register_forward_pre_hook(partial(note, experts.up), with_kwargs=True)
    inputs |= run_without_weights(model, use_cache=False)[1].inputs
    readers = {name: found for name, found in inputs.items() if graph.embedding in found}
    writers = [name for name in readers.get(graph.head, ()) if name in inputs and name not in readers]
    biases = {name.removesuffix("weight") + "bias" for name in (*writers, *readers)} & graph.shapes.keys()
    turns = {graph.embedding: Rotation(-1)} | {
        name: Rotation(-2) for name in writers if graph.shapes[name][-2] == hidden
    }
    turns |= {name: Rotation(-1) for name in biases if name.removesuffix("bias") + "weight" in turns}
    for experts in graph.experts.values():
        turns |= {experts.down: Rotation(-2)} | ({f"{experts.down}_bias": Rotation(-1)} if experts.biased else {})
    for name, found in readers.items():
        norms = [own for own in found if graph.shapes.get(own) == (hidden,) and own not in biases]
        if len(norms) > 1:
            return None
        turns |= {name: Rotation(-1, next(iter(norms), None), offset)} | dict.fromkeys(
            norms, Rotation(None, offset=offset)
        )
    return turns
