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
_NO_WINDOW = """dots1 gemma2 idefics2 llava llava_next llava_onevision ministral3 mistral mistral3 mixtral
paligemma phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe starcoder2"""
_ALWAYS_TIED = """aya_vision cohere cohere2 cohere2_moe cohere2_vision gemma gemma2 gemma4 lfm2 lfm2_moe lfm2_vl
paligemma"""
_NO_HEAD_DIM = """aya_vision cohere2 cohere2_vision exaone idefics2 idefics3 internlm3 llava llava_next mixtral phi3
qwen2 smolvlm"""
_COUNTING = "bailing_hybrid deepseek_v4 ergo hy_v4 kimi_linear mistral_large4"
_ACTIVATIONS = ("hidden_act", "hidden_activation", "activation_function", "mlp_hidden_act", "mamba_hidden_act")


def check_followed(target: Format, text: Config) -> list[Notice]:
    """Refuse a setting that MLX ignores and that changes every prediction, and return notices for the others.

    Those others matter only in long texts, or only a little. `text` is the language model's part of the config.
    """
    fault = next(chain(_ignored(target), _unscaled(target, text), _faults(target, text)), None)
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
    """The rotary settings of each kind of layer, or under "" those of all."""
    stated = text.get("rope_parameters") or {}
    return {kind: own for kind, own in ({"": stated} | stated).items() if isinstance(own, dict) and "rope_type" in own}


def _among(target: Format, types: str) -> bool:
    """A type may be narrowed to one language model, after a slash."""
    kind = target.graph.model_type
    return not {kind, f"{kind}/{target.architecture.get_text_config().model_type}"}.isdisjoint(types.split())


def _ignored(target: Format) -> Iterator[str]:
    """A key that the config's class does not declare is one that Transformers ignores too."""
    text = target.architecture.get_text_config()
    for key, value, types in _FIXED:
        if _among(target, types) and hasattr(type(text), key) and (getattr(text, key) or None) != (value or None):
            yield f"would ignore {key} = {getattr(text, key)}"
    for key in _ACTIVATIONS:
        usual = getattr(type(text), key, None)
        if isinstance(usual, str) and _function(getattr(text, key) or usual) != _function(usual):
            yield f"would ignore its activation, {getattr(text, key)}"


def _function(activation: str) -> str:
    """GELU's approximations are within 0.001 of each other."""
    return "gelu" if activation.startswith("gelu") else activation.replace("swish", "silu")


def _unscaled(target: Format, text: Config) -> Iterator[str]:
    known = next((kinds for kinds, types in _SCALINGS.items() if _among(target, types)), _ANY_SCALING)
    positions, each = text.get("max_position_embeddings", 0), ropes(text)
    for layers, rope in each.items():
        plain = layers == "sliding_attention" and _among(target, "gemma3 gemma3_text olmo3")
        if (kind := rope["rope_type"]) != "default" and (plain or kind not in known):
            yield f"has no {kind} rotary scaling for it"
        derived = rope | {"factor": None, "attention_factor": None}
        if (kind == "yarn" and factor_of(rope, positions) <= 1 and attention_factor(rope, positions) != 1) or (
            kind == "longrope"
            and not math.isclose(attention_factor(rope, positions), attention_factor(derived, positions), rel_tol=1e-3)
        ):
            yield "would ignore its rotary attention_factor"
    if _among(target, "olmo3") and len({rope["rope_theta"] for rope in each.values()}) > 1:
        yield "has one rope_theta for all its layers"


def _faults(target: Format, text: Config) -> Iterator[str]:
    kind, names, width = target.graph.model_type, "\n".join(target.inventory.weights), text.get("intermediate_size")
    rows = {weight.part: weight.shape[:1] for weight in target.inventory.weights.values()}
    biased = {name.split(".")[-2] for name in target.inventory.weights if name.endswith(".bias")}
    layers, mlps = text.get("layer_types") or [], text.get("mlp_layer_types") or []
    turning = [bool(turns) for turns in text.get("no_rope_layers") or ()]
    clips = any(any(limits or ()) for key, limits in text.items() if key.endswith("swiglu_limit_list"))
    uniform = kind in ("kimi_linear", "lfm2_vl", "mimo_v2_flash") and len(set(layers)) == 1
    uniform |= kind in ("jamba", "lfm2") and names.count("q_proj.w") in (0, target.graph.layers)
    factors = {x for key, own in text.items() if kind == "falcon_h1" and "_multiplier" in key for x in np.ravel(own)}
    faults = {
        "always ties its output head": _among(target, _ALWAYS_TIED) and not target.inventory.tied,
        "would ignore its head_dim": _among(target, _NO_HEAD_DIM)
        and text.get("head_dim") not in (None, target.inventory.hidden // text["num_attention_heads"]),
        "gates its attention only per head": kind == "laguna" and text["gating"] not in (True, "per-head"),
        "needs both its softcappings": kind == "gemma2"
        and not (text.get("attn_logit_softcapping") and text.get("final_logit_softcapping")),
        "leaves every fourth layer without rotary positions": kind == "llama4"
        and turning != [layer % 4 != 3 for layer in range(len(turning))],
        "has a different model under that name": kind in ("bert", "bitnet", "minimax", "nanochat", "olmo"),
        "has no experts in it": kind == "llama4_text" and target.inventory.experts,
        "renormalizes its routing weights": kind == "jamba" and target.inventory.experts,
        "leaves the logits of a tied head unscaled": kind == "minicpm3" and target.inventory.tied,
        "applies its multipliers only to weights in float": factors - {1},
        "needs its MLP four times as wide as the model": kind == "gpt_neox" and width != 4 * target.inventory.hidden,
        "has it only with a Qwen3 inside": kind == "internvl" and text["model_type"] != "qwen3",
        "needs its convolutions split by head": kind == "olmo_hybrid" and rows.get("v_conv1d") != rows.get("g_proj"),
        "ignores its partial rotary embedding": kind == "glm" and text.get("partial_rotary_factor", 1) != 1,
        "needs biases on its attention and head": kind == "phimoe" and not {"lm_head", "q_proj"} <= biased,
        "needs a single key-value head": kind in ("gpt_bigcode", "recurrent_gemma")
        and text["num_key_value_heads"] != 1,
        "needs rotary scaling": kind == "minicpm3" and not text["rope_scaling"],
        "needs its dense or hashed layers to come first": _among(target, _COUNTING) and mlps != sorted(mlps),
        "ends it with full attention": kind == "bailing_hybrid" and layers[-1] != "full_attention",
        "never clips its experts": kind == "bailing_hybrid" and clips,
        "always renormalizes its routing weights": kind == "bailing_hybrid" and not text["moe_renormalize"],
        "normalizes all its groups as one": kind == "mamba2" and text["n_groups"] > 1,
        "needs layers of both kinds": uniform,
    }
    return (fault for fault, found in faults.items() if found)
