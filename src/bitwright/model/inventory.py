"""Account for every stored tensor: part of a weight, or left out for a stated reason."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bitwright.errors import BitwrightError
from bitwright.model.registry import family_of, unsupported
from bitwright.model.roles import TOWERS, Role, is_mtp, layer_of, role_of
from bitwright.model.settings import EXPERT_COUNT, TOP_K, Family, count, required_count
from bitwright.model.stacks import stack_experts
from bitwright.model.weight import Weight
from bitwright.store.header import TensorInfo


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

    @cached_property
    def parameters(self) -> int:
        return sum(weight.parameters for weight in self.weights.values())

    @cached_property
    def dtype(self) -> str:
        """The dtype that most of the model is stored in."""
        totals: Counter[str] = Counter()
        for weight in self.weights.values():
            totals[weight.dtype] += weight.parameters
        return totals.most_common(1)[0][0]

    @property
    def active_parameters(self) -> int:
        """Those of the blocks that one token meets."""
        blocks = (weight for weight in self.weights.values() if weight.layer is not None)
        return sum(w.parameters * self.top_k // self.experts if w.stacked else w.parameters for w in blocks)

    @property
    def hidden(self) -> int:
        return self.weights[self.family.embedding].shape[1]

    @property
    def vocabulary(self) -> int:
        return self.weights[self.family.embedding].shape[0]

    @property
    def has_towers(self) -> bool:
        return any(weight.role in TOWERS for weight in self.weights.values())

    def longest(self, tokens: int) -> int:
        """A window length, cut to what the model's positions allow."""
        return min(tokens, count(self.config, "max_position_embeddings") or tokens)

    def sites(self) -> dict[str, list[Weight]]:
        """The quantizable weights, grouped by the Hessian that they share."""
        return self._sites

    @cached_property
    def _sites(self) -> dict[str, list[Weight]]:
        sites = defaultdict(list)
        for weight in self.weights.values():
            if weight.quantizable:
                sites[weight.site].append(weight)
        return dict(sites)


def take_inventory(config: dict[str, Any], tensors: Mapping[str, TensorInfo], no_mtp: str | None = None) -> Inventory:
    """`no_mtp` is the reason to leave out any multi-token-prediction blocks."""
    family = family_of(config)
    if family.generic and family.embedding not in tensors:
        raise unsupported(family.model_type, f"it has no {family.embedding}")
    layers = required_count(config, "num_hidden_layers")
    experts, top_k = (required_count(config, *keys) if family.moe else 0 for keys in (EXPERT_COUNT, TOP_K))
    if top_k > experts:
        raise BitwrightError(f"config.json picks {top_k} of {experts} experts. Restore the original file.")
    names = {stored: family.disk_name(stored) for stored in tensors}
    headless = family.head not in names.values() and (family.generic or family.sees)
    tied = bool(config.get("tie_word_embeddings", family.tied_by_default or headless))
    if tied and family.embedding not in names.values():
        names = {stored: family.embedding if name == family.head else name for stored, name in names.items()}
    weights: list[Weight] = []
    left_out: dict[str, str] = {}
    expert_tensors: dict[int, dict[str, TensorInfo]] = defaultdict(dict)
    for stored, info in tensors.items():
        name = names[stored]
        role = Role.MTP if is_mtp(name, layers) else role_of(name)
        layer = layer_of(name) if role is not Role.MTP and name.startswith(family.blocks) else None
        if reason := no_mtp if role is Role.MTP else _unused(name, family, tied):
            left_out[stored] = reason
        elif family.moe and layer is not None and role is Role.EXPERT and not name.endswith("_bias"):
            expert_tensors[layer][stored] = info
        else:
            weights.append(Weight(name, role, layer, info.shape, info.dtype, (stored,)))
    for layer, group in expert_tensors.items():
        parent, hidden = f"{family.blocks}.{layer}.{family.moe}", required_count(config, "hidden_size")
        weights += stack_experts(parent, layer, group, experts, hidden, family.interleaved)
    if not any(weight.name == family.embedding and len(weight.shape) == 2 for weight in weights):
        raise BitwrightError(f"The checkpoint has no {family.embedding}. Name a complete causal language model.")
    if len({weight.layer for weight in weights} - {None}) != layers:
        raise BitwrightError(
            f"config.json declares {layers} layers, but the weights have fewer. Fetch the model again."
        )
    weights.sort(key=lambda weight: _position(weight, layers))
    if len(by_name := {weight.name: weight for weight in weights}) != len(weights):
        twice = next(weight for weight in weights if by_name[weight.name] is not weight)
        raise BitwrightError(f"{twice.name} is stored under two names. Remove the stale tensor or shard.")
    return Inventory(family, config, by_name, left_out, layers, tied, experts, top_k)


def parameter_groups(inventory: Inventory) -> dict[str, list[Weight]]:
    """Each parameter's name on disk, with the weights that fill it: gate and up for fused experts."""
    groups: dict[str, list[Weight]] = {}
    for weight in inventory.weights.values():
        groups.setdefault(weight.site if weight.stacked else weight.name, []).append(weight)
    return groups


def _unused(name: str, family: Family, tied: bool) -> str | None:
    if tied and name == family.head:
        return "tied to the embedding, which is stored once"
    if name.endswith((".rotary_emb.inv_freq", ".cos_cached", ".sin_cached", ".position_ids")):
        return "position table, which runtimes compute from the config"
    return None


def _position(weight: Weight, layers: int) -> tuple[int, str, str]:
    """Embedding, blocks, then the rest; within a block, weights that share a Hessian stay together."""
    outside = -1 if weight.role is Role.EMBEDDING else layers
    return outside if weight.layer is None else weight.layer, weight.site, weight.name
