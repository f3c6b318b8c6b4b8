"""Account for every stored tensor: part of a weight, or left out for a stated reason."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitwright.checkpoint.header import TensorInfo
from bitwright.errors import BitwrightError
from bitwright.families.experts import stack_experts
from bitwright.families.family import EXPERT_COUNT, TOP_K, Family, count, required_count
from bitwright.families.registry import family_of
from bitwright.families.roles import Role, is_mtp, layer_of, role_of
from bitwright.families.weight import Weight


@dataclass(frozen=True)
class Inventory:
    family: Family
    config: dict[str, Any]
    weights: dict[str, Weight]
    #: Stored tensors that the model does not use, each with the reason.
    left_out: dict[str, str]
    layers: int
    tied: bool
    #: Routed experts per layer and per token; both zero in a dense model.
    experts: int
    top_k: int

    @property
    def parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights.values())

    @property
    def dtype(self) -> str:
        """The dtype that most of the model is stored in."""
        totals: Counter[str] = Counter()
        for weight in self.weights.values():
            totals[weight.dtype] += weight.parameters
        return totals.most_common(1)[0][0]

    def longest(self, tokens: int) -> int:
        """A window length, cut to what the model's positions allow."""
        return min(tokens, count(self.config, "max_position_embeddings") or tokens)

    def sites(self) -> dict[str, list[Weight]]:
        """The quantizable weights, grouped by the Hessian that they share."""
        sites = defaultdict(list)
        for weight in self.weights.values():
            if weight.quantizable:
                sites[weight.site].append(weight)
        return dict(sites)


def take_inventory(config: dict[str, Any], tensors: Mapping[str, TensorInfo]) -> Inventory:
    family = family_of(config)
    layers = required_count(config, "num_hidden_layers")
    experts, top_k = (required_count(config, *keys) if family.moe else 0 for keys in (EXPERT_COUNT, TOP_K))
    if top_k > experts:
        raise BitwrightError(f"config.json picks {top_k} of {experts} experts. Restore the original file.")
    tied = bool(config.get("tie_word_embeddings", family.tied_by_default))
    weights: list[Weight] = []
    left_out: dict[str, str] = {}
    expert_tensors: dict[int, dict[str, TensorInfo]] = defaultdict(dict)
    for stored, info in tensors.items():
        name, layer = family.disk_name(stored), layer_of(stored)
        if tied and name == family.head and family.embedding not in tensors:
            name = family.embedding
        if reason := _unused(name, family, layers, tied):
            left_out[stored] = reason
        elif family.moe and layer is not None and role_of(name) is Role.EXPERT:
            expert_tensors[layer][stored] = info
        else:
            weights.append(Weight(name, role_of(name), layer, info.shape, info.dtype, (stored,)))
    for layer, group in expert_tensors.items():
        parent = f"{family.blocks}.{layer}.{family.moe}"
        weights += stack_experts(parent, layer, group, experts, required_count(config, "hidden_size"))
    if not any(weight.name == family.embedding for weight in weights):
        raise BitwrightError(f"The checkpoint has no {family.embedding}. Name a complete causal language model.")
    if len({weight.layer for weight in weights} - {None}) != layers:
        raise BitwrightError(
            f"config.json declares {layers} layers, but the weights have fewer. Fetch the model again."
        )
    weights.sort(key=lambda weight: _position(weight, layers))
    return Inventory(family, config, {w.name: w for w in weights}, left_out, layers, tied, experts, top_k)


def _unused(name: str, family: Family, layers: int, tied: bool) -> str | None:
    if tied and name == family.head:
        return "tied to the embedding, which is stored once"
    if is_mtp(name, layers):
        return "multi-token-prediction block: this family's runtimes never run it, and refuse surplus tensors"
    if re.search(r"\.rotary_emb\.(inv_freq|cos_cached|sin_cached)$", name):
        return "rotary table, which runtimes compute from the config"
    return None


def _position(weight: Weight, layers: int) -> tuple[int, str, str]:
    """Embedding, blocks, then the rest; within a block, weights that share a Hessian stay together."""
    outside = -1 if weight.role is Role.EMBEDDING else layers
    return outside if weight.layer is None else weight.layer, weight.site, weight.name
