"""The numbers for each cell that operations take from a batch's other keys.

Which of a matrix's zeros were measured, and which stand in for an absent cell or feature.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from cellpipes._catalog.features import Runs
from cellpipes._rowpass.operations import CellNumbers, PerCell, PerFeature, widest_float
from cellpipes._stages.schema import RowOrigin, Schema, value_at
from cellpipes._types import Array
from cellpipes._values.tensors import tensor_if_array

ONE_RUN = Runs(np.zeros(0, np.int64), np.zeros(1, np.int64))


@dataclass(frozen=True, eq=False)
class Coverage:
    # The distinct rows of `measured`, or None if nothing is known of the features.
    patterns: NDArray[np.bool_] | None
    # The cells' rows of `patterns`.
    runs: Runs
    origin: RowOrigin

    @classmethod
    def of(cls, schema: Schema, key: str) -> Coverage:
        if (matrix := schema.matrices.get(key)) is None:
            return cls(None, ONE_RUN, RowOrigin(f"{key}_present"))
        mask, origin = matrix.measured(), matrix.origin
        if origin.all_present and schema.is_complete:
            origin = origin._replace(present_key=None)
        if len(mask.patterns) == 1:
            return cls(mask.patterns, ONE_RUN, origin)
        if origin.rows is None:
            raise ValueError(
                f"The files of {key!r} measured different features, and this pipe mixes several sources, so "
                "a cell's file is unknown. Add this stage to each pipe before you combine them."
            )
        starts, rows = origin.rows.runs
        return cls(mask.patterns, Runs(starts, mask.pattern_of[rows]), origin)

    def per_cell(self, by_pattern: Array, stage: str, *, zero_if_absent: bool) -> ByDataset:
        """Return the source of each cell's entry in `by_pattern`."""
        numbers, origin = by_pattern[self.runs.rows], self.origin
        varies = (numbers != numbers[0]).any()
        starts = PerFeature(self.runs.starts) if varies else None
        present_key = origin.present_key if zero_if_absent else None
        return ByDataset(
            PerFeature(numbers), starts, stage, present_key, not origin.all_present, f"{origin.prefix}index"
        )


_HOST = torch.device("cpu")


def numbers_from_labels(sources: Sequence[PerCell], labels: Mapping[str, Array], n_rows: int) -> CellNumbers:
    """Return the numbers for a matrix of `n_rows`, from what `CellReader.labels` has read."""
    return {source: source(labels, n_rows, _HOST) for source in sources}


def _column(
    batch: Mapping[str, object], key: str, stage: str, n_rows: int, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    value = value_at(batch, key, stage)
    try:
        column = torch.as_tensor(tensor_if_array(value), dtype=dtype, device=device)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f".{stage}() needs numbers in the batch's {key!r}, which has something else."
        ) from error
    if column.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f".{stage}() needs a number for each of the {n_rows} cells, but the batch's {key!r} has the "
            f"shape {tuple(column.shape)}. A .map() that drops cells must drop them from every key."
        )
    return column.reshape(n_rows)


@dataclass(frozen=True)
class FromKey:
    """The numbers that a batch holds under `key`."""

    key: str
    stage: str

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        return _column(batch, self.key, self.stage, n_rows, device, widest_float(device))


@dataclass(frozen=True)
class ByDataset:
    """The entry of `numbers` for the dataset that a cell comes from, or zero if the cell is not present."""

    numbers: PerFeature
    # The index at which each run of a dataset's cells but the first starts, or None if all have one number.
    starts: PerFeature | None
    stage: str
    present_key: str | None = None
    # If not, a batch without the mask has no absent cell.
    needs_mask: bool = False
    index_key: str = "index"

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        numbers = self.numbers.on(device, widest_float(device))
        if self.starts is None:
            numbers = numbers[:1].expand(n_rows)
        else:
            index = self._read(batch, self.index_key, n_rows, device, torch.int64).contiguous()
            numbers = numbers[torch.searchsorted(self.starts.on(device), index, right=True)]
        if self.present_key is not None and (self.needs_mask or self.present_key in batch):
            return numbers * self._read(batch, self.present_key, n_rows, device, torch.bool)
        return numbers

    def _read(
        self, batch: Mapping[str, object], key: str, n_rows: int, device: torch.device, dtype: torch.dtype
    ) -> torch.Tensor:
        if key not in batch:
            raise KeyError(
                f".{self.stage}() needs the batch's {key!r} to tell which values were measured. Keep that "
                f"key in your .map(), or put .{self.stage}() before it."
            )
        return _column(batch, key, self.stage, n_rows, device, dtype)
