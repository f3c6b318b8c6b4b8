"""What Transformers makes of a model's rotary embedding and window, for runtimes that make something else of them."""

import math
from typing import Any

from bitwright.formats.base import Format, Notice

Rope = dict[str, Any]

#: YaRN's `beta_fast` and `beta_slow`, unless a config gives others.
YARN_BETAS = 32.0, 1.0


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """Return the factor by which YaRN multiplies queries and keys by default: 1 + 0.1 · weight · ln(factor)."""
    return 1 + 0.1 * weight * math.log(max(1, factor))


def factor_of(rope: Rope, positions: int) -> float:
    """Return by how much a scaling stretches the context, in a model of so many positions."""
    return float(rope.get("factor") or positions / rope["original_max_position_embeddings"])


def attention_factor(rope: Rope, positions: int) -> float:
    """Return the factor by which YaRN or LongRoPE multiplies queries and keys, in a model of so many positions."""
    factor = factor_of(rope, positions)
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(1, factor), rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
    return yarn_gain(factor)


def yarn_betas(rope: Rope) -> tuple[float, float]:
    """Return YaRN's `beta_fast` and `beta_slow`, with the defaults for those that a config leaves out."""
    return float(rope.get("beta_fast") or YARN_BETAS[0]), float(rope.get("beta_slow") or YARN_BETAS[1])


def global_rope(config: Any) -> Rope:
    """Return the rotary settings of the layers that attend to the whole text, from Transformers' config."""
    rope: Rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("full_attention") or rope


def sliding_window(config: Any) -> int | None:
    """Return the window of a model's sliding layers, if it has any and a text can outgrow it."""
    text = config.get_text_config()
    # A family without windows ignores such a key in config.json.
    declared = hasattr(type(text), "sliding_window") or "sliding_window" in text.attribute_map
    window: int | None = text.sliding_window if declared else None
    slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
    return window if window and slides and window < getattr(text, "max_position_embeddings", math.inf) else None


def remove_known_departures(settings: dict[str, Any]) -> None:
    """Edit a config so that it needs neither an untruncated YaRN nor two sets of LongRoPE's factors."""
    if settings.get("truncate") is False:
        settings["truncate"] = True
    if "long_factor" in settings:
        settings["short_factor"] = settings["long_factor"]
    for value in settings.values():
        if isinstance(value, dict):
            remove_known_departures(value)


def window_notices(target: Format, runtime: str) -> list[Notice]:
    """Return the notice for a runtime that attends to the whole text in every layer, if the model has a window."""
    window = sliding_window(target.architecture)
    if not window:
        return []
    return [Notice(f"{runtime} ignores this model's sliding window, so it differs beyond {window} tokens.")]


def unscaled_notice(target: Format, runtime: str) -> Notice:
    """Return the notice for a runtime that ignores the model's dynamic rotary scaling."""
    limit = target.architecture.get_text_config().max_position_embeddings
    return Notice(f"{runtime} ignores dynamic rotary scaling, so this model differs beyond {limit} tokens.")


def truncation_notice(target: Format, runtime: str) -> Notice:
    """Return the notice for a runtime that truncates YaRN's range although the model does not.

    Only gpt-oss, which is published so, gets away with a notice. Any other model is refused.
    """
    if target.graph.model_type != "gpt_oss":
        raise target.refuse(f"{runtime} would ignore YaRN's truncate = false", "Use --to autoround")
    text = f"{runtime} truncates YaRN's range, unlike this model, so some rotary frequencies differ a little."
    return Notice(text, is_mismatch=True)
