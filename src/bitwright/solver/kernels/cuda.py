"""Run the kernel on a GPU, a warp to each program: its own source, compiled by Triton with these primitives."""

import builtins
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from bitwright.solver.kernels import lanes
from bitwright.solver.kernels.lanes import Lanes, Pointer
from bitwright.solver.kernels.panel import settle_panel
from bitwright.solver.kernels.vectors import VectorWork, settle_vectors
from bitwright.solver.kernels.work import Work, addressed

LANES = tl.constexpr(lanes.WARP)

_DTYPES = {Pointer: tl.int64, int: tl.int32, float: tl.float32}
_FIELDS = tl.constexpr(tuple(_DTYPES[kind] for kind in Work.__annotations__.values()))
_VECTOR_FIELDS = tl.constexpr(tuple(_DTYPES[kind] for kind in VectorWork.__annotations__.values()))
_COUNT, _VECTOR_COUNT = tl.constexpr(len(Work._fields)), tl.constexpr(len(VectorWork._fields))


def _at(pointer: Pointer) -> Any:
    return (pointer * 4).to(tl.pointer_type(tl.float32))


def _load(pointer: Pointer) -> Lanes:
    return tl.load(_at(pointer) + tl.arange(0, LANES))


def _store(pointer: Pointer, value: Lanes) -> None:
    tl.store(_at(pointer) + tl.arange(0, LANES), value)


def _scalar(pointer: Pointer) -> Any:
    return tl.load(_at(pointer))


def _integer(pointer: Pointer) -> Any:
    return tl.load((pointer * 4).to(tl.pointer_type(tl.int32)))


def _tagged(x: Lanes, number: int) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & -128 | number).to(tl.float32, bitcast=True)


def _tag(x: Lanes) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & 127).to(tl.float32)


def _spread(x: float) -> Lanes:
    return tl.full((LANES,), x, tl.float32)


def _rint(x: Lanes) -> Lanes:
    return libdevice.rint(x)


def _binade(x: Lanes) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


def _program() -> int:
    """In 64 bits, as are the offsets that follow from it: above 46,340 columns, 32 would overflow."""
    return tl.program_id(0).to(tl.int64)  # type: ignore[no-any-return]


def _entry(table: Pointer, start: int, stop: int) -> None:
    fields: Any = ()
    for index in tl.static_range(_COUNT):
        fields += (tl.load(table + index).to(_FIELDS[index]),)
    settle_panel(Work(*fields), _program(), start, stop)


def _vector_entry(table: Pointer, start: int, stop: int) -> None:
    fields: Any = ()
    for index in tl.static_range(_VECTOR_COUNT):
        fields += (tl.load(table + index).to(_VECTOR_FIELDS[index]),)
    settle_vectors(VectorWork(*fields), _program(), start, stop)


_PRIMITIVES = {
    "LANES": lanes.WARP,
    "load": _load,
    "store": _store,
    "scalar": _scalar,
    "integer": _integer,
    "tagged": _tagged,
    "tag": _tag,
    "spread": _spread,
    "rint": _rint,
    "binade": _binade,
    "where": tl.where,
    "minimum": tl.minimum,
    "maximum": tl.maximum,
    "magnitude": tl.abs,
}


@cache
def _translated(function: Any, *varying: str) -> Any:
    """The same code, with each global that it names replaced by Triton's own."""
    # Triton looks up the names in annotations too, and accepts a module for them.
    scope = dict.fromkeys(function.__globals__, tl) | {"__name__": function.__module__, "__builtins__": builtins}
    for name in function.__globals__.keys() & function.__code__.co_names:
        value = _PRIMITIVES.get(name, function.__globals__[name])
        value = getattr(value, "py_func", value)
        if isinstance(value, FunctionType) and value.__module__.startswith(__package__):
            value = _translated(value)
        scope[name] = tl.constexpr(value) if isinstance(value, int) else value
    return triton.jit(FunctionType(function.__code__, scope), do_not_specialize=varying)


KERNELS = {Work: _translated(_entry, "start", "stop"), VectorWork: _translated(_vector_entry, "start", "stop")}


def launcher(work: Work | VectorWork, programs: int) -> Callable[[int, int], None]:
    """A function that runs `programs` over the columns from a start to a stop. `work` must outlive it."""
    device = work.W.device
    table = torch.tensor(addressed(work), dtype=torch.float64, device=device)  # it holds any address exactly

    def launch(start: int, stop: int) -> None:
        with torch.cuda.device(device):
            KERNELS[type(work)][(programs,)](table, start, stop, num_warps=1, enable_fp_fusion=True)

    return launch
