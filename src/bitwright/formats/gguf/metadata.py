"""A model's settings as GGUF metadata."""

import math
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from torch import Tensor

from bitwright.formats.format import Format

_INSTEAD = "Name a float GGUF of it with --metadata-from"


def check_describable(target: Format) -> None:
    """Refuse what llama.cpp's graph for the architecture would silently do otherwise."""
    config, model_type = target.architecture, target.graph.model_type
    if config.hidden_act not in ("silu", "swish"):
        raise target.refuse(f"llama.cpp would ignore its activation, {config.hidden_act}", "Use --to autoround")
    if config.rope_parameters["rope_type"] not in ("default", "linear", "yarn", "llama3"):
        raise target.refuse(f"its rotary type is {config.rope_parameters['rope_type']}", _INSTEAD)
    if model_type in ("qwen3_moe", "olmoe") and config.norm_topk_prob != (model_type == "qwen3_moe"):
        raise target.refuse(f"llama.cpp would ignore norm_topk_prob = {config.norm_topk_prob}", "Use --to mlx")
    if 0 < sum(weight.stacked for weight in target.inventory.weights.values()) < 3 * target.inventory.layers:
        raise target.refuse("llama.cpp expects experts in every layer", "Use --to mlx")
    if window := getattr(config, "sliding_window", None):
        target.notices.append(f"llama.cpp ignores this model's sliding window, so it differs beyond {window} tokens.")


def add_settings(writer: GGUFWriter, target: Format) -> None:
    config, inventory = target.architecture, target.inventory
    rope, head = config.rope_parameters, _head_size(config)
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
    writer.add_rope_dimension_count(head)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(
            rope.get("original_max_position_embeddings", config.max_position_embeddings)
        )
    if inventory.experts:
        writer.add_expert_count(inventory.experts)
        writer.add_expert_used_count(inventory.top_k)
    optional = {
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "clip_qkv": writer.add_clamp_kqv,
    }
    for key, add in optional.items():
        if value := getattr(config, key, None):
            add(value)


def rope_divisors(config: Any) -> Tensor | None:
    """Llama 3 slows each rotary frequency by a factor of its own, which llama.cpp takes as a tensor."""
    rope, head = config.rope_parameters, _head_size(config)
    if rope["rope_type"] != "llama3":
        return None
    frequencies = rope["rope_theta"] ** (-torch.arange(0, head, 2) / head)
    turns = rope["original_max_position_embeddings"] * frequencies / math.tau
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept: Tensor = ((turns - low) / (high - low)).clamp(0, 1)
    return kept.add((1 - kept) / float(rope["factor"])).reciprocal()


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
