"""The primitives that the kernels are written in, as vector instructions for Numba.

Nothing is left to an auto-vectorizer, and no sum is reordered. `cuda.py` gives Triton the same primitives.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import StarArgTuple
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from bitwright.backend.matmul import has_instruction

#: One float32 for each of `LANES` rows.
Lanes: TypeAlias = Any
#: An address, counted in units of four bytes.
Pointer: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

#: A program on a GPU takes this many rows. Rows are padded to it everywhere, so that no result depends on `LANES`.
WARP = 32
#: A program on this processor takes this many rows. With narrower registers than AVX-512's, more than 16 would spill.
LANES = WARP if has_instruction("avx512_f") else 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)
_EXPONENT_BITS = 0x7F800000
_TAG_BITS = 0x7F


def inline(function: Function) -> Function:
    """Mark a function as part of a kernel, which Numba compiles into its callers."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)(function))


def with_addresses(args: Any) -> Any:
    """Return a kernel's arguments with each tensor replaced by its `Pointer`. The caller keeps the tensors alive."""
    fields = []
    for value, kind in zip(args, type(args).__annotations__.values(), strict=True):
        if isinstance(value, Tensor):
            assert value.is_contiguous()
            assert value.element_size() == 4
            fields.append(value.data_ptr() // 4)
        else:
            fields.append(kind(value))
    return type(args)(*fields)


# Numba's types for lanes


class _Vector(types.Type):
    """Numba's type for lanes of floats, or for the mask that a comparison gives."""


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS if kind == _LANES else _FLAGS)


_LANES = _Vector("lanes")
_MASK = _Vector("mask")


# Helpers that emit LLVM IR


def _broadcast(builder: Any, number: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, vector(ir.Undefined), _WORDS(None))


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Vector):
        return value
    return _broadcast(builder, context.cast(builder, value, kind, types.float32), _FLOATS)


def _masked_bits(builder: Any, x: Any, mask: int) -> Any:
    return builder.and_(builder.bitcast(x, _WORDS), _WORDS([mask] * LANES))


def _address(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.mul(pointer, pointer.type(4)), kind.as_pointer())


def _elementwise(build: Callable[..., Any], result: _Vector = _LANES) -> Any:
    """Make a primitive from `build(builder, *lanes)`. An argument that is a number stands for equal lanes."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed[0])
        kinds = signature.args[0]
        lanes = [_as_lanes(context, builder, value, kind) for value, kind in zip(values, kinds, strict=True)]
        return build(builder, *lanes)

    return intrinsic(lambda _typing, *kinds: (result(StarArgTuple.from_types(kinds)), generate))


def _llvm_function(name: str) -> Any:
    """Make a primitive from one of LLVM's functions of one float."""
    signature = ir.FunctionType(_FLOATS, [_FLOATS])

    def build(builder: Any, x: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, [x])

    return _elementwise(build)


def _overload_operators(operations: tuple[Any, ...], primitive: Any) -> None:
    """Have Python's binary operators call a primitive whenever an operand is lanes."""

    def choose_implementation(x, y):  # type: ignore[no-untyped-def]  # Numba compares the two signatures.
        if _LANES in (x, y):
            return lambda x, y: primitive(x, y)
        return None

    for operation in operations:
        overload(operation, jit_options={"forceinline": True})(choose_implementation)


def _emit_load(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.load(_address(builder, arguments[0], _FLOATS), align=4)


def _emit_store(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    builder.store(arguments[1], _address(builder, arguments[0], _FLOATS), align=4)
    return context.get_dummy_value()


def _emit_load_float(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.load(_address(builder, arguments[0], ir.FloatType()))


def _emit_load_int(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.sext(builder.load(_address(builder, arguments[0], ir.IntType(32))), ir.IntType(64))


def _emit_with_tag(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    number = _broadcast(builder, builder.trunc(arguments[1], ir.IntType(32)), _WORDS)
    return builder.bitcast(builder.or_(_masked_bits(builder, arguments[0], ~_TAG_BITS), number), _FLOATS)


# The primitives

#: `load(pointer)` and `store(pointer, lanes)` move `LANES` consecutive floats.
load: Any = intrinsic(lambda _typing, pointer: (_LANES(types.int64), _emit_load))
store: Any = intrinsic(lambda _typing, pointer, value: (types.none(types.int64, _LANES), _emit_store))
#: These load one float32 or one int32, which is the same for all rows.
load_float: Any = intrinsic(lambda _typing, pointer: (types.float32(types.int64), _emit_load_float))
load_int: Any = intrinsic(lambda _typing, pointer: (types.int64(types.int64), _emit_load_int))
#: `with_tag(lanes, number)` puts a number below 128 in the lowest bits of each float, and `read_tag` gives it back.
with_tag: Any = intrinsic(lambda _typing, value, number: (_LANES(_LANES, types.int64), _emit_with_tag))
read_tag = _elementwise(lambda builder, x: builder.sitofp(_masked_bits(builder, x, _TAG_BITS), _FLOATS))
#: `splat(number)` gives equal lanes.
splat = _elementwise(lambda _builder, x: x)
where = _elementwise(lambda builder, mask, x, y: builder.select(mask, x, y))
minimum = _elementwise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
maximum = _elementwise(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
absolute = _llvm_function("fabs")
#: `rint` rounds to the nearest integer, with ties to even.
rint = _llvm_function("rint")
#: `binade` gives the greatest power of two that is not above the magnitude.
binade = _elementwise(lambda builder, x: builder.bitcast(_masked_bits(builder, x, _EXPONENT_BITS), _FLOATS))

# The flag "contract" allows fused multiply-adds, and nothing else of fast math.
_add = _elementwise(lambda builder, x, y: builder.fadd(x, y, flags=["contract"]))
_subtract = _elementwise(lambda builder, x, y: builder.fsub(x, y, flags=["contract"]))
_multiply = _elementwise(lambda builder, x, y: builder.fmul(x, y, flags=["contract"]))
_divide = _elementwise(lambda builder, x, y: builder.fdiv(x, y))
_less = _elementwise(lambda builder, x, y: builder.fcmp_ordered("<", x, y), _MASK)
_greater = _elementwise(lambda builder, x, y: builder.fcmp_ordered(">", x, y), _MASK)

_overload_operators((operator.add, operator.iadd), _add)
_overload_operators((operator.sub, operator.isub), _subtract)
_overload_operators((operator.mul,), _multiply)
_overload_operators((operator.truediv,), _divide)
_overload_operators((operator.lt,), _less)
_overload_operators((operator.gt,), _greater)
