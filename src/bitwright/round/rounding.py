"""From a task's weights to the tensors that are stored."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Format, Outcome
from bitwright.measure.metrics import Hessians
from bitwright.model.weights.weight import Weight
from bitwright.round.exact import exact_form, stored_input_scale
from bitwright.round.kept import as_tensors
from bitwright.round.launches import Problem, solve_all
from bitwright.round.tasks import Quantizer, Task
from bitwright.solver.basis import Basis
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.scratch import Saved, save_atomically, save_with_notes

#: The solver's descents and trials.
EFFORTS = {"quick": (0, 0), "standard": (2, 16), "max": (4, 48)}

_UNMEASURED = "calibration does not reach it: rounded on searched grids alone"


def round_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    begun = [(task, _begin(quantizer, task, batch)) for task, batch in quantizer.batches(tasks)]
    problems = [run.problem for _, runs in begun for run in runs if run.problem]
    solve_all(problems, quantizer.weights.backend.batches, *EFFORTS[quantizer.effort])
    for task, runs in begun:
        _save(task, runs)


def packed_parts(
    target: Format, weight: Weight, experts: slice, chosen: list[int]
) -> list[tuple[int | slice, int | None]]:
    """Which of the `chosen` matrices of a run are packed together, and which expert that is."""
    if weight.stacked and target.splits_experts:
        return [(index, experts.start + place) for index, place in enumerate(chosen)]
    return [(slice(None) if weight.stacked else 0, None)]


def _begin(quantizer: Quantizer, task: Task, batch: Hessians) -> list["_Run"]:
    shifts, runs = Saved(task.shift).load_all() if task.shift.exists() else {}, []
    subsets: dict[tuple[Scheme, tuple[int, ...]], Hessians] = {}  # gate and up share one, and so its metric
    for name in task.schemes:
        weight = quantizer.weights.inventory.weights[name]
        values = quantizer.stored(weight, task.experts).to("cpu", torch.bfloat16, copy=True) if task.followed else None
        for scheme, chosen in task.runs(name).items():
            runs.append(run := _Run(quantizer, weight, scheme, task.experts, chosen, shifts.get(name), values))
            if scheme != FLOAT:
                if (key := (scheme, tuple(chosen))) not in subsets:
                    subsets[key] = batch.subset(chosen).for_scheme(scheme)
                run.begin(subsets[key])
    return runs


def _save(task: Task, runs: list["_Run"]) -> None:
    tensors: Tensors = {}
    outcomes: dict[str, dict[int, Outcome]] = {name: {} for name in task.schemes}
    for run in runs:
        outcomes[run.weight.name].update(zip(run.chosen, run.write(tensors, keeps=task.keeps), strict=True))
    values = {r.weight.name: r.values if r.weight.stacked else r.values[0] for r in runs if r.values is not None}
    if values:
        save_atomically(values, task.values)
    notes = {name: [asdict(own[index]) for index in sorted(own)] for name, own in outcomes.items()}
    save_with_notes(tensors, notes, task.result)


class _Run:
    """The matrices of a task that have one weight and one scheme."""

    def __init__(
        self,
        quantizer: Quantizer,
        weight: Weight,
        scheme: Scheme,
        experts: slice,
        chosen: list[int],
        shift: Tensor | None,
        values: Tensor | None,
    ) -> None:
        self.quantizer, self.weight, self.scheme, self.experts, self.chosen = quantizer, weight, scheme, experts, chosen
        #: Of all the task's matrices: what to add before rounding, and where to put what they then stand for.
        self.shift, self.values = shift, values
        #: What is left to the solver.
        self.problem: Problem | None = None
        self._basis: Basis | None = None
        self._repacked = False
        #: By their first row. And for each matrix: its squared error, its squared norm and its predicted loss.
        self._pieces: dict[int, QuantizedTensor] = {}
        self._sums = torch.zeros(len(chosen), 3, dtype=torch.float64)
        self._figures: list[dict[str, Any]] = [{} for _ in chosen]
        self._importance: Tensor | None = None

    def begin(self, batch: Hessians) -> None:
        """Weights that are on the grid already keep their places, whatever their shift."""
        target, weight = self.quantizer.target, self.weight
        if found := exact_form(self.quantizer.weights, target, weight, self.experts, self.scheme):
            (self._pieces[0], self._basis), self._repacked = found, True
            return
        codec, stored = target.codec(weight, self.scheme), self._stored()
        self._basis = target.basis(weight, self.scheme, stored, batch.H)
        for own, tokens in zip(self._figures, batch.tokens.tolist(), strict=True):
            own["tokens"] = tokens
        if self._basis or not codec.recover(stored[:1, :1].cpu()) or not (rounded := codec.recover(stored.cpu())):
            self._pose(codec, stored, batch)
            return
        self._pieces[0], step = rounded, max(1, self.quantizer.weights.backend.batches.elements // stored[:, 0].numel())
        for rows in (slice(first, first + step) for first in range(0, stored.shape[1], step)):
            self._sums[:, :2] += _squared_norms(rounded[:, rows].decode(), stored[:, rows].cpu())

    def write(self, tensors: Tensors, *, keeps: bool) -> list[Outcome]:
        """Adds what is stored to `tensors`."""
        target, weight, basis = self.quantizer.target, self.weight, self._basis
        solved, self.problem = self.problem is not None, None
        if self.scheme == FLOAT:
            stored = self._stored().cpu()
            packed = [target.keep(weight, stored[index], expert) for index, expert in self._parts()]
        else:
            codec = target.codec(weight, self.scheme)
            rounded = QuantizedTensor.join([self._pieces.pop(first) for first in sorted(self._pieces)])
            packed = [
                target.pack(weight, self.scheme, codec.encode(rounded[index]) | scale, basis and basis[index], expert)
                for (index, expert), scale in zip(self._parts(), self._input_scales(), strict=True)
            ]
            if keeps and solved and weight.quantizable and self.values is not None:
                form = rounded if codec.tuning and not basis else self.values[self.chosen]
                tensors |= as_tensors(weight.name, self.chosen, form)
        if target.cache_bytes(weight):
            packed[0] |= target.pack_cache(weight, self.quantizer.cache_scales(weight))
        for own, (error, norm, loss) in zip(self._figures, self._sums.tolist(), strict=True):
            own["smoothed"] = self.quantizer.weights.changes(weight)
            if "tokens" in own:
                own.update(squared_error=error, squared_norm=norm, loss=None if self._importance is None else loss)
        tensors.update(item for part in packed for item in part.items())
        nbytes = sum(tensor.nbytes for part in packed for tensor in part.values()) // len(self.chosen)
        return [
            Outcome(str(self.scheme), tuple(part), nbytes, **own) for own, part in zip(self._figures, cycle(packed))
        ]

    def _pose(self, codec: Codec, stored: Tensor, batch: Hessians) -> None:
        device, basis, outer = stored.device, self._basis, self._outer(codec, stored)
        metric, self._importance = batch.metric(basis, codec.group, codec.run), batch.importance.get(self.weight.name)
        unmeasured = _UNMEASURED if self.quantizer.measured and batch.H is None else None
        for own, fallback in zip(self._figures, batch.fallbacks(metric), strict=True):
            own["fallback"] = fallback or unmeasured

        def give(rows: slice) -> tuple[Tensor, Tensor]:
            target = stored[:, rows].float().contiguous()
            target = target if self.shift is None else target + self.shift[self.chosen, rows].to(device)
            return basis.forward(target) if basis else target, outer[:, rows].to(device)

        def take(rows: slice, rounded: QuantizedTensor, loss: Tensor) -> None:
            self._pieces[rows.start] = rounded.map(lambda field: field.cpu().contiguous())
            decoded = basis.backward(rounded.decode()) if basis else rounded.decode()
            if self.values is not None:
                self.values[self.chosen, rows] = decoded.to(self.values.dtype).cpu()
            self._sums[:, :2] += _squared_norms(decoded, stored[:, rows])
            if self._importance is not None:
                self._sums[:, 2] += (loss.cpu().double() * self._importance[:, rows]).sum(-1)

        self.problem = Problem(
            codec, tuple(stored.shape), metric, [tile.to(device) for tile in batch.tiles], give, take
        )

    def _parts(self) -> list[tuple[int | slice, int | None]]:
        return packed_parts(self.quantizer.target, self.weight, self.experts, self.chosen)

    def _input_scales(self) -> list[Tensors]:
        """For each of the parts. A repacked matrix keeps the one that it came with."""
        weights, weight = self.quantizer.weights, self.weight
        rounding, experts = self.quantizer.target.inputs(weight, self.scheme), [expert for _, expert in self._parts()]
        if not rounding or not rounding.is_calibrated:
            return [{} for _ in experts]
        ours = self.quantizer.observations.input_scale(weight, rounding, weights.columns.get(weight.name))
        theirs = (stored_input_scale(weights, weight, own, rounding) if self._repacked else None for own in experts)
        return [{"input_scale": (ours if own is None else own).clone()} for own in theirs]

    def _stored(self, other: Weight | None = None) -> Tensor:
        stored = self.quantizer.stored(other or self.weight, self.experts)
        return stored if len(self.chosen) == len(stored) else stored[torch.tensor(self.chosen)]

    def _outer(self, codec: Codec, stored: Tensor) -> Tensor:
        outer = codec.outer_scales(stored)
        for other in self.quantizer.fused_with(self.weight) if codec.has_global_scale else ():
            theirs = codec.outer_scales(self._stored(other))
            outer = outer.minimum(theirs[:, :1])
        return outer


def _squared_norms(decoded: Tensor, W: Tensor) -> Tensor:
    """Of each matrix's error and of its weights [matrices, 2]. `decoded` is overwritten."""
    W = W.float()
    norms = torch.stack([torch.linalg.vector_norm(own, dim=-1) for own in (decoded.sub_(W), W)], 1)
    return norms.cpu().double().square().sum(-1)
