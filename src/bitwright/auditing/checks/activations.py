"""Find scales of activations and of the cache that are absent or unusable, and global scales that should be shared."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from bitwright.auditing.results import Finding, finding
from bitwright.formats.hf.fusion import fused_set
from bitwright.formats.read.layout import StoredLayout
from bitwright.store.floats import decode
from bitwright.store.header import FLOAT_DTYPES
from bitwright.store.layout import CONCURRENT_READS, Checkpoint

#: At most this many scales are read, since each is a request of its own to a remote store.
MOST_READ = 1_000


def check_activations(layout: StoredLayout) -> list[Finding]:
    """Return the findings on the scales that a quantized checkpoint's config calls for."""
    if not layout.declaration or layout.checkpoint.missing_shards:
        return []
    unscaled = (
        weight.name
        for weight in layout.weights.values()
        if weight.inputs and weight.inputs.is_calibrated and not weight.input_scale
    )
    cache_scales = (name for name in layout.checkpoint.tensors if name.endswith((".k_scale", ".kv_scale")))
    lacks_cache_scales = layout.declaration.fp8_cache and not any(cache_scales)
    return [
        *finding(
            "input-scale-missing",
            "error",
            unscaled,
            "The config gives these linears' inputs a stored scale, and they have none. Servers fail or give nonsense.",
            "Export the model again, with calibration.",
        ),
        *finding(
            "cache-scale-missing",
            "warning",
            layout.attentions if lacks_cache_scales else [],
            "The config declares an FP8 cache, but no scales are stored, so servers use 1 and clip values beyond 448.",
            "Export the model again with the cache's scales, or serve it with a 16-bit cache.",
        ),
        *_check_values(layout),
    ]


def _scales_by_fused_set(layout: StoredLayout) -> dict[tuple[str, str], list[str]]:
    """Return the names of the stored scales, by their fused set of linears and their kind: "global" or "input"."""
    scales: dict[tuple[str, str], list[str]] = {}
    for weight in layout.weights.values():
        if weight.packing != "nvfp4" and not (weight.inputs and weight.inputs.is_calibrated):
            continue
        fused = fused_set(weight.module) or weight.module
        if fused.endswith(".experts"):  # Each expert has its own scales, and so has its down projection.
            expert, _, part = weight.module.rpartition(".")
            fused = weight.module if part in ("down_proj", "w2") else expert
        global_scales = scales.setdefault((fused, "global"), [])
        input_scales = scales.setdefault((fused, "input"), [])
        if weight.global_scale:
            global_scales.append(weight.global_scale)
        if weight.inputs and weight.input_scale:
            input_scales.append(weight.input_scale)
    return scales


def _check_values(layout: StoredLayout) -> list[Finding]:
    """Read and judge the scales of the dense linears, and then of as many experts as there are reads left for."""
    scales = _scales_by_fused_set(layout)
    dense_first = sorted(scales, key=lambda key: ".experts" in key[0])
    names = list(islice((name for key in dense_first for name in scales[key]), MOST_READ))
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        values = dict(zip(names, pool.map(lambda name: _read(layout.checkpoint, name), names), strict=True))

    invalid = [name for name, scale in values.items() if scale and not all(0 < value < np.inf for value in scale)]
    unshared = []
    for (_, kind), members in scales.items():
        distinct = {values.get(name) for name in members} - {None}
        if kind == "global" and len(distinct) > 1:
            unshared += members
    return [
        *finding(
            "scale-invalid",
            "error",
            invalid,
            "These scales are zero, negative or not finite, as those of an expert that calibration missed may be.",
            "Export the model again, calibrating every expert.",
        ),
        *finding(
            "global-scale-unshared",
            "error",
            unshared,
            "vLLM and SGLang fuse these NVFP4 linears and take one global scale for all, which misreads the others.",
            "Quantize each fused set with one global scale.",
        ),
    ]


def _read(checkpoint: Checkpoint, name: str) -> tuple[float, ...] | None:
    """Return a scale's values, or None if it is large, is not in float, or is cut off."""
    info = checkpoint.tensors[name]
    if info.dtype not in FLOAT_DTYPES or not 0 < info.count <= MOST_READ:
        return None
    whole = info.start + info.nbytes <= checkpoint.shards[info.file].size
    span = checkpoint.store.read_range(info.file, info.start, info.nbytes) if whole else None
    return tuple(decode(span.data, info.dtype).tolist()) if span and len(span.data) == info.nbytes else None
