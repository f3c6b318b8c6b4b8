"""Scales of activations and of the cache that are absent or unusable, and global scales that should be shared."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from bitwright.auditing.results import Finding, finding
from bitwright.formats.hf.fusion import fused_set
from bitwright.formats.read.layout import StoredLayout
from bitwright.store.floats import decode
from bitwright.store.header import FLOAT_DTYPES
from bitwright.store.layout import CONCURRENT_READS, Checkpoint

#: Each is a request of its own to a remote store.
MOST_READ = 1_000


def check_activations(survey: StoredLayout) -> list[Finding]:
    if not survey.declaration or survey.checkpoint.missing_shards:
        return []
    weights, stored = survey.weights.values(), survey.checkpoint.tensors
    unscaled = (w.name for w in weights if w.inputs and w.inputs.is_calibrated and not w.input_scale)
    scaled = survey.declaration.fp8_cache and any(name.endswith((".k_scale", ".kv_scale")) for name in stored)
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
            survey.attentions if survey.declaration.fp8_cache and not scaled else [],
            "The config declares an FP8 cache, but no scales are stored, so servers use 1 and clip values beyond 448.",
            "Export the model again with the cache's scales, or serve it with a 16-bit cache.",
        ),
        *_check_values(survey),
    ]


def _check_values(survey: StoredLayout) -> list[Finding]:
    """Dense linears come first, and then as many experts as there are reads left for."""
    sets: dict[tuple[str, int], list[str]] = defaultdict(list)
    for weight in survey.weights.values():
        if weight.packing == "nvfp4" or (weight.inputs and weight.inputs.is_calibrated):
            name, (parent, _, part) = fused_set(weight.module) or weight.module, weight.module.rpartition(".")
            if name.endswith(".experts"):  # each expert has its own, and so has its down projection
                name = weight.module if part in ("down_proj", "w2") else parent
            for index, scale in enumerate((weight.global_scale, weight.input_scale if weight.inputs else None)):
                sets[name, index] += [scale] if scale else []
    names = list(
        islice((n for key in sorted(sets, key=lambda key: ".experts" in key[0]) for n in sets[key]), MOST_READ)
    )
    with ThreadPoolExecutor(CONCURRENT_READS) as pool:
        values = dict(zip(names, pool.map(lambda name: _read(survey.checkpoint, name), names), strict=True))
    unshared = (
        own for (_, inputs), own in sets.items() if not inputs and len({values.get(n) for n in own} - {None}) > 1
    )
    return [
        *finding(
            "scale-invalid",
            "error",
            (name for name, own in values.items() if own and not all(0 < value < np.inf for value in own)),
            "These scales are zero, negative or not finite, as those of an expert that calibration missed may be.",
            "Export the model again, calibrating every expert.",
        ),
        *finding(
            "global-scale-unshared",
            "error",
            (name for own in unshared for name in own),
            "vLLM and SGLang fuse these NVFP4 linears and take one global scale for all, which misreads the others.",
            "Quantize each fused set with one global scale.",
        ),
    ]


def _read(checkpoint: Checkpoint, name: str) -> tuple[float, ...] | None:
    info = checkpoint.tensors[name]
    if info.dtype not in FLOAT_DTYPES or not 0 < info.count <= MOST_READ:
        return None
    whole = info.start + info.nbytes <= checkpoint.shards[info.file].size
    span = checkpoint.store.read_range(info.file, info.start, info.nbytes) if whole else None
    return tuple(decode(span.data, info.dtype).tolist()) if span and len(span.data) == info.nbytes else None
