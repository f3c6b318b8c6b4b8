"""Tensors within whatever a model passes around. Torch's own pytrees do not look into subclasses of mappings."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor


def leaves(tree: Any, kind: Any = Tensor) -> list[Any]:
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict | UserDict):
        tree = list(tree.values())
    return [leaf for branch in tree for leaf in leaves(branch, kind)] if isinstance(tree, tuple | list) else []


def mapped(change: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """A copy with each leaf changed."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict | UserDict):
        other = copy.copy(tree)
        for key, branch in tree.items():
            other[key] = mapped(change, branch, kind)
        return other
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))([mapped(change, branch, kind) for branch in tree])
    return tree


def containers(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a block can fill for later blocks, as with shared keys and values."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, list | dict | UserDict)]
