"""The stage that turns sparse values into dense tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._imports import scipy
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.keys import value_at
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._values import csr
from cellpipes._values.containers import convert_contents, with_items
from cellpipes._values.tensors import cast_dense, tensor_if_array


@dataclass(frozen=True, eq=False, repr=False)
class DensifyStage(DescribedStage, PinningStage):
    # These keys are also cast if they are dense already.
    keys: tuple[str, ...]
    dtype: torch.dtype
    # No key was named, so every sparse value is meant, however deep it lies.
    everything: bool

    name = "densify"
    grows_batch = True

    def __repr__(self) -> str:
        return (
            f"densify({', '.join([*map(repr, () if self.everything else self.keys), f'dtype={self.dtype}'])})"
        )

    def schema_after(self, schema: Schema) -> Schema:
        dtype = str(self.dtype).removeprefix("torch.")
        for key, matrix in schema.matrices.items():
            if key in self.keys:
                row_bytes = matrix.width * self.dtype.itemsize
                schema = schema.with_matrix(
                    key, replace(matrix, is_sparse=False, dtype=dtype, row_bytes=row_bytes)
                )
        return schema

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        resources = self.with_pinning(resources)

        def densify_sparse(value: Any) -> Any:
            if isinstance(value, csr.CSR):
                return csr.densify(value, self.dtype, resources)
            if isinstance(value, torch.Tensor):
                return value if value.layout == torch.strided else densify_any(value.to_dense())
            if not scipy.sparse.issparse(value):
                return convert_contents(value, densify_sparse)
            if value.ndim != 2:
                return densify_any(value.toarray())
            spans = csr.scipy_spans(value)
            return csr.densify_spans(spans, value.shape[1], "A scipy matrix", self.dtype, resources)

        def densify_any(value: Any) -> Any:
            value = tensor_if_array(value)
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                return cast_dense(value, "A matrix in the batch", self.dtype, resources)
            return densify_sparse(value)

        if not self.everything:
            return with_items(batch, {key: densify_any(value_at(batch, key, self.name)) for key in self.keys})
        if self.keys and isinstance(batch, Mapping):
            batch = with_items(batch, {key: densify_any(batch[key]) for key in self.keys if key in batch})
        return densify_sparse(batch)
