"""Which cells a user means: by positions, a mask, a pandas query or a split, and with a value for each."""

from __future__ import annotations

import ast
import contextlib
import difflib
import operator
import re
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cellpipes._catalog.encoding import exceeds_float64, has_large_integers, narrow, parts, recode
from cellpipes._catalog.obs_columns import ObsValues
from cellpipes._errors import warn
from cellpipes._feeds import derive
from cellpipes._feeds.selection import Selection, as_positions
from cellpipes._imports import pd
from cellpipes._plan import batching
from cellpipes._stages.schema import MatrixSchema
from cellpipes._types import Array, Rows
from cellpipes._values.tensors import as_array, holds_tensors, is_mask, mask_array

# Among more cells than this, a 0 or 1 for each is a mask of the wrong type, and not a list of positions.
_FEW_CELLS = 16
# Leaving out one donor at a time makes a few thousand.
_MOST_PARTS = 1 << 16

_WORD = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|(?<![@.\w])([^\W\d]\w*)""")
# What pandas adds to Python's syntax, outside strings.
_NOT_PYTHON = re.compile(r"""`([^`]+)`|"[^"]*"|'[^']*'|@\s*(\w+)|([&|])""")
_EQUALITIES = (ast.Eq, ast.NotEq, ast.In, ast.NotIn)
# A warning must not cost more than its query. difflib takes about 50 µs for each label, and a column
# of a million cells is read in a fraction of a second.
_MOST_COMPARED = 1000
_QUICKLY_READ = 1_000_000


def choose(selection: Selection, which: Any, variables: Mapping[str, Any]) -> Rows:
    """Return the positions that `subset` is asked for. `variables` serve a query's `@name`."""
    if isinstance(which, slice):
        return np.arange(*which.indices(len(selection)), dtype=np.int64)
    if isinstance(which, str):
        return as_positions(_evaluate(selection, which, variables), len(selection))
    if callable(which):
        raise TypeError(
            "subset takes no function. Call it yourself, as in cells.subset(function(cells.obs)), or pass a "
            'query, such as cells.subset("n_genes > 200").'
        )
    positions = locate(selection, which)
    if len(positions) == len(selection) > _FEW_CELLS and positions.max() <= 1:
        raise TypeError(
            "There is an integer 0 or 1 for each cell. As positions, these would repeat the first two cells. "
            "For a mask, pass bools, such as `values == 1`."
        )
    return positions


def locate(selection: Selection, which: Any) -> Rows:
    """Convert positions or a mask. A mask that is a Series is aligned by barcode."""
    if is_mask(which):
        is_named = not isinstance(which.index, pd.RangeIndex)
        which = mask_array(_align(selection, which, "The mask") if is_named else which, "cells")
    return as_positions(which, len(selection))


def split(
    selection: Selection,
    fractions: float | Sequence[float],
    by: str | Sequence[str] | None,
    stratify: str | Sequence[str] | None,
    seed: int,
) -> list[Selection]:
    groups, strata = (None if names is None else selection.groups(names)[0] for names in (by, stratify))
    chosen = batching.split(len(selection), _as_fractions(fractions, len(selection)), groups, strata, seed)
    return [selection.part(positions, of_split=True) for positions in chosen]


def _as_fractions(fractions: float | Sequence[float], count: int) -> Array:
    shares = as_array(fractions[: _MOST_PARTS + 1] if isinstance(fractions, range) else fractions)
    if shares.size > _MOST_PARTS:
        raise ValueError(f"A split has a limit of {_MOST_PARTS:,} parts. Give one fraction for each part.")
    if shares.ndim == 0 and shares.dtype.kind == "f":
        shares = np.array([float(shares), 1 - float(shares)])
    if shares.ndim == 1 and shares.dtype.kind in "iu" and shares.sum() == count > 0:
        shares = shares / count
    if shares.ndim != 1 or not (shares >= 0).all() or abs(shares.sum() - 1) > 1e-6:
        raise ValueError(f"The fractions must be a list that sums to 1, such as [0.9, 0.1], not {fractions}.")
    return np.asarray(shares / shares.sum())


def per_cell(selection: Selection, values: Any, name: str) -> pd.Series:
    """Return one value for each position. A Series is aligned by barcode."""
    if isinstance(values, pd.Series):
        return _align(selection, values, name).reset_index(drop=True)
    if holds_tensors(values) or isinstance(values, np.ndarray):
        values = values if isinstance(values, np.ndarray) else as_array(values)
        # pandas cannot group by half floats.
        values = (values.astype(np.float32) if values.dtype == np.float16 else values)[()]
    if pd.api.types.is_scalar(values):
        return pd.Series(values, index=pd.RangeIndex(len(selection)))
    shape = (len(values),) if isinstance(values, range) else np.shape(values)
    if shape != (len(selection),):
        raise ValueError(f"{name} has the shape {shape}, but there are {len(selection)} cells.")
    series = pd.Series(values, copy=True)
    if series.dtype.kind == "f" and isinstance(values, list | tuple) and has_large_integers(values):
        return pd.Series(values, dtype=object)  # Beside a missing value, pandas has rounded them.
    return series


def _align(selection: Selection, values: pd.Series, name: str) -> pd.Series:
    if selection.has_barcodes(values.index):
        return values.copy()
    by_position = "To match by position, pass its .to_numpy()."
    codes, labels = pd.factorize(values.index.to_flat_index().astype(object), use_na_sentinel=False)
    labels = pd.Index(labels, dtype=object, tupleize_cols=False)
    slices = (narrow(labels.get_indexer(own)) for own in selection.barcode_slices())
    found = np.concatenate([np.empty(0, np.int8), *slices])
    if not len(matched := np.flatnonzero(found >= 0)) and len(selection):
        example = selection.barcode_at(0)
        raise ValueError(f"{name} is a Series with none of the barcodes, such as {example!r}. {by_position}")
    # A subset may hold one cell many times, which is no repeat.
    distinct = matched[np.unique(selection.rows_at(matched), return_index=True)[1]]
    for used in (codes[np.isin(codes, found[distinct])], found[distinct]):
        if len(repeats := used[pd.Index(used).duplicated()]):
            raise ValueError(
                f"{name} cannot be aligned, because the barcode {labels[repeats[0]]!r} repeats. {by_position}"
            )
    if values.dtype == bool and len(matched) < len(selection):
        values = values.astype("boolean")
    elif exceeds_float64(values) and len(matched) < len(selection):
        values = values.convert_dtypes()
    row_of_label = np.empty(len(labels), np.int64)
    row_of_label[codes] = np.arange(len(codes))
    return values.reset_index(drop=True).reindex(recode(found, row_of_label))


def positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}.")
    if value > sys.maxsize:
        raise ValueError(f"{name} must fit in 64 bits, and {value} does not.")
    return operator.index(value)


def matrix_of(selection: Selection, key: str, method: str) -> MatrixSchema:
    schema = derive.with_matrices(selection, method).schema
    schema.require_matrix(key, method)
    return schema.matrices[key]


def callers_variables(query: str) -> dict[str, Any]:
    """Return the values of the query's `@name`s, as pandas finds them where `Cells.subset` was called."""
    found = {}
    for match in _NOT_PYTHON.finditer(query):
        if name := match[2]:
            with contextlib.suppress(NameError):  # `_evaluate` reports it.
                found[name] = pd.DataFrame().eval(f"@{name}", engine="python", level=2)
    return found


def _evaluate(selection: Selection, query: str, variables: Mapping[str, Any]) -> Array:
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
