"""Turn the adapters of a loaded PEFT model into one saved adapter that does what the model's forward pass does.

The layers decide that, and not the adapters' configs: each layer has its own scale, and may be disabled or merged.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.errors import BitwrightError

_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|modules_to_save)\.")
_REMEDY = "Call merge_and_unload, and give the result."


class SavedAdapter(NamedTuple):
    """This holds the contents of the two files that PEFT saves for an adapter."""

    tensors: dict[str, Tensor]
    #: The contents of adapter_config.json.
    settings: dict[str, Any]


def base_tensors(base: Any) -> dict[str, Tensor]:
    """Return a model's tensors without its adapters', named as before PEFT wrapped them. Tied ones come once."""
    tensors = {}
    seen = set()
    for key, tensor in base.state_dict().items():
        identity = (tensor.data_ptr(), tensor.shape)
        if not _ADAPTER_TENSOR.search(key) and identity not in seen:
            seen.add(identity)
            tensors[key.replace(".original_module.", ".").replace(".base_layer", "")] = tensor
    return tensors


def adapter_in_effect(model: Any, base: Any) -> SavedAdapter | None:
    """Return one adapter for all that the active adapters add to `base_tensors`, or None if they add nothing."""
    configs = getattr(model, "peft_config", None) or {}
    if any(config.peft_type != "LORA" or config.trainable_token_indices for config in configs.values()):
        raise BitwrightError(f"The model has an adapter that is no LoRA, or that trains single tokens. {_REMEDY}")
    tensors: dict[str, Tensor] = {}
    alphas: dict[str, float] = {}
    used: list[str] = []
    for path, module in base.named_modules():
        if hasattr(module, "merged_adapters") and hasattr(module, "scaling"):
            if names := _applied(module):
                factors, alpha = _factors(module, names)
                tensors |= {f"{path}.{key}": factor for key, factor in factors.items()}
                parameter = f".{module.parameter_name}" if hasattr(module, "parameter_name") else ""
                alphas[path.replace(".base_layer", "") + parameter] = alpha
                used += names
        elif hasattr(module, "original_module") and not module.disable_adapters:
            active = module.active_adapters
            if active and all(name in module.modules_to_save for name in active):
                trained = module.modules_to_save[active[0]].state_dict()
                tensors |= {f"{path}.{key}": tensor for key, tensor in trained.items()}
                used.append(active[0])
    if not used:
        return None
    used_configs = [configs[name] for name in dict.fromkeys(used)]
    return SavedAdapter(tensors, _settings(used_configs, alphas))


def _applied(layer: Any) -> list[str]:
    """Return the names of the adapters that a LoRA layer adds to its base layer's output."""
    if layer.disable_adapters and layer.merged_adapters:
        raise BitwrightError(
            "The model's adapter is disabled, but still merged into its weights. Enable it, or call unmerge_adapter."
        )
    if layer.disable_adapters or layer.merged_adapters:
        return []
    present = [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]
    return [name for name in present if layer.scaling[name] or name in layer.lora_magnitude_vector]


def _factors(layer: Any, names: list[str]) -> tuple[dict[str, Tensor], float]:
    """Return a layer's LoRA tensors by their saved names, and the alpha for which alpha / rank is their scale."""
    state = {key: tensor for key, tensor in layer.state_dict().items() if key.startswith("lora_")}
    per_adapter = [
        {key.replace(f".{name}", "", 1): tensor for key, tensor in state.items() if key.split(".")[1] == name}
        for name in names
    ]
    if len(names) == 1:
        return per_adapter[0], float(layer.scaling[names[0]] * layer.r[names[0]])
    if hasattr(layer, "parameter_name") or any(len(factors) != 2 for factors in per_adapter):
        raise BitwrightError(f"The model has several active adapters on experts, or with DoRA or biases. {_REMEDY}")
    # The sum of several products B A is one product, of the factors side by side.
    key_A, key_B = sorted(per_adapter[0])
    A = torch.cat([factors[key_A].float() for factors in per_adapter])
    scaled = [factors[key_B].float() * layer.scaling[name] for name, factors in zip(names, per_adapter, strict=True)]
    B = torch.cat(scaled, dim=1)
    return {key_A: A, key_B: B}, float(len(A))


def _settings(configs: list[Any], alphas: dict[str, float]) -> dict[str, Any]:
    """Merge the configs' settings, which show any variant of LoRA, less those that the layers have superseded."""
    settings = {key: value for config in configs for key, value in config.to_dict().items() if value}
    superseded = ("r", "rank_pattern", "use_rslora", "init_lora_weights", "target_modules", "modules_to_save")
    usual_alpha = Counter(alphas.values()).most_common(1)[0][0] if alphas else 1.0
    return {key: value for key, value in settings.items() if key not in superseded} | {
        "lora_alpha": usual_alpha,
        "alpha_pattern": {name: alpha for name, alpha in alphas.items() if alpha != usual_alpha},
    }
