"""Packed rows on a device, and their decoder in torch operations, which any device has."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cellpipes._matrix.matrix import index_dtype
from cellpipes._runtime.pickling import INTEGER_OF_SIZE
from cellpipes._values.ranges import ValueRange
from cellpipes._values.tensors import TORCH_TYPES, batch_dtype


class DeviceRows(NamedTuple):
    """A batch's rows: `n_rows` of `table` from `first` on, which have `n_values` values in `packed`."""

    packed: Tensor
    # Flat int64: the pairs that `row_table` writes.
    table: Tensor
    first: int
    n_rows: int
    n_values: int
    # What the host found out about the values as it packed them.
    known: ValueRange | None = None


def decode_with_torch(rows: DeviceRows, width: int, stored: np.dtype[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the indptr, indices and data of a CSR matrix, without making the host wait."""
    pairs = rows.table[2 * rows.first : 2 * (rows.first + rows.n_rows + 1)]
    starts, indptr = pairs[:-2:2], pairs[1::2] - pairs[1]
    places = torch.arange(rows.n_values, device=pairs.device)
    row_of = torch.searchsorted(indptr[1:], places, right=True)

    def sum_within_rows(numbers: Tensor) -> Tensor:
        running = torch.nn.functional.pad(numbers.cumsum(0), (1, 0))
        return running[1:] - running[indptr[:-1]][row_of]

    def look_up(pool: Tensor, first_of_row: Tensor, wanted: Tensor) -> Tensor:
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
    return indptr, sum_within_rows(steps).to(TORCH_TYPES[index_dtype(width)]), values
