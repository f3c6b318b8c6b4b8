"""The numbers in a config.json that no model could have, refused before Transformers builds anything from them.

Transformers checks most settings' types, but few of their values. It would loop over a billion layers, allocate a
rotary table for a head of a billion channels, or run with a negative epsilon and give NaN.
"""

import math
import re
from typing import Any

from bitwright.errors import BitwrightError
from bitwright.model.settings import EXPERT_COUNT, MTP_COUNT, TOP_K

LAYER_COUNT = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")

_POSITIONS = ("max_position_embeddings", "original_max_position_embeddings")
#: The least and the most of each size. The limits are several times those of the largest models.
_RANGES = {
    **dict.fromkeys((*LAYER_COUNT, "depth", *MTP_COUNT, "first_k_dense_replace", "num_dense_layers"), (0, 1 << 10)),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), (0, 1 << 12)),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), (0, 1 << 14)),
    **dict.fromkeys((*EXPERT_COUNT, *TOP_K, "n_shared_experts"), (-1, 1 << 20)),  # some dense models state -1
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), (-1, 1 << 20)),
    **dict.fromkeys(_POSITIONS, (1, 1 << 32)),
    "hidden_size": (1, 1 << 18),
    "vocab_size": (1, 1 << 24),
}
#: Each family has its own names for the widths of its layers.
_WIDTH = re.compile(r"(_dim|_rank|_heads|_groups|_kernel|_d_state|(hidden|intermediate|state|head|kernel)_size)$")
_WIDEST = 1 << 20
_POSITIVE = ("rope_theta", "factor", "rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
#: The parts of a config whose settings are checked as well.
_PARTS = ("text_config", "rope_parameters", "rope_scaling", "full_attention", "sliding_attention")
_TOWERS = ("vision_config", "audio_config")


def check_sizes(settings: dict[str, Any], path: str = "") -> None:
    """Refuse a config with a size or a constant that is out of all range. `path` leads to a nested config."""
    for key, value in settings.items():
        if isinstance(value, dict) and key in (*_PARTS, *_TOWERS):
            check_sizes(value, f"{path}{key}.")
        elif wanted := _wanted(key, value, in_tower=path.startswith(_TOWERS)):
            raise BitwrightError(
                f"config.json sets {path}{key} to {repr(value)[:40]}, where {wanted} belongs. "
                "Restore the original file."
            )


def _wanted(key: str, value: Any, *, in_tower: bool) -> str | None:
    """What should stand in place of a setting's value, or None if the value may be right."""
    if key == "architectures" and value is not None:
        return None if all(isinstance(name, str) for name in (value if type(value) is list else [value])) else "a name"
    if value is None or isinstance(value, list | dict):  # a default, or a value for each layer
        return None
    if key in _RANGES:
        least, most = _RANGES[key]
        least = -1 if in_tower else max(least, 1) if key == "num_hidden_layers" else least
        is_whole = type(value) is int or (type(value) is float and value.is_integer())
        return None if is_whole and least <= value <= most else f"a whole number from {max(least, 1)} to {most:,}"
    if type(value) in (int, float) and _WIDTH.search(key) and value > _WIDEST:
        return f"a whole number up to {_WIDEST:,}"
    if type(value) in (int, float) and key == "partial_rotary_factor" and not 0 <= value <= 1:
        return "a fraction"
    if key in _POSITIVE and not in_tower:
        is_number = type(value) in (int, float) and value < 1e30
        return None if is_number and (value >= 0 if "eps" in key else value > 0) else "a positive number"
    return "a number" if type(value) is float and math.isnan(value) else None
