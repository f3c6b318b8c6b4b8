"""The kernel's primitives, as vector instructions. Nothing is left to an auto-vectorizer, and no sum is reordered."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types.containers import StarArgTuple
from numba.extending import intrinsic, models, overload, register_model

from bitwright.backend.matmul import has_instruction

#: One float32 for each of `LANES` rows.
Lanes: TypeAlias = Any
#: An address, counted in float32s.
Pointer: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

#: The rows of a program on a GPU. Rows come in multiples of it everywhere, so that no result depends on `LANES`.
WARP = 32
#: And on this processor. With narrower registers than AVX-512's, more than 16 would spill.
LANES = WARP if has_instruction("avx512_f") else 16

_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_EXPONENT, _TAG = 0x7F800000, 0x7F


class _Vector(types.Type):
    """Lanes of floats, or of the results of a comparison."""


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, _FLOATS if kind == _LANES else ir.VectorType(ir.IntType(1), LANES))


_LANES, _MASK = _Vector("lanes"), _Vector("mask")


def part(function: Function) -> Function:
    """A part of a kernel."""
    return cast(Function, numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)(function))


def _widened(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if isinstance(kind, _Vector):
        return value
    return _repeated(builder, context.cast(builder, value, kind, types.float32), _FLOATS)


def _repeated(builder: Any, number: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, vector(ir.Undefined), _WORDS(None))


def _elementwise(build: Callable[..., Any], result: _Vector = _LANES) -> Any:
    """A primitive whose arguments are lanes, or numbers that stand for equal lanes."""

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        arguments = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], strict=True)
        return build(builder, *(_widened(context, builder, *argument) for argument in arguments))

    return intrinsic(lambda _typing, *kinds: (result(StarArgTuple.from_types(kinds)), generate))


def _llvm(name: str) -> Callable[[Any, Any], Any]:
    kind, full_name = ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.{name}.v{LANES}f32"
    return lambda b, x: b.call(cgutils.get_or_insert_function(b.module, kind, full_name), [x])


def _operator(operations: tuple[Any, ...], primitive: Any) -> None:
    for operation in operations:
        overload(operation, jit_options={"forceinline": True})(
            lambda x, y: (lambda x, y: primitive(x, y)) if _LANES in (x, y) else None
        )


def _address(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.inttoptr(builder.mul(pointer, pointer.type(4)), kind.as_pointer())


def _load(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.load(_address(builder, arguments[0], _FLOATS), align=4)


def _store(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    builder.store(arguments[1], _address(builder, arguments[0], _FLOATS), align=4)
    return context.get_dummy_value()


def _scalar(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.load(_address(builder, arguments[0], ir.FloatType()))


def _integer(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    return builder.sext(builder.load(_address(builder, arguments[0], ir.IntType(32))), ir.IntType(64))


def _tagged(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    number = _repeated(builder, builder.trunc(arguments[1], ir.IntType(32)), _WORDS)
    return builder.bitcast(builder.or_(_bits(builder, arguments[0], ~_TAG), number), _FLOATS)


def _bits(builder: Any, x: Any, mask: int) -> Any:
    return builder.and_(builder.bitcast(x, _WORDS), _WORDS([mask] * LANES))


load: Any = intrinsic(lambda _typing, pointer: (_LANES(types.int64), _load))
store: Any = intrinsic(lambda _typing, pointer, value: (types.none(types.int64, _LANES), _store))
scalar: Any = intrinsic(lambda _typing, pointer: (types.float32(types.int64), _scalar))
integer: Any = intrinsic(lambda _typing, pointer: (types.int64(types.int64), _integer))
#: A value with a number below 128 in its lowest bits, and that number again.
tagged: Any = intrinsic(lambda _typing, value, number: (_LANES(_LANES, types.int64), _tagged))
tag = _elementwise(lambda b, x: b.sitofp(_bits(b, x, _TAG), _FLOATS))
spread = _elementwise(lambda _, x: x)
where = _elementwise(lambda b, mask, x, y: b.select(mask, x, y))
minimum = _elementwise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
maximum = _elementwise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
magnitude = _elementwise(_llvm("fabs"))
rint = _elementwise(_llvm("rint"))
#: The greatest power of two that is not above the magnitude.
binade = _elementwise(lambda b, x: b.bitcast(_bits(b, x, _EXPONENT), _FLOATS))

_operator((operator.add, operator.iadd), _elementwise(lambda b, x, y: b.fadd(x, y, flags=["contract"])))
_operator((operator.sub, operator.isub), _elementwise(lambda b, x, y: b.fsub(x, y, flags=["contract"])))
_operator((operator.mul,), _elementwise(lambda b, x, y: b.fmul(x, y, flags=["contract"])))
_operator((operator.truediv,), _elementwise(lambda b, x, y: b.fdiv(x, y)))
_operator((operator.lt,), _elementwise(lambda b, x, y: b.fcmp_ordered("<", x, y), _MASK))
_operator((operator.gt,), _elementwise(lambda b, x, y: b.fcmp_ordered(">", x, y), _MASK))
