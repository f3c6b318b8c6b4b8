"""A model's settings as GGUF metadata."""

from functools import lru_cache
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import TensorNameMap
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from bitwright.formats.base import Format
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.lazy import Leaf, Node, Symbolic, node_of
from bitwright.formats.rope import YARN_BETAS, Rope, attention_factor, factor_of, yarn_betas, yarn_gain
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.graph.settings import count
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight

#: The architecture of each family whose metadata is written from its own config.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "olmoe": "olmoe",
    "granitemoe": "granitemoe",
}
_PAIRS_ADJACENT = ("llama", "granite", "granitemoe", "smollm3")


def gguf_name(inventory: Inventory, architecture: str, weight: Weight) -> str | None:
    """None for a tensor that the architecture has no one name for."""
    if weight.role in (*TOWERS, Role.MTP):
        return None
    if weight.stacked:
        return f"blk.{weight.layer}.ffn_{weight.part.removesuffix('_proj')}_exps.weight"
    name = weight.name.replace(f"{inventory.graph.prefix}.", "model.", 1)
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return f"blk.{weight.layer}.exp_probs_b.bias"
    names = _name_map(architecture, inventory.layers)
    return names.get_name(name, (".weight", ".bias")) if names else None


def named_layout(inventory: Inventory, architecture: str) -> Layout:
    """Beyond `ARCHITECTURES` it is a guess, and has only matrices: converters rewrite the other tensors freely."""
    tensors = {}
    for weight in inventory.weights.values():
        known = weight.quantizable or inventory.graph.model_type in ARCHITECTURES
        if known and (name := gguf_name(inventory, architecture, weight)):
            node = _in_order(inventory, architecture, weight)
            tensors[name] = Stored.of(name, node, None if weight.quantizable else "F32", inventory.weights)
    return Layout(architecture, tensors)


def _in_order(inventory: Inventory, architecture: str, weight: Weight) -> Node:
    """Some architectures put the rows of each rotary pair side by side."""
    leaf, part = Leaf(weight.shape, weight.name), weight.name.split(".")[-2]
    if architecture not in _PAIRS_ADJACENT or part not in ("q_proj", "k_proj"):
        return leaf
    keys = ("num_key_value_heads",) if part == "k_proj" else ()
    heads = count(inventory.config, *keys, "num_attention_heads") or 1
    rows = Symbolic(leaf, torch.float32, lambda _: torch.empty(weight.shape)).unflatten(0, (heads, 2, -1))
    return node_of(rows.transpose(1, 2).flatten(0, 2))


@lru_cache(maxsize=2)
def _name_map(architecture: str, layers: int) -> TensorNameMap | None:
    known = next((key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), None)
    return TensorNameMap(known, layers) if known else None


_INSTEAD = "Use --to autoround"
#: Those whose graph in llama.cpp takes rotary frequencies as a tensor, and a bias on any projection of attention.
_LIKE_LLAMA = ("llama", "mistral", "granitemoe")
#: The divisor of a pair that does not turn.
_STILL = 1e30


def check_describable(target: Format) -> None:
    """Refuse what llama.cpp's graph for the architecture would silently do otherwise."""
    config, model_type = target.architecture, target.graph.model_type
    if config.hidden_act not in ("silu", "swish"):
        raise target.refuse(f"llama.cpp would ignore its activation, {config.hidden_act}", _INSTEAD)
    if model_type not in _LIKE_LLAMA and any(name.endswith("o_proj.bias") for name in target.inventory.weights):
        raise target.refuse("llama.cpp has no place for the biases of attention_bias", _INSTEAD)
    if model_type in ("qwen3_moe", "olmoe") and config.norm_topk_prob != (model_type == "qwen3_moe"):
        raise target.refuse(f"llama.cpp would ignore norm_topk_prob = {config.norm_topk_prob}", "Use --to mlx")
    if 0 < sum(weight.stacked for weight in target.inventory.weights.values()) < 3 * target.inventory.layers:
        raise target.refuse("llama.cpp expects experts in every layer", "Use --to mlx")
    if model_type in ("qwen2", "olmoe") and _head_size(config) * config.num_attention_heads != config.hidden_size:
        raise target.refuse("llama.cpp would ignore its head_dim", _INSTEAD)
    if model_type == "olmoe" and config.clip_qkv:
        raise target.refuse("llama.cpp would ignore clip_qkv", _INSTEAD)
    if model_type == "olmoe" and (target.inventory.tied or config.num_key_value_heads != config.num_attention_heads):
        raise target.refuse("llama.cpp needs it untied, with as many key-value heads as query heads", "Use --to mlx")
    kind = config.rope_parameters["rope_type"]
    if kind not in ("default", "dynamic", "linear", "yarn") and not rope_divisors(target):
        raise target.refuse(f"llama.cpp has no {kind} rotary scaling for it", _INSTEAD)


def add_settings(writer: GGUFWriter, target: Format) -> None:
    config, inventory = target.architecture, target.inventory
    head = _head_size(config)
    writer.add_block_count(inventory.layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(inventory.hidden)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(inventory.vocabulary)
    _add_rope(writer, target)
    if inventory.experts:
        writer.add_expert_count(inventory.experts)
        writer.add_expert_used_count(inventory.top_k)
    optional = {
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)


def _add_rope(writer: GGUFWriter, target: Format) -> None:
    config = target.architecture
    rope, positions = config.rope_parameters, config.max_position_embeddings
    kind, gain = rope["rope_type"], 1.0
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])
    if kind in ("linear", "yarn") and not rope_divisors(target):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor_of(rope, positions))
        gain = yarn_gain(factor_of(rope, positions))
    if kind == "longrope":
        writer.add_rope_scaling_type(RopeScalingType.LONGROPE)
    if kind in ("linear", "yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", positions))
    if kind in ("yarn", "longrope") and (wanted := attention_factor(rope, positions)) != gain:
        writer.add_rope_scaling_attn_factors(wanted / gain)


def rope_divisors(target: Format) -> dict[str, Tensor]:
    """Tensors that slow each rotary frequency by a factor of its own, for what no metadata can say."""
    config = target.architecture
    rope, head = config.rope_parameters, _head_size(config)
    kind = rope["rope_type"]
    if target.graph.model_type not in _LIKE_LLAMA:
        return {}
    if kind == "longrope":
        return {f"rope_factors_{x}.weight": torch.tensor(rope[f"{x}_factor"]).float() for x in ("long", "short")}
    if kind in ("llama3", "proportional") or _other_ramp(rope):
        plain = rope["rope_theta"] ** (-torch.arange(0, head, 2) / head)
        return {"rope_freqs.weight": (plain / ROPE_INIT_FUNCTIONS[kind](config)[0]).clamp_max(_STILL)}
    return {}


def _other_ramp(rope: Rope) -> bool:
    """Whether YaRN blends other frequencies than llama.cpp's does."""
    return rope["rope_type"] == "yarn" and (yarn_betas(rope) != YARN_BETAS or not rope.get("truncate", True))


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
