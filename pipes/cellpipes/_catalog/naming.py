"""What a file's features are called: by its index, by a var column, or as a function or mapping has it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cellpipes._errors import choices, listing
from cellpipes._formats.containers.tables import GroupTable
from cellpipes._formats.regions.intervals import is_interval
from cellpipes._formats.tables import Table, as_names, read_names
from cellpipes._imports import pd
from cellpipes._io.many import for_each_file
from cellpipes._matrix.columns import ColumnMap, pairs_in_ranges
from cellpipes._types import Array

# The column of var that keeps the names which were replaced. If it is taken, underscores are added.
OLD_NAMES = "original_name"


class Renaming:
    """New names for old ones, from a function, a mapping, a Series or a table of pairs."""

    def __init__(self, given: object, option: str) -> None:
        self._option, self._is_column = option, isinstance(given, pd.Series)
        self._function: Callable[[str], object] | None = None
        if callable(given) and not isinstance(given, Mapping):
            self._function = given
            return
        old, new = _as_pairs(given, option)
        # The old names as they were given, and the places among them that have a new one.
        self._listed, (rows, new) = _as_text(old), _spelled(new)
        self._by_place, order = (rows, new), np.argsort(self._listed[rows], kind="stable")
        self._old, self._new = self._listed[rows[order]], new[order]

    def pairs(self, names: Array) -> tuple[Array, Array]:
        """Return the ascending places in `names` that get a new name, once for each, and those names."""
        if self._function is not None:
            places, new = _spelled(np.fromiter(map(self._function, names), object, len(names)))
        elif np.array_equal(names, self._listed):
            # A column of var. Two features of one symbol must not each get the other's id too.
            places, new = self._by_place
        else:
            places, rows = pairs_in_ranges(
                *(self._old.searchsorted(names, side) for side in ("left", "right"))
            )
            new = self._new[rows]
            if self._is_column:
                self._refuse_repeats(names)
        is_first = ~pd.DataFrame({"place": places, "name": new}).duplicated().to_numpy()
        return places[is_first], new[is_first]

    def _refuse_repeats(self, names: Array) -> None:
        """Refuse a part of a var column, which no longer tells apart the features of one name."""
        has_several = (self._old[1:] == self._old[:-1]) & (self._new[1:] != self._new[:-1])
        repeats = pd.Index(names[pd.Index(names).duplicated()])
        if len(unclear := repeats.intersection(self._old[1:][has_several])):
            raise ValueError(
                f"Several features are named {listing(unclear, 3)}, and {self._option} has several entries "
                "for that name, so it is unclear which is whose. Pass a whole column of var, with NaN for "
                "the features that get no name. If each is to get them all, pass (old, new) pairs to "
                "map_features()."
            )

    def unmatched(self, names: Array, source: str) -> KeyError:
        listed = "" if self._function else f" It has new names for {listing(self._old[:3])}."
        return KeyError(
            f"{self._option} gives no new name to any feature of {source}, which are named like "
            f"{listing(names[:3])}.{listed}"
        )

    def one_for_each(self, names: Array, source: str) -> Array:
        """Return each feature's new name, or its old one if it gets none."""
        places, new = self.pairs(names)
        if (repeats := places[1:][places[1:] == places[:-1]]).size:
            raise ValueError(
                f"{self._option} gives {names[repeats[0]]!r} of {source} several names: "
                f"{listing(new[places == repeats[0]], 3)}. For that, use cells.map_features()."
            )
        renamed = names.copy()
        renamed[places] = new
        if self._function is not None:
            # A function for genes, such as one that cuts off versions, must not ruin "GL000194.1:100-600".
            for place in np.flatnonzero(renamed != names):
                if is_interval(names[place]) and not is_interval(renamed[place]):
                    renamed[place] = names[place]
        return renamed


def _as_pairs(given: Any, option: str) -> tuple[Array, Array]:
    if isinstance(given, Mapping):
        return np.fromiter(given.keys(), object), np.fromiter(given.values(), object)
    if isinstance(given, pd.Series):
        return given.index.to_numpy(object), given.to_numpy(object)
    if isinstance(given, pd.DataFrame):
        if given.shape[1] != 2:
            raise ValueError(
                f"{option} takes a table of two columns, with the old names and then the new, but this one "
                f"has {listing(given.columns, 8)}. Pass table[[old, new]], or a Series indexed by old name."
            )
        return given.iloc[:, 0].to_numpy(object), given.iloc[:, 1].to_numpy(object)
    pairs = list(given) if isinstance(given, Iterable) else [given]
    if not all(pd.api.types.is_list_like(pair, allow_sets=False) and len(pair) == 2 for pair in pairs):
        raise TypeError(
            f"{option} takes a var column's name, a function, a mapping, a Series or (old, new) pairs, and "
            f"not this {type(given).__name__}. For one name for each feature, pass zip(old_names, new_names)."
        )
    return np.fromiter((old for old, _ in pairs), object), np.fromiter((new for _, new in pairs), object)


def _spelled(values: Array) -> tuple[Array, Array]:
    """Return the places that hold a name, and those names as text. A place may hold a list of them."""
    # A set has no fixed order, and the order of the features must not change between runs.
    ordered = (sorted(each) if isinstance(each, set | frozenset) else each for each in values)
    flat = pd.Series(np.fromiter(ordered, object, len(values)), dtype=object).explode().dropna()
    names = _as_text(flat.to_numpy(object))
    return flat.index.to_numpy(np.int64)[names != ""], names[names != ""]


def _as_text(values: Array) -> Array:
    """Spell names. Beside a missing one, pandas has made floats of numbers such as Entrez ids."""
    whole = (int(each) if isinstance(each, float) and each.is_integer() else each for each in values)
    return as_names(np.fromiter(whole, object, len(values)))


def rename_features(var: pd.DataFrame, to: object, source: str) -> tuple[ColumnMap, pd.DataFrame]:
    """Return the map of `Cells.map_features`, and a var with what each new feature's sources agree on."""
    old, renaming = as_names(var.index), None
    if not isinstance(to, str):
        renaming = Renaming(to, "map_features()")
    elif to not in var:
        raise KeyError(f"{source} has no var column {to!r}. {choices(to, map(str, var.columns))}")
    places, names = renaming.pairs(old) if renaming else _spelled(var[to].to_numpy(object))
    if not len(places):
        raise renaming.unmatched(old, source) if renaming else KeyError(f"{to!r} of {source} has no values.")
    targets, distinct = pd.factorize(names)
    described = describe_sums(with_old_names(var, old).iloc[places], targets).set_axis(pd.Index(distinct))
    return ColumnMap.of_pairs(places, targets, len(var), len(distinct)), described


def describe_sums(terms: pd.DataFrame, targets: Array) -> pd.DataFrame:
    """Return a row for each distinct target, in order, with what its rows of `terms` agree on.

    A sum has neither the old name nor the position of one of its terms.
    """
    _, firsts, sum_of = np.unique(targets, return_index=True, return_inverse=True)
    sums = terms.iloc[firsts].copy()
    for number, (_, values) in enumerate(terms.items() if len(sums) < len(terms) else ()):
        codes = pd.factorize(values.astype(str))[0]
        if (differs := np.bincount(sum_of, codes != codes[firsts[sum_of]]) > 0).any():
            sums.isetitem(number, sums.iloc[:, number].convert_dtypes().mask(differs))
    return sums


def with_old_names(var: pd.DataFrame, names: Array) -> pd.DataFrame:
    column = OLD_NAMES
    while column in var:
        column += "_"
    return var.assign(**{column: names})


# A var column, a renaming of the index, or None for the index as it is.
Naming: TypeAlias = str | Renaming | None


class NamedBy(NamedTuple):
    """A var table, and what names its features: a column, the names themselves, or None for its index."""

    table: Table
    naming: str | Array | None

    def names(self) -> Array:
        if not isinstance(self.naming, str):
            return read_names(self.table) if self.naming is None else self.naming
        values = self.table.column(self.naming)
        names = as_names(values)
        # Features without an id are not one and the same feature.
        missing = values.isna().to_numpy() | (names == "")
        return np.where(missing, read_names(self.table), names) if missing.any() else names

    def frame(self) -> pd.DataFrame:
        with self.table.opened():
            frame = self.table.frame()
            return frame if self.naming is None else frame.set_axis(pd.Index(self.names()))


class NameLists:
    """The distinct lists of feature names. Each is kept as codes, once, however many files have it."""

    def __init__(self, *, may_merge: bool, skips: Callable[[Array], bool] | None = None) -> None:
        # Whether a renaming may give several features one name.
        self._may_merge = may_merge
        # Tells the lists that are not matched by name. They are in `tables`, and get no codes.
        self._skips = skips
        self.vocabulary = pd.Index([], dtype=object)
        self.tables: list[NamedBy] = []
        self.coded: list[Array] = []
        # The lists' numbers, by a digest of the names, and by one of the bytes that store them.
        self._by_names: dict[bytes, int] = {}
        self._by_bytes: dict[tuple[bytes, Naming], int] = {}
        # Most files are like the one before, and comparing bytes is twenty times faster than hashing them.
        self._last: tuple[list[bytes], Naming, int] = [], None, -1

    def add(self, tables: Sequence[tuple[Table, Naming]]) -> list[int]:
        """Return the number of each table's list."""
        distinct = list(dict.fromkeys(tables))  # Samples that are counted into the same regions share one.
        found = for_each_file(
            _stored_names, distinct, (table.name for table, _ in distinct), "comparing features"
        )
        numbers = {each: self._add(*each, stored) for each, stored in zip(distinct, found, strict=True)}
        return [numbers[each] for each in tables]

    def _add(self, table: Table, naming: Naming, stored: list[bytes] | Array) -> int:
        """Names are decoded only if their stored bytes are new."""
        if not isinstance(stored, list):
            return self._add_names(table, naming, stored)
        if (stored, naming) != self._last[:2]:
            key = b"".join(hashlib.sha256(piece).digest() for piece in stored), naming
            if key not in self._by_bytes:
                self._by_bytes[key] = self._add_names(table, naming, _names_before_renaming(table, naming))
            self._last = stored, naming, self._by_bytes[key]
        return self._last[2]

    def _add_names(self, table: Table, naming: Naming, names: Array) -> int:
        if isinstance(naming, Renaming):
            new = self._renamed(names, table, naming)
            named, names = NamedBy(table, new), names if new is None else new
        else:
            named = NamedBy(table, naming)
        number = self._by_names.setdefault(hashlib.sha256(name_bytes(names)).digest(), len(self.tables))
        if number == len(self.tables):
            self.tables.append(named)
            if not (self._skips and self._skips(names)):
                self.coded.append(self._code(names))
        return number

    def _code(self, names: Array) -> Array:
        codes: Array = self.vocabulary.get_indexer(pd.Index(names, dtype=object))
        if (new := codes < 0).any():
            fresh, distinct = pd.factorize(names[new])
            codes[new] = len(self.vocabulary) + fresh
            self.vocabulary = pd.Index(np.concatenate([self.vocabulary.to_numpy(), distinct]), dtype=object)
        return codes.astype(np.int32)

    @property
    def sources(self) -> list[str]:
        return [each.table.name for each in self.tables]

    def _renamed(self, old: Array, table: Table, renaming: Renaming) -> Array | None:
        """Return the new names, which unlike a user's function can be pickled, or None if none is new."""
        new = renaming.one_for_each(old, table.name)
        merged = pd.Index(new).duplicated() & ~pd.Index(old).duplicated()
        if merged.any() and not self._may_merge:
            name = new[merged][0]
            raise ValueError(
                f"var_names= gives {listing(old[new == name], 3)} of {table.name} the one name {name!r}. "
                'Pass duplicates="sum" to add them up.'
            )
        return None if np.array_equal(old, new) else new


def _stored_names(named: tuple[Table, Naming]) -> list[bytes] | Array:
    """Return the bytes that the names are decoded from, where those can be had, or else the names."""
    table, naming = named
    column = naming if isinstance(naming, str) else None
    stored = table.stored_bytes(column) if isinstance(table, GroupTable) else None
    return _names_before_renaming(table, naming) if stored is None else stored


def _names_before_renaming(table: Table, naming: Naming) -> Array:
    return NamedBy(table, None if isinstance(naming, Renaming) else naming).names()


def name_bytes(names: Array) -> bytes:
    """Return names as bytes to hash. A list's bytes are those of its slices, joined."""
    return "\0".join([*names.tolist(), ""]).encode(errors="surrogatepass")
