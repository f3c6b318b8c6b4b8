"""These classes hold what an audit reports. docs/auditing.md describes their fields."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

Severity = Literal["error", "warning", "info"]
Decision = Literal["reject", "hold", "eligible-for-bounded-canary"]


class Result(BaseModel):
    """Every part of a report has its field names in camelCase in JSON."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True)


class Finding(Result):
    """A finding is one kind of fault, with all the tensors that have it and a remedy."""

    code: str
    severity: Severity
    message: str
    #: The tensors concerned; for some findings, files or patterns.
    tensors: list[str]
    remedy: str


def finding(code: str, severity: Severity, names: Iterable[str], message: str, remedy: str) -> list[Finding]:
    """Return a list of one finding for all of `names`, or an empty list if there are none."""
    listed = list(dict.fromkeys(names))
    return [Finding(code=code, severity=severity, message=message, tensors=listed, remedy=remedy)] if listed else []


class Rerouting(Result):
    """These are the shares of tokens whose experts change when a bias is cast, on synthetic logits."""

    bf16_changed_share: float
    fp16_changed_share: float
    #: With the constant of `audit --fix` subtracted first.
    centred_bf16_changed_share: float


class BiasAudit(Result):
    """This says where one selection bias is stored, and what casts to bfloat16 and float16 would do to it."""

    layer: int | None
    tensor: str
    mtp: bool
    shard: str
    dtype: str
    shape: tuple[int, ...]
    header_length: int
    header_sha256: str
    tensor_byte_range: tuple[int, int]
    tensor_bytes: int
    tensor_sha256: str
    range_http_status: int | None
    content_range: str | None
    value_count: int
    min: float
    max: float
    spread: float
    mean: float
    standard_deviation: float
    fp32_distinct: int
    bf16_distinct: int
    bf16_min: float
    bf16_max: float
    mean_absolute_quantization_error: float
    max_absolute_quantization_error: float
    zero_logit_top8_set_difference: int
    fp16_distinct: int
    fp16_min: float
    fp16_max: float
    fp16_mean_absolute_quantization_error: float
    fp16_max_absolute_quantization_error: float
    fp16_zero_logit_top8_set_difference: int
    #: Stored in float32, yet every value is a bfloat16.
    already_through_bf16: bool
    synthetic: Rerouting


class Aggregate(Result):
    """This summarizes all selection biases. Where there are none, the figures that would need one are null."""

    tensor_count: int
    first_layer: int | None
    last_layer: int | None
    fp32_bytes: int
    bf16_bytes: int
    fp32_minus_bf16_bytes: int
    fp32_minus_bf16_kib: float = Field(serialization_alias="fp32MinusBf16KiB")
    all_tensors_f32: bool
    all_tensors_shape256: bool
    all_layers_lose_distinct_values_in_bf16: bool
    layers_with_fp32_all_distinct: int
    median_fp32_distinct: float | None
    median_bf16_distinct: float | None
    minimum_bf16_distinct: int | None
    minimum_bf16_distinct_layer: int | None
    maximum_bf16_distinct: int | None
    maximum_bf16_distinct_layer: int | None
    median_spread: float | None
    minimum_spread: float | None
    maximum_spread: float | None
    median_max_absolute_quantization_error: float | None
    layers_whose_zero_logit_top8_set_changes: int
    worst_zero_logit_top8_set_difference: int | None
    downloaded_weight_fraction: float
    median_fp16_distinct: float | None
    minimum_fp16_distinct: int | None
    #: The mean over the tensors.
    synthetic: Rerouting | None


class Simulation(Result):
    """This says how the synthetic figures were made."""

    statement: str = "Synthetic: seeded standard-normal logits. No model was run."
    rule: str
    tokens: int
    seed: int


class CheckpointAudit(Result):
    """This holds the figures of each selection bias, and their summary."""

    tensors: list[BiasAudit]
    aggregate: Aggregate
    simulation: Simulation | None


class Receipt(Result):
    """A receipt identifies bytes that the audit rests on: a whole small file, or a shard's header."""

    file: str
    url: str
    part: Literal["file", "header"]
    bytes: int
    sha256: str


class Gate(Result):
    """This is the decision on deployment, with its reason and its evidence."""

    decision: Decision
    reason: str
    #: What the decision was made from; null for what was not recorded.
    evidence: dict[str, bool | None]
    missing: list[str]


class Repair(Result):
    """This records what `audit --fix` did. It is also saved in the repaired folder."""

    kind: Literal["bitwright.repair"] = "bitwright.repair"
    version: int = 1
    source: str
    revision: str | None
    #: Per bias, the constant that was subtracted.
    shifts: dict[str, float]
    #: The source's figures, to set beside those of the output.
    before: Rerouting | None


class Audit(Result):
    """This is the result of `audit`."""

    schema_version: int = 1
    model: str
    revision: str | None
    model_type: str | None
    #: No finding is an error and, where evidence was given, the gate says eligible.
    passed: bool
    findings: list[Finding]
    checkpoint_audit: CheckpointAudit
    deployment_gate: Gate | None = None
    repair: Repair | None = None
    bytes_read: int
    source_receipts: list[Receipt]
