"""Match the features of a list's datasets by name."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cellpipes._errors import listing
from cellpipes._formats.dataset import Element
from cellpipes._formats.tables import Table, as_names, read_names
from cellpipes._imports import pd
from cellpipes._matrix.matrix import Matrix
from cellpipes._matrix.views import move_columns
from cellpipes._types import Array


def name_bytes(names: Array) -> bytes:
    """Return names as bytes to hash. A list's bytes are those of its slices, joined."""
    return "\0".join([*names.tolist(), ""]).encode(errors="surrogatepass")


class NamedBy(NamedTuple):
    """A var table, and the column that names its features: None for its index."""

    table: Table
    column: str | None

    def names(self) -> Array:
        if self.column is None:
            return read_names(self.table)
        values = self.table.column(self.column)
        names = as_names(values)
        # Features without an id are not one and the same feature.
        missing = values.isna().to_numpy() | (names == "")
        return np.where(missing, read_names(self.table), names) if missing.any() else names

    def frame(self) -> pd.DataFrame:
        with self.table.opened():
            frame = self.table.frame()
            return frame if self.column is None else frame.set_axis(pd.Index(self.names()))


@dataclass(frozen=True)
class Features:
    """The columns of one matrix of the catalog."""

    width: int
    # For each dataset, the number of its list of names; -1 if it lacks the matrix.
    list_of: list[int]
    # For each distinct list: the first table that has it. Empty if the features have no names.
    tables: list[NamedBy]
    # For each distinct list: the column of each name, or -1. Empty if there is one list.
    targets: list[Array]

    def _firsts(self) -> list[tuple[NamedBy, Array]]:
        """Return each table with those of its rows that are the first to describe a feature, in order."""
        firsts, described = [], 0
        for table, targets in zip(self.tables, self.targets, strict=True):
            if len(rows := np.flatnonzero(targets >= described)):
                firsts.append((table, rows))
                described += len(rows)
        return firsts

    def names(self) -> Array | None:
        if not self.targets:
            return self.tables[0].names() if self.tables else None
        return np.concatenate([table.names()[rows] for table, rows in self._firsts()])

    def var(self) -> pd.DataFrame:
        if not self.targets:
            return self.tables[0].frame() if self.tables else pd.DataFrame(index=pd.RangeIndex(self.width))
        return pd.concat([table.frame().iloc[rows] for table, rows in self._firsts()])

    def measured(self) -> Array:
        list_of = np.array(self.list_of)
        if not self.targets:
            return np.broadcast_to((list_of >= 0)[:, None], (len(list_of), self.width))
        # The last row, which -1 picks, stays False.
        by_list = np.zeros((len(self.targets) + 1, self.width), bool)
        for row, targets in zip(by_list, self.targets, strict=False):
            row[targets[targets >= 0]] = True
        measured: Array = by_list[list_of]
        return measured


def join_features(
    elements: Sequence[Element | None], columns: Sequence[str | None], join: str | None
) -> tuple[Features, list[Matrix | None]]:
    """Return the joined features, and each dataset's matrix over them. `columns` name the features."""
    real = [(i, element) for i, element in enumerate(elements) if element is not None]
    named = {i: NamedBy(element.var, columns[i]) for i, element in real if element.var is not None}
    list_of = [-1 if element is None else 0 for element in elements]
    matrices = [None if element is None else element.matrix for element in elements]
    first = real[0][1]
    if len(real) == 1 or len(named) < len(real):
        _check_unnamed([element for _, element in real])
        return Features(first.matrix.shape[1], list_of, list(named.values()), []), matrices

    # Only codes are kept for each distinct list, so that a thousand files do not cost a thousand lists.
    vocabulary = pd.Index([], dtype=object)
    numbers: dict[bytes, int] = {}
    tables: list[NamedBy] = []
    coded: list[Array] = []
    for i, table in named.items():
        names = table.names()
        list_of[i] = numbers.setdefault(hashlib.sha256(name_bytes(names)).digest(), len(numbers))
        if list_of[i] == len(tables):
            codes = vocabulary.get_indexer(pd.Index(names, dtype=object))
            if (new := codes < 0).any():
                fresh, distinct = pd.factorize(names[new])
                codes[new] = len(vocabulary) + fresh
                vocabulary = pd.Index(np.concatenate([vocabulary.to_numpy(), distinct]), dtype=object)
            tables.append(table)
            coded.append(codes.astype(np.int32))
    if len(tables) == 1:
        return Features(first.matrix.shape[1], list_of, tables, []), matrices
    targets, width = _place(coded, vocabulary, [table.table.name for table in tables], join)
    moved = [
        None if matrix is None else move_columns(matrix, targets[number], width)
        for matrix, number in zip(matrices, list_of, strict=True)
    ]
    return Features(width, list_of, tables, targets), moved


def _check_unnamed(elements: list[Element]) -> None:
    first = elements[0]
    for other in elements[1:]:
        if (other.var is None) != (first.var is None):
            named, unnamed = (first, other) if other.var is None else (other, first)
            raise ValueError(
                f"The columns of {named.matrix.name} have names and those of {unnamed.matrix.name} have "
                "none, so they cannot be matched. Store both as DataFrames, or both as arrays."
            )
        if other.matrix.shape[1] != first.matrix.shape[1]:
            raise ValueError(
                f"{first.matrix.name} has {first.matrix.shape[1]} columns and {other.matrix.name} has "
                f"{other.matrix.shape[1]}, with no names to match them by."
            )


def _place(
    coded: list[Array], vocabulary: pd.Index, sources: list[str], join: str | None
) -> tuple[list[Array], int]:
    """Return the column of each name of each list, in order of first appearance, and the width."""
    lists_with = np.zeros(len(vocabulary), np.int64)
    for codes in coded:
        lists_with[codes] += 1  # Once for a name that repeats.
    in_all = lists_with == len(coded)
    hint = "If the files name their features in different ways, match them by a var column with var_names=."
    if join is None and not in_all.all():
        other = next(i for i, codes in enumerate(coded) if len(np.setxor1d(codes, coded[0])))
        odd = vocabulary[np.setxor1d(coded[other], coded[0])]
        raise ValueError(
            f"{sources[0]} and {sources[other]} have different features: {listing(odd, 3)} are in only one. "
            f'Pass join="inner" to keep the {in_all.sum()} that all files have, or join="outer" to keep all '
            f"{len(vocabulary)} and fill with zeros. {hint}"
        )
    examples = " and ".join(f"{listing(vocabulary[coded[i]], 1)} in {sources[i]}" for i in (0, 1))
    if join == "inner" and not in_all.any():
        raise ValueError(f"No feature is in every file: there are {examples}. {hint}")
    if lists_with.max(initial=0) == 1:
        warnings.warn(f"The files have no feature in common: there are {examples}. {hint}", stacklevel=2)

    kept = in_all if join == "inner" else np.ones(len(vocabulary), bool)
    column_of = np.full(len(vocabulary), -1, np.int32)
    targets, width = [], 0
    for codes, source in zip(coded, sources, strict=True):
        unclear = (np.bincount(codes, minlength=len(vocabulary)) > 1) & (lists_with > 1) & kept
        if unclear.any():
            raise ValueError(
                f"{source} repeats the feature names {listing(vocabulary[unclear], 3)}, so they cannot be "
                'matched between files. Match by a column of unique ids, such as var_names="gene_ids".'
            )
        columns = column_of[codes]
        new = np.flatnonzero((columns < 0) & kept[codes])
        columns[new] = column_of[codes[new]] = np.arange(width, width + len(new))
        width += len(new)
        targets.append(columns)
    return targets, width
