"""Pandas queries on obs."""

from __future__ import annotations

import ast
import contextlib
import difflib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._types import Array

_WORD = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|(?<![@.\w])([^\W\d]\w*)""")
# What pandas adds to Python's syntax, outside strings.
_NOT_PYTHON = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|@\s*(\w+)|([&|])""")
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)


def callers_variables(query: str) -> dict[str, Any]:
    """Return the values of the query's `@name`s, as pandas finds them where `Cells.subset` was called."""
    found = {}
    for match in _NOT_PYTHON.finditer(query):
        if name := match[2]:
            with contextlib.suppress(NameError):  # `evaluate` reports it.
                found[name] = pd.DataFrame().eval(f"@{name}", engine="python", level=2)
    return found


def evaluate(selection: Selection, query: str, variables: Mapping[str, Any]) -> Array:
    """Return a query's mask, reading only the columns that it names. `variables` serve its `@name`."""
    words = {match[1] or match[2] for match in _WORD.finditer(query)} - {None}
    named = {}
    for word in words:
        with contextlib.suppress(KeyError):  # Keywords and functions are words too.
            named[word] = selection.values(word)
    stored = {word: own.as_stored() for word, own in named.items()}
    frame = pd.DataFrame(stored, index=pd.RangeIndex(len(selection)), copy=False)
    if "index" in words:
        frame.index = selection.barcodes()
    try:
        mask = frame.eval(query, engine="python", local_dict=dict(variables), global_dict={})
    except (NameError, KeyError) as error:
        columns = [*(selection.catalog.obs_names() if selection.catalog else ()), *selection.assigned]
        raise KeyError(f"In the query {query!r}, {error}. The columns are {columns}.") from None
    if not isinstance(mask, pd.Series) or not pd.api.types.is_bool_dtype(mask):
        raise ValueError(f"The query {query!r} does not give True or False for each cell.")
    for column, values in _comparisons(query, variables):
        if column in frame:
            _check_labels(selection, named[column].series.rename(column), values, query)
    return np.asarray(mask.fillna(False).to_numpy(bool))


def _comparisons(query: str, variables: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each name that the query tests for equality or membership, with the values."""
    columns: dict[str, str] = {}
    known: dict[str, Any] = {}

    def as_python(match: re.Match[str]) -> str:
        name = f"_name_{match.start()}"
        if match[1]:
            columns[name] = match[1]
        elif match[2]:
            known[name] = variables.get(match[2])
        else:
            return {"&": " and ", "|": " or "}.get(match[0], match[0])
        return name

    def values_of(node: ast.expr) -> list[Any]:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return [value for part in node.elts for value in values_of(part)]
        value = node.value if isinstance(node, ast.Constant) else known.get(getattr(node, "id", ""))
        if isinstance(value, pd.Index | np.ndarray):
            return list(np.ravel(value).tolist())
        return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]

    try:
        tree = ast.parse(_NOT_PYTHON.sub(as_python, query).strip())
    except SyntaxError:  # pandas understood it, and only the check of spelling is lost.
        return
    for node in ast.walk(tree):
        match node:
            case ast.Compare(left, [test], [right]) if isinstance(test, _EQUALITIES):
                pairs = [(left, right), (right, left)]
            case ast.Call(ast.Attribute(owner, "isin" | "eq" | "ne"), [argument]):
                pairs = [(owner, argument)]
            case _:
                continue
        for one, other in pairs:
            if isinstance(one, ast.Name):
                yield columns.get(one.id, one.id), values_of(other)


def _check_labels(selection: Selection, column: pd.Series, values: list[Any], query: str) -> None:
    """Warn of labels that no cell of the whole source has. That a subset lacks one is no mistake."""
    is_text = pd.api.types.is_string_dtype(column.dtype)
    is_coded = isinstance(column.dtype, pd.CategoricalDtype)
    if not (is_text or is_coded or pd.api.types.is_numeric_dtype(column.dtype)):
        return  # Dates are compared with strings.
    # A column of numbers may lack any number, but a string never matches it.
    kinds = (str, int, float, np.number) if is_text or is_coded else (str,)
    if not (wanted := [value for value in values if isinstance(value, kinds) and not pd.isna(value)]):
        return
    labels = set(column.cat.categories if is_coded else column.dropna().unique())
    if not labels.issuperset(wanted) and selection.catalog and column.name not in selection.assigned:
        labels |= set(selection.catalog.obs_values(str(column.name), code_text=True).series.dropna().unique())
    if unknown := list(dict.fromkeys(value for value in wanted if value not in labels)):
        by_text = {str(label).lower(): label for label in sorted(labels, key=str)}
        close = difflib.get_close_matches(str(unknown[0]).lower(), by_text)
        some = pd.Index([by_text[text] for text in close or list(by_text)[:10]]).tolist()
        warnings.warn(
            f"In the query {query!r}, no cell's {column.name!r} is {' or '.join(map(repr, unknown[:5]))}. "
            f"Check the spelling and the type: its labels include {some}.",
            stacklevel=5,
        )
