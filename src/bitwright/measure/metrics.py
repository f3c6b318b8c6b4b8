"""From saved statistics to the metrics that pricing and rounding use."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from bitwright.codecs.scheme import Scheme
from bitwright.measure.measurements import Measurements
from bitwright.measure.statistics import Statistics
from bitwright.model.graph.roles import Role
from bitwright.model.weights.rotation import UNTURNED, Rotation
from bitwright.model.weights.weight import Weight
from bitwright.solver.basis import Basis
from bitwright.solver.groups import BlockLDL
from bitwright.solver.hessian import factor, loosen, regularize
from bitwright.solver.placement import solver_device
from bitwright.solver.rows import OutputLDL

_GATED_WORTH = 0.125  # behind a gate, few channels are active at once, so a token tells less about H
_TEMPERED_WORTH = 2.0  # an expert's tokens are weighted more evenly, so each tells more


@dataclass(frozen=True)
class Hessians:
    """Some of a site's experts, or its one matrix."""

    #: Regularized [matrices, columns, columns]. Without calibration, None; `diagonal` [matrices, columns] stands in.
    H: Tensor | None
    diagonal: Tensor
    #: Per weight [matrices, rows]: the KL that a unit of each row's e H eᵀ adds. Empty without calibration.
    importance: dict[str, Tensor]
    tokens: Tensor
    #: Whether a thinly fed matrix leans on its layer's pooled Hessian.
    pooling: bool = False
    #: For each tile of rows, where errors are fed back along rows too. `importance` allows for it.
    tiles: tuple[OutputLDL, ...] = ()
    #: Whether the text may be of one kind alone, and whether the input is behind a gate.
    narrow: bool = False
    gated: bool = False
    #: `importance` as it would be without feedback along rows.
    plain_importance: dict[str, Tensor] = field(default_factory=dict)
    #: Per matrix, the median channel's share of the measured H's trace.
    median_share: Tensor | None = None
    #: H is shrunk as it was before this turn. After it, the largest channels are part of every entry of the diagonal.
    turn: Rotation = UNTURNED
    _metrics: dict[tuple[int, int], BlockLDL] = field(default_factory=dict, init=False)
    # Before Python 3.12, a cached property would let only one thread at a time factor.
    _pivots: list[Tensor] = field(default_factory=list, init=False)

    def pivots(self, basis: Basis | None) -> Tensor:
        """What a unit of rounding error costs in each column, after feedback."""
        if self.H is None:
            return self.diagonal
        if basis:
            return factor(basis.hessian(self.H)).pivots
        if not self._pivots:
            self._pivots.append(factor(self.H).pivots)
        return self._pivots[0]

    def metric(self, basis: Basis | None, group: int, run: int = 1) -> BlockLDL:
        """Weights that share this input share the metric, unless they differ in basis or group."""
        device = solver_device(self.diagonal.device)
        if self.H is None:  # a rotation spreads each channel over many
            return BlockLDL.diagonal((torch.ones_like(self.diagonal) if basis else self.diagonal).to(device))
        if basis:
            return BlockLDL.of(basis.hessian(self.H), group, device, run)
        if (group, run) not in self._metrics:
            self._metrics.clear()  # each is as large as H several times over
            self._metrics[group, run] = BlockLDL.of(self.H, group, device, run)
        return self._metrics[group, run]

    def subset(self, chosen: list[int]) -> "Hessians":
        if len(chosen) == len(self.tokens):
            return self
        index = torch.tensor(chosen)
        importance = {name: rows[index] for name, rows in self.importance.items()}
        H = None if self.H is None else self.H[index]
        return replace(self, H=H, diagonal=self.diagonal[index], importance=importance, tokens=self.tokens[index])

    def for_scheme(self, scheme: Scheme) -> "Hessians":
        if not (self.narrow and scheme.is_coarse) or self.H is None:
            return self
        return replace(self, H=self.turn.hessian(loosen(self.turn.hessian(self.H, undo=True), gated=self.gated)))

    def rescaled(self, columns: Tensor | None, rows: Mapping[str, Tensor]) -> "Hessians":
        """For weights whose columns have been multiplied by `columns`, and whose rows divided by their `rows`."""
        importance = {name: own * rows[name] ** 2 if name in rows else own for name, own in self.importance.items()}
        if columns is None:
            return replace(self, importance=importance)
        s = columns.to(self.diagonal.device)
        H = None if self.H is None else self.H.div(s).div_(s[:, None])
        return replace(self, H=H, diagonal=self.diagonal / s**2, importance=importance)

    def fallbacks(self, metric: BlockLDL) -> list[str | None]:
        """Per matrix, how it departs from the full recipe, if it does."""
        if self.H is None:
            return [None] * len(self.tokens)
        starved = (2 * self.tokens <= self.H.shape[-1]).tolist()
        return [
            _fallback(*case, self.pooling)
            for case in zip(self.tokens.tolist(), starved, metric.failed.tolist(), strict=True)
        ]


def expert_runs(weight: Weight, elements: int) -> list[slice]:
    """A stack's matrices, as many at a time as are solved together. All an expert's projections have the same runs."""
    matrices, step = weight.matrices, max(1, elements // max(weight.shape[-2:]) ** 2)
    return [slice(start, min(start + step, matrices)) for start in range(0, matrices, step)]


def unmeasured_batch(weight: Weight, count: int, probed: Tensor | None, device: torch.device) -> Hessians:
    diagonal = torch.ones(count, weight.shape[-1]) if probed is None else probed
    return Hessians(None, diagonal.to(device), {}, torch.zeros(count, dtype=torch.long))


def measured_batch(
    input_group: list[Weight], statistics: Statistics, measurements: Measurements, turn: Rotation
) -> Hessians:
    first, diagonal = input_group[0], statistics.H.new_ones(statistics.H.shape[:2])
    # All experts read the same residual stream, so their pooled Hessian is a better guess than a diagonal.
    pooling = first.stacked and not first.writes_residual
    gated = first.writes_residual and first.role is not Role.ATTENTION
    worth = (_GATED_WORTH if gated else 1.0) * (_TEMPERED_WORTH if first.stacked else 1.0)
    pooled = turn.hessian(measurements.pooled(first.input_group), undo=True) if pooling else None
    H = turn.hessian(statistics.H, undo=True)
    H = turn.hessian(regularize(H, worth * statistics.tokens, pooled, shrink_more=measurements.shrink_more))
    tiles = measurements.row_metrics(first)
    shares = statistics.shares * statistics.magnitude[:, None]
    plain, importance = (
        dict(
            zip((w.name for w in input_group), own.cpu().split([w.shape[-2] for w in input_group], dim=1), strict=True)
        )
        for own in (shares, shares * torch.cat([tile.discount for tile in tiles]) if tiles else shares)
    )
    measured, narrow = statistics.H.diagonal(dim1=-2, dim2=-1), measurements.shrink_more
    median = (measured.median(-1).values / measured.sum(-1)).nan_to_num(0.0)
    return Hessians(H, diagonal, importance, statistics.tokens, pooling, tiles, narrow, gated, plain, median, turn)


def _fallback(tokens: int, starved: bool, failed: bool, pooling: bool) -> str | None:
    if failed:
        return "its Hessian is not positive definite: rounded on the diagonal, without error feedback"
    if not starved:
        return None
    cause = "too few tokens reached it" if tokens else "no token reached it"
    means = "the pooled Hessian of its layer" if pooling else "little or no error feedback"
    return f"{cause}: rounded with {means}"
