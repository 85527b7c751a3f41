"""From what a format of the public protocol gives to a `Dataset`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cellpipes._formats import contract
from cellpipes._formats.contract import NO_MODALITY, Dataset, Element, ReadMeasured
from cellpipes._formats.protocol.checked import CheckedMatrix
from cellpipes._formats.protocol.contract import Matrix, Modality
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._imports import LazyModule, pd
from cellpipes._matrix.checks import check_counts
from cellpipes._types import Array

Reader: TypeAlias = Callable[[Any], Modality | Mapping[str, Modality] | None]

_in_memory = LazyModule("cellpipes._formats.anndata.matrices")


def read_with(read: Reader, format_name: str, source: object, name: str) -> Dataset | None:
    """Return the dataset that `read` finds in `source`, or None if it is in another format."""
    found = read(source)
    if found is None:
        return None
    if isinstance(found, Modality):
        return Dataset(name, {NO_MODALITY: _Adapted(found, name)}, format=format_name)
    if not isinstance(found, Mapping) or not all(isinstance(each, Modality) for each in found.values()):
        raise TypeError(
            f"The reader of the format {format_name!r} returned a {type(found).__name__} for {name}. "
            "It must return a cellpipes.formats.Modality, a dict of them by name, or None."
        )
    modalities: dict[str, contract.Modality] = {
        key: _Adapted(each, f"{name}:{key}") for key, each in found.items()
    }
    return Dataset(name, modalities, format=format_name)


class _Adapted(contract.Modality):
    def __init__(self, modality: Modality, name: str) -> None:
        self.name = name
        self.obs = _as_table(modality.obs, f"{name}:obs")
        self._var = _as_table(modality.var, f"{name}:var")
        check_counts(name, features=self._var.n_rows)
        self._matrices = dict(modality.matrices)
        self._unread = list(modality.unread)
        shape = (self.obs.n_rows, self._var.n_rows)
        self._measured = modality.measured and partial(_read_measured, modality.measured, shape, name)

    def elements(self) -> list[str]:
        return list(self._matrices)

    def var(self) -> Table:
        return self._var

    def other_parts(self) -> list[str]:
        return self._unread

    def open(self, path: str) -> Element:
        value, name = self._matrices[path], f"{self.name}:{path}"
        value = value() if callable(value) else value
        matrix = (
            CheckedMatrix(value, name) if isinstance(value, Matrix) else _in_memory.as_matrix(value, name)
        )
        revision = value.revision if isinstance(value, Matrix) else None
        if path.startswith("obsm/"):
            return Element(matrix, None, None, revision)
        return Element(matrix, self._var, self._measured, revision)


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


def _as_table(table: Table | pd.DataFrame, name: str) -> Table:
    if isinstance(table, Table):
        table.name = getattr(table, "name", name)
        return table
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame or a Table, not a {type(table).__name__}.")
    return FrameTable(table, name)
