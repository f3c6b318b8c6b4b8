"""Inspect a jang_config.json."""

import math

from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.formats.jang.schema import TERNARY, TRUSTED_METHODS, JangConfig, JangTensor
from bitwright.formats.read.config import mapping
from bitwright.inspecting.summary import Inspection, Item, problem, summarize, total
from bitwright.model.graph.roles import role_of

_FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def inspect_jang(config: JangConfig, name: str) -> Inspection:
    """Summarize a config's modules, recompute the totals that it states, and check it against vMLX's rules."""
    quantization = config.quantization
    classes = config.size_report.bytes_by_class
    entries = quantization.tensor_quantization_manifest
    items = [_item(module, entry) for module, entry in entries.items()]
    result = summarize(
        "JANG config", str(mapping(config.source_model).get("name", name)), config.architecture.get("type"), items
    )
    result.bytes = sum(classes.values()) or None
    floats = _float_parameters(config)
    packed = result.parameters or _packed_parameters(config)
    result.parameters = packed + floats if packed and classes else None
    result.bpw = 8 * result.bytes / result.parameters if result.bytes and result.parameters else None
    result.totals = total("manifest count", quantization.tensor_quantization_manifest_count, len(entries))
    if result.bytes:
        result.totals += total("total_weight_bytes", config.size_report.total_weight_bytes, result.bytes)
        result.totals += total("passthrough_parameter_count", quantization.passthrough_parameter_count, floats)
    if result.bpw:
        result.totals += total(
            "effective_bits_per_parameter", quantization.effective_bits_per_parameter, round(result.bpw, 4), 5.1e-5
        )
    result.counts = {
        "modules": len(entries),
        "ternary_modules": sum(entry.storage == TERNARY for entry in entries.values()),
        "rotated_modules": len(config.hadamard.modules) if config.hadamard else 0,
    }
    result.problems = _config_problems(config) + _module_problems(config)
    result.notes = _notes(config, result.counts)
    return result


def _bytes_per_weight(entry: JangTensor) -> float:
    """Return a weight's bytes, with its share of the group's 16-bit scale and, unless it is ternary, bias."""
    if entry.storage == TERNARY:
        return (TERNARY_BYTES + 2) / TERNARY_GROUP
    return (entry.storage_bits or entry.bits) / 8 + 4 / max(1, entry.group_size)


def _item(module: str, entry: JangTensor) -> Item:
    codes = "ternary" if entry.storage == TERNARY else f"{entry.bits}-bit"
    scheme = f"{codes}/{entry.group_size}"
    if not entry.scales_shape:
        return Item(role_of(module), scheme)
    parameters = math.prod(entry.scales_shape) * entry.group_size
    return Item(role_of(module), scheme, parameters, parameters * _bytes_per_weight(entry))


def _float_parameters(config: JangConfig) -> int:
    """Count the parameters in float, from the size report's classes such as `text_float16`."""
    parameters = 0
    for key, size in config.size_report.bytes_by_class.items():
        dtype = key.partition("_")[2]
        if dtype in _FLOAT_BYTES:
            parameters += size // _FLOAT_BYTES[dtype]
    return parameters


def _packed_parameters(config: JangConfig) -> int | None:
    """Count the packed parameters from each class's bytes, or return None unless its modules all cost the same."""
    costs: dict[str, set[float]] = {"text": set(), "vision": set()}
    for module, entry in config.quantization.tensor_quantization_manifest.items():
        costs["vision" if role_of(module) == "vision" else "text"].add(_bytes_per_weight(entry))
    parameters = 0.0
    for tower, distinct in costs.items():
        if len(distinct) > 1 or any(cost <= 0 for cost in distinct):
            return None
        if distinct:
            parameters += config.size_report.bytes_by_class.get(f"{tower}_packed", 0) / distinct.pop()
    return round(parameters) or None


def _config_problems(config: JangConfig) -> list[str]:
    quantization = config.quantization
    entries = quantization.tensor_quantization_manifest
    widths = sorted({entry.bits for entry in entries.values()})
    has_ternary = any(entry.storage == TERNARY for entry in entries.values())
    problems = []
    if config.format_version.partition(".")[0] not in ("1", "2"):
        problems.append("vMLX loads format versions up to 2.")
    if entries and quantization.bit_widths_used not in (None, widths):
        problems.append(f"bit_widths_used is not the manifest's {widths}.")
    if quantization.hadamard_rotation:
        problems.append("It uses the older hadamard_rotation, which vMLX ignores.")
    if bool(config.runtime.get("requires_hadamard_activation_transform")) != bool(config.hadamard):
        problems.append("requires_hadamard_activation_transform must be set exactly when a rotation is declared.")
    if bool(config.runtime.get("requires_jang_ternary_packed_expansion")) != has_ternary:
        problems.append("requires_jang_ternary_packed_expansion must be set exactly when a module is packed ternary.")
    if config.hadamard:
        problems += config.hadamard.breaches()
    return problems


def _module_problems(config: JangConfig) -> list[str]:
    entries = config.quantization.tensor_quantization_manifest
    rotated = set(config.hadamard.modules if config.hadamard else ())
    illegal = []
    bad_ternary = []
    unlisted = []
    for module, entry in entries.items():
        if entry.bits not in (1, 2, 3, 4, 5, 6, 8) or entry.group_size not in (32, 64, 128):
            illegal.append(module)
        if entry.storage == TERNARY and (entry.group_size != TERNARY_GROUP or entry.runtime_bits != 2):
            bad_ternary.append(module)
        if entry.hadamard and module not in rotated:
            unlisted.append(module)
    return [
        *problem("Its bits or group are not MLX's", illegal),
        *problem("Packed ternary needs group 128 and runtime_bits 2", bad_ternary),
        *problem("Rotated, but not a quantized module", sorted(rotated - entries.keys()) if entries else ()),
        *problem("Marked as rotated, but not in the rotation's lists", unlisted),
    ]


def _notes(config: JangConfig, counts: dict[str, int]) -> list[str]:
    quantization = config.quantization
    notes = []
    if counts["rotated_modules"]:
        notes.append(
            "Weights are Hadamard-rotated. Only vMLX applies that; other loaders give nonsense without an error."
        )
    if counts["ternary_modules"]:
        notes.append("Packed ternary takes 1.75 bits per weight on disk, but 2.25 once loaded.")
    groups = {entry.group_size for entry in quantization.tensor_quantization_manifest.values()}
    schema = quantization.tensor_quantization_manifest_schema or 0
    manifest_is_trusted = quantization.method in TRUSTED_METHODS and schema >= 2
    if len(groups) > 1 and not manifest_is_trusted:
        notes.append(
            "vMLX will guess each module's bits from its shapes, which fails with mixed group sizes like these."
        )
    return notes
