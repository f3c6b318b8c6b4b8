"""A Transformers model without its weights."""

import copy
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, AutoModelForCausalLM

from bitwright.errors import BitwrightError
from bitwright.families.inventory import Inventory
from bitwright.families.weight import Weight

_NOT_ARCHITECTURE = ("quantization", "quantization_config", "auto_map", "dtype", "torch_dtype")


def build_skeleton(inventory: Inventory) -> Any:
    """Build the model on the meta device, and check that the inventory fills it exactly."""
    settings = {key: value for key, value in inventory.config.items() if key not in _NOT_ARCHITECTURE}
    try:
        config = AutoConfig.for_model(**copy.deepcopy(settings))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="sdpa", experts_implementation="eager"
            )
    except (StrictDataclassError, ValueError, TypeError, KeyError, AssertionError, ArithmeticError) as error:
        reason = " ".join(str(error).split())
        raise BitwrightError(f"Transformers rejects config.json: {reason}. Restore the original file.") from error
    for module in model.modules():
        if module._non_persistent_buffers_set:  # rotary tables: computed, never stored
            module.to_empty(device="cpu", recurse=False)
            model._init_weights(module)
    _check_filled(model, inventory)
    return model.eval().requires_grad_(False)


def parameter_groups(inventory: Inventory) -> dict[str, list[Weight]]:
    """Each parameter's name in memory, with the weights that fill it: gate and up for fused experts."""
    groups: dict[str, list[Weight]] = {}
    for weight in inventory.weights.values():
        name = weight.site if weight.stacked else inventory.family.memory_name(weight.name)
        groups.setdefault(name, []).append(weight)
    return groups


def joined_shape(group: list[Weight]) -> tuple[int, ...]:
    first = group[0].shape
    return (first[0], sum(weight.shape[1] for weight in group), first[2]) if group[0].stacked else first


def _check_filled(model: Any, inventory: Inventory) -> None:
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if inventory.tied:
        del needed[inventory.family.head]
    remedy = "Check that config.json belongs to these weights."
    for name, group in parameter_groups(inventory).items():
        shape, stored = needed.pop(name, None), group[0].sources[0]
        if shape is None:
            raise BitwrightError(f"{stored} has no place in a {inventory.family.model_type} model. {remedy}")
        if shape != joined_shape(group):
            raise BitwrightError(f"{stored} has shape {list(joined_shape(group))}, not {list(shape)}. {remedy}")
    if needed:
        raise BitwrightError(f"The checkpoint lacks {next(iter(needed))}. {remedy}")
