"""Sums over each cell: `Cells.qc`, and the median total that `normalize` aims for by default."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from cellpipes._catalog.naming import OLD_NAMES
from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._plan.seeds import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import MatrixSchema, value_at
from cellpipes._stages.transforms import find_features
from cellpipes._statistics.labels import Coverage
from cellpipes._statistics.passes import CellPass, Collect, Pass, pass_over
from cellpipes._statistics.sums import sum_rows
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._types import Array
from cellpipes._values.tensors import as_array

_N_GENES, _TOTAL, _FIRST_GROUP = range(3)


def cell_qc(selection: Selection, key: str, groups: Mapping[str, object]) -> pd.DataFrame:
    """Return scanpy's figures for each cell."""
    matrix = selection.schema.matrices[key]
    members = np.zeros((len(groups), matrix.width), bool)
    for mask, (name, group) in zip(members, groups.items(), strict=True):
        mask[_find_group(key, matrix, name, group)] = True
    # Mitochondrial genes lie side by side, so most of a row need not be looked up.
    used = np.flatnonzero(members.any(axis=0)).tolist()
    over, bounds = CellPass("qc", key, selection), (used[0], used[-1] + 1) if used else (0, 0)
    over.arguments["groups"] = [digest(mask) for mask in members]
    table, start = np.empty((len(selection), _FIRST_GROUP + len(groups))), 0
    for part in over.reduce(Collect(functools.partial(_sum_rows, over, members, bounds))) or ():
        places = slice(start, start := start + len(part))
        table[places if over.order is None else over.order[places]] = part
    _blank_unmeasured(table, selection, Coverage(over), dict(zip(groups, members, strict=True)))

    n_genes, total = table[:, _N_GENES], table[:, _TOTAL]
    columns = {
        "n_genes_by_counts": n_genes if np.isnan(n_genes).any() else n_genes.astype(np.int64),
        "total_counts": total,
    }
    for place, name in enumerate(groups, _FIRST_GROUP):
        columns[f"total_counts_{name}"] = table[:, place]
        with np.errstate(divide="ignore", invalid="ignore"):  # An empty cell's share is NaN.
            columns[f"pct_counts_{name}"] = 100 * table[:, place] / total
    return pd.DataFrame(columns, selection.barcodes(), copy=False)


def _blank_unmeasured(
    table: Array, selection: Selection, coverage: Coverage, members: Mapping[str, Array]
) -> None:
    """Put NaN where a cell lacks the matrix, or its file lacks all of a group's features."""
    if coverage.is_complete:
        return
    patterns = coverage.patterns_of(selection.rows_at(np.arange(len(selection))))
    table[patterns < 0] = np.nan
    if not coverage.patterns.size:
        return
    for place, (name, mask) in enumerate(members.items(), _FIRST_GROUP):
        lacks = np.isin(patterns, np.flatnonzero(~coverage.patterns[:, mask].any(axis=1)))
        if lacks.any():
            table[lacks, place] = np.nan
            warn(
                f"{lacks.sum()} of the {len(lacks)} cells come from files that have no feature of the group "
                f"{name!r}. Their pct_counts_{name} is NaN, which fails every comparison."
            )


def median_total(pipe: IterDataPipe[Any], key: str, totals: str | None) -> float:
    """Return the median of the matrix's row sums, or of the column `totals`. Empty cells are left out."""
    over = pass_over("normalize", key, pipe)
    coverage = Coverage(over)
    if totals is not None:
        over = pass_over("normalize", totals, pipe)

    def find_totals(batch: Any, info: BatchInfo, resources: Resources) -> Array:
        if totals is None:
            found = _sum_rows(over, np.zeros((0, 0), bool), (0, 0), batch, info, resources)[:, _TOTAL]
        else:
            found = as_array(value_at(batch, totals, over.name)).astype(np.float64).reshape(-1)
        if coverage.has_absent_cells:
            found[coverage.patterns_of(over.source_rows(batch, info, len(found))) < 0] = 0
        return np.asarray(found[(found > 0) & np.isfinite(found)])

    found = np.concatenate([np.empty(0), *(over.reduce(Collect(find_totals)) or ())])
    if not len(found):
        raise ValueError(
            f"No cell has a positive total in {over.key!r}, so there is no median. Pass a target_sum."
        )
    return float(np.median(found, overwrite_input=True))


def _sum_rows(
    over: Pass, members: Array, bounds: tuple[int, int], batch: Any, info: BatchInfo, resources: Resources
) -> Array:
    """Return a table of each cell's non-zeros, its total, and its total over each mask in `members`."""
    rows = over.host_rows(batch, resources)
    table = np.empty((rows.n_rows, _FIRST_GROUP + len(members)))
    sum_rows(rows, members, *bounds, table)
    return table


def _find_group(key: str, matrix: MatrixSchema, name: str, group: Any) -> Array:
    """Return the columns whose names start with a prefix, or one of a tuple, or that `select` would keep."""
    prefixes = (group,) if isinstance(group, str) else group
    if not (isinstance(prefixes, tuple) and prefixes and all(isinstance(each, str) for each in prefixes)):
        try:
            return find_features(key, matrix, group, "error")[0]
        except KeyError:
            absent = pd.Index(group).difference(matrix.var().index, sort=False)
            raise KeyError(
                f"{key!r} lacks some features of the group {name!r}: {listing(absent, 3)}. Its own are named "
                f'like {listing(matrix.var().index[:1])}. Several prefixes go in a tuple: ("RPS", "RPL").'
            ) from None
    var = matrix.var()
    if not (matches := _find_prefixes(var, prefixes)).any():
        raise KeyError(
            f"No feature of {key!r} starts with {listing(prefixes)}, so the group {name!r} would be empty. "
            + _hint(key, var, name, prefixes)
        )
    return np.flatnonzero(matches)


def _find_prefixes(var: pd.DataFrame, prefixes: tuple[str, ...]) -> Array:
    """Match the features' names, or else the names that `var_names=` replaced."""
    matches = _starts_with(var.index, prefixes)
    for column in reversed([each for each in var.columns if str(each).rstrip("_") == OLD_NAMES]):
        # A feature with no id keeps its old name, so its match says nothing of the others.
        if not (matches & (var[column].to_numpy(object, na_value=None) != var.index.to_numpy(object))).any():
            matches |= _starts_with(var[column], prefixes)
    return matches


def _starts_with(names: pd.Index | pd.Series, prefixes: tuple[str, ...]) -> Array:
    return np.array([isinstance(name, str) and name.startswith(prefixes) for name in names], bool)


def _hint(key: str, var: pd.DataFrame, name: str, prefixes: tuple[str, ...]) -> str:
    lowered = tuple(prefix.lower() for prefix in prefixes)
    if len(alike := var.index[_starts_with(var.index.astype(str).str.lower(), lowered)]):
        return f"Case matters: it has {listing(alike, 3)}."
    for column, values in var.items():
        if _starts_with(values, prefixes).any():
            mask = f"cells.var[{key!r}][{column!r}].str.startswith({prefixes!r}, na=False)"
            return f"Its var column {column!r} has such names, so pass {name}={mask}."
    return f"They are named like {listing(var.index[:3])}. Pass the group's features as a list or a mask."
