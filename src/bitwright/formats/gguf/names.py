"""The layout of the families that need no converter, from GGUF's names for tensors."""

from functools import lru_cache

import torch
from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import TensorNameMap

from bitwright.formats.gguf.expressions import Leaf, Node
from bitwright.formats.gguf.layout import Layout, Stored
from bitwright.formats.gguf.symbolic import Symbolic, node_of
from bitwright.model.inventory import Inventory
from bitwright.model.roles import TOWERS, Role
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
    if weight.role in (*TOWERS, Role.MTP):
        return None
    if weight.stacked:
        return f"blk.{weight.layer}.ffn_{weight.part.removesuffix('_proj')}_exps.weight"
    name = weight.name.replace(f"{inventory.graph.prefix}.", "model.", 1)
    if name.endswith(("e_score_correction_bias", "expert_bias")):
        return f"blk.{weight.layer}.exp_probs_b.bias"
    names = _name_map(architecture, inventory.layers)
    return names.get_name(name, (".weight", ".bias")) if names else None


def named_layout(inventory: Inventory, architecture: str) -> Layout:
    """Beyond `ARCHITECTURES` it is a guess, and has only matrices: converters rewrite the other tensors freely."""
    tensors = {}
    for weight in inventory.weights.values():
        known = weight.quantizable or inventory.graph.model_type in ARCHITECTURES
        if known and (name := gguf_name(inventory, architecture, weight)):
            node = _in_order(inventory, architecture, weight)
            tensors[name] = Stored.of(name, node, None if weight.quantizable else "F32", inventory.weights)
    return Layout(architecture, tensors)


def _in_order(inventory: Inventory, architecture: str, weight: Weight) -> Node:
    """Some architectures put the rows of each rotary pair side by side."""
    leaf, part = Leaf(weight.shape, weight.name), weight.name.split(".")[-2]
    if architecture not in _PAIRS_ADJACENT or part not in ("q_proj", "k_proj"):
        return leaf
    keys = ("num_key_value_heads",) if part == "k_proj" else ()
    heads = count(inventory.config, *keys, "num_attention_heads") or 1
    rows = Symbolic(leaf, torch.float32, lambda _: torch.empty(weight.shape)).unflatten(0, (heads, 2, -1))
    return node_of(rows.transpose(1, 2).flatten(0, 2))


@lru_cache(maxsize=2)
def _name_map(architecture: str, layers: int) -> TensorNameMap | None:
    known = next((key for key, name in MODEL_ARCH_NAMES.items() if name == architecture), None)
    return TensorNameMap(known, layers) if known else None
