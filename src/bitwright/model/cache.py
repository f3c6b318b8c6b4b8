"""What each layer keeps per sequence while generating, worked out from the config and the tensors' shapes."""

from dataclasses import dataclass
from typing import Literal

from bitwright.model.inventory import Inventory
from bitwright.model.settings import count, setting
from bitwright.model.weight import Weight

KV_GROUP = 64


@dataclass(frozen=True)
class CacheLayer:
    kind: Literal["full", "sliding", "latent", "recurrent"]
    #: Values kept for each token, and for how many tokens at most.
    per_token: int = 0
    window: int | None = None
    #: Bytes that do not grow with the context: convolution and recurrent state.
    state_bytes: int = 0

    def nbytes(self, context: int, bits: int = 16) -> int:
        """Below 16 bits, each group of values also has a 16-bit scale and bias."""
        values = self.per_token * min(context, self.window or context)
        return self.state_bytes + values * bits // 8 + (4 * -(-values // KV_GROUP) if bits < 16 else 0)


def cache_layers(inventory: Inventory) -> list[CacheLayer]:
    blocks: list[dict[str, Weight]] = [{} for _ in range(inventory.layers)]
    for weight in inventory.weights.values():
        if weight.layer is not None and weight.name.endswith(".weight"):
            blocks[weight.layer][weight.part] = weight
    return [_layer(inventory, layer, parts) for layer, parts in enumerate(blocks)]


def _layer(inventory: Inventory, layer: int, parts: dict[str, Weight]) -> CacheLayer:
    config = inventory.config
    if convolution := parts.get("conv1d") or parts.get("conv"):
        # Linear attention also holds a float32 matrix of keys by values for each head.
        recurrent = (count(config, "linear_key_head_dim") or 0) * parts["out_proj"].shape[1]
        return CacheLayer("recurrent", state_bytes=2 * convolution.parameters + 4 * recurrent)
    if "kv_a_proj_with_mqa" in parts:
        return CacheLayer("latent", sum(parts[name].shape[0] for name in ("kv_a_proj_with_mqa", "wk") if name in parts))
    heads = count(config, "num_attention_heads") or 1
    fused = (
        2 * (count(config, "num_key_value_heads") or heads) * (count(config, "head_dim") or inventory.hidden // heads)
    )
    per_token = sum(parts[name].shape[0] for name in ("k_proj", "v_proj") if name in parts) or fused
    window = count(config, "sliding_window") if _slides(inventory, layer) else None
    return CacheLayer("sliding" if window else "full", per_token, window)


def _slides(inventory: Inventory, layer: int) -> bool:
    config = inventory.config
    if isinstance(types := setting(config, "layer_types"), list) and layer < len(types):
        return bool(types[layer] == "sliding_attention")
    if inventory.family.model_type.startswith("gemma3"):
        return (layer + 1) % (count(config, "sliding_window_pattern") or 6) != 0
    return inventory.family.model_type in ("mistral", "mixtral")
