"""Share a machine's memory between the weights and the KV cache."""

import math

from bitwright.formats.axquant.schema import KvCache, KvLayer
from bitwright.model.cache import KV_GROUP, CacheLayer, cache_layers
from bitwright.model.inventory import Inventory

#: The cache stays at 16 bits up to the first share of the memory, and at 8 up to the second.
SHARES = 0.15, 0.35


def plan_cache(inventory: Inventory, memory: int, context: int) -> tuple[KvCache, int]:
    """A precision for each layer's cache, and the bytes that one sequence then takes. These are priors."""
    layers = cache_layers(inventory)
    shares = zip((16, 8), SHARES, strict=True)
    bits = next((b for b, share in shares if sum(c.nbytes(context, b) for c in layers) <= share * memory), 4)
    edge = math.ceil(len(layers) / 10)
    chosen = [_precision(layer, bits, not edge <= index < len(layers) - edge) for index, layer in enumerate(layers)]
    block = KvCache(
        allocation_basis="architecture-prior",
        default_bits=bits,
        default_group_size=KV_GROUP,
        warnings=["These precisions are priors: the effect of quantizing the cache was not measured."],
        layers=[KvLayer(layer_index=i, bits=b, group_size=KV_GROUP, reason=why) for i, (b, why) in enumerate(chosen)],
    )
    return block, sum(layer.nbytes(context, b) for layer, (b, _) in zip(layers, chosen, strict=True))


def _precision(layer: CacheLayer, bits: int, outer: bool) -> tuple[int, str]:
    if layer.kind == "recurrent":
        return 16, "recurrent state, which does not grow with the context"
    if layer.kind == "sliding":
        return 16, "a sliding window, which bounds the cache"
    if bits == 4 and layer.kind == "latent":
        return 8, "a latent cache is compressed already, so it keeps 8 bits"
    if bits == 4 and outer:
        return 8, "the first and last tenth of the layers keep 8 bits"
    return bits, f"{layer.kind} attention, at the precision that leaves the weights most of the memory"
