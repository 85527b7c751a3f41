"""Sorting, counting and drawing within rows as torch operations, none of which waits for a device."""

from typing import NamedTuple, TypeAlias

import torch

from cellpipes._kernels.draws import COLUMN_BITS, DRAW_BITS, FIRST_FACTOR, HALF_BITS, SECOND_FACTOR, STEP
from cellpipes._rowpass.operations import widest_float
from cellpipes._values.csr import CSR, entries, row_numbers

# A batch's seed, or one for each of several batches of one size that lie end to end.
Seeds: TypeAlias = int | torch.Tensor


class FlatRows(NamedTuple):
    """A sparse or dense matrix's entries, end to end. Padding has the row number after the last."""

    indptr: torch.Tensor
    rows: torch.Tensor
    columns: torch.Tensor
    # In the device's widest float.
    values: torch.Tensor
    dense_shape: tuple[int, int] | None

    @classmethod
    def of(cls, matrix: CSR | torch.Tensor) -> "FlatRows":
        wide = widest_float(matrix.device)
        if isinstance(matrix, CSR):
            columns, values = entries(matrix)
            rows = row_numbers(matrix)
            return cls(matrix.indptr.long(), rows, columns.long(), values.detach().to(wide), None)
        n_rows, width = matrix.shape
        indptr = torch.arange(n_rows + 1, device=matrix.device) * width
        places = torch.arange(n_rows * width, device=matrix.device)
        values = matrix.detach().to(wide).flatten()
        return cls(indptr, places // width, places % width, values, (n_rows, width))

    def draw(self, seed: Seeds) -> torch.Tensor:
        """Return a random number for each entry."""
        return draw(seed, len(self.indptr) - 1, self.rows, self.columns)

    def order_by(self, keys: torch.Tensor) -> torch.Tensor:
        """Return the entries' places by row, then by rising key, then as they are."""
        if self.dense_shape is not None:
            return (
                keys.view(self.dense_shape).argsort(dim=1, stable=True) + self.indptr[:-1, None]
            ).flatten()
        order = keys.argsort(stable=True)
        return order[self.rows[order].argsort(stable=True)]

    def count_in_rows(self, is_counted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return how many entries are counted before each in its row, and how many in each row."""
        before = torch.nn.functional.pad(is_counted.cumsum(0), (1, 0))
        at_starts = before[self.indptr]
        return before[:-1] - at_starts[self.rows], at_starts.diff()


def draw(seed: Seeds, n_rows: int, rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Return the numbers of `_kernels/draws.py`. Products wrap around alike with and without a sign."""
    if isinstance(seed, torch.Tensor):
        size = n_rows // len(seed)
        seed, rows = seed[(rows // size).clamp_(max=len(seed) - 1)], rows % size
    bits = (rows * (1 << COLUMN_BITS) + columns) * _signed(STEP) + seed
    bits = (bits ^ _shifted(bits, 30)) * _signed(FIRST_FACTOR)
    bits = (bits ^ _shifted(bits, 27)) * _signed(SECOND_FACTOR)
    return _shifted(bits ^ _shifted(bits, 31), 64 - DRAW_BITS)


def one_of(count: torch.Tensor | int, drawn: torch.Tensor) -> torch.Tensor:
    return (drawn & (1 << HALF_BITS) - 1) * count >> HALF_BITS


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _shifted(bits: torch.Tensor, by: int) -> torch.Tensor:
    """Shift right, with zeros in the place of the sign."""
    return bits >> by & (1 << 64 - by) - 1
