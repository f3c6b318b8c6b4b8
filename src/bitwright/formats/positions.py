"""What Transformers makes of a model's rotary embedding and window, for runtimes that make something else of them."""

import math
from typing import Any

from bitwright.formats.format import Format

Rope = dict[str, Any]


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    """By how much YaRN multiplies queries and keys, unless told otherwise."""
    return 1 + 0.1 * weight * math.log(max(1, factor))


def factor_of(rope: Rope, positions: int) -> float:
    return float(rope.get("factor") or positions / rope["original_max_position_embeddings"])


def attention_factor(rope: Rope, positions: int) -> float:
    """Of YaRN or LongRoPE, in a model of so many positions."""
    factor = factor_of(rope, positions)
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(1, factor), rope["original_max_position_embeddings"]))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return yarn_gain(factor, rope["mscale"]) / yarn_gain(factor, rope["mscale_all_dim"])
    return yarn_gain(factor)


def note_window(target: Format, runtime: str) -> None:
    """For a runtime that attends to the whole text in every layer."""
    text = target.architecture.get_text_config()
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    if window and window < text.max_position_embeddings and "sliding_attention" in (kinds or ["sliding_attention"]):
        target.notices.append(f"{runtime} ignores this model's sliding window, so it differs beyond {window} tokens.")


def note_unscaled(target: Format, runtime: str) -> None:
    limit = target.architecture.get_text_config().max_position_embeddings
    target.notices.append(f"{runtime} ignores dynamic rotary scaling, so this model differs beyond {limit} tokens.")


def note_truncation(target: Format, runtime: str) -> None:
    target.depart(f"{runtime} truncates YaRN's range, unlike this model, so some rotary frequencies differ a little.")
