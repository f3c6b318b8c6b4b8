"""Look tokens up in a table that is not loaded. A table of per-layer or n-gram inputs may outweigh all the blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitwright.model.weights.loader import Weights


class Lookup(NamedTuple):
    """The rows that some token ids took from a table."""

    table: str
    ids: Tensor
    rows: Tensor


class Lookups(TorchFunctionMode):
    """Answers lookups in tables from the source, a row at a time. Only the embedding itself is loaded.

    If `noted` is given, each lookup is added to it, and its rows take gradients.
    """

    def __init__(self, model: nn.Module, weights: Weights, noted: list[Lookup] | None = None) -> None:
        super().__init__()
        self._tables = {id(model.get_parameter(name)): name for name in weights.inventory.graph.tables}
        self._weights = weights
        self._noted = noted

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        table = self._tables.get(id(args[1])) if func is nn.functional.embedding else None
        if table is None:
            return func(*args, **(kwargs or {}))
        ids = args[0]
        rows = func(ids, args[1]) if table == self._weights.inventory.graph.embedding else self._read(table, ids)
        if self._noted is None:
            return rows
        self._noted.append(Lookup(table, ids, rows.requires_grad_()))
        return rows.clone()

    def _read(self, table: str, ids: Tensor) -> Tensor:
        wanted, positions = ids.cpu().unique(return_inverse=True)
        rows = []
        first = 0
        for weight in self._weights.inventory.filling[table]:
            in_weight = wanted[(wanted >= first) & (wanted < first + weight.shape[0])] - first
            rows += [self._weights.load(weight, slice(row, row + 1)).float() for row in in_weight.tolist()]
            first += weight.shape[0]
        return torch.cat(rows)[positions].to(ids.device)
