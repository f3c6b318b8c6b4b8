"""Pricing and rounding as independent tasks. Each reads a few matrices, and leaves its result in a file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.plan import Effort
from bitwright.allocate.prices import price_batch
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Format, Outcome
from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import BATCH_ELEMENTS, Batch, load_batch
from bitwright.model.blocks import BlockModel
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights
from bitwright.round.exact import exact_form
from bitwright.solver.basis import Basis
from bitwright.solver.grid import Rounded
from bitwright.solver.rows import RowMetric, solve_rows
from bitwright.store.scratch import Saved, save_atomically

#: The solver's descents and trials.
EFFORTS = {"quick": (0, 0), "standard": (2, 16), "max": (4, 48)}

_NOTES = "notes"
_UNMEASURED = "calibration does not reach it: rounded on searched grids alone"


class Task(NamedTuple):
    """A run of one site's matrices."""

    site: str
    experts: slice
    #: Per weight: the schemes to price, or the scheme of each matrix of the run.
    schemes: Mapping[str, Sequence[Scheme]]
    result: Path
    #: Whether later blocks are fitted to this one, so that its `values` are needed.
    followed: bool = False

    @property
    def shift(self) -> Path:
        """If this file is there, it holds what to add to the weights before rounding them."""
        return self.result.with_suffix(".shift")

    @property
    def values(self) -> Path:
        """What the rounded weights stand for, in bfloat16."""
        return self.result.with_suffix(".values")


@dataclass
class Quantizer:
    """All that a task needs. It can be sent to another process."""

    weights: Weights
    target: Format
    measured: Path | None
    effort: Effort
    #: As for `Measurements`.
    shrink_more: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "measurements"}

    @cached_property
    def measurements(self) -> Measurements | None:
        return (
            Measurements(self.measured, BlockModel(self.weights), shrink_more=self.shrink_more)
            if self.measured
            else None
        )

    def batch(self, task: Task) -> Batch:
        inventory = self.weights.inventory
        site = inventory.sites().get(task.site) or [inventory.weights[name] for name in task.schemes]
        return load_batch(site, task.experts, self.measurements, self.weights.device)

    def stored(self, weight: Weight, experts: slice) -> Tensor:
        """[matrices, rows, columns], on the CPU and not yet widened."""
        return self.weights.load(weight, experts) if weight.stacked else self.weights.load(weight)[None]


def read_notes(saved: Saved) -> Any:
    return json.loads(saved.load(_NOTES).numpy().tobytes())


def _save(task: Task, tensors: Tensors, notes: Any) -> None:
    text = torch.frombuffer(bytearray(json.dumps(notes).encode()), dtype=torch.uint8)
    save_atomically(tensors | {_NOTES: text}, task.result)


def price_task(quantizer: Quantizer, task: Task) -> None:
    batch, notes = quantizer.batch(task), {}
    for name, schemes in task.schemes.items():
        weight = quantizer.weights.inventory.weights[name]
        notes[name] = price_batch(quantizer.target, weight, schemes, quantizer.stored(weight, task.experts), batch)
    _save(task, {}, notes)


def round_task(quantizer: Quantizer, task: Task) -> None:
    batch, notes = quantizer.batch(task), {}
    shifts = Saved(task.shift).load_all() if task.shift.exists() else {}
    tensors: Tensors = {}
    values: Tensors = {}
    for name, schemes in task.schemes.items():
        weight = quantizer.weights.inventory.weights[name]
        outcomes: dict[int, Outcome] = {}
        if task.followed:
            values[name] = quantizer.stored(weight, task.experts).to(torch.bfloat16, copy=True)
        for scheme in dict.fromkeys(schemes):
            chosen = [index for index, own in enumerate(schemes) if own == scheme]
            run = _Run(quantizer, weight, scheme, task.experts, chosen, shifts.get(name), values.get(name))
            packed, results = run.write(batch)
            tensors |= packed
            outcomes |= dict(zip(chosen, results, strict=True))
        notes[name] = [asdict(outcomes[index]) for index in range(len(schemes))]
    if values:
        weights = quantizer.weights.inventory.weights
        save_atomically({name: own if weights[name].stacked else own[0] for name, own in values.items()}, task.values)
    _save(task, tensors, notes)


@dataclass(frozen=True)
class _Run:
    """The matrices of a task that have one weight and one scheme."""

    quantizer: Quantizer
    weight: Weight
    scheme: Scheme
    experts: slice
    chosen: list[int]
    #: Of all the task's matrices: what to add before rounding, and where to put what they then stand for.
    shift: Tensor | None
    values: Tensor | None

    def write(self, batch: Batch) -> tuple[Tensors, list[Outcome]]:
        target, weight = self.quantizer.target, self.weight
        figures: list[dict[str, Any]] = [{} for _ in self.chosen]
        if self.scheme == FLOAT:
            stored = self._stored()
            packed = [target.keep(weight, stored[index], expert) for index, expert in self._parts()]
        else:
            codec = target.codec(weight, self.scheme)
            found = exact_form(self.quantizer.weights, target, weight, self.experts, self.scheme)
            rounded, basis = found or self._round(codec, batch.subset(self.chosen), figures)
            packed = [
                target.pack(weight, self.scheme, codec.encode(rounded[index]), basis and basis[index], expert)
                for index, expert in self._parts()
            ]
        nbytes = sum(tensor.nbytes for part in packed for tensor in part.values()) // len(self.chosen)
        outcomes = [
            Outcome(str(self.scheme), tuple(packed[i % len(packed)]), nbytes, **own) for i, own in enumerate(figures)
        ]
        return {name: tensor for part in packed for name, tensor in part.items()}, outcomes

    def _parts(self) -> list[tuple[int | slice, int | None]]:
        """What is packed together, and which expert that is."""
        if self.weight.stacked and self.quantizer.target.splits_experts:
            return [(index, self.experts.start + place) for index, place in enumerate(self.chosen)]
        return [(slice(None) if self.weight.stacked else 0, None)]

    def _stored(self) -> Tensor:
        stored = self.quantizer.stored(self.weight, self.experts)
        return stored if len(self.chosen) == len(stored) else stored[self.chosen]

    def _round(self, codec: Codec, batch: Batch, figures: list[dict[str, Any]]) -> tuple[Rounded, Basis | None]:
        """Fills in `figures`. Weights that are on the grid already keep their places, whatever their shift."""
        stored = self._stored()
        basis = self.quantizer.target.basis(self.weight, self.scheme, stored, batch.H)
        if basis or (kept := codec.recover(stored)) is None:
            return self._solve(codec, stored, basis, batch, figures), basis
        sums = torch.zeros(len(stored), 2, dtype=torch.float64)
        for rows, _ in _row_runs(stored, ()):
            sums += _squared_norms(kept[:, rows].decode(), stored[:, rows].float())
        for own, (error, norm), tokens in zip(figures, sums.tolist(), batch.tokens.tolist(), strict=True):
            own.update(tokens=tokens, squared_error=error, squared_norm=norm)
        return kept, None

    def _solve(
        self, codec: Codec, stored: Tensor, basis: Basis | None, batch: Batch, figures: list[dict[str, Any]]
    ) -> Rounded:
        """A tall matrix goes a run of rows at a time."""
        quantizer, metric, outer = self.quantizer, batch.metric(basis, codec.group), codec.outer_scales(stored)
        importance = batch.importance.get(self.weight.name)
        descents, trials = EFFORTS[quantizer.effort]
        solver = partial(codec.search, metric=metric, descents=descents, trials=trials)
        pieces, sums = [], torch.zeros(len(stored), 3, dtype=torch.float64)
        for rows, tile in _row_runs(stored, batch.tiles):
            W = stored[:, rows].to(quantizer.weights.device).float().contiguous()
            target = W if self.shift is None else W + self.shift[self.chosen, rows].to(W.device)
            target = basis.forward(target) if basis else target
            shared = outer[:, rows].to(W.device)
            rounded, loss = solve_rows(target, tile, solver, shared) if tile else solver(target, shared)
            pieces.append(rounded.map(Tensor.cpu))
            decoded = basis.backward(rounded.decode()) if basis else rounded.decode()
            if self.values is not None:
                self.values[self.chosen, rows] = decoded.to("cpu", self.values.dtype)
            sums[:, :2] += _squared_norms(decoded, W)
            sums[:, 2] += 0 if importance is None else (loss.cpu().double() * importance[:, rows]).sum(-1)
        unmeasured = _UNMEASURED if quantizer.measured and importance is None else None
        each = zip(figures, sums.tolist(), batch.tokens.tolist(), batch.fallbacks(metric), strict=True)
        for own, (error, norm, predicted), tokens, fallback in each:
            own.update(tokens=tokens, squared_error=error, squared_norm=norm, fallback=fallback or unmeasured)
            own.update(loss=None if importance is None else predicted)
        return Rounded.join(pieces)


def _row_runs(stored: Tensor, tiles: Sequence[RowMetric]) -> Iterator[tuple[slice, RowMetric | None]]:
    """The rows that are solved together: each tile's or, without tiles, as many as make a batch."""
    first, own_tiles = 0, iter(tiles)
    while first < stored.shape[1]:
        tile = next(own_tiles, None)
        count = len(tile.order) if tile else max(1, BATCH_ELEMENTS // stored[:, 0].numel())
        yield slice(first, first + count), tile
        first += count


def _squared_norms(decoded: Tensor, W: Tensor) -> Tensor:
    """Of each matrix's error and of its weights [matrices, 2]. `decoded` is overwritten."""
    norms = torch.stack([torch.linalg.vector_norm(own, dim=-1) for own in (decoded.sub_(W), W)], 1)
    return norms.cpu().double().square().sum(-1)
