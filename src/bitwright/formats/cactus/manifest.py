"""The rows of conversion_manifest.json."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, RootModel

CONVERSION_MANIFEST = "conversion_manifest.json"


class Row(BaseModel):
    """What became of one tensor of the source, in the fields of Cactus's own converter."""

    source_name: str
    hf_name: str | None = None
    adapter_name: str | None = None
    source_names: list[str] = []
    output_file: str | None
    bytes: int = Field(ge=0, lt=2**63)
    shape: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(max_length=8)
    dtype: str | None = None
    component: str | None = None
    policy: Literal["convert", "fallback", "ignored"]
    status: Literal["converted", "fallback", "ignored", "unrecognized"]
    precision: Literal["CQ1", "CQ2", "CQ3", "CQ4", "INT8", "FP16", "FP32", "none"]
    bits: int | None = None
    required: bool = True
    recognized: bool = True
    fallback_reason: str | None = None
    gptq_used: bool = False
    hessian_samples: int = 0
    hessian_missing_reason: str | None = None
    scale_factor: float = 1.0
    adapter_family: str | None = None
    transform: str | None = None
    qdq_restore: str | None = None


Rows = RootModel[list[Row]]
