"""What a number type must provide."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL

Tensors = dict[str, Tensor]


class Tuning(NamedTuple):
    """What can still change once the codes are fixed: a gain for each `span` columns, and perhaps an offset."""

    span: int
    offsets: bool = False


class Codec(ABC):
    """Rounding calls `outer_scales` on whole matrices, `search` on any of their rows, and `encode` on all of them."""

    #: How many consecutive columns the metric must keep together.
    group: int
    #: How many of them are rounded as one, and so must keep their order.
    vector_dim: ClassVar[int] = 1
    #: Whether the weights of a diagonal metric can change what `search` gives.
    searches_grids = True
    #: Whether its outer scale is one for a whole matrix. Matrices that must share it take the least of theirs.
    has_global_scale = False

    @property  # SHIM
    def run(self) -> int:  # SHIM
        return self.vector_dim  # SHIM

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Exactly the bytes of what `encode` returns for a matrix, or a stack of them."""

    def outer_scales(self, W: Tensor) -> Tensor:
        """Scales that several rows of W [matrices, rows, columns] share, repeated for each: [matrices, rows, any]."""
        return W.new_empty(*W.shape[:2], 0)

    @abstractmethod
    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        """Round some rows, given their outer scales, as `solver.solve` does. Also returns each row's e H eᵀ."""

    @abstractmethod
    def encode(self, rounded: QuantizedTensor) -> Tensors:
        """The stored parts, for a format to name."""

    @property
    def tuning(self) -> Tuning | None:
        """None where the scales are too coarse for small changes, or the codes too fine to gain from them."""
        return None

    def tuned(self, rounded: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        """The same codes, on the stored grids nearest to gain · value + offset. Both are [..., rows, spans]."""
        raise NotImplementedError

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        """W [..., columns] as it is, if it is on one of this type's grids already. Ruling that out must be cheap."""
        return None

    def holds(self, rounded: QuantizedTensor) -> bool:
        """Whether these very codes, scales and biases can be stored."""
        return False
