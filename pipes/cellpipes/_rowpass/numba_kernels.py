"""The CPU's pass over each row: read it, run a program on its values while they are cached, and write it.

`instructions.py` describes programs and their tables.
"""

import numpy as np

from cellpipes._kernels.gather import NOT_CANONICAL, OUT_OF_RANGE, check_row, copy, find_kept
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import (
    drain_row,
    finish_stores,
    prefetch,
    prefetch_line,
    scratch_start,
    stream_row,
)
from cellpipes._packed.codec import find_kept_in_packed, unpack_columns, unpack_values
from cellpipes._rowpass.instructions import (
    GIVEN_TOTAL,
    LARGEST_FACTOR,
    MULTIPLY,
    PLAIN_SUMS,
    READ_COLUMNS,
    READ_TABLES,
    SELECT,
    STANDARDIZE,
    SUM_DENSE,
    SUM_ROW,
    Program,
    Tables,
    compute,
    compute_with_tables,
    copy_scaled,
    exceeds,
    factor_to_target,
    multiply_sparse,
)
from cellpipes._types import Array

# A flag beside those of `gather.py`: some result may be NaN, infinite or meaningless.
DOUBTFUL = 4
# Long rows go through their last instructions in blocks of this many values, which stay in the fastest cache.
_BLOCK = 1024
# Shorter ones for an output that is written past the cache, so that loading and storing overlap.
_STREAMED_BLOCK = 256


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


@loop
def transform_values(
    indptr: Array,
    data: Array,
    program: Program,
    tables: Tables | None,
    limit: float,
    spare: Array,
    past_cache: bool,
    out: Array,
) -> bool:
    """Run a program that has no SELECT on the rows of a flat array, whether they are sparse or dense.

    For a program with weights they must be dense. `spare` holds the longest row and a cache line.
    Return whether there is a doubt. Unless `limit` is 0, a result that exceeds it raises one.
    """
    instructions, targets, _, _ = program
    # A program that starts by finding a factor and applying it does that as it loads the values.
    opens_with_sum, has_doubt = instructions[0, 0] in PLAIN_SUMS, False
    opens_with_factor = opens_with_sum or instructions[0, 0] == GIVEN_TOTAL
    sums_again, size = False, _STREAMED_BLOCK if past_cache else _BLOCK
    for step in range(int(opens_with_factor), len(instructions)):
        sums_again |= instructions[step, 0] in SUM_ROW
    for i in range(indptr.size - 1):
        start, end, first_factor = indptr[i], indptr[i + 1], 1.0
        if opens_with_sum:
            first_factor, doubt = factor_to_target(data[start:end], targets[0])
            has_doubt |= doubt
        elif tables is not None and opens_with_factor:
            first_factor = compute_with_tables(program, 0, tables, i, 0, spare, 1.0)[0]
        scales_on_load = opens_with_factor and 1 / LARGEST_FACTOR < first_factor < LARGEST_FACTOR
        first_step = int(opens_with_factor) + int(scales_on_load)
        # A row that has been summed is in the cache already, so the row after it is the one to load.
        ahead = end - start if opens_with_sum else size
        while start < end:
            # Blocks end at multiples of their size, so that they fill whole lines of the output.
            stop = end if sums_again else min((start // size + 1) * size, end)
            block, factor = out[start:stop], first_factor
            if past_cache:
                block = spare[scratch_start(block, spare) :][: stop - start]
            copy_scaled(data[start:stop], block, factor if scales_on_load else 1.0)
            for step in range(first_step, len(instructions)):
                if instructions[step, 0] not in READ_TABLES:
                    factor, doubt = compute(instructions[step, 0], targets[step], block, factor)
                    has_doubt |= doubt
                elif tables is not None:
                    column = start - indptr[i]
                    factor, doubt = compute_with_tables(program, step, tables, i, column, block, factor)
                    has_doubt |= doubt
            if limit:
                has_doubt |= exceeds(block, limit)
            if past_cache:
                prefetch(data, (start + ahead) * data.itemsize, (stop - start) * data.itemsize)
                stream_row(block, out[start:stop])
            start = stop
    finish_stores()
    return has_doubt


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
def transform_dense_rows(
    rows: Array, program: Program, tables: Tables | None, limit: float, spare: Array, out: Array
) -> bool:
    """Run a program that has a SELECT on dense rows. `spare` has two rows, as wide as any but the last.

    Return whether there is a doubt, as `transform_values` does.
    """
    instructions, targets, numbers, _ = program
    selects, has_doubt, doubt = 0, False, False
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
            elif code in PLAIN_SUMS and not is_loaded:
                factor, doubt = factor_to_target(rows[i], targets[step])
            else:
                if not is_loaded:
                    values, is_loaded = values[: rows.shape[1]], True
                    copy(rows[i], values)
                if code not in READ_TABLES:
                    factor, doubt = compute(code, targets[step], values, factor)
                elif tables is not None:
                    factor, doubt = compute_with_tables(program, step, tables, i, 0, values, factor)
            has_doubt |= doubt
        if limit:
            has_doubt |= exceeds(out[i], limit)
    return has_doubt
