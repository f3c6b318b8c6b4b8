"""A config as Transformers understands it, with every default filled in."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig

from bitwright.errors import BitwrightError
from bitwright.model.inventory import Inventory
from bitwright.model.registry import unsupported

_NOT_ARCHITECTURE = ("quantization", "quantization_config", "auto_map", "dtype", "torch_dtype")


def resolve_config(inventory: Inventory) -> Any:
    model_type = inventory.family.model_type
    if model_type not in CONFIG_MAPPING:
        raise unsupported(model_type, "Transformers does not know it, and code from a checkpoint is never run")
    settings = {key: value for key, value in copy.deepcopy(inventory.config).items() if key not in _NOT_ARCHITECTURE}
    for place in (settings, settings.get("text_config")):
        if isinstance(place, dict) and place.get("rope_parameters"):
            place.pop("rope_scaling", None)  # the same again, for older readers
    with rejections_explained():
        return AutoConfig.for_model(**settings | {"model_type": model_type})


@contextmanager
def rejections_explained() -> Iterator[None]:
    try:
        yield
    except (StrictDataclassError, ValueError, TypeError, KeyError, AssertionError, ArithmeticError) as error:
        reason = " ".join(str(error).split())[:300]
        raise BitwrightError(f"Transformers rejects config.json: {reason}. Restore the original file.") from error
