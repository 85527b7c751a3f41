"""Write one modality of several sources as one AnnData."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import h5py
import numpy as np
import pandas as pd
from tqdm import tqdm

from cellpipes._catalog.feature_matching import join_features
from cellpipes._catalog.features import Features
from cellpipes._catalog.measured import Item, Measured
from cellpipes._catalog.obs_columns import stack_column
from cellpipes._catalog.open import Address
from cellpipes._catalog.pairing import AlignedTable, Pairing
from cellpipes._errors import ConflictError, choices
from cellpipes._formats.contract import NO_MODALITY, Element, Modality, open_element
from cellpipes._imports import scipy
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.memory import MemoryCSR
from cellpipes._matrix.views import stack, take_rows
from cellpipes._repack.matrices import write_csr, write_dense
from cellpipes._repack.tables import mapping, tag, write_table
from cellpipes._types import Array

NamedColumns = Iterable[tuple[str, pd.Series]]


@dataclass
class Writer:
    """The options of one repack, and the record of what it wrote and left out."""

    join: str | None
    var_names: str | None
    # Whether the user named the matrices, so that none may be passed over.
    strict: bool
    # It counts rows.
    bar: tqdm
    written: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _matched_by_column: bool = False
    _var_columns: list[str] = field(default_factory=list)

    def anndata(
        self,
        group: h5py.Group,
        parts: Sequence[Modality],
        matrices: dict[str, Address],
        barcodes: pd.Index,
        columns: NamedColumns,
    ) -> pd.Index:
        """Write the parts' cells one after another, and return the features' names."""
        tag(group, "anndata")
        for name in ("layers", "obsm", "obsp", "uns", "varm", "varp"):
            mapping(group, name)
        self.table(group, "obs", barcodes, columns)
        var: pd.DataFrame | None = None
        for path, origin in matrices.items():
            if path.startswith("obsm/"):
                self.obsm(group, path, origin, parts, [None] * len(parts), barcodes)
            elif path == "raw/X":
                raw = tag(group.create_group("raw"), "raw")
                mapping(raw, "varm")
                own = self._matrix(group, path, origin, parts, None)
                self.table(raw, "var", own.index, own.items())
            else:
                own = self._matrix(group, path, origin, parts, var)
                var = own if var is None else var
        if var is None:
            features, _ = self._joined([_without_values(part) for part in parts])
            var = features.var()
        self.table(group, "var", var.index, var.items())
        return var.index

    def table(self, group: h5py.Group, name: str, index: pd.Index, columns: NamedColumns) -> None:
        where = f"{group.name}/{name}".removeprefix("/mod").lstrip("/")
        refused = write_table(group, name, index, columns)
        self.left_out += [f"the column {column!r} of {where} (HDF5 cannot name it)" for column in refused]

    def columns(self, pairings: Sequence[Pairing], names: Iterable[str]) -> Iterator[tuple[str, pd.Series]]:
        for name in dict.fromkeys(names):
            try:
                if values := stack_column(pairings, name):
                    yield name, values.series
            except ConflictError as error:
                self.left_out.append(f"the column {name!r} ({str(error).rstrip('.')})")

    def own_columns(self, parts: Sequence[Modality]) -> Iterator[tuple[str, pd.Series]]:
        pairings = [
            Pairing(part.name, part.obs.n_rows, {NO_MODALITY: AlignedTable(part.obs, None)}) for part in parts
        ]
        return self.columns(pairings, (name for part in parts for name in part.obs.columns))

    def obsm(
        self,
        group: h5py.Group,
        path: str,
        origin: Address,
        parts: Sequence[Modality],
        rows: Sequence[Array | None],
        barcodes: pd.Index,
    ) -> None:
        """Write these rows of each part. Embeddings stay dense, and tables stay tables."""
        self.bar.set_description(str(origin))
        try:
            elements = [open_element(part, origin.path) for part in parts]
            features, moved = join_features(elements, [None] * len(parts), self.join)
        except (TypeError, ValueError) as error:
            if self.strict:
                raise
            self.left_out.append(f"{origin} ({str(error).rstrip('.')})")
            self.bar.update(len(barcodes))
            return
        matrix = _stacked([each and take_rows(each, at) for each, at in zip(moved, rows, strict=True)])
        if matrix.is_sparse:
            write_csr(group, path, matrix, self.bar.update)
        elif not origin.path.startswith("obsm/") or (names := features.names()) is None:
            write_dense(group, path, matrix, self.bar.update)
        else:
            frame = pd.DataFrame(matrix.read(np.arange(len(barcodes))), columns=names)
            self.table(group, path, barcodes, frame.items())
            self.bar.update(len(barcodes))
        self._record(origin, path)

    def check_var_names(self) -> None:
        if self.var_names is not None and not self._matched_by_column:
            known = dict.fromkeys(self._var_columns)
            raise KeyError(f"There is no var column {self.var_names!r}. {choices(self.var_names, known)}")

    def _matrix(
        self,
        group: h5py.Group,
        path: str,
        origin: Address,
        parts: Sequence[Modality],
        var: pd.DataFrame | None,
    ) -> pd.DataFrame:
        """Write a matrix whose features must be those of `var`, if that is given, and return its own."""
        self.bar.set_description(str(origin))
        elements = [open_element(part, origin.path) for part in parts]
        features, moved = self._joined(elements)
        own = features.var()
        if var is not None and not own.index.equals(var.index):
            raise ValueError(
                f"{origin} cannot be written as {path}: X and the layers share one var, and it has other "
                "features. Leave one of them out."
            )
        items = [Item(element.matrix.shape[0], element.measured) for element in elements]
        if var is None and not Measured(features, items).mask().patterns.all():
            if self.join != "outer":
                raise ValueError(
                    f"Some cells of {origin} did not measure every feature, and the new file could not tell "
                    'those from measured zeros. To write them as zeros, pass join="outer". A cache folder '
                    "keeps the difference."
                )
            self.notes.append(f"In {origin}, features that a source lacks are zeros, like measured ones.")
        write_csr(group, path, _stacked(moved), self.bar.update)
        self._record(origin, path)
        return own

    def _joined(self, elements: list[Element]) -> tuple[Features, list[RowReader | None]]:
        known = [[] if each.var is None else each.var.columns for each in elements]
        # A source without the column is matched by its index, which may hold the same ids.
        columns = [self.var_names if self.var_names in own else None for own in known]
        self._matched_by_column |= any(columns)
        self._var_columns += known[0]
        return join_features(elements, columns, self.join)

    def _record(self, origin: Address, path: str) -> None:
        self.written.append(str(origin) if origin.path == path else f"{origin} as {path}")


def _stacked(parts: Sequence[RowReader | None]) -> RowReader:
    return stack(parts, [part.shape[0] for part in parts if part is not None])


def _without_values(part: Modality) -> Element:
    """Stand in for X where none is written, so that the features can be joined all the same."""
    if (var := part.var()) is None:
        raise ValueError(f"{part.name} has no var, so its features are unknown.")
    return Element(MemoryCSR(scipy.sparse.csr_array((part.obs.n_rows, var.n_rows)), part.name), var)
