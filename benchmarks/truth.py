"""What each batch must hold, according to scipy, and how well its labels are mixed."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import anndata
import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from benchmarks import recipes
from benchmarks.work import Work

ROWS_CHECKED_PER_BATCH = 16


class WrongBatchError(Exception):
    """A loader delivered something other than the data."""


@dataclass(frozen=True)
class Truth:
    """Each cell's label, and for each matrix its width and a checksum of each row."""

    labels: NDArray[np.int64]
    widths: dict[str, int]
    checksums: dict[str, NDArray[np.uint32]]
    # An h5ad or h5mu of the counts, from which the outputs of a recipe are worked out.
    counts_file: Path | None = None

    @classmethod
    def of(cls, matrices: Mapping[str, csr_matrix], labels: NDArray[np.int64]) -> Self:
        checksums = {
            key: np.array([_checksum(x.indices[a:b], x.data[a:b]) for a, b in pairwise(x.indptr)], np.uint32)
            for key, x in matrices.items()
        }
        return cls(labels, {key: x.shape[1] for key, x in matrices.items()}, checksums)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"labels": self.labels, "keys": list(self.widths)}
        np.savez(path, widths=list(self.widths.values()), **arrays, **self.checksums)

    @classmethod
    def load(cls, path: Path, counts_file: Path) -> Self:
        with np.load(path) as stored:
            widths = dict(zip(stored["keys"].tolist(), stored["widths"].tolist(), strict=True))
            return cls(stored["labels"], widths, {key: stored[key] for key in widths}, counts_file)

    def check_batch(self, batch: Mapping[str, Any], work: Work) -> None:
        """Check the type, shape and labels of a batch, and the values of rows spread across it."""
        rows = np.asarray(batch["row"]).ravel()
        if not np.array_equal(np.asarray(batch["cell_type"]).ravel(), self.labels[rows]):
            raise WrongBatchError("the labels are not those of the batch's cells")
        checked = np.unique(np.linspace(0, len(rows) - 1, ROWS_CHECKED_PER_BATCH).astype(int))
        for key, width in self.widths.items():
            if work.output in ("prepared", "tokens"):
                self._check_recipe(batch, work, key, rows, checked)
                continue
            value = batch[key]
            if work.output != "objects":
                layout = torch.strided if work.output == "dense" else torch.sparse_csr
                expected = (layout, torch.float32, (len(rows), width))
                found = (value.layout, value.dtype, tuple(value.shape))
                if found != expected:
                    raise WrongBatchError(f"{key} is {found}, not {expected}")
            for i in checked:
                if _checksum(*_non_zeros(value, i)) != self.checksums[key][rows[i]]:
                    raise WrongBatchError(f"{key} differs from scipy for cell {rows[i]}")

    def _check_recipe(
        self, batch: Mapping[str, Any], work: Work, key: str, rows: NDArray[Any], checked: NDArray[Any]
    ) -> None:
        found = batch[f"{key}_tokens" if work.output == "tokens" else key]
        with h5py.File(self.counts_file) as file:
            counts = anndata.io.sparse_dataset(file["X" if key == "X" else f"mod/{key}/X"])[rows[checked]]
        dtype = torch.int64 if work.output == "tokens" else torch.float32
        is_right = (len(found), found.dtype) == (len(rows), dtype)
        if not (is_right and recipes.agrees(work.output, found[checked], counts, key)):
            raise WrongBatchError(f"{key} differs from what numpy makes of the counts, as {work.output}")

    def check_rows(self, batches: Sequence[NDArray[np.int64]], *, whole_epoch: bool) -> None:
        rows = np.concatenate(batches)
        if len(np.unique(rows)) != len(rows):
            raise WrongBatchError("a cell came twice in one epoch")
        if whole_epoch and len(rows) != len(self.labels):
            raise WrongBatchError(f"an epoch gave {len(rows)} of {len(self.labels)} cells")

    def relative_entropy(self, batches: Sequence[NDArray[np.int64]]) -> float:
        """The mean label entropy of these batches, over that of uniform draws of the same sizes."""
        rng = np.random.default_rng(0)
        counts = np.bincount(self.labels)
        found = sum(len(rows) * _entropy(np.bincount(self.labels[rows])) for rows in batches)
        uniform = sum(
            len(rows) * _entropy(rng.multivariate_hypergeometric(counts, len(rows))) for rows in batches
        )
        return found / uniform


def _non_zeros(value: Any, i: int) -> tuple[NDArray[Any], NDArray[Any]]:
    if isinstance(value, torch.Tensor) and value.layout == torch.sparse_csr:
        start, stop = value.crow_indices()[i : i + 2].tolist()
        return value.col_indices().numpy()[start:stop], value.values().numpy()[start:stop]
    row = value.numpy()[i] if isinstance(value, torch.Tensor) else value[i].values
    columns = np.flatnonzero(row != 0)
    return columns, row[columns]


def _checksum(columns: NDArray[Any], values: NDArray[Any]) -> int:
    return zlib.crc32(values.tobytes(), zlib.crc32(columns.astype(np.int32).tobytes()))


def _entropy(counts: NDArray[np.int64]) -> float:
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
