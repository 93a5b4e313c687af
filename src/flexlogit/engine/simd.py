"""The few machine-level operations that Numba does not offer."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 4
WIDE = 32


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


@intrinsic
def call(_typing: Any, _address: Any, given: Any) -> Any:
    """Run the routine at an address, which a double holds exactly. Arrays go as pointers."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else value
            for kind, value in zip(given, cgutils.unpack_tuple(builder, arguments[1]), strict=True)
        ]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in values]).as_pointer()
        builder.call(builder.inttoptr(builder.fptoui(arguments[0], ir.IntType(64)), kind), values)

    return types.void(types.float64, given), generate


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, of: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), of.as_pointer())


def _plus_multiple(builder: Any, total: Any, factor: Any, source: Any) -> Any:
    """total + factor * the vector at `source`."""
    spread = ir.Constant(total.type, ir.Undefined)
    for lane in range(total.type.count):
        spread = builder.insert_element(spread, factor, ir.IntType(32)(lane))
    term = builder.fmul(spread, builder.load(source, align=8), flags=["contract"])
    return builder.fadd(total, term, flags=["contract"])


@intrinsic
def add_scaled(_typing: Any, target: Any, _at: Any, _factor: Any, source: Any, _start: Any) -> Any:
    """target.flat[at : at + LANES] += factor * source.flat[start : start + LANES], unchecked."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.DoubleType(), LANES)
        into = _address(context, builder, target, arguments[0], arguments[1], vector)
        origin = _address(context, builder, source, arguments[3], arguments[4], vector)
        total = _plus_multiple(builder, builder.load(into, align=8), arguments[2], origin)
        builder.store(total, into, align=8)

    return types.void(target, types.int64, types.float64, source, types.int64), generate


@intrinsic
def add_outer(
    _typing: Any, target: Any, _at: Any, _stride: Any, left: Any, _i: Any, right: Any, _j: Any
) -> Any:
    """Add the outer product of LANES values from left.flat[i] and right.flat[j], unchecked."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        array, at, stride, rows, i, columns, j = arguments
        vector = ir.VectorType(ir.DoubleType(), LANES)
        origin, sums = _address(context, builder, right, columns, j, vector), []
        for lane in map(stride.type, range(LANES)):
            factor = _address(context, builder, left, rows, builder.add(i, lane), ir.DoubleType())
            start = builder.add(at, builder.mul(stride, lane))
            into = _address(context, builder, target, array, start, vector)
            old = builder.load(into, align=8)
            sums.append((_plus_multiple(builder, old, builder.load(factor), origin), into))
        for total, into in sums:  # Only now, or each store would force the factors to be read anew.
            builder.store(total, into, align=8)

    whole = types.int64
    return types.void(target, whole, whole, left, whole, right, whole), generate


@intrinsic
def add_rows(
    _typing: Any,
    target: Any,
    _row: Any,
    factors: Any,
    _start: Any,
    source: Any,
    _first: Any,
    _count: Any,
) -> Any:
    """target[row] += factors.flat[start : start + count] @ source[first : first + count].

    Unchecked. Target and source are taken as rows of WIDE values, and the sum stays in registers.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector, width = ir.VectorType(ir.DoubleType(), WIDE), ir.IntType(64)(WIDE)
        into, row, weights, start, rows, first, count = arguments
        into = _address(context, builder, target, into, builder.mul(row, width), vector)
        total = cgutils.alloca_once_value(builder, builder.load(into, align=8))
        with cgutils.for_range(builder, count) as loop:
            at = builder.add(start, loop.index)
            factor = builder.load(_address(context, builder, factors, weights, at, vector.element))
            at = builder.mul(builder.add(first, loop.index), width)
            origin = _address(context, builder, source, rows, at, vector)
            builder.store(_plus_multiple(builder, builder.load(total), factor, origin), total)
        builder.store(builder.load(total), into, align=8)

    whole = types.int64
    return types.void(target, whole, factors, whole, source, whole, whole), generate
