"""A config from which MLX's loaders build the same model as Transformers.

They require some keys that Transformers leaves out, have other defaults for others, and silently ignore the rest.
"""

from collections.abc import Callable
from typing import Any

from bitwright.formats.format import Format

Config = dict[str, Any]

_ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_NOT_SETTINGS = ("_", "output_", "return_dict", "chunk_size", "id2label", "label2id", "is_encoder", "transformers_")
_INSTEAD = "Use --to autoround"


def mlx_config(target: Format) -> Config:
    config, resolved = target.base_config(), target.architecture.to_dict()
    for key in ("text_config", "vision_config"):
        if key in resolved:
            config[key] = _spelled_out(config.get(key) or {}, resolved[key])
    config = _spelled_out(config, resolved)
    text, known = config.get("text_config", config), resolved.get("text_config", resolved)
    config["tie_word_embeddings"] = text["tie_word_embeddings"] = target.inventory.tied
    if target.inventory.experts:
        text["num_experts"] = target.inventory.experts
        text.setdefault("head_dim", target.inventory.hidden // text["num_attention_heads"])
    if target.graph.model_type in ("llama", "mistral", "qwen2", "qwen3") and text.get("hidden_act", "silu") not in (
        "silu",
        "swish",
    ):
        raise target.refuse(f"MLX would ignore its activation, {text['hidden_act']}", _INSTEAD)
    _rope(target, text, known.get("rope_parameters") or {})
    if adjust := _BY_FAMILY.get(target.graph.model_type.removesuffix("_text")):
        adjust(target, config, text)
    return config


def _spelled_out(stated: Config, resolved: Config) -> Config:
    defaults = {
        key: value for key, value in resolved.items() if value is not None and not key.startswith(_NOT_SETTINGS)
    }
    return stated | {key: value for key, value in defaults.items() if stated.get(key) is None}


def _rope(target: Format, text: Config, parameters: Config) -> None:
    """Most of mlx-lm does not look inside rope_parameters, and would use a base of 10000."""
    if parameters:
        text["rope_parameters"] = parameters
    rope = dict(parameters.get("full_attention", parameters) or parameters.get("sliding_attention") or {})
    if rope.get("rope_type", "default") not in _ROPE_TYPES:
        raise target.refuse(f"MLX has no rotary embedding of type {rope['rope_type']}", _INSTEAD)
    text |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaled = rope.get("rope_type", "default") != "default" or "mrope_section" in rope
    text["rope_scaling"] = rope | {"type": rope["rope_type"]} if scaled else None


def _interval(target: Format, text: Config, key: str) -> None:
    """MLX takes every so-manyth layer to be of full attention, whatever layer_types says."""
    full = [kind == "full_attention" for kind in text["layer_types"]]
    text[key] = full.index(True) + 1 if any(full) else len(full) + 1
    if full != [(layer + 1) % text[key] == 0 for layer in range(len(full))]:
        raise target.refuse("its full-attention layers are not evenly spaced, as MLX assumes", _INSTEAD)


def _no_window(target: Format, config: Config, text: Config) -> None:
    window = getattr(target.architecture, "sliding_window", None)
    if window and "sliding_attention" in text.get("layer_types", ["sliding_attention"]):
        target.notices.append(f"mlx-lm ignores this model's sliding window, so it differs beyond {window} tokens.")


def _grouped(target: Format, config: Config, text: Config) -> None:
    text |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    text["q_lora_rank"] = text.get("q_lora_rank")
    weights = target.inventory.weights.values()
    routed = sorted({weight.layer or 0 for weight in weights if weight.stacked})
    text["first_k_dense_replace"] = target.inventory.layers - len(routed)
    if routed != list(range(text["first_k_dense_replace"], target.inventory.layers)):
        raise target.refuse("its dense layers do not all come first, as mlx-lm assumes", _INSTEAD)
    if text.get("rope_interleave") is False:
        raise target.refuse("mlx-lm assumes interleaved rotary pairs", _INSTEAD)
    if "shared" in text.get("indexer_types", ()):
        target.notices.append(
            "Some layers share an indexer: mlx-vlm 0.8.6 runs that, and mlx-lm 0.32.2 cannot load it."
        )


def _lfm2(target: Format, config: Config, text: Config) -> None:
    width = target.inventory.weights.get("model.layers.0.feed_forward.w1.weight")
    if width and not target.inventory.experts:
        text |= dict.fromkeys(("block_ff_dim", "intermediate_size"), width.shape[0])
        text |= {"block_dim": target.inventory.hidden, "block_auto_adjust_ff_dim": False}
    if not target.inventory.tied:
        raise target.refuse("mlx-lm always ties this family's output head", _INSTEAD)


def _gemma3(target: Format, config: Config, text: Config) -> None:
    _interval(target, text, "sliding_window_pattern")
    text["rope_local_base_freq"] = text["rope_parameters"]["sliding_attention"]["rope_theta"]
    text["rope_global_base_freq"] = text["rope_theta"]
    text |= {key: config[key] for key in ("mm_tokens_per_image",) if key in config}
    config |= {"vocab_size": text["vocab_size"], "hidden_size": text["hidden_size"]}


def _qwen_tower(target: Format, config: Config, text: Config) -> None:
    config["model_type"] = target.graph.model_type.removesuffix("_text")
    if "vision_config" in config:
        config["vision_config"]["model_type"] = config["model_type"]


def _qwen3_5(target: Format, config: Config, text: Config) -> None:
    _qwen_tower(target, config, text)
    _interval(target, text, "full_attention_interval")
    text["rope_parameters"] = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25} | text["rope_parameters"]


def _qwen3_vl(target: Format, config: Config, text: Config) -> None:
    _qwen_tower(target, config, text)
    text["norm_topk_prob"] = True


def _idefics3(target: Format, config: Config, text: Config) -> None:
    config["vision_config"]["model_type"] = "idefics3"
    if target.inventory.tied:
        raise target.refuse("mlx-vlm needs this family's output head untied", _INSTEAD)


_BY_FAMILY: dict[str, Callable[[Format, Config, Config], None]] = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "kimi_k25"), _grouped),
    **dict.fromkeys(("lfm2", "lfm2_moe"), _lfm2),
    **dict.fromkeys(("mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"), _no_window),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _qwen3_5),
    "gemma3": _gemma3,
    "idefics3": _idefics3,
    "minimax_m3_vl": lambda target, config, text: text.update(pack_shared_expert=False),
    "qwen3_vl": _qwen_tower,
    "qwen3_vl_moe": _qwen3_vl,
}
