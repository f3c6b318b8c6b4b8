"""A config from which MLX's loaders build the same model as Transformers.

They require some keys that Transformers leaves out, have other defaults for others, and silently ignore the rest.
"""

import math
from collections.abc import Callable

from bitwright.formats.base import Format, Notice
from bitwright.formats.mlx.limits import INSTEAD, Config, check_followed, ropes
from bitwright.formats.rope import attention_factor, factor_of, unscaled_notice, yarn_gain

_NOT_SETTINGS = ("_", "output_", "return_dict", "chunk_size", "id2label", "label2id", "is_encoder", "transformers_")
#: The types of Transformers that mlx-lm or mlx-vlm has a model for.
_LOADED = """afmoe apertus aya_vision bailing_hybrid bert bitnet cohere cohere2 cohere2_moe cohere2_vision
cohere_compass dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffusion_gemma dots1 ergo ernie4_5 ernie4_5_moe
exaone exaone4 exaone_moe falcon_h1 falcon_mamba flint florence2 gemma gemma2 gemma3 gemma3_text gemma3n gemma4
gemma4_text gemma4_unified glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm5_next glm_moe_dsa glm_ocr gpt2
gpt_bigcode gpt_neox gpt_oss gptj granite granite4_vision granite_docling granitemoe granitemoehybrid helium hrm_text
hunyuan_v1_dense hunyuan_vl hy_v4 idefics2 idefics3 inkling2 inkling2_loop inkling_mm_model internlm3 internvl
iquestcoder jamba kimi_k25 kimi_linear kolibri1 laguna lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl llama llama4 llama4_text llava
llava_next llava_onevision longcat_flash mamba mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe minicpm_ocr minicpmv4_6
minicpmv4_7 minimax minimax_m2 minimax_m3_vl ministral3 mistral mistral3 mistral4 mistral_large4 mixtral mllama molmo2
molmo3 muse_glimmer muse_spark nanochat nemotron nemotron_h nemotron_h_omni olmo olmo2 olmo3 olmo_hybrid olmoe
paddleocr_vl paligemma phi phi3 phimoe qwen2 qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text
qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe qwen4 qwen4_exp qwen4_moe qwen4_moe_text qwen4_text
recurrent_gemma seed_oss smollm3 smolvlm solar_open stablelm starcoder2 step3p7 unlimited_ocr""".split()  # noqa: SIM905
#: Those that mlx-lm lacks, so that they need mlx-vlm even without a tower.
_ONLY_MLX_VLM = """aya_vision bert cohere2_moe cohere2_vision cohere_compass deepseek_v4 diffusion_gemma ergo flint
florence2 glm4v glm4v_moe glm5_next glm_ocr granite4_vision granite_docling hrm_text hunyuan_vl hy_v4 idefics2 idefics3
inkling2 inkling2_loop inkling_mm_model internvl kolibri1 lfm2_vl lfm3 lfm3_vl llava_next llava_onevision minicpm5_moe
minicpm_ocr minicpmv4_6 minicpmv4_7 mistral_large4 mllama molmo2 molmo3 nemotron_h_omni paddleocr_vl paligemma qwen4
qwen4_exp qwen4_moe qwen4_moe_text qwen4_text smolvlm step3p7 unlimited_ocr""".split()  # noqa: SIM905
#: Those that keep dynamic rotary scaling. Of the rest some ignore it, and some fail on it.
_DYNAMIC = ("granite", "granitemoe", "internlm3", "iquestcoder", "llama", "mistral", "olmo2", "olmoe", "qwen2", "qwen3")
#: Transformers' defaults, which are in its models and not in its configs.
_SECTIONS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), (16, 24, 24))
_SECTIONS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), (24, 20, 20))
_MOONVIT = {"depth": "num_hidden_layers", "embed_dim": "hidden_size", "num_heads": "num_attention_heads"}
_MOONVIT |= {f"init_pos_emb_{side}": f"pos_emb_{side}" for side in ("height", "width")}


def mlx_config(target: Format) -> tuple[Config, list[Notice]]:
    """Return the config for MLX's loaders, and notices of what they compute otherwise than Transformers.

    Here and below, `text` is the language model's part of the config, which in a model without towers is all of it.
    """
    model_type = target.graph.model_type
    inventory = target.inventory
    config = target.base_config()
    resolved = target.architecture.to_dict()
    for key in ("text_config", "vision_config"):
        if resolved.get(key):
            config[key] = _spelled_out(config.get(key) or {}, resolved[key])
    config = _spelled_out(config, resolved)
    if not config.get("text_config"):
        config.pop("text_config", None)  # mlx-lm fails on a null one.

    text = config.get("text_config", config)
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = inventory.tied
    if inventory.experts:
        text["num_experts"] = inventory.experts
    needs_head_dim = inventory.experts or model_type in ("exaone4", "falcon_h1", "glm_ocr", "internvl")
    if needs_head_dim and model_type in _LOADED:
        text.setdefault("head_dim", inventory.hidden // text["num_attention_heads"])

    resolved_text = resolved.get("text_config") or resolved
    rope_parameters = resolved_text.get("rope_parameters") or {}
    notices = _adapt_rope(target, text, rope_parameters)
    _flatten_rope(model_type, text, rope_parameters)
    if model_type not in _LOADED:
        return config, notices

    notices += check_followed(target, text)
    _adapt_top_level(target, config, text)
    if pooling_head(target):
        config["vision_config"]["vision_use_head"] = False
        notices.append(Notice("The vision tower's pooling head is left out: this model never runs it."))
    if model_type in _SETTINGS:
        text |= _SETTINGS[model_type](text)
    adapt_family = _BY_FAMILY.get(model_type.removesuffix("_text"))
    if adapt_family:
        adapt_family(target, config, text)
    return config, notices


def _adapt_top_level(target: Format, config: Config, text: Config) -> None:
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


def is_known_type(model_type: str) -> bool:
    """Say whether the tested release of mlx-lm or of mlx-vlm has a model of this type."""
    return model_type in _LOADED


def why_not_mlx_lm(target: Format) -> str | None:
    """Give the reason why the tested release of mlx-lm cannot load a model that mlx-vlm can, if there is one."""
    if target.graph.model_type in _ONLY_MLX_VLM:
        return f"it lacks {target.graph.model_type}"
    return "it cannot share an indexer among layers" if shares_indexers(target) else None


def shares_indexers(target: Format) -> bool:
    """Say whether some layers attend to the positions that an earlier layer's indexer chose."""
    return "shared" in (getattr(target.architecture.get_text_config(), "indexer_types", None) or ())


def pooling_head(target: Format) -> set[str]:
    """SigLIP's, where MLX has no place for it. These models take the tower's hidden states from before it."""
    lacks = target.graph.model_type in _LOADED and target.graph.model_type != "llava_onevision"
    return {name for name in target.inventory.weights if lacks and "vision_tower.head." in name}


def _spelled_out(stated: Config, resolved: Config) -> Config:
    unset = [key for key in resolved if stated.get(key) is None and not key.startswith(_NOT_SETTINGS)]
    return stated | {key: resolved[key] for key in unset if resolved[key] is not None}


def _adapt_rope(target: Format, text: Config, parameters: Config) -> list[Notice]:
    """Put the rotary `parameters` in the config in a form that MLX takes, and return notices of what that loses."""
    model_type = target.graph.model_type
    if parameters:
        text["rope_parameters"] = parameters
    if model_type in _SECTIONS:
        parameters.setdefault("mrope_section", list(_SECTIONS[model_type]))
    lacks_dynamic = model_type in _LOADED and model_type not in _DYNAMIC
    notices = []
    for rope in ropes(text).values():
        if rope["rope_type"] == "yarn":
            _yarn(rope, text.get("max_position_embeddings", 0))
        if rope["rope_type"] == "dynamic" and lacks_dynamic and "alpha" not in rope:
            rope |= {key: "default" for key in ("type", "rope_type") if key in rope}
            rope.pop("factor", None)
            notices.append(unscaled_notice(target, "MLX"))
    if model_type.startswith("lfm3") and "proportional" in str(parameters.get("full_attention")):
        full = parameters["full_attention"]
        full["type"] = full.pop("rope_type")  # MLX refuses that key.
    return notices


def _flatten_rope(model_type: str, text: Config, parameters: Config) -> None:
    """Repeat the rotary `parameters` under their older, flat keys.

    Most of mlx-lm does not look inside rope_parameters, and would use a base of 10000.
    """
    is_per_layer_kind = parameters and "rope_type" not in parameters
    if is_per_layer_kind and not model_type.startswith(("gemma3", "olmo3")):
        return  # Transformers would overwrite the settings of each kind of layer with the flat ones.
    rope = dict(parameters.get("full_attention", parameters))
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope.pop("rope_theta", None)
    if rope.get("rope_type") != "proportional":
        rope.pop("partial_rotary_factor", None)
    is_scaled = rope.get("rope_type", "default") != "default" or "mrope_section" in rope
    text["rope_scaling"] = rope | {"type": rope["rope_type"]} if is_scaled else None


def _yarn(rope: Config, positions: int) -> None:
    """MLX knows no attention_factor, but takes the same from mscale. Transformers prefers the former."""
    for key in [key for key in rope if rope[key] is None]:
        del rope[key]
    factor = rope["factor"] = factor_of(rope, positions)
    wanted, divisor = attention_factor(rope, positions), yarn_gain(factor, rope.get("mscale_all_dim", 0))
    if factor > 1 and not math.isclose(wanted * divisor, yarn_gain(factor, rope.get("mscale", 1))):
        rope |= {"attention_factor": wanted, "mscale": 10 * (wanted * divisor - 1) / math.log(factor)}


def _interval(target: Format, text: Config, key: str) -> None:
    """MLX takes every so-manyth layer to be of full attention, whatever layer_types says."""
    full = [kind == "full_attention" for kind in text["layer_types"]]
    text[key] = full.index(True) + 1 if any(full) else len(full)
    if full != [(layer + 1) % text[key] == 0 for layer in range(len(full))]:
        raise target.refuse("its full-attention layers are missing or unevenly spaced, unlike MLX's", INSTEAD)


def _grouped(target: Format, config: Config, text: Config) -> None:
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
    config["model_type"] = target.graph.model_type.removesuffix("_text")
    (config.get("vision_config") or {})["model_type"] = config["model_type"]
    if config["model_type"].startswith("qwen2"):  # these read the language model's settings from the top level
        config |= text | config


def _qwen3_5(target: Format, config: Config, text: Config) -> None:
    _tower(target, config, text)
    _interval(target, text, "full_attention_interval")
    text["rope_parameters"] = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25} | text["rope_parameters"]


def _granite(target: Format, config: Config, text: Config) -> None:
    text["layer_types"] = ["mamba" if x in ("mamba", "linear_attention") else "attention" for x in text["layer_types"]]
    text["position_embedding_type"] = text.get("position_embedding_type") or "nope"
    text |= {} if target.inventory.experts else {"intermediate_size": text["shared_intermediate_size"]}


def _kimi_linear(text: Config) -> Config:
    kinds = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}
    linear = {key: [i for i, x in enumerate(text["layer_types"], 1) if x == kind] for key, kind in kinds.items()}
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
    tower |= {key: tower[own] for key, own in _MOONVIT.items()} | {"model_type": "moonvit"}
    config.setdefault("media_placeholder_token_id", config["image_token_id"])


_UNSCALED = {"rope_type": "yarn", "type": "yarn", "factor": 1.0}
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
        "sliding_window_pattern": text.get("sliding_window") and "".join("GL"["slid" in x] for x in text["layer_types"])
    },
    "exaone_moe": lambda text: {"is_moe_layer": [kind == "sparse" for kind in text["mlp_layer_types"]]},
    "falcon_h1": lambda text: {"mamba_d_ssm": text.get("mamba_d_ssm") or text["mamba_expand"] * text["hidden_size"]},
    "flint": lambda text: {"no_rope_layer_indices": [i for i, x in enumerate(text["layer_types"]) if "full" in x]},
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
        or {"use_sparse_attention": True, "sparse_attention_freq": [int("full" not in x) for x in text["layer_types"]]},
    },
    "qwen3_vl_moe": lambda text: {"norm_topk_prob": True},
    "solar_open": lambda text: {"intermediate_size": 0, "partial_rotary_factor": 1.0} | text,
}
_GROUPED = ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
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
