"""The microkernel of an int8 matrix product, for processors with AVX2 and nothing newer.

AVX2 multiplies bytes into 16-bit sums. oneDNN widens each sum immediately, which takes a second
multiplication. Here the caller guarantees that a whole group's sum fits in 16 bits, so it is
widened once. A partial sum may overflow: the total is still exact, modulo 2**16.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

GROUP_SIZE = 64  # input channels per 16-bit sum
TILE_ROWS = 6
TILE_COLUMNS = 16  # two vectors per row, so a tile takes 12 of the 16 registers
ACCUMULATORS = list(product(range(TILE_ROWS), (0, 8)))  # each one's row and first column

INT8X32, INT16X16, INT32X8 = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))
FLOAT32X8 = ir.VectorType(ir.FloatType(), 8)
INDEX = ir.IntType(64)


def is_avx2_only() -> bool:
    """Return True if Numba's target has AVX2, but neither VNNI nor AVX-512, which oneDNN uses."""
    features = set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))
    return features & {"+avx2", "+avxvnni", "+avx512f"} == {"+avx2"}


@intrinsic
def multiply_tile(typing_context: Any, *array_types: Any) -> Any:
    """Compute one tile of ``(inputs - ZERO_POINT) @ weights * weight_scales * scales + bias``.

    The arguments are inputs, scales, weights, initial_sums, weight_scales, bias and out.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        inputs, scales, weights, initial_sums, weight_scales, bias, out = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(
                array_types, cgutils.unpack_tuple(builder, arguments[0]), strict=True
            )
        )

        def get_pointer(array: Any, value_type: Any, *indices: Any) -> Any:
            pointer = array.data
            for axis, index in enumerate(indices):
                stride = builder.extract_value(array.strides, axis)
                offset = builder.mul(INDEX(index) if isinstance(index, int) else index, stride)
                pointer = cgutils.pointer_add(builder, pointer, offset)
            return builder.bitcast(pointer, value_type.as_pointer())

        def load_value(*location: Any) -> Any:
            return builder.load(get_pointer(*location), align=1)

        def broadcast_scalar(value: Any) -> Any:
            vector = builder.insert_element(ir.VectorType(value.type, 8)(None), value, INDEX(0))
            return builder.shuffle_vector(vector, vector, INT32X8(None))

        def add_products(accumulator: Any, suffix: str, *factors: Any) -> None:
            """Multiply ``factors`` by lane, and add each pair of products to one wider lane."""
            total = builder.load(accumulator)
            function_type = ir.FunctionType(total.type, [factor.type for factor in factors])
            name = f"llvm.x86.avx2.pmadd.{suffix}"
            multiply_add = cgutils.get_or_insert_function(builder.module, function_type, name)
            builder.store(builder.add(total, builder.call(multiply_add, factors)), accumulator)

        totals = [cgutils.alloca_once_value(builder, INT32X8(None)) for _ in ACCUMULATORS]
        with cgutils.for_range(builder, builder.extract_value(weights.shape, 0)) as (group, *_):
            group_sums = [
                cgutils.alloca_once_value(
                    builder, load_value(initial_sums, INT16X16, group, column)
                )
                for _, column in ACCUMULATORS
            ]
            with cgutils.for_range(builder, INDEX(GROUP_SIZE // 4)) as (word, *_):
                for group_sum, (row, column) in zip(group_sums, ACCUMULATORS, strict=True):
                    x = broadcast_scalar(load_value(inputs, INT32X8.element, row, group, word))
                    w = load_value(weights, INT8X32, group, word, column)
                    add_products(group_sum, "ub.sw", builder.bitcast(x, INT8X32), w)
            for total, group_sum in zip(totals, group_sums, strict=True):
                add_products(total, "wd", builder.load(group_sum), INT16X16([1] * 16))
        for total, (row, column) in zip(totals, ACCUMULATORS, strict=True):
            y = builder.sitofp(builder.load(total), FLOAT32X8)
            y = builder.fmul(y, load_value(weight_scales, FLOAT32X8, column))
            y = builder.fmul(y, broadcast_scalar(load_value(scales, FLOAT32X8.element, row)))
            y = builder.fadd(y, load_value(bias, FLOAT32X8, column))
            builder.store(y, get_pointer(out, FLOAT32X8, row, column), align=1)

    return types.void(types.StarArgTuple(array_types)), generate_code
