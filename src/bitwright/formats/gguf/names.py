"""GGUF's names for tensors, and its order for the rows of queries and keys."""

from functools import lru_cache

import torch
from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import TensorNameMap
from torch import Tensor

from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS
from bitwright.model.settings import count
from bitwright.model.weight import Weight

#: The architecture of each family whose metadata is written from its own config.
ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "olmoe": "olmoe",
    "granitemoe": "granitemoe",
}
_PAIRS_ADJACENT = ("llama", "granite", "granitemoe", "smollm3")


def gguf_name(inventory: Inventory, architecture: str, weight: Weight) -> str | None:
    """None for a tensor that the architecture has no one name for."""
    if weight.role in TOWERS:
        return None
    if weight.stacked:
        return f"blk.{weight.layer}.ffn_{weight.part.removesuffix('_proj')}_exps.weight"
    name = weight.name.replace(f"{inventory.graph.prefix}.", "model.", 1)
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return f"blk.{weight.layer}.exp_probs_b.bias"
    names = _name_map(architecture, inventory.layers)
    return names.get_name(name, (".weight", ".bias")) if names else None


def row_order(inventory: Inventory, architecture: str, weight: Weight) -> Tensor | None:
    """The source row of each stored row, where they differ: some architectures put each rotary pair side by side."""
    part = weight.name.split(".")[-2]
    if architecture not in _PAIRS_ADJACENT or part not in ("q_proj", "k_proj"):
        return None
    keys = ("num_key_value_heads",) if part == "k_proj" else ()
    heads = count(inventory.config, *keys, "num_attention_heads") or 1
    return torch.arange(weight.shape[0]).view(heads, 2, -1).mT.flatten()


@lru_cache(maxsize=2)
def _name_map(architecture: str, layers: int) -> TensorNameMap | None:
    known = next((key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), None)
    return TensorNameMap(known, layers) if known else None
