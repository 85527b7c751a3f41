"""From an obs column to the numbers that a batch holds, and work on such codes.

Codes take a byte or two each. They are worked on in parts, since numpy and pandas widen them to 8 bytes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from cellpipes._errors import ConflictError, listing, warn
from cellpipes._imports import pd
from cellpipes._types import Array

LAST_EXACT_FLOAT64 = 2**53
# Any larger float is whole too, but is a measurement.
_LARGEST_ID = 2.0**64
_NULLABLE_OF_CONTENT = {
    "boolean": "boolean",
    "integer": "Int64",
    "floating": "Float64",
    "mixed-integer-float": "Float64",
    "integer-na": "Int64",
}
# A few arrays of 8-byte numbers of this length take some MB, and Python's own time is lost among them.
_CELLS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Column:
    """An obs column as numbers, one for each cell."""

    # Codes (-1 for missing) or integers of any width, which batches widen to int64; bool; or floats.
    values: Array
    # The label of each code, or None for a numeric column.
    categories: pd.Index | None = None


@dataclass(frozen=True)
class Codings:
    """What codes have stood for in any cells of one `open` call, since a code does not show whose it is.

    It serves to refuse calls. Only a single label for a whole subset gets a code that depends on it.
    """

    # Keys with their labels: those that a user has read from the cells, and those of applied recipes.
    shown: list[tuple[str, pd.Index]] = field(default_factory=list)
    applied: list[tuple[str, pd.Index]] = field(default_factory=list)
    # By key: the longest list of labels that `assign` has made for a subset, and a digest of each subset.
    of_subsets: dict[str, tuple[pd.Index, set[str]]] = field(default_factory=dict)


def codes_agree(first: pd.Index, second: pd.Index) -> bool:
    """Return whether each code that both have stands for one label."""
    return bool(first[: len(second)].tolist() == second[: len(first)].tolist())


def encode_column(
    series: pd.Series, name: str, categories: pd.Index | None = None, *, drops_unknown: bool = False
) -> Column:
    """Encode labels as codes, and numbers as integers, bools or floats. `name` is for messages.

    `categories` has the label of each code, in place of the stored categories or the sorted strings. A label
    outside them raises, or with `drops_unknown` gets the code -1.
    """
    series = unbox(series)
    if categories is not None:
        return _encode_as(series, name, categories, drops_unknown)
    if is_numeric(series):
        return Column(_numbers(series, name))
    if series.dtype.kind in "mMc":
        raise TypeError(
            f"The column {name!r} holds {series.dtype}, which a batch cannot. Make it numbers with "
            ".assign, or list its values in categories=."
        )
    labels = as_labels(series, name)
    return Column(narrow(labels.codes), labels.categories)


def _encode_as(series: pd.Series, name: str, labels: pd.Index, drops_unknown: bool) -> Column:
    found = without_unused(as_labels(series, name))
    codes = find_labels(labels, found.categories)
    if len(unseen := found.categories[codes < 0]):
        problem = (
            f"The column {name!r} has labels that are not in its categories: {listing(unseen, 10)}. "
            f"The categories are {listing(labels, 10)}."
        )
        if not drops_unknown:
            raise ValueError(f'{problem} Add them, or pass unknown="missing" to give them the code -1.')
        if len(unseen) == len(codes):
            warn(f"{problem} None matches, so every code is -1.")
    return Column(recode(found.codes, codes), labels)


def _numbers(series: pd.Series, name: str) -> Array:
    if series.dtype.kind == "f" or not (isinstance(series.dtype, np.dtype) or exceeds_float64(series)):
        return _floats(series)
    if series.hasnans:
        raise OverflowError(
            f"The column {name!r} has missing values, so batches would hold it as floats, which round its "
            "largest integers. Fill the gaps, or make the integers labels: list them in categories=, or "
            'pass the column to .assign or .join after .astype("category").'
        )
    values: Array = series.to_numpy(getattr(series.dtype, "numpy_dtype", series.dtype))
    if values.dtype.kind == "b":
        return values.copy()
    if int(values.max(initial=0)) >= 2**63:
        raise OverflowError(f"The column {name!r} holds integers too large for int64. Use categories=.")
    return narrow(values)


def _floats(series: pd.Series) -> Array:
    """Return float32, or float64 where that would change a whole number such as an id, or overflow."""
    floats = np.empty(len(series), np.float32)
    is_exact, overflows, are_integers = True, False, True
    for part in parts(len(series)):
        wide: Array = series.iloc[part].to_numpy(np.float64, na_value=np.nan)
        with np.errstate(over="ignore"):
            floats[part] = wide
        is_finite = np.isfinite(wide)
        values, rounded = wide[is_finite], floats[part][is_finite]
        is_exact &= np.array_equal(values, rounded)
        overflows |= bool(np.isinf(rounded).any())
        are_integers &= bool(np.all((values == np.floor(values)) & (np.abs(values) <= _LARGEST_ID)))
    if overflows or (are_integers and not is_exact):
        return np.array(series.to_numpy(np.float64, na_value=np.nan))
    return floats


def is_numeric(values: pd.Series | pd.Index) -> bool:
    return values.dtype.kind in "biuf"


def unbox(series: pd.Series) -> pd.Series:
    """Return the column with a numeric type, if it is sparse or holds Python numbers as objects."""
    if isinstance(series.dtype, pd.SparseDtype):
        return series.sparse.to_dense()
    if series.dtype == object and (dtype := _NULLABLE_OF_CONTENT.get(pd.api.types.infer_dtype(series))):
        if dtype == "Float64" and has_large_integers(series):
            raise ConflictError(
                "A column mixes floats with integers that a float would round. Give its values one type."
            )
        return series.astype(dtype) if series.hasnans else series.infer_objects()
    return series


def as_labels(series: pd.Series, name: str) -> pd.Categorical:
    """Keep stored categories, and sort other values."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        return series.array
    try:
        codes, labels = pd.factorize(series, sort=True)
    except TypeError as error:
        raise TypeError(f"The column {name!r} holds neither numbers nor labels: {error}.") from error
    return pd.Categorical.from_codes(codes, pd.Index(np.asarray(labels)))


def exceeds_float64(series: pd.Series) -> bool:
    """Return whether the column has integers that a float64 may round."""
    if series.dtype.kind not in "iu" or not series.count():
        return False
    return max(int(series.max()), -int(series.min())) > LAST_EXACT_FLOAT64


def has_large_integers(values: Iterable[object]) -> bool:
    """Do as `exceeds_float64` for Python objects."""
    return any(
        isinstance(value, int | np.integer) and abs(int(value)) > LAST_EXACT_FLOAT64 for value in values
    )


def find_labels(labels: pd.Index, wanted: pd.Index) -> Array:
    """Return the code of each wanted label, or -1."""
    if isinstance(wanted, pd.IntervalIndex):  # pandas would look for the intervals that contain them.
        labels, wanted = labels.astype(object), wanted.astype(object)
    codes: Array = labels.get_indexer(wanted)
    if wanted.dtype.kind == labels.dtype.kind == "f":
        # A dose of 0.1 is one label, whether it was stored as float32, stored as float64 or typed.
        narrowed, values = labels.astype(np.float32), wanted.to_numpy()
        if narrowed.is_unique:
            rounded = (codes < 0) & (values != np.floor(values))
            codes[rounded] = narrowed.get_indexer(values[rounded].astype(np.float32))
    elif is_numeric(labels) != is_numeric(wanted) and (codes < 0).any():
        # The cluster 3 and the cluster "3" are one label, as they are in stacked files.
        for ending in (".0", ""):
            if (texts := _spelled(labels, ending)).is_unique:
                codes = np.where(codes < 0, texts.get_indexer(_spelled(wanted, ending)), codes)
    return codes


def _spelled(labels: pd.Index, float_ending: str) -> pd.Index:
    ending = float_ending if labels.dtype.kind == "f" else ""
    return pd.Index([str(label).removesuffix(ending) for label in labels.to_numpy()], dtype=object)


def parts(length: int) -> Iterator[slice]:
    return (slice(start, min(start + _CELLS_AT_ONCE, length)) for start in range(0, length, _CELLS_AT_ONCE))


def narrow(integers: Array) -> Array:
    """Copy integers to the smallest signed type that holds them."""
    reach = max(int(integers.max(initial=0)), -1 - int(integers.min(initial=0)))
    return integers.astype(np.min_scalar_type(-1 - reach))


def recode(codes: Array, new: Array) -> Array:
    """Replace each code by its entry in `new`, and keep -1."""
    recoded: Array = narrow(np.append(new, -1))[codes]
    return recoded


def without_unused(labels: pd.Categorical) -> pd.Categorical:
    """Do as `remove_unused_categories`, which sorts the codes, at 30 bytes each."""
    is_used = np.zeros(len(labels.categories) + 1, bool)
    is_used[labels.codes] = True
    if (is_used := is_used[:-1]).all():
        return labels
    codes = recode(labels.codes, np.cumsum(is_used) - 1)
    return pd.Categorical.from_codes(codes, labels.categories[is_used], labels.ordered)


def number_pairs(first: Array, second: Array, n_second: int) -> tuple[Array, Array]:
    """Number the pairs of codes that occur, in order. Also return each as `first * n_second + second`."""

    def pairs_in(part: slice) -> Array:
        return np.asarray(first[part].astype(np.int64) * n_second + second[part])

    seen = [pd.unique(pairs_in(part)) for part in parts(len(first))]
    pairs = pd.Index(np.unique(np.concatenate([np.empty(0, np.int64), *seen])))
    codes = np.empty(len(first), np.min_scalar_type(-1 - len(pairs)))
    for part in parts(len(first)):
        codes[part] = pairs.get_indexer(pairs_in(part))
    return codes, pairs.to_numpy()
