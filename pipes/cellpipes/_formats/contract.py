"""What a format gives, ours or a third party's: modalities, each of two tables and some matrices.

Reading a source finds only its structure. A matrix is opened when a caller asks for it by name.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cellpipes._errors import listing, reading
from cellpipes._formats.tables import FrameTable, Table, opened_together
from cellpipes._imports import LazyModule, pd, scipy
from cellpipes._io.location import Location
from cellpipes._matrix import checks
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans
from cellpipes._matrix.readers import MemoryDense, check_sparse_arrays
from cellpipes._plan.profile import ReadProfile
from cellpipes._types import Allocate, Array, Rows

# The one key in `Dataset.modalities` of an AnnData.
NO_MODALITY = ""
# Enough to tell counts from other values and to estimate a row's size, and quick to read from any matrix.
_SAMPLED_ROWS = 64
_OTHER_PARTS = {
    "obs": "holds columns, which obs= reads.",
    "obsp": "holds graphs, which .neighbors() reads. To load a graph's rows all the same, store it in obsm.",
    "uns": "is not arranged by cell. If this has a row for each cell, store it in obsm.",
    **dict.fromkeys(("var", "varm", "varp"), "has a row for each feature, not for each cell."),
}

MatrixLike: TypeAlias = "Matrix | Array | scipy.sparse.sparray | pd.DataFrame | RowReader | Element"
Matrices: TypeAlias = "Mapping[str, MatrixLike | Callable[[], MatrixLike]]"
# Returns a mask of datasets by features and each cell's row of it, or None if all cells measured all.
ReadMeasured: TypeAlias = Callable[[], tuple[Array, Array] | None]

_in_memory = LazyModule("cellpipes._formats.anndata.objects")


@dataclass(frozen=True, eq=False)
class Modality:
    """Cells by features, as in an AnnData.

    `var`, `unread` and each matrix or graph may be given as a function with no arguments that returns it.
    The function runs only if its part is needed.

    Attributes
    ----------
    obs, var
        A DataFrame indexed by barcode or feature name, or a `Table`, which is read only as needed.
    matrices
        `"X"`, `"layers/NAME"` or `"obsm/NAME"` to a `Matrix`, a numpy array or a scipy sparse matrix.
        In obsm, a DataFrame names its columns too.
    measured
        For data merged from datasets that measured different features: a picklable function that returns a
        bool array of datasets by features, and each cell's row of it. It may return None for no such array.
    unread
        The names of what else is stored, for `cellpipes repack` to report as left out.
    graphs
        Picklable matrices of cells by cells, by name. `.neighbors` finds each as `"obsp/NAME"`.
    name
        What messages call it. By default that is the source's name.

    Examples
    --------
    >>> import numpy as np, pandas as pd, cellpipes
    >>> obs, var = pd.DataFrame(index=["a", "b"]), pd.DataFrame(index=["CD3E"])
    >>> modality = cellpipes.formats.Modality(obs, var, {"X": np.float32([[1], [2]])})
    >>> toy = object()
    >>> cellpipes.formats.register("toy", lambda source: modality if source is toy else None)
    >>> cellpipes.open(toy).fetch([1])["X"].tolist()
    [[2.0]]
    """

    obs: Table | pd.DataFrame
    var: Table | pd.DataFrame | Callable[[], Table | pd.DataFrame | None] | None
    matrices: Matrices
    measured: ReadMeasured | None = None
    unread: Sequence[str] | Callable[[], Sequence[str]] = ()
    _: KW_ONLY
    graphs: Matrices = field(default_factory=dict)
    name: str = ""

    def named(self, name: str) -> Modality:
        """Return it as a `Dataset` holds it: with a name, unless it has one, and with `obs` as a `Table`."""
        name = self.name or name
        var = self.var if self.var is None or callable(self.var) else _as_var(self.var, name)
        return replace(self, obs=_as_table(self.obs, f"{name}:obs"), var=var, name=name)

    def open_var(self) -> Table | None:
        """Return the features of X and the layers, if they are known."""
        var = _called(self.var)
        return None if var is None else _as_var(var, self.name)

    def open(self, path: str) -> Element:
        """Open a matrix that a user has named, and check its shape against obs and var."""
        if path not in self.matrices:
            check_is_matrix_path(path, self.name)
            there = list(self.matrices)
            fix = f"Choose with matrices= from: {listing(there)}." if there else "It holds no matrix at all."
            raise KeyError(f"{self.name} has no {path}. {fix}")
        element = self._open_unchecked(path)
        matrix, var, obs = element.matrix, element.var, self.obs
        checks.check_counts(matrix.name, features=0 if var is None else var.n_rows)
        expected = (obs.n_rows, matrix.shape[1] if var is None else var.n_rows)
        if matrix.shape != expected:
            turned = " It seems to be transposed." if matrix.shape == expected[::-1] else ""
            features = "" if var is None else f" and {var.name} lists {var.n_rows} features"
            raise ValueError(
                f"{matrix.name} has shape {matrix.shape}, but {obs.name} lists {obs.n_rows} cells"
                f"{features}.{turned}"
            )
        return element

    def describe(self, path: str) -> Description:
        """Describe one of `matrices`, without converting it."""
        value = self.matrices[path]
        if isinstance(value, LazyMatrix):
            return value.describe()
        return Description.of(self._open_unchecked(path).matrix)

    def _open_unchecked(self, path: str) -> Element:
        value = _called(self.matrices[path])
        if isinstance(value, Element):
            return value
        if path.startswith("obsm/") and isinstance(value, pd.DataFrame):
            return frame_element(value, f"{self.name}:{path}")
        matrix = open_matrix(value, f"{self.name}:{path}")
        revision = value.revision if isinstance(value, Matrix) else None
        if path.startswith("obsm/"):
            return Element(matrix, None, None, revision)
        measured = self.measured and partial(_read_measured, self.measured, matrix.shape, self.name)
        return Element(matrix, self.open_var(), measured, revision)


class Matrix(ABC):
    """A stored matrix of cells by features, which gives rows on request.

    Several threads read it at once, and workers get it by fork or by pickle. It should therefore keep
    paths, and no open file.

    Attributes
    ----------
    shape, dtype
        Required. The type is bool, an integer or a float.
    is_sparse
        Whether `read` returns scipy sparse matrices, or else numpy arrays.
    chunk_rows
        How many rows are decoded together, however few are asked for; 0 if single rows are cheap. Above 0,
        a loader shuffles runs of rows, and reads many batches at a time.
    row_groups
        In place of `chunk_rows`: the number of rows in each group, for storage that decodes a group from
        its start. A shuffle then takes whole groups, or reads large ones from front to back, in steps that
        all come to one process. Set both where no read can go on from the last: its steps are then longer.
    stored_values
        About how many values are stored. It sizes the shuffle window. If None, the first rows are read.
    compression, layout
        The codec's name, and a word for how the values are stored, for `cellpipes inspect`.
    version
        Text that differs once the values do, such as `File.version`. It lets a later run reuse a cache
        folder without reading the values.
    revision
        The same, but equal in every copy of the data. A checkpoint is refused where it differs.

    Examples
    --------
    >>> import numpy as np, pandas as pd, cellpipes
    >>> class RowNumbers(cellpipes.formats.Matrix):
    ...     shape, dtype, is_sparse = (3, 1), np.dtype("float32"), False
    ...
    ...     def read(self, rows):
    ...         return np.float32(rows)[:, None]
    >>> obs, var = pd.DataFrame(index=["a", "b", "c"]), pd.DataFrame(index=["row"])
    >>> toy, modality = object(), cellpipes.formats.Modality(obs, var, {"X": RowNumbers()})
    >>> cellpipes.formats.register("toy", lambda source: modality if source is toy else None)
    >>> cellpipes.open(toy).fetch([2, 0])["X"].tolist()
    [[2.0], [0.0]]
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    is_sparse: bool = True
    chunk_rows: float = 0
    row_groups: Sequence[int] | Rows | None = None
    stored_values: int | None = None
    compression: str | None = None
    layout: str | None = None
    version: str | None = None
    revision: str | None = None

    @abstractmethod
    def read(self, rows: Rows) -> Array | scipy.sparse.sparray:
        """Return `rows`, which are at least one, ascending and distinct. The result is never changed."""

    def row_sizes(self, rows: Rows) -> Rows | None:
        """Return about how many values each of `rows` stores, or None for the mean. It sizes buffers."""
        return None


class OpenOptions(NamedTuple):
    """What a format is told about the source that it opens."""

    # Whether a chunk that may have been lost is read as the fill value, as `missing_chunks="fill"` asks.
    fills_gaps: bool = False
    # A file of a long list must be quick to open, and keep little in memory.
    is_in_long_list: bool = False


DEFAULT_OPTIONS = OpenOptions()


class Element(NamedTuple):
    """An open matrix, and the table of its columns: None if they have no names, as in an obsm array.

    A built-in format gives one in place of a matrix whose features are not those of `var`, such as raw/X.
    """

    matrix: RowReader
    var: Table | None
    measured: ReadMeasured | None = None
    # Text that a checkpoint must match, where the format can tell one state of the values from another.
    revision: str | None = None


@dataclass(frozen=True)
class Description:
    """What `cellpipes inspect` shows of a matrix."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    # "csr", "csc", "dense", "mtx", "csv" or "table".
    encoding: str
    compression: str | None
    stored_values: int
    # A few thousand stored values, as a vector.
    sample: Array
    # True for some columns of a stored matrix. `stored_values` and `sample` are then of the whole.
    is_part: bool = False

    @classmethod
    def of(cls, matrix: RowReader) -> Description:
        rows = matrix.read(np.arange(min(matrix.shape[0], _SAMPLED_ROWS)))
        if isinstance(rows, RowSpans):
            spans = zip(rows.starts, rows.ends, strict=True)
            sample = np.concatenate([rows.data[:0], *(rows.data[start:end] for start, end in spans)])
        else:
            sample = rows.ravel()
        return cls(
            matrix.shape, matrix.dtype, matrix.encoding, matrix.compression, matrix.stored_values, sample
        )

    def of_columns(self, width: int) -> Description:
        return replace(self, shape=(self.shape[0], width), is_part=True)


@dataclass(frozen=True)
class LazyMatrix:
    """A function that opens a matrix, with one that describes it, for where opening may convert it."""

    open: Callable[[], RowReader | Element]
    describe: Callable[[], Description]

    def __call__(self) -> RowReader | Element:
        return self.open()


@dataclass(frozen=True)
class Dataset:
    """One file, object or dict: what a list stacks. Its modalities have names, and `Table`s for obs."""

    name: str
    modalities: dict[str, Modality]
    # A MuData's global obs, var and obsm.
    global_part: Modality | None = None
    # As in MuData: 0 if the modalities share cells, 1 if they share features, -1 if both.
    axis: int = 0
    # The file format, as `cellpipes inspect` names it.
    format: str = ""
    # The file or folder that holds the values, for finding what lies beside it.
    location: Location | None = None
    # The files and folders that it is read from, as far as they are known. Nothing may be written there.
    paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for part in filter(None, [*self.modalities.values(), self.global_part]):
            checks.check_counts(part.name, cells=part.obs.n_rows)

    @property
    def is_plain(self) -> bool:
        return NO_MODALITY in self.modalities

    def opened(self) -> AbstractContextManager[object]:
        """Keep the dataset's files open within a block, so that many small reads cost less."""
        return opened_together(modality.obs for modality in self.modalities.values())

    def global_matrices(self) -> list[str]:
        """Return a MuData's own obsm, less the masks that it keeps there under the modalities' names."""
        paths = () if self.global_part is None else self.global_part.matrices
        masks = {f"obsm/{key}" for key in self.modalities}
        return [path for path in paths if path.startswith("obsm/") and path not in masks]

    def unread(self) -> list[str]:
        """Return what is neither a matrix of cells nor obs or var: uns, obsp, varm and so on."""
        return [
            f"{key}/{name}" if key else name
            for key, own in {NO_MODALITY: self.global_part, **self.modalities}.items()
            if own is not None
            for name in dict.fromkeys([*_called(own.unread), *(["obsp"] if own.graphs else [])])
        ]


def open_matrix(value: MatrixLike | Callable[[], MatrixLike], name: str) -> RowReader:
    """Return the reader of what a modality has among its `matrices` or `graphs`."""
    value = _called(value)
    if isinstance(value, RowReader):
        return value
    return _CheckedMatrix(value, name) if isinstance(value, Matrix) else _in_memory.as_matrix(value, name)


def frame_element(frame: pd.DataFrame, name: str) -> Element:
    """Return a DataFrame, as in obsm, as a matrix whose features are its columns."""
    kinds = [getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype)) for dtype in frame.dtypes]
    if others := [column for column, kind in zip(frame, kinds, strict=True) if kind.kind not in "biuf"]:
        raise TypeError(f"{name} is not a matrix: these columns are not numbers: {listing(others)}.")
    dtype = np.result_type(*set(kinds)) if kinds else np.dtype(np.float32)
    if frame.isna().any(axis=None):
        values = frame.to_numpy(np.result_type(dtype, np.float32), na_value=np.nan)
    else:
        values = frame.to_numpy(dtype)
    var = FrameTable(pd.DataFrame(index=frame.columns), f"{name} columns")
    return Element(MemoryDense(np.ascontiguousarray(values), name), var)


def check_is_matrix_path(path: str, name: str) -> None:
    """Refuse the parts of an AnnData that `matrices=` never reads, whether or not this one has them."""
    kind = path.removeprefix("raw/").partition("/")[0]
    if kind in _OTHER_PARTS:
        raise KeyError(
            f"{path} of {name} cannot be a batch's matrix: {kind} {_OTHER_PARTS[kind]} "
            "Choose with matrices= from X, layers/NAME, raw/X and obsm/NAME."
        )


def _called(part: Any) -> Any:
    return part() if callable(part) else part


def _as_table(table: Table | pd.DataFrame, name: str) -> Table:
    if isinstance(table, Table):
        table.name = getattr(table, "name", name)
        return table
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame or a Table, not a {type(table).__name__}.")
    return FrameTable(table, name)


def _as_var(var: Table | pd.DataFrame, name: str) -> Table:
    table = _as_table(var, f"{name}:var")
    checks.check_counts(name, features=table.n_rows)
    return table


def _read_measured(read: ReadMeasured, shape: tuple[int, int], name: str) -> tuple[Array, Array] | None:
    if (found := read()) is None:
        return None
    table, rows = np.asarray(found[0], bool), np.asarray(found[1])
    fits = table.shape[1:] == shape[1:] and rows.shape == shape[:1] and rows.dtype.kind in "iu"
    if not fits or (len(rows) and not 0 <= rows.min() <= rows.max() < len(table)):
        raise ValueError(
            f"`measured` of {name} must return a mask of datasets by its {shape[1]} features, and a row "
            f"number of that mask for each of its {shape[0]} cells. It gave {table.shape} and {rows.shape}."
        )
    return (table, rows) if len(rows) else None


class _CheckedMatrix(RowReader):
    """A format's `Matrix` as the loader reads it: any rows in any order, with every answer checked."""

    def __init__(self, source: Matrix, name: str) -> None:
        self._source, self.name = source, name
        self.shape = checks.matrix_shape(source.shape, name)
        self.dtype = checks.value_dtype(np.dtype(source.dtype), name)
        self.is_sparse, self.compression = source.is_sparse, source.compression
        self.encoding = source.layout or ("csr" if self.is_sparse else "dense")
        self.stored_values = self._count_values()
        value_bytes = self.dtype.itemsize + (4 if self.is_sparse else 0)
        edges = self._find_group_edges()
        self.guesses_sizes = self.is_sparse
        # To go on in a group where the last read stopped, a format must keep that group open.
        self.keeps = "open row groups" if edges is not None and not source.chunk_rows else None
        self.read_profile = ReadProfile(
            self.shape[0],
            value_bytes * self.stored_values / max(1, self.shape[0]),
            float(source.chunk_rows) if edges is None else self.shape[0] / (len(edges) - 1),
            group_edges=edges,
            restart_rows=0.0 if edges is None else float(source.chunk_rows),
        )

    def _find_group_edges(self) -> Rows | None:
        if self._source.row_groups is None:
            return None
        sizes = np.asarray(self._source.row_groups, np.int64)
        if sizes.ndim != 1 or (sizes < 0).any() or sizes.sum() != self.shape[0]:
            raise ValueError(
                f"The row_groups of {self.name} must be sizes that add up to its {self.shape[0]} rows."
            )
        return np.unique([0, *sizes.cumsum()]) if self.shape[0] else None

    def _count_values(self) -> int:
        if not self.is_sparse or not self.shape[0]:
            return self.shape[0] * self.shape[1]
        if self._source.stored_values is not None:
            return int(self._source.stored_values)
        rows = np.arange(min(self.shape[0], _SAMPLED_ROWS))
        sizes = self._source.row_sizes(rows)
        mean = self._read(rows).nnz / len(rows) if sizes is None else np.mean(sizes)
        return round(float(mean) * self.shape[0])

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans | Array:
        distinct, slots = np.unique(rows, return_inverse=True)
        if not self.is_sparse:
            out = allocate((len(rows), self.shape[1]), self.dtype)
            if len(rows):
                out[...] = np.asarray(self._read(distinct))[slots]
            return out
        if not len(rows):
            return RowSpans(slots, slots, np.empty(0, np.int32), np.empty(0, self.dtype), owned=True)
        found = self._read(distinct)
        indptr = found.indptr.astype(np.int64)
        indices, data = np.ascontiguousarray(found.indices), np.ascontiguousarray(found.data, self.dtype)
        return RowSpans(indptr[slots], indptr[slots + 1], indices, data, owned=False)

    def _read(self, rows: Rows) -> Any:
        """Return a CSR matrix if this one is sparse, and otherwise an array."""
        with reading(self.name):
            found = self._source.read(rows.astype(np.int64, copy=False))
        reader = f"{type(self._source).__name__}.read, for {self.name},"
        if scipy.sparse.issparse(found) != self.is_sparse or not hasattr(found, "dtype"):
            raise TypeError(f"{reader} returned a {type(found).__name__}, but is_sparse is {self.is_sparse}.")
        if found.shape != (len(rows), self.shape[1]):
            raise ValueError(f"{reader} returned the shape {found.shape} for {(len(rows), self.shape[1])}.")
        if not np.can_cast(found.dtype, self.dtype):
            raise TypeError(f"{reader} returned {found.dtype} values, but its dtype is {self.dtype}.")
        if self.is_sparse:
            found = found.tocsr()  # type: ignore[union-attr]
            check_sparse_arrays(found, len(rows), self.name)
        return found

    def row_sizes(self, rows: Rows) -> Rows:
        if not self.is_sparse or not len(rows):
            return np.full(len(rows), self.shape[1], np.int64)
        distinct, slots = np.unique(rows, return_inverse=True)
        sizes = self._source.row_sizes(distinct)
        if sizes is None:
            return np.full(len(rows), -(-self.stored_values // self.shape[0]), np.int64)
        return np.asarray(sizes).astype(np.int64).clip(0)[slots]

    def provenance(self) -> Provenance | None:
        return None if self._source.version is None else [(self.name, self._source.version)]
