"""What a number type must provide."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from bitwright.solver.grid import Rounded
from bitwright.solver.groups import GroupMetric

Tensors = dict[str, Tensor]


class Codec(ABC):
    """Rounding calls `outer_scales` on whole matrices, `search` on any of their rows, and `encode` on all of them."""

    #: How many consecutive columns the metric must keep together.
    group: int
    #: How many of them are rounded as one, and so must keep their order.
    run: ClassVar[int] = 1

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Exactly the bytes of what `encode` returns for a matrix, or a stack of them."""

    def outer_scales(self, W: Tensor) -> Tensor:
        """Scales that several rows of W [matrices, rows, columns] share, repeated for each: [matrices, rows, any]."""
        return W.new_empty(*W.shape[:2], 0)

    @abstractmethod
    def search(
        self, W: Tensor, outer: Tensor, *, metric: GroupMetric, descents: int = 0, trials: int = 0
    ) -> tuple[Rounded, Tensor]:
        """Round some rows, given their outer scales, as `solver.solve` does. Also returns each row's e H eᵀ."""

    @abstractmethod
    def encode(self, rounded: Rounded) -> Tensors:
        """The stored parts, for a format to name."""

    def recover(self, W: Tensor) -> Rounded | None:
        """W [..., columns] as it is, if it is on one of this type's grids already. Ruling that out must be cheap."""
        return None

    def holds(self, rounded: Rounded) -> bool:
        """Whether these very codes, scales and biases can be stored."""
        return False
