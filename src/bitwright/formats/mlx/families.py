"""The settings that single families need in their config before MLX loads them. A new family's quirk goes here.

Throughout, `config` is the whole config and `text` is the language model's part of it. Both are edited in place.
"""

from collections.abc import Callable

from bitwright.formats.base import Format
from bitwright.formats.mlx.limits import INSTEAD, Config

#: MLX's names for the settings of Kimi's vision tower, each with Transformers' name.
_MOONVIT = {"depth": "num_hidden_layers", "embed_dim": "hidden_size", "num_heads": "num_attention_heads"}
_MOONVIT |= {f"init_pos_emb_{side}": f"pos_emb_{side}" for side in ("height", "width")}


def adapt_family(target: Format, config: Config, text: Config) -> None:
    """Apply the model's entries in `_SETTINGS` and `_BY_FAMILY`, if it has any."""
    model_type = target.graph.model_type
    if model_type in _SETTINGS:
        text |= _SETTINGS[model_type](text)
    family = model_type.removesuffix("_text")
    if family in _BY_FAMILY:
        _BY_FAMILY[family](target, config, text)


def adapt_top_level(target: Format, config: Config, text: Config) -> None:
    """Add the settings that some multimodal models need outside the language model's part of the config."""
    model_type = target.graph.model_type
    tower = config.get("vision_config")
    if model_type == "gemma4_unified" and tower:
        tower["model_patch_size"] = target.architecture.vision_config.model_patch_size
    if model_type == "llama4" and tower:
        tower.setdefault("vision_feature_layer", -1)
        tower["rope_theta"] = tower["rope_parameters"]["rope_theta"]
    if model_type == "gemma4":
        config["vocab_size"] = text["vocab_size"]  # mlx-lm puts its own default over the language model's.
    if model_type == "aya_vision":
        config.setdefault("alignment_intermediate_size", text["hidden_size"])


def _interval(target: Format, text: Config, key: str) -> None:
    """Set `key` to the distance between layers of full attention, which MLX goes by in place of layer_types."""
    full = [kind == "full_attention" for kind in text["layer_types"]]
    text[key] = full.index(True) + 1 if any(full) else len(full)
    if full != [(layer + 1) % text[key] == 0 for layer in range(len(full))]:
        raise target.refuse("its full-attention layers are missing or unevenly spaced, unlike MLX's", INSTEAD)


def _grouped(target: Format, config: Config, text: Config) -> None:
    """Adapt a model with DeepSeek's grouped routing."""
    text |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    routed = sorted(target.graph.experts)
    text |= {"q_lora_rank": text.get("q_lora_rank"), "first_k_dense_replace": target.inventory.layers - len(routed)}
    if routed != list(range(text["first_k_dense_replace"], target.inventory.layers)):
        raise target.refuse("its dense layers do not all come first, as mlx-lm assumes", INSTEAD)
    if text.get("rope_interleave") is False:
        raise target.refuse("mlx-lm assumes interleaved rotary pairs", INSTEAD)


def _lfm2(target: Format, config: Config, text: Config) -> None:
    width = target.inventory.weights.get(f"{target.graph.blocks}.0.feed_forward.w1.weight")
    if width and not target.inventory.experts:
        text |= dict.fromkeys(("block_ff_dim", "intermediate_size"), width.shape[0])
        text |= {"block_dim": target.inventory.hidden, "block_auto_adjust_ff_dim": False}


def _cohere2(target: Format, config: Config, text: Config) -> None:
    if "full_attention" in text.get("layer_types", ()):
        _interval(target, text, "sliding_window_pattern")


def _gemma3(target: Format, config: Config, text: Config) -> None:
    _interval(target, text, "sliding_window_pattern")
    text["rope_local_base_freq"] = text["rope_parameters"]["sliding_attention"]["rope_theta"]
    text["rope_global_base_freq"] = text["rope_theta"]
    text |= {key: config[key] for key in ("mm_tokens_per_image",) if key in config}
    config |= {"vocab_size": text["vocab_size"], "hidden_size": text["hidden_size"]}


def _tower(target: Format, config: Config, text: Config) -> None:
    """Give the config and its tower the model type by which mlx-vlm finds their code."""
    config["model_type"] = target.graph.model_type.removesuffix("_text")
    (config.get("vision_config") or {})["model_type"] = config["model_type"]
    if config["model_type"].startswith("qwen2"):  # These read the text settings from the top level.
        config |= text | config


def _qwen3_5(target: Format, config: Config, text: Config) -> None:
    _tower(target, config, text)
    _interval(target, text, "full_attention_interval")
    text["rope_parameters"] = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25} | text["rope_parameters"]


def _granite(target: Format, config: Config, text: Config) -> None:
    text["layer_types"] = [
        "mamba" if kind in ("mamba", "linear_attention") else "attention" for kind in text["layer_types"]
    ]
    text["position_embedding_type"] = text.get("position_embedding_type") or "nope"
    if not target.inventory.experts:
        text["intermediate_size"] = text["shared_intermediate_size"]


def _kimi_linear(text: Config) -> Config:
    kinds = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}
    linear = {
        key: [number for number, kind in enumerate(text["layer_types"], 1) if kind == wanted]
        for key, wanted in kinds.items()
    }
    linear |= {"num_heads": text["linear_num_heads"], "head_dim": text["linear_head_dim"]}
    linear |= {"short_conv_kernel_size": text["linear_conv_kernel_dim"]}
    dense = text["mlp_layer_types"].count("dense")
    return {"linear_attn_config": linear, "first_k_dense_replace": dense, "rope_theta": 1e4}  # required, never used


def _bailing(target: Format, config: Config, text: Config) -> None:
    _interval(target, text, "layer_group_size")
    text |= {key: getattr(target.architecture, key) for key in ("n_group", "num_experts_per_tok", "q_lora_rank")}
    text |= {"architectures": ["BailingMoeV3ForCausalLM"], "head_dim": text["linear_head_dim"]}
    text["first_k_dense_replace"] = text["mlp_layer_types"].count("dense")
    text["moe_shared_expert_intermediate_size"] = text["moe_intermediate_size"]


def _mimo(target: Format, config: Config, text: Config) -> None:
    full, sliding = (text["rope_parameters"][f"{kind}_attention"] for kind in ("full", "sliding"))
    text |= {f"swa_{key}": text[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")}
    text |= {"swa_num_key_value_heads": 2 * text["num_key_value_heads"], "swa_rope_theta": sliding["rope_theta"]}
    text |= {"rope_theta": full["rope_theta"], "partial_rotary_factor": full["partial_rotary_factor"]}
    text |= {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": False, "n_shared_experts": None}
    text |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "layernorm_epsilon": text["rms_norm_eps"]}
    text["hybrid_layer_pattern"] = [int(kind == "sliding_attention") for kind in text["layer_types"]]
    text["moe_layer_freq"] = [int(kind == "sparse") for kind in text["mlp_layer_types"]]
    text["sliding_window_size"] = target.architecture.sliding_window  # MLX counts the query in it; the makers do not


def _gemma4(text: Config) -> Config:
    full = text | next(iter((text.get("per_layer_config") or {}).values()), {})
    return {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full["num_key_value_heads"]}


def _kimi_k25(target: Format, config: Config, text: Config) -> None:
    _grouped(target, config, text)
    tower = config["vision_config"]
    tower |= {key: tower[source_key] for key, source_key in _MOONVIT.items()} | {"model_type": "moonvit"}
    config.setdefault("media_placeholder_token_id", config["image_token_id"])


_UNSCALED = {"rope_type": "yarn", "type": "yarn", "factor": 1.0}
#: For some types, a function from the language model's settings to those that must be added or replaced.
_SETTINGS: dict[str, Callable[[Config], Config]] = {
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified"), _gemma4),
    "apertus": lambda text: {"mlp_bias": False, "post_norm": False, "qk_norm": True},
    "cohere2_vision": lambda text: {"logit_scale": 1.0},  # Transformers applies none
    "deepseek_v2": lambda text: {"rope_scaling": text["rope_scaling"] or _UNSCALED},  # mlx-lm always applies YaRN
    "deepseek_v4": lambda text: {
        "rope_scaling": text["rope_parameters"]["compress"],
        "rope_theta": text["rope_parameters"]["main"]["rope_theta"],
        "compress_rope_theta": text["rope_parameters"]["compress"]["rope_theta"],
        "compress_ratios": [text["compress_rates"].get(kind, 0) for kind in text["layer_types"]],
        "num_hash_layers": text["mlp_layer_types"].count("hash_moe"),
    },
    "ergo": lambda text: {
        "rope_theta": text["rope_parameters"]["sliding_attention"]["rope_theta"],
        "num_dense_blocks": text["mlp_layer_types"].count("dense"),
        "local_attention_window": text["sliding_window"],
    },
    "exaone": lambda text: {"num_layers": text["num_hidden_layers"], "layer_norm_epsilon": text["rms_norm_eps"]},
    "exaone4": lambda text: {
        "sliding_window_pattern": text.get("sliding_window")
        and "".join("L" if "slid" in kind else "G" for kind in text["layer_types"])
    },
    "exaone_moe": lambda text: {"is_moe_layer": [kind == "sparse" for kind in text["mlp_layer_types"]]},
    "falcon_h1": lambda text: {"mamba_d_ssm": text.get("mamba_d_ssm") or text["mamba_expand"] * text["hidden_size"]},
    "flint": lambda text: {
        "no_rope_layer_indices": [index for index, kind in enumerate(text["layer_types"]) if "full" in kind]
    },
    "glm4v": lambda text: {"eos_token_id": None, "partial_rotary_factor": 1.0} | text,
    "glm4v_moe": lambda text: {"use_qk_norm": False},
    "gpt_bigcode": lambda text: {"n_inner": text.get("n_inner") or 4 * text["n_embd"]},
    "gpt_neox": lambda text: {"rotary_emb_base": text["rope_theta"], "rotary_pct": text["partial_rotary_factor"]},
    "kimi_linear": _kimi_linear,
    "mamba2": lambda text: {"intermediate_size": text["expand"] * text["hidden_size"]},
    "minimax_m2": lambda text: {
        "shared_intermediate_size": 0,
        "rotary_dim": int(text["head_dim"] * text.get("partial_rotary_factor", 1)),
    },
    "minicpm5_moe": lambda text: {"use_gated_attention": True},
    "minimax_m3_vl": lambda text: {
        "pack_shared_expert": False,
        "sparse_attention_config": text.get("sparse_attention_config")
        or {
            "use_sparse_attention": True,
            "sparse_attention_freq": [int("full" not in kind) for kind in text["layer_types"]],
        },
    },
    "qwen3_vl_moe": lambda text: {"norm_topk_prob": True},
    "solar_open": lambda text: {"intermediate_size": 0, "partial_rotary_factor": 1.0} | text,
}
_GROUPED = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
#: For some families, a function that edits the config and the language model's part of it, or refuses the model.
_BY_FAMILY: dict[str, Callable[[Format, Config, Config], None]] = {
    **dict.fromkeys((*_GROUPED, "minicpm5_moe", "solar_open"), _grouped),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm2_vl"), _lfm2),
    **dict.fromkeys(("aya_vision", "cohere2", "cohere2_vision"), _cohere2),
    **dict.fromkeys(("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _tower),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen3_5),
    "bailing_hybrid": _bailing,
    "gemma3": _gemma3,
    "kimi_k25": _kimi_k25,
    "mimo_v2_flash": _mimo,
    "granitemoehybrid": _granite,
    "qwen3_next": lambda target, config, text: _interval(target, text, "full_attention_interval"),
}
