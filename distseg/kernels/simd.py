"""Fixed-width vectors for Numba kernels.

LLVM's loop vectoriser cannot keep a sum in registers across a loop whose length, the band count, is known only at
run time. These vectors can, and LLVM lowers them to the processor's instruction set: AVX-512, AVX2 or NEON.

An operator takes a vector on the left and a vector or a scalar on the right. A comparison returns a *mask*: a uint64
with one bit per lane. Integers are treated as unsigned. Floating-point operations may be fused or reordered, so
these vectors never decide a tie between centres.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

from distseg.kernels.numba_compat import get_element_pointer, has_cpu_feature
from distseg.kernels.vector_type import (
    INT32,
    Emitter,
    VectorType,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_mask,
    emit_shuffle,
    format_intrinsic_name,
)

type Vector = Any  # The annotation of a vector inside a kernel.

CACHE_LINE_BYTES = 64
COMPRESS_WIDTH = 8  # The lanes that `store_compressed` stores at a time.

# Numba's stubs count the typing context as an argument of the intrinsic, so its decorators are used untyped.
_extending: Any = extending
_types: Any = types
_intrinsic: Callable[[Callable[..., Any]], Any] = _extending.intrinsic
_literal_intrinsic: Callable[[Callable[..., Any]], Any] = _extending.intrinsic(prefer_literal=True)
_INT8 = ir.IntType(8)


@_literal_intrinsic
def load_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Load `lane_count` consecutive elements of a C-contiguous array, starting at the tuple `index`."""
    vector = VectorType(array.dtype, lane_count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = emit_address(context, builder, signature, arguments, context.get_value_type(vector))
        return builder.load(address, align=1)

    return (vector(array, index, lane_count), emit) if array.layout == "C" else None


@_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store `vector` in a C-contiguous array of the same dtype, starting at the tuple `index`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], emit_address(context, builder, signature, arguments, arguments[2].type), align=1)

    return (types.none(array, index, vector), emit) if array.layout == "C" and array.dtype == vector.dtype else None


@_literal_intrinsic
def gather_vector(_: Any, array: Any, index: Any, stride: Any, last_lane: Any, lane_count: Any) -> Any:
    """Load `lane_count` elements that lie `stride` apart. The lanes after `last_lane` repeat its element."""
    vector = VectorType(array.dtype, lane_count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = get_element_pointer(context, builder, signature, arguments)
        result = context.get_value_type(vector)(ir.Undefined)
        for lane in map(arguments[3].type, range(vector.lane_count)):
            result = builder.insert_element(result, builder.load(address), lane)
            step = builder.select(builder.icmp_signed("<", lane, arguments[3]), arguments[2], arguments[2].type(0))
            address = builder.gep(address, [step])
        return result

    return vector(array, index, types.intp, types.intp, lane_count), emit


@_literal_intrinsic
def prefetch_vector(_: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Start loading the cache lines that `load_vector` would read. The index may be out of bounds."""
    byte_count = lane_count.literal_value * array.dtype.bitwidth // 8

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = emit_address(context, builder, signature, arguments, _INT8)
        for offset in range(0, byte_count, CACHE_LINE_BYTES):
            line = builder.gep(address, [INT32(offset)])
            # The operands request a read, into every cache level, of data.
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    return types.none(array, index, lane_count), emit


@_literal_intrinsic
def fill_vector(_: Any, value: Any, lane_count: Any) -> Any:
    """Return a vector with `value` in each of `lane_count` lanes."""
    vector = VectorType(_types.unliteral(value), lane_count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return emit_broadcast(context, builder, arguments[0], value, vector)

    return vector(value, lane_count), emit


def _create_converter(source: VectorType, target: VectorType) -> Emitter:
    """LLVM's builder omits a conversion between equal types."""
    is_wider = target.dtype.bitwidth > source.dtype.bitwidth
    if source.is_float:
        operation = ("fpext" if is_wider else "fptrunc") if target.is_float else "fptoui"
    else:
        operation = "uitofp" if target.is_float else ("zext" if is_wider else "trunc")
    return lambda context, builder, _, arguments: getattr(builder, operation)(
        arguments[0], context.get_value_type(target)
    )


@_intrinsic
def convert_vector(_: Any, vector: Any, dtype: Any) -> Any:
    """Convert each lane to `dtype`."""
    target = VectorType(dtype.instance_type, vector.lane_count)
    return target(vector, dtype), _create_converter(vector, target)


def _count_lanes_per_word(dtype: Any) -> int:
    return max(1, 32 // int(dtype.bitwidth))


@_intrinsic
def convert_deinterleaved(_: Any, vector: Any) -> Any:
    """Convert to float32, with the lanes in the order that `compare_deinterleaved` undoes.

    Narrow integers are cut out of their 32-bit words by shifts, which is twice as fast as shuffling them in order.
    """
    target = VectorType(types.float32, vector.lane_count)
    part_count = _count_lanes_per_word(vector.dtype)
    width = vector.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word_type = ir.VectorType(INT32, vector.lane_count // part_count)
        words = builder.bitcast(arguments[0], word_type)
        parts = [
            builder.and_(builder.lshr(words, word_type(part * width)), word_type(2**width - 1))
            for part in range(part_count)
        ]
        while len(parts) > 1:
            length = 2 * parts[0].type.count
            parts = [
                emit_shuffle(builder, left, right, range(length))
                for left, right in zip(parts[::2], parts[1::2], strict=True)
            ]
        return builder.sitofp(parts[0], context.get_value_type(target))

    return target(vector), emit if part_count > 1 else _create_converter(vector, target)


@_intrinsic
def compare_deinterleaved(_: Any, left: Any, right: Any, array: Any) -> Any:
    """Return the mask of `left > right` in the lane order of `array`, for results of `convert_deinterleaved`."""
    part_count = _count_lanes_per_word(array.dtype)
    word_count = left.lane_count // part_count

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_greater = builder.fcmp_ordered(
            ">", arguments[0], emit_broadcast(context, builder, arguments[1], right, left)
        )
        words = builder.sext(is_greater, ir.VectorType(INT32, left.lane_count))
        lanes = builder.bitcast(words, ir.VectorType(ir.IntType(32 // part_count), left.lane_count * part_count))
        # Each lane is taken from its own position within a word, which makes the shuffle a blend.
        indices = [
            (part * word_count + word) * part_count + part for word in range(word_count) for part in range(part_count)
        ]
        blended = emit_shuffle(builder, lanes, lanes, indices)
        return emit_mask(builder, builder.icmp_signed("<", blended, blended.type(None)))

    return types.uint64(left, right, array), emit


@_intrinsic
def widen_vector(_: Any, vector: Any) -> Any:
    """Convert integers of up to 16 bits to uint32, and wider ones to uint64."""
    target = VectorType(types.uint32 if vector.dtype.bitwidth <= 16 else types.uint64, vector.lane_count)
    return target(vector), _create_converter(vector, target)


@_intrinsic
def select_lanes(_: Any, mask: Any, if_set: Any, if_clear: Any) -> Any:
    """Take each lane from `if_set` or `if_clear` by its bit in `mask`. One of the two may be a scalar."""
    vector = if_set if isinstance(if_set, VectorType) else if_clear

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.trunc(arguments[0], ir.IntType(vector.lane_count))
        return builder.select(
            builder.bitcast(bits, ir.VectorType(ir.IntType(1), vector.lane_count)),
            emit_broadcast(context, builder, arguments[1], if_set, vector),
            emit_broadcast(context, builder, arguments[2], if_clear, vector),
        )

    return vector(types.uint64, if_set, if_clear), emit


def _get_permutation_table(module: Any, shuffled_type: Any, elements_per_lane: int) -> Any:
    """Return a constant that holds, for each 8-bit mask, the shuffle that moves its set lanes to the front."""
    name = f"permutations.{shuffled_type.element}.{elements_per_lane}"
    if name not in module.globals:
        lanes = np.argsort(~np.arange(256)[:, None] >> np.arange(COMPRESS_WIDTH) & 1, kind="stable")
        indices = (lanes[..., None] * elements_per_lane + np.arange(elements_per_lane)).reshape(256, -1)
        rows = np.tile(indices, shuffled_type.count // indices.shape[1])
        data = bytearray(rows.astype(f"u{shuffled_type.element.width // 8}"))
        table = ir.GlobalVariable(module, ir.ArrayType(_INT8, len(data)), name)
        table.initializer = table.value_type(data)
        table.linkage = "linkonce_odr"
        table.global_constant = True
        table.align = 64
    return module.globals[name]


@_intrinsic
def store_compressed(_: Any, array: Any, index: Any, vector: Any, mask: Any) -> Any:
    """Store the integer lanes whose bit is set in `mask` consecutively, starting at the tuple `index`.

    Up to `COMPRESS_WIDTH` elements after them may be overwritten too.
    """
    width = vector.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = get_element_pointer(context, builder, signature, arguments)
        lanes, bits = arguments[2:]
        if not has_cpu_feature(context, "avx2"):
            bits = builder.trunc(bits, ir.IntType(vector.lane_count))
            bits = builder.bitcast(bits, ir.VectorType(ir.IntType(1), vector.lane_count))
            name = format_intrinsic_name("masked.compressstore", vector)
            emit_call(builder, name, ir.VoidType(), lanes, address, bits)
            return
        # LLVM expands its portable intrinsic to scalar code on AVX2, where a shuffle does 8 lanes at a time.
        element_type = INT32 if width == 32 else _INT8
        shuffled_type = ir.VectorType(element_type, 8 if width == 32 else 16)
        table = _get_permutation_table(builder.module, shuffled_type, width // element_type.width)
        for start in range(0, vector.lane_count, COMPRESS_WIDTH):
            byte = builder.and_(builder.lshr(bits, bits.type(start)), bits.type(255))
            indices = [start + lane % COMPRESS_WIDTH for lane in range(16 if width == 8 else 8)]
            source = emit_shuffle(builder, lanes, lanes, indices)
            permutation = builder.load(builder.gep(builder.bitcast(table, shuffled_type.as_pointer()), [byte]))
            name = "llvm.x86.avx2.permd" if width == 32 else "llvm.x86.ssse3.pshuf.b.128"
            result = emit_call(builder, name, shuffled_type, builder.bitcast(source, shuffled_type), permutation)
            if width == 8:
                result = emit_shuffle(builder, result, result, range(8))
            builder.store(result, builder.bitcast(address, result.type.as_pointer()), align=1)
            address = builder.gep(address, [builder.ctpop(byte)])

    return types.none(array, index, vector, types.uint64), emit


def _create_lanewise_function(operation: str) -> Any:
    def apply_operation(_: Any, vector: Any) -> Any:
        name = format_intrinsic_name(operation, vector)
        return vector(vector), lambda _, builder, __, values: emit_call(builder, name, values[0].type, values[0])

    return _intrinsic(apply_operation)


def _create_reduction(integer_operation: str, float_operation: str) -> Any:
    def reduce_lanes(_: Any, vector: Any) -> Any:
        operation = float_operation if vector.is_float else integer_operation
        name = format_intrinsic_name(f"vector.reduce.{operation}", vector)

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            element_type = arguments[0].type.element
            if operation == "fadd":
                return emit_call(builder, name, element_type, element_type(0), *arguments, fastmath=("reassoc",))
            return emit_call(builder, name, element_type, *arguments)

        return vector.dtype(vector), emit

    return _intrinsic(reduce_lanes)


compute_sqrt = _create_lanewise_function("sqrt")
compute_abs = _create_lanewise_function("fabs")
reduce_sum = _create_reduction("add", "fadd")
reduce_min = _create_reduction("umin", "fmin")
reduce_max = _create_reduction("umax", "fmax")


@_intrinsic
def count_set_lanes(_: Any, mask: Any) -> Any:
    """Count the set bits of `mask`."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


@_intrinsic
def find_first_lane(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be zero."""
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.cttz(arguments[0], ir.IntType(1)(1))


def apply_weights(vector: Vector, weights: Any, index: tuple[int, ...]) -> Vector:
    """Widen `vector` so that it can be summed, and multiply it by the weights at `index` unless `weights` is None."""
    raise TypeError("apply_weights can be called only from a kernel")


def _implement_apply_weights(vector: Any, weights: Any, index: Any) -> Any:
    lane_count = vector.lane_count
    if isinstance(weights, types.NoneType):
        return lambda vector, weights, index: widen_vector(vector)
    return lambda vector, weights, index: (
        convert_vector(vector, np.uint64) * widen_vector(load_vector(weights, index, lane_count))
    )


_extending.overload(apply_weights, jit_options={"forceinline": True}, strict=False)(_implement_apply_weights)


@_intrinsic
def get_lane(_: Any, vector: Any, lane: Any) -> Any:
    """Return the element in `lane`."""
    return vector.dtype(vector, types.intp), lambda _, builder, __, arguments: builder.extract_element(*arguments)


@_intrinsic
def get_item_size(_: Any, array: Any) -> Any:
    """Return the bytes of an element. Unlike `array.itemsize`, this is a constant to the compiler."""
    return types.int64(array), lambda *_: ir.IntType(64)(array.dtype.bitwidth // 8)


@_intrinsic
def expand_mask(_: Any, mask: Any, array: Any) -> Any:
    """Return 64 lanes of the integer dtype of `array`, with every bit set in the lanes that `mask` marks."""
    vector = VectorType(array.dtype, 64)
    width = vector.dtype.bitwidth

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = context.get_value_type(vector)
        words = builder.bitcast(arguments[0], ir.VectorType(vector_type.element, 64 // width))
        words = emit_shuffle(builder, words, words, [lane // width for lane in range(64)])
        bits = vector_type([1 << lane % width for lane in range(64)])
        return builder.sext(builder.icmp_unsigned("==", builder.and_(words, bits), bits), vector_type)

    return vector(types.uint64, array), emit


@_intrinsic
def fold_vector(_: Any, vector: Any) -> Any:
    """Add the 256-bit parts of an integer vector lane by lane, modulo the width of a lane."""
    result = VectorType(vector.dtype, min(vector.lane_count, 256 // vector.dtype.bitwidth))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        parts = [
            emit_shuffle(builder, arguments[0], arguments[0], range(start, start + result.lane_count))
            for start in range(0, vector.lane_count, result.lane_count)
        ]
        return reduce(builder.add, parts)

    return result(vector), emit
