"""Calls of C functions from kernels.

A function whose address comes as an argument leaves its caller fit for the disk cache. It is also compiled
apart from that caller, so a new type of data costs one small function, and not each kernel that reads it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

memcpy = types.ExternalFunction("memcpy", types.uintp(types.int64, types.int64, types.int64))
memset = types.ExternalFunction("memset", types.uintp(types.int64, types.int32, types.int64))


def _call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at `address` with a tuple of integers and pointers, each in a register."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        words = [
            context.cast(builder, builder.extract_value(values[1], i), kind, types.int64)
            for i, kind in enumerate(arguments)
        ]
        function = ir.FunctionType(word, [word] * len(words))
        return builder.call(builder.inttoptr(values[0], function.as_pointer()), words)

    return types.int64(types.int64, arguments), generate


def _address(_: Any, array: Any) -> Any:
    """Return where an array starts, as a signed number. With an unsigned one, sums would be floats."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, ir.IntType(64))

    return types.int64(array), generate


def _pointer(_: Any, address: Any) -> Any:
    """Return a pointer to the bytes at `address`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), generate


def _as_array(_: Any, start: Any, count: Any) -> Any:
    """Do as `numba.carray`, which needs reference counts."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        itemsize = ir.IntType(64)(start.dtype.bitwidth // 8)
        layout = {"shape": [values[1]], "strides": [itemsize], "itemsize": itemsize}
        context.populate_array(array, data=values[0], meminfo=None, **layout)
        return array._getvalue()

    return types.Array(start.dtype, 1, "C")(start, types.int64), generate


as_array = intrinsic(_as_array)
pointer = intrinsic(_pointer)
call = intrinsic(_call)
address = intrinsic(_address)
