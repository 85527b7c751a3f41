"""A loom layer, which is dense and genes by cells, as sparse rows of cells."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from cellpipes._formats.contract import Matrix
from cellpipes._formats.hdf5_file import HDF5Matrix
from cellpipes._imports import scipy
from cellpipes._types import Array, Rows

# Cells that one read covers, at least. In a file with no chunks, each gene costs a seek for them.
_BAND_CELLS = 256
# Values that are decoded at once. They are still in the CPU cache when their zeros are dropped.
_STRIP_VALUES = 1 << 20


class LoomMatrix(Matrix):
    layout = "dense"

    def __init__(self, stored: HDF5Matrix, *, as_float32: bool) -> None:
        self._stored = stored
        self.shape = stored.shape[1], stored.shape[0]
        self.dtype = stored.dtype.newbyteorder("=")
        if as_float32 or self.dtype == np.float16:  # scipy has no float16.
            self.dtype = np.dtype(np.float32)
        self._chunk_genes, self._chunk_cells = stored.chunks or (1, _BAND_CELLS)
        self.chunk_rows = min(self._chunk_cells, self.shape[0])
        self.compression, self.version = stored.compression, stored.version

    def read(self, rows: Rows) -> scipy.sparse.csr_array:
        if not self.shape[1]:
            return scipy.sparse.csr_array((len(rows), 0), dtype=self.dtype)
        return scipy.sparse.vstack([self._read_band(cells) for cells in self._bands(rows)], "csr")

    def _bands(self, rows: Rows) -> Iterator[Rows]:
        """Group the rows by runs of neighbouring chunks, so that each chunk is decoded once."""
        chunks = rows // self._chunk_cells
        bands = chunks // max(1, _BAND_CELLS // self._chunk_cells)
        cuts = np.flatnonzero((np.diff(chunks) > 1) | (np.diff(bands) > 0)) + 1
        return (rows[start:stop] for start, stop in pairwise([0, *cuts, len(rows)]))

    def _read_band(self, cells: Rows) -> scipy.sparse.csr_array:
        span, n_genes = range(cells[0], cells[-1] + 1), self.shape[1]
        height = max(1, _STRIP_VALUES // (max(len(span), self._chunk_cells) * self._chunk_genes))
        edges = [*range(0, n_genes, height * self._chunk_genes), n_genes]
        strips = []
        for top, bottom in pairwise(edges):
            values = self._stored.read(range(top, bottom), span)
            strips.append(_nonzeros(values if len(cells) == len(span) else values.take(cells - cells[0], 1)))
        counts, positions, data = (np.concatenate(part) for part in zip(*strips, strict=True))
        indptr = np.append(0, counts.cumsum()).astype(np.int32 if len(data) < 1 << 31 else np.int64)
        by_gene = (data.astype(self.dtype, copy=False), positions, indptr)
        return scipy.sparse.csc_array(by_gene, shape=(len(cells), n_genes)).tocsr()


def _nonzeros(values: Array) -> tuple[Array, Array, Array]:
    """Return each row's number of non-zeros, their columns and their values. scipy takes far longer."""
    height, width = values.shape
    flat = values.ravel()
    places = np.flatnonzero(flat != 0)
    starts = np.arange(height + 1) * width
    counts = np.diff(places.searchsorted(starts))
    return counts, (places - starts[:-1].repeat(counts)).astype(np.int32), flat[places]
