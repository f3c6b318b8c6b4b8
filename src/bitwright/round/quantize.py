"""From a weight to its packed bytes. `round_tasks` is the whole path, and the rest of this file is its steps."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Outcome
from bitwright.measure.hessians import Hessians
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.round.batching import Problem, plan_launches
from bitwright.round.kept import kept_tensors
from bitwright.round.lossless import exact_form, stored_input_scale
from bitwright.round.tasks import Quantizer, Task, packed_parts
from bitwright.solver.basis import Basis
from bitwright.solver.gptq import quantize_row_blocks
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.scratch import Saved, save_atomically, save_with_notes

_UNMEASURED = "calibration does not reach it: rounded on searched grids alone"


def round_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    """Quantize the weights of a bundle of tasks, and save each task's packed tensors as its result."""
    # Get the regularized H, load W with its transforms (rotation, smoothing), and factor H.
    loaded = [(task, _load(quantizer, task, hessians)) for task, hessians in quantizer.hessians(tasks)]
    unsolved = {matrices.problem: matrices for _, of_task in loaded for matrices in of_task if matrices.problem}

    # Search for the codes and scales with GPTQ. A launch holds as many independent rows as the device takes at once.
    for launch in plan_launches(list(unsolved), quantizer.weights.backend.batches):
        ldl = launch.ldl()
        descents, trials, _ = current_recipe().search(quantizer.effort).for_width(ldl.pivots.shape[1])
        W = launch.join(unsolved[piece.problem].target(piece.rows) for piece in launch.pieces)
        outer_scales = launch.outer_scales()
        if launch.tiles:  # There is a G, so errors are fed back along rows too.
            search = partial(launch.codec.search, ldl=ldl, descents=descents, trials=trials)
            quantized, losses = quantize_row_blocks(W, launch.tiles, search, outer_scales, precision=ldl.precision)
            del search
        else:
            quantized, losses = launch.codec.search(W, outer_scales, ldl, descents=descents, trials=trials)
        del W, ldl
        for piece, place in launch.places():
            unsolved[piece.problem].record(piece.rows, quantized[place], losses[place])
        del quantized, losses

    # Encode the codes as bytes, pack them under the format's names, and save them.
    for task, of_task in loaded:
        tensors: Tensors = {}
        outcomes = [matrices.pack_into(tensors) for matrices in of_task]
        _save(task, of_task, tensors, outcomes)


def _load(quantizer: Quantizer, task: Task, hessians: Hessians) -> list["_Matrices"]:
    """Load a task's weights, split by scheme and ready for the solver."""
    corrections = Saved(task.correction_file).load_all() if task.correction_file.exists() else {}
    # Gate and up get the very same object, so that their H is factored once.
    shared: dict[tuple[int, ...], Hessians] = {}
    loaded = []
    for name in task.schemes:
        weight = quantizer.weights.inventory.weights[name]
        values = None
        if task.saves_values:
            values = quantizer.load(weight, task.experts).to("cpu", torch.bfloat16, copy=True)
        for scheme, chosen in task.by_scheme(name).items():
            matrices = _Matrices(quantizer, task, weight, scheme, chosen, corrections.get(name), values)
            loaded.append(matrices)
            if scheme == FLOAT:
                continue
            key = tuple(chosen)
            if key not in shared:
                shared[key] = hessians.subset(chosen)
            matrices.prepare(shared[key])
    return loaded


class _Matrices:
    """The matrices of a task that have one weight and one scheme, on their way from floats to packed tensors.

    A dense weight is one matrix. For a stack, `chosen` lists the experts, counted from the task's first.
    """

    def __init__(
        self,
        quantizer: Quantizer,
        task: Task,
        weight: Weight,
        scheme: Scheme,
        chosen: list[int],
        correction: Tensor | None,
        values: Tensor | None,
    ) -> None:
        self._quantizer = quantizer
        self._format = quantizer.target
        self._task = task
        self._scheme = scheme
        self.weight = weight
        self.chosen = chosen
        #: For all the task's matrices: what error correction adds to W before it is rounded.
        self._correction = correction
        #: For all the task's matrices: where to put the dequantized Ŵ, if later blocks are fitted to it.
        self.values = values
        #: What the solver is given. It is None for matrices that stay in float or are on the grid already.
        self.problem: Problem | None = None
        self._basis: Basis | None = None
        self._is_repacked = False
        self._importance: Tensor | None = None
        #: The quantized ranges of rows, by their first row.
        self._pieces: dict[int, QuantizedTensor] = {}
        #: For each matrix: ‖W − Ŵ‖² and ‖W‖², its predicted KL, and the other fields of its `Outcome`.
        self._squared_norms = torch.zeros(len(chosen), 2, dtype=torch.float64)
        self._losses = torch.zeros(len(chosen), dtype=torch.float64)
        self._figures: list[dict[str, Any]] = [{} for _ in chosen]

    def prepare(self, hessians: Hessians) -> None:
        """Load W, factor H and set `problem`. A W that is on the grid already keeps its codes, without correction."""
        exact = exact_form(self._quantizer.weights, self._format, self.weight, self._task.experts, self._scheme)
        if exact:
            self._pieces[0], self._basis = exact
            self._is_repacked = True
            return

        codec = self._format.codec(self.weight, self._scheme)
        W = self._load_chosen(self.weight)
        self._basis = self._format.basis(self.weight, self._scheme, W, hessians.H)
        for figures, tokens in zip(self._figures, hessians.tokens.tolist(), strict=True):
            figures["tokens"] = tokens
        if not self._basis and self._recover_codes(codec, W):
            return

        outer_scales = self._outer_scales(codec, W)
        descends = current_recipe().search(self._quantizer.effort).for_width(W.shape[2]).descents > 0
        ldl = hessians.ldl(self._basis, codec.group, codec.vector_dim, self._quantizer.precision, descends=descends)
        self.problem = Problem(codec, W, outer_scales, ldl, [tile.to(W.device) for tile in hessians.tiles])
        self._importance = hessians.importance.get(self.weight.name)
        unmeasured = _UNMEASURED if self._quantizer.measured and hessians.H is None else None
        for figures, fallback in zip(self._figures, hessians.fallbacks(ldl), strict=True):
            figures["fallback"] = fallback or unmeasured

    def target(self, rows: slice) -> Tensor:
        """Return what the solver is to round for some rows: W plus its correction, in the format's basis."""
        assert self.problem
        W = self.problem.W[:, rows].float().contiguous()
        if self._correction is not None:
            W = W + self._correction[self.chosen, rows].to(W.device)
        return self._basis.forward(W) if self._basis else W

    def record(self, rows: slice, quantized: QuantizedTensor, losses: Tensor) -> None:
        """Keep the solver's result for some rows, and add up its errors. `losses` holds each row's e H eᵀ."""
        assert self.problem
        self._pieces[rows.start] = quantized.map(lambda field: field.cpu().contiguous())
        decoded = self._basis.backward(quantized.decode()) if self._basis else quantized.decode()
        if self.values is not None:
            self.values[self.chosen, rows] = decoded.to(self.values.dtype).cpu()
        self._squared_norms += _squared_norms(decoded, self.problem.W[:, rows])
        if self._importance is not None:
            self._losses += (losses.cpu().double() * self._importance[:, rows]).sum(-1)

    def pack_into(self, tensors: Tensors) -> list[Outcome]:
        """Add the tensors that the format stores to `tensors`, and return each matrix's record for the manifest."""
        parts = packed_parts(self._format, self.weight, self._task.experts, self.chosen)
        if self._scheme == FLOAT:
            W = self._load_chosen(self.weight).cpu()
            packed = [self._format.keep(self.weight, W[index], expert) for index, expert in parts]
        else:
            codec = self._format.codec(self.weight, self._scheme)
            quantized = QuantizedTensor.join([self._pieces.pop(first) for first in sorted(self._pieces)])
            input_scales = self._input_scales([expert for _, expert in parts])
            packed = []
            for (index, expert), input_scale in zip(parts, input_scales, strict=True):
                encoded = codec.encode(quantized[index]) | input_scale
                basis = self._basis[index] if self._basis else None
                packed.append(self._format.pack(self.weight, self._scheme, encoded, basis, expert))
            tensors |= self._kept_for_distillation(codec, quantized)
        if self._format.cache_bytes(self.weight):
            packed[0] |= self._format.pack_cache(self.weight, self._quantizer.cache_scales(self.weight))
        for part in packed:
            tensors |= part
        return self._outcomes(packed)

    def _load_chosen(self, weight: Weight) -> Tensor:
        W = self._quantizer.load(weight, self._task.experts)
        return W if len(self.chosen) == len(W) else W[torch.tensor(self.chosen)]

    def _recover_codes(self, codec: Codec, W: Tensor) -> bool:
        """Take the codes of floats that lie on the codec's grid, and return whether they do."""
        # One row rules out almost every matrix cheaply.
        quantized = codec.recover(W[:1, :1].cpu()) and codec.recover(W.cpu())
        if not quantized:
            return False
        self._pieces[0] = quantized
        step = max(1, self._quantizer.weights.backend.batches.elements // W[:, 0].numel())
        for first in range(0, W.shape[1], step):
            rows = slice(first, first + step)
            self._squared_norms += _squared_norms(quantized[:, rows].decode(), W[:, rows].cpu())
        return True

    def _outer_scales(self, codec: Codec, W: Tensor) -> Tensor:
        """Return the scales that rows share. Weights that the runtime fuses all take the least global scale."""
        scales = codec.outer_scales(W)
        if codec.has_global_scale:
            for other in self._quantizer.fused_with(self.weight):
                scales = scales.minimum(codec.outer_scales(self._load_chosen(other))[:, :1])
        return scales

    def _input_scales(self, experts: list[int | None]) -> list[Tensors]:
        """Return each part's scale for rounding its inputs, if it has one. A repacked matrix keeps its old scale."""
        weights = self._quantizer.weights
        rounding = self._format.inputs(self.weight, self._scheme)
        if not rounding or not rounding.is_calibrated:
            return [{} for _ in experts]
        smoothing = self._quantizer.smoothing.columns.get(self.weight.name)
        observed = self._quantizer.observations.input_scale(self.weight, rounding, smoothing)
        scales = []
        for expert in experts:
            stored = stored_input_scale(weights, self.weight, expert, rounding) if self._is_repacked else None
            scales.append({"input_scale": (observed if stored is None else stored).clone()})
        return scales

    def _kept_for_distillation(self, codec: Codec, quantized: QuantizedTensor) -> Tensors:
        """Return the codes and scales if distillation can tune them, or else only the dequantized values."""
        if not (self._task.keeps_codes and self.problem and self.weight.quantizable) or self.values is None:
            return {}
        is_tunable = codec.tuning and not self._basis
        return kept_tensors(self.weight.name, self.chosen, quantized if is_tunable else self.values[self.chosen])

    def _outcomes(self, packed: list[Tensors]) -> list[Outcome]:
        nbytes = sum(tensor.nbytes for part in packed for tensor in part.values()) // len(self.chosen)
        smoothed = self._quantizer.smoothing.changes(self.weight)
        outcomes = []
        # There is either a part for each matrix, or one for them all.
        for index, (figures, part) in enumerate(zip(self._figures, cycle(packed))):
            if "tokens" in figures:  # It was rounded here, and not kept in float or repacked.
                figures["squared_error"], figures["squared_norm"] = self._squared_norms[index].tolist()
                figures["loss"] = None if self._importance is None else float(self._losses[index])
            outcomes.append(Outcome(str(self._scheme), tuple(part), nbytes, smoothed=smoothed, **figures))
        return outcomes


def _save(task: Task, loaded: list[_Matrices], tensors: Tensors, outcomes: list[list[Outcome]]) -> None:
    """Save a task's dequantized values, if they are wanted, and then its result, which marks it as finished."""
    values: Tensors = {}
    by_matrix: dict[str, dict[int, Outcome]] = {name: {} for name in task.schemes}
    for matrices, of_matrices in zip(loaded, outcomes, strict=True):
        weight = matrices.weight
        by_matrix[weight.name].update(zip(matrices.chosen, of_matrices, strict=True))
        if matrices.values is not None:
            values[weight.name] = matrices.values if weight.stacked else matrices.values[0]
    if values:
        save_atomically(values, task.values_file)
    notes = {name: [asdict(found[index]) for index in sorted(found)] for name, found in by_matrix.items()}
    save_with_notes(tensors, notes, task.result)


def _squared_norms(decoded: Tensor, W: Tensor) -> Tensor:
    """Return ‖W − Ŵ‖² and ‖W‖² for each matrix, as [matrices, 2]. `decoded` is Ŵ, and is overwritten."""
    W = W.float()
    error_norms = torch.linalg.vector_norm(decoded.sub_(W), dim=-1)
    weight_norms = torch.linalg.vector_norm(W, dim=-1)
    row_norms: Tensor = torch.stack([error_norms, weight_norms], 1)
    return row_norms.cpu().double().square().sum(-1)
