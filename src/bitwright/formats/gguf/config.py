"""The config.json of a GGUF that has none: kept in its metadata, or rebuilt from that."""

import json
import math
from typing import Any

from transformers import CONFIG_MAPPING

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.read import decode
from bitwright.model.graph.meta_model import Config, architecture_of

#: Where Bitwright's own files keep it.
CONFIG_KEY = "bitwright.config"

_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
#: Per architecture: its model type, and the settings that llama.cpp takes for granted.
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
#: Per key of the metadata, the settings that it gives, of those that a model type has.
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
#: Settings that show in whether a file has a tensor.
_SHOWN = {
    "attention_bias": "attn_q.bias",
    "mlp_bias": "ffn_up.bias",
    "use_qk_norm": "attn_q_norm.weight",
    "use_expert_bias": "exp_probs_b.bias",
    "enable_moe_block": "ffn_gate_inp.weight",
}
_RECURRENT = {"ssm_conv1d.weight": "linear_attention", "shortconv.conv.weight": "conv"}


def kept_config(config: Config) -> str:
    return json.dumps(architecture_of(config))


def rebuilt_config(model: GgufModel) -> Config:
    """A guess, to be held to the file by converting it back."""
    if model.architecture not in FAMILIES:
        raise BitwrightError(f"Bitwright cannot rebuild the settings of a {model.architecture!r} model")
    kind, config = FAMILIES[model.architecture]
    kind = "mixtral" if kind == "llama" and model.get(".expert_count") else kind
    has, layers = CONFIG_MAPPING[kind].__dataclass_fields__, model.get(".block_count")
    layers -= model.get(".nextn_predict_layers") or 0
    config = config | {"model_type": kind, "num_hidden_layers": layers, "num_key_value_heads": None}
    for key, names in _SETTINGS.items():
        if (value := model.get(f".{key}")) is not None:
            value = next(filter(None, value)) if isinstance(value, list) else value
            config |= {name: _tidy(value) for name in names.split() if name in has}
    config |= {key: any(name.endswith(end) for name in model.tensors) for key, end in _SHOWN.items() if key in has}
    config["num_key_value_heads"] = config["num_key_value_heads"] or config["num_attention_heads"]
    config["vocab_size"], config["tie_word_embeddings"] = (
        model.tensors["token_embd.weight"].shape[0],
        "output.weight" not in model.tensors,
    )
    for key, name in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        config[f"{key}_token_id"] = model.get(f"tokenizer.ggml.{name}_token_id")
    config["head_dim"] = model.get(".attention.key_length") or config["hidden_size"] // config["num_attention_heads"]
    config["rope_parameters"] = _rope(model, config["head_dim"])
    kinds = [[kind for end, kind in _RECURRENT.items() if f"blk.{i}.{end}" in model.tensors] for i in range(layers)]
    if any(kinds):
        config["layer_types"] = [own[0] if own else "full_attention" for own in kinds]
    elif isinstance(pattern := model.get(".attention.sliding_window_pattern"), list):
        config["layer_types"] = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return config | _of_family(model, config)


def _of_family(model: GgufModel, config: Config) -> Config:
    kind, rope, head = config["model_type"], config["rope_parameters"], config["head_dim"]
    own: Config = {}
    if inner := model.get(".ssm.inner_size"):
        own["linear_value_head_dim"] = inner // config["linear_num_value_heads"]
    if kind.startswith("lfm2"):
        own["block_auto_adjust_ff_dim"] = False
    if kind == "phi3":
        own["sliding_window"] = config.get("sliding_window") or None
        own["original_max_position_embeddings"] = model.get(".rope.scaling.original_context_length")
    if kind == "ministral3":
        own["rope_parameters"] = rope | {"llama_4_scaling_beta": model.get(".attention.temperature_scale") or 0.0}
        own["rope_parameters"].setdefault("original_max_position_embeddings", config["max_position_embeddings"])
    if kind == "deepseek_v3":
        turning = model.get(".rope.dimension_count")
        own |= {"qk_rope_head_dim": turning, "qk_nope_head_dim": model.get(".attention.key_length_mla") - turning}
        own |= {"head_dim": turning, "num_key_value_heads": config["num_attention_heads"]}
        own["rope_parameters"] = {key: value for key, value in rope.items() if key != "partial_rotary_factor"}
    if kind in ("gemma2", "gemma3_text"):  # llama.cpp knows the 27B models by their depth
        largest = config["num_hidden_layers"] == (46 if kind == "gemma2" else 62)
        own["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"] if largest else head
    if kind in ("gemma3_text", "gemma4_text"):
        sliding = {"rope_type": "default", "rope_theta": model.get(".rope.freq_base_swa") or 10000.0}
        own["rope_parameters"] = {"full_attention": rope, "sliding_attention": sliding}
    if kind == "gemma4_text":
        full, heads = config["layer_types"].index("full_attention"), model.get(".attention.head_count_kv")
        own |= {"head_dim": model.get(".attention.key_length_swa"), "global_head_dim": head}
        own |= {"vocab_size_per_layer_input": config["vocab_size"]}
        own["use_double_wide_mlp"] = isinstance(model.get(".feed_forward_length"), list)
        own["attention_k_eq_v"] = f"blk.{full}.attn_v.weight" not in model.tensors
        own |= {"num_global_key_value_heads": heads[full]} if isinstance(heads, list) else {}
    return own


def _rope(model: GgufModel, head: int) -> Config:
    def scaling(key: str) -> Any:
        return _tidy(model.get(f".rope.scaling.{key}"))

    theta, turning = model.get(".rope.freq_base") or 10000.0, model.get(".rope.dimension_count") or head
    rope: Config = {"rope_type": "default", "rope_theta": _tidy(theta)}
    rope |= {"partial_rotary_factor": turning / head} if turning != head else {}
    if sections := model.get(".rope.dimension_sections"):
        rope |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if scaling("type") in ("linear", "yarn"):
        keys = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
        keys |= {"factor": "factor", "original_max_position_embeddings": "original_context_length"}
        rope |= {name: scaling(key) for name, key in keys.items() if scaling(key) is not None}
        rope |= {"rope_type": scaling("type")}
    if (logarithm := scaling("yarn_log_multiplier")) is not None:
        rope |= dict.fromkeys(
            ("mscale", "mscale_all_dim"), logarithm * (10 if model.architecture == "deepseek2" else 1)
        )
    if "rope_factors_long.weight" in model.tensors:
        rope |= {f"{x}_factor": decode(model, f"rope_factors_{x}.weight")[0].tolist() for x in ("long", "short")}
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": scaling("original_context_length")}
    if "rope_freqs.weight" in model.tensors:
        rope |= _from_divisors(decode(model, "rope_freqs.weight")[0].tolist(), theta)
    return rope


def _from_divisors(divisors: list[float], theta: float) -> Config:
    """Either some pairs do not turn, or it is Llama 3's ramp, which has its usual ends."""
    factor, pairs = _tidy(max(divisors)), len(divisors)
    if factor > 1e20:
        return {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1.0) / pairs}
    waves = [2 * math.pi * theta ** (pair / pairs) for pair in range(pairs)]
    ramp = [(wave, own) for wave, own in zip(waves, divisors, strict=True) if 1 < own < max(divisors)]
    length = next((round(wave * (1 + 3 * (factor / own - 1) / (factor - 1))) for wave, own in ramp), 8192)
    ends = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": length, **ends}


def _tidy(value: Any) -> Any:
    """Without the digits that float32 added."""
    return float(f"{value:.7g}") if isinstance(value, float) else value
