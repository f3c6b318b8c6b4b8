"""Learn the scales and biases of a rounded model from the source's logits, while every code stays fixed.

Rounding sees one matrix at a time, through a quadratic. Distillation sees the KL itself, through the whole model, as
the end-to-end stage of EfficientQAT (arXiv 2407.11062) does.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.plan import Plan
from bitwright.backend.memory import release_memory
from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import FLOAT
from bitwright.formats.base import Format
from bitwright.model.graph.provenance import leaves
from bitwright.model.graph.roles import Role
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.generate import probabilities
from bitwright.model.run.lowbit import Floats, LowBitMatrix
from bitwright.model.run.resident import held_by
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.progress import Advance
from bitwright.recipe import current_recipe
from bitwright.round.kept import RoundedWeights, packed_tensors, read_kept
from bitwright.round.tasks import Task, packed_parts
from bitwright.round.tunable import Joined, Tunable
from bitwright.store.scratch import Saved, save_with_notes

#: A step of Adam takes so many tokens in a dense model.
STEP_TOKENS = 512
#: So many tokens are not learned from, and validate the result.
VALIDATION_TOKENS = 1024

_ADAM_BETAS = 0.8, 0.97
_ADAM_EPSILON = 1e-12


class TeacherBatch(NamedTuple):
    """Some text, with what the source makes of it."""

    #: [count, length]: the token ids.
    windows: Tensor
    #: [count, length, hidden]: the input of the source's head, which is far smaller than its logits.
    features: Tensor

    def part(self, rows: slice | Tensor) -> "TeacherBatch":
        """Return some of the windows."""
        return TeacherBatch(self.windows[rows], self.features[rows])


class Distilled(NamedTuple):
    """The result of distillation."""

    #: Gains and offsets under `_adjustment_names`, and refitted float weights under their own names.
    tensors: Tensors
    #: The KL on the validation windows, before and after.
    before: float
    after: float


def is_worth_distilling(target: Format, plan: Plan | None = None) -> bool:
    """Return whether a job gains enough from distillation to be worth its time or, without a plan, whether it could."""
    if target.options.refit:
        return True
    # On a real mixture of experts, it gained nothing and took over a quarter of the job's time.
    if target.inventory.experts:
        return False
    if plan is None:
        return True
    rounded = [entry for entry in plan.tensors if entry.scheme != FLOAT.name]
    bits = 8 * sum(entry.bytes for entry in rounded)
    parameters = sum(math.prod(entry.shape) for entry in rounded)
    return bits <= current_recipe().distillation_max_bpw * parameters


def step_tokens(inventory: Inventory) -> int:
    """Return the tokens of one step. An expert sees only some, and must still be decoded, so experts get more."""
    return STEP_TOKENS * (2 if inventory.experts else 1)


def refitted(inventory: Inventory, roles: Collection[Role]) -> list[Weight]:
    """Return the float weights of these roles that can be learned: whole parameters that text reaches."""
    whole = [
        weights[0]
        for parameter, weights in inventory.filling.items()
        if parameter not in inventory.conversions and len(weights) == 1
    ]
    return [weight for weight in whole if weight.role in roles and weight.fills[0] in inventory.graph.used]


def distil(
    source: BlockModel,
    rounded: RoundedWeights,
    target: Format,
    floats: list[Weight],
    teacher: TeacherBatch,
    seed: int,
    advance: Advance,
) -> Distilled:
    """Learn the rounded model's gains and offsets, and the weights `floats`, in one pass over the teacher's windows.

    The first windows are held out for validation. The learning rate falls linearly to zero.
    """
    count, length = teacher.windows.shape
    held_out = max(1, min(VALIDATION_TOKENS // length, count // 4))
    step = max(1, step_tokens(source.inventory) // length)
    shuffled = held_out + torch.randperm(count - held_out, generator=torch.Generator().manual_seed(seed))
    batches = shuffled.split(step)
    student = Student(source, rounded, target)

    @torch.no_grad()
    def validate() -> float:
        total = sum(student.loss(teacher.part(rows)) * len(rows) for rows in torch.arange(held_out).split(step))
        advance(held_out / 2)
        return total / held_out

    with student.loaded():
        before = validate()
        learned = {weight.name: student.model.module.get_parameter(weight.fills[0]) for weight in floats}
        optimizer = _optimizer(student.tunables.values(), learned.values())
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / len(batches))
        for rows in batches:
            with torch.enable_grad(), source.backend.differentiating():
                student.loss(teacher.part(rows))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            release_memory()
            advance(len(rows))
        tensors: Tensors = dict(learned)
        for (name, index), matrix in student.tunables.items():
            tensors.update(zip(_adjustment_names(name, index), matrix.adjustments(), strict=False))
        return Distilled({name: tensor.detach().cpu() for name, tensor in tensors.items()}, before, validate())


def _optimizer(matrices: Collection[Tunable], floats: Collection[Tensor]) -> torch.optim.Adam:
    """Return Adam over the matrices' parameters and the floats, each of which has a rate in proportion to its size."""
    recipe = current_recipe()
    parameters = [parameter for matrix in matrices for parameter in matrix.parameters]
    groups = [{"params": parameters, "lr": recipe.distillation_rate}]
    for parameter in floats:
        size = float(parameter.detach().abs().flatten().cpu().median())
        groups.append({"params": [parameter.requires_grad_()], "lr": recipe.distillation_float_rate * size})
    return torch.optim.Adam(groups, betas=_ADAM_BETAS, eps=_ADAM_EPSILON, foreach=False)


class Student:
    """The whole rounded model, beside the source's head."""

    def __init__(self, source: BlockModel, rounded: RoundedWeights, target: Format) -> None:
        self.model = BlockModel(rounded.source.then(rounded))
        self._source = source
        self._rounded = rounded
        self._target = target
        #: The matrices that are learned, by weight and expert.
        self.tunables: dict[tuple[str, int], Tunable] = {}

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Hold the whole model and the source's head on the device."""
        with self._source.loaded("head"), held_by(self.model, self._matrix), ExitStack() as hooks:
            for block in self.model.module.get_submodule(self.model.graph.blocks).children():
                hooks.enter_context(block.register_forward_hook(_release_holes))
            yield

    def loss(self, teacher: TeacherBatch) -> float:
        """Return the mean KL(p ‖ q) from the source's p. Where gradients are enabled, it is also differentiated."""
        device = self.model.device
        with torch.no_grad():
            # The source's logits get no name, so that they are freed at once.
            p = probabilities(self._source.head(teacher.features.to(device).flatten(0, 1)[None])[1][0])
        with MatmulAttention():
            logits = self.model.module(input_ids=teacher.windows.to(device).clone(), use_cache=False).logits
        q = probabilities(logits.detach().flatten(0, 1))
        kl = float(torch.xlogy(p, p / q).sum()) / len(p)
        if logits.requires_grad:
            logits.backward(q.sub_(p).view_as(logits))  # The gradient of the KL at the logits is q − p.
        return kl

    def _matrix(self, weights: list[Weight], expert: int | None, **_uses: bool) -> LowBitMatrix:
        """Return the matrix that stands in the model for these weights, one above the other."""
        device = self.model.device
        precision = self.model.backend.precision
        parts: list[LowBitMatrix] = []
        for weight in weights:
            values, scheme, error = self._rounded.matrix(weight, expert or 0)
            tuning = self._target.codec(weight, scheme).tuning if scheme else None
            if tuning:
                matrix = Tunable(values.to(device), tuning, error, precision)
                parts.append(self.tunables.setdefault((weight.name, expert or 0), matrix))
            else:
                parts.append(Floats(values.to(device), precision))
        return Joined(parts) if len(parts) > 1 else parts[0]


def _release_holes(_block: object, _inputs: object, output: object) -> None:
    """Trim the heap after a block, in both directions. Each tuned matrix leaves a hole between saved activations."""
    release_memory()
    for tensor in leaves(output):
        if tensor.requires_grad:
            tensor.register_hook(lambda _: release_memory())


def repack(target: Format, task: Task, learned: Saved, result: Path) -> None:
    """Pack a task's matrices again with what distillation has `learned`, and save them as `result`."""
    saved = Saved(task.result)
    tensors = packed_tensors(saved)
    notes = saved.notes()
    for name in task.schemes:
        weight = target.inventory.weights[name]
        if name in learned.tensors:
            tensors |= target.keep(weight, learned.load(name), None)
            notes[name][0]["refitted"] = True
        for scheme, chosen, form in read_kept(task, name):
            adjustments = _load_adjustments(learned, name, [task.experts.start + index for index in chosen])
            if not adjustments or isinstance(form, Tensor):
                continue
            codec = target.codec(weight, scheme)
            tuned = codec.tuned(form, *adjustments)
            for index, expert in packed_parts(target, weight, task.experts, chosen):
                tensors |= target.pack(weight, scheme, codec.encode(tuned[index]), None, expert)
    save_with_notes(tensors, notes, result)


def _load_adjustments(learned: Saved, name: str, indices: list[int]) -> list[Tensor]:
    """Return the gains and then the offsets [matrices, rows, spans] of some matrices, as far as they were learned."""
    by_matrix = [_adjustment_names(name, index) for index in indices]
    adjustments = []
    for keys in zip(*by_matrix, strict=True):
        if keys[0] in learned.tensors:
            adjustments.append(torch.stack([learned.load(key) for key in keys]))
    return adjustments


def _adjustment_names(name: str, index: int) -> tuple[str, str]:
    return f"{name}/{index}/gains", f"{name}/{index}/offsets"
