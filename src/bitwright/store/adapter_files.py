"""The files of a LoRA adapter, as PEFT and as MLX save them."""

import re

from bitwright.store.files import Store

#: Both libraries give this name to the adapter's settings.
ADAPTER_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
MLX_WEIGHTS = "adapters.safetensors"

# `mlx_lm.lora` also keeps numbered snapshots, such as 0000100_adapters.safetensors.
_ADAPTER_WEIGHTS = re.compile(r"(adapter_.*|(\d+_)?adapters)\.safetensors")


def is_adapter_weights(file: str) -> bool:
    """Whether a file's name marks it as holding an adapter's tensors, and so none of a model's own."""
    return bool(_ADAPTER_WEIGHTS.fullmatch(file.rpartition("/")[2]))


def adapter_weights_file(store: Store) -> str:
    """The name of the file with an adapter's tensors. Where there is none, this is the name that PEFT would use."""
    return MLX_WEIGHTS if not store.exists(PEFT_WEIGHTS) and store.exists(MLX_WEIGHTS) else PEFT_WEIGHTS
