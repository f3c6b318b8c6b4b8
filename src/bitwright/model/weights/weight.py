"""A model's weights as Bitwright sees them, however a checkpoint happens to store them."""

import math
from dataclasses import dataclass

from bitwright.model.graph.roles import QUANTIZABLE, TOWERS, Role, role_of

#: What some families call an MLP's projections.
NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class Weight:
    """One tensor, or one projection of all a layer's experts as a stack of shape [experts, rows, columns]."""

    name: str
    role: Role
    layer: int | None
    shape: tuple[int, ...]
    dtype: str
    #: The stored tensors: one, or one per expert.
    sources: tuple[str, ...]
    #: The parameters of the graph that it fills: one, unless Transformers splits it.
    fills: tuple[str, ...] = ()
    #: Whether it is measured and rounded. Everything else keeps its values unless the user insists.
    quantizable: bool = False
    #: Its name in the checkpoints that the model's makers publish.
    published: str | None = None
    shared_input_group: str | None = None
    #: The site that ends its sublayer, by writing to the residual stream.
    writer: str | None = None
    #: Whether the stored tensor has its last two axes the other way round.
    transposed: bool = False
    #: Where this projection's rows start in a stored tensor that fuses gate and up, and how far apart they lie.
    first_row: int = 0
    row_step: int = 1

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def part(self) -> str:
        """The module's own name, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def stacked(self) -> bool:
        return self.quantizable and len(self.shape) == 3

    @property
    def matrices(self) -> int:
        return self.shape[0] if self.stacked else 1

    @property
    def is_table(self) -> bool:
        return self.quantizable and self.role is Role.EMBEDDING

    @property
    def writes_residual(self) -> bool:
        return self.writer == self.input_group

    @property
    def roundable(self) -> bool:
        """Quantizable, or a linear of a tower or a router, which is rounded only on request."""
        linear = len(self.shape) == 2 and self.name.endswith(".weight") and "embed" not in self.part
        return self.quantizable or (linear and self.role in (*TOWERS, Role.ROUTER))

    @property
    def drafts(self) -> bool:
        """Whether it is a matrix of a multi-token-prediction block, other than one that chooses."""
        matrix = self.role is Role.MTP and len(self.shape) == 2 and self.name.endswith(".weight")
        return matrix and role_of(self.name) in (*QUANTIZABLE, Role.OTHER)

    def expert_module(self, expert: int, *, numbered: bool) -> str:
        """One matrix of a stack, as a checkpoint that stores them singly names it."""
        return f"{self.module.rpartition('.')[0]}.{expert}.{NUMBERED[self.part] if numbered else self.part}"

    def runs(self, elements: int) -> list[slice]:
        """Runs of the first axis with about so many elements each."""
        length = self.shape[0] if self.shape else 1
        step = max(1, elements * length // max(1, self.parameters))
        return [slice(first, min(length, first + step)) for first in range(0, length, step)]

    @property
    def input_group(self) -> str:
        """The name of the Hessian that judges this weight. Gate and up share one."""
        return self.shared_input_group or self.module
