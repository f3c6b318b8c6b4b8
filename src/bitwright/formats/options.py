"""Choices about an output, other than its size. A plan records them."""

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    #: Admit widths that a format's serving runtimes do not run, or that are rarely worth having.
    low_bits: bool = False
    #: The block size of JANG's Hadamard rotation.
    hadamard: int | None = None
    #: Centre selection biases even where the format does not narrow them.
    centre_biases: bool = False
    #: Leave out multi-token-prediction blocks.
    drop_mtp: bool = False
    #: A float GGUF of the same model, whose metadata a GGUF output takes.
    metadata_from: str | None = None
    #: A checkout of llama.cpp, whose converter takes the place of the pinned one. It is this machine's, so not recorded.
    llama_cpp: str | None = Field(default=None, exclude=True)
