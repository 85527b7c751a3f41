"""One pass over each sparse row: read it, run a program on its values while they are cached, and write it.

`instructions.py` describes programs and their tables.
"""

import numpy as np

from cellpipes._kernels.arithmetic import exceeds, multiply_sparse
from cellpipes._kernels.gather import NOT_CANONICAL, OUT_OF_RANGE, check_row, copy, find_kept
from cellpipes._kernels.instructions import (
    MULTIPLY,
    READ_COLUMNS,
    READ_TABLES,
    SELECT,
    STANDARDIZE,
    SUM_DENSE,
    Program,
    Tables,
    compute,
    compute_with_tables,
)
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.packing import find_kept_in_packed, unpack_columns, unpack_values
from cellpipes._kernels.streaming import drain_row, finish_stores, prefetch, scratch_start
from cellpipes._types import Array

# A flag beside those of `gather.py`: some result may be NaN, infinite or meaningless.
DOUBTFUL = 4


@inner_loop
def _first_select(instructions: Array) -> tuple[int, int]:
    """Return the bounds of the first SELECT's tables, unless an instruction before it needs the columns."""
    for step in range(len(instructions)):
        if instructions[step, 0] in READ_COLUMNS:
            break
        if instructions[step, 0] == SELECT:
            return instructions[step, 1], instructions[step, 2]
    return 0, 0


@inner_loop
def _run(
    program: Program,
    tables: Tables | None,
    row: int,
    columns: Array,
    values: Array,
    found: Array,
    n_found: int,
) -> tuple[int, float, bool]:
    """Return the number of entries that are left, the value of the row's other columns, and any doubt.

    Unless `n_found` is -1, `found` lists what the first SELECT keeps, and `columns` holds nothing yet.
    """
    instructions, targets, numbers, keeps = program
    size, factor, background, has_doubt = values.size, 1.0, 0.0, False
    for step in range(len(instructions)):
        code, start, stop = instructions[step, 0], instructions[step, 1], instructions[step, 2]
        if code == SELECT:
            size = find_kept(columns[:size], keeps[start:stop], found) if n_found < 0 else n_found
            new_numbers, n_found = numbers[start:stop], -1
            for k in range(size):
                columns[k], values[k] = new_numbers[np.uint32(found[k])], values[np.uint32(found[k] >> 32)]
        elif code not in READ_TABLES:
            factor, doubt = compute(code, targets[step], values[:size], factor)
            has_doubt |= doubt
            if code == SUM_DENSE and factor != factor:
                background = factor
        elif tables is not None:
            if code == MULTIPLY:
                multiply_sparse(columns, values[:size], tables[1][start:stop])
            elif code != STANDARDIZE:  # That one waits for the dense row.
                factor, doubt = compute_with_tables(program, step, tables, row, 0, values[:size], factor)
                has_doubt |= doubt
    return size, background, has_doubt


@inner_loop
def _fill(row: Array, value: float) -> None:
    for k in range(row.size):
        row[k] = value


@inner_loop
def _scatter(columns: Array, values: Array, may_repeat: bool, row: Array) -> bool:
    """Write values into a row of zeros. Return whether a column came twice."""
    repeats = False
    if may_repeat:
        for k in range(columns.size):
            repeats |= row[np.uint32(columns[k])] != 0
            row[np.uint32(columns[k])] = values[k]
    else:
        for k in range(columns.size):
            row[np.uint32(columns[k])] = values[k]
    return repeats


@loop
def transform_sparse_rows(
    starts: Array,
    sizes: Array,
    indices: Array,
    data: Array,
    gaps: Array | None,
    width: int,
    program: Program | None,
    tables: Tables | None,
    limit: float,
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
    It holds a row and a cache line. Unless `limit` is 0, a result that exceeds it is DOUBTFUL.
    """
    at, flags, n_found, selects, has_doubt = 0, 0, -1, False, False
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
            if program is not None or dense is None:  # With nothing to compute, no copy is needed.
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
            size, background, doubt = _run(program, tables, i, own_columns, own_values, found, n_found)
            has_doubt |= doubt
        if limit and not has_doubt:
            if program is None and gaps is None:
                has_doubt = exceeds(data[start : start + size], limit)
            else:
                has_doubt = exceeds(own_values[:size], limit)
        if indptr is not None:
            at += size
            indptr[i + 1] = at
        if dense is not None:
            row = zeros[scratch_start(dense[i], zeros) :][: dense.shape[1]] if zeros.size else dense[i]
            if background != 0 or not zeros.size:
                _fill(row, background)
            if program is None and gaps is None:
                repeats = _scatter(
                    indices[start : start + size], data[start : start + size], is_unsorted, row
                )
            else:
                repeats = background == 0 and _scatter(own_columns[:size], own_values, is_unsorted, row)
            if tables is not None and program is not None and program[0][-1, 0] == STANDARDIZE:
                has_doubt |= compute_with_tables(program, len(program[0]) - 1, tables, i, 0, row, 1.0)[1]
            if zeros.size:
                drain_row(row, dense[i])
            if repeats:
                flags = NOT_CANONICAL
                break
    finish_stores()
    return flags or DOUBTFUL * has_doubt
