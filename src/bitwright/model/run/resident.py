"""The whole language model at once, as generating needs it: in as many bits as there is room for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import CPU
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Experts, Route
from bitwright.model.run.lowbit import GROUP, Codes, Floats, Integers, LowBitMatrix, Substitution, Unheld
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight


class Abreast(NamedTuple):
    """Consecutive experts, with their matrices one above the other."""

    numbers: slice
    up: LowBitMatrix
    down: LowBitMatrix


def output_abreast(experts: Experts, runs: Sequence[Abreast], route: Route) -> Tensor:
    """Every expert gets as many rows as the busiest. The spare ones go to a place after the last token's."""
    (tokens, k), device = route.chosen.shape, route.x.device
    counts = torch.bincount(route.chosen.flatten(), minlength=experts.traced.count)
    depth = 1 << (int(counts.max()) - 1).bit_length()  # so that there are few shapes
    rows, order = torch.arange(depth, device=device), route.chosen.flatten().argsort(stable=True)
    choices = order[((counts.cumsum(0) - counts)[:, None] + rows).clamp_max_(tokens * k - 1)]
    places, outputs = (
        choices.where(rows < counts[:, None], tokens * k),
        route.x.new_empty(tokens * k + 1, route.x.shape[1]),
    )
    for numbers, up, down in runs:
        own = choices[numbers]
        x, gates = experts.inputs(route, (own.flatten() // k, own.flatten() % k))
        up_bias, down_bias = (0 if bias is None else bias[numbers, None] for bias in experts.biases())
        inner = up.each(x.unflatten(0, own.shape)).add_(up_bias)
        outer = down.each(experts.activate(inner.flatten(0, 1)).unflatten(0, own.shape)).add_(down_bias)
        outputs[places[numbers].flatten()] = outer.flatten(0, 1).mul_(gates)
    return outputs[:-1].view(tokens, k, -1).sum(1)


_PIECE_ELEMENTS = 1 << 23
_PIECE_COPIES = 4  # in float32, while a piece is rounded


class Form(Enum):
    """Each with its bytes for a weight."""

    FLOAT32, BFLOAT16, CODES8, INTEGERS, CODES4 = 4.0, 2.0, 1.125, 1.0, 0.625


class Holding(NamedTuple):
    """A form, and the bytes for it on the device and on the host. What fits in neither is read for each use."""

    form: Form
    room: float = torch.inf
    host_room: float = 0


def resident_bytes(inventory: Inventory, form: Form) -> tuple[int, int]:
    """Of the matrices that are held in that form, and of all the rest."""
    names = set(_matrices(inventory))
    sizes = {name: sum(w.parameters for w in own) for name, own in inventory.filling.items()}
    others = sizes.keys() & inventory.graph.used - names - {*inventory.graph.tables}
    rest = 4 * sum(sizes[name] for name in others)
    if form is Form.INTEGERS:  # it cannot be looked up in, so the embedding has codes too or instead
        rest += int(sizes[inventory.graph.embedding] * (Form.CODES8.value - (not inventory.tied)))
    return int(form.value * sum(sizes[name] for name in names)), rest


def loading_bytes(inventory: Inventory, form: Form) -> int:
    """Return what building the largest matrix takes besides the result: its pieces, and the copy that oneDNN packs."""
    fillings = (inventory.filling[name] for name in _matrices(inventory))
    largest = max(sum(weight.parameters // weight.matrices for weight in weights) for weights in fillings)
    copies = 2 if form is Form.INTEGERS else 1
    return int(copies * form.value * largest) + _PIECE_COPIES * 4 * min(largest, _PIECE_ELEMENTS)


def resident(model: BlockModel, holding: Holding, *, abreast: bool = False) -> AbstractContextManager[None]:
    """Within this, and in this thread, `model.module` runs as any other. Experts that run `abreast` take no taps."""
    return held_by(model, _Holder(model, holding).hold, abreast=abreast and holding.room == torch.inf)


@contextmanager
def held_by(model: BlockModel, hold: Callable[..., LowBitMatrix], *, abreast: bool = False) -> Iterator[None]:
    """The same, with each matrix as `hold` gives it. That is called as `_Holder.hold` is."""
    inventory, held = model.inventory, dict[int, LowBitMatrix]()
    dense = [name for name in _matrices(inventory) if not inventory.filling[name][0].stacked]
    for name in dense:
        weights, table = inventory.filling[name], name == inventory.graph.embedding
        matrix = hold(weights, None, looked_up=table, multiplied=not table or inventory.tied)
        aliases = [alias for alias, first in inventory.ties.items() if first == name]
        held |= {id(model.module.get_parameter(own)): matrix for own in (name, *aliases)}

    def output_of(own: Experts) -> Callable[[Route], Tensor]:
        if abreast and not own.traced.normed:
            runs = own.stacks[1][0].runs(model.backend.batches.elements // 4)
            return partial(output_abreast, own, [Abreast(n, *(hold(stack, n) for stack in own.stacks)) for n in runs])
        each = [own.expert(n, *(hold(stack, n) for stack in own.stacks)) for n in range(own.traced.count)]
        return partial(own.output, each)

    with model.whole(dense, output_of), Substitution(held):
        yield


def _matrices(inventory: Inventory) -> list[str]:
    """The parameters that are held in a form. Tables other than the embedding are looked up in the source."""
    apart = {*inventory.conversions, *inventory.graph.tables} - {inventory.graph.embedding}
    return [
        name
        for name, weights in inventory.filling.items()
        if all(weight.quantizable for weight in weights) and (name not in apart or weights[0].stacked)
    ]


class _Holder:
    def __init__(self, model: BlockModel, holding: Holding) -> None:
        self._weights, self._form = model.weights, holding.form
        self._rooms = {model.device: holding.room} | ({} if model.device == CPU else {CPU: holding.host_room})

    def hold(
        self, parts: list[Weight], expert: int | slice | None, *, looked_up: bool = False, multiplied: bool = True
    ) -> LowBitMatrix:
        """Weights one above the other, or those of one expert or a run of experts in those stacks."""
        weights, form = self._weights, self._form
        run = slice(expert, expert + 1) if isinstance(expert, int) else expert
        shape = sum(part.shape[-2] for part in parts) * (run.stop - run.start if run else 1), parts[0].shape[-1]
        pieces: Callable[[], Iterable[Tensor]] = partial(self._pieces, parts, run)
        if (place := self._place(form.value * shape[0] * shape[1])) is None:
            return Unheld(shape, pieces, partial(self._row, parts))
        if form in (Form.FLOAT32, Form.BFLOAT16) or shape[1] % GROUP:
            precision = weights.backend.at(torch.bfloat16 if form is Form.BFLOAT16 else torch.float32).precision
            return Floats(torch.cat([precision.operand(piece) for piece in pieces()]), precision)
        if form is Form.INTEGERS and multiplied:
            return Integers(pieces(), Codes(pieces(), 8, CPU, CPU) if looked_up else None)
        return Codes(pieces(), 4 if form is Form.CODES4 else 8, place, weights.device)

    def _place(self, nbytes: float) -> torch.device | None:
        for place, room in self._rooms.items():
            if nbytes <= room:
                self._rooms[place] -= nbytes
                return place
        return None

    def _pieces(self, parts: list[Weight], experts: slice | None) -> Iterator[Tensor]:
        if experts:
            each = product(range(experts.start, experts.stop), parts)
            return (self._weights.upload(part, slice(number, number + 1))[0] for number, part in each)
        return (self._weights.upload(part, run) for part in parts for run in part.runs(_PIECE_ELEMENTS))

    def _row(self, parts: list[Weight], row: int) -> Tensor:
        for part in parts:
            if row < part.shape[0]:
                break
            row -= part.shape[0]
        return self._weights.upload(part, slice(row, row + 1))[0]
