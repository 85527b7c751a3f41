"""Decide whether a text file's column holds numbers, bools or labels, so that no label is lost."""

from __future__ import annotations

import re

import numpy as np

from cellpipes._catalog.encoding import has_large_integers
from cellpipes._errors import listing, warn
from cellpipes._imports import pd
from cellpipes._io.text import MISSING_NUMBERS, THOUSANDS

# No leading zero, as in the sample "01", and at most the 18 digits that always fit int64.
_INTEGER = r"[-+]?(?:0|[1-9][0-9]{0,17})"
# An exponent needs a sign or a fraction before it, since "1E5" is a plate's well or a clone.
_NUMBER = rf"{_INTEGER}(?:[eE][-+][0-9]+)?|(?:{_INTEGER}|[-+]?)\.[0-9]+(?:[eE][-+]?[0-9]+)?|[-+]?[iI]nf"
# Numbers as spreadsheets show them too: with a unit, grouped digits or brackets.
_LIKE_A_NUMBER = r"\W{0,2}\d[\d.,'\s]*(?:[eE][-+]?\d+)?(?:\W{1,2}|\s\w{1,3})?"


def typed(column: pd.Series, separator: str, table_name: str) -> pd.Series:
    """Return a column of text as numbers or bools if all of it is, and otherwise as it is."""
    where = f"The column {column.name!r} of {table_name}"
    known = column.mask(column.isin(MISSING_NUMBERS))
    codes, distinct = pd.factorize(known)
    texts = pd.Series(distinct, dtype=object)
    values = _parse(texts, separator, where) if len(texts) or column.isna().all() else None
    if values is not None:
        return pd.Series(values.array.take(codes, allow_fill=True))
    are_ids = texts.str.fullmatch("[0-9]+").all()
    if 2 * texts.str.fullmatch(_LIKE_A_NUMBER).sum() > len(texts) and not are_ids:
        odd = texts[~texts.str.fullmatch(_NUMBER)]
        warn(
            f"{where} looks like numbers, but is kept as labels because of "
            f"{listing(odd if len(odd) else _equal_as_numbers(texts), 3)}. For numbers, correct the file, or "
            "read it with pandas and join the DataFrame."
        )
    elif len(words := column[column.notna() & known.isna()]):
        warn(
            f"{where} has {listing(words.unique())} in {len(words)} rows, which is kept as a label. If it "
            'means a missing value, save those fields empty, as R does with na="".'
        )
    return column


def _parse(texts: pd.Series, separator: str, where: str) -> pd.Series | None:
    """Return distinct texts as nullable bools, nullable integers or floats, or None if they are labels."""
    if texts.empty:
        return texts.astype(np.float64)
    if texts.str.lower().isin(["true", "false"]).all():
        return (texts.str.lower() == "true").astype("boolean")
    if texts.str.fullmatch(_INTEGER).all():
        return texts.astype(np.int64).astype("Int64")
    if separator == ";":  # Excel and R write semicolons where the comma is the decimal mark.
        pointed = texts[texts.str.contains(".", regex=False)]
        if len(pointed) and pointed.str.fullmatch(THOUSANDS).all() and _is_numeric(texts):
            raise ValueError(
                f"{where} has {pointed.iloc[0]!r} between semicolons, where the point may mark decimals or "
                "thousands. Read the file with pandas.read_csv(sep=';', decimal=..., thousands=...), and "
                "join the DataFrame."
            )
        texts = texts if len(pointed) else texts.str.replace(",", ".")
    if not texts.str.fullmatch(_NUMBER).all() or len(_equal_as_numbers(texts)):
        return None
    if has_large_integers(map(int, texts[texts.str.fullmatch(_INTEGER)])):
        return None
    return texts.astype(np.float64)


def _is_numeric(texts: pd.Series) -> bool:
    return all(re.fullmatch(_NUMBER, text.replace(",", ".")) for text in texts)


def _equal_as_numbers(texts: pd.Series) -> pd.Series:
    """Return the fractions that only their spelling tells apart, such as the subclusters 1.1 and 1.10."""
    numbers = texts.astype(np.float64)
    return texts[numbers.duplicated(keep=False) & (numbers % 1 > 0)]
