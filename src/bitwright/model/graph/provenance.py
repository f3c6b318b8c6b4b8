"""Follow a forward pass without weights, and note what each tensor was computed from."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def leaves(tree: Any, kind: Any = Tensor) -> list[Any]:
    """Return the tensors, or other objects of a `kind`, in nested lists, tuples and dictionaries."""
    if isinstance(tree, kind):
        return [tree]
    if isinstance(tree, dict | UserDict):
        tree = list(tree.values())
    return [leaf for branch in tree for leaf in leaves(branch, kind)] if isinstance(tree, tuple | list) else []


def mapped(change: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """Return a copy of nested lists, tuples and dictionaries with each of its `leaves` changed."""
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
    """Return the arguments that a block can fill for later blocks, as with shared keys and values."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, list | dict | UserDict)]


#: The parameters that a tensor comes from, looking back as far as the last matrices. With each is the multiple of that
#: matrix's output that was simply added in, or None if more was done to it.
Origin = dict[str, float | None]

#: This is in the origin of whatever depends on the text.
TOKENS = "<tokens>"
#: This is in the origin of whatever has seen other tokens than its own.
MIXING = "<mixing>"
#: Goes before a parameter that only took part in a choice, such as that of experts.
CHOICE = "?"

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_MIXERS = {"scaled_dot_product_attention", "conv1d", "cumsum"}
_SUMS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_SCALINGS = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_SAME_VALUES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "contiguous", "clone", "dropout"}
_SAME_VALUES |= {"to", "type", "type_as", "float", "squeeze", "unsqueeze"}
# A scan pads a few tokens to a whole chunk, and then works on millions of values, which are skipped likewise.
_COSTLY = {"add", "sub", "mul", "exp", "sum", "cumsum", "masked_fill", "softmax", "scaled_dot_product_attention"}
_COSTLY |= _PRODUCTS
_LARGE = 1 << 18


def origin(*tensors: Tensor) -> Origin:
    """Return the origin of one tensor, or of something that is computed from several."""
    if len(tensors) == 1:
        return getattr(tensors[0], "origin", {})
    return {name: None for tensor in tensors for name in origin(tensor)}


def mark(tensor: Tensor, found: Origin) -> Tensor:
    """Attach an origin to a tensor, and return the tensor."""
    tensor.origin = found  # type: ignore[attr-defined]
    return tensor


class Provenance(TorchFunctionMode):
    """Marks the result of each torch operation with its origin.

    A product with a matrix, or a lookup, is not computed: it gives zeros. So any size of model takes moments.
    """

    def __init__(self, parameters: dict[str, Tensor]) -> None:
        super().__init__()
        self._matrices = {name for name, parameter in parameters.items() if parameter.dim() > 1}
        self.used: set[str] = set()
        #: The origin of what each matrix was multiplied with, in the order of use.
        self.inputs: dict[str, Origin] = {}
        #: The tables in which tokens were looked up.
        self.tables: list[str] = []
        for name, parameter in parameters.items():
            mark(parameter, {name: None})

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        tensors = leaves((args, kwargs))
        activations = [tensor for tensor in tensors if TOKENS in origin(tensor)]
        constants = [tensor for tensor in tensors if TOKENS not in origin(tensor)]
        parameters = [key.removeprefix(CHOICE) for tensor in constants for key in origin(tensor)]
        matrix = next((key for key in parameters if key in self._matrices), None)
        if matrix and (name == "embedding" or (activations and name in _PRODUCTS)):
            found = self._note_matrix(matrix, parameters, activations, is_lookup=name == "embedding")
            return mark(_zeros(func, args, kwargs), found)

        sizes = [tensor.numel() for tensor in activations if tensor.is_floating_point()]
        skipped = name in _COSTLY and max(sizes, default=0) > _LARGE
        result = _zeros(func, args, kwargs) if skipped else func(*args, **kwargs)
        outputs = [args[0]] if name == "__setitem__" else leaves(result)
        if not outputs:
            return result
        self.used.update(parameters)
        found = _combined(name, args, kwargs, tensors)
        if activations and (name in _MIXERS or (name in _PRODUCTS and len(activations) > 1)):
            found[MIXING] = None
        for output in outputs:
            continuous = output.is_floating_point() or output.is_complex()
            mark(output, found if continuous else {_chosen(key): None for key in found})
            changed_a_view = output._base is not None and args and output is args[0] and name.endswith("_")
            if changed_a_view:
                mark(output._base, origin(output._base, output))
        return result

    def _note_matrix(self, matrix: str, parameters: list[str], activations: list[Tensor], *, is_lookup: bool) -> Origin:
        """Note a product with a matrix or a lookup in it, and return the origin of the result."""
        self.used.update(parameters)
        if not is_lookup:
            self.inputs[matrix] = self.inputs.get(matrix, {}) | origin(*activations)
        elif activations:
            self.tables.append(matrix)
        found: Origin = dict.fromkeys(parameters)
        if activations:
            found[TOKENS] = None
        found[matrix] = 1.0
        return found


def _combined(name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Origin:
    """Return the origin of an operation's result. Only sums, reshapes and constant factors keep a multiple."""
    if name in _SAME_VALUES and tensors:
        return dict(origin(tensors[0]))
    if name in _SCALINGS and len(tensors) == 1 and isinstance(args[-1], int | float):
        return {key: gain and gain * args[-1] for key, gain in origin(tensors[0]).items()}
    found: Origin = {}
    for tensor in tensors:
        for key, gain in origin(tensor).items():
            before = found.get(key, 0.0)
            found[key] = None if gain is None or before is None or name not in _SUMS or kwargs else before + gain
    return found


def _chosen(key: str) -> str:
    return key if key == TOKENS or key.startswith(CHOICE) else CHOICE + key


def _zeros(func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    """Return zeros in the shape of an operation's result. NumPy's take no memory until they are written."""
    if func.__name__ == "embedding":
        shape = (*args[0].shape, args[1].shape[1])
    elif func.__name__ == "linear" and len(args) > 1:
        shape = (*args[0].shape[:-1], args[1].shape[0])
    else:
        args, kwargs = mapped(lambda tensor: tensor.to("meta"), (args, kwargs))
        shape = func(*args, **kwargs).shape
    return torch.from_numpy(np.zeros(shape, np.float32))
