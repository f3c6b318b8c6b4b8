"""Give a GGUF the config.json that Transformers needs.

Bitwright's own files keep theirs in the metadata. For another tool's file, it is rebuilt from llama.cpp's keys.
"""

import json
import math
from typing import Any

from transformers import CONFIG_MAPPING

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.read import decode
from bitwright.model.graph.meta_model import Config, architecture_of

#: Bitwright's own files keep their config under this key.
CONFIG_KEY = "bitwright.config"

_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
#: Each architecture has a model type in Transformers, and the settings that llama.cpp takes for granted.
FAMILIES: dict[str, tuple[str, Config]] = {
    **{name: (name, {}) for name in ("llama", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "granite", "granitemoe")},
    **{name: (name, {}) for name in ("olmo2", "olmoe", "smollm3", "starcoder2", "glm4", "lfm2", "exaone4")},
    "gemma3": ("gemma3_text", {}),
    "gemma4": ("gemma4_text", {}),
    "mistral3": ("ministral3", {}),
    "qwen2moe": ("qwen2_moe", {"norm_topk_prob": False}),
    "qwen3moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3next": ("qwen3_next", {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", {}),
    "qwen35moe": ("qwen3_5_moe_text", {}),
    "gpt-oss": ("gpt_oss", {}),
    "glm4moe": ("glm4_moe", {}),
    "deepseek2": ("deepseek_v3", _SIGMOID | {"q_lora_rank": None, "norm_topk_prob": False}),
    "lfm2moe": ("lfm2_moe", {}),
    "minimax-m2": ("minimax_m2", {}),
}
#: Each key of the metadata gives these settings, as far as a model type has them.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
#: Each of these settings is true if the file has a tensor whose name ends so.
_SHOWN = {
    "attention_bias": "attn_q.bias",
    "mlp_bias": "ffn_up.bias",
    "use_qk_norm": "attn_q_norm.weight",
    "use_expert_bias": "exp_probs_b.bias",
    "enable_moe_block": "ffn_gate_inp.weight",
}
#: A block that has one of these tensors is a layer of that type.
_RECURRENT = {"ssm_conv1d.weight": "linear_attention", "shortconv.conv.weight": "conv"}
#: Each rotary setting of Transformers, and its key under `rope.scaling`.
_SCALING_KEYS = {
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
}


def kept_config(config: Config) -> str:
    """Return the JSON that a file keeps under `CONFIG_KEY`, which has only the settings of the architecture."""
    return json.dumps(architecture_of(config))


def rebuilt_config(model: GgufModel) -> Config:
    """Guess a config from a file's metadata and tensor names. The caller should check it by converting it back."""
    if model.architecture not in FAMILIES:
        raise BitwrightError(f"Bitwright cannot rebuild the settings of a {model.architecture!r} model")
    model_type, assumed = FAMILIES[model.architecture]
    if model_type == "llama" and model.get(".expert_count"):
        model_type = "mixtral"
    layers = model.get(".block_count")
    layers -= model.get(".nextn_predict_layers") or 0

    config: Config = assumed | {"model_type": model_type, "num_hidden_layers": layers, "num_key_value_heads": None}
    config |= _stated_settings(model, model_type)
    config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
    config["vocab_size"] = model.tensors["token_embd.weight"].shape[0]
    config["tie_word_embeddings"] = "output.weight" not in model.tensors
    config["bos_token_id"] = model.get("tokenizer.ggml.bos_token_id")
    config["eos_token_id"] = model.get("tokenizer.ggml.eos_token_id")
    config["pad_token_id"] = model.get("tokenizer.ggml.padding_token_id")
    config["head_dim"] = model.get(".attention.key_length") or config["hidden_size"] // config["num_attention_heads"]
    config["rope_parameters"] = _rope(model, config["head_dim"])
    layer_types = _layer_types(model, layers)
    if layer_types is not None:
        config["layer_types"] = layer_types
    return config | _family_settings(model, config)


def _stated_settings(model: GgufModel, model_type: str) -> Config:
    """Return the settings that a key or the presence of a tensor gives directly."""
    known = CONFIG_MAPPING[model_type].__dataclass_fields__
    settings: Config = {}
    for key, names in _SETTINGS.items():
        value = model.get(f".{key}")
        if value is None:
            continue
        if isinstance(value, list):  # There is one for each layer, which is zero where the layer has no use for it.
            value = next(filter(None, value))
        settings |= {name: _tidy(value) for name in names.split() if name in known}
    for setting, ending in _SHOWN.items():
        if setting in known:
            settings[setting] = any(name.endswith(ending) for name in model.tensors)
    return settings


def _layer_types(model: GgufModel, layers: int) -> list[str] | None:
    """Return the type of each layer, or None if the file shows neither recurrent layers nor a pattern of windows."""
    types = []
    for layer in range(layers):
        recurrent = (kind for name, kind in _RECURRENT.items() if f"blk.{layer}.{name}" in model.tensors)
        types.append(next(recurrent, "full_attention"))
    if any(kind != "full_attention" for kind in types):
        return types
    pattern = model.get(".attention.sliding_window_pattern")
    if isinstance(pattern, list):
        return ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return None


def _family_settings(model: GgufModel, config: Config) -> Config:
    """Return the settings in which a family departs from `config`, which the common rules gave."""
    model_type = config["model_type"]
    rope = config["rope_parameters"]
    settings: Config = {}
    if inner_size := model.get(".ssm.inner_size"):
        settings["linear_value_head_dim"] = inner_size // config["linear_num_value_heads"]
    if model_type.startswith("lfm2"):
        settings["block_auto_adjust_ff_dim"] = False
    if model_type == "phi3":
        settings["sliding_window"] = config.get("sliding_window") or None
        settings["original_max_position_embeddings"] = model.get(".rope.scaling.original_context_length")
    if model_type == "ministral3":
        settings["rope_parameters"] = rope | {"llama_4_scaling_beta": model.get(".attention.temperature_scale") or 0.0}
        settings["rope_parameters"].setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if model_type == "deepseek_v3":
        rotary_dim = model.get(".rope.dimension_count")
        settings["qk_rope_head_dim"] = rotary_dim
        settings["qk_nope_head_dim"] = model.get(".attention.key_length_mla") - rotary_dim
        settings["head_dim"] = rotary_dim
        settings["num_key_value_heads"] = config["num_attention_heads"]
        settings["rope_parameters"] = {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    if model_type in ("gemma2", "gemma3_text"):
        # The 27B models scale their queries otherwise, and llama.cpp knows them by their depth.
        is_27b = config["num_hidden_layers"] == (46 if model_type == "gemma2" else 62)
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        settings["query_pre_attn_scalar"] = scalar
    if model_type in ("gemma3_text", "gemma4_text"):
        sliding = {"rope_type": "default", "rope_theta": model.get(".rope.freq_base_swa") or 10000.0}
        settings["rope_parameters"] = {"full_attention": rope, "sliding_attention": sliding}
    if model_type == "gemma4_text":
        settings |= _gemma4_settings(model, config)
    return settings


def _gemma4_settings(model: GgufModel, config: Config) -> Config:
    """Return the settings of Gemma 4, whose full and sliding layers have heads of different sizes and counts."""
    full_layer = config["layer_types"].index("full_attention")
    settings: Config = {
        "head_dim": model.get(".attention.key_length_swa"),
        "global_head_dim": config["head_dim"],
        "vocab_size_per_layer_input": config["vocab_size"],
        "use_double_wide_mlp": isinstance(model.get(".feed_forward_length"), list),
        "attention_k_eq_v": f"blk.{full_layer}.attn_v.weight" not in model.tensors,
    }
    key_value_heads = model.get(".attention.head_count_kv")
    if isinstance(key_value_heads, list):
        settings["num_global_key_value_heads"] = key_value_heads[full_layer]
    return settings


def _rope(model: GgufModel, head_dim: int) -> Config:
    """Return Transformers' `rope_parameters`, from a file's keys and its tensors of rotary divisors."""

    def scaling(key: str) -> Any:
        return _tidy(model.get(f".rope.scaling.{key}"))

    theta = model.get(".rope.freq_base") or 10000.0
    rope: Config = {"rope_type": "default", "rope_theta": _tidy(theta)}
    rotary_dim = model.get(".rope.dimension_count") or head_dim
    if rotary_dim != head_dim:
        rope["partial_rotary_factor"] = rotary_dim / head_dim
    if sections := model.get(".rope.dimension_sections"):
        rope["mrope_section"] = sections[:3]
        rope["mrope_interleaved"] = True
    if scaling("type") in ("linear", "yarn"):
        rope |= {name: scaling(key) for name, key in _SCALING_KEYS.items() if scaling(key) is not None}
        rope["rope_type"] = scaling("type")
    log_multiplier = scaling("yarn_log_multiplier")
    if log_multiplier is not None:
        # DeepSeek's files hold a tenth of the setting.
        mscale = log_multiplier * 10 if model.architecture == "deepseek2" else log_multiplier
        rope["mscale"] = mscale
        rope["mscale_all_dim"] = mscale
    if "rope_factors_long.weight" in model.tensors:
        rope["long_factor"] = decode(model, "rope_factors_long.weight")[0].tolist()
        rope["short_factor"] = decode(model, "rope_factors_short.weight")[0].tolist()
        rope["rope_type"] = "longrope"
        rope["original_max_position_embeddings"] = scaling("original_context_length")
    if "rope_freqs.weight" in model.tensors:
        rope |= _rope_from_divisors(decode(model, "rope_freqs.weight")[0].tolist(), theta)
    return rope


def _rope_from_divisors(divisors: list[float], theta: float) -> Config:
    """Return the rotary scaling that divides each pair's frequency by one of `divisors`.

    Huge divisors mean that only some pairs rotate. Anything else is taken for Llama 3's ramp with its usual ends, 1
    and 4. On that ramp, a pair of wavelength λ and divisor d gives the original context length:

        L = λ (1 + 3 (factor / d − 1) / (factor − 1))
    """
    largest = max(divisors)
    factor = _tidy(largest)
    pairs = len(divisors)
    if factor > 1e20:
        return {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / pairs}
    length = 8192
    for pair, divisor in enumerate(divisors):
        if 1 < divisor < largest:
            wavelength = 2 * math.pi * theta ** (pair / pairs)
            length = round(wavelength * (1 + 3 * (factor / divisor - 1) / (factor - 1)))
            break
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": length,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
    }


def _tidy(value: Any) -> Any:
    """Return a value without the digits that storing it in float32 added."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
