"""One pass over each row: read it, run a program on its values while they are in the cache, and write it.

A program is (instructions, targets, numbers, keeps). An instruction is a row of (code, start, stop).
"""

from typing import Any, TypeAlias

import numpy as np

from cellpipes._kernels import arithmetic
from cellpipes._kernels.gather import NOT_CANONICAL, OUT_OF_RANGE, check_row, copy, find_kept
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.packing import find_kept_in_packed, unpack_columns, unpack_values
from cellpipes._kernels.streaming import drain_row, finish_stores, prefetch, prefetch_line
from cellpipes._types import Array

Program: TypeAlias = tuple[Array, Array, Array, Array]

# Find the factor that brings the row's sum to the instruction's target. SCALE applies it.
SUM = 0
# The same, for a row that is dense by now: if the sum is NaN, its zeros become NaN too.
SUM_DENSE = 1
SCALE = 2
LOG1P = 3
BINARIZE = 4
# For sparse rows, `numbers[start:stop]` is each column's new number, and `keeps` says whether it has one.
# For dense rows, it is each new column's old number, or -1 for zeros.
SELECT = 5

# Long rows go through their last instructions in blocks of this many values, which stay in the fastest cache.
_BLOCK = 1024


@inner_loop
def _factor(values: Array, target: float) -> float:
    total = arithmetic.total(values)
    return target / total if total != 0 else 1.0


@inner_loop
def _compute(code: int, target: float, values: Array, factor: float) -> float:
    """Run an instruction other than SELECT, and return the row's factor."""
    if code <= SUM_DENSE:
        return _factor(values, target)
    if code == SCALE:
        arithmetic.scale(values, factor)
    elif code == LOG1P:
        arithmetic.log1p(values)
    else:
        arithmetic.binarize(values)
    return factor


@inner_loop
def _first_select(instructions: Array) -> tuple[int, int]:
    """Return the bounds of the first SELECT's tables, which are empty if there is none."""
    for step in range(len(instructions)):
        if instructions[step, 0] == SELECT:
            return instructions[step, 1], instructions[step, 2]
    return 0, 0


@inner_loop
def _run(program: Program, columns: Array, values: Array, found: Array, n_found: int) -> tuple[int, float]:
    """Return the number of entries that are left, and the value of the row's other columns.

    If there is a SELECT, `found` lists what the first one keeps, and `columns` holds nothing yet.
    """
    instructions, targets, numbers, keeps = program
    size, factor, background = values.size, 1.0, 0.0
    for step in range(len(instructions)):
        code, start, stop = instructions[step, 0], instructions[step, 1], instructions[step, 2]
        if code == SELECT:
            size = find_kept(columns[:size], keeps[start:stop], found) if n_found < 0 else n_found
            new_numbers, n_found = numbers[start:stop], -1
            for k in range(size):
                columns[k], values[k] = new_numbers[np.uint32(found[k])], values[np.uint32(found[k] >> 32)]
        else:
            factor = _compute(code, targets[step], values[:size], factor)
            if code == SUM_DENSE and factor != factor:
                background = factor
    return size, background


@inner_loop
def _fill(row: Array, value: float) -> None:
    for k in range(row.size):
        row[k] = value


@inner_loop
def _write_row(columns: Array, values: Array, may_repeat: bool, zeros: Array, row: Array) -> bool:
    """Write a dense row, by way of `zeros` unless that is empty. Tell whether a column came twice."""
    target = zeros if zeros.size else row
    if not zeros.size:
        _fill(row, 0.0)
    repeats: Any = False
    if may_repeat:
        for k in range(columns.size):
            repeats |= target[np.uint32(columns[k])] != 0
            target[np.uint32(columns[k])] = values[k]
    else:
        for k in range(columns.size):
            target[np.uint32(columns[k])] = values[k]
    if zeros.size:
        drain_row(zeros, row)
    return repeats  # type: ignore[no-any-return]


@loop
def transform_sparse_rows(
    starts: Array,
    sizes: Array,
    indices: Array,
    data: Array,
    gaps: Array | None,
    width: int,
    program: Program | None,
    any_order: bool,
    columns: Array,
    values: Array,
    found: Array,
    indptr: Array | None,
    dense: Array | None,
    zeros: Array,
) -> int:
    """Transform rows into CSR or into `dense`. Stop, and return flags, at a row that must be mended first.

    With `gaps`, the rows are packed, and `indices` and `data` are their words and escaped values.
    With `indptr`, `columns` and `values` take the result. Otherwise they need room for one row, as does
    `found`. `any_order` lets unsorted rows go to `dense`. If `zeros` is not empty, each row is built there
    and then written past the cache, which is faster for an output that is larger than the cache.
    """
    at = flags = n_found = 0
    selects = False
    if program is not None:
        first, last = _first_select(program[0])
        keeps, selects = program[3][first:last], last > first
    for i in range(starts.size):
        start, size, background, is_unsorted = starts[i], sizes[i], 0.0, False
        own_columns, own_values = columns[at : at + size], values[at : at + size]
        later = min(i + 2, starts.size - 1)
        if gaps is None:
            prefetch(indices, starts[later] * indices.itemsize, sizes[later] * indices.itemsize)
            prefetch(data, starts[later] * data.itemsize, sizes[later] * data.itemsize)
            flags = check_row(indices[start : start + size], width)
            is_unsorted = flags == NOT_CANONICAL
            if flags & OUT_OF_RANGE or (is_unsorted and not any_order):
                break
            flags = 0
            if program is None and dense is not None:  # With nothing to compute, no copy is needed.
                if _write_row(
                    indices[start : start + size], data[start : start + size], is_unsorted, zeros, dense[i]
                ):
                    flags = NOT_CANONICAL
                    break
                continue
            copy(data[start : start + size], own_values)
            if not selects:
                copy(indices[start : start + size], own_columns)
            elif program is not None:
                n_found = find_kept(indices[start : start + size], keeps, found)
        if gaps is not None:
            prefetch(indices, starts[later], sizes[later] * indices.itemsize)
            unpack_values(start, indices, gaps, data, own_values)
            if not selects:
                unpack_columns(start, indices, gaps, own_columns)
            elif program is not None:
                n_found = find_kept_in_packed(start, indices, gaps, keeps, own_columns, found)
        if program is not None:
            size, background = _run(program, own_columns, own_values, found, n_found)
        if indptr is not None:
            at += size
            indptr[i + 1] = at
        if dense is not None:
            if background != 0:
                _fill(dense[i], background)
            elif _write_row(own_columns[:size], own_values, is_unsorted, zeros, dense[i]):
                flags = NOT_CANONICAL
                break
    finish_stores()
    return flags


@loop
def transform_values(
    indptr: Array, data: Array, program: Program, spare: Array, past_cache: bool, out: Array
) -> None:
    """Run a program that has no SELECT on the rows of a flat array, whether they are sparse or dense.

    `spare` needs room for the longest row.
    """
    instructions, targets, _, _ = program
    first_step = int(instructions[0, 0] <= SUM_DENSE)
    sums_again = False
    for step in range(first_step, len(instructions)):
        sums_again |= instructions[step, 0] <= SUM_DENSE
    for i in range(indptr.size - 1):
        start, end = indptr[i], indptr[i + 1]
        factor = _factor(data[start:end], targets[0]) if first_step else 1.0
        while start < end:
            # Blocks end at multiples of their size, so that they fill whole lines of the output.
            stop = end if sums_again else min((start // _BLOCK + 1) * _BLOCK, end)
            block = spare[: stop - start] if past_cache else out[start:stop]
            copy(data[start:stop], block)
            for step in range(first_step, len(instructions)):
                factor = _compute(instructions[step, 0], targets[step], block, factor)
            if past_cache:
                drain_row(block, out[start:stop])
            start = stop
    finish_stores()


@inner_loop
def _take(sources: Array, values: Array, following: Array, out: Array) -> None:
    """Take columns, and start loading the same ones of the row that follows."""
    for k in range(sources.size):
        source = np.uint32(max(sources[k], 0))
        prefetch_line(np.int64(following.ctypes.data) + np.int64(source) * following.itemsize)
        out[k] = values[source]
        if sources[k] < 0:
            out[k] = 0


@loop
def transform_dense_rows(rows: Array, program: Program, spare: Array, out: Array) -> None:
    """Run a program that has a SELECT on dense rows. `spare` has two rows, as wide as any but the last."""
    instructions, targets, numbers, _ = program
    selects = 0
    for step in range(len(instructions)):
        selects += instructions[step, 0] == SELECT
    for i in range(len(rows)):
        # The last select writes into the output, and the ones before it take turns with the spare rows.
        left, factor, is_loaded = selects, 1.0, False
        values = spare[left % 2]
        for step in range(len(instructions)):
            code, start, stop = instructions[step, 0], instructions[step, 1], instructions[step, 2]
            if code == SELECT:
                left -= 1
                taken = spare[left % 2][: stop - start] if left else out[i]
                if is_loaded:
                    _take(numbers[start:stop], values, values, taken)
                else:
                    _take(numbers[start:stop], rows[i], rows[min(i + 1, len(rows) - 1)], taken)
                values, is_loaded = taken, True
            elif code <= SUM_DENSE and not is_loaded:
                factor = _factor(rows[i], targets[step])
            else:
                if not is_loaded:
                    values, is_loaded = values[: rows.shape[1]], True
                    copy(rows[i], values)
                factor = _compute(code, targets[step], values, factor)
