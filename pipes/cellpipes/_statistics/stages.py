"""The stages that use statistics: `normalize`, `scale`, `tfidf` and `clr`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cellpipes._errors import check_choice, warn
from cellpipes._feeds.selection import SelectionFeed
from cellpipes._imports import pd
from cellpipes._partners.reading import owner_of
from cellpipes._plan.seeds import digest
from cellpipes._rowpass.instructions import LOG1P
from cellpipes._rowpass.operations import (
    DivideByGeometricMean,
    Elementwise,
    Multiply,
    Normalize,
    Operation,
    PerFeature,
    Standardize,
    widest_float,
)
from cellpipes._stages.schema import MatrixSchema, RowOrigin, Schema, column_at
from cellpipes._stages.transforms import MatrixStage, OneMatrixStage, has_names, unknown_names
from cellpipes._statistics.qc import median_total
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of, schema_of
from cellpipes._types import Array

# The default of both muon and Signac.
_TFIDF_SCALE = 1e4
# The logarithm of ten billion, which no count reaches. The mean count of a protein often exceeds this number.
_HIGHEST_LOG = 23


class NormalizeStage(MatrixStage):
    name = "normalize"
    keeps_log = True

    def __init__(
        self, pipe: IterDataPipe[Any], key: str, out: str | None, target_sum: float | None, totals: str | None
    ) -> None:
        if isinstance(target_sum, str):
            raise TypeError(
                f".normalize() takes one key, and then a number, not {target_sum!r}. "
                "For several matrices, call it once for each."
            )
        if target_sum is not None and not 0 < target_sum < math.inf:
            raise ValueError(
                f"target_sum must be a positive number, the same for all batches, not {target_sum}."
            )
        super().__init__(schema_of(pipe), key, out)
        if totals is not None:
            _check_totals(pipe, key, totals)
        target_sum = median_total(pipe, key, totals) if target_sum is None else float(target_sum)
        given = [] if totals is None else [totals]
        self.printed = [f"target_sum={target_sum:g}", *(f"totals={name!r}" for name in given)]
        self.checkpointed = [target_sum, *given]
        self.arguments = {"target_sum": target_sum, "totals": totals}
        self.operations = (Normalize(target_sum, None if totals is None else _Totals(totals)),)


class ScaleStage(MatrixStage):
    name = "scale"
    # True for a twin that leaves the values as they are, for `pca` or `project` to scale.
    is_deferred = False

    @property
    def grows_batch(self) -> bool:  # type: ignore[override]
        return not self.is_deferred

    def __init__(
        self, schema: Schema, key: str, out: str | None, statistics: object, max_value: object
    ) -> None:
        super().__init__(schema, key, out)
        self.named_key = key
        means, variances = _by_feature(schema, key, statistics, ("mean", "var"))
        if max_value is not None and not (isinstance(max_value, numbers.Real) and float(max_value) > 0):
            raise ValueError(f"max_value must be a positive number or None, not {max_value!r}.")
        limit = math.inf if max_value is None else float(max_value)
        if (variances < 0).any():
            raise ValueError(f"statistics has a negative var, {np.nanmin(variances):g}.")
        self.printed = [f"max_value={limit:g}"] * (max_value is not None)
        self.checkpointed = [rounded_digest(means, variances), limit]
        self.arguments = {"mean": means, "var": variances, "max_value": None if max_value is None else limit}
        is_known, matrix = ~np.isnan(means), schema.matrices.get(key)
        patterns = is_known if matrix is None else matrix.measured().patterns & is_known
        # What is False here becomes zero. The first row is for cells that lack the matrix.
        measured = np.vstack([np.zeros_like(is_known), patterns])
        row_of = ByPattern(schema, self, np.arange(1, len(measured)), zero_if_absent=True)
        # As in scanpy, a constant feature is only centred.
        factors = 1 / np.sqrt(np.where(variances > 0, variances, 1))
        tables = PerFeature(np.nan_to_num(means)), PerFeature(factors)
        self.operations = (Standardize(*tables, limit, PerFeature(measured), row_of, repr(self)),)

    def matrix_after(self, matrix: MatrixSchema) -> MatrixSchema:
        return matrix if self.is_deferred else matrix.as_dense(super().matrix_after(matrix).dtype)


class TfidfStage(MatrixStage):
    name = "tfidf"
    takes_log = True

    def __init__(self, schema: Schema, key: str, out: str | None, statistics: object, method: str) -> None:
        super().__init__(schema, key, out)
        self.named_key = key
        [means] = _by_feature(schema, key, statistics, ("mean",))
        check_choice("method", method, "muon", "signac")
        if (means < 0).any():
            raise ValueError(".tfidf() needs the statistics of counts, but these have a negative mean.")
        self.printed, self.checkpointed = [f"method={method!r}"], [method, rounded_digest(means)]
        self.arguments = {"mean": means, "method": method}
        # A model that was trained where a feature had no counts has seen only zeros there, and still does.
        idf = 1 / np.where(means > 0, means, np.inf)
        normalize, log1p = Normalize(_TFIDF_SCALE, label=self.name), Elementwise(LOG1P, self.name)
        if method == "signac":
            self.operations = normalize, Multiply(PerFeature(idf), repr(self)), log1p
        else:
            self.operations = normalize, log1p, Multiply(PerFeature(np.log1p(idf)), repr(self))


class ClrStage(MatrixStage):
    """Takes `log1p(x / exp(mean(log1p(x))))`, with each cell's mean, or each feature's from `statistics`."""

    name = "clr"
    takes_log = True

    def __init__(self, schema: Schema, key: str, out: str | None, statistics: object) -> None:
        super().__init__(schema, key, out)
        self.arguments = {"mean": None}
        divide = self._by_cell(schema) if statistics is None else self._by_table(schema, statistics)
        self.operations = divide, Elementwise(LOG1P, self.name)

    def _by_cell(self, schema: Schema) -> Operation:
        matrix = schema.matrices.get(self.key)
        patterns = np.ones((1, 0), bool) if matrix is None else matrix.measured().patterns
        unmeasured = ByPattern(schema, self, (~patterns).sum(axis=1), zero_if_absent=False)
        return DivideByGeometricMean(unmeasured, None if patterns.all() else patterns.shape[1], repr(self))

    def _by_table(self, schema: Schema, statistics: object) -> Operation:
        self.named_key = self.key
        [means] = _by_feature(schema, self.key, statistics, ("mean",))
        if (odd := means[(means < 0) | (means > _HIGHEST_LOG)]).size:
            raise ValueError(
                f".clr() needs the statistics of the logged counts, but these have a mean of {odd[0]:g}. "
                f"Take them after .log1p({self.key!r})."
            )
        self.printed, self.checkpointed = ["for each feature"], [rounded_digest(means)]
        self.arguments = {"mean": means}
        return Multiply(PerFeature(np.nan_to_num(np.exp(-means))), repr(self))


@dataclass(frozen=True)
class _Totals:
    """Gives the numbers that a batch holds under `key`."""

    key: str

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        return column_at(batch, self.key, "normalize", n_rows, device, widest_float(device))


class ByPattern:
    """Gives each cell the entry of `numbers` for the pattern of features that its file measured."""

    def __init__(
        self, schema: Schema, stage: OneMatrixStage, numbers: Array, *, zero_if_absent: bool
    ) -> None:
        matrix, starts = schema.matrices.get(stage.key), np.zeros(0, np.int64)
        origin = RowOrigin(f"{stage.key}_present") if matrix is None else matrix.origin
        if matrix is not None:
            starts, patterns = matrix.pattern_runs(stage.key)
            numbers = numbers[patterns]
        self._stage, self._numbers, self._index_key = stage.name, PerFeature(numbers), f"{origin.prefix}index"
        # The index at which each run of cells but the first starts, or None if all have one number.
        self._starts = PerFeature(starts) if (numbers != numbers[0]).any() else None
        may_be_absent = zero_if_absent and not (origin.all_present and schema.is_complete)
        self._present_key = origin.present_key if may_be_absent else None
        # If not, a batch without the mask has no absent cell.
        self._needs_mask = not origin.all_present

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        def read(key: str, dtype: torch.dtype) -> torch.Tensor:
            if key not in batch:
                raise KeyError(
                    f".{self._stage}() needs the batch's {key!r} to tell which values were measured. Keep "
                    f"that key in your .map(), or put .{self._stage}() before it."
                )
            return column_at(batch, key, self._stage, n_rows, device, dtype)

        numbers = self._numbers.on(device, widest_float(device))
        if self._starts is None:
            numbers = numbers[:1].expand(n_rows)
        else:
            index = read(self._index_key, torch.int64).contiguous()
            numbers = numbers[torch.searchsorted(self._starts.on(device), index, right=True)]
        if self._present_key is not None and (self._needs_mask or self._present_key in batch):
            return numbers * read(self._present_key, torch.bool)
        return numbers


def _check_totals(pipe: IterDataPipe[Any], key: str, totals: object) -> None:
    """Refuse a column that cannot be each cell's total. Only batches show what users' code makes of it."""
    if not isinstance(totals, str):
        raise TypeError(
            f"totals names a batch key, and cannot be a {type(totals).__name__}. "
            'Write cells.assign(total=values), and then pass totals="total".'
        )
    schema, feed = schema_of(pipe), feed_of(pipe)
    if not schema.is_complete:
        return
    if totals not in schema.other_keys:
        raise KeyError(
            f".normalize() found no column {totals!r} in the batch, which has {list(schema.other_keys)}. "
            f"Ask for it with cellpipes.open(data, obs=[{totals!r}]), or add it with .assign()."
        )
    if not isinstance(feed, SelectionFeed):
        return
    (cells, prefix), origin = owner_of(feed.selection, totals), schema.matrices[key].origin
    name, catalog = totals.removeprefix(prefix), cells.catalog
    if prefix != origin.prefix:
        raise ValueError(
            f"totals={totals!r} is not of the cells in {key!r}. Pass totals={origin.prefix + name!r}."
        )
    if catalog is None or not (name in cells.assigned or name in catalog.columns):
        return
    values = (
        cells.assigned[name][1].values if name in cells.assigned else cells.pick(catalog.columns[name].values)
    )
    if name in cells.categories or values.dtype == bool:
        raise TypeError(
            f"totals={totals!r} holds labels, not numbers. Convert it, and add it with .assign()."
        )
    is_bad = ~((values >= 0) & np.isfinite(values))
    if origin.masked_key in catalog.present:
        is_bad &= cells.pick(catalog.present[origin.masked_key])
    if is_bad.any():
        first = int(is_bad.argmax())
        raise ValueError(
            f"totals={totals!r} is negative, infinite or missing for {is_bad.sum()} of the cells, such as "
            f"{cells.barcode_at(first)!r} ({values[first]:g}). Fill these in, or .subset() them away."
        )


def _by_feature(schema: Schema, key: str, statistics: Any, columns: Sequence[str]) -> Array:
    """Return a row for each of these columns, with an entry for each feature: NaN where any is unknown.

    Features are matched by name. Where those are unknown, the table must be numbered, and goes by position.
    """
    matrix, table = schema.matrices.get(key), _checked_table(statistics, columns)
    values = np.array(table.to_numpy(np.float64, na_value=np.nan))
    names, is_measured = table.index, np.ones(len(table), bool)
    # With no mean and a known total, no cell measured the feature. Any other NaN is a failure.
    totals = np.asarray(statistics.get("total", 0), np.float64)
    is_spoiled = np.isnan(values).any(axis=1) & (~np.isnan(values[:, 0]) | np.isnan(totals))
    # A column of text may be names that were read as a column.
    if matrix is None and (has_names(statistics) or any(own.kind not in "biuf" for own in statistics.dtypes)):
        raise unknown_names(key, "statistics", "statistics.reset_index(drop=True)")
    if matrix is not None:
        names, is_measured = matrix.var().index, np.asarray(matrix.measured().patterns.any(axis=0))
        if not names.equals(table.index):
            places = _match(key, names, is_measured, table.index)  # The place -1 picks the added row.
            values = np.vstack([values, [np.nan] * len(columns)])[places]
            is_spoiled = np.append(is_spoiled, False)[places]

    def nan_for(some: pd.Index) -> str:
        count = f"{len(some)} of the {len(names)} features of {key!r}"
        return f"statistics has NaN for {count}, such as {some[0]!r}"

    if (spoiled := names[is_spoiled & is_measured]).size:
        raise ValueError(
            f"{nan_for(spoiled)}, since their values had NaN or came from one cell. Leave out those cells, "
            "or those features with .select(), or fill in the table."
        )
    if (is_infinite := np.isinf(values).any(axis=1)).any():
        raise ValueError(f"statistics has an infinite value for {names[is_infinite][0]!r}.")
    is_unknown = np.isnan(values).any(axis=1)
    if (lost := names[is_unknown & is_measured]).size:
        if is_unknown.all():
            raise ValueError(f"{nan_for(lost)}. Take it from cells that have this matrix.")
        warn(f"{nan_for(lost)}. They become zeros, as they are in the cells that the table describes.")
    values[is_unknown] = np.nan
    return np.ascontiguousarray(values.T)


def _checked_table(statistics: object, columns: Sequence[str]) -> pd.DataFrame:
    if not isinstance(statistics, pd.DataFrame):
        raise TypeError(
            "statistics must be a DataFrame by feature, as pipe.statistics(key) returns, "
            f"not a {type(statistics).__name__}."
        )
    if statistics.index.nlevels > 1:
        raise ValueError(
            "statistics has a row for each group and feature. Take it without by=, or choose one group, as "
            "in statistics.loc[group]."
        )
    for name in columns:
        if list(statistics.columns).count(name) != 1:
            raise KeyError(f"statistics needs one column {name!r}, and has {list(statistics.columns)[:10]}.")
        if statistics[name].dtype.kind not in "fiu":
            raise TypeError(f"The column {name!r} of statistics holds {statistics[name].dtype}, not numbers.")
    return statistics[list(columns)]


def _match(key: str, names: pd.Index, is_measured: Array, listed: pd.Index) -> Array:
    """Return each name's place in `listed`. A feature that no file measured may have none, which is -1."""
    if not isinstance(listed, pd.RangeIndex):  # pandas reads Entrez ids from a CSV file as numbers.
        names, listed = names.astype(str), listed.astype(str)
    repeats = listed.duplicated(keep=False)
    if (unclear := names[(names.duplicated(keep=False) | names.isin(listed[repeats])) & is_measured]).size:
        raise ValueError(
            f"The feature name {unclear[0]!r} occurs more than once in {key!r} or in statistics, so they "
            "cannot be matched. Open the data with var_names= set to a column of unique ids."
        )
    places: Array = np.append(np.flatnonzero(~repeats), -1)[listed[~repeats].get_indexer(names)]
    if (absent := names[(places < 0) & is_measured]).size:
        advice = (
            f"To keep those, first write .select({key!r}, statistics.index, missing='zero')."
            if (places >= 0).any()
            else "Its index must hold the names: read a saved table with index_col=0."
        )
        raise KeyError(
            f"statistics lacks {len(absent)} of the {len(names)} features of {key!r}, such as {absent[0]!r}. "
            f"Its own are named like {listed[:3].tolist()}. {advice}"
        )
    return places


def rounded_digest(*columns: Array) -> str:
    """Return a digest for checkpoints. It ignores the last bits, in which two machines' sums may differ."""
    return digest(np.nan_to_num(np.concatenate(columns).astype(np.float32), nan=np.inf))
