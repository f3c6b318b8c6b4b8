"""Measure what a cast to bfloat16 or float16 would do to each selection bias.

No model is run. A cast's effect on routing is simulated on seeded standard-normal logits.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from statistics import fmean, median
from typing import Any

import numpy as np

from bitwright.auditing.biases import Bias
from bitwright.auditing.results import Aggregate, BiasAudit, CheckpointAudit, Rerouting, Simulation
from bitwright.model.graph.roles import is_mtp, layer_of
from bitwright.model.graph.selection import SelectionRule
from bitwright.model.graph.settings import count
from bitwright.store.floats import Floats, through
from bitwright.store.layout import Checkpoint

TOKENS = 2048
SEED = 0

#: A router with very many experts gets fewer tokens, so that it has at most this many logits.
_MAX_LOGITS = 1 << 20


def audit_precision(checkpoint: Checkpoint, biases: Sequence[Bias], rule: SelectionRule) -> CheckpointAudit:
    """Return the figures of each finite bias, and their summary."""
    tensors = [_figures(checkpoint, bias, rule) for bias in biases if bias.finite]
    tokens = min((_tokens(tensor.value_count) for tensor in tensors), default=0)
    simulation = Simulation(rule=str(rule), tokens=tokens, seed=SEED) if tensors else None
    return CheckpointAudit(tensors=tensors, aggregate=aggregate(tensors, checkpoint.nbytes), simulation=simulation)


def changed_shares(rule: SelectionRule, reference: Floats, *others: Floats) -> list[float]:
    """Return for each other bias the share of synthetic tokens whose set of experts is not that of `reference`.

    Each bias has the shape [experts].
    """
    scores = _scores(rule, len(reference))
    top_k = min(rule.top_k, len(reference))
    shares = []
    with np.errstate(over="ignore", invalid="ignore"):
        chosen = rule.select(scores + reference)
        for other in others:
            in_common = np.count_nonzero(rule.select(scores + other) & chosen, axis=-1)
            shares.append(float(np.mean(in_common < top_k)))
    return shares


def _tokens(experts: int) -> int:
    return min(TOKENS, _MAX_LOGITS // experts)


@lru_cache(maxsize=1)
def _scores(rule: SelectionRule, experts: int) -> Floats:
    return rule.scores(np.random.default_rng(SEED).standard_normal((_tokens(experts), experts), dtype=np.float32))


def _figures(checkpoint: Checkpoint, bias: Bias, rule: SelectionRule) -> BiasAudit:
    info = bias.info
    shard = checkpoint.shards[info.file]
    values = bias.values
    exact = values.astype(np.float64)
    bf16 = through(values, "BF16")
    fp16 = through(values, "F16")
    with np.errstate(over="ignore"):
        centred = through(np.nan_to_num(values - np.float32(rule.centre(values))), "BF16")
    bf16_share, fp16_share, centred_share = changed_shares(rule, values, bf16, fp16, centred)
    return BiasAudit(
        layer=layer_of(bias.name),
        tensor=bias.name,
        mtp=is_mtp(bias.name, count(checkpoint.config, "num_hidden_layers")),
        shard=info.file,
        dtype=info.dtype,
        shape=info.shape,
        header_length=shard.header_length,
        header_sha256=shard.header_sha256,
        tensor_byte_range=(info.start, info.start + info.nbytes - 1),
        tensor_bytes=info.nbytes,
        tensor_sha256=hashlib.sha256(bias.span.data).hexdigest(),
        range_http_status=bias.span.status,
        content_range=bias.span.content_range,
        value_count=len(values),
        min=exact.min(),
        max=exact.max(),
        spread=np.ptp(exact),
        mean=exact.mean(),
        standard_deviation=exact.std(),
        fp32_distinct=len(np.unique(values)),
        **_cast_figures(values, bf16, prefix="bf16_", error_prefix=""),
        **_cast_figures(values, fp16, prefix="fp16_", error_prefix="fp16_"),
        already_through_bf16=info.dtype == "F32" and bool(np.ptp(exact)) and np.array_equal(values, bf16),
        synthetic=Rerouting(
            bf16_changed_share=bf16_share, fp16_changed_share=fp16_share, centred_bf16_changed_share=centred_share
        ),
    )


def _cast_figures(values: Floats, cast: Floats, prefix: str, error_prefix: str) -> dict[str, Any]:
    """Return the fields of `BiasAudit` for one cast. Those for bfloat16's errors have no prefix in their names."""
    error = np.abs(cast.astype(np.float64) - values)
    return {
        f"{prefix}distinct": len(np.unique(cast)),
        f"{prefix}min": float(cast.min()),
        f"{prefix}max": float(cast.max()),
        f"{error_prefix}mean_absolute_quantization_error": error.mean(),
        f"{error_prefix}max_absolute_quantization_error": error.max(),
        f"{error_prefix}zero_logit_top8_set_difference": len(_top8(values) - _top8(cast)),
    }


def _top8(bias: Floats) -> set[int]:
    """Return the eight experts that the bias alone would choose. Ties go to the first."""
    return set(np.argsort(-bias, kind="stable")[:8])


def aggregate(tensors: Sequence[BiasAudit], checkpoint_bytes: int) -> Aggregate:
    """Summarize the figures of all selection biases."""

    def over(summary: Callable[[list[Any]], Any], field: str) -> Any:
        values = [getattr(tensor, field) for tensor in tensors if getattr(tensor, field) is not None]
        return summary(values) if values else None

    def layer_where(pick: Callable[..., BiasAudit]) -> int | None:
        return pick(tensors, key=lambda tensor: tensor.bf16_distinct).layer if tensors else None

    def every(holds: Callable[[BiasAudit], bool]) -> bool:
        return bool(tensors) and all(map(holds, tensors))

    def mean_rerouting(each: list[Rerouting]) -> Rerouting:
        return Rerouting(**{field: fmean(getattr(one, field) for one in each) for field in Rerouting.model_fields})

    values = sum(tensor.value_count for tensor in tensors)
    return Aggregate(
        tensor_count=len(tensors),
        first_layer=over(min, "layer"),
        last_layer=over(max, "layer"),
        fp32_bytes=4 * values,
        bf16_bytes=2 * values,
        fp32_minus_bf16_bytes=2 * values,
        fp32_minus_bf16_kib=2 * values / 1024,
        all_tensors_f32=every(lambda tensor: tensor.dtype == "F32"),
        all_tensors_shape256=every(lambda tensor: tensor.shape == (256,)),
        all_layers_lose_distinct_values_in_bf16=every(lambda tensor: tensor.bf16_distinct < tensor.fp32_distinct),
        layers_with_fp32_all_distinct=sum(tensor.fp32_distinct == tensor.value_count for tensor in tensors),
        median_fp32_distinct=over(median, "fp32_distinct"),
        median_bf16_distinct=over(median, "bf16_distinct"),
        minimum_bf16_distinct=over(min, "bf16_distinct"),
        minimum_bf16_distinct_layer=layer_where(min),
        maximum_bf16_distinct=over(max, "bf16_distinct"),
        maximum_bf16_distinct_layer=layer_where(max),
        median_spread=over(median, "spread"),
        minimum_spread=over(min, "spread"),
        maximum_spread=over(max, "spread"),
        median_max_absolute_quantization_error=over(median, "max_absolute_quantization_error"),
        layers_whose_zero_logit_top8_set_changes=sum(tensor.zero_logit_top8_set_difference > 0 for tensor in tensors),
        worst_zero_logit_top8_set_difference=over(max, "zero_logit_top8_set_difference"),
        downloaded_weight_fraction=sum(tensor.tensor_bytes for tensor in tensors) / max(1, checkpoint_bytes),
        median_fp16_distinct=over(median, "fp16_distinct"),
        minimum_fp16_distinct=over(min, "fp16_distinct"),
        synthetic=over(mean_rerouting, "synthetic"),
    )
