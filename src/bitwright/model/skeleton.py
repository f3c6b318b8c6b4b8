"""A Transformers model without its weights."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from bitwright.errors import BitwrightError
from bitwright.model.architecture import rejections_explained, resolve_config
from bitwright.model.inventory import Inventory, parameter_groups
from bitwright.model.registry import unsupported
from bitwright.model.roles import TOWERS, Role, role_of


def build_skeleton(inventory: Inventory, device: torch.device) -> Any:
    """Build the model on the meta device, and check that the inventory fills it exactly."""
    config = resolve_config(inventory)
    builder = AutoModelForImageTextToText if inventory.family.sees else AutoModelForCausalLM
    with rejections_explained(), torch.device("meta"):
        model = builder.from_config(config, dtype=torch.float32, experts_implementation="eager")
    _compute_buffers(model, model, device)
    _check_filled(model, inventory)
    if inventory.family.generic:
        _check_ordinary(model, inventory)
    return model.eval().requires_grad_(False)


def _compute_buffers(module: Any, owner: Any, device: torch.device) -> None:
    """Rotary tables and the like are computed, never stored. Each tower's own class knows how."""
    owner = module if hasattr(module, "_init_weights") else owner
    if module._non_persistent_buffers_set:
        for name in module._non_persistent_buffers_set:
            if module._buffers[name] is not None:
                module._buffers[name] = torch.zeros_like(module._buffers[name], device=device)
        owner._init_weights(module)
    for child in module.children():
        _compute_buffers(child, owner, device)


def _check_filled(model: Any, inventory: Inventory) -> None:
    family = inventory.family
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    if inventory.tied:
        needed.pop(family.head, None)
    remedy = "Check that config.json belongs to these weights."
    for name, group in parameter_groups(inventory).items():
        first, stored = group[0], group[0].sources[0]
        if first.role is Role.MTP:
            continue
        found = (first.shape[0], sum(w.shape[1] for w in group), first.shape[2]) if first.stacked else first.shape
        found = (found[0], found[2], found[1]) if first.stacked and family.interleaved else found
        shape = needed.pop(family.memory_name(name), None)
        if shape is None:
            raise BitwrightError(f"{stored} has no place in a {family.model_type} model. {remedy}")
        if shape != found:
            raise BitwrightError(f"{stored} has shape {list(found)}, not {list(shape)}. {remedy}")
    # mlx-lm's converter drops the towers, and what is left still runs on text.
    if lacking := [name for name in needed if inventory.has_towers or role_of(name) not in TOWERS]:
        raise BitwrightError(f"The checkpoint lacks {lacking[0]}. {remedy}")


def _check_ordinary(model: Any, inventory: Inventory) -> None:
    for weight in inventory.weights.values():
        module = model.get_submodule(weight.name.rpartition(".")[0])
        ordinary = isinstance(module, nn.Embedding) if weight.role is Role.EMBEDDING else type(module) is nn.Linear
        if (weight.quantizable and not ordinary) or (weight.layer is not None and len(weight.shape) > 2):
            raise unsupported(inventory.family.model_type, f"{weight.name} is not an ordinary linear's")
