"""The CPU's pass over each row: read it, run a program on its values while they are cached, and write it.

`instructions.py` describes programs and their tables.
"""

import functools

import numpy as np

from cellpipes._kernels.gather import (
    NOT_CANONICAL,
    OUT_OF_RANGE,
    Stored,
    copy,
    load_columns,
    load_values,
    prefetch_row,
)
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.native import address, memcpy, memset
from cellpipes._kernels.streaming import finish_stores, prefetch, prefetch_line, scratch_start, stream
from cellpipes._packed.codec import unpack_row
from cellpipes._rowpass.instructions import (
    GIVEN_TOTAL,
    LARGEST_FACTOR,
    LOG1P,
    MULTIPLY,
    PLAIN_SUMS,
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
    factor_from_total,
    factor_to_target,
    multiply_sparse,
    row_sum,
)
from cellpipes._types import Array

# A flag beside those of `gather.py`: some result may be NaN, infinite or meaningless.
DOUBTFUL = 4
# Long rows go through their last instructions in blocks of this many values, which stay in the fastest cache.
_BLOCK = 1024
# Shorter ones for an output that is written past the cache, so that loading and storing overlap.
_STREAMED_BLOCK = 256
# Logarithms are taken of a multiple of this many values. The few that would be left over after the last
# whole vector are taken one by one, and in a short row they cost more than all the others.
PADDING = 16


@inner_loop
def _select(columns: Array, values: Array, keeps: Array, new_numbers: Array, places: Array) -> int:
    """Move the selected entries to the front, with their new columns. Return how many they are."""
    count = np.uint64(0)
    for k in range(columns.size):
        # Always writing, and then perhaps advancing, avoids a branch that cannot be predicted. `keeps` has
        # one byte a column, and so stays in a faster cache than the table of new numbers would.
        places[count] = k
        count += keeps[np.uint32(columns[k])]
    for k in range(np.int64(count)):
        place = np.uint32(places[k])
        columns[k], values[k] = new_numbers[np.uint32(columns[place])], values[place]
    return np.int64(count)  # type: ignore[return-value]


@functools.partial(inner_loop, forceinline=True)
def _run(
    program: Program, tables: Tables | None, row: int, size: int, columns: Array, values: Array, places: Array
) -> tuple[int, float, bool]:
    """Return the number of entries that are left, the value of the row's other columns, and any doubt."""
    instructions, targets, numbers, keeps = program
    factor, background, has_doubt = 1.0, 0.0, False
    for step in range(len(instructions)):
        code, start, stop = instructions[step, 0], instructions[step, 1], instructions[step, 2]
        if code == SELECT:
            size = _select(columns[:size], values, keeps[start:stop], numbers[start:stop], places)
        elif code not in READ_TABLES:
            padded = size + -size % PADDING if code == LOG1P else size
            factor, doubt = compute(code, targets[step], values[:padded], factor)
            has_doubt |= doubt
            if code == SUM_DENSE and factor != factor:
                background = factor
        elif tables is not None:
            if code == MULTIPLY:
                multiply_sparse(columns, values[:size], tables[1][start:stop])
            elif code == GIVEN_TOTAL:  # For a short row, the call below would cost more than all else.
                factor = factor_from_total(tables[0][row, instructions[step, 3]], targets[step])
            elif code != STANDARDIZE:  # That one waits for the dense row.
                factor, doubt = compute_with_tables(program, step, tables, row, 0, values[:size], factor)
                has_doubt |= doubt
    return size, background, has_doubt


@inner_loop
def _write(source: Array, size: int, out: Array, at: int, past_cache: bool) -> None:
    target, n_bytes = address(out) + at * source.itemsize, size * source.itemsize
    if past_cache:
        stream(target, address(source), n_bytes, False)
    else:
        memcpy(target, address(source), n_bytes)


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
    indices: Stored,
    data: Stored,
    words: Array,
    gaps: Array,
    width: int,
    program: Program,
    tables: Tables | None,
    limit: float,
    any_order: bool,
    columns: Array,
    values: Array,
    places: Array,
    past_cache: bool,
    indptr: Array,
    out_columns: Array,
    out_values: Array,
    dense: Array,
    zeros: Array,
) -> int:
    """Transform rows into CSR or into `dense`. Stop, and return flags, at a row that must be mended first.

    It is compiled once for each type of `values` and `dense`, so the arrays that a call has no use for are
    empty. With `words` and `gaps`, the rows are packed, and `data` is their escaped values. With `indptr`,
    the result is sparse. `any_order` lets unsorted rows go to `dense`. Unless `limit` is 0, a result that
    exceeds it is DOUBTFUL.

    Each row is worked on in `columns`, `values` and `places`, which hold the longest. `values` holds it
    twice, and `PADDING`. `past_cache` is faster for an output that is larger than the cache. Dense rows are
    then built in `zeros`, which holds a row and a cache line.
    """
    at, flags, has_doubt, last_step = 0, 0, False, len(program[0]) - 1
    for i in range(starts.size):
        size, later, is_unsorted = sizes[i], min(i + 2, starts.size - 1), False
        if words.size:
            prefetch(words, starts[later], sizes[later] * words.itemsize)
            unpack_row(starts[i], words, gaps, data, columns[:size], values, places)
        else:
            prefetch_row(indices, data, starts[later], sizes[later])
            found = load_columns(indices, starts[i], columns[:size], width)
            is_unsorted = found == NOT_CANONICAL
            if found & OUT_OF_RANGE or (is_unsorted and not any_order):
                flags = found
                break
            load_values(data, starts[i], values[:size])
        size, background, doubt = _run(program, tables, i, size, columns, values, places)
        has_doubt |= doubt
        if limit and not has_doubt:
            has_doubt = exceeds(values[:size], limit)
        if indptr.size:
            _write(columns, size, out_columns, at, past_cache)
            _write(values, size, out_values, at, past_cache)
            at += size
            indptr[i + 1] = at
            continue
        out = dense[i]
        row = zeros[scratch_start(out, zeros) :][: out.size] if past_cache else out
        if background != 0:
            for k in range(row.size):
                row[k] = background
        else:
            if not past_cache:
                memset(address(row), 0, row.size * row.itemsize)
            if _scatter(columns[:size], values, is_unsorted, row):
                flags = NOT_CANONICAL
                break
        if tables is not None and last_step >= 0 and program[0][last_step, 0] == STANDARDIZE:
            has_doubt |= compute_with_tables(program, last_step, tables, i, 0, row, 1.0)[1]
        if past_cache:
            stream(address(out), address(row), row.nbytes, True)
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
                stream(address(out) + start * out.itemsize, address(block), block.nbytes, False)
            start = stop
    finish_stores()
    return has_doubt


@inner_loop
def _take(sources: Array, values: Array, following: Array, out: Array) -> None:
    """Take columns, and start loading the same ones of the row that follows."""
    for k in range(sources.size):
        source = np.uint32(max(sources[k], 0))
        prefetch_line(address(following) + np.int64(source) * following.itemsize)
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


@loop
def sum_spans(starts: Array, ends: Array, data: Array, totals: Array) -> None:
    """Write each row's sum, or NaN if its values cancel out, so that only an empty row gets 0."""
    for i in range(starts.size):
        values = data[starts[i] : ends[i]]
        totals[i] = row_sum(values)
        if totals[i] == 0 and exceeds(values, 0.0):
            totals[i] = np.nan
