"""The first stage of every pipe: positions in, a batch out."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from cellpipes._catalog import Catalog, Column
from cellpipes._loading.parts import Stage, Step
from cellpipes._plan.randomness import derive_seed
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import name_of, require_result, user_code
from cellpipes._stages.densify import DensifyStage
from cellpipes._storage.matrix import Array, DenseRows, Matrix, Rows, RowSpans
from cellpipes._values import accelerator, csr
from cellpipes._values.batch import Batch
from cellpipes._values.rows import fill_dense
from cellpipes._values.tensors import NUMPY_FLOATS, as_tensor, cast_dense, dense_from_spans, host_empty

_SLICE_BYTES = 2 << 20


class Request(NamedTuple):
    """What to read for one batch."""

    rows: Rows
    positions: Rows
    cached: Mapping[str, RowSpans | DenseRows]


class Reader(Stage):
    name = "read"
    matrices: Mapping[str, Matrix]

    def read(self, request: Request, resources: Resources) -> Any:
        raise NotImplementedError

    def __call__(self, batch: Request, step: Step, resources: Resources) -> Any:
        return self.read(batch, resources)


def _column_tensor(values: Array) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values)


class CellReader(Reader):
    """Reads matrices, masks and columns. It holds no barcodes or tables, since workers get a copy of it."""

    def __init__(self, catalog: Catalog, assigned: Mapping[str, Column]) -> None:
        self.matrices = dict(catalog.matrices)
        self._by_row = {f"{key}_present": mask for key, mask in catalog.present.items()}
        self._by_row |= {key: column.values for key, column in catalog.columns.items() if key not in assigned}
        self._by_position = {key: column.values for key, column in assigned.items()}
        self._densify: DensifyStage | None = None

    def followed_by(self, following: Stage) -> tuple[Stage, ...]:
        if not isinstance(following, DensifyStage) or not set(following.keys) <= set(self.matrices):
            return (self, following)
        fused = copy.copy(self)
        fused.name, fused._densify = "read+densify", following
        return (fused,)

    def read(self, request: Request, resources: Resources) -> Batch:
        batch = Batch()
        for key, matrix in self.matrices.items():
            batch[key] = self._read_matrix(key, matrix, request, resources)
        for key, values in self._by_row.items():
            batch[key] = _column_tensor(values[request.rows])
        for key, values in self._by_position.items():
            batch[key] = _column_tensor(values[request.positions])
        batch["index"] = torch.from_numpy(request.rows.copy())
        return batch

    def _read_matrix(self, key: str, matrix: Matrix, request: Request, resources: Resources) -> Any:
        densify = self._densify if self._densify is not None and key in self._densify.keys else None
        pinned = densify is not None and densify.starts_pinning(resources)
        if (
            densify is not None
            and key not in request.cached
            and _streams(matrix, request.rows, densify.dtype)
        ):
            out = host_empty((len(request.rows), matrix.shape[1]), densify.dtype, pinned, resources)
            _read_into(matrix, request.rows, out.numpy(), resources)
            return out
        allocate = resources.allocate
        if densify is not None and pinned and not matrix.is_sparse:
            allocate = _pinning_allocator((len(request.rows), matrix.shape[1]), densify.dtype, allocate)
        found = request.cached[key] if key in request.cached else matrix.read(request.rows, allocate)
        if isinstance(found, RowSpans):
            if densify is None:
                return csr.from_spans(found, matrix.shape[1], matrix.name, resources)
            return dense_from_spans(found, matrix.shape[1], matrix.name, densify.dtype, pinned, resources)
        if isinstance(found, DenseRows):
            room = allocate((len(found.slots), matrix.shape[1]), matrix.dtype)
            found = np.take(found.values, found.slots, axis=0, out=room, mode="clip")
        # An array over a pinned tensor must stay that tensor, or its allocator would lose track of copies.
        values = found.base if isinstance(found.base, torch.Tensor) else as_tensor(found)
        return (
            values if densify is None else cast_dense(values, matrix.name, densify.dtype, pinned, resources)
        )


def _streams(matrix: Matrix, rows: Rows, dtype: torch.dtype) -> bool:
    """Tell whether these are many rows of a plain sparse file, which are best read a slice at a time."""
    layout = matrix.layout
    is_plain_file = matrix.is_sparse and not layout.in_memory and not layout.chunk_rows
    return is_plain_file and dtype in NUMPY_FLOATS and len(rows) * layout.row_bytes > 2 * _SLICE_BYTES


def _read_into(matrix: Matrix, rows: Rows, out: Array, resources: Resources) -> None:
    """Scatter each slice while it is still in the cache. Idle threads share the reading too."""
    length = max(1, int(_SLICE_BYTES / matrix.layout.row_bytes))
    alone = Resources(resources.allocate)

    def read_part(part: slice) -> int:
        for start in range(part.start, part.stop, length):
            chosen = slice(start, min(start + length, part.stop))
            spans = cast(RowSpans, matrix.read(rows[chosen], resources.allocate))
            fill_dense(spans, out[chosen], matrix.name, alone)
        return 0

    resources.split(read_part, len(rows), len(rows) // length)


def _pinning_allocator(
    final_shape: tuple[int, int], final_dtype: torch.dtype, allocate: Callable[..., Array]
) -> Callable[..., Array]:
    """Put a dense matrix that needs no cast straight into pinned memory."""

    def allocate_final(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if shape == final_shape and f"torch.{np.dtype(dtype).name}" == str(final_dtype):
            return accelerator.pinned_empty(shape, final_dtype).numpy()
        return allocate(shape, dtype)

    return allocate_final


class DatasetReader(Reader):
    """Calls a user's dataset: once a batch, or once an item if there is a `collate`."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        self.matrices = {}
        self.dataset, self.collate = dataset, collate

    @property
    def calls_user_code(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{'indexed' if self.collate is None else 'itemwise'}({type(self.dataset).__name__})"

    def __call__(self, batch: Request, step: Step, resources: Resources) -> Any:
        with user_code(derive_seed("dataset", *step.key)):
            return self.read(batch, resources)

    def read(self, request: Request, resources: Resources) -> Any:
        dataset, many = self.dataset, getattr(self.dataset, "__getitems__", None)
        if self.collate is not None:
            numbers = request.rows.tolist()
            items = many(numbers) if callable(many) else [dataset[number] for number in numbers]
            return require_result(self.collate(items), self.collate, "collate function")
        fetch = dataset.__getitem__ if hasattr(dataset, "__getitem__") else many or dataset
        batch = fetch(request.rows.copy())
        if batch is None:
            raise TypeError(f"{name_of(fetch)} returned None. It must return the batch.")
        return batch
