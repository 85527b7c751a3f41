"""The stage that ranks each cell's features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._kernels.ranking import MOST_DIGIT_BITS, rank_features
from cellpipes._matrix.rows import nonzero_spans, refuse_columns
from cellpipes._plan.seeds import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._values import csr
from cellpipes._values.containers import with_items
from cellpipes._values.csr import CSR, entries, row_numbers
from cellpipes._values.operations import (
    PerFeature,
    require_width,
    widest_float,
)
from cellpipes._values.tensors import output_allocator, output_tensor
from cellpipes._values.transforms import AnyMatrix, suits_kernels

_NO_SCALE = np.empty(0)


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeStage(DescribedStage, PinningStage):
    key: str
    length: int
    scale: PerFeature | None
    pad: int

    name = "tokenize"

    def __repr__(self) -> str:
        return f"tokenize({self.key!r}, {self.length})"

    def identity(self) -> str:
        return (
            f"tokenize:{self.key}:{self.length}:{self.pad}:{digest(self.scale.values) if self.scale else ''}"
        )

    def schema_after(self, schema: Schema) -> Schema:
        # A token and its mask take 9 bytes.
        return schema.with_keys(f"{self.key}_tokens", f"{self.key}_mask", row_bytes=9 * self.length)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix = matrix_at(batch, self.key, self.name)
        if self.scale is not None:
            require_width(matrix.shape[1], len(self.scale.values), repr(self))
        tokens, mask = _tokenize(matrix, self.length, self.scale, self.pad, self.with_pinning(resources))
        return with_items(batch, {f"{self.key}_tokens": tokens, f"{self.key}_mask": mask})


def _tokenize(
    matrix: AnyMatrix, length: int, scale: PerFeature | None, pad: int, resources: Resources
) -> tuple[torch.Tensor, torch.Tensor]:
    if not suits_kernels(matrix):
        return _tokenize_with_torch(matrix, length, scale.on(matrix.device) if scale else None, pad)
    spans = csr.host_spans(matrix) if isinstance(matrix, CSR) else nonzero_spans(matrix.contiguous().numpy())
    longest, shape = int((spans.ends - spans.starts).max(initial=0)), (len(matrix), length)
    keys, order = np.empty(longest, np.uint64), np.empty(longest, np.uint32)
    work = np.empty(longest + (2 << MOST_DIGIT_BITS), np.uint32)
    tokens, mask = (output_allocator(resources)(shape, np.dtype(kind)) for kind in (np.int64, bool))
    divisors = scale.values if scale else _NO_SCALE
    if rank_features(*spans[:4], matrix.shape[1], divisors, pad, keys, order, work, tokens, mask):
        refuse_columns(spans, matrix.shape[1], "A matrix in the batch")
    return output_tensor(tokens, resources), output_tensor(mask, resources)


def _tokenize_with_torch(
    matrix: CSR | torch.Tensor, length: int, scale: torch.Tensor | None, pad: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if isinstance(matrix, CSR):
        tokens = _rank_sparse(matrix, length, scale)
    else:
        counted, scores = _scores(matrix, scale)
        order = torch.argsort(scores, dim=1, descending=True, stable=True)[:, :length]
        tokens = torch.where(counted.gather(1, order), order, -1)
        tokens = torch.nn.functional.pad(tokens, (0, length - tokens.shape[1]), value=-1)
    mask = tokens >= 0
    return tokens.masked_fill(~mask, pad).contiguous(), mask.contiguous()


def _scores(values: torch.Tensor, scale: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """Return which values count, and scores that put all the others last."""
    values = values.detach().to(widest_float(values.device))
    counted = (values != 0) & ~values.isnan()
    scores = (values if scale is None else values / scale).clamp(min=torch.finfo(values.dtype).min)
    return counted, torch.where(counted, scores, -torch.inf)


def _rank_sparse(matrix: CSR, length: int, scale: torch.Tensor | None) -> torch.Tensor:
    rows, (indices, values) = row_numbers(matrix), entries(matrix)
    columns = indices.long()
    counted, scores = _scores(values, None if scale is None else scale[columns])
    # Columns ascend within a row, so two stable sorts order by row, then score, then column.
    order = torch.argsort(scores, descending=True, stable=True)
    order = order[torch.argsort(rows[order], stable=True)]
    places = torch.arange(len(rows), device=rows.device) - matrix.indptr[rows]
    # What does not fit goes to a spare row or column, which spares the host a count of what does.
    places = torch.where(counted[order], places, length).clamp_(max=length)
    tokens = rows.new_full((len(matrix) + 1, length + 1), -1)
    return tokens.index_put_((rows, places), columns[order])[:-1, :-1]
