"""Give the layout and the settings of seven common families without llama.cpp's converter, so that they work offline.

A test holds both to the converter's. Any other family goes through the converter, and none should be added here.
"""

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
from bitwright.formats.gguf.readout import is_of_backbone, with_head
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

#: These architectures put the two rows of each rotary pair side by side. Transformers has them half a head apart.
_PAIRS_ADJACENT = ("llama", "granite", "granitemoe", "smollm3")
#: For these families, llama.cpp takes rotary frequencies as a tensor, and a bias on any projection of attention.
_LIKE_LLAMA = ("llama", "mistral", "granitemoe")
#: This divisor stands for a rotary pair whose frequency is zero.
_NO_ROTATION = 1e30
_USE_AUTOROUND = "Use --to autoround"


def gguf_name(inventory: Inventory, architecture: str, weight: Weight) -> str | None:
    """Return a weight's name in a GGUF, or None if the architecture has no single name for it."""
    if weight.role in (*TOWERS, Role.MTP):
        return None
    if weight.stacked:
        return f"blk.{weight.layer}.ffn_{weight.part.removesuffix('_proj')}_exps.weight"
    prefix = inventory.graph.prefix
    name = weight.name.replace(f"{prefix}.", "model.", 1) if prefix else f"model.{weight.name}"
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return f"blk.{weight.layer}.exp_probs_b.bias"
    names = _name_map(architecture, inventory.layers)
    return names.get_name(name, (".weight", ".bias")) if names else None


def named_layout(inventory: Inventory, architecture: str) -> Layout:
    """Return the layout in which each weight is one tensor, under its usual name.

    Beyond `ARCHITECTURES` this is a guess, and has only the matrices, since converters rewrite other tensors freely.
    """
    tensors = {}
    for weight in inventory.weights.values():
        if not weight.quantizable and inventory.graph.model_type not in ARCHITECTURES:
            continue
        if is_of_backbone(inventory, weight) and (name := gguf_name(inventory, architecture, weight)):
            node = _expression(inventory, architecture, weight)
            tensors[name] = Stored.of(name, node, None if weight.quantizable else "F32", inventory.weights)
    return with_head(Layout(architecture, tensors), inventory)


def _expression(inventory: Inventory, architecture: str, weight: Weight) -> Node:
    """Return the weight itself or, for queries and keys, its rows in the architecture's order of rotary pairs."""
    leaf = Leaf(weight.shape, weight.name)
    part = weight.name.split(".")[-2]
    if architecture not in _PAIRS_ADJACENT or part not in ("q_proj", "k_proj"):
        return leaf
    settings = ("num_key_value_heads", "num_attention_heads") if part == "k_proj" else ("num_attention_heads",)
    heads = count(inventory.config, *settings) or 1
    matrix = Symbolic(leaf, torch.float32, lambda _: torch.empty(weight.shape))
    # The rows go from [heads, 2, pairs] to [heads, pairs, 2].
    return node_of(matrix.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2))


@lru_cache(maxsize=2)
def _name_map(architecture: str, layers: int) -> TensorNameMap | None:
    known = next((key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), None)
    return TensorNameMap(known, layers) if known else None


def check_describable(target: Format) -> None:
    """Refuse what llama.cpp's graph for the architecture would silently do otherwise."""
    config = target.architecture
    model_type = target.graph.model_type
    if config.hidden_act not in ("silu", "swish"):
        raise target.refuse(f"llama.cpp would ignore its activation, {config.hidden_act}", _USE_AUTOROUND)
    if model_type not in _LIKE_LLAMA and any(name.endswith("o_proj.bias") for name in target.inventory.weights):
        raise target.refuse("llama.cpp has no place for the biases of attention_bias", _USE_AUTOROUND)
    if model_type in ("qwen3_moe", "olmoe") and config.norm_topk_prob != (model_type == "qwen3_moe"):
        raise target.refuse(f"llama.cpp would ignore norm_topk_prob = {config.norm_topk_prob}", "Use --to mlx")
    stacks = sum(weight.stacked for weight in target.inventory.weights.values())
    if 0 < stacks < 3 * target.inventory.layers:  # A layer of experts has three stacks: gate, up and down.
        raise target.refuse("llama.cpp expects experts in every layer", "Use --to mlx")
    if model_type in ("qwen2", "olmoe") and _head_size(config) * config.num_attention_heads != config.hidden_size:
        raise target.refuse("llama.cpp would ignore its head_dim", _USE_AUTOROUND)
    if model_type == "olmoe" and config.clip_qkv:
        raise target.refuse("llama.cpp would ignore clip_qkv", _USE_AUTOROUND)
    if model_type == "olmoe" and (target.inventory.tied or config.num_key_value_heads != config.num_attention_heads):
        raise target.refuse("llama.cpp needs it untied, with as many key-value heads as query heads", "Use --to mlx")
    kind = config.rope_parameters["rope_type"]
    if kind not in ("default", "dynamic", "linear", "yarn") and not rope_divisors(target):
        raise target.refuse(f"llama.cpp has no {kind} rotary scaling for it", _USE_AUTOROUND)


def add_settings(writer: GGUFWriter, target: Format) -> None:
    """Write the settings of the model's architecture as metadata."""
    config = target.architecture
    inventory = target.inventory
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
    rope = config.rope_parameters
    positions = config.max_position_embeddings
    kind = rope["rope_type"]
    writer.add_rope_dimension_count(_head_size(config))
    writer.add_rope_freq_base(rope["rope_theta"])

    # llama.cpp derives a gain from the scaling factor, and multiplies that by the file's attention factor.
    implied_gain = 1.0
    if kind in ("linear", "yarn") and not rope_divisors(target):
        writer.add_rope_scaling_type(RopeScalingType(kind))
        writer.add_rope_scaling_factor(factor_of(rope, positions))
        implied_gain = yarn_gain(factor_of(rope, positions))
    if kind == "longrope":
        writer.add_rope_scaling_type(RopeScalingType.LONGROPE)
    if kind in ("linear", "yarn", "longrope"):
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", positions))
    if kind in ("yarn", "longrope"):
        gain = attention_factor(rope, positions)
        if gain != implied_gain:
            writer.add_rope_scaling_attn_factors(gain / implied_gain)


def rope_divisors(target: Format) -> dict[str, Tensor]:
    """Return the tensors, of [head size / 2], by which llama.cpp divides the rotary frequencies θ^(−2i / head size).

    They express the scalings that no key of the metadata can.
    """
    config = target.architecture
    rope = config.rope_parameters
    head = _head_size(config)
    kind = rope["rope_type"]
    if target.graph.model_type not in _LIKE_LLAMA:
        return {}
    if kind == "longrope":
        return {
            "rope_factors_long.weight": torch.tensor(rope["long_factor"]).float(),
            "rope_factors_short.weight": torch.tensor(rope["short_factor"]).float(),
        }
    if kind in ("llama3", "proportional") or _other_ramp(rope):
        unscaled = rope["rope_theta"] ** (-torch.arange(0, head, 2) / head)
        scaled = ROPE_INIT_FUNCTIONS[kind](config)[0]
        return {"rope_freqs.weight": (unscaled / scaled).clamp_max(_NO_ROTATION)}
    return {}


def _other_ramp(rope: Rope) -> bool:
    """Tell whether the model's YaRN blends other frequencies than llama.cpp's does."""
    return rope["rope_type"] == "yarn" and (yarn_betas(rope) != YARN_BETAS or not rope.get("truncate", True))


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
