"""A tensor without values, which notes what is done to it as an expression."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Node:
    """Each stands for a contiguous tensor."""

    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Leaf(Node):
    weight: str


@dataclass(frozen=True, eq=False)
class Constant(Node):
    values: Tensor


@dataclass(frozen=True, eq=False)
class View(Node):
    """Any slice, transposition or reshaping."""

    base: Node
    strides: tuple[int, ...]
    offset: int


@dataclass(frozen=True, eq=False)
class Join(Node):
    parts: tuple[Node, ...]
    axis: int


@dataclass(frozen=True, eq=False)
class Call(Node):
    """An ATen operator, such as `add.Tensor`, and which of its results."""

    operator: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: int = 0


class ComputedError(Exception):
    """The elements are more than scaled copies of weights."""


class Origins(NamedTuple):
    """Per element: the number of its weight, or -1 for a zero; its flat index there; and what it is multiplied by."""

    weights: Indices
    indices: Indices
    factors: NDArray[np.float64]


_INVERSES: dict[str, Callable[..., Tensor]] = {
    "add.Tensor": torch.sub,
    "sub.Tensor": torch.add,
    "mul.Tensor": torch.div,
    "div.Tensor": torch.mul,
    "neg.default": torch.neg,
    "exp.default": torch.log,
}


def nodes_of(node: Node) -> Iterator[Node]:
    """The node and all below it, each once."""
    seen, waiting = set[Node](), [node]
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        yield node
        if isinstance(node, View):
            waiting.append(node.base)
        elif isinstance(node, Join):
            waiting += node.parts[::-1]
        elif isinstance(node, Call):
            waiting += [own for own in tree_leaves((node.arguments, node.keywords)) if isinstance(own, Node)]


def weights_of(node: Node) -> list[str]:
    return list(dict.fromkeys(own.weight for own in nodes_of(node) if isinstance(own, Leaf)))


def evaluate(node: Node, load: Callable[[str], Tensor]) -> Tensor:
    """Rearranging keeps a weight's dtype. Arithmetic is done in float32."""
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

    def operand(own: Node) -> Tensor:
        values = evaluate(own, load)
        return values.to(torch.float32 if values.is_floating_point() else values.dtype, copy=True).contiguous()

    arguments, keywords = tree_map_only(Node, operand, (node.arguments, node.keywords))
    name, overload = node.operator.split(".")
    result: Tensor = tree_leaves(getattr(getattr(torch.ops.aten, name), overload)(*arguments, **keywords))[node.result]
    return result


def locate(node: Node, indices: Indices, weights: list[str]) -> Origins:
    """Where the elements at some flat indices come from. The cost follows their count, not the tensor's size."""
    if isinstance(node, Leaf):
        return Origins(np.full_like(indices, weights.index(node.weight)), indices, np.ones(len(indices)))
    if isinstance(node, Constant) and not node.values.any():
        return Origins(np.full_like(indices, -1), indices, np.ones(len(indices)))
    if isinstance(node, View):
        places = np.unravel_index(indices, node.shape or (1,))
        steps = (place * stride for place, stride in zip(places, node.strides or (0,), strict=True))
        return locate(node.base, sum(steps, np.full_like(indices, node.offset)), weights)
    if isinstance(node, Join):
        found = Origins(np.empty_like(indices), np.empty_like(indices), np.empty(len(indices)))
        inner, first = math.prod(node.shape[node.axis + 1 :]), 0
        outer, within = np.divmod(indices, node.shape[node.axis] * inner)
        for part in node.parts:
            size = part.shape[node.axis] * inner
            if (own := (first <= within) & (within < first + size)).any():
                origins = locate(part, outer[own] * size + within[own] - first, weights)
                found.weights[own], found.indices[own], found.factors[own] = origins
            first += size
        return found
    if isinstance(node, Call) and node.operator in ("mul.Tensor", "div.Tensor") and _elementwise(node):
        origins, factor = locate(node.arguments[0], indices, weights), node.arguments[1]
        return origins._replace(factors=origins.factors * (factor if node.operator == "mul.Tensor" else 1 / factor))
    raise ComputedError


def undo(node: Node, values: Tensor, weight: str) -> Tensor | None:
    """What a node's float32 `values` tell of one weight, with NaN where they tell nothing."""
    if isinstance(node, Leaf):
        return values if node.weight == weight else None
    if isinstance(node, View):
        base = torch.full(node.base.shape, torch.nan)
        once = tuple(slice(None if stride else 1) for stride in node.strides)
        base.as_strided(node.shape, node.strides, node.offset)[once] = values[once]
        return undo(node.base, base, weight)
    if isinstance(node, Join):
        found, pieces = None, values.split([part.shape[node.axis] for part in node.parts], node.axis)
        for part, piece in zip(node.parts, pieces, strict=True):
            found = filled(found, undo(part, piece, weight))
        return found
    if isinstance(node, Call) and node.operator in _INVERSES and _elementwise(node):
        return undo(node.arguments[0], _INVERSES[node.operator](values, *node.arguments[1:]), weight)
    return None


def can_undo(node: Node) -> bool:
    return all(own.operator in _INVERSES and _elementwise(own) for own in nodes_of(node) if isinstance(own, Call))


def filled(values: Tensor | None, others: Tensor | None) -> Tensor | None:
    """With `others` wherever `values` has NaN."""
    if values is None or others is None:
        return others if values is None else values
    return torch.where(values.isnan(), others, values)


def _elementwise(call: Call) -> bool:
    """Whether it has one tensor for an argument, and otherwise numbers."""
    first, *others = call.arguments
    return isinstance(first, Node) and not call.keywords and all(isinstance(own, int | float) for own in others)


aten = torch.ops.aten
Load = Callable[[str], Tensor]

#: These give plain values, so they read the weights.
_READING = (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default, aten.nonzero.default)


class Symbolic(Tensor):
    node: Node
    load: Load
    #: What it is a view of, and how, so that writing to it changes that too.
    viewed: tuple["Symbolic", View] | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, node: Node, dtype: torch.dtype, load: Load) -> "Symbolic":
        tensor: Symbolic = Tensor._make_wrapper_subclass(cls, node.shape, dtype=dtype)
        tensor.node, tensor.load, tensor.viewed = node, load, None
        return tensor

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Symbolic{self.node.shape}"

    def numpy(self, **_: Any) -> "Symbolic":  # type: ignore[override]
        return self

    def tolist(self) -> Any:
        return self.read().tolist()

    def read(self) -> Tensor:
        return evaluate(self.node, self.load).to(self.dtype)

    def write(self, node: Node) -> None:
        self.node = node
        if self.viewed:
            base, view = self.viewed
            arguments = base.node, node, list(view.shape), list(view.strides), view.offset
            base.write(Call(base.node.shape, "as_strided_scatter.default", arguments, {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        first = args[0] if isinstance(args[0], cls) else next(t for t in tree_leaves(args) if isinstance(t, cls))
        if name in ("clone", "_to_copy"):
            dtype = kwargs.get("dtype") or first.dtype
            if dtype == first.dtype or (dtype.is_floating_point and first.is_floating_point()):
                return cls(first.node, dtype, first.load)
        if name in ("cat", "stack"):
            return cls(_joined(name, *args, **kwargs), first.dtype, first.load)
        if func in _READING or (func._schema.is_mutable and args[0] is not first):
            args, kwargs = tree_map_only(cls, cls.read, (args, kwargs))
            return func(*args, **kwargs)
        if func.is_view and func is not aten.view.dtype:
            return tree_map_only(Tensor, first._view, func(_meta(first), *args[1:], **kwargs))
        if func._schema.is_mutable:
            first.write(getattr(getattr(aten, name.removesuffix("_")), func._overloadname)(*args, **kwargs).node)
            return first
        shaping = tree_map_only(Tensor, _meta, (args, {key: own for key, own in kwargs.items() if key != "device"}))
        results, nodes = func(*shaping[0], **shaping[1]), tree_map_only(Tensor, node_of, (args, kwargs))
        places = iter(range(len(tree_leaves(results))))

        def result(like: Tensor) -> Symbolic:
            call = Call(tuple(like.shape), f"{name}.{func._overloadname}", nodes[0], nodes[1], next(places))
            return cls(call, like.dtype, first.load)

        return tree_map_only(Tensor, result, results)

    def _view(self, like: Tensor) -> "Symbolic":
        view = View(tuple(like.shape), self.node, like.stride(), int(like.storage_offset()))
        unchanged = like.shape == self.shape and like.is_contiguous()
        tensor = Symbolic(self.node if unchanged else view, self.dtype, self.load)
        tensor.viewed = self, view
        return tensor


def node_of(tensor: Tensor) -> Node:
    return tensor.node if isinstance(tensor, Symbolic) else Constant(tuple(tensor.shape), tensor)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _joined(name: str, tensors: Sequence[Tensor], dim: int = 0) -> Node:
    if name == "stack":
        if dim == 0 and (whole := _restacked([node_of(tensor) for tensor in tensors])):
            return whole
        tensors = [tensor.unsqueeze(dim) for tensor in tensors]
    shape = torch.cat([_meta(tensor) for tensor in tensors], dim).shape
    return Join(tuple(shape), tuple(node_of(tensor) for tensor in tensors if tensor.numel()), dim % len(shape))


def _restacked(nodes: list[Node]) -> View | None:
    """Evenly spaced views of one tensor, as experts are, make one view again."""
    views = [node for node in nodes if isinstance(node, View)]
    if len(views) != len(nodes) or len(views) < 2 or len({(v.base, v.shape, v.strides) for v in views}) > 1:
        return None
    first, step = views[0], views[1].offset - views[0].offset
    even = step > 0 and all(view.offset == first.offset + index * step for index, view in enumerate(views))
    return View((len(views), *first.shape), first.base, (step, *first.strides), first.offset) if even else None
