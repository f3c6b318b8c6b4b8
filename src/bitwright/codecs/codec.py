"""The interface that every number type implements."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL

Tensors = dict[str, Tensor]


class Tuning(NamedTuple):
    """What distillation can still change once the codes are fixed."""

    #: There is one gain for each `span` columns of a row.
    span: int
    #: Whether each span has an offset too.
    offsets: bool = False


class Codec(ABC):
    """A number type, which can quantize matrices and pack them.

    Rounding calls `outer_scales` on whole matrices, `search` on any subset of their rows, and `encode` on all rows.
    """

    #: Act-order must keep this many consecutive columns together.
    group: int
    #: This many columns are quantized as one vector, and so must keep their order.
    vector_dim: ClassVar[int] = 1
    #: Whether the column weights of a diagonal Hessian can change what `search` returns.
    searches_grids = True
    #: Whether a whole matrix has one outer scale. Matrices that must share it take the least of theirs.
    has_global_scale = False

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Return the exact size of what `encode` gives for a matrix, or a stack of matrices, of this shape."""

    def outer_scales(self, W: Tensor) -> Tensor:
        """Return the scales that are fixed before the search, for W [matrices, rows, columns].

        They are [matrices, rows, any]. A scale that several rows share is repeated for each. Most types have none.
        """
        return W.new_empty(*W.shape[:2], 0)

    @abstractmethod
    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        """Quantize some rows W [matrices, rows, columns], given their outer scales and the factors of their Hessian.

        Return them with each row's loss e H eᵀ. `descents` and `trials` are those of `solver.gptq.gptq`.
        """

    @abstractmethod
    def encode(self, quantized: QuantizedTensor) -> Tensors:
        """Pack quantized weights into the tensors that are stored. The format gives those their final names."""

    @property
    def tuning(self) -> Tuning | None:
        """What distillation may tune, or None if the scales are too coarse for it or the codes too fine to gain."""
        return None

    def tuned(self, quantized: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        """Return the same codes on the storable grids nearest to gain · ŵ + offset. Both are [..., rows, spans]."""
        raise NotImplementedError

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        """Return the codes and scales of W [..., columns] if it is on this type's grids already, or else None.

        The answer None must be cheap, since it is the usual one.
        """
        return None

    def holds(self, quantized: QuantizedTensor) -> bool:
        """Return whether this type can store exactly these codes, scales and biases."""
        return False
