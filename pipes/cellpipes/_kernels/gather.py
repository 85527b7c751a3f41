"""Copying sparse rows, checking their column numbers, and putting them in canonical form."""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from cellpipes._kernels.jit import c_function, inner_loop, loop
from cellpipes._kernels.native import address, as_array, call
from cellpipes._kernels.streaming import Definition, finish_stores, prefetch, stream
from cellpipes._types import Array, Bytes

# An array of any type, as a kernel that is compiled only once takes it: its bytes, the size of an item, and
# the address of a function that copies items to the kernel's own type.
Stored: TypeAlias = tuple[Bytes, int, int]

OUT_OF_RANGE = 1
NOT_CANONICAL = 2  # Some row's columns do not strictly increase.
# Few words of a row's marks have more bits set. A fixed count of steps spares a mispredicted branch for each.
_BITS_AT_ONCE = 8


@inner_loop
def check_row(columns: Array, width: int) -> int:
    """Return the flags of one row."""
    if columns.size == 0:
        return 0
    # No early exit, so that the loops are vectorised.
    irregular = False
    for k in range(columns.size - 1):
        irregular |= columns[k] >= columns[k + 1]
    # As unsigned, a negative number is too large: one comparison checks both ends.
    limit = np.uint64(width)
    outside = (np.uint64(columns[0]) >= limit) | (np.uint64(columns[-1]) >= limit)
    if irregular:
        for k in range(columns.size):
            outside |= np.uint64(columns[k]) >= limit
    return (OUT_OF_RANGE if outside else 0) | (NOT_CANONICAL if irregular else 0)


@loop
def check_columns(starts: Array, ends: Array, indices: Array, width: int) -> int:
    """Return the flags of these rows."""
    flags = 0
    for i in range(starts.size):
        flags |= check_row(indices[starts[i] : ends[i]], width)
    return flags


@loop
def lay_end_to_end(starts: Array, ends: Array, indptr: Array) -> bool:
    """Fill `indptr` for a compact copy of the rows, and return whether they already lie so."""
    in_place = True
    indptr[0] = 0
    for i in range(starts.size):
        in_place &= starts[i] == indptr[i] or starts[i] == ends[i]
        indptr[i + 1] = indptr[i] + ends[i] - starts[i]
    return in_place


@inner_loop
def copy(source: Array, target: Array) -> None:
    for k in range(min(source.size, target.size)):
        target[k] = source[k]


@c_function
def _copy_values(source: Any, target: Any, count: int) -> int:
    for k in range(count):
        target[k] = source[k]
    return 0


@c_function
def _copy_columns(source: Any, target: Any, count: int, width: int, n_copied: int) -> int:
    for k in range(n_copied):
        target[k] = source[k]
    return check_row(as_array(source, count), width)


def _as_bytes(array: Array) -> Bytes:
    view = np.ascontiguousarray(array).view(np.uint8)
    view.setflags(write=False)  # Some arrays are so already, and each kind would be a signature.
    return view


def stored_values(data: Array, wanted: np.dtype[Any]) -> Stored:
    """Return values for `load_values` to give in the type `wanted`."""
    kinds = [np.dtype(np.uint8) if each.kind == "b" else each for each in (data.dtype, wanted)]
    if data.dtype == wanted:
        kinds = [np.dtype(f"u{wanted.itemsize}")] * 2
    return _as_bytes(data), data.itemsize, _copy_values(*kinds, int)


def stored_columns(indices: Array, wanted: np.dtype[Any]) -> Stored:
    """Return column numbers for `load_columns` to give in the type `wanted`."""
    return _as_bytes(indices), indices.itemsize, _copy_columns(indices.dtype, wanted, int, int, int)


@inner_loop
def load_values(data: Stored, start: int, out: Array) -> None:
    """Fill `out` with the values from `start` on."""
    call(data[2], (address(data[0]) + start * data[1], address(out), out.size))


@inner_loop
def load_columns(indices: Stored, start: int, out: Array, width: int) -> int:
    """Fill `out` with the column numbers from `start` on, and return their flags."""
    source = address(indices[0]) + start * indices[1]
    return call(indices[2], (source, address(out), out.size, width, out.size))  # type: ignore[no-any-return]


@inner_loop
def prefetch_row(indices: Stored, data: Stored, start: int, size: int) -> None:
    prefetch(indices[0], start * indices[1], size * indices[1])
    prefetch(data[0], start * data[1], size * data[1])


def gather(
    starts: Array,
    ends: Array,
    indices: Array,
    data: Array,
    width: int,
    targets: Array,
    out_indices: Array,
    out_data: Array,
    past_cache: bool,
) -> int:
    """Copy row `i` to offset `targets[i]`, and return the rows' flags. `past_cache` needs equal types."""
    sources = stored_columns(indices, out_indices.dtype), stored_values(data, out_data.dtype)
    outs = out_indices.view(np.uint8), out_indices.itemsize, out_data.view(np.uint8), out_data.itemsize
    return _gather(starts, ends, *sources, width, targets, *outs, past_cache)


@loop
def _gather(
    starts: Array,
    ends: Array,
    indices: Stored,
    data: Stored,
    width: int,
    targets: Array,
    out_indices: Bytes,
    index_bytes: int,
    out_data: Bytes,
    value_bytes: int,
    past_cache: bool,
) -> int:
    flags = 0
    for i in range(starts.size):
        if i + 1 < starts.size:
            prefetch_row(indices, data, starts[i + 1], ends[i + 1] - starts[i + 1])
        size = ends[i] - starts[i]
        columns, values = address(indices[0]) + starts[i] * indices[1], address(data[0]) + starts[i] * data[1]
        to_columns = address(out_indices) + targets[i] * index_bytes
        to_values = address(out_data) + targets[i] * value_bytes
        if past_cache:
            stream(to_columns, columns, size * index_bytes, False)
            stream(to_values, values, size * value_bytes, False)
        else:
            call(data[2], (values, to_values, size))
        flags |= call(indices[2], (columns, to_columns, size, width, 0 if past_cache else size))
    finish_stores()
    return flags


@intrinsic  # type: ignore[untyped-decorator]
def _count_bits(typing_context: object, word: types.Integer) -> Definition:
    return word(word), lambda context, builder, signature, taken: builder.ctpop(*taken)


@inner_loop
def _list_marked(marks: Array, out: Array) -> int:
    """Write the places of the set bits in order, and clear them."""
    to, one = np.uint64(0), np.uint64(1)
    for word in range(len(marks)):
        left, first = marks[word], np.uint64(word * 64)
        marks[word], end = 0, to + _count_bits(left)
        if to + np.uint64(_BITS_AT_ONCE) <= np.uint64(len(out)):
            for _ in range(_BITS_AT_ONCE):  # The next word overwrites what is too much.
                out[to] = first + trailing_zeros(left)
                to += one
                left &= left - one
        while left:
            out[to] = first + trailing_zeros(left)
            to += one
            left &= left - one
        to = end
    return np.int64(to)  # type: ignore[return-value]


@inner_loop
def sum_by_marking(
    row: tuple[Array, Array], renamed: Array | None, marks: Array, sums: Array, out: tuple[Array, Array]
) -> int:
    """Sort a row of columns and values into `out`, which may be the row, and sum its repeats. Count the sums.

    `marks` has a bit for each column and `sums` a value. Both are zeros, and are left so. All of `out` may be
    written to.
    """
    (columns, values), (out_columns, out_values) = row, out
    for k in range(columns.size):
        column = np.uint64(columns[k])
        sums[column] += values[k]
        marks[column >> np.uint64(6)] |= np.uint64(1) << (column & np.uint64(63))
    size = _list_marked(marks, out_columns)
    for k in range(size):
        column = np.uint64(out_columns[k])
        out_values[k], sums[column] = sums[column], 0
        if renamed is not None:
            out_columns[k] = renamed[column]
    return size


@loop
def sort_and_sum(indptr: Array, indices: Array, data: Array, marks: Array, sums: Array) -> None:
    """Do `sum_by_marking` for each row, in place and in the values' type. Columns must be in range."""
    start = 0
    for i in range(1, indptr.size):
        to, end = indptr[i - 1], indptr[i]
        row, out = (indices[start:end], data[start:end]), (indices[to:end], data[to:end])
        indptr[i], start = to + sum_by_marking(row, None, marks, sums, out), end
