"""A metric in the form in which the solver takes it: a group of columns at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.solver.hessian import between_blocks, between_runs, factor


class Coupling(NamedTuple):
    """How each group's loss depends on the other groups."""

    #: [matrices, columns, columns]: what each column's target takes of their errors.
    shift: Tensor
    #: [matrices, groups, group, group]: what missing that target costs.
    blocks: Tensor
    #: For a codebook: what each column takes of the misses of its group's earlier runs, and its weight in its own.
    runs: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class BlockLDL:
    """Everything is in `order`, which keeps each group's columns together. A diagonal metric has only `pivots`."""

    #: [matrices, columns]
    pivots: Tensor
    #: Per matrix, whether its Hessian could not be factored and only the diagonal is used.
    failed: Tensor
    order: Tensor | None = None
    #: [matrices, groups, group, group]: what each column takes of earlier errors in its own group.
    feedback: Tensor | None = None
    #: With earlier groups, once later ones have made up for what they can.
    forward: Coupling | None = None
    #: With all other groups held.
    around: Coupling | None = None

    @classmethod
    def diagonal(cls, weights: Tensor) -> "BlockLDL":
        """Of column weights [matrices, columns] alone."""
        return cls(weights, torch.zeros(len(weights), dtype=torch.bool))

    @classmethod
    def join(cls, metrics: Sequence["BlockLDL"]) -> "BlockLDL":
        """Of the matrices of them all, which must be alike in form."""
        return metrics[0] if len(metrics) == 1 else cls(*_joined([tuple(vars(own).values()) for own in metrics]))

    @classmethod
    def of(cls, H: Tensor, group: int, device: torch.device | None = None, run: int = 1) -> "BlockLDL":
        """Where a code stands for a `run` of columns, those of a group stay in their order."""

        def coupling(shift: Tensor, blocks: Tensor) -> Coupling:
            runs = between_runs(blocks, run) if run > 1 else None
            return Coupling(shift.to(device), blocks.to(device), runs and (runs[0].to(device), runs[1].to(device)))

        metric = factor(H, group, sort_inside=run == 1)
        shift, within = between_blocks(metric, group)
        blocks = _blocks(metric.H, group).contiguous()
        around = (torch.linalg.inv(blocks) @ metric.H.unflatten(1, (-1, group))).flatten(1, 2)
        _blocks(around, group).zero_()
        return cls(
            metric.pivots.gather(1, metric.order).to(device),
            metric.failed,
            metric.order.to(device),
            _blocks(metric.feedback, group).contiguous().to(device),
            coupling(shift, torch.stack(within, 1)),
            coupling(around, blocks),
        )


def _joined(parts: Sequence[Any]) -> Any:
    if parts[0] is None or isinstance(parts[0], Tensor):
        return None if parts[0] is None else torch.cat(list(parts))
    fields = map(_joined, zip(*parts, strict=True))
    return Coupling(*fields) if isinstance(parts[0], Coupling) else tuple(fields)


def _blocks(square: Tensor, size: int) -> Tensor:
    """A view of the blocks on the diagonal."""
    tiled: Tensor = square.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return tiled.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
