"""About the size that one of llama.cpp's presets gives a model, by the main rules of its quantizer."""

from bitwright.codecs.ggml import fits, type_bytes
from bitwright.errors import BitwrightError
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role
from bitwright.model.settings import count
from bitwright.model.weight import Weight

PRESETS = (
    "Q2_K",
    "Q3_K_S",
    "Q3_K_M",
    "Q3_K_L",
    "IQ4_XS",
    "Q4_0",
    "Q4_K_S",
    "Q4_K_M",
    "Q5_K_S",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
)

_ELSEWHERE = (Role.VISION, Role.AUDIO, Role.MTP)
_NARROW = {"Q2_K": "IQ4_NL", "Q3_K": "IQ4_NL", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


def check_preset(preset: str) -> None:
    if preset.upper() not in PRESETS:
        raise BitwrightError(
            f"{preset!r} is not one of llama.cpp's presets. Use --like with one of: {', '.join(PRESETS)}."
        )


def preset_bytes(inventory: Inventory, preset: str) -> int:
    total = 0
    for weight in inventory.weights.values():
        kind = _kind(inventory, preset.upper(), weight) if weight.quantizable else "F32"
        kind = next(k for k in (kind, _NARROW.get(kind, "F16"), "F16") if fits(k, weight.shape or (1,)))
        total += type_bytes(kind, weight.parameters) if weight.role not in _ELSEWHERE else 0
    return total


def _kind(inventory: Inventory, preset: str, weight: Weight) -> str:
    base, layer, layers = preset[:4] if preset[0] == "Q" else preset, weight.layer or 0, inventory.layers
    if weight.role is Role.HEAD or (weight.role is Role.EMBEDDING and inventory.tied):
        return "Q8_0" if preset == "Q8_0" else "Q6_K"
    favoured = layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2
    heads = count(inventory.config, "num_attention_heads") or 1
    shares_keys = heads >= 4 * (count(inventory.config, "num_key_value_heads") or heads)
    raised = {"Q3_K_L": "Q5_K", **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if favoured else base)}
    if weight.part in ("k_proj", "v_proj") and inventory.experts == 8:
        return "Q8_0"
    if weight.part == "v_proj":
        raised |= {"Q2_K": "Q4_K" if shares_keys else "Q3_K", "IQ4_XS": "Q5_K" if shares_keys else base}
        raised |= {"Q3_K_M": "Q5_K" if layer < 2 else "Q4_K", "Q4_K_S": "Q5_K" if layer < 4 else base}
    elif weight.part in ("down_proj", "w2"):
        raised |= {"Q2_K": "Q3_K", "Q3_K_M": "Q5_K" if layer < layers // 16 else "Q4_K"}
        raised |= {"Q4_K_S": "Q5_K" if layer < layers // 8 else base}
    else:
        raised = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"} if weight.part == "o_proj" else {}
    return raised.get(preset, base)
