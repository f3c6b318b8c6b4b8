"""Choices about an output, other than its size. A plan records them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from bitwright.model.graph.roles import Role

Hardware = Literal["cpu", "ampere", "hopper", "blackwell"]
Cache = Literal["fp8"]
Refit = Literal["norms", "routers"]


class Options(BaseModel):
    """The options that a format is made with. `registry.format_named` refuses those that it does not take."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    #: The runtime that `--to` named in place of a format. The output must work in it.
    runtime: str | None = Field(default=None, exclude_if=lambda value: value is None)
    #: Let a budget take widths that only some of a format's runtimes run, or that are rarely worth having.
    low_bits: bool = False
    #: The block size of the Hadamard transform that the runtime applies to a matrix's inputs.
    hadamard: int | None = None
    #: Fold a rotation into the residual stream.
    rotate: bool = False
    #: The floats that distillation may change too.
    refit: tuple[Refit, ...] = ()
    #: Centre selection biases even where the format does not narrow them.
    centre_biases: bool = False
    #: Leave out multi-token-prediction blocks.
    drop_mtp: bool = False
    #: A float GGUF of the same model, whose metadata a GGUF output takes.
    metadata_from: str | None = None
    #: A checkout of llama.cpp, whose converter takes the place of the pinned one. A plan does not record it.
    llama_cpp: str | None = Field(default=None, exclude=True)
    #: The GPUs that vLLM will serve the files on, or a CPU for llama.cpp, and how many GPUs share each matrix.
    hardware: Hardware | None = None
    tensor_parallel: PositiveInt | None = None
    #: Leave activations in 16 bits, whatever the scheme of the weights.
    weights_only: bool = False
    #: Store scales for keys and values in this type.
    kv_cache: Cache | None = None

    @property
    def refit_roles(self) -> set[Role]:
        """The roles of the floats that `refit` names."""
        return {Role(kind.removesuffix("s")) for kind in self.refit}
