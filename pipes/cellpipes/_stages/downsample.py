"""The stage that thins counts, as if fewer reads had been sequenced."""

from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._kernels.draws import FEW_READS, count_reads, thin_rows
from cellpipes._matrix.matrix import RowSpans
from cellpipes._plan.seeds import stream
from cellpipes._rowpass.numba_pass import densify_spans
from cellpipes._rowpass.transforms import AnyMatrix, spans_of, suits_kernels
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import MatrixSchema, RandomStage, Schema, matrix_at
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._values import csr
from cellpipes._values.canonical import CSRArrays
from cellpipes._values.containers import with_items
from cellpipes._values.tensors import output_allocator, output_tensor


class DownsampleStage(OneMatrixStage, RandomStage, PinningStage):
    name = "downsample"

    def __init__(
        self, schema: Schema, key: str, out: str | None, share: float | None, depth: float | None
    ) -> None:
        super().__init__(schema, key, out)
        if (share is None) == (depth is None):
            raise TypeError(".downsample() takes either a share of the reads, or depth= for their number.")
        if share is not None and not 0 < share <= 1:
            raise ValueError(
                f"share must be above 0 and at most 1, not {share}. For a number of reads, write depth=."
            )
        if depth is not None and not depth > 0:
            raise ValueError(f"depth must be a positive number of reads, not {depth}.")
        self.share, self.depth = share, depth
        self.printed = [f"{share:g}" if depth is None else f"depth={depth:g}"]
        self.checkpointed = [float(share or 0), float(depth or 0)]
        self.arguments = {"share": share and float(share), "depth": depth and float(depth)}

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix, resources = matrix_at(batch, self.key, self.name), self.with_pinning(resources)
        # A device has no binomial draws that equal the host's, so its counts make the round trip.
        arrays = self._thin(_host_spans(matrix), self.seed(info), resources)
        thinned: AnyMatrix
        if isinstance(matrix, csr.CSR):
            indptr, indices, data = (output_tensor(part, resources) for part in arrays)
            thinned = csr.assemble(indptr, indices, data.to(matrix.dtype), matrix.shape)
        else:
            thinned = densify_spans(arrays.spans(), matrix.shape[1], self.key, matrix.dtype, resources)
        return with_items(batch, {self.out: thinned.to(matrix.device)})

    def _thin(self, spans: RowSpans, seed: int, resources: Resources) -> CSRArrays:
        totals, n_large = np.empty((2, len(spans.starts)), np.int64)
        if count_reads(spans.starts, spans.ends, spans.data, totals, n_large):
            raise ValueError(
                f".downsample() needs raw counts, but {self.key!r} has negative or fractional values. "
                "Put it before the stages that transform them, or open the layer of counts."
            )
        shares = np.full(len(totals), self.share, float)
        if self.depth is not None:
            shares = np.minimum(self.depth / np.maximum(totals, 1), 1)
        large = np.empty(0, np.int64)
        if n_large.any():
            values = spans.data[: spans.ends[-1]]  # The rows lie end to end.
            large = stream(seed).binomial(values[values > FEW_READS].astype(np.int64), shares.repeat(n_large))
        allocate = output_allocator(resources)
        indptr = allocate((len(totals) + 1,), np.dtype(np.int64))
        indices, data = (allocate(each.shape, each.dtype) for each in (spans.indices, spans.data))
        thin_rows(spans[:4], shares, seed, large, (indptr, indices, data))
        return CSRArrays(indptr, indices[: indptr[-1]], data[: indptr[-1]])


def _host_spans(matrix: AnyMatrix) -> RowSpans:
    matrix = matrix.to("cpu")
    if isinstance(matrix, csr.CSR):
        return csr.host_spans(matrix)
    return spans_of(matrix if suits_kernels(matrix) else matrix.detach().double())
