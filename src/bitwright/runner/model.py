"""A model cut into entry, blocks and exit, of which only the part in use holds weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bitwright.families.weight import Weight
from bitwright.runner.skeleton import build_skeleton, joined_shape, parameter_groups
from bitwright.runner.weights import Weights

CHUNK_TOKENS = 2048
_LOAD_ELEMENTS = 1 << 22


def chunks(windows: Tensor) -> list[slice]:
    """Runs of windows that are computed together."""
    step = max(1, CHUNK_TOKENS // windows.shape[1])
    return [slice(first, first + step) for first in range(0, len(windows), step)]


@contextmanager
def replaced(owner: nn.Module, name: str, stand_in: nn.Module) -> Iterator[None]:
    """Put another module in the place of a submodule for a while."""
    original = owner.get_submodule(name)
    owner.set_submodule(name, stand_in)
    try:
        yield
    finally:
        owner.set_submodule(name, original)


class _Relay(nn.Module):
    """Stands in for a block: notes what the model passes to it, and returns `output` if there is one."""

    def __init__(self, output: Tensor | None) -> None:
        super().__init__()
        self.output = output

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.received, self.arguments = hidden_states, (args, kwargs)
        return hidden_states if self.output is None else self.output


class BlockModel:
    """The model's own forward pass does whatever comes before and after the blocks, with relays in their place."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.inventory = weights.inventory
        self.family = weights.inventory.family
        self.module = build_skeleton(self.inventory)
        self.groups = parameter_groups(self.inventory)
        self._arguments: dict[tuple[int, ...], list[tuple[Any, Any]]] = {}

    @contextmanager
    def loaded(self, layer: int | None, *, experts: bool = True) -> Iterator[None]:
        """Hold one block's weights, or with None those outside the blocks."""
        names = [name for name, g in self.groups.items() if g[0].layer == layer and (experts or not g[0].stacked)]
        try:
            for name in names:
                self._set(name, self._load(self.groups[name]))
            yield
        finally:
            for name in names:
                self._set(name, torch.empty(joined_shape(self.groups[name]), device="meta"))

    def block(self, layer: int) -> nn.Module:
        block: nn.Module = self.module.get_submodule(f"{self.family.blocks}.{layer}")
        return block

    def experts_name(self, layer: int) -> str | None:
        """The module that holds a block's routed experts, if it has any."""
        name = f"{self.family.blocks}.{layer}.{self.family.moe}.experts"
        return name if f"{name}.down_proj" in self.groups else None

    def enter(self, windows: Tensor) -> Tensor:
        """The first block's input for token ids [windows, length]. Needs `loaded(None)`."""
        relays, _ = self._relay(windows, None)
        self._arguments[tuple(windows.shape)] = [relay.arguments for relay in relays]
        return relays[0].received

    def run_block(self, layer: int, hidden: Tensor) -> Tensor:
        """Needs `loaded(layer)`, and an earlier `enter` with windows of this shape."""
        args, kwargs = self._arguments[tuple(hidden.shape[:2])][layer]
        output: Tensor = self.block(layer)(hidden, *args, **kwargs)
        return output

    def leave(self, hidden: Tensor) -> Tensor:
        """The logits for the last block's output. Needs `loaded(None)`."""
        return self._relay(torch.zeros(hidden.shape[:2], dtype=torch.long), hidden)[1]

    def _relay(self, windows: Tensor, output: Tensor | None) -> tuple[list[_Relay], Tensor]:
        relays = [_Relay(output) for _ in range(self.inventory.layers)]
        with replaced(self.module, self.family.blocks, nn.ModuleList(relays)):
            result = self.module(input_ids=windows, use_cache=False, logits_to_keep=1 if output is None else 0)
        return relays, result.logits

    def _load(self, group: list[Weight]) -> Tensor:
        tensor = torch.empty(joined_shape(group))
        step = max(1, _LOAD_ELEMENTS // tensor[0].numel())
        for first in range(0, len(tensor), step):
            part = slice(first, first + step)
            tensor[part] = (
                self.weights.load_site(group, part) if group[0].stacked else self.weights.load(group[0], part)
            )
        return tensor

    def _set(self, name: str, tensor: Tensor) -> None:
        parameter = nn.Parameter(tensor, requires_grad=False)
        tied = self.inventory.tied and name == self.family.embedding
        for target in (name, self.family.head) if tied else (name,):
            owner, _, leaf = target.rpartition(".")
            setattr(self.module.get_submodule(owner), leaf, parameter)
