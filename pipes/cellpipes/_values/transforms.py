"""Transforms of sparse and dense matrices. None changes its input or densifies it.

On the CPU they use numpy and numba, whose results do not depend on the number of threads.
"""

from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._kernels import transform as kernels
from cellpipes._kernels.gather import OUT_OF_RANGE, survey
from cellpipes._runtime.resources import Resources
from cellpipes._storage.matrix import Array, RowSpans
from cellpipes._values import csr, device_transforms
from cellpipes._values.csr import CSR
from cellpipes._values.rows import refuse_columns
from cellpipes._values.tensors import host_empty

AnyMatrix: TypeAlias = CSR | torch.Tensor


def _stored(matrix: AnyMatrix) -> torch.Tensor:
    return matrix.data if isinstance(matrix, CSR) else matrix


def _with_stored(matrix: AnyMatrix, values: torch.Tensor) -> AnyMatrix:
    return (
        csr.assemble(matrix.indptr, matrix.indices, values, matrix.shape)
        if isinstance(matrix, CSR)
        else values
    )


def _on_host(matrix: AnyMatrix) -> bool:
    values = _stored(matrix)
    return csr.runs_on_host(values) and values.dtype not in (torch.float16, torch.bfloat16)


def _float_like(values: torch.Tensor, resources: Resources) -> torch.Tensor:
    return host_empty(tuple(values.shape), device_transforms.float_type(values), False, resources)


def _checked(matrix: CSR) -> tuple[Array, Array, Array]:
    """Give arrays that a kernel may look up columns with."""
    spans = csr.host_spans(matrix)
    if survey(spans.starts, spans.ends, spans.indices, matrix.shape[1]) & OUT_OF_RANGE:
        refuse_columns(spans, matrix.shape[1], "A sparse matrix in the batch")
    return _indptr(spans), spans.indices, spans.data


def _indptr(spans: RowSpans) -> Array:
    return np.concatenate([np.zeros(1, np.int64), spans.ends])


def normalize(matrix: AnyMatrix, total: float, resources: Resources) -> AnyMatrix:
    if not _on_host(matrix):
        return _with_stored(matrix, device_transforms.normalized_values(matrix, total))
    out = _float_like(_stored(matrix), resources)
    if isinstance(matrix, CSR):
        spans = csr.host_spans(matrix)
        indptr, values = _indptr(spans), spans.data
    else:
        indptr, values = np.arange(len(matrix) + 1) * matrix.shape[1], matrix.numpy().ravel()
    kernels.scale_to_total(indptr, values, total, out.numpy().reshape(-1))
    return _with_stored(matrix, out)


def log1p(matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
    values = _stored(matrix)
    if not _on_host(matrix):
        return _with_stored(matrix, values.to(device_transforms.float_type(values)).log1p())
    out = _float_like(values, resources)
    np.log1p(values.numpy(), out=out.numpy(), dtype=out.numpy().dtype)
    return _with_stored(matrix, out)


def binarize(matrix: AnyMatrix, resources: Resources) -> AnyMatrix:
    values = _stored(matrix)
    if not _on_host(matrix):
        return _with_stored(matrix, (values != 0).to(values.dtype))
    out = host_empty(tuple(values.shape), values.dtype, False, resources)
    np.not_equal(values.numpy(), 0, out=out.numpy(), casting="unsafe")
    return _with_stored(matrix, out)


class PerFeature:
    """An array with an entry for each feature, copied once to each device that needs it."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._copies: dict[torch.device, torch.Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerFeature, (self.values,)

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            with torch.inference_mode(False):
                tensor = torch.from_numpy(self.values)
                dtype = device_transforms.widest_float(device) if tensor.is_floating_point() else tensor.dtype
                self._copies[device] = tensor.to(device, dtype)
        return self._copies[device]


def select(matrix: AnyMatrix, sources: PerFeature, numbers: PerFeature, resources: Resources) -> AnyMatrix:
    """Take new column `i` from `sources[i]`, or zeros where that is -1. `numbers` is the inverse."""
    width = len(sources.values)
    if not isinstance(matrix, CSR):
        return device_transforms.select_dense(matrix, sources.on(matrix.device))
    if not _on_host(matrix):
        return device_transforms.select_sparse(matrix, numbers.on(matrix.device), width)
    indptr, indices, data = _checked(matrix)
    new_indptr = np.empty_like(indptr)
    new_indices = resources.allocate(indices.shape, np.dtype(np.int32))
    new_data = resources.allocate(data.shape, data.dtype)
    kernels.renumber(indptr, indices, data, numbers.values, new_indptr, new_indices, new_data)
    # Not marked as owned, so that the few values kept are copied out of the large buffers.
    spans = RowSpans(new_indptr[:-1], new_indptr[1:], new_indices, new_data, owned=False)
    return csr.from_spans(spans, width, "A selected matrix", resources)


def tokenize(
    matrix: AnyMatrix, length: int, scale: PerFeature | None, pad: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(matrix, CSR):
        matrix = device_transforms.sparse_from_dense(matrix)
    if not _on_host(matrix):
        return device_transforms.tokenize(matrix, length, scale.on(matrix.device) if scale else None, pad)
    tokens, mask = np.full((len(matrix), length), pad, np.int64), np.zeros((len(matrix), length), bool)
    kernels.rank_features(*_checked(matrix), scale.values if scale else np.empty(0), tokens, mask)
    return torch.from_numpy(tokens), torch.from_numpy(mask)
