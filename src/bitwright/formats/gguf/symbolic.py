"""A tensor without values, which notes what is done to it as an expression."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from bitwright.formats.gguf.expressions import Call, Constant, Join, Node, View, evaluate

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
