"""For `cellpipes inspect`: how a file names its features, and what several files share."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cellpipes._cli import output
from cellpipes._formats.regions import intervals
from cellpipes._formats.tables import Table, as_names, read_names
from cellpipes._imports import pd
from cellpipes._types import Array

_PEAKS, _IDS = "peaks", "Ensembl ids"
# A kind is that of most names, since spike-ins and transgenes are named in other ways.
_PATTERNS = {_IDS: r"ENS[A-Z]*\d{11}", f"{_IDS} with versions": r"ENS[A-Z]*\d{11}\.\d+", "numbers": r"\d+"}
_SAMPLED_NAMES, _EXAMPLES = 1000, 2


@dataclass(frozen=True)
class FeatureReport:
    # "peaks", "symbols", or a key of `_PATTERNS`.
    kind: str
    examples: tuple[str, ...]
    # The names that several features have.
    repeats: tuple[str, ...]
    # A column of var that holds Ensembl ids, if the names are none.
    id_column: str | None


class Names(NamedTuple):
    """One modality's features in one file."""

    report: FeatureReport
    names: Array
    # Their Ensembl ids, if the file has them.
    ids: Array | None


def read_features(var: Table) -> Names:
    names = read_names(var)
    kind, repeats = _kind_of(names), pd.unique(names[pd.Index(names).duplicated()])
    columns = () if kind in (_IDS, _PEAKS) else var.columns
    column = next(
        (c for c in columns if _kind_of(as_names(var.column(c, slice(_SAMPLED_NAMES)))) == _IDS), None
    )
    ids = names if kind == _IDS else None if column is None else as_names(var.column(column))
    return Names(FeatureReport(kind, tuple(names[:_EXAMPLES]), tuple(repeats), column), names, ids)


def _kind_of(names: Array) -> str:
    sample = pd.Series(names[:: len(names) // _SAMPLED_NAMES + 1], dtype=object)
    if sample.map(intervals.is_interval).mean() > 0.5:
        return _PEAKS
    return next(
        (kind for kind, form in _PATTERNS.items() if sample.str.fullmatch(form).mean() > 0.5), "symbols"
    )


def as_text(features: Mapping[str, FeatureReport]) -> str:
    rows = [
        [
            key,
            own.kind,
            ", ".join(own.examples),
            f"{len(own.repeats):,}, such as {own.repeats[0]}" if own.repeats else "none",
            own.id_column or "",
        ]
        for key, own in features.items()
    ]
    ids = "ids in" * any(own.id_column for own in features.values())
    return output.table(["features of", "names are", "such as", "repeated names", ids], rows, "<<<<<")


class SharedFeatures:
    """What the files that have one modality share of its features. It keeps a hash of each name."""

    def __init__(self) -> None:
        # By the file's number.
        self.reports: dict[int, FeatureReport] = {}
        self._in_any = self._in_all = np.empty(0, np.uint64)
        self._ids = Counter[str]()
        self._peaks: list[pd.DataFrame] = []

    def add(self, number: int, own: Names) -> None:
        self.reports[number] = own.report
        hashes = np.unique(pd.util.hash_array(own.names))
        self._in_any = np.union1d(self._in_any, hashes)
        self._in_all = np.intersect1d(self._in_all, hashes) if len(self.reports) > 1 else hashes
        self._ids.update(() if own.ids is None else set(own.ids))
        if own.report.kind == _PEAKS and (regions := intervals.parse_names(own.names)) is not None:
            self._peaks.append(intervals.without_names(regions))

    @functools.cached_property
    def summary(self) -> dict[str, int | None]:
        n_files = len(self.reports)
        merged_in_all = None
        if len(self._peaks) == n_files:
            merged = intervals.merge(self._peaks)
            covered = np.concatenate([np.unique(intervals.overlaps(merged, own)[0]) for own in self._peaks])
            merged_in_all = int((np.bincount(covered) == n_files).sum())
        return {
            "files": n_files,
            "names_in_any": len(self._in_any),
            "names_in_all": len(self._in_all),
            "ids_in_all": list(self._ids.values()).count(n_files) or None,
            "merged_peaks_in_all": merged_in_all,
        }


def shared_as_text(summaries: Mapping[str, Mapping[str, int | None]]) -> str:
    heading = ["features of", "files", "names in any", "names in all", "ids in all", "merged peaks in all"]
    rows = [[key, *("" if n is None else f"{n:,}" for n in own.values())] for key, own in summaries.items()]
    return output.table(heading, rows, "<>>>>>")


def stacking_options(shared: Iterable[SharedFeatures], n_files: int) -> dict[str, Any] | None:
    """Return the options with which `open` stacks the files, or None if some have no feature in common."""
    options: dict[str, Any] = {}
    for own in shared:
        summary, reports = own.summary, own.reports
        if summary["names_in_all"] == summary["names_in_any"]:
            continue
        if summary["merged_peaks_in_all"]:
            options["peaks"] = "merge"
        elif summary["ids_in_all"] and "var_names" not in options:
            columns = [reports[i].id_column if i in reports else None for i in range(n_files)]
            if any(columns):
                options["var_names"] = columns if len(set(columns)) > 1 else columns[0]
        elif not summary["names_in_all"]:
            return None
        elif any(report.repeats for report in reports.values()):
            options["duplicates"] = "sum"
        # After an outer join, a model can tell the files apart by the zeros that they did not measure.
        options["join"] = "inner"
    return options
