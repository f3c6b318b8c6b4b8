"""Tensors without values, and the expressions in which they record what is done to them.

llama.cpp's converter is given a `Symbolic` tensor for each weight. If it stores `cat([gate, up]) * 2`, the stored
tensor's expression is `Call("mul.Tensor", (Join((Leaf(gate), Leaf(up))), 2))`. Three functions read an expression:

    evaluate  computes the tensor from the weights, to write it in float.
    locate    finds the weight and the index that an element comes from, to learn the layout.
    undo      computes a weight from the tensor, to read a file back.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

Indices = NDArray[np.int64]
#: A function that returns a weight's values, given its name.
Load = Callable[[str], Tensor]

#: The elementwise operators that `undo` can invert, each with its inverse.
_INVERSES: dict[str, Callable[..., Tensor]] = {
    "add.Tensor": torch.sub,
    "sub.Tensor": torch.add,
    "mul.Tensor": torch.div,
    "div.Tensor": torch.mul,
    "neg.default": torch.neg,
    "exp.default": torch.log,
}
#: The results of these operators cannot be symbolic, so they load the weights.
_NEEDS_VALUES = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default, aten.nonzero.default)


@dataclass(frozen=True, eq=False)
class Node:
    """A node of an expression stands for a contiguous tensor. Nodes are compared by identity."""

    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Leaf(Node):
    """A leaf is one of the source's weights, by its name in the inventory."""

    weight: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    """A constant has values that depend on no weight, such as padding or rotary frequencies."""

    values: Tensor


@dataclass(frozen=True, eq=False)
class View(Node):
    """A view is any slice, transposition or reshaping: its element i is `base.flatten()[offset + i · strides]`."""

    base: Node
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Join(Node):
    """A join is the concatenation of its parts along an axis."""

    parts: tuple[Node, ...]
    axis: int


@dataclass(frozen=True, eq=False)
class Call(Node):
    """A call is any other ATen operator, such as `add.Tensor`. Where that has several results, `result` selects one."""

    operator: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: int = 0


class ComputedError(Exception):
    """A tensor's elements are not merely scaled copies of weights, or do not move as whole rows."""


class Origins(NamedTuple):
    """Element k of a selection is `factors[k]` times element `indices[k]` of the flattened weight `weights[k]`."""

    #: The weight's position in the list of names that `locate` was given, or -1 for a constant zero.
    weights: Indices
    indices: Indices
    factors: NDArray[np.float64]


def nodes_of(node: Node) -> Iterator[Node]:
    """Yield a node and all the nodes below it, each once."""
    seen: set[Node] = set()
    waiting = [node]
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, View):
            waiting.append(node.base)
        elif isinstance(node, Join):
            waiting += node.parts[::-1]
        elif isinstance(node, Call):
            operands = tree_leaves((node.arguments, node.keywords))
            waiting += [operand for operand in operands if isinstance(operand, Node)]


def weights_of(node: Node) -> list[str]:
    """Return the names of the weights that an expression reads, each once."""
    return list(dict.fromkeys(leaf.weight for leaf in nodes_of(node) if isinstance(leaf, Leaf)))


def evaluate(node: Node, load: Load) -> Tensor:
    """Compute an expression's values. Rearranging keeps a weight's dtype, and arithmetic is done in float32."""
    if isinstance(node, Leaf):
        return load(node.weight).reshape(node.shape)
    if isinstance(node, Constant):
        return node.values
    if isinstance(node, View):
        base = evaluate(node.base, load).contiguous()
        return base.as_strided(node.shape, node.strides, base.storage_offset() + node.offset)
    if isinstance(node, Join):
        return torch.cat([evaluate(part, load) for part in node.parts], node.axis)
    assert isinstance(node, Call)

    def operand(argument: Node) -> Tensor:
        values = evaluate(argument, load)
        return values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True).contiguous()

    arguments, keywords = tree_map_only(Node, operand, (node.arguments, node.keywords))
    name, overload = node.operator.split(".")
    result: Tensor = tree_leaves(_operator(name, overload)(*arguments, **keywords))[node.result]
    return result


def locate(node: Node, indices: Indices, weights: list[str]) -> Origins:
    """Find where the elements at some flat indices of an expression come from, or raise `ComputedError`.

    `weights` names the weights that the expression reads. The cost follows the number of indices, not the tensor's
    size.
    """
    if isinstance(node, Leaf):
        return Origins(np.full_like(indices, weights.index(node.weight)), indices, np.ones(len(indices)))
    if isinstance(node, Constant) and not node.values.any():
        return Origins(np.full_like(indices, -1), indices, np.ones(len(indices)))
    if isinstance(node, View):
        coordinates = np.unravel_index(indices, node.shape or (1,))
        in_base = np.full_like(indices, node.offset)
        for coordinate, stride in zip(coordinates, node.strides or (0,), strict=True):
            in_base = in_base + coordinate * stride
        return locate(node.base, in_base, weights)
    if isinstance(node, Join):
        return _locate_in_parts(node, indices, weights)
    if isinstance(node, Call) and node.operator in ("mul.Tensor", "div.Tensor") and _is_elementwise(node):
        origins = locate(node.arguments[0], indices, weights)
        number = node.arguments[1]
        factor = number if node.operator == "mul.Tensor" else 1 / number
        return origins._replace(factors=origins.factors * factor)
    raise ComputedError


def _locate_in_parts(join: Join, indices: Indices, weights: list[str]) -> Origins:
    """Locate each element in the part of a join that holds it.

    With the axes before the joined one flattened, and the others too, the parts are matrices that lie side by side.
    """
    found = Origins(np.empty_like(indices), np.empty_like(indices), np.empty(len(indices)))
    trailing = math.prod(join.shape[join.axis + 1 :])
    rows, columns = np.divmod(indices, join.shape[join.axis] * trailing)
    start = 0
    for part in join.parts:
        width = part.shape[join.axis] * trailing
        inside = (start <= columns) & (columns < start + width)
        if inside.any():
            origins = locate(part, rows[inside] * width + columns[inside] - start, weights)
            found.weights[inside] = origins.weights
            found.indices[inside] = origins.indices
            found.factors[inside] = origins.factors
        start += width
    return found


def undo(node: Node, values: Tensor, weight: str) -> Tensor | None:
    """Recover one weight from an expression's float32 `values`.

    Elements that the expression drops are NaN. The result is None if no part of the weight can be recovered.
    """
    if isinstance(node, Leaf):
        return values if node.weight == weight else None
    if isinstance(node, View):
        base = torch.full(node.base.shape, torch.nan)
        # An axis with a stride of 0 repeats its elements, and only one of the copies may be written back.
        once = tuple(slice(None if stride else 1) for stride in node.strides)
        base.as_strided(node.shape, node.strides, node.offset)[once] = values[once]
        return undo(node.base, base, weight)
    if isinstance(node, Join):
        found = None
        pieces = values.split([part.shape[node.axis] for part in node.parts], node.axis)
        for part, piece in zip(node.parts, pieces, strict=True):
            found = _fill_nan(found, undo(part, piece, weight))
        return found
    if isinstance(node, Call) and _is_invertible(node):
        operand, *numbers = node.arguments
        return undo(operand, _INVERSES[node.operator](values, *numbers), weight)
    return None


def can_undo(node: Node) -> bool:
    """Tell whether `undo` can invert every operator of an expression."""
    return all(_is_invertible(call) for call in nodes_of(node) if isinstance(call, Call))


def _fill_nan(values: Tensor | None, others: Tensor | None) -> Tensor | None:
    """Return `values`, with `others` wherever it has NaN. None counts as all NaN."""
    if values is None:
        return others
    if others is None:
        return values
    return torch.where(values.isnan(), others, values)


def _is_invertible(call: Call) -> bool:
    return call.operator in _INVERSES and _is_elementwise(call)


def _is_elementwise(call: Call) -> bool:
    """Tell whether a call's first argument is a tensor, and all its others are numbers."""
    first, *others = call.arguments
    return isinstance(first, Node) and not call.keywords and all(isinstance(other, int | float) for other in others)


def _operator(name: str, overload: str) -> Any:
    return getattr(getattr(aten, name), overload)


class Symbolic(Tensor):
    """A tensor that has a shape and a dtype, and an expression in place of values.

    PyTorch sends every operator on it to `__torch_dispatch__`, which extends the expression. Weights are loaded only
    if the caller asks for plain values.
    """

    node: Node
    load: Load
    #: The tensor that this one is a view of, and the view, so that a write to this one changes that one too.
    viewed: tuple["Symbolic", View] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, node: Node, dtype: torch.dtype, load: Load) -> "Symbolic":
        tensor: Symbolic = Tensor._make_wrapper_subclass(cls, node.shape, dtype=dtype)
        tensor.node = node
        tensor.load = load
        tensor.viewed = None
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Symbolic{self.node.shape}"

    def numpy(self, **_: Any) -> "Symbolic":  # type: ignore[override]
        """Stay symbolic, since the converter calls this on every tensor that it is about to write."""
        return self

    def tolist(self) -> Any:
        """Load the values as nested lists."""
        return self.read().tolist()

    def read(self) -> Tensor:
        """Load the weights and compute the values."""
        return evaluate(self.node, self.load).to(self.dtype)

    def write(self, node: Node) -> None:
        """Replace the expression in place, here and in the tensor that this one is a view of."""
        self.node = node
        if self.viewed:
            base, view = self.viewed
            arguments = (base.node, node, list(view.shape), list(view.strides), view.offset)
            base.write(Call(base.node.shape, "as_strided_scatter.default", arguments, {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        in_place = func._schema.is_mutable
        first = args[0] if isinstance(args[0], cls) else next(arg for arg in tree_leaves(args) if isinstance(arg, cls))

        if name in ("clone", "_to_copy"):
            # A cast between floats is not recorded, since the file's own types are chosen later.
            dtype = kwargs.get("dtype") or first.dtype
            if dtype == first.dtype or (dtype.is_floating_point and first.is_floating_point()):
                return cls(first.node, dtype, first.load)
        if name in ("cat", "stack"):
            return cls(_join(name, *args, **kwargs), first.dtype, first.load)

        writes_to_real_tensor = in_place and args[0] is not first
        if func in _NEEDS_VALUES or writes_to_real_tensor:
            args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
            return func(*args, **kwargs)
        if func.is_view and func is not aten.view.dtype:
            meta_views = func(_meta(first), *args[1:], **kwargs)
            return tree_map_only(Tensor, first._view, meta_views)
        if in_place:
            out_of_place = _operator(name.removesuffix("_"), func._overloadname)
            first.write(out_of_place(*args, **kwargs).node)
            return first
        return _record_call(func, args, kwargs, first.load)

    def _view(self, like: Tensor) -> "Symbolic":
        """Return the view of this tensor that has the shape, strides and offset of the meta tensor `like`."""
        view = View(tuple(like.shape), self.node, like.stride(), int(like.storage_offset()))
        unchanged = like.shape == self.shape and like.is_contiguous()
        tensor = Symbolic(self.node if unchanged else view, self.dtype, self.load)
        tensor.viewed = (self, view)
        return tensor


def node_of(tensor: Tensor) -> Node:
    """Return a symbolic tensor's expression, or a real tensor as a constant."""
    return tensor.node if isinstance(tensor, Symbolic) else Constant(tuple(tensor.shape), tensor)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _record_call(func: Any, args: Any, kwargs: dict[str, Any], load: Load) -> Any:
    """Return an operator's results as symbolic tensors. A run on meta tensors gives their shapes and dtypes."""
    without_device = {key: value for key, value in kwargs.items() if key != "device"}
    meta_args, meta_kwargs = tree_map_only(Tensor, _meta, (args, without_device))
    meta_results = func(*meta_args, **meta_kwargs)

    operator = f"{func.overloadpacket.__name__}.{func._overloadname}"
    arguments, keywords = tree_map_only(Tensor, node_of, (args, kwargs))
    result_numbers = itertools.count()

    def symbolic(like: Tensor) -> Symbolic:
        call = Call(tuple(like.shape), operator, arguments, keywords, next(result_numbers))
        return Symbolic(call, like.dtype, load)

    return tree_map_only(Tensor, symbolic, meta_results)


def _join(operator: str, tensors: Sequence[Tensor], dim: int = 0) -> Node:
    """Return the expression for `torch.cat` or `torch.stack`."""
    if operator == "stack":
        if dim == 0 and (view := _stack_as_view([node_of(tensor) for tensor in tensors])):
            return view
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    shape = torch.cat([_meta(tensor) for tensor in tensors], dim).shape
    parts = tuple(node_of(tensor) for tensor in tensors if tensor.numel())
    return Join(tuple(shape), parts, dim % len(shape))


def _stack_as_view(nodes: list[Node]) -> View | None:
    """Return one view for a stack of evenly spaced views of one tensor, as experts are, or None for any other stack."""
    views = [node for node in nodes if isinstance(node, View)]
    if len(views) != len(nodes) or len(views) < 2:
        return None
    if len({(view.base, view.shape, view.strides) for view in views}) > 1:
        return None
    first = views[0]
    step = views[1].offset - first.offset
    if step <= 0 or any(view.offset != first.offset + index * step for index, view in enumerate(views)):
        return None
    return View((len(views), *first.shape), first.base, (step, *first.strides), first.offset)
