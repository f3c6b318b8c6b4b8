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
    #: The name of its `input_group`, where that is not simply its module's.
    shared_input_group: str | None = None
    #: The input group of the output projection that ends its sublayer, by writing to the residual stream.
    writer: str | None = None
    #: Whether the stored tensor has its last two axes the other way round.
    transposed: bool = False
    #: Where this projection's rows start in a stored tensor that fuses gate and up, and how far apart they lie.
    first_row: int = 0
    row_step: int = 1

    @property
    def parameters(self) -> int:
        """The number of its values."""
        return math.prod(self.shape)

    @property
    def module(self) -> str:
        """The name of the module that holds it."""
        return self.name.removesuffix(".weight")

    @property
    def part(self) -> str:
        """The last part of the module's name, such as `q_proj`."""
        return self.module.rpartition(".")[2]

    @property
    def stacked(self) -> bool:
        """Whether it is a stack of experts' matrices."""
        return self.quantizable and len(self.shape) == 3

    @property
    def matrices(self) -> int:
        """The number of experts in a stack, and one for any other weight."""
        return self.shape[0] if self.stacked else 1

    @property
    def is_table(self) -> bool:
        """Whether it is an embedding in which tokens are looked up."""
        return self.quantizable and self.role is Role.EMBEDDING

    @property
    def writes_residual(self) -> bool:
        """Whether it is the output projection of its sublayer."""
        return self.writer == self.input_group

    @property
    def roundable(self) -> bool:
        """Whether it is quantizable, or is a linear of a tower or a router, which is rounded only on request."""
        is_linear = len(self.shape) == 2 and self.name.endswith(".weight") and "embed" not in self.part
        return self.quantizable or (is_linear and self.role in (*TOWERS, Role.ROUTER))

    @property
    def drafts(self) -> bool:
        """Whether it is a matrix of a multi-token-prediction block, other than a router or an indexer."""
        matrix = self.role is Role.MTP and len(self.shape) == 2 and self.name.endswith(".weight")
        return matrix and role_of(self.name) in (*QUANTIZABLE, Role.OTHER)

    def expert_module(self, expert: int, *, numbered: bool) -> str:
        """Return the name of one matrix of a stack in a checkpoint that stores experts singly."""
        parent = self.module.rpartition(".")[0]
        projection = NUMBERED[self.part] if numbered else self.part
        return f"{parent}.{expert}.{projection}"

    def runs(self, elements: int) -> list[slice]:
        """Cut the first axis into slices of about so many elements each."""
        length = self.shape[0] if self.shape else 1
        step = max(1, elements * length // max(1, self.parameters))
        return [slice(first, min(length, first + step)) for first in range(0, length, step)]

    @property
    def input_group(self) -> str:
        """The name of the linears that read this weight's input and share its Hessian, as gate and up do."""
        return self.shared_input_group or self.module
