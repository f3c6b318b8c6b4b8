"""Load the whole language model at once, as generating needs it, in as many bits as there is room for."""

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
from bitwright.model.run.experts import Expert, Experts, Route
from bitwright.model.run.lowbit import GROUP, Codes, Floats, Integers, LowBitMatrix, Offloaded, Substitution
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight


class ExpertBatch(NamedTuple):
    """Consecutive experts, with their matrices one above the other."""

    numbers: slice
    up: LowBitMatrix
    down: LowBitMatrix


def batched_output(experts: Experts, runs: Sequence[ExpertBatch], route: Route) -> Tensor:
    """Return the experts' output [tokens, hidden], computed by batched matmuls over several experts at once.

    Every expert gets as many rows as the busiest. The outputs of the spare rows go to a place after the last token's.
    """
    tokens, k = route.chosen.shape
    counts = torch.bincount(route.chosen.flatten(), minlength=experts.traced.count)
    depth = 1 << (int(counts.max()) - 1).bit_length()  # It is a power of two, so that there are few shapes.
    rows = torch.arange(depth, device=route.x.device)
    order = route.chosen.flatten().argsort(stable=True)
    starts = counts.cumsum(0) - counts
    choices = order[(starts[:, None] + rows).clamp_max_(tokens * k - 1)]  # [experts, depth], each token · k + slot
    places = choices.where(rows < counts[:, None], tokens * k)
    outputs = route.x.new_empty(tokens * k + 1, route.x.shape[1])
    for numbers, up, down in runs:
        batch = choices[numbers]
        x, gates = experts.inputs(route, (batch.flatten() // k, batch.flatten() % k))
        up_bias, down_bias = (0 if bias is None else bias[numbers, None] for bias in experts.biases())
        inner = up.each(x.unflatten(0, batch.shape)).add_(up_bias)
        outer = down.each(experts.activate(inner.flatten(0, 1)).unflatten(0, batch.shape)).add_(down_bias)
        outputs[places[numbers].flatten()] = outer.flatten(0, 1).mul_(gates)
    return outputs[:-1].view(tokens, k, -1).sum(1)


def grouped_output(experts: Experts, held: Sequence[Expert], route: Route) -> Tensor:
    """Return the output [tokens, hidden] of experts that are held as `Integers`.

    The tokens are sorted by expert. Only the matmuls go one expert at a time, since each expert has few tokens.
    """
    if experts.taps:
        return experts.output(held, route)
    k = route.chosen.shape[1]
    numbers, order = route.chosen.flatten().sort(stable=True)
    counts = torch.bincount(numbers, minlength=len(held)).tolist()
    x, gates = experts.inputs(route, (order // k, order % k))
    up_bias, down_bias = experts.biases()
    inner = Integers.grouped([expert.up for expert in held], x, counts)
    h = experts.activate(inner if up_bias is None else inner.add_(up_bias[numbers]))
    outer = Integers.grouped([expert.down for expert in held], h, counts)
    if down_bias is not None:
        outer += down_bias[numbers]
    return torch.zeros_like(route.x).index_add_(0, order // k, outer.mul_(gates))


_PIECE_ELEMENTS = 1 << 23
_PIECE_COPIES = 4  # So many float32 copies of a piece exist while it is rounded.


class Form(Enum):
    """The ways to hold a matrix in memory. Each one's value is its bytes per parameter."""

    FLOAT32 = 4.0
    BFLOAT16 = 2.0
    CODES8 = 1.125
    INTEGERS = 1.0
    CODES4 = 0.625


class Holding(NamedTuple):
    """A form, and the bytes for it on the device and on the host. What fits in neither is read for each use."""

    form: Form
    room: float = torch.inf
    host_room: float = 0


def resident_bytes(inventory: Inventory, form: Form) -> tuple[int, int]:
    """Return the bytes of the matrices that are held in this form, and the bytes of all the rest."""
    graph = inventory.graph
    matrices = set(_matrices(inventory))
    sizes = {name: sum(weight.parameters for weight in weights) for name, weights in inventory.filling.items()}
    others = sizes.keys() & (graph.used - matrices - set(graph.tables))
    rest = 4 * sum(sizes[name] for name in others)
    if form is Form.INTEGERS:
        # Tokens cannot be looked up in this form, so the embedding has codes: as well if it is tied, or else instead.
        replaced = 0.0 if inventory.tied else Form.INTEGERS.value
        rest += int(sizes[graph.embedding] * (Form.CODES8.value - replaced))
    return int(form.value * sum(sizes[name] for name in matrices)), rest


def exact_form(inventory: Inventory, room: int) -> Form | None:
    """Return float32 if the whole model fits so, or else bfloat16, or None. Fewer bits would add their own loss."""
    return next((form for form in (Form.FLOAT32, Form.BFLOAT16) if sum(resident_bytes(inventory, form)) <= room), None)


def loading_bytes(inventory: Inventory, form: Form) -> int:
    """Return what building the largest matrix takes besides the result: its pieces, and the copy that oneDNN packs."""
    fillings = (inventory.filling[name] for name in _matrices(inventory))
    largest = max(sum(weight.parameters // weight.matrices for weight in weights) for weights in fillings)
    copies = 2 if form is Form.INTEGERS else 1
    return int(copies * form.value * largest) + _PIECE_COPIES * 4 * min(largest, _PIECE_ELEMENTS)


def resident(model: BlockModel, holding: Holding, *, abreast: bool = False) -> AbstractContextManager[None]:
    """Return a context in which `model.module` runs as any other model does, in this thread.

    Experts that run `abreast` are batched together, and take no hooks.
    """
    return held_by(model, _Holder(model, holding).hold, abreast=abreast and holding.room == torch.inf)


@contextmanager
def held_by(model: BlockModel, hold: Callable[..., LowBitMatrix], *, abreast: bool = False) -> Iterator[None]:
    """Make a model `resident` with each matrix as `hold` gives it. That is called as `_Holder.hold` is."""
    inventory = model.inventory
    dense = [name for name in _matrices(inventory) if not inventory.filling[name][0].stacked]
    substitutes: dict[int, LowBitMatrix] = {}
    for name in dense:
        is_embedding = name == inventory.graph.embedding
        multiplied = not is_embedding or inventory.tied
        matrix = hold(inventory.filling[name], None, looked_up=is_embedding, multiplied=multiplied)
        aliases = [alias for alias, first in inventory.ties.items() if first == name]
        for parameter in (name, *aliases):
            substitutes[id(model.module.get_parameter(parameter))] = matrix

    def output_of(experts: Experts) -> Callable[[Route], Tensor]:
        up, down = experts.stacks
        if abreast and not experts.traced.normed:
            runs = down[0].runs(model.backend.batches.elements // 4)
            return partial(batched_output, experts, [ExpertBatch(run, hold(up, run), hold(down, run)) for run in runs])
        numbers = range(experts.traced.count)
        held = [experts.expert(number, hold(up, number), hold(down, number)) for number in numbers]
        in_integers = all(isinstance(matrix, Integers) for expert in held for matrix in (expert.up, expert.down))
        if in_integers and not experts.traced.normed:
            return partial(grouped_output, experts, held)
        return partial(experts.output, held)

    with model.whole(dense, output_of), Substitution(substitutes):
        yield


def _matrices(inventory: Inventory) -> list[str]:
    """Return the parameters that are held in a form. Tables other than the embedding stay in the source."""
    apart = {*inventory.conversions, *inventory.graph.tables} - {inventory.graph.embedding}
    return [
        name
        for name, weights in inventory.filling.items()
        if all(weight.quantizable for weight in weights) and (name not in apart or weights[0].stacked)
    ]


class _Holder:
    """Loads matrices into a `Holding`'s form, and counts the room that is left for them."""

    def __init__(self, model: BlockModel, holding: Holding) -> None:
        self._weights = model.weights
        self._form = holding.form
        self._rooms = {model.device: holding.room}
        if model.device != CPU:
            self._rooms[CPU] = holding.host_room

    def hold(
        self, parts: list[Weight], expert: int | slice | None, *, looked_up: bool = False, multiplied: bool = True
    ) -> LowBitMatrix:
        """Return these weights one above the other as one matrix. Of stacks, it takes one expert or a slice of them."""
        weights = self._weights
        form = self._form
        run = slice(expert, expert + 1) if isinstance(expert, int) else expert
        count = run.stop - run.start if run else 1
        shape = count * sum(part.shape[-2] for part in parts), parts[0].shape[-1]
        pieces: Callable[[], Iterable[Tensor]] = partial(self._pieces, parts, run)
        place = self._place(form.value * shape[0] * shape[1])
        if place is None:
            return Offloaded(shape, pieces, partial(self._row, parts))
        if form in (Form.FLOAT32, Form.BFLOAT16) or shape[1] % GROUP:
            precision = weights.backend.at(torch.bfloat16 if form is Form.BFLOAT16 else torch.float32).precision
            return Floats(torch.cat([precision.operand(piece) for piece in pieces()]), precision)
        if form is Form.INTEGERS and multiplied:
            return Integers(pieces(), Codes(pieces(), 8, CPU, CPU) if looked_up else None)
        return Codes(pieces(), 4 if form is Form.CODES4 else 8, place, weights.device)

    def _place(self, nbytes: float) -> torch.device | None:
        """Take so many bytes from the first place that has room for them, and return that place."""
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
