"""Kernels for the products of a batch's rows with a dense matrix, and with themselves.

Each entry of a result gets its terms in one order, however the work is divided.
"""

import numpy as np

from cellpipes._kernels.jit import inner_loop, loop
from cellpipes._kernels.streaming import prefetch_line
from cellpipes._statistics.sums import HostRows, part_of_row, row_of
from cellpipes._types import Array

# The dense matrix is taken in blocks of its rows, which stay in the CPU's first cache if they have these
# bytes. For sparser data they grow, until a block holds this many of a cell's values.
_BLOCK_BYTES, _VALUES_IN_BLOCK = 24 << 10, 32
# Dense rows of these bytes stay in the second cache, while each line of X'X gets their products.
_DENSE_BLOCK_BYTES = 256 << 10
# A cell's values are asked for while those of this many earlier cells are multiplied.
_AHEAD = 4


@inner_loop
def _block_width(rows: HostRows, dense: Array) -> int:
    sparsity = rows.n_rows * rows.width // max(rows.data.size, 1)
    return max(_BLOCK_BYTES // max(dense.strides[0], 1), _VALUES_IN_BLOCK * sparsity, 1)


@inner_loop
def _add_multiple(out: Array, factor: float, values: Array) -> None:
    for j in range(out.size):
        out[j] += factor * values[j]


@inner_loop
def _add_four_multiples(out: Array, factors: tuple[float, ...], values: tuple[Array, ...]) -> None:
    """Do as four calls of `_add_multiple`, with a quarter of the loads and stores of `out`."""
    (a, b, c, d), (w, x, y, z) = factors, values
    for j in range(out.size):
        out[j] += (a * w[j] + b * x[j]) + (c * y[j] + d * z[j])


@loop
def multiply(rows: HostRows, dense: Array, places: Array, out: Array) -> None:
    """Add `rows @ dense` to `out`. `places` is scratch, with a zero for each row."""
    step = _block_width(rows, dense)
    for stop in range(step, rows.width + step, step):
        for i in range(rows.n_rows):
            (c, v), k = row_of(rows, i), places[i]
            while k + 3 < v.size and c[k + 3] < stop:
                factors = v[k], v[k + 1], v[k + 2], v[k + 3]
                picked = dense[c[k]], dense[c[k + 1]], dense[c[k + 2]], dense[c[k + 3]]
                _add_four_multiples(out[i], factors, picked)
                k += 4
            places[i] = k
            for last in range(k, v.size if stop >= rows.width else 0):
                _add_multiple(out[i], v[last], dense[c[last]])


@loop
def multiply_transposed(
    rows: HostRows, dense: Array, start: int, stop: int, places: Array, out: Array
) -> None:
    """Add `rows.T @ dense` to `out`, from its row `start` up to `stop`. `places` is as for `multiply`."""
    for i in range(rows.n_rows):
        places[i] = part_of_row(rows, i, 0, start)[1].size
    step = _block_width(rows, out)
    for first in range(start, stop, step):
        end = min(first + step, stop)
        for i in range(rows.n_rows):
            (columns, values), k, own = row_of(rows, i), places[i], dense[i]
            while k < values.size and columns[k] < end:
                _add_multiple(out[np.uint32(columns[k])], values[k], own)
                k += 1
            places[i] = k


@loop
def add_sparse_gram(rows: HostRows, by_column: tuple[Array, ...], lines: Array, gram: Array) -> None:
    """Add to these lines of the upper triangle of X'X. Each stays in the cache until it is done.

    `by_column` is X in CSC form, with each value's place in `rows.data` in its stead.
    """
    indptr, cells, places = by_column
    for column in lines:
        line = gram[column]
        for entry in range(indptr[column], indptr[column + 1]):
            later = places[min(entry + _AHEAD, places.size - 1)]
            prefetch_line(np.int64(rows.indices.ctypes.data) + later * rows.indices.itemsize)
            prefetch_line(np.int64(rows.data.ctypes.data) + later * rows.data.itemsize)
            first, last = places[entry], rows.indptr[cells[entry] + 1]
            columns, values = rows.indices[first:last], rows.data[first:last]
            factor = np.float64(values[0])
            for k in range(values.size):
                line[np.uint32(columns[k])] += factor * values[k]


@loop
def add_dense_gram(x: Array, lines: Array, gram: Array) -> None:
    """Do as `add_sparse_gram`. BLAS is faster, but its last bits may depend on its threads."""
    step = 4 * max(_DENSE_BLOCK_BYTES // (4 * x.strides[0]), 4)
    for first in range(0, len(x), step):
        stop = min(first + step, len(x))
        for column in lines:
            line = gram[column][column:]
            for i in range(first, stop - 3, 4):
                own = x[i][column:], x[i + 1][column:], x[i + 2][column:], x[i + 3][column:]
                _add_four_multiples(line, (own[0][0], own[1][0], own[2][0], own[3][0]), own)
            for i in range(stop - stop % 4, stop):
                _add_multiple(line, x[i, column], x[i][column:])
