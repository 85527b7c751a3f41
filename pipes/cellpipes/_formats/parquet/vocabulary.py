"""The table of features, and the way from what a cell lists to a row of it."""

import hashlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

# Tokens below this are looked up in an array, which is ten times as fast as a hash table.
_LARGEST_ARRAY = 1 << 22


class Vocabulary:
    """`tokens[i]` stands for the feature in row `i` of `var`."""

    def __init__(self, var: pd.DataFrame, tokens: pd.Index, name: str) -> None:
        if tokens.hasnans:
            raise ValueError(f"{name} has a feature with no token.")
        if tokens.dtype.kind == "f" and (tokens % 1 == 0).all():
            tokens = tokens.astype(np.int64)
        self.var, self.name, self.is_text = var, name, tokens.dtype.kind not in "iu"
        self._tokens = pd.Index(tokens.to_numpy(object if self.is_text else np.int64))
        if not self._tokens.is_unique:
            repeated = tokens[tokens.duplicated()].tolist()[0]
            raise ValueError(f"{name} lists {repeated!r} for several features. Keep one row for each.")
        self.digest = hashlib.sha256(pd.util.hash_array(self._tokens.to_numpy()).tobytes()).hexdigest()
        self._columns: NDArray[np.int64] | None = None
        # The first token, if the others count up from it.
        self._first: int | None = None
        if not self.is_text and len(tokens) and 0 <= tokens.min() <= tokens.max() < _LARGEST_ARRAY:
            # The last entry stands for every larger token.
            self._columns = np.full(int(tokens.max()) + 2, -1, np.int64)
            self._columns[self._tokens] = np.arange(len(tokens))
            self._first = int(self._tokens[0]) if (np.diff(self._tokens) == 1).all() else None

    def number(self, tokens: pa.Array) -> tuple[NDArray[np.int64], int]:
        """Return a number for each token, and that of the first column. An unknown token's is no column's."""
        if self.is_text:
            coded = tokens.dictionary_encode()
            found = self._tokens.get_indexer(coded.dictionary.to_numpy(zero_copy_only=False))
            return np.asarray(found, np.int64).take(coded.indices.to_numpy()), 0
        numbers = tokens.to_numpy().astype(np.int64, copy=False)
        if self._first is not None:
            return numbers, self._first
        if self._columns is None or numbers.min(initial=0) < 0:
            return np.asarray(self._tokens.get_indexer(numbers), np.int64), 0
        return self._columns.take(numbers, mode="clip"), 0


def as_table(var: Any) -> pd.DataFrame:
    """Return `var=` as a table. Refuse what would be read in an order that is not that of its tokens."""
    if isinstance(var, pd.DataFrame):
        return var
    if isinstance(var, Mapping | Set) or (
        isinstance(var, pd.Series) and var.index.dtype.kind not in "iu" and var.dtype.kind in "iuf"
    ):
        raise TypeError(
            f"var= takes names in the order of their numbers, which this {type(var).__name__} lacks. For "
            'names with tokens, pass var=pd.DataFrame({"token": tokens}, index=names) and token="token".'
        )
    names = pd.Index([str(each) for each in var], dtype=object)
    index = var.index if isinstance(var, pd.Series) else pd.RangeIndex(len(names))
    if index.dtype.kind in "iu" and not index.equals(pd.RangeIndex(len(names))):
        return pd.DataFrame({"name": names}, index=index)  # It may hold the tokens, as a table's may.
    return pd.DataFrame(index=names)


def describe_features(
    table: pd.DataFrame, features: str, token: str | None, name: str, *, is_text: bool
) -> Vocabulary:
    """Return the vocabulary of a user's table. `is_text` says whether cells list text, or else numbers."""
    index, table = table.index, table.rename(columns=str)
    numbers = {str(key): pd.Index(values) for key, values in table.items()}
    if index.dtype.kind in "iu":
        numbers.setdefault(str(index.name or "index"), index)
    if token is None and features in numbers and is_text != (numbers[features].dtype.kind in "iuf"):
        token = features
    if token is None and is_text:
        named = with_names(table)
        return Vocabulary(named, named.index, name)
    if token is not None and token == index.name:
        numbers.setdefault(token, index)
    if token is not None and token not in numbers:
        raise KeyError(f"{name} has no column {token!r} for token=. It has {list(numbers)}.")
    positions = pd.RangeIndex(len(table))
    for key, values in numbers.items() if token is None else ():
        may_be_meant = values is index or ("token" in key.lower() and values.dtype.kind in "iuf")
        if may_be_meant and not np.array_equal(values, positions):
            raise ValueError(
                f"The numbers in {features!r} may be row numbers of {name}, or its {key!r}. Pass "
                f"token={key!r} for the latter. For row numbers, give a var without it."
            )
    return Vocabulary(with_names(table), positions if token is None else numbers[token], name)


def with_names(table: pd.DataFrame, column: str | None = None) -> pd.DataFrame:
    """Index a table by a column: by default its first of text, unless it has names already."""
    if column is None and table.index.dtype.kind in "iu":
        texts = (key for key, values in table.items() if pd.api.types.is_string_dtype(values))
        column = next(texts, None)
    return table if column is None else table.set_axis(pd.Index(table[column]).rename(None))
