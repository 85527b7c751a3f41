"""What the start of a pipe reads from: a catalog's matrices and columns, or a user's dataset."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from cellpipes._cache.matrices import as_cache, device_of
from cellpipes._catalog.catalog import Catalog
from cellpipes._catalog.encoding import Column
from cellpipes._engine.stage import BatchInfo, Job, Stage
from cellpipes._matrix.matrix import DenseRows, RowReader, RowSpans
from cellpipes._packed.rows import PackedRows
from cellpipes._plan.profile import WasteWatch
from cellpipes._plan.seeds import derive_seed
from cellpipes._rowpass.numba_pass import SparseRows
from cellpipes._rowpass.operations import CellNumbers, PerCell
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import name_of, require_result, user_code
from cellpipes._types import Allocate, Array, Rows

# Rows that lie in a shuffle window's buffers.
HeldRows: TypeAlias = RowSpans | DenseRows | PackedRows


class ReadRequest(NamedTuple):
    """What to read for one batch."""

    rows: Rows
    positions: Rows
    # The rows of the matrices that a shuffle window has decoded.
    cached: Mapping[str, HeldRows]
    # In a batch of sets: the rows that only fill up a short one.
    repeat: Array | None = None
    # Among neighbours: the rows that hold the place of a missing one, and are to come out empty.
    padding: Array | None = None

    def part(self, some: slice) -> "ReadRequest":
        cached = {
            key: found._replace(slots=found.slots[some]) if isinstance(found, DenseRows) else found.part(some)
            for key, found in self.cached.items()
        }
        masks = (None if mask is None else mask[some] for mask in (self.repeat, self.padding))
        return ReadRequest(self.rows[some], self.positions[some], cached, *masks)


class JobRead(NamedTuple):
    """What to read for all of a job's batches."""

    # The first cell of each batch, and the number of all.
    bounds: list[int]
    labels: dict[str, Array]
    # By the matrices' keys.
    requests: dict[str, ReadRequest]

    def bounds_of(self, n_rows: int) -> list[int]:
        """Return the batches' bounds among this many rows. Neighbours have several for each cell."""
        n_cells = self.bounds[-1]
        return self.bounds if n_rows == n_cells else [bound * (n_rows // n_cells) for bound in self.bounds]


def join_requests(job: Job) -> tuple[ReadRequest, list[int]]:
    """Return one request for all of a job's batches, and the bounds of each within it."""
    requests: list[ReadRequest] = [batch.value for batch in job]
    bounds = [0, *itertools.accumulate(len(request.rows) for request in requests)]
    if len(requests) == 1:
        return requests[0], bounds
    cached: dict[str, HeldRows] = {}
    for key in requests[0].cached:  # They all point into one window.
        parts: list[Any] = [request.cached[key] for request in requests]
        if isinstance(first := parts[0], DenseRows):
            cached[key] = first._replace(slots=np.concatenate([part.slots for part in parts]))
        else:  # The first two fields have an entry for each row.
            starts, others = (np.concatenate([part[field] for part in parts]) for field in (0, 1))
            cached[key] = first._make((starts, others, *first[2:]))
    rows = np.concatenate([request.rows for request in requests])
    is_whole_source = requests[0].positions is requests[0].rows
    positions = rows if is_whole_source else np.concatenate([request.positions for request in requests])
    repeats = [request.repeat for request in requests if request.repeat is not None]
    return ReadRequest(rows, positions, cached, np.concatenate(repeats) if repeats else None), bounds


class Reader(Stage):
    """The stage that turns a `ReadRequest` into a batch."""

    name = "read"
    matrices: Mapping[str, RowReader]
    # Those that have the rows of the request, and not of partners.
    own_matrices: Mapping[str, RowReader]

    def watch_waste(self, rows: Rows) -> None:
        """Count a read of these rows towards the warning that recommends a cache."""

    def inputs(self) -> list[RowReader]:
        """Return all that the batches are read from."""
        return list(self.matrices.values())


class CellReader(Reader):
    """Reads matrices, masks and columns. It holds no barcodes or tables, since workers get a copy of it."""

    def __init__(self, catalog: Catalog, assigned: Mapping[str, Column]) -> None:
        self.matrices = self.own_matrices = dict(catalog.matrices)
        self._waste = WasteWatch()
        self._by_row = {f"{key}_present": mask for key, mask in catalog.present.items()}
        self._by_row |= {key: column.values for key, column in catalog.columns.items() if key not in assigned}
        self._by_position = {key: column.values for key, column in assigned.items()}
        # Where the rows are, if they are cached on a device.
        self.device = next(filter(None, map(device_of, self.matrices.values())), None)

    def in_torch_worker(self) -> tuple[Stage, ...]:
        if self.device is not None:
            raise RuntimeError(
                f"Cells that are cached on {self.device} cannot be read in a worker of torch's DataLoader, "
                "and need none. Use .loader(), or num_workers=0."
            )
        return (self,)

    def watch_waste(self, rows: Rows) -> None:
        for matrix in self.own_matrices.values():
            if len(rows) and self._waste.watches(matrix.read_profile):
                self._waste.add(matrix.name, matrix.read_profile, matrix.read_order(rows))

    def rows_per_cell(self, key: str) -> int:
        """Return how many rows a matrix has for each cell of a batch."""
        return 1

    def prepare(self, job: Job) -> JobRead:
        """Read the job's labels, and tell the rows of each matrix."""
        request, bounds = join_requests(job)
        return JobRead(bounds, self.labels(request), dict.fromkeys(self.own_matrices, request))

    def labels(self, request: ReadRequest) -> dict[str, Array]:
        """Return the masks, the columns and the index, as batches hold them."""
        found: dict[str, Array] = {key: values.take(request.rows) for key, values in self._by_row.items()}
        found |= {key: values.take(request.positions) for key, values in self._by_position.items()}
        found["index"] = request.rows.copy()
        if request.repeat is not None:
            found["repeat"] = request.repeat.copy()
        return {
            key: values.astype(np.int64, copy=False) if values.dtype.kind in "iu" else values
            for key, values in found.items()
        }

    def rows(self, key: str, request: ReadRequest, allocate: Allocate) -> SparseRows | Array:
        matrix, found = self.matrices[key], request.cached.get(key)
        if isinstance(found, DenseRows):
            room = allocate((len(found.slots), matrix.shape[1]), matrix.dtype)
            return np.take(found.values, found.slots, axis=0, out=room, mode="clip")
        if cache := as_cache(matrix):
            found = found or cache.read_packed(request.rows, allocate)
            assert isinstance(found, PackedRows)
            return found if matrix.is_sparse else cache.unpacked(found, allocate)
        return matrix.read(request.rows, allocate) if found is None else found

    def slice_length(self, key: str, request: ReadRequest, slice_bytes: int) -> int | None:
        """Return how many rows to take at a time, if the request has several times `slice_bytes`."""
        read_profile = self.matrices[key].read_profile
        is_large = len(request.rows) * read_profile.row_bytes > 2 * slice_bytes
        # Slices of chunked rows that no window holds would each decode the same chunks.
        can_slice = not read_profile.chunk_rows or key in request.cached
        return max(1, int(slice_bytes / read_profile.row_bytes)) if is_large and can_slice else None


def numbers_from_labels(sources: Sequence[PerCell], labels: Mapping[str, Array], n_rows: int) -> CellNumbers:
    """Return the numbers for a matrix of `n_rows`, from what `CellReader.labels` has read."""
    return {source: source(labels, n_rows, torch.device("cpu")) for source in sources}


def slices(part: slice, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, part.stop)) for start in range(part.start, part.stop, length))


class DatasetReader(Reader):
    """Calls a user's dataset: once a batch, or once an item if there is a `collate`."""

    calls_user_code = True

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None) -> None:
        methods = ["__getitem__", "__getitems__", *["__call__"] * (collate is None)]
        if not hasattr(type(dataset), "__len__") or not any(hasattr(dataset, method) for method in methods):
            raise TypeError(
                f"The dataset needs __len__ and __getitem__, which {type(dataset).__name__} lacks. "
                "For an iterable, use cellpipes.Batches over a datapipe."
            )
        self.matrices = self.own_matrices = {}
        self.dataset, self.collate = dataset, collate
        # len() refuses scipy's sparse matrices, which are datasets of rows like any other.
        self.n_rows: int = dataset.shape[0] if hasattr(dataset, "tocsr") else len(dataset)

    @classmethod
    def itemwise(cls, dataset: Any, collate: Callable[[list[Any]], Any]) -> "DatasetReader":
        if not callable(collate):
            raise TypeError(
                f"collate must be a function, not {collate!r}. For plain lists of items, pass list."
            )
        return cls(dataset, collate)

    def __repr__(self) -> str:
        return f"{'indexed' if self.collate is None else 'itemwise'}({type(self.dataset).__name__})"

    def __call__(self, batch: ReadRequest, info: BatchInfo, resources: Resources) -> object:
        with user_code(derive_seed("dataset", *info.key)):
            return self.read(batch)

    def read(self, request: ReadRequest) -> Any:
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
