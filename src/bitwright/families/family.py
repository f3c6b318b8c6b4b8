"""The declaration of an architecture."""

from dataclasses import dataclass, field
from typing import Any

from bitwright.errors import BitwrightError


@dataclass(frozen=True)
class Family:
    """What Bitwright must know to run and quantize one `model_type`. Module names are relative to a block."""

    model_type: str
    #: The block's mixture-of-experts module, which holds `experts` in Transformers. None for a dense model.
    moe: str | None = None
    #: The setting by which a block multiplies its experts' output before adding it to the residual stream.
    residual_multiplier: str | None = None
    #: Parts of tensor names on disk that Transformers spells differently in memory.
    renames: dict[str, str] = field(default_factory=dict)
    #: Whether Transformers ties the output head to the embedding when the config is silent.
    tied_by_default: bool = False
    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"

    def memory_name(self, name: str) -> str:
        for on_disk, in_memory in self.renames.items():
            name = name.replace(on_disk, in_memory)
        return name

    def disk_name(self, name: str) -> str:
        name = self.memory_name(name)
        for on_disk, in_memory in self.renames.items():
            name = name.replace(in_memory, on_disk)
        return name


def setting(config: dict[str, Any], *keys: str) -> Any:
    """The first of several synonymous settings that the language model's config has, or None."""
    text = config.get("text_config")
    places = (text, config) if isinstance(text, dict) else (config,)
    return next((place[key] for place in places for key in keys if place.get(key) is not None), None)


def count(config: dict[str, Any], *keys: str) -> int | None:
    """A `setting` that is a positive whole number, or None."""
    value = setting(config, *keys)
    return value if type(value) is int and value > 0 else None


def required_count(config: dict[str, Any], *keys: str) -> int:
    value = count(config, *keys)
    if value is None:
        raise BitwrightError(f"config.json needs a positive whole number for {keys[0]}. Restore the original file.")
    return value


EXPERT_COUNT = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
TOP_K = ("num_experts_per_tok", "experts_per_token", "moe_topk", "moe_k", "top_k_experts")
