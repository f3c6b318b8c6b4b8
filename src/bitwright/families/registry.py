"""The architectures that Bitwright can run."""

from typing import Any

from bitwright.errors import BitwrightError
from bitwright.families.family import Family

LLAMA = Family("llama")
GRANITE_MOE = Family(
    "granitemoe",
    moe="block_sparse_moe",
    residual_multiplier="residual_multiplier",
    renames={".router.layer.weight": ".router.weight"},
)

FAMILIES = {family.model_type: family for family in (LLAMA, GRANITE_MOE)}


def family_of(config: dict[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise BitwrightError(
            f"Models of type {model_type!r} cannot be run or quantized. Use one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]
