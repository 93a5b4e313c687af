"""The few machine-level operations that Numba does not offer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LANES = 4


@intrinsic
def float_from_bits(_typing: Any, _bits: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.DoubleType())

    return types.float64(types.int64), generate


@intrinsic
def bits_of_float(_typing: Any, _value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(64))

    return types.int64(types.float64), generate


def scaled_adder(lanes: int) -> Any:
    """target.flat[at : at + lanes] += factor * source.flat[start : start + lanes], unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), lanes)

        def address(position: int) -> Any:
            array = context.make_array(signature.args[position])
            data = array(context, builder, arguments[position]).data
            element = builder.gep(data, [arguments[position + 1]])
            return builder.bitcast(element, vector.as_pointer())

        factor = ir.Constant(vector, ir.Undefined)
        for lane in range(lanes):
            factor = builder.insert_element(factor, arguments[2], ir.IntType(32)(lane))
        into = address(0)
        term = builder.fmul(factor, builder.load(address(3), align=8), flags=["contract"])
        total = builder.fadd(builder.load(into, align=8), term, flags=["contract"])
        builder.store(total, into, align=8)

    @intrinsic
    def add(_typing: Any, target: Any, _at: Any, _factor: Any, source: Any, _start: Any) -> Any:
        return types.void(target, types.int64, types.float64, source, types.int64), generate

    return add


add_scaled = scaled_adder(LANES)
