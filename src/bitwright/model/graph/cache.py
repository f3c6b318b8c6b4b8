"""What each layer keeps per sequence while generating, as the model's own cache shows it after a few tokens."""

import json
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from transformers.modeling_outputs import CausalLMOutputWithPast

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import architecture_json
from bitwright.model.graph.provenance import leaves
from bitwright.model.graph.trace import PROBE_TOKENS, run_without_weights, traceable_model
from bitwright.model.weights.inventory import Inventory

#: What models call their cache, as an argument and among their outputs. Older releases of Transformers have the second.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"

_COMPRESSED_SPAN = 256  # So many tokens are enough to show a cache that keeps one entry for many tokens.


@dataclass(frozen=True)
class CacheLayer:
    """What one block keeps for each sequence."""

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
        """Return the size for one sequence of `context` tokens, with so many bits for each key and value."""
        values = self.per_token * min(context, self.window or context) + int(self.compressed * context)
        return self.state_bytes + math.ceil(values * bits / 8)


def cache_layers(inventory: Inventory) -> list[CacheLayer]:
    """Return the cache of each block. A block that keeps nothing, or reads another's keys, takes no bytes."""
    _, found = observed_cache(inventory)
    return found + [CacheLayer("recurrent")] * max(0, inventory.layers - len(found))


def observed_cache(inventory: Inventory) -> tuple[type | None, list[CacheLayer]]:
    """Return the class of the cache that the model returns, if it returns one, and its layers."""
    return _observe(architecture_json(inventory.config))


@lru_cache(maxsize=4)
def _observe(architecture: str) -> tuple[type | None, list[CacheLayer]]:
    model = traceable_model(json.loads(architecture))
    tokens = _COMPRESSED_SPAN if re.search("compress|kpool", architecture) else PROBE_TOKENS
    try:
        cache = run_without_weights(model, tokens, use_cache=True)[0].get(CACHE)
    except BitwrightError:
        cache = None
    if cache is None:
        return None, []
    return type(cache), [_layer(layer, tokens) for layer in getattr(cache, "layers", ())]


def _layer(layer: Any, tokens: int) -> CacheLayer:
    """Describe a layer of Transformers' cache that has seen so many tokens."""
    tensors = {name: [tensor for tensor in leaves(value) if tensor.dim() > 1] for name, value in vars(layer).items()}
    sizes = {name: sum(tensor.numel() for tensor in kept) for name, kept in tensors.items()}
    # Runtimes hold a convolution's state in 16 bits, and recurrent state in 32.
    state_bytes = 2 * sizes.get("conv_states", 0) + 4 * sizes.get("recurrent_states", 0)
    if not tensors.get("keys"):
        return CacheLayer("recurrent", state_bytes=state_bytes)
    window = getattr(layer, "sliding_window", None)
    is_latent = layer.keys.shape[1] == 1 and layer.keys.shape != layer.values.shape
    return CacheLayer(
        kind="sliding" if window else "latent" if is_latent else "full",
        per_token=(sizes["keys"] + sizes["values"]) // layer.keys.shape[-2],
        window=window,
        state_bytes=state_bytes,
        compressed=sizes.get("compressed_states", 0) / tokens,
        head=math.gcd(layer.keys.shape[-1], layer.values.shape[-1]),
    )
