"""A jang_config.json."""

import math

from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.formats.jang.schema import TERNARY, TRUSTED_METHODS, JangConfig, JangTensor
from bitwright.formats.read.config import mapping
from bitwright.inspecting.summary import Inspection, Item, problem, summarize, total
from bitwright.model.graph.roles import role_of

_FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def inspect_jang(config: JangConfig, name: str) -> Inspection:
    quantization, classes = config.quantization, config.size_report.bytes_by_class
    entries = quantization.tensor_quantization_manifest
    items = [_item(module, entry) for module, entry in entries.items()]
    result = summarize(
        "JANG config", str(mapping(config.source_model).get("name", name)), config.architecture.get("type"), items
    )
    result.bytes = sum(classes.values()) or None
    floats = sum(
        size // _FLOAT_BYTES[kind] for key, size in classes.items() if (kind := key.partition("_")[2]) in _FLOAT_BYTES
    )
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
    result.problems, result.notes = _problems(config), _notes(config, result.counts)
    return result


def _bytes_per_weight(entry: JangTensor) -> float:
    if entry.storage == TERNARY:
        return (TERNARY_BYTES + 2) / TERNARY_GROUP
    return (entry.storage_bits or entry.bits) / 8 + 4 / max(1, entry.group_size)


def _item(module: str, entry: JangTensor) -> Item:
    scheme = f"{'ternary' if entry.storage == TERNARY else f'{entry.bits}-bit'}/{entry.group_size}"
    if not entry.scales_shape:
        return Item(role_of(module), scheme)
    parameters = math.prod(entry.scales_shape) * entry.group_size
    return Item(role_of(module), scheme, parameters, parameters * _bytes_per_weight(entry))


def _packed_parameters(config: JangConfig) -> int | None:
    """Without shapes, a class's bytes give its parameters only where all its modules cost the same per weight."""
    parameters = 0.0
    for tower in ("text", "vision"):
        entries = config.quantization.tensor_quantization_manifest.items()
        costs = {_bytes_per_weight(e) for module, e in entries if (role_of(module) == "vision") == (tower == "vision")}
        if len(costs) > 1 or any(cost <= 0 for cost in costs):
            return None
        parameters += sum(config.size_report.bytes_by_class.get(f"{tower}_packed", 0) / cost for cost in costs)
    return round(parameters) or None


def _problems(config: JangConfig) -> list[str]:
    quantization, rotation, runtime = config.quantization, config.hadamard, config.runtime
    entries = quantization.tensor_quantization_manifest
    ternary = {module: entry for module, entry in entries.items() if entry.storage == TERNARY}
    rotated, widths = set(rotation.modules if rotation else ()), sorted({entry.bits for entry in entries.values()})
    rules = {
        "vMLX loads format versions up to 2.": config.format_version.partition(".")[0] not in ("1", "2"),
        f"bit_widths_used is not the manifest's {widths}.": bool(entries)
        and quantization.bit_widths_used not in (None, widths),
        "It uses the older hadamard_rotation, which vMLX ignores.": quantization.hadamard_rotation,
        "requires_hadamard_activation_transform must be set exactly when a rotation is declared.": (
            bool(runtime.get("requires_hadamard_activation_transform")) != bool(rotation)
        ),
        "requires_jang_ternary_packed_expansion must be set exactly when a module is packed ternary.": (
            bool(runtime.get("requires_jang_ternary_packed_expansion")) != bool(ternary)
        ),
    }
    return [
        *(rule for rule, broken in rules.items() if broken),
        *(rotation.breaches() if rotation else ()),
        *problem(
            "Its bits or group are not MLX's",
            (m for m, e in entries.items() if e.bits not in (1, 2, 3, 4, 5, 6, 8) or e.group_size not in (32, 64, 128)),
        ),
        *problem(
            "Packed ternary needs group 128 and runtime_bits 2",
            (m for m, e in ternary.items() if (e.group_size, e.runtime_bits) != (TERNARY_GROUP, 2)),
        ),
        *problem("Rotated, but not a quantized module", sorted(rotated - entries.keys()) if entries else ()),
        *problem(
            "Marked as rotated, but not in the rotation's lists",
            (m for m, e in entries.items() if e.hadamard and m not in rotated),
        ),
    ]


def _notes(config: JangConfig, counts: dict[str, int]) -> list[str]:
    quantization, notes = config.quantization, []
    if counts["rotated_modules"]:
        notes.append(
            "Weights are Hadamard-rotated. Only vMLX applies that; other loaders give nonsense without an error."
        )
    if counts["ternary_modules"]:
        notes.append("Packed ternary takes 1.75 bits per weight on disk, but 2.25 once loaded.")
    groups = {entry.group_size for entry in quantization.tensor_quantization_manifest.values()}
    if len(groups) > 1 and (
        quantization.method not in TRUSTED_METHODS or (quantization.tensor_quantization_manifest_schema or 0) < 2
    ):
        notes.append(
            "vMLX will guess each module's bits from its shapes, which fails with mixed group sizes like these."
        )
    return notes
