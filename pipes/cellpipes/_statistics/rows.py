"""A batch's matrix as the arrays that the summing kernels take."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from cellpipes._runtime.resources import Resources
from cellpipes._stages.keys import matrix_at
from cellpipes._types import Array
from cellpipes._values.canonical import canonical
from cellpipes._values.csr import CSR, host_spans


@dataclass(frozen=True)
class HostRows:
    """Rows on the host, laid out as `_kernels.sums` describes."""

    indptr: Array
    indices: Array
    # float32 or float64, so that each kernel is compiled at most twice.
    data: Array
    is_dense: bool
    width: int

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def arguments(self) -> tuple[Array, Array, Array, bool]:
        return self.indptr, self.indices, self.data, self.is_dense

    def masked(self, masks: Array, mask_of_row: Array) -> "HostRows":
        """Return the rows with zeros wherever their masks are False."""
        if self.is_dense:
            is_kept = masks[mask_of_row].reshape(-1)
        else:
            is_kept = masks[np.repeat(mask_of_row, np.diff(self.indptr)), self.indices]
        return replace(self, data=np.where(is_kept, self.data, 0))


def host_rows(batch: Any, key: str, caller: str, resources: Resources, *, is_checked: bool) -> HostRows:
    """Return the batch's matrix. Unless it `is_checked`, a user's code may have put any columns in it."""
    matrix = matrix_at(batch, key, caller)
    n_rows, width = matrix.shape
    if isinstance(matrix, CSR):
        spans = host_spans(matrix.to("cpu", non_blocking=False))
        if not is_checked:
            spans = canonical(spans, width, f"The batch's {key!r}", resources, may_widen=True).spans()
        indptr, indices, data = np.append(0, spans.ends), spans.indices, spans.data
    else:
        values = matrix.float() if matrix.dtype in (torch.float16, torch.bfloat16) else matrix
        indptr, indices, data = np.arange(n_rows + 1) * width, np.arange(width), values.numpy(force=True)
    floats = data.reshape(-1).astype(np.result_type(data.dtype, np.float32), copy=False)
    is_dense = not isinstance(matrix, CSR)
    return HostRows(
        indptr, indices.astype(np.int32, copy=False), np.ascontiguousarray(floats), is_dense, width
    )
