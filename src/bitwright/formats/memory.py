"""How a runtime holds a model's KV cache. Each format fills these records in, and `--fit` reads them."""

from dataclasses import dataclass, replace

from bitwright.model.graph.cache import CacheLayer, cache_layers
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory

#: Model types whose sliding layers keep only their window. In others the cache is counted for the whole context.
WINDOWED = ("gemma3", "gemma3n", "gemma4", "gpt_oss", "cohere2")


@dataclass(frozen=True)
class CachePrecision:
    """One setting of the cache. It holds for the keys and values of every layer."""

    bits: int
    #: The bits that each value takes, with its share of the scales.
    stored: float
    #: The group size. AXQuant's plans want one even where there are no scales.
    group: int = 64
    #: The runtime's arguments that choose this setting.
    flags: str = ""


@dataclass(frozen=True)
class RuntimeMemory:
    """A runtime's cache for one model, with the settings that trade its size against precision and speed."""

    name: str
    #: The command to run in the output folder, with `{context}` and `{batch}` still to be filled in.
    command: str | None
    layers: list[CacheLayer]
    #: The settings of the cache, the most exact first.
    precisions: tuple[CachePrecision, ...] = (CachePrecision(16, 16),)
    #: How many tokens of a prompt it may be told to read at once, the fastest first.
    batches: tuple[int, ...] = (512, 256, 128, 64)
    #: The cache is allocated in whole steps of so many tokens.
    step: int = 256
    #: Whether attention may hold the scores of all heads, for a batch against the whole context.
    holds_scores: bool = False
    advice: str | None = None


def model_family(inventory: Inventory) -> str:
    """Return the model's type, without the suffix that marks the text-only variant of a family."""
    return inventory.graph.model_type.removesuffix("_text")


def runtime_layers(
    inventory: Inventory, windowed: tuple[str, ...], *, expands_latent: bool = False
) -> list[CacheLayer]:
    """Return Transformers' cache layers, less the savings that a runtime does not make.

    The runtime keeps only a sliding layer's window in the `windowed` families. With `expands_latent`, it holds the keys
    and values of every head where Transformers holds the latent alone.
    """
    config = inventory.config
    layers = cache_layers(inventory)
    if model_family(inventory) not in windowed:
        layers = [replace(layer, window=None) for layer in layers]
    if expands_latent:
        per_head = sum(count(config, key) or 0 for key in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        width = per_head * (count(config, "num_attention_heads") or 1)
        layers = [
            replace(layer, per_token=max(width, layer.per_token)) if layer.kind == "latent" else layer
            for layer in layers
        ]
    return layers


def can_quantize_cache(layers: list[CacheLayer], group: int) -> bool:
    """Say whether all that grows is ordinary keys and values, in heads whose width the group size divides."""
    return all(layer.kind != "latent" and not layer.compressed and layer.head % group == 0 for layer in layers)
