"""Quantized tensors that a loader would refuse, or decode wrongly."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

from bitwright.auditing.results import Finding, finding
from bitwright.codecs.scheme import FLOAT
from bitwright.formats.hf.fusion import fused_set
from bitwright.formats.read.config import WHOLE_ROW, QuantizationConfig, block_of, mapping
from bitwright.formats.read.layout import StoredLayout, StoredWeight
from bitwright.model.graph.roles import Role, is_mtp, role_of
from bitwright.model.graph.settings import count

_LINEARS = (Role.ATTENTION, Role.MLP, Role.EXPERT, Role.SHARED_EXPERT)
_NATIVE = ("fp8", "int8", "nvfp4", "mxfp4")
_EXPORT = "Export the model again, or restore the config that was written with it."


def check_schemes(survey: StoredLayout) -> list[Finding]:
    quantized = [weight for weight in survey.weights.values() if weight.quantized]
    findings = _check_fp8(survey, [weight for weight in quantized if weight.packing == "fp8"])
    if survey.declaration is None:
        names = [weight.name for weight in quantized]
        return findings + _mismatch(names, "These tensors are quantized, but config.json declares no quantization.")
    if not quantized and not survey.checkpoint.missing_shards and _packs_weights(survey.declaration):
        return _mismatch(["quantization_config"], "config.json declares quantization, but every tensor is in float.")
    by_fault = defaultdict(list)
    for weight in quantized:
        if survey.declared(weight.module) != FLOAT and (fault := _fault(survey, weight)):
            by_fault[fault].append(weight.name)
    for fault, names in by_fault.items():
        findings += _mismatch(names, f"A loader cannot decode such a tensor: {fault}.")
    method = survey.declaration.method
    return (
        findings + _check_floats(survey, method) + ([] if method == "mlx" else _check_fused(survey))
    )  # MLX fuses none


def _mismatch(names: Iterable[str], message: str) -> list[Finding]:
    return finding("config-mismatch", "error", names, message, _EXPORT)


def _packs_weights(declaration: QuantizationConfig) -> bool:
    """Some configs only quantize activations or the cache."""
    if declaration.method == "compressed-tensors":
        return declaration.settings.get("format") != "dense" and bool(declaration.settings.get("config_groups"))
    if declaration.method == "modelopt":
        return bool(declaration.settings.get("quant_algo"))
    return declaration.method in ("mlx", "auto-round", "gptq", "awq", "fp8")


def _fault(survey: StoredLayout, weight: StoredWeight) -> str | None:
    declared = survey.declared(weight.module)
    if weight.packing in _NATIVE and declared and not weight.fault:
        stored = (weight.bits, weight.group or declared.group)
        narrower = weight.packing == "int8" and declared.bits < weight.bits  # such codes may take a byte each
        fits = narrower or stored == (declared.bits, declared.group)
        return None if fits else f"it is stored as {survey.label(weight)}, but declared otherwise"
    if weight.fault or weight.packing not in ("gptq", "awq"):
        return None if weight.packing == "fp8" else weight.fault  # its missing scale has a finding of its own
    if declared is None:
        return "the config leaves it in float"
    columns = weight.shape[-1]
    groups = 1 if declared.group == WHOLE_ROW else -(-columns // declared.group)
    if (declared.bits, groups) != (weight.bits, -(-columns // (weight.group or 1))):
        return f"it is packed as {weight.bits}/{weight.group}, but declared as {declared}"
    return None


def _check_floats(survey: StoredLayout, method: str) -> list[Finding]:
    """Loaders of these formats make a packed module of every linear that the config does not exempt."""
    layers = count(survey.checkpoint.config, "num_hidden_layers")
    undeclared = [
        weight
        for weight in survey.weights.values()
        if weight.packing == "float" and len(weight.shape) == 2 and weight.name.endswith(".weight")
        if survey.declared(weight.module) not in (None, FLOAT) and not is_mtp(weight.name, layers)
        if (weight.module in survey.rules if method == "mlx" else method in ("auto-round", "compressed-tensors"))
    ]
    remedy = "Add them to the config's list of modules that stay in float."
    linears = (weight.name for weight in undeclared if role_of(weight.name) in _LINEARS)
    routers = (weight.name for weight in undeclared if role_of(weight.name) is Role.ROUTER)
    message = "are in float, but the config says that they are quantized."
    return [
        *finding(
            "float-undeclared", "error", linears, f"These linears {message} Loaders fail or make up weights.", remedy
        ),
        *finding("float-undeclared", "warning", routers, f"These routers {message} Some loaders will fail.", remedy),
    ]


def _check_fp8(survey: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    blocks = survey.declaration.blocks if survey.declaration else []
    fits = cache(lambda shape, grid: block_of(shape, grid, blocks))  # 60,000 experts share a few shapes
    by_blocks = (w for w in weights if w.scales and (w.scales.endswith("_inv") or (w.inputs and w.inputs.group > 32)))
    grids = ((w, survey.checkpoint.tensors[w.scales or ""]) for w in by_blocks if blocks)
    misfits = [w.name for w, grid in grids if grid.count > 1 and len(grid.shape) < 4 and not fits(w.shape, grid.shape)]
    block = " or ".join(str(list(block)) for block in blocks)
    return [
        *finding(
            "fp8-scale-missing",
            "error",
            (weight.name for weight in weights if weight.fault and not survey.checkpoint.missing_shards),
            "FP8 weights have no scales, so they load at the wrong magnitude.",
            "Copy each one's weight_scale_inv from the original, or store it decoded.",
        ),
        *_mismatch(misfits, f"The scales of these FP8 weights do not fit the declared block size of {block}."),
    ]


def _check_fused(survey: StoredLayout) -> list[Finding]:
    sets: dict[str, list[StoredWeight]] = defaultdict(list)
    for weight in survey.weights.values():
        if len(weight.shape) > 1 and role_of(weight.name) in _LINEARS and (name := fused_set(weight.module)):
            sets[name].append(weight)
    mixed = [
        weight.name
        for members in sets.values()
        if len({_scheme(survey, weight) for weight in members}) > 1
        for weight in members
    ]
    message = "vLLM and SGLang fuse these tensors, and refuse or misread a set whose members have different schemes."
    return finding("fused-set-mixed", "error", mixed, message, "Quantize each set with one scheme.")


def _scheme(survey: StoredLayout, weight: StoredWeight) -> object:
    """A group that spans a row differs from matrix to matrix, but is one scheme."""
    declared = survey.declared(weight.module)
    whole_row = declared and (declared.group == WHOLE_ROW or declared.group >= weight.shape[-1])
    group = declared.group if whole_row and declared else weight.group
    return (weight.packing, weight.bits, group, weight.inputs) if weight.quantized else None


def check_rotation(survey: StoredLayout) -> list[Finding]:
    checkpoint = survey.checkpoint
    jang = checkpoint.side_object("jang_config.json") or {}
    contract = mapping(checkpoint.config.get("hadamard") or jang.get("hadamard"))
    lists = (contract.get(key) for key in ("forward_modules", "inverse_modules"))
    listed = {str(module) for modules in lists if isinstance(modules, list) for module in modules}
    signed = {name.removesuffix(".signs") for name in checkpoint.tensors if name.endswith(".signs")}
    unapplied = [name for name in checkpoint.tensors if name.endswith(".awq_scales")]
    if mapping(jang.get("quantization")).get("hadamard_rotation"):
        unapplied.append("quantization.hadamard_rotation")
    special = sorted(listed & signed)
    if not contract and checkpoint.store.exists("hadamard.json"):
        special, signed = ["hadamard.json"], set()
    transforms = survey.declaration.settings.get("transform_config") if survey.declaration else None
    if re.search(r"'location': '(input|output|k_cache|q_attn)'", str(transforms)):
        special.append("transform_config")
    return [
        *finding(
            "rotation-needs-loader",
            "warning",
            special,
            "Weights are stored in a rotated basis. A plain loader ignores that, and gives nonsense without an error.",
            "Serve it only with a runtime that applies the rotation, such as vMLX for JANG bundles.",
        ),
        *finding(
            "rotation-ignored",
            "error",
            [*sorted(listed ^ signed), *unapplied],
            "A rotation or scaling is undeclared, incomplete, or of a kind that the usual loaders do not apply.",
            "Declare each rotated module under the prism.hadamard.v1 contract, with its signs, or export it plain.",
        ),
    ]
