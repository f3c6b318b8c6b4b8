"""Find quantized tensors that a loader would refuse, or decode wrongly."""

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


def check_schemes(layout: StoredLayout) -> list[Finding]:
    """Return the findings on tensors that are not stored as the quantization config declares."""
    quantized = [weight for weight in layout.weights.values() if weight.quantized]
    findings = _check_fp8(layout, [weight for weight in quantized if weight.packing == "fp8"])
    if layout.declaration is None:
        names = [weight.name for weight in quantized]
        return findings + _mismatch(names, "These tensors are quantized, but config.json declares no quantization.")
    if not quantized and not layout.checkpoint.missing_shards and _packs_weights(layout.declaration):
        return _mismatch(["quantization_config"], "config.json declares quantization, but every tensor is in float.")
    by_fault = defaultdict(list)
    for weight in quantized:
        if layout.declared(weight.module) != FLOAT and (fault := _fault(layout, weight)):
            by_fault[fault].append(weight.name)
    for fault, names in by_fault.items():
        findings += _mismatch(names, f"A loader cannot decode such a tensor: {fault}.")
    method = layout.declaration.method
    findings += _check_floats(layout, method)
    if method != "mlx":  # MLX fuses no linears.
        findings += _check_fused(layout)
    return findings


def _mismatch(names: Iterable[str], message: str) -> list[Finding]:
    return finding("config-mismatch", "error", names, message, _EXPORT)


def _packs_weights(declaration: QuantizationConfig) -> bool:
    """Tell whether a config quantizes weights. Some quantize only activations or the cache."""
    if declaration.method == "compressed-tensors":
        return declaration.settings.get("format") != "dense" and bool(declaration.settings.get("config_groups"))
    if declaration.method == "modelopt":
        return bool(declaration.settings.get("quant_algo"))
    return declaration.method in ("mlx", "auto-round", "gptq", "awq", "fp8")


def _fault(layout: StoredLayout, weight: StoredWeight) -> str | None:
    """Return the reason why a loader cannot decode a quantized weight, if there is one."""
    declared = layout.declared(weight.module)
    if weight.packing in _NATIVE and declared and not weight.fault:
        stored = (weight.bits, weight.group or declared.group)
        narrower = weight.packing == "int8" and declared.bits < weight.bits  # Such codes may take a byte each.
        fits = narrower or stored == (declared.bits, declared.group)
        return None if fits else f"it is stored as {layout.label(weight)}, but declared otherwise"
    if weight.fault or weight.packing not in ("gptq", "awq"):
        return None if weight.packing == "fp8" else weight.fault  # FP8's missing scale has a finding of its own.
    if declared is None:
        return "the config leaves it in float"
    columns = weight.shape[-1]
    declared_groups = 1 if declared.group == WHOLE_ROW else -(-columns // declared.group)
    stored_groups = -(-columns // (weight.group or 1))
    if declared.bits != weight.bits or declared_groups != stored_groups:
        return f"it is packed as {weight.bits}/{weight.group}, but declared as {declared}"
    return None


def _check_floats(layout: StoredLayout, method: str) -> list[Finding]:
    """Return the findings on matrices that are in float, although a loader will expect them packed."""
    layers = count(layout.checkpoint.config, "num_hidden_layers")
    # Loaders of these formats make a packed module of every linear that the config does not exempt.
    packs_by_default = method in ("auto-round", "compressed-tensors")
    undeclared = []
    for weight in layout.weights.values():
        if weight.packing != "float" or len(weight.shape) != 2 or not weight.name.endswith(".weight"):
            continue
        if layout.declared(weight.module) in (None, FLOAT) or is_mtp(weight.name, layers):
            continue
        if packs_by_default or (method == "mlx" and weight.module in layout.rules):
            undeclared.append(weight)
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


def _check_fp8(layout: StoredLayout, weights: list[StoredWeight]) -> list[Finding]:
    blocks = layout.declaration.blocks if layout.declaration else []
    fits = cache(lambda shape, grid: block_of(shape, grid, blocks))  # 60,000 experts share a few shapes.
    misfits = []
    for weight in weights:
        if not blocks or not weight.scales:
            continue
        if weight.scales.endswith("_inv") or (weight.inputs and weight.inputs.group > 32):
            scales = layout.checkpoint.tensors[weight.scales]
            if scales.count > 1 and len(scales.shape) < 4 and not fits(weight.shape, scales.shape):
                misfits.append(weight.name)
    block = " or ".join(str(list(block)) for block in blocks)
    return [
        *finding(
            "fp8-scale-missing",
            "error",
            (weight.name for weight in weights if weight.fault and not layout.checkpoint.missing_shards),
            "FP8 weights have no scales, so they load at the wrong magnitude.",
            "Copy each one's weight_scale_inv from the original, or store it decoded.",
        ),
        *_mismatch(misfits, f"The scales of these FP8 weights do not fit the declared block size of {block}."),
    ]


def _check_fused(layout: StoredLayout) -> list[Finding]:
    sets: dict[str, list[StoredWeight]] = defaultdict(list)
    for weight in layout.weights.values():
        if len(weight.shape) > 1 and role_of(weight.name) in _LINEARS and (name := fused_set(weight.module)):
            sets[name].append(weight)
    mixed = [
        weight.name
        for members in sets.values()
        if len({_scheme(layout, weight) for weight in members}) > 1
        for weight in members
    ]
    message = "vLLM and SGLang fuse these tensors, and refuse or misread a set whose members have different schemes."
    return finding("fused-set-mixed", "error", mixed, message, "Quantize each set with one scheme.")


def _scheme(layout: StoredLayout, weight: StoredWeight) -> object:
    """Return what fused weights must agree in. A group that spans a row is one scheme, whatever the row's length."""
    declared = layout.declared(weight.module)
    whole_row = declared and (declared.group == WHOLE_ROW or declared.group >= weight.shape[-1])
    group = declared.group if whole_row and declared else weight.group
    return (weight.packing, weight.bits, group, weight.inputs) if weight.quantized else None


def check_rotation(layout: StoredLayout) -> list[Finding]:
    """Return the findings on rotated weights, which need a special loader or are not fully declared."""
    checkpoint = layout.checkpoint
    jang = checkpoint.side_object("jang_config.json") or {}
    contract = mapping(checkpoint.config.get("hadamard") or jang.get("hadamard"))
    lists = (contract.get(key) for key in ("forward_modules", "inverse_modules"))
    listed = {str(module) for modules in lists if isinstance(modules, list) for module in modules}
    signed = {name.removesuffix(".signs") for name in checkpoint.tensors if name.endswith(".signs")}
    unapplied = [name for name in checkpoint.tensors if name.endswith(".awq_scales")]
    if mapping(jang.get("quantization")).get("hadamard_rotation"):
        unapplied.append("quantization.hadamard_rotation")
    needs_loader = sorted(listed & signed)
    if not contract and checkpoint.store.exists("hadamard.json"):
        needs_loader = ["hadamard.json"]
        signed = set()
    transforms = layout.declaration.settings.get("transform_config") if layout.declaration else None
    if re.search(r"'location': '(input|output|k_cache|q_attn)'", str(transforms)):
        needs_loader.append("transform_config")
    return [
        *finding(
            "rotation-needs-loader",
            "warning",
            needs_loader,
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
