"""The fields of `axquant.plan.v1` and `v2`. As in AXQuant, an unknown key is an error."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

Bpw = Annotated[float, Field(gt=0, le=16)]
Runtime = Literal["ax-engine", "mlx-lm", "mlx-vlm", "mlx-audio"]
Method = Literal["affine", "awq", "dwq", "gptq", "gptq-act", "bf16", "mxfp4"]
AxMetric = Literal[
    "output_kl",
    "hidden_state_error",
    "cosine_distance",
    "token_disagreement",
    "task_loss_delta",
    "mtp_acceptance_loss",
    "long_context_loss",
    "peak_memory_cost",
    "prefill_latency_cost",
    "decode_latency_cost",
]
AxRole = Literal[
    "expert",
    "mlp",
    "attention",
    "other",
    "embedding",
    "router",
    "norm",
    "vision",
    "audio",
    "lm_head",
    "mtp_projection",
    "mtp_block",
    "mtp_output",
]


class Strict(BaseModel):
    """A part of an AXQuant plan, which refuses unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SourceModel(Strict):
    """The model that the plan is for."""

    model_id: str
    revision: str | None = None
    architecture: str | None = None
    local_path: str | None = None
    format: Literal["mlx"] = "mlx"


class ArchitectureProfile(Strict):
    """What AXQuant knows of the model's family, and how far it supports it."""

    adapter_id: str = "generic"
    product_family: str = "unknown"
    config_model_type: str | None = None
    support_level: Literal["supported", "inventory-only", "unsupported"] = "inventory-only"
    support_tier: Literal["certified", "convertible", "inspect-only"] = "inspect-only"
    optimization_scope: Literal["text-path", "full-model", "inventory-only"] = "inventory-only"
    dense: bool | None = None
    text_layer_count: int | None = None
    mtp_declared: bool = False
    vision_present: bool = False
    audio_present: bool = False
    notes: list[str] = []


class Hardware(Strict):
    """The widths, group sizes and methods that the runtime supports. Every assignment must be among them."""

    name: str = "apple-silicon"
    runtime: Runtime = "ax-engine"
    supported_bits: list[Literal[2, 3, 4, 6, 8, 16]] = [2, 3, 4, 6, 8, 16]
    supported_group_sizes: list[Literal[32, 64, 128]] = [32, 64, 128]
    supported_methods: list[Method] = ["affine", "awq", "dwq", "gptq", "gptq-act", "bf16", "mxfp4"]


class MtpPolicy(Strict):
    """How few bits the multi-token-prediction blocks may have."""

    mode: Literal["protected", "adaptive", "disabled"] = "protected"
    candidate_bits: list[int] = [8, 16]
    min_bits: int = Field(default=8, ge=8, le=16)
    preserve_external_sidecar: bool = True
    protect_norms: bool = True
    protect_output_head: bool = True
    optimize_for_acceptance: bool = True


class Constraints(Strict):
    """The limits that the plan was made under."""

    effective_bpw_limit: Bpw = 4.8
    lm_head_min_bits: Literal[8, 16] = 16
    max_model_size_ratio_to_uniform4: float = 1.1
    minimum_quality_retention: float = 0.98
    minimum_mtp_acceptance_retention: float = 0.95
    minimum_mtp_speedup: float = 1.2


class SoftwareVersions(Strict):
    """The releases that made the plan."""

    axquant: str
    python: str
    safetensors: str
    pydantic: str
    mlx: str | None = None
    mlx_lm: str | None = None
    ax_engine: str | None = None


class AxCalibration(Strict):
    """The text that the sensitivities were measured on."""

    dataset_id: str
    dataset_sha256: str
    samples: int
    domains: list[str]
    sequence_length: int
    backend: str
    reference: str
    metadata: dict[str, Any] = {}


class Share(Strict):
    """The parameters that have one width, as a number and as a fraction of all."""

    parameters: NonNegativeInt
    fraction: float


class KvLayer(Strict):
    """The precision of one layer's KV cache."""

    layer_index: NonNegativeInt
    bits: int
    group_size: int | None
    reason: str


class KvCache(Strict):
    """The precision of the KV cache. Bitwright's own plans hold this record too."""

    schema_version: Literal["axquant.kv-plan.v1"] = "axquant.kv-plan.v1"
    allocation_basis: Literal["architecture-prior", "measured"]
    min_bits: int = 4
    default_bits: int
    default_group_size: int = 64
    sensitivity_sha256: str | None = None
    max_output_kl: float | None = None
    warnings: list[str] = []
    layers: list[KvLayer]


class NearTie(Strict):
    """A tensor for which another method was almost as good as the chosen one."""

    tensor: str
    bits: int
    group_size: int | None
    selected_method: Method
    selected_loss: float
    runner_up_method: Method
    runner_up_loss: float
    relative_margin: float


class Assignment(Strict):
    """The scheme of one tensor of the source."""

    tensor: str
    module_path: str
    role: AxRole
    parameters: int = Field(ge=0, lt=2**63)
    bits: int = Field(ge=1, le=16)
    group_size: Annotated[int, Field(gt=0)] | None
    method: Method
    predicted_loss: NonNegativeFloat
    metrics: dict[AxMetric, NonNegativeFloat]
    reason: str
    scale_strategy: Literal["none", "group-affine", "channel-awq", "gptq-hessian"] = "group-affine"
    outlier_strategy: Literal["none", "percentile-clip-dwq"] = "none"
    strategy_metadata: dict[str, str | int | float | bool | None] = {}

    @property
    def storage_bpw(self) -> float:
        """The bits per weight that AXQuant charges, which for mxfp4 is more than it occupies."""
        return self.bits + (32 / self.group_size if self.group_size and self.bits < 16 else 0)


class AxPlan(Strict):
    """A whole AXQuant plan."""

    schema_version: Literal["axquant.plan.v1", "axquant.plan.v2"]
    quantizer: Literal["axquant"] = "axquant"
    status: Literal["planned"] = "planned"
    global_validation_required: Literal[True] = True
    source_model: SourceModel
    architecture_profile: ArchitectureProfile = ArchitectureProfile()
    profile: Literal[
        "general",
        "agent-coding",
        "agent",
        "coding",
        "translation",
        "reasoning",
        "long-context",
        "cjk",
        "rag",
        "ocr",
        "vlm",
    ]
    target_bpw: Bpw
    nominal_bpw: Bpw
    effective_bpw: Bpw
    target_class: str
    target_mode: Literal["balanced", "quality", "low-memory", "speed"]
    candidate_bits: list[int]
    candidate_group_sizes: list[int] = []
    group_size: int
    objective: dict[AxMetric, NonNegativeFloat]
    hardware: Hardware
    primary_runtime: Runtime = "ax-engine"
    mtp: MtpPolicy
    constraints: Constraints
    software_versions: SoftwareVersions
    analysis_sha256: str = Field(pattern="^[0-9a-f]{64}$")
    evidence_kind: Literal["measured", "imported", "measured_development", "architecture_prior"]
    calibration: AxCalibration | None = None
    weight_distribution: dict[str, Share]
    mtp_distribution: dict[str, Share]
    kv_cache: KvCache | None = None
    method_near_ties: list[NearTie] = []
    method_near_ties_omitted: NonNegativeInt = 0
    cost_model: Literal["abstract-bpw", "kernel-latency"] = "abstract-bpw"
    kernel_latency_sha256: str | None = None
    kernel_latency_host_id: str | None = None
    random_seed: NonNegativeInt
    created_at: str | None = None
    warnings: list[str] = []
    assignments: list[Assignment]


def is_axquant(stored: dict[str, Any]) -> bool:
    """Say whether a JSON object claims to be an AXQuant plan, of any version."""
    return str(stored.get("schema_version")).startswith("axquant.plan.")
