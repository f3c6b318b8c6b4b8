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
    #: The module that holds the language model's embedding and blocks.
    prefix: str = "model"
    #: How MLX spells the start of a name, where it differs.
    mlx_prefixes: dict[str, str] = field(default_factory=dict)
    #: Other starts of names that checkpoints use, each with the usual one.
    aliases: dict[str, str] = field(default_factory=dict)
    #: The keyword under which a block receives the second output of the block before it.
    carried: str | None = None
    #: Whether fused experts alternate the rows of gate and up, and are held transposed.
    interleaved: bool = False
    #: Whether its checkpoints call an expert's projections w1, w3 and w2.
    numbered_experts: bool = False
    #: Whether the block norms store γ − 1.
    zero_centred_norms: bool = False
    #: Whether all this is only assumed, for an unfamiliar type.
    generic: bool = False
    head: str = "lm_head.weight"

    @property
    def blocks(self) -> str:
        return f"{self.prefix}.layers"

    @property
    def embedding(self) -> str:
        return f"{self.prefix}.embed_tokens.weight"

    @property
    def sees(self) -> bool:
        """Whether the language model is one part of a vision-language model."""
        return self.prefix != "model"

    def memory_name(self, name: str) -> str:
        for on_disk, in_memory in self.renames.items():
            name = name.replace(on_disk, in_memory)
        return name

    def disk_name(self, name: str) -> str:
        """The usual name of a tensor, however it was spelled."""
        name = self.memory_name(
            _respelled(name, {mlx: usual for usual, mlx in self.mlx_prefixes.items()} | self.aliases)
        )
        for on_disk, in_memory in self.renames.items():
            name = name.replace(in_memory, on_disk)
        return name

    def mlx_name(self, name: str) -> str:
        return _respelled(name, self.mlx_prefixes)


def _respelled(name: str, starts: dict[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in starts.items() if name.startswith(old)), name)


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
MTP_COUNT = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
