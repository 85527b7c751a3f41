"""Row-wise transforms of canonical sparse rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellpipes._kernels.jit import kernel

Array = NDArray[Any]


@kernel
def scale_to_total(indptr: Array, data: Array, total: float, out: Array) -> None:
    """Scale each row to sum to `total`. A row that sums to zero is kept as it is."""
    for i in range(indptr.size - 1):
        values, scaled = data[indptr[i] : indptr[i + 1]], out[indptr[i] : indptr[i + 1]]
        # Four running sums are several times as fast as one, and their order is still fixed.
        a = b = c = d = 0.0
        whole = values.size // 4
        for k in range(whole):
            a += values[4 * k]
            b += values[4 * k + 1]
            c += values[4 * k + 2]
            d += values[4 * k + 3]
        for k in range(4 * whole, values.size):
            a += values[k]
        found = (a + b) + (c + d)
        factor = total / found if found != 0 else 1.0
        for k in range(values.size):
            scaled[k] = values[k] * factor


@kernel
def renumber(
    indptr: Array,
    indices: Array,
    data: Array,
    numbers: Array,
    out_indptr: Array,
    out_indices: Array,
    out_data: Array,
) -> None:
    """Give column `j` the number `numbers[j]`, dropping it where that is negative.

    The column numbers must be in range, and the outputs as long as the inputs.
    """
    to = 0
    out_indptr[0] = 0
    for i in range(indptr.size - 1):
        columns, values = indices[indptr[i] : indptr[i + 1]], data[indptr[i] : indptr[i + 1]]
        for k in range(columns.size):
            # Always writing, and then perhaps advancing, avoids a branch that cannot be predicted.
            number = numbers[np.uint64(columns[k])]
            out_indices[np.uint64(to)] = number
            out_data[np.uint64(to)] = values[k]
            to += number >= 0
        out_indptr[i + 1] = to


@kernel
def rank_features(
    indptr: Array, indices: Array, data: Array, scale: Array, tokens: Array, mask: Array
) -> None:
    """Write each row's non-zero columns by falling `value / scale[column]`, ties by column.

    An empty `scale` stands for ones. The column numbers must be in range.
    """
    for i in range(indptr.size - 1):
        columns = np.empty(indptr[i + 1] - indptr[i], np.int64)
        keys = np.empty(columns.size, np.float64)
        count = 0
        for k in range(indptr[i], indptr[i + 1]):
            value = np.float64(data[k])
            if value != 0 and not np.isnan(value):
                columns[count] = indices[k]
                keys[count] = -value / scale[indices[k]] if scale.size else -value
                count += 1
        order = np.argsort(keys[:count], kind="mergesort")
        for place in range(min(count, tokens.shape[1])):
            tokens[i, place] = columns[order[place]]
            mask[i, place] = True
