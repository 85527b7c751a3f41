"""Match the features of a list's datasets by name."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from cellpipes._catalog.features import Features, NamedBy, name_bytes
from cellpipes._errors import listing, warn
from cellpipes._formats.contract import Element
from cellpipes._imports import pd
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import move_columns
from cellpipes._types import Array


class _NameLists:
    """The distinct lists of feature names. Each is kept as codes, once, however many files have it."""

    def __init__(self) -> None:
        self.vocabulary = pd.Index([], dtype=object)
        self.tables: list[NamedBy] = []
        self.coded: list[Array] = []
        # The lists' numbers, by a digest of the names, and by one of the bytes that store them.
        self._by_names: dict[bytes, int] = {}
        self._by_bytes: dict[bytes, int] = {}
        # Most files are like the one before, and comparing bytes is twenty times faster than hashing them.
        self._last: tuple[list[bytes], int] = [], -1

    def add(self, table: NamedBy) -> int:
        """Return the number of the table's list. Names are decoded only if their stored bytes are new."""
        stored = table.stored_bytes()
        if stored is None:
            return self._add_names(table)
        if stored != self._last[0]:
            digest = b"".join(hashlib.sha256(piece).digest() for piece in stored)
            if digest not in self._by_bytes:
                self._by_bytes[digest] = self._add_names(table)
            self._last = stored, self._by_bytes[digest]
        return self._last[1]

    def _add_names(self, table: NamedBy) -> int:
        names = table.names()
        number = self._by_names.setdefault(hashlib.sha256(name_bytes(names)).digest(), len(self.tables))
        if number == len(self.tables):
            codes = self.vocabulary.get_indexer(pd.Index(names, dtype=object))
            if (new := codes < 0).any():
                fresh, distinct = pd.factorize(names[new])
                codes[new] = len(self.vocabulary) + fresh
                self.vocabulary = pd.Index(
                    np.concatenate([self.vocabulary.to_numpy(), distinct]), dtype=object
                )
            self.tables.append(table)
            self.coded.append(codes.astype(np.int32))
        return number


def join_features(
    elements: Sequence[Element | None], columns: Sequence[str | None], join: str | None
) -> tuple[Features, list[RowReader | None]]:
    """Return the joined features, and each dataset's matrix over them. `columns` name the features."""
    real = [(i, element) for i, element in enumerate(elements) if element is not None]
    named = {i: NamedBy(element.var, columns[i]) for i, element in real if element.var is not None}
    list_of = [-1 if element is None else 0 for element in elements]
    matrices = [None if element is None else element.matrix for element in elements]
    first = real[0][1]
    if len(real) == 1 or len(named) < len(real):
        _check_unnamed([element for _, element in real])
        return Features(first.matrix.shape[1], list_of, list(named.values()), []), matrices

    lists = _NameLists()
    for i, table in named.items():
        list_of[i] = lists.add(table)
    tables = lists.tables
    if len(tables) == 1:
        return Features(first.matrix.shape[1], list_of, tables, []), matrices
    targets, width = _place(lists.coded, lists.vocabulary, [table.table.name for table in tables], join)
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
        warn(f"The files have no feature in common: there are {examples}. {hint}")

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
