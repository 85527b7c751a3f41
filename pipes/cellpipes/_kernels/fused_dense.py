"""One pass over each row whose columns need no reading: a dense row, or a sparse row's values alone."""

import numpy as np

from cellpipes._kernels.arithmetic import LARGEST_FACTOR, copy_scaled, exceeds
from cellpipes._kernels.gather import copy
from cellpipes._kernels.instructions import (
    GIVEN_TOTAL,
    PLAIN_SUMS,
    READ_TABLES,
    SELECT,
    SUM_ROW,
    Program,
    Tables,
    compute,
    compute_with_tables,
    factor_to_target,
)
from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import finish_stores, prefetch, prefetch_line, scratch_start, stream_row
from cellpipes._types import Array

# Long rows go through their last instructions in blocks of this many values, which stay in the fastest cache.
_BLOCK = 1024
# Shorter ones for an output that is written past the cache, so that loading and storing overlap.
_STREAMED_BLOCK = 256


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
