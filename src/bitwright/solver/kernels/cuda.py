"""Compile the kernels with Triton, and run them on a GPU with one warp for each program.

The source is the one that Numba compiles. `_translate` gives Triton each function with the primitives of `lanes.py`
replaced by the ones here.
"""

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
from bitwright.solver.kernels.codebook import CodebookArgs
from bitwright.solver.kernels.codebook import quantize_block as quantize_codebook_block
from bitwright.solver.kernels.lanes import Lanes, Pointer, with_addresses
from bitwright.solver.kernels.scalar import ScalarArgs, quantize_block

LANES = tl.constexpr(lanes.WARP)

_DTYPES = {Pointer: tl.int64, int: tl.int32, float: tl.float32}
_SCALAR_DTYPES = tl.constexpr(tuple(_DTYPES[kind] for kind in ScalarArgs.__annotations__.values()))
_SCALAR_COUNT = tl.constexpr(len(ScalarArgs._fields))
_CODEBOOK_DTYPES = tl.constexpr(tuple(_DTYPES[kind] for kind in CodebookArgs.__annotations__.values()))
_CODEBOOK_COUNT = tl.constexpr(len(CodebookArgs._fields))


def _float_pointer(pointer: Pointer) -> Any:
    return (pointer * 4).to(tl.pointer_type(tl.float32))


def _load(pointer: Pointer) -> Lanes:
    return tl.load(_float_pointer(pointer) + tl.arange(0, LANES))


def _store(pointer: Pointer, value: Lanes) -> None:
    tl.store(_float_pointer(pointer) + tl.arange(0, LANES), value)


def _load_float(pointer: Pointer) -> Any:
    return tl.load(_float_pointer(pointer))


def _load_int(pointer: Pointer) -> Any:
    return tl.load((pointer * 4).to(tl.pointer_type(tl.int32)))


def _with_tag(x: Lanes, number: int) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & -128 | number).to(tl.float32, bitcast=True)


def _read_tag(x: Lanes) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & 127).to(tl.float32)


def _splat(x: float) -> Lanes:
    return tl.full((LANES,), x, tl.float32)


def _rint(x: Lanes) -> Lanes:
    return libdevice.rint(x)


def _binade(x: Lanes) -> Lanes:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


#: What each name from `lanes.py` means in Triton.
_PRIMITIVES = {
    "LANES": lanes.WARP,
    "load": _load,
    "store": _store,
    "load_float": _load_float,
    "load_int": _load_int,
    "with_tag": _with_tag,
    "read_tag": _read_tag,
    "splat": _splat,
    "rint": _rint,
    "binade": _binade,
    "where": tl.where,
    "minimum": tl.minimum,
    "maximum": tl.maximum,
    "absolute": tl.abs,
}


def _program() -> int:
    """Return the program's number in 64 bits. In 32, the offsets made from it would overflow above 46,340 columns."""
    return tl.program_id(0).to(tl.int64)  # type: ignore[no-any-return]


def _run_scalar(table: Pointer, start: int, stop: int) -> None:
    """Read the arguments from a table of float64 values, and run the scalar kernel."""
    fields: Any = ()
    for index in tl.static_range(_SCALAR_COUNT):
        fields += (tl.load(table + index).to(_SCALAR_DTYPES[index]),)
    quantize_block(ScalarArgs(*fields), _program(), start, stop)


def _run_codebook(table: Pointer, start: int, stop: int) -> None:
    """Read the arguments from a table of float64 values, and run the codebook kernel."""
    fields: Any = ()
    for index in tl.static_range(_CODEBOOK_COUNT):
        fields += (tl.load(table + index).to(_CODEBOOK_DTYPES[index]),)
    quantize_codebook_block(CodebookArgs(*fields), _program(), start, stop)


@cache
def _translate(function: Any, *unspecialized: str) -> Any:
    """Return a function's code as a Triton function, with each global that it names translated too."""
    # Triton looks up the names in annotations too, and accepts a module for them.
    scope = dict.fromkeys(function.__globals__, tl) | {"__name__": function.__module__, "__builtins__": builtins}
    for name in function.__globals__.keys() & function.__code__.co_names:
        value = _PRIMITIVES.get(name, function.__globals__[name])
        value = getattr(value, "py_func", value)  # This unwraps what Numba has wrapped.
        if isinstance(value, FunctionType) and value.__module__.startswith(__package__):
            value = _translate(value)
        scope[name] = tl.constexpr(value) if isinstance(value, int | float) else value
    return triton.jit(FunctionType(function.__code__, scope), do_not_specialize=unspecialized)


KERNELS = {
    ScalarArgs: _translate(_run_scalar, "start", "stop"),
    CodebookArgs: _translate(_run_codebook, "start", "stop"),
}


def launcher(args: ScalarArgs | CodebookArgs, programs: int) -> Callable[[int, int], None]:
    """Return a function `launch(start, stop)` that runs `programs` over those columns. `args` must outlive it."""
    device = args.W.device
    table = torch.tensor(with_addresses(args), dtype=torch.float64, device=device)  # Float64 holds any address exactly.

    def launch(start: int, stop: int) -> None:
        with torch.cuda.device(device):
            KERNELS[type(args)][(programs,)](table, start, stop, num_warps=1, enable_fp_fusion=True)

    return launch
