"""Learn the scales and biases of a rounded model from the source's logits, with every code held.

Rounding sees one matrix at a time, through a quadratic. This sees the KL itself, through the whole model, as the
end-to-end stage of EfficientQAT (arXiv 2407.11062) does.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.codecs.codec import Tensors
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
from bitwright.round.kept import RoundedWeights
from bitwright.round.tunable import Joined, Tunable

#: Adam's first step: for a gain or an offset, in rounding errors; for a norm or a router, in its own size.
RATE, FLOAT_RATE = 0.015, 0.002
STEP_TOKENS = 512
#: So many tokens of the lesson are not learned from, and judge the result.
JUDGING_TOKENS = 1024

_BETAS, _EPSILON = (0.8, 0.97), 1e-12


class Lesson(NamedTuple):
    """Windows [count, length], and the input of the source's head for them."""

    windows: Tensor
    features: Tensor

    def part(self, rows: slice | Tensor) -> "Lesson":
        return Lesson(self.windows[rows], self.features[rows])


class Distilled(NamedTuple):
    #: Gains and offsets by `line_names`, and whole floats by their own.
    tensors: Tensors
    #: The KL of the windows that judge.
    before: float
    after: float


def line_names(name: str, index: int) -> tuple[str, str]:
    return f"{name}/{index}/gains", f"{name}/{index}/offsets"


def step_tokens(inventory: Inventory) -> int:
    """An expert sees only a part of them, and must still be decoded for each step."""
    return STEP_TOKENS * (2 if inventory.experts else 1)


def refitted(inventory: Inventory, roles: Collection[Role]) -> list[Weight]:
    """The floats of these roles that text reaches, and that are parameters by themselves."""
    alone = (own[0] for name, own in inventory.filling.items() if name not in inventory.conversions and len(own) == 1)
    return [w for w in alone if w.role in roles and w.fills[0] in inventory.graph.used]


def distil(
    source: BlockModel,
    rounded: RoundedWeights,
    target: Format,
    floats: list[Weight],
    lesson: Lesson,
    seed: int,
    advance: Advance,
) -> Distilled:
    """One pass over the lesson. Its first windows judge."""
    count, length = lesson.windows.shape
    judging, step = max(1, min(JUDGING_TOKENS // length, count // 4)), max(1, step_tokens(source.inventory) // length)
    batches = (judging + torch.randperm(count - judging, generator=torch.Generator().manual_seed(seed))).split(step)
    student = Student(source, rounded, target)
    with student.present():

        @torch.no_grad()
        def judge() -> float:
            each = [student.loss(lesson.part(rows)) * len(rows) for rows in torch.arange(judging).split(step)]
            advance(judging / 2)
            return sum(each) / judging

        before, learned = judge(), {w.name: student.model.module.get_parameter(w.fills[0]) for w in floats}
        groups = [{"params": [own for matrix in student.tunables.values() for own in matrix.parameters], "lr": RATE}]
        groups += [{"params": [own.requires_grad_()], "lr": FLOAT_RATE * _size(own)} for own in learned.values()]
        optimizer = torch.optim.Adam(groups, betas=_BETAS, eps=_EPSILON, foreach=False)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / len(batches))
        for rows in batches:
            with torch.enable_grad(), source.backend.differentiating():
                student.loss(lesson.part(rows))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            release_memory()
            advance(len(rows))
        for key, matrix in student.tunables.items():
            learned |= dict(zip(line_names(*key), matrix.lines(), strict=False))
        return Distilled({name: own.detach().cpu() for name, own in learned.items()}, before, judge())


class Student:
    """The whole rounded model, beside the source's head."""

    def __init__(self, source: BlockModel, rounded: RoundedWeights, target: Format) -> None:
        self.model, self._source, self._rounded, self._target = BlockModel(rounded), source, rounded, target
        #: By weight and expert.
        self.tunables: dict[tuple[str, int], Tunable] = {}

    @contextmanager
    def present(self) -> Iterator[None]:
        with self._source.loaded("head"), held_by(self.model, self._hold), ExitStack() as hooks:
            for block in self.model.module.get_submodule(self.model.graph.blocks).children():
                hooks.enter_context(block.register_forward_hook(_release_holes))
            yield

    def loss(self, lesson: Lesson) -> float:
        """The mean KL. Where gradients are enabled, it is also differentiated."""
        device = self.model.device
        with torch.no_grad():
            p = probabilities(self._source.head(lesson.features.to(device).flatten(0, 1)[None])[1][0])
        with MatmulAttention():
            logits = self.model.module(input_ids=lesson.windows.to(device).clone(), use_cache=False).logits
        q = probabilities(logits.detach().flatten(0, 1))
        kl = float(torch.xlogy(p, p / q).sum()) / len(p)
        if logits.requires_grad:
            logits.backward(q.sub_(p).view_as(logits))
        return kl

    def _hold(self, weights: list[Weight], expert: int | None, **_uses: bool) -> LowBitMatrix:
        parts, precision = list[LowBitMatrix](), self.model.backend.precision
        for weight in weights:
            values, scheme, error = self._rounded.matrix(weight, expert or 0)
            if scheme and (tuning := self._target.codec(weight, scheme).tuning):
                matrix = Tunable(values.to(self.model.device), tuning, error, precision)
                parts.append(self.tunables.setdefault((weight.name, expert or 0), matrix))
            else:
                parts.append(Floats(values.to(self.model.device), precision))
        return Joined(parts) if len(parts) > 1 else parts[0]


def _release_holes(_block: object, _inputs: object, output: object) -> None:
    """After a block, in both directions. Each tuned matrix leaves a hole in the heap between the saved activations."""
    release_memory()
    for tensor in leaves(output):
        if tensor.requires_grad:
            tensor.register_hook(lambda _: release_memory())


def _size(parameter: Tensor) -> float:
    return float(parameter.detach().abs().flatten().cpu().median())
