"""Settings of a config.json, under whichever of their names it uses."""

from typing import Any


def setting(config: dict[str, Any], *keys: str) -> Any:
    """Return the first of several synonymous settings that the language model's config has, or None."""
    text = config.get("text_config")
    places = (text, config) if isinstance(text, dict) else (config,)
    return next((place[key] for place in places for key in keys if place.get(key) is not None), None)


def count(config: dict[str, Any], *keys: str) -> int | None:
    """Return a `setting` if it is a positive whole number, and None otherwise."""
    value = setting(config, *keys)
    return value if type(value) is int and value > 0 else None


EXPERT_COUNT = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
TOP_K = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts")
MTP_COUNT = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
