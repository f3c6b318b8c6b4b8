"""The parts of jang_config.json that loaders act on, and the rules that vMLX holds them to."""

from typing import Any

from pydantic import BaseModel, ConfigDict, NonNegativeInt

JANG_CONFIG = "jang_config.json"
#: The file in which Prism's packs describe their rotation, and the prefix of its keys.
SIDECAR = "hadamard.json"
SIDECAR_PREFIX = "prism.hadamard."
TERNARY = "ternary_packed_26b"
CONTRACT = "prism.hadamard.v1"
HADAMARD_BLOCKS = (512, 1024, 2048, 4096)
#: vMLX trusts the manifest only under these methods, and otherwise guesses each module's bits from its shapes.
TRUSTED_METHODS = (
    "jang-affine-discrete",
    "jang-affine-discrete-ternary-lossless-repack",
    "jang-affine-discrete-ternary-lossless-repack+ternary-packed-26b-storage",
)
CONTRACT_TERMS = {
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "sign_mode": "explicit",
    "signs_dtype": "float32",
    "compute_dtype": "float32",
    "signs_tensor_suffix": "signs",
}


class Open(BaseModel):
    """A part of jang_config.json, which may have keys beyond those that are read."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)


class JangTensor(Open):
    """The manifest's entry for one quantized module."""

    bits: int
    group_size: int
    storage: str | None = None
    storage_bits: int | None = None
    runtime_bits: int | None = None
    weight_shape: list[NonNegativeInt] | None = None
    scales_shape: list[NonNegativeInt] | None = None
    hadamard: dict[str, Any] | None = None


class Quantization(Open):
    """The bundle's default scheme and its manifest."""

    method: str | None = None
    bits: int | None = None
    bit_widths_used: list[int] | None = None
    effective_bits_per_parameter: float | None = None
    hadamard_rotation: bool = False
    passthrough_parameter_count: NonNegativeInt | None = None
    tensor_quantization_manifest_schema: int | None = None
    tensor_quantization_manifest_count: int | None = None
    tensor_quantization_manifest: dict[str, JangTensor] = {}


class Hadamard(Open):
    """The contract of the rotation: its block size, and the modules that it applies to."""

    contract: str
    block_size: int
    forward_modules: list[str] = []
    inverse_modules: list[str] = []

    @property
    def modules(self) -> list[str]:
        return [*self.forward_modules, *self.inverse_modules]

    def breaches(self) -> list[str]:
        """List, as sentences, the rules of vMLX that this contract breaks."""
        breaches = []
        if self.contract != CONTRACT:
            breaches.append(f"The rotation's contract must be {CONTRACT}.")
        if self.block_size not in HADAMARD_BLOCKS:
            breaches.append(f"The rotation's block_size must be one of {HADAMARD_BLOCKS}.")
        if not self.modules or len(self.modules) != len(set(self.modules)):
            breaches.append("The rotation must list modules, each once.")
        terms = self.model_extra or {}
        for key, value in CONTRACT_TERMS.items():
            if terms.get(key, value) != value:
                breaches.append(f"The rotation's {key} must be {value}.")
        return breaches


class SizeReport(Open):
    """The bytes that the bundle claims for each class of tensors."""

    bytes_by_class: dict[str, NonNegativeInt] = {}
    total_weight_bytes: int | None = None


class JangConfig(Open):
    """The whole of jang_config.json."""

    format: str
    format_version: str = "2.0"
    quantization: Quantization
    hadamard: Hadamard | None = None
    runtime: dict[str, Any] = {}
    size_report: SizeReport = SizeReport()
    source_model: dict[str, Any] | str = {}
    architecture: dict[str, Any] = {}
