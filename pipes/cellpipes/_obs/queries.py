"""Pandas queries on obs."""

from __future__ import annotations

import ast
import contextlib
import difflib
import re
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cellpipes._catalog.codes import parts
from cellpipes._catalog.obs_values import ObsValues
from cellpipes._errors import warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._types import Array

_WORD = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|(?<![@.\w])([^\W\d]\w*)""")
# What pandas adds to Python's syntax, outside strings.
_NOT_PYTHON = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|@\s*(\w+)|([&|])""")
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
# A warning must not cost more than its query. difflib takes about 50 µs for each label, and a column
# of a million cells is read in a fraction of a second.
_MOST_COMPARED = 1000
_QUICKLY_READ = 1_000_000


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
    parsed = _parse(query, variables)
    # pandas needs strings spelled out for every cell, which for a whole atlas takes gigabytes.
    in_parts = parsed is not None and "index" not in words and _is_cell_by_cell(parsed, named)
    masks = []
    for part in parts(len(selection)) if in_parts and len(selection) else [slice(0, len(selection))]:
        stored = {word: own.take(np.arange(part.start, part.stop)).as_stored() for word, own in named.items()}
        frame = pd.DataFrame(stored, index=pd.RangeIndex(part.stop - part.start), copy=False)
        if "index" in words:
            frame.index = selection.barcodes()
        masks.append(_evaluate_on(frame, selection, query, variables))
    for column, values in _comparisons(parsed) if parsed else ():
        if column in named:
            _check_labels(selection, column, named[column], values, query)
    return np.concatenate(masks)


def _evaluate_on(
    frame: pd.DataFrame, selection: Selection, query: str, variables: Mapping[str, Any]
) -> Array:
    try:
        mask = frame.eval(query, engine="python", local_dict=dict(variables), global_dict={})
    except (NameError, KeyError) as error:
        columns = [*(selection.catalog.obs_names() if selection.catalog else ()), *selection.assigned]
        raise KeyError(f"In the query {query!r}, {error}. The columns are {columns}.") from None
    if not isinstance(mask, pd.Series) or not pd.api.types.is_bool_dtype(mask):
        raise ValueError(f"The query {query!r} does not give True or False for each cell.")
    return np.asarray(mask.fillna(False).to_numpy(bool))


class _Parsed(NamedTuple):
    tree: ast.Expression
    # By the names that stand in the tree for backquoted columns, and for `@` variables.
    columns: dict[str, str]
    known: dict[str, Any]


def _parse(query: str, variables: Mapping[str, Any]) -> _Parsed | None:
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

    try:
        return _Parsed(ast.parse(_NOT_PYTHON.sub(as_python, query).strip(), mode="eval"), columns, known)
    except SyntaxError:  # pandas may still understand it.
        return None


def _is_cell_by_cell(parsed: _Parsed, named: Container[str]) -> bool:
    """Return whether a cell's answer surely depends on no other cell, and not on its position."""

    def holds(node: ast.expr) -> bool:
        match node:
            case ast.Constant():
                return True
            case ast.Name(name) if name in parsed.known:
                return bool(pd.api.types.is_scalar(parsed.known[name]))
            case ast.Name(name):
                return parsed.columns.get(name, name) in named
            case ast.Compare(left, [ast.In() | ast.NotIn()], [among]):
                names = (each.id for each in ast.walk(among) if isinstance(each, ast.Name))
                is_column = isinstance(left, ast.Name) and left.id not in parsed.known
                return is_column and holds(left) and all(name in parsed.known for name in names)
            case ast.Compare(left, tests, others):
                is_membership = any(isinstance(test, ast.In | ast.NotIn) for test in tests)
                return not is_membership and all(map(holds, [left, *others]))
            case ast.BoolOp(_, operands):
                return all(map(holds, operands))
            case ast.UnaryOp(_, operand):
                return holds(operand)
        return False

    return holds(parsed.tree.body)


def _comparisons(parsed: _Parsed) -> Iterator[tuple[str, list[Any]]]:
    """Yield each name that the query tests for equality or membership, with the values."""
    tree, columns, known = parsed

    def values_of(node: ast.expr) -> list[Any]:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return [value for part in node.elts for value in values_of(part)]
        value = node.value if isinstance(node, ast.Constant) else known.get(getattr(node, "id", ""))
        if isinstance(value, pd.Index | np.ndarray):
            return list(np.ravel(value).tolist())
        return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]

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


def _check_labels(selection: Selection, name: str, own: ObsValues, values: list[Any], query: str) -> None:
    """Warn of labels that no cell of the whole source has. That a subset lacks one is no mistake."""
    column = own.series
    is_text = pd.api.types.is_string_dtype(column.dtype)
    is_coded = isinstance(column.dtype, pd.CategoricalDtype)
    if not (is_text or is_coded or pd.api.types.is_numeric_dtype(column.dtype)):
        return  # Dates are compared with strings.
    # A column of numbers may lack any number, but a string never matches it.
    kinds = (str, int, float, np.number) if is_text or is_coded else (str,)
    if not (wanted := [value for value in values if isinstance(value, kinds) and not pd.isna(value)]):
        return
    labels = (column.cat.categories if is_coded else column.dropna().drop_duplicates()).tolist()
    if not (unknown := set(wanted).difference(labels)):
        return
    may_lack_some = (is_text or own.text_dtype is not None) and selection.rows is not None
    if may_lack_some and selection.catalog and name not in selection.assigned:
        if selection.n_rows > max(_QUICKLY_READ, 2 * len(selection)):
            return
        labels = selection.catalog.obs_values(name, code_text=True).series.dropna().unique().tolist()
        unknown = unknown.difference(labels)
    if absent := list(dict.fromkeys(value for value in wanted if value in unknown)):
        by_text = {str(label).lower(): label for label in labels[:_MOST_COMPARED]}
        close = difflib.get_close_matches(str(absent[0]).lower(), by_text)
        some = [by_text[text] for text in close or list(by_text)[:10]]
        warn(
            f"In the query {query!r}, no cell's {name!r} is {' or '.join(map(repr, absent[:5]))}. "
            f"Check the spelling and the type: its labels include {some}."
        )
