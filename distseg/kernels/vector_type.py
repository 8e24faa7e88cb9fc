"""The Numba type of a SIMD vector, its operators, and the LLVM helpers that the intrinsics of `simd` share."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types

from distseg.kernels.numba_compat import get_element_pointer

type Emitter = Callable[..., Any]

_extending: Any = extending  # Numba's stubs do not describe its decorators.
INT32 = ir.IntType(32)


class VectorType(types.Type):
    """The Numba type of a vector of `lane_count` elements."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        self.is_float = isinstance(dtype, types.Float)
        super().__init__(f"Vector({dtype}, {lane_count})")


@_extending.register_model(VectorType)
class _VectorModel(_extending.models.PrimitiveModel):  # type: ignore[misc, unused-ignore]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element_type, vector.lane_count))


def emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: VectorType) -> Any:
    """Emit a vector with the scalar `value` in every lane. A vector is returned unchanged."""
    if isinstance(value_type, VectorType):
        return value
    undefined = context.get_value_type(vector)(ir.Undefined)
    first_lane = builder.insert_element(undefined, context.cast(builder, value, value_type, vector.dtype), INT32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(INT32, vector.lane_count)(None))


def emit_call(builder: Any, name: str, result_type: Any, *arguments: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments, fastmath=fastmath)


def emit_shuffle(builder: Any, left: Any, right: Any, indices: Sequence[int]) -> Any:
    """Emit the lanes at `indices` of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(indices))(list(indices)))


def emit_mask(builder: Any, conditions: Any) -> Any:
    """Emit the uint64 mask of a vector of conditions."""
    return builder.zext(builder.bitcast(conditions, ir.IntType(conditions.type.count)), ir.IntType(64))


def format_intrinsic_name(operation: str, vector: VectorType) -> str:
    """Return the name of the LLVM intrinsic that applies `operation` to `vector`."""
    return f"llvm.{operation}.v{vector.lane_count}{'f' if vector.is_float else 'i'}{vector.dtype.bitwidth}"


def emit_address(context: Any, builder: Any, signature: Any, arguments: Any, pointee_type: Any) -> Any:
    """Emit the address of `array[index]`, the first two arguments, as a pointer to `pointee_type`."""
    return builder.bitcast(get_element_pointer(context, builder, signature, arguments), pointee_type.as_pointer())


def _register_operator(function: Callable[..., Any], emit: Emitter, result_type: Any = None) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and (right == left or isinstance(right, types.Number)):
            return result_type or left
        return None

    def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, right_type = signature.args
        return emit(builder, vector, arguments[0], emit_broadcast(context, builder, arguments[1], right_type, vector))

    _extending.type_callable(function)(lambda _: infer_type)
    _extending.lower_builtin(function, VectorType, types.Any)(lower_call)


def _create_arithmetic(operation: str) -> Emitter:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        if vector.is_float:
            return getattr(builder, "f" + operation)(left, right, flags=("contract",))
        return getattr(builder, operation)(left, right)

    return emit


def _emit_comparison(builder: Any, vector: VectorType, symbol: str, left: Any, right: Any) -> Any:
    return (builder.fcmp_ordered if vector.is_float else builder.icmp_unsigned)(symbol, left, right)


def _create_mask_comparison(symbol: str) -> Emitter:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        return emit_mask(builder, _emit_comparison(builder, vector, symbol, left, right))

    return emit


def _create_extremum(symbol: str) -> Emitter:
    def emit(builder: Any, vector: VectorType, left: Any, right: Any) -> Any:
        return builder.select(_emit_comparison(builder, vector, symbol, left, right), left, right)

    return emit


_register_operator(operator.add, _create_arithmetic("add"))
_register_operator(operator.iadd, _create_arithmetic("add"))
_register_operator(operator.sub, _create_arithmetic("sub"))
_register_operator(operator.mul, _create_arithmetic("mul"))
_register_operator(operator.and_, _create_arithmetic("and_"))
_register_operator(operator.lshift, _create_arithmetic("shl"))
_register_operator(operator.rshift, _create_arithmetic("lshr"))
_register_operator(operator.gt, _create_mask_comparison(">"), types.uint64)
_register_operator(operator.lt, _create_mask_comparison("<"), types.uint64)
_register_operator(operator.eq, _create_mask_comparison("=="), types.uint64)
# If either operand is NaN, `min` and `max` return the right one.
_register_operator(min, _create_extremum("<"))
_register_operator(max, _create_extremum(">"))
