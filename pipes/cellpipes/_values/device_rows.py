"""Packed rows on a device, and decoding them with torch operations, which any device has."""

from typing import Any, NamedTuple

import numpy as np
import torch

from cellpipes._matrix.matrix import index_dtype
from cellpipes._runtime.pickling import INTEGER_OF_SIZE
from cellpipes._types import Array, Rows
from cellpipes._values.csr import CSR, assemble
from cellpipes._values.operations import NO_CELL_NUMBERS, CellNumbers
from cellpipes._values.ranges import ValueRange
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype


class DeviceRows(NamedTuple):
    """A batch's rows: `n_rows` of `table` from `first` on, which have `n_values` values in `packed`."""

    packed: torch.Tensor
    # Flat int64: the pairs that `write_table` writes.
    table: torch.Tensor
    first: int
    n_rows: int
    n_values: int
    # What the host found out about the values as it packed them.
    known: ValueRange | None = None
    per_cell: CellNumbers = NO_CELL_NUMBERS


def write_table(starts: Rows, sizes: Array, table: Rows) -> None:
    """Write each row's first byte and the number of values before it, and last the total, as pairs."""
    table[:-1, 0], table[-1, 0], table[0, 1] = starts, 0, 0
    np.cumsum(sizes, dtype=np.int64, out=table[1:, 1])


def unpack(rows: DeviceRows, width: int, stored: np.dtype[Any]) -> CSR:
    """Decode, as `_kernels/packing.py` describes, without making the host wait."""
    pairs = rows.table[2 * rows.first : 2 * (rows.first + rows.n_rows + 1)]
    starts, indptr = pairs[:-2:2], pairs[1::2] - pairs[1]
    places = torch.arange(rows.n_values, device=pairs.device)
    row_of = torch.searchsorted(indptr[1:], places, right=True)

    def sum_within_rows(numbers: torch.Tensor) -> torch.Tensor:
        running = torch.nn.functional.pad(numbers.cumsum(0), (1, 0))
        return running[1:] - running[indptr[:-1]][row_of]

    def look_up(pool: torch.Tensor, first_of_row: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return pool[torch.where(wanted, first_of_row[row_of] + sum_within_rows(wanted) - 1, 0)]

    gaps = rows.packed.view(torch.int32)
    header = gaps[starts // 4].long() & 0xFFFFFFFF
    gap_bits = (header & 15)[row_of]
    words = rows.packed.view(torch.int16)[(starts // 2 + 2 - indptr[:-1])[row_of] + places].long() & 0xFFFF
    counts = words >> gap_bits
    steps = words - (counts << gap_bits)
    is_long, gaps_start = steps + 1 == 1 << gap_bits, starts // 4 + 1 + (indptr.diff() + 1) // 2
    steps = torch.where(is_long, look_up(gaps, gaps_start, is_long).long() & 0xFFFFFFFF, steps)

    # Unsigned types are read as signed ones, which every device can index, and widened.
    dtype, is_widened = TORCH_TYPES[batch_dtype(stored)], batch_dtype(stored).itemsize > stored.itemsize
    pool = rows.packed.view(INTEGER_OF_SIZE[stored.itemsize] if is_widened else dtype)
    escaped = look_up(pool, (gaps_start + (header >> 4) + 1) // 2 * (8 // stored.itemsize), counts == 0)
    if is_widened:
        escaped = escaped.to(dtype) & int(np.iinfo(stored).max)
    values = torch.where(counts == 0, escaped, counts.to(dtype))
    return assemble(
        indptr, sum_within_rows(steps).to(TORCH_TYPES[index_dtype(width)]), values, (rows.n_rows, width)
    )
