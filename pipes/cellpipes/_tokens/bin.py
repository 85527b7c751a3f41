"""`bin`: each cell's values as the numbers of their quantiles, as scGPT has them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsIndex

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._rowpass.numba_pass import densify_spans
from cellpipes._rowpass.operations import PerFeature
from cellpipes._rowpass.transforms import AnyMatrix, spans_of, suits_kernels
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import JoinableStage, MatrixSchema, Schema, matrix_at
from cellpipes._stages.transforms import OneMatrixStage
from cellpipes._tokens.flat_rows import FlatRows, Seeds, one_of
from cellpipes._tokens.kernels import bin_rows, bin_space
from cellpipes._values import csr
from cellpipes._values.containers import with_items
from cellpipes._values.csr import CSR
from cellpipes._values.tensors import output_allocator, output_tensor

# Models use up to some hundreds, and every cell takes time for every bin.
_MOST_BINS = 1 << 14


class BinStage(OneMatrixStage, JoinableStage, PinningStage):
    name = "bin"

    def __init__(self, schema: Schema, key: str, out: str | None, bins: int) -> None:
        super().__init__(schema, key, out)
        if not isinstance(bins, SupportsIndex) or not 3 <= int(bins) <= _MOST_BINS:
            raise ValueError(
                f"bins must be an integer from 3 to {_MOST_BINS:,}, the zeros' bin included, not {bins!r}."
            )
        self.printed = self.checkpointed = [str(int(bins))]
        self.arguments = {"bins": int(bins)}
        # The bins' edges are the quantiles of each row's non-zero values at these levels.
        self._levels = PerFeature(np.linspace(0, 1, int(bins) - 1))
        self.entries_per_row = int(bins)

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return replace(matrix, dtype="float32")

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        bins = _bin_values(matrix, self._levels, self.seed(info), self.with_pinning(resources))
        return with_items(batch, {self.out: bins})

    def run_joined(self, batch: Any, seeds: torch.Tensor, widths: dict[str, list[int]]) -> dict[str, Any]:
        return {self.out: _bin_with_torch(batch[self.key], self._levels, seeds)}


def _bin_values(matrix: AnyMatrix, levels: PerFeature, seed: int, resources: Resources) -> AnyMatrix:
    if not suits_kernels(matrix):
        return _bin_with_torch(matrix, levels, seed)
    spans = spans_of(matrix)
    longest = int((spans.ends - spans.starts).max(initial=0))
    allocate = output_allocator(resources) if isinstance(matrix, CSR) else resources.allocate
    out = allocate(spans.data.shape, np.dtype(np.float32))
    bin_rows(spans[:4], levels.values, seed, bin_space(longest, len(levels.values)), out)
    if isinstance(matrix, CSR):
        return csr.with_values(matrix, output_tensor(out, resources))
    return densify_spans(spans._replace(data=out), matrix.shape[1], "The bins", torch.float32, resources)


def _bin_with_torch(matrix: AnyMatrix, levels: PerFeature, seed: Seeds) -> AnyMatrix:
    flat = FlatRows.of(matrix)
    is_counted, largest = flat.values.abs() > 0, torch.finfo(flat.values.dtype).max / 2
    values = flat.values.clamp(-largest, largest).where(is_counted, torch.inf)
    counts = flat.count_in_rows(is_counted)[1]
    edges = _find_edges(flat, values[flat.order_by(values)], counts, levels.on(matrix.device))
    below, up_to = (_count_edges(edges, flat.rows, values, compare) for compare in (torch.lt, torch.le))
    bins = (up_to - one_of(up_to - below, flat.draw(seed))).float().where(is_counted, flat.values.float())
    return csr.with_values(matrix, bins) if isinstance(matrix, CSR) else bins.view(matrix.shape)


def _find_edges(
    flat: FlatRows, ascending: torch.Tensor, counts: torch.Tensor, levels: torch.Tensor
) -> torch.Tensor:
    """Do as the kernel does. An empty row, and a spare one for padding, get edges that mean nothing."""
    ascending, counts = (torch.nn.functional.pad(each, (0, 1)) for each in (ascending, counts))
    starts, last = flat.indptr[:, None], (counts[:, None] - 1).clamp(min=0)
    positions = last * levels
    before = positions.long()
    low, high = ascending[starts + before], ascending[starts + (before + 1).minimum(last)]
    shares = positions - before
    return torch.where(shares < 0.5, low + (high - low) * shares, high - (high - low) * (1 - shares))


def _count_edges(
    edges: torch.Tensor,
    rows: torch.Tensor,
    values: torch.Tensor,
    compare: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Bisect each value's own row of edges. `searchsorted` would need rows of equal length."""
    n_edges, counts = edges.shape[1], torch.zeros_like(rows)
    for bit in reversed(range(n_edges.bit_length())):
        more = (counts + (1 << bit)).clamp(max=n_edges)
        counts = more.where(compare(edges[rows, more - 1], values), counts)
    return counts
