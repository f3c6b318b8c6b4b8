"""Pricing and rounding as independent tasks. Each reads a few matrices, and leaves its result in a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.activations import channel_costs
from bitwright.allocate.plan import Effort
from bitwright.allocate.prices import price_batch
from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Format, Outcome
from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import BATCH_ELEMENTS, Batch, load_batch
from bitwright.measure.observations import Observations
from bitwright.measure.smoothing import Smoothed, gains_from_smoothing
from bitwright.model.blocks import BlockModel
from bitwright.model.weight import Weight
from bitwright.round.exact import exact_form, stored_cache_scales, stored_input_scale
from bitwright.solver.basis import Basis
from bitwright.solver.grid import Rounded
from bitwright.solver.rows import RowMetric, solve_rows
from bitwright.store.scratch import Saved, save_atomically, save_with_notes

#: The solver's descents and trials.
EFFORTS = {"quick": (0, 0), "standard": (2, 16), "max": (4, 48)}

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
    #: Without calibration: what the probe found for these matrices.
    probed: Tensor | None = None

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

    weights: Smoothed
    target: Format
    measured: Path | None
    effort: Effort
    observations: Observations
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
        batch = load_batch(site, task.experts, self.measurements, task.probed, self.weights.device)
        return batch.rescaled(self.weights.columns.get(site[0].name), self.weights.rows)

    def fused_with(self, weight: Weight) -> list[Weight]:
        """The others that share its scales. An expert's down projection has its own."""
        fused, inventory = self.target.fused, self.weights.inventory
        near = inventory.sites()[weight.site] if weight.stacked else inventory.weights.values()
        return [
            w for w in near if w.layer == weight.layer and w != weight and w.roundable and fused(w) == fused(weight)
        ]

    def cache_scales(self, weight: Weight) -> Tensor:
        """A source's own are better than those of random tokens."""
        theirs = None if self.measured else stored_cache_scales(self.weights, weight)
        return self.observations.cache_scales(weight) if theirs is None else theirs

    def stored(self, weight: Weight, experts: slice) -> Tensor:
        """[matrices, rows, columns], on the CPU and not yet widened."""
        return self.weights.load(weight, experts) if weight.stacked else self.weights.load(weight)[None]


def price_task(quantizer: Quantizer, task: Task) -> None:
    batch, notes = quantizer.batch(task), {}
    for name, schemes in task.schemes.items():
        weight = quantizer.weights.inventory.weights[name]
        stored, smoothing = quantizer.stored(weight, task.experts), quantizer.observations.smoothing(weight.layer)
        scales = next((own for fold, own in smoothing.items() if name in fold.readers), None)
        losses, parts = price_batch(quantizer.target, weight, schemes, stored, batch, scales)
        roundings = [quantizer.target.inputs(weight, scheme) for scheme in schemes]
        if any(roundings) and quantizer.measurements and (seen := quantizer.observations.inputs(weight)):
            site = quantizer.weights.inventory.sites()[weight.site]
            costs = channel_costs(quantizer.measurements, site, weight, task.experts, stored)
            for index, own in enumerate(roundings):
                if own:
                    losses[index] += float(seen.noise(own, scales if gains_from_smoothing(own) else None) @ costs)
        notes[name] = losses, parts
    save_with_notes({}, notes, task.result)


def round_task(quantizer: Quantizer, task: Task) -> None:
    batch, notes = quantizer.batch(task), {}
    shifts = Saved(task.shift).load_all() if task.shift.exists() else {}
    tensors: Tensors = {}
    values: Tensors = {}
    for name, schemes in task.schemes.items():
        weight = quantizer.weights.inventory.weights[name]
        own = quantizer.stored(weight, task.experts).to(torch.bfloat16, copy=True) if task.followed else None
        outcomes: dict[int, Outcome] = {}
        for scheme in dict.fromkeys(schemes):
            chosen = [index for index, other in enumerate(schemes) if other == scheme]
            run = _Run(quantizer, weight, scheme, task.experts, chosen, shifts.get(name), own)
            outcomes |= zip(chosen, run.write(batch, tensors), strict=True)
        notes[name] = [asdict(outcomes[index]) for index in range(len(schemes))]
        if own is not None:
            values[name] = own if weight.stacked else own[0]
    if values:
        save_atomically(values, task.values)
    save_with_notes(tensors, notes, task.result)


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

    def write(self, batch: Batch, tensors: Tensors) -> list[Outcome]:
        """Adds what is stored to `tensors`."""
        target, weight = self.quantizer.target, self.weight
        figures: list[dict[str, Any]] = [{} for _ in self.chosen]
        if self.scheme == FLOAT:
            stored = self._stored()
            packed = [target.keep(weight, stored[index], expert) for index, expert in self._parts()]
        else:
            codec = target.codec(weight, self.scheme)
            found = exact_form(self.quantizer.weights, target, weight, self.experts, self.scheme)
            rounded, basis = found or self._round(codec, batch.subset(self.chosen).for_scheme(self.scheme), figures)
            scales = self._input_scales(repacked=bool(found))
            packed = [
                target.pack(weight, self.scheme, codec.encode(rounded[index]) | scale, basis and basis[index], expert)
                for (index, expert), scale in zip(self._parts(), scales, strict=True)
            ]
        if target.cache_bytes(weight):
            packed[0] |= target.pack_cache(weight, self.quantizer.cache_scales(weight))
        for own in figures:
            own["smoothed"] = weight.name in self.quantizer.weights.columns | self.quantizer.weights.rows
        tensors.update(item for part in packed for item in part.items())
        nbytes = sum(tensor.nbytes for part in packed for tensor in part.values()) // len(self.chosen)
        return [Outcome(str(self.scheme), tuple(part), nbytes, **own) for own, part in zip(figures, cycle(packed))]

    def _parts(self) -> list[tuple[int | slice, int | None]]:
        """What is packed together, and which expert that is."""
        if self.weight.stacked and self.quantizer.target.splits_experts:
            return [(index, self.experts.start + place) for index, place in enumerate(self.chosen)]
        return [(slice(None) if self.weight.stacked else 0, None)]

    def _input_scales(self, *, repacked: bool) -> list[Tensors]:
        """For each of the parts. A repacked matrix keeps the one that it came with."""
        weights, weight = self.quantizer.weights, self.weight
        rounding, experts = self.quantizer.target.inputs(weight, self.scheme), [expert for _, expert in self._parts()]
        if not rounding or not rounding.is_calibrated:
            return [{} for _ in experts]
        ours = self.quantizer.observations.input_scale(weight, rounding, weights.columns.get(weight.name))
        theirs = (stored_input_scale(weights, weight, expert, rounding) if repacked else None for expert in experts)
        return [{"input_scale": (ours if own is None else own).clone()} for own in theirs]

    def _stored(self) -> Tensor:
        stored = self.quantizer.stored(self.weight, self.experts)
        return stored if len(self.chosen) == len(stored) else stored[self.chosen]

    def _outer(self, codec: Codec, stored: Tensor) -> Tensor:
        outer = codec.outer_scales(stored)
        for other in self.quantizer.fused_with(self.weight) if codec.has_global_scale else ():
            theirs = codec.outer_scales(self.quantizer.stored(other, self.experts)[self.chosen])
            outer = outer.minimum(theirs[:, :1])
        return outer

    def _round(self, codec: Codec, batch: Batch, figures: list[dict[str, Any]]) -> tuple[Rounded, Basis | None]:
        """Fills in `figures`. Weights that are on the grid already keep their places, whatever their shift."""
        stored = self._stored()
        basis = self.quantizer.target.basis(self.weight, self.scheme, stored, batch.H)
        if basis or (rounded := codec.recover(stored)) is None:
            rounded, norms = self._solve(codec, stored, basis, batch, figures)
        else:
            norms = [_squared_norms(rounded[:, rows].decode(), stored[:, rows]) for rows, _ in _row_runs(stored, ())]
        for own, (error, norm), tokens in zip(figures, torch.stack(norms).sum(0), batch.tokens, strict=True):
            own.update(tokens=int(tokens), squared_error=float(error), squared_norm=float(norm))
        return rounded, basis

    def _solve(
        self, codec: Codec, stored: Tensor, basis: Basis | None, batch: Batch, figures: list[dict[str, Any]]
    ) -> tuple[Rounded, list[Tensor]]:
        """A tall matrix goes a run of rows at a time. Also returns each run's squared norms."""
        quantizer, outer = self.quantizer, self._outer(codec, stored)
        metric = batch.metric(basis, codec.group, codec.run)
        importance = batch.importance.get(self.weight.name)
        descents, trials = EFFORTS[quantizer.effort]
        solver = partial(codec.search, metric=metric, descents=descents, trials=trials)
        pieces, norms, losses = [], [], torch.zeros(len(stored), dtype=torch.float64)
        for rows, tile in _row_runs(stored, batch.tiles):
            W, shared = stored[:, rows].to(quantizer.weights.device).float().contiguous(), outer[:, rows]
            target = W if self.shift is None else W + self.shift[self.chosen, rows].to(W.device)
            target, shared = basis.forward(target) if basis else target, shared.to(W.device)
            rounded, loss = solve_rows(target, tile, solver, shared) if tile else solver(target, shared)
            pieces.append(rounded.map(Tensor.cpu))
            decoded = basis.backward(rounded.decode()) if basis else rounded.decode()
            if self.values is not None:
                self.values[self.chosen, rows] = decoded.to("cpu", self.values.dtype)
            norms.append(_squared_norms(decoded, W))
            losses += 0 if importance is None else (loss.cpu().double() * importance[:, rows]).sum(-1)
        unmeasured = _UNMEASURED if quantizer.measured and importance is None else None
        for own, predicted, fallback in zip(figures, losses.tolist(), batch.fallbacks(metric), strict=True):
            own.update(loss=None if importance is None else predicted, fallback=fallback or unmeasured)
        return Rounded.join(pieces), norms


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
    norms = torch.stack([torch.linalg.vector_norm(own, dim=-1) for own in (decoded.sub_(W), W.float())], 1)
    return norms.cpu().double().square().sum(-1)
