"""What each layer keeps per sequence while generating, as the model's own cache shows it after a few tokens."""

import json
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from transformers.modeling_outputs import CausalLMOutputWithPast

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import architecture_of
from bitwright.model.graph.provenance import leaves
from bitwright.model.graph.trace import PROBE_TOKENS, run_without_weights, traceable_model
from bitwright.model.weights.inventory import Inventory

#: What models call their cache, as an argument and among their outputs. Older releases of Transformers have the second.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"

_COMPRESSED_SPAN = 256  # tokens: enough for a cache that keeps one entry for every so many


@dataclass(frozen=True)
class CacheLayer:
    kind: Literal["full", "sliding", "latent", "recurrent"]
    #: Values kept for each token, and for how many tokens at most.
    per_token: int = 0
    window: int | None = None
    #: Bytes that do not grow with the context: convolution and recurrent state.
    state_bytes: int = 0
    #: More values for each token, which no window bounds: an indexer's keys, or compressed ones.
    compressed: float = 0.0
    #: The greatest width that divides both a head's keys and its values.
    head: int = 0

    def nbytes(self, context: int, bits: float = 16) -> int:
        values = self.per_token * min(context, self.window or context) + int(self.compressed * context)
        return self.state_bytes + math.ceil(values * bits / 8)


def cache_layers(inventory: Inventory) -> list[CacheLayer]:
    """One for each block. A block that keeps nothing, or reads another's keys, takes no bytes."""
    found = observed_cache(inventory)[1]
    return [*found, *[CacheLayer("recurrent")] * inventory.layers][: max(inventory.layers, len(found))]


def observed_cache(inventory: Inventory) -> tuple[type | None, list[CacheLayer]]:
    """The class of the cache that the model returns, if it returns one, and its layers."""
    return _observe(json.dumps(architecture_of(inventory.config), sort_keys=True))


@lru_cache(maxsize=4)
def _observe(settings: str) -> tuple[type | None, list[CacheLayer]]:
    model = traceable_model(json.loads(settings))
    tokens = _COMPRESSED_SPAN if re.search("compress|kpool", settings) else PROBE_TOKENS
    try:
        cache = run_without_weights(model, tokens, use_cache=True)[0].get(CACHE)
    except BitwrightError:
        cache = None
    return None if cache is None else type(cache), [_layer(layer, tokens) for layer in getattr(cache, "layers", ())]


def _layer(layer: Any, tokens: int) -> CacheLayer:
    """Runtimes hold keys and values in 16 bits, and recurrent state in 32."""
    held = {name: [tensor for tensor in leaves(value) if tensor.dim() > 1] for name, value in vars(layer).items()}
    sizes = {name: sum(tensor.numel() for tensor in own) for name, own in held.items()}
    state = 2 * sizes.get("conv_states", 0) + 4 * sizes.get("recurrent_states", 0)
    if not held.get("keys"):
        return CacheLayer("recurrent", state_bytes=state)
    per_token = (sizes["keys"] + sizes["values"]) // layer.keys.shape[-2]
    window = getattr(layer, "sliding_window", None)
    latent = layer.keys.shape[1] == 1 and layer.keys.shape != layer.values.shape
    compressed = sizes.get("compressed_states", 0) / tokens
    head = math.gcd(layer.keys.shape[-1], layer.values.shape[-1])
    return CacheLayer(
        "sliding" if window else "latent" if latent else "full", per_token, window, state, compressed, head
    )
