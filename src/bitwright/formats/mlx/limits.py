"""The settings that MLX's models do not follow. tests/changing.py finds them, by changing each in the real loaders."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from bitwright.formats.base import Format, Notice
from bitwright.formats.rope import Rope, attention_factor, factor_of, truncation_notice, window_notices

Config = dict[str, Any]

INSTEAD = "Use --to autoround"

#: A setting, the value that MLX assumes whatever the config says, and the types for which it does.
_FIXED: tuple[tuple[str, object, str], ...] = (
    (
        "attention_bias",
        False,
        """afmoe apertus bailing_hybrid deepseek_v4 dots1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text idefics3
        kimi_linear laguna lfm3 llava llava_next mellum mimo_v2_flash mistral_large4 nemotron_h qwen3 qwen3_moe qwen3_vl
        qwen3_vl_moe smolvlm""",
    ),
    ("attention_bias", True, "gpt_oss"),
    ("clip_qkv", None, "olmoe"),
    ("decoder_sparse_step", 1, "qwen2_moe"),
    ("final_logit_softcapping", None, "gemma3_text"),
    ("kda_safe_gate", True, "bailing_hybrid"),
    ("mamba_n_groups", 1, "granitemoehybrid"),
    ("mamba_proj_bias", False, "nemotron_h"),
    ("mlp_bias", False, "deepseek_v2 deepseek_v4 idefics3 llava llava_next smolvlm"),
    ("mlp_only_layers", None, "qwen2_moe"),
    ("multi_query", True, "gpt_bigcode"),
    ("n_shared_experts", 1, "deepseek_v4"),
    ("norm_topk_prob", False, "qwen2_moe"),
    ("norm_topk_prob", True, "cohere2_moe deepseek_v4"),
    ("num_experts_per_tok", 1, "llama4"),
    ("qk_layernorm", False, "phi"),
    ("qkv_bias", True, "qwen2_moe"),
    ("scale_attn_weights", True, "gpt_bigcode"),
    ("swiglu_alpha", 1.702, "gpt_oss"),
    ("swiglu_limit", 7.0, "gpt_oss"),
    ("use_attention_gate", True, "lfm3"),
    ("use_bias", False, "ernie4_5_moe nemotron_h"),
    ("use_bias", True, "starcoder2"),
    ("use_bidirectional_attention", False, "gemma gemma3 gemma3_text"),
)
#: The only rotary scalings that these types have.
_SCALINGS = {
    (): """aya_vision cohere cohere2 cohere2_moe cohere2_vision ergo ernie4_5 ernie4_5_moe gemma gemma2 glm glm4
    glm4_moe glm4v glm4v_moe glm_ocr gpt_neox helium idefics2 idefics3 lfm2 lfm2_moe lfm2_vl mimo_v2_flash minicpm5_moe
    minimax_m2 mixtral paligemma phi qwen2_5_vl qwen2_moe qwen2_vl qwen3_moe qwen3_vl qwen3_vl_moe smolvlm solar_open
    stablelm starcoder2""",
    ("linear",): "llava llava_next mistral3/mistral nemotron",
    ("linear", "dynamic"): "internlm3",
    ("linear", "llama3", "proportional", "yarn"): "gpt_oss",
    ("yarn",): "deepseek_v2 mellum qwen3_5 qwen3_5_moe qwen4",
}
_ANY_SCALING = ("linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
#: The types for which MLX ignores a sliding window.
_NO_WINDOW = """dots1 gemma2 idefics2 llava llava_next llava_onevision ministral3 mistral mistral3 mixtral
paligemma phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe starcoder2"""
#: Those whose head it always ties to the embedding.
_ALWAYS_TIED = """aya_vision cohere cohere2 cohere2_moe cohere2_vision gemma gemma2 gemma4 lfm2 lfm2_moe lfm2_vl
paligemma"""
#: Those whose head_dim it derives from the hidden size.
_NO_HEAD_DIM = """aya_vision cohere2 cohere2_vision exaone idefics2 idefics3 internlm3 llava llava_next mixtral phi3
qwen2 smolvlm"""
#: Those for which it only counts the dense or hashed layers, and takes them to come first.
_COUNTING = "bailing_hybrid deepseek_v4 ergo hy_v4 kimi_linear mistral_large4"
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act", "mamba_hidden_act")


def check_followed(target: Format, text: Config) -> list[Notice]:
    """Refuse a setting that MLX ignores and that changes every prediction, and return notices for the others.

    Those others matter only in long texts, or only a little. `text` is the language model's part of the config.
    """
    faults = chain(
        _ignored(target), _rope_faults(target, text), _shared_faults(target, text), _family_faults(target, text)
    )
    fault = next(faults, None)
    if fault:
        raise target.refuse(f"MLX {fault}", INSTEAD)
    loader = "mlx-vlm" if target.inventory.has_towers else "mlx-lm"
    notices = window_notices(target, loader) if _among(target, _NO_WINDOW) else []
    parameters = text.get("rope_parameters") or {}
    if parameters.get("rope_type") == "yarn" and not parameters.get("truncate", True):
        notices.append(truncation_notice(target, loader))
    if loader == "mlx-lm":
        for rope in ropes(text).values():
            if rope["rope_type"] == "longrope" and rope["short_factor"] != rope["long_factor"]:
                sentence = (
                    "mlx-lm always uses LongRoPE's long factors, so it differs on texts of up to "
                    f"{rope['original_max_position_embeddings']} tokens, which Bitwright measures with the short ones."
                )
                notices.append(Notice(sentence, is_mismatch=True))
    return notices


def ropes(text: Config) -> dict[str, Rope]:
    """Return the rotary settings by kind of layer. Settings that hold for all layers are under the empty name."""
    stated = text.get("rope_parameters") or {}
    by_layer_kind = {"": stated} | stated
    return {kind: rope for kind, rope in by_layer_kind.items() if isinstance(rope, dict) and "rope_type" in rope}


def _among(target: Format, types: str) -> bool:
    """Say whether the model is one of these types. A type may be narrowed to one language model, after a slash."""
    kind = target.graph.model_type
    return not {kind, f"{kind}/{target.architecture.get_text_config().model_type}"}.isdisjoint(types.split())


def _ignored(target: Format) -> Iterator[str]:
    """Yield a phrase for each setting whose value is not the one that MLX assumes.

    A key that the config's class does not declare is one that Transformers ignores too.
    """
    text = target.architecture.get_text_config()
    for key, value, types in _FIXED:
        if _among(target, types) and hasattr(type(text), key) and (getattr(text, key) or None) != (value or None):
            yield f"would ignore {key} = {getattr(text, key)}"
    for key in _ACTIVATIONS:
        usual = getattr(type(text), key, None)
        if isinstance(usual, str) and _function(getattr(text, key) or usual) != _function(usual):
            yield f"would ignore its activation, {getattr(text, key)}"


def _function(activation: str) -> str:
    """Return one name for activations that are alike. GELU's approximations are within 0.001 of each other."""
    return "gelu" if activation.startswith("gelu") else activation.replace("swish", "silu")


def _rope_faults(target: Format, text: Config) -> Iterator[str]:
    """Yield a phrase for each rotary setting that MLX does not follow."""
    supported = next((scalings for scalings, types in _SCALINGS.items() if _among(target, types)), _ANY_SCALING)
    by_layer_kind = ropes(text)
    for layer_kind, rope in by_layer_kind.items():
        scaling = rope["rope_type"]
        is_never_scaled = layer_kind == "sliding_attention" and _among(target, "gemma3 gemma3_text olmo3")
        if scaling != "default" and (is_never_scaled or scaling not in supported):
            yield f"has no {scaling} rotary scaling for it"
        if _ignores_attention_factor(rope, text.get("max_position_embeddings", 0)):
            yield "would ignore its rotary attention_factor"
    if _among(target, "olmo3") and len({rope["rope_theta"] for rope in by_layer_kind.values()}) > 1:
        yield "has one rope_theta for all its layers"


def _ignores_attention_factor(rope: Rope, positions: int) -> bool:
    """Say whether MLX would multiply queries and keys by another factor than Transformers does."""
    if rope["rope_type"] == "yarn":
        return factor_of(rope, positions) <= 1 and attention_factor(rope, positions) != 1
    if rope["rope_type"] == "longrope":
        from_lengths = attention_factor(rope | {"factor": None, "attention_factor": None}, positions)
        return not math.isclose(attention_factor(rope, positions), from_lengths, rel_tol=1e-3)
    return False


def _shared_faults(target: Format, text: Config) -> Iterator[str]:
    """Yield a phrase for each assumption that many of MLX's models make and that this model breaks."""
    inventory = target.inventory
    if _among(target, _ALWAYS_TIED) and not inventory.tied:
        yield "always ties its output head"
    if _among(target, _NO_HEAD_DIM):
        derived_head_dim = inventory.hidden // text["num_attention_heads"]
        if text.get("head_dim") not in (None, derived_head_dim):
            yield "would ignore its head_dim"
    mlp_kinds = text.get("mlp_layer_types") or []
    if _among(target, _COUNTING) and mlp_kinds != sorted(mlp_kinds):
        yield "needs its dense or hashed layers to come first"


def _family_faults(target: Format, text: Config) -> Iterator[str]:
    """Yield a phrase for each assumption that MLX's model of this one type makes and that this model breaks."""
    inventory = target.inventory
    layer_kinds = text.get("layer_types") or []
    match target.graph.model_type:
        case "bailing_hybrid":
            if layer_kinds[-1] != "full_attention":
                yield "ends it with full attention"
            if any(any(limits or ()) for key, limits in text.items() if key.endswith("swiglu_limit_list")):
                yield "never clips its experts"
            if not text["moe_renormalize"]:
                yield "always renormalizes its routing weights"
        case "bert" | "bitnet" | "minimax" | "nanochat" | "olmo":
            yield "has a different model under that name"
        case "falcon_h1":
            multipliers = (np.ravel(value) for key, value in text.items() if "_multiplier" in key)
            if any(factor != 1 for factor in chain.from_iterable(multipliers)):
                yield "applies its multipliers only to weights in float"
        case "gemma2" if not (text.get("attn_logit_softcapping") and text.get("final_logit_softcapping")):
            yield "needs both its softcappings"
        case "glm" if text.get("partial_rotary_factor", 1) != 1:
            yield "ignores its partial rotary embedding"
        case "gpt_bigcode" | "recurrent_gemma" if text["num_key_value_heads"] != 1:
            yield "needs a single key-value head"
        case "gpt_neox" if text.get("intermediate_size") != 4 * inventory.hidden:
            yield "needs its MLP four times as wide as the model"
        case "internvl" if text["model_type"] != "qwen3":
            yield "has it only with a Qwen3 inside"
        case "jamba" if inventory.experts:
            yield "renormalizes its routing weights"
        case "jamba" | "lfm2":
            attention_layers = sum("q_proj.w" in name for name in inventory.weights)
            if attention_layers in (0, target.graph.layers):
                yield "needs layers of both kinds"
        case "kimi_linear" | "lfm2_vl" | "mimo_v2_flash" if len(set(layer_kinds)) == 1:
            yield "needs layers of both kinds"
        case "laguna" if text["gating"] not in (True, "per-head"):
            yield "gates its attention only per head"
        case "llama4":
            has_rope = [bool(flag) for flag in text.get("no_rope_layers") or ()]
            if has_rope != [layer % 4 != 3 for layer in range(len(has_rope))]:
                yield "leaves every fourth layer without rotary positions"
        case "llama4_text" if inventory.experts:
            yield "has no experts in it"
        case "mamba2" if text["n_groups"] > 1:
            yield "normalizes all its groups as one"
        case "minicpm3":
            if inventory.tied:
                yield "leaves the logits of a tied head unscaled"
            if not text["rope_scaling"]:
                yield "needs rotary scaling"
        case "olmo_hybrid":
            rows = {weight.part: weight.shape[:1] for weight in inventory.weights.values()}
            if rows.get("v_conv1d") != rows.get("g_proj"):
                yield "needs its convolutions split by head"
        case "phimoe":
            biased = {name.split(".")[-2] for name in inventory.weights if name.endswith(".bias")}
            if not {"lm_head", "q_proj"} <= biased:
                yield "needs biases on its attention and head"
