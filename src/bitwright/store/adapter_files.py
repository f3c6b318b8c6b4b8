"""Recognize the files of a LoRA adapter, as PEFT and MLX save them."""

import re

from bitwright.store.files import Store

#: Both libraries give this name to the adapter's settings.
ADAPTER_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
MLX_WEIGHTS = "adapters.safetensors"

# `mlx_lm.lora` also keeps numbered snapshots, such as 0000100_adapters.safetensors.
_ADAPTER_WEIGHTS = re.compile(r"(adapter_.*|(\d+_)?adapters)\.safetensors")


def is_adapter_weights(file: str) -> bool:
    """Return whether a file's name marks it as holding an adapter's tensors, and not a model's."""
    return bool(_ADAPTER_WEIGHTS.fullmatch(file.rpartition("/")[2]))


def adapter_weights_file(store: Store) -> str:
    """Return the name of the file with an adapter's tensors, or PEFT's name if there is no such file."""
    return MLX_WEIGHTS if not store.exists(PEFT_WEIGHTS) and store.exists(MLX_WEIGHTS) else PEFT_WEIGHTS
