"""The architectures that Bitwright can run."""

from dataclasses import replace
from typing import Any

from bitwright.errors import BitwrightError
from bitwright.model.settings import EXPERT_COUNT, Family, count

_LANGUAGE = {"model.language_model.": "language_model.model.", "lm_head.": "language_model.lm_head."}
_QWEN_VL = Family(
    "",
    prefix="model.language_model",
    mlx_prefixes=_LANGUAGE | {"model.visual.": "vision_tower."},
    aliases={"visual.": "model.visual."},
)
_QWEN_HYBRID_TEXT = Family(
    "",
    zero_centred_norms=True,
    mlx_prefixes={"model.": "language_model.model.", "lm_head.": "language_model.lm_head."},
    aliases={"model.language_model.": "model."},
)

_DECLARED = (
    *map(Family, ("llama", "mistral", "qwen2", "qwen3")),
    *(Family(name, moe="mlp") for name in ("deepseek_v3", "glm4_moe", "olmoe", "qwen3_moe")),
    Family("glm_moe_dsa", moe="mlp", carried="prev_topk_indices"),
    Family("gpt_oss", moe="mlp", interleaved=True),
    Family("mixtral", moe="block_sparse_moe", renames={".block_sparse_moe.": ".mlp."}, numbered_experts=True),
    Family(
        "granitemoe",
        moe="block_sparse_moe",
        residual_multiplier="residual_multiplier",
        renames={".router.layer.weight": ".router.weight"},
    ),
    Family("lfm2", tied_by_default=True),
    Family("lfm2_moe", moe="feed_forward", tied_by_default=True, numbered_experts=True),
    Family("gemma3_text", tied_by_default=True),
    Family(
        "gemma3",
        tied_by_default=True,
        prefix="model.language_model",
        mlx_prefixes=_LANGUAGE
        | {
            "model.vision_tower.": "vision_tower.vision_model.",
            "model.multi_modal_projector.": "multi_modal_projector.",
        },
        aliases=dict.fromkeys(("model.vision_tower.vision_model.", "vision_tower."), "model.vision_tower."),
    ),
    Family(
        "idefics3",
        prefix="model.text_model",
        mlx_prefixes={
            "lm_head.": "language_model.lm_head.",
            "model.text_model.": "language_model.",
            "model.vision_model.": "vision_model.",
            "model.connector.": "connector.",
        },
    ),
    replace(_QWEN_VL, model_type="qwen3_vl_moe", moe="mlp"),
    replace(_QWEN_VL, model_type="qwen3_5", zero_centred_norms=True),
    replace(_QWEN_VL, model_type="qwen3_5_moe", zero_centred_norms=True, moe="mlp"),
    replace(_QWEN_HYBRID_TEXT, model_type="qwen3_5_text"),
    replace(_QWEN_HYBRID_TEXT, model_type="qwen3_5_moe_text", moe="mlp"),
)
FAMILIES = {family.model_type: family for family in _DECLARED}

_ALIASES = {"prism_hadamard_qwen35": "qwen3_5"}


def family_of(config: dict[str, Any]) -> Family:
    """A dense text model of an unfamiliar type gets a generic declaration, which the runner then puts to the test."""
    model_type = str(config.get("model_type"))
    model_type = _ALIASES.get(model_type, model_type)
    if "text_config" not in config and f"{model_type}_text" in FAMILIES:
        model_type += "_text"
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    if "text_config" in config or config.get("is_encoder_decoder") or (count(config, *EXPERT_COUNT) or 1) > 1:
        raise unsupported(model_type, "it is not a dense text decoder")
    return Family(model_type, generic=True)


def unsupported(model_type: str, reason: str) -> BitwrightError:
    return BitwrightError(
        f"This model of type {model_type!r} cannot be run or quantized: {reason}. "
        f"Use a decoder made of ordinary linears, or one of: {', '.join(sorted(FAMILIES))}."
    )
