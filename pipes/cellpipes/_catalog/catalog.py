"""What `open` knows about the cells, as the layers above see it."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from cellpipes._catalog.encoding import Codings, Column, encode_column
from cellpipes._catalog.features import FeatureMask, Measured
from cellpipes._catalog.naming import name_bytes
from cellpipes._catalog.obs_columns import ObsValues, column_names, stack_all_columns, stack_column
from cellpipes._catalog.pairing import Pairing, visit_datasets
from cellpipes._errors import choices
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader
from cellpipes._plan.seeds import digest
from cellpipes._types import Array

# Hexadecimal digits. Checkpoints store digests of this length.
DIGEST_LENGTH = 16
# Remote datasets of up to this many cells are read ahead, dozens at once. Each takes up to 4 MB.
_FEW_BARCODES = 50_000

T = TypeVar("T")


class ObsOptions(NamedTuple):
    """The arguments of `open` that are about obs columns, checked."""

    # Batch key to column.
    obs: dict[str, str]
    categories: dict[str, pd.Index]
    # Whether a label outside `categories` gets the code -1.
    drops_unknown: bool
    source: str | None
    # The user's label for each list item. By default they are labelled with their paths.
    source_labels: list[Hashable] | None

    @property
    def column_keys(self) -> list[str]:
        return [*self.obs, *([] if self.source is None else [self.source])]


class Narrowing(NamedTuple):
    """The features that `select` has kept of a matrix, or that a map has given it."""

    var: pd.DataFrame
    measured: FeatureMask
    # Identifies this choice in a checkpoint.
    digest: str
    verb: str = "selected"


class Catalog:
    """The stacked datasets of one `open` or `concat` call. Row `i` of every matrix and column is cell `i`.

    It keeps only the datasets' tables, graphs and chosen matrices. It is picklable, and holds no open file.
    Where a method takes `cells`, they ascend and do not repeat, and None stands for all.
    """

    def __init__(
        self,
        options: ObsOptions,
        pairings: list[Pairing],
        elements: Mapping[str, str],
        matrices: dict[str, RowReader],
        measured: dict[str, Measured],
        present: dict[str, NDArray[np.bool_]],
        modality_of: Mapping[str, str],
    ) -> None:
        self._options, self.pairings, self._elements = options, pairings, elements
        self.source_column, self.drops_unknown = options.source, options.drops_unknown
        # The `source=` column again, if its labels are the items' paths.
        self.path_column = options.source if options.source_labels is None else None
        # Empty until it is needed. Copies share it, since it takes a read of all barcodes.
        self._fingerprint: dict[str, str] = {}
        # Copies share it.
        self.codings = Codings()
        self._narrowings: tuple[tuple[str, Narrowing], ...] = ()
        self._masked: frozenset[str] = frozenset()
        # By the matrices' keys. One that is missing here is a modality of its own.
        self.modality_of = modality_of
        self.n_cells = sum(pairing.n_cells for pairing in pairings)
        # By batch key. A cell that lacks the matrix has a row of zeros.
        self.matrices: Mapping[str, RowReader] = matrices
        # By the matrices' keys. Empty if batches carry no presence masks.
        self.present: Mapping[str, NDArray[np.bool_]] = present
        # By the matrices' keys: a table indexed by feature name, and a mask of datasets by features.
        self.var = LazyMapping({key: own.features.var for key, own in measured.items()})
        self.measured = LazyMapping({key: own.mask for key, own in measured.items()})
        # By the matrices' keys: what tells each cell's row of that mask.
        self.measured_rows: Mapping[str, Measured] = measured
        known = self.obs_names() if options.categories else []
        for name in options.categories:
            if name not in known:
                raise KeyError(f"categories= names {name!r}, which is not a column. {choices(name, known)}")
        # By batch key: what `obs=` and `source=` asked for.
        self.columns = {key: self._encode(key) for key in options.column_keys}

    def with_matrices(self, matrices: Mapping[str, RowReader], narrowed: Mapping[str, Narrowing]) -> Catalog:
        """Return the same cells with some matrices replaced. Those in `narrowed` have fewer features."""
        other = copy.copy(self)
        other.matrices = {**self.matrices, **matrices}
        other.var = self.var.updated({key: kept.var for key, kept in narrowed.items()})
        other.measured = self.measured.updated({key: kept.measured for key, kept in narrowed.items()})
        other._narrowings = (*self._narrowings, *narrowed.items())
        return other

    def with_copy(self, key: str, out: str) -> Catalog:
        """Return the same cells with the matrix `key` under `out` too, for `with_matrices` to map it."""

        def both(by_key: Mapping[str, T]) -> dict[str, T]:
            return {**by_key, out: by_key[key]} if key in by_key else dict(by_key)

        other = copy.copy(self)
        other.matrices, other.present = both(self.matrices), both(self.present)
        other.measured_rows, other._elements = both(self.measured_rows), both(self._elements)
        other.modality_of = {**self.modality_of, out: self.modality_of.get(key, key)}
        other._narrowings += tuple((out, kept) for name, kept in self._narrowings if name == key)
        other._fingerprint = {}
        return other

    def with_new_matrix(self, key: str, element: str, matrix: RowReader, measured: Measured) -> Catalog:
        """Return the same cells with one more matrix, which all have. Checkpoints call it `element`."""
        other = self.with_matrices({key: matrix}, {})
        other.var = self.var.updated({key: measured.features.var()})
        other.measured = self.measured.updated({key: measured.mask()})
        other.measured_rows = {**self.measured_rows, key: measured}
        other._elements, other._fingerprint = {**self._elements, key: element}, {}
        return other

    def without_rows(self, matrices: Mapping[str, RowReader], is_absent: NDArray[np.bool_]) -> Catalog:
        """Return the same cells with some matrices replaced by ones that the cells `is_absent` lack."""
        other = self.with_matrices(matrices, {})
        other.present = {
            **self.present,
            **{key: self.present.get(key, True) & ~is_absent for key in matrices},
        }
        other._masked = self._masked.union(matrices)
        return other

    def with_only(self, *keys: str) -> Catalog:
        """Return the same cells with no matrices but those among `keys`."""
        other = copy.copy(self)
        other.matrices = {name: matrix for name, matrix in self.matrices.items() if name in keys}
        return other

    def has_cells_of(self, other: Catalog) -> bool:
        """Return whether both come from one `open` call."""
        return self.pairings is other.pairings

    def barcode_slices(self, cells: Array | None = None) -> Iterator[Array]:
        def read(pairing: Pairing, own: Array | None) -> Iterable[Array]:
            slices = pairing.barcode_slices(own)
            return list(slices) if pairing.n_cells <= _FEW_BARCODES else slices

        for slices in visit_datasets(read, self.pairings, cells, "reading barcodes"):
            yield from slices

    def barcodes(self, cells: Array | None = None) -> pd.Index:
        """Return barcodes in pandas' type for strings. Where that is Arrow's, few are ever Python objects."""
        return pd.Index([""])[:0].append([pd.Index(names) for names in self.barcode_slices(cells)])

    def _stored_names(self) -> list[str]:
        return list(dict.fromkeys(name for pairing in self.pairings for name in column_names(pairing)))

    def obs_names(self) -> list[str]:
        """Return every name that `obs_values` knows, without reading a column."""
        return list(dict.fromkeys([*self._stored_names(), *self._options.column_keys]))

    def obs_values(self, name: str, cells: Array | None = None, *, code_text: bool) -> ObsValues:
        """Read one column by batch key, bare name or `modality:name`, at its stored precision."""
        if name == self._options.source:
            return self._source(cells)
        column = self._options.obs.get(name, name)
        values = stack_column(self.pairings, column, cells, code_text=code_text)
        if values is None:
            where = self.pairings[0].name + (" or the other items" if len(self.pairings) > 1 else "")
            names = self._stored_names() if name in self._options.obs else self.obs_names()
            raise KeyError(f"There is no obs column {column!r} in {where}. {choices(column, names)}")
        return values

    def _source(self, cells: Array | None) -> ObsValues:
        names = pd.Index([pairing.name for pairing in self.pairings])
        if (labels := self._options.source_labels) is not None:
            if not len(labels) == len(set(labels)) == len(names):
                raise ValueError(f"source= needs {len(names)} different labels, one for each item: {labels}.")
            names = pd.Index(labels)
        elif not names.is_unique:
            names = pd.Index([f"{name} (item {i})" for i, name in enumerate(names)])
        datasets = np.arange(len(names), dtype=np.min_scalar_type(-len(names)))
        codes = np.repeat(datasets, [pairing.n_cells for pairing in self.pairings])
        column = pd.Categorical.from_codes(codes if cells is None else codes[cells], names)
        return ObsValues(pd.Series(column))

    def fixed_labels(self, name: str) -> pd.Index | None:
        """Return the labels that `categories=` lists for a column, by its batch key or its stored name."""
        categories = self._options.categories
        return categories.get(name, categories.get(self._options.obs.get(name, name)))

    def _encode(self, name: str) -> Column:
        series = self.obs_values(name, code_text=True).series
        return encode_column(series, name, self.fixed_labels(name), drops_unknown=self.drops_unknown)

    def obs(self, cells: Array | None = None) -> pd.DataFrame:
        """Read all columns, indexed by barcode, less those about which modalities or files conflict."""
        stored = stack_all_columns(self.pairings, self._stored_names(), cells)
        columns = stored | {key: stored[name] for key, name in self._options.obs.items()}
        if self._options.source is not None:
            columns[self._options.source] = self._source(cells)
        arrays = {name: values.series.array for name, values in columns.items()}
        return pd.DataFrame(arrays, index=self.barcodes(cells))

    def fingerprint(self) -> dict[str, str]:
        """Describe the barcodes and each matrix's element and features in a few short strings.

        Checkpoints store it, so it depends on no path, storage format or library version.
        """
        if not self._fingerprint:
            self._fingerprint.update(self._digests())
        described = dict(self._fingerprint)
        for key, kept in self._narrowings:
            described[f"matrix {key}"] += f"; {len(kept.var)} {kept.verb}, {kept.digest}"
        for key in self._masked:
            described[f"matrix {key}"] += f"; masked, {digest(np.packbits(self.present[key]))}"
        return described

    def _digests(self) -> dict[str, str]:
        summary = hashlib.sha256()
        for barcodes in self.barcode_slices():
            summary.update(name_bytes(barcodes))
        described = {"barcodes": f"{self.n_cells} cells, {summary.hexdigest()[:DIGEST_LENGTH]}"}
        for key, measured in self.measured_rows.items():
            names = measured.features.names()
            mark = "unnamed" if names is None else hashlib.sha256(name_bytes(names)).hexdigest()
            text = f"{self._elements[key]}, {measured.features.width} features, {mark[:DIGEST_LENGTH]}"
            described[f"matrix {key}"] = text + measured.features.describe_maps()
        return described


class LazyMapping(Mapping[str, T]):
    """Calls a key's function once, and keeps the value. A pickle holds only the functions."""

    def __init__(self, loaders: Mapping[str, Callable[[], T]]) -> None:
        self._loaders = loaders
        self._values: dict[str, T] = {}

    def __getitem__(self, key: str) -> T:
        if key not in self._values:
            self._values[key] = self._loaders[key]()
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_values": {}}

    def loader(self, key: str) -> Callable[[], T]:
        """Return a picklable function that looks `key` up."""
        return partial(self.__getitem__, key)

    def updated(self, values: Mapping[str, T]) -> LazyMapping[T]:
        """Return a mapping that has `values` in place of these keys' own."""
        replaced = {key: partial(values.__getitem__, key) for key in values}
        return LazyMapping({key: self.loader(key) for key in self} | replaced)
