"""The language model of an image-text model, as a causal model of its own."""

from bitwright.errors import BitwrightError
from bitwright.model.graph.meta_model import CAUSAL, IMAGE_TEXT, Config, resolve_config
from bitwright.model.tiny import same_logits
from bitwright.model.weights.inventory import Inventory

#: Language models that Transformers builds only beside a tower, with the causal type that is the same on text.
_CAUSAL_EQUIVALENTS = {
    "glm4v_moe_text": "glm4_moe",
    "glm4v_text": "glm4",
    "qwen2_5_vl_text": "qwen2",
    "qwen2_vl_text": "qwen2",
    "qwen3_vl_moe_text": "qwen3_moe",
    "qwen3_vl_text": "qwen3",
}
#: Settings that these image-text models take as fixed, whatever their language model's config says.
_OVERRIDDEN: dict[str, Config] = {"cohere2_vision": {"logit_scale": 1.0}, "qwen3_vl_moe": {"norm_topk_prob": True}}
_IMAGE_POSITIONS = ("mrope_section", "mrope_interleaved")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def lacks_towers(inventory: Inventory) -> bool:
    """Return whether the config declares a vision tower whose weights are absent, as they are from a GGUF."""
    return not inventory.has_towers and getattr(resolve_config(inventory.config), "vision_config", None) is not None


def text_only_config(inventory: Inventory) -> Config:
    """Return the config of a causal model that computes on text what an image-text model does.

    Raises:
        BitwrightError: If Transformers has no such model, as a tiny random model of each type shows.
    """
    whole = inventory.config | {"tie_word_embeddings": inventory.tied}
    config = _language_config(whole)
    if config["model_type"] not in CAUSAL.keys() - IMAGE_TEXT.keys() or not same_logits(whole, _language_config):
        raise BitwrightError(
            f"This {inventory.graph.model_type} model has no weights for its towers, and Transformers cannot run its "
            "language model alone. Name a copy that has them, or run this one with `bitwright generate`."
        )
    return config


def _language_config(whole: Config) -> Config:
    resolved = resolve_config(whole).get_text_config()
    config: Config = resolved.to_diff_dict()
    model_type = _CAUSAL_EQUIVALENTS.get(resolved.model_type, resolved.model_type)
    if model_type != resolved.model_type:
        rope = {key: value for key, value in config["rope_parameters"].items() if key not in _IMAGE_POSITIONS}
        config["rope_parameters"] = rope
        # The causal type has other defaults for these.
        config.setdefault("head_dim", resolved.hidden_size // resolved.num_attention_heads)
        config.setdefault("pad_token_id", None)
    config |= _OVERRIDDEN.get(whole["model_type"], {})
    config |= {key: whole[key] for key in _TOKEN_IDS if whole.get(key) is not None}
    return config | {
        "model_type": model_type,
        "architectures": [CAUSAL.get(model_type)],
        "tie_word_embeddings": whole["tie_word_embeddings"],
    }
