"""A config from which MLX's loaders build the same model as Transformers.

They require some keys that Transformers leaves out, have other defaults for others, and silently ignore the rest.
"""

import math

from bitwright.formats.base import Format, Notice
from bitwright.formats.mlx.families import adapt_family, adapt_top_level
from bitwright.formats.mlx.limits import Config, check_followed, ropes
from bitwright.formats.rope import attention_factor, factor_of, unscaled_notice, yarn_gain

#: The beginnings of config keys that do not affect what a model computes.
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
#: Transformers' defaults for `mrope_section`, which are in its models and not in its configs.
_SECTIONS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), (16, 24, 24))
_SECTIONS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), (24, 20, 20))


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
    adapt_top_level(target, config, text)
    if pooling_head(target):
        config["vision_config"]["vision_use_head"] = False
        notices.append(Notice("The vision tower's pooling head is left out: this model never runs it."))
    adapt_family(target, config, text)
    return config, notices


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
    """Name the weights of SigLIP's pooling head, in a model for which MLX has no place for it.

    These models take the tower's hidden states from before that head.
    """
    if target.graph.model_type not in _LOADED or target.graph.model_type == "llava_onevision":
        return set()
    return {name for name in target.inventory.weights if "vision_tower.head." in name}


def _spelled_out(stated: Config, resolved: Config) -> Config:
    """Return the stated settings, with Transformers' value for each one that they leave out."""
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
    """Restate YaRN's attention_factor, which MLX does not know, as the mscale that gives the same factor.

    Transformers prefers attention_factor to mscale, so that key is written too.
    """
    for key in [key for key in rope if rope[key] is None]:
        del rope[key]
    factor = factor_of(rope, positions)
    rope["factor"] = factor
    wanted = attention_factor(rope, positions)
    divisor = yarn_gain(factor, rope.get("mscale_all_dim", 0))
    if factor > 1 and not math.isclose(wanted * divisor, yarn_gain(factor, rope.get("mscale", 1))):
        rope["attention_factor"] = wanted
        rope["mscale"] = 10 * (wanted * divisor - 1) / math.log(factor)
