"""`cellpipes inspect`: show what is in files without converting them, and print a pipeline for them."""

import argparse
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from cellpipes._catalog.inputs import read_dataset
from cellpipes._catalog.pairing import pair
from cellpipes._cli import features, output
from cellpipes._cli.features import FeatureReport
from cellpipes._cli.sources import Sources
from cellpipes._formats.contract import NO_MODALITY, Dataset, Description, Modality, OpenOptions
from cellpipes._formats.tables import Table, read_names, row_slices
from cellpipes._imports import LazyModule, pd
from cellpipes._io import urls
from cellpipes._io.location import Location
from cellpipes._io.urls import masked, options_in_force
from cellpipes._matrix.convert import Entries, convert_limit
from cellpipes._types import Array

_qc = LazyModule("cellpipes._cli.qc")  # It imports matplotlib.

# Past this many features a dense batch of 256 would take over 2 GB.
_WIDEST_DENSE = 2_000_000
_KINDS = ("X", "layers", "raw", "obsm")
# Of a longer column, only this many values are read.
HEAD = 50_000
_EXAMPLES = 3
# A genome in bins of 500 bases has 6 million. SnapATAC2's fragments have a column for each base.
_MOST_QC_FEATURES = 20_000_000
# Names of label columns, from the most telling to the least.
_HINTS = (r"cell.?type", r"annot|label|class", r"leiden|louvain|cluster|ident", r"tissue|condition")
# A column with more is likelier to hold ids than labels.
_MOST_CLASSES = 500


@dataclass(frozen=True)
class MatrixReport:
    shape: tuple[int, int]
    dtype: str
    # "csr", "csc", "dense", "mtx" or "table".
    layout: str
    compression: str | None
    # None where several modalities are parts of one stored matrix.
    stored_values: int | None
    # Of a sample: "counts", "binary", "non-negative", "signed" or "empty".
    values: str
    # Whether it is not stored by cell, and is too large to convert in memory.
    needs_repack: bool


@dataclass(frozen=True)
class ColumnReport:
    # "labels", "text", or the type of its numbers.
    kind: str
    # For labels: the stored categories, or the distinct strings among those read.
    classes: int | None = None
    examples: tuple[str, ...] = ()


@dataclass
class Report:
    """Matrices and columns are keyed as `cellpipes.open` spells them."""

    path: str
    format: str
    # Over all modalities; None if they cannot be paired.
    cells: int | None = None
    # Each one's cells. It is empty for an AnnData.
    modalities: dict[str, int] = field(default_factory=dict)
    # For each two `modalities`, the `cells` that are in both.
    overlaps: list[dict[str, Any]] = field(default_factory=list)
    matrices: dict[str, MatrixReport] = field(default_factory=dict)
    # By modality, and under "X" for an AnnData.
    features: dict[str, FeatureReport] = field(default_factory=dict)
    obs: dict[str, ColumnReport] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    missing_chunks: str = "error"


def run(sources: Sources, options: argparse.Namespace) -> None:
    picture = None if options.plot is None else output.picture_path(options.plot, "--plot")
    if not all(isinstance(path, str) for path in sources.data):
        raise ValueError("inspect takes paths with no NAME= in front, and shows what the files share.")
    if picture and len(sources.data) > 1:
        raise ValueError("--plot draws one file. Name one, or use --qc for the figures of each.")
    several = _Several() if len(sources.data) > 1 else None
    documents, sections = [], []
    for path in sources.data:
        report = _read_report(path, options.missing_chunks or "error", several)
        own = replace(sources, data=[path])
        command, code = _suggest(report, own)
        document: dict[str, object] = {"repack": command, "pipeline": code}
        sections += [_heading(report), _matrices(report), features.as_text(report.features)]
        sections += [_labels(report), _other_columns(report)]
        if options.qc or picture:
            results = _measure_qc(report, own, for_plots=bool(picture))
            document["qc"] = {result.name: _qc.as_json(result) for result in results}
            sections += map(_qc.as_text, results)
        sections.append("\n".join(f"Note: {output.message(note)}" for note in report.notes))
        if command:
            sections.append(f"This file is too large to convert in memory. Convert it once:\n\n{command}")
        documents.append(asdict(report) | document)
    whole, lack = documents[0], "There is no matrix that can be loaded."
    if several:
        shared, code = several.compare(sources)
        whole = {"files": documents, "shared": shared, "pipeline": code}
        sections += _shared(shared)
        lack = "These files do not stack as they are. Open each alone, and see cellpipes.concat."
    sections.append(f"A pipeline to paste:\n\n{code}" if code else lack)
    print(json.dumps(whole, indent=2) if options.json else "\n\n".join(filter(None, sections)))
    if picture:
        if not results:
            raise ValueError(f"{options.plot} was not saved, because no matrix could be read.")
        _qc.draw(results, picture)
        print(f"Saved {output.plain(options.plot)}.", file=sys.stderr)


def _measure_qc(report: Report, sources: Sources, *, for_plots: bool) -> list[Any]:
    results = []
    for name, are_counts in _matrices_for_qc(report):
        try:
            cells = sources.open(matrices=[name])
            results.append(_qc.measure(cells, name, are_counts=are_counts, for_plots=for_plots))
        except (ValueError, OSError, MemoryError) as error:
            report.notes.append(f"There is no QC of {name}: {error}")
    return results


class _Several:
    """What is kept of each of several files, to tell what they share."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.features: defaultdict[str, features.SharedFeatures] = defaultdict(features.SharedFeatures)
        # Each file's distinct barcodes, as hashes.
        self._barcodes: list[Array] = []

    def add(self, report: Report, dataset: Dataset) -> None:
        tables = [modality.obs for modality in dataset.modalities.values()]
        hashes = [pd.util.hash_array(read_names(own, rows)) for own in tables for rows in row_slices(own)]
        self._barcodes.append(np.unique(np.concatenate([np.empty(0, np.uint64), *hashes])))
        self.reports.append(report)

    def compare(self, sources: Sources) -> tuple[dict[str, Any], str | None]:
        """Return what the files share, and the pipeline that stacks them if there is one."""
        first, reports = self.reports[0], self.reports
        obs = {name: own for name, own in first.obs.items() if all(name in each.obs for each in reports)}
        shared = {
            "features": {key: own.summary for key, own in self.features.items()},
            "barcodes": int((np.unique(np.concatenate(self._barcodes), return_counts=True)[1] > 1).sum()),
            "obs": list(obs),
        }
        options = features.stacking_options(self.features.values(), len(reports))
        # A sample may lack a modality, but those that have it must hold their counts in the same place.
        chosen = {pair for each in reports for pair in _choose_matrices(each).items()}
        matrices = {name: each.matrices[name] for each in reports for name in _choose_matrices(each).values()}
        if (
            options is None
            or len(chosen) > len(dict(chosen))
            or len({bool(each.modalities) for each in reports}) > 1
            or any(each.cells is None or not each.matrices for each in reports)
            or any(matrix.needs_repack for each in reports for matrix in each.matrices.values())
        ):
            return shared, None
        modalities = {key: n_cells for each in reports for key, n_cells in each.modalities.items()}
        stacked = replace(first, modalities=modalities, matrices=matrices, obs=obs)
        return shared, _suggest(stacked, sources.using(**options))[1]


def _shared(shared: Mapping[str, Any]) -> list[str]:
    barcodes = f"Barcodes in more than one file: {shared['barcodes']:,}"
    columns = output.names("Columns in every file", shared["obs"])
    return ["What the files share:", features.shared_as_text(shared["features"]), f"{barcodes}\n{columns}"]


def _read_report(path: str, missing_chunks: str, several: _Several | None) -> Report:
    dataset = read_dataset(path, options=OpenOptions(fills_gaps=missing_chunks == "fill"))
    report = Report(urls.shown(path), dataset.format, missing_chunks=missing_chunks)
    with dataset.opened():
        if dataset.is_plain:
            report.cells = dataset.modalities[NO_MODALITY].obs.n_rows
        else:
            _add_overlaps(report, dataset)
        if dataset.global_part is not None:
            _add_columns(report, dataset.global_part, "")
        for key, modality in dataset.modalities.items():
            _add_matrices(report, modality, list(modality.matrices), key and f"{key}/")
            _add_features(report, modality, key or "X", several)
            _add_columns(report, modality, key and f"{key}:")
            if "X" not in modality.matrices:
                report.notes.append(f"{key or 'The file'} has no X.")
        if dataset.global_part is not None:
            _add_matrices(report, dataset.global_part, dataset.global_matrices(), "")
        if several:
            several.add(report, dataset)
    return report


@contextmanager
def _noting_errors(report: Report, what: str) -> Iterator[None]:
    """Take what one odd or damaged element raises as no reason to say nothing of the others."""
    try:
        yield
    except (ValueError, TypeError, KeyError, OSError) as error:
        report.notes.append(f"{what} cannot be loaded: {error}")


def _add_features(report: Report, modality: Modality, key: str, several: _Several | None) -> None:
    with _noting_errors(report, f"The features of {key}"):
        if (var := modality.open_var()) is not None and var.n_rows:
            names = features.read_features(var)
            report.features[key] = names.report
            if several:
                several.features[key].add(len(several.reports), names)


def _add_overlaps(report: Report, dataset: Dataset) -> None:
    report.modalities = {key: modality.obs.n_rows for key, modality in dataset.modalities.items()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            pairing = pair(dataset)
        except ValueError as error:
            report.notes.append(str(error))
            return
    report.notes += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    if pairing.unclear_barcode is not None:
        report.notes.append(
            f"The barcode {pairing.unclear_barcode!r} repeats, so the global obs cannot be matched to cells."
        )
    report.cells = pairing.n_cells
    present = {
        key: np.ones(pairing.n_cells, bool) if rows is None else rows >= 0
        for key, (_, rows) in pairing.modalities.items()
    }
    report.overlaps = [
        {"modalities": (a, b), "cells": int((present[a] & present[b]).sum())}
        for a, b in combinations(present, 2)
    ]


def _add_matrices(report: Report, modality: Modality, paths: list[str], prefix: str) -> None:
    for path in paths:
        with _noting_errors(report, prefix + path):
            found = _matrix_report(modality.describe(path))
            if found.shape[0] != modality.obs.n_rows:
                raise ValueError(f"it has {found.shape[0]:,} rows for {modality.obs.n_rows:,} cells.")
            report.matrices[prefix + path] = found


def _matrix_report(found: Description) -> MatrixReport:
    entries = Entries("", "", found.shape, found.dtype, found.stored_values, list, found.encoding, None)
    return MatrixReport(
        shape=(int(found.shape[0]), int(found.shape[1])),
        dtype=found.dtype.name,
        layout=found.encoding,
        compression=found.compression,
        stored_values=None if found.is_part else int(found.stored_values),
        values=kind_of_values(found.sample),
        needs_repack=found.encoding in ("csc", "mtx", "csv")
        and bool(entries.converted_bytes > convert_limit()),
    )


def kind_of_values(sample: Array) -> str:
    """Return "counts", "binary", "non-negative", "signed" or "empty", by the finite values."""
    values = sample[np.isfinite(sample)].astype(np.float64)
    if not values.any():
        return "empty"
    if values.min() < 0:
        return "signed"
    if (values % 1).any():
        return "non-negative"
    return "binary" if values.max() == 1 else "counts"


def _add_columns(report: Report, modality: Modality, prefix: str) -> None:
    for name in modality.obs.columns:
        with _noting_errors(report, f"The column {prefix}{name}"):
            report.obs[prefix + name] = _column_report(modality.obs, name)


def _column_report(table: Table, name: str) -> ColumnReport:
    values = table.column(name, slice(HEAD))
    if values.dtype == "category":
        labels = values.cat.categories
    elif values.dtype.kind in "biufcmM":
        return ColumnReport(str(values.dtype).lower())
    else:
        labels = values.dropna().unique()
        if len(labels) > max(len(values) // 2, _EXAMPLES):  # Names of cells, and not of classes.
            return ColumnReport("text")
    return ColumnReport("labels", len(labels), tuple(str(label) for label in labels[:_EXAMPLES]))


def _heading(report: Report) -> str:
    lines = [
        f"{report.path}: {report.format}" + ("" if report.cells is None else f", {report.cells:,} cells")
    ]
    lines += [f"  {name}: {cells:,} cells" for name, cells in report.modalities.items()]
    lines += [f"  in both {' and '.join(each['modalities'])}: {each['cells']:,}" for each in report.overlaps]
    return "\n".join(map(output.plain, lines))


def _matrices(report: Report) -> str:
    rows = [
        [name, *(f"{n:,}" for n in m.shape), m.dtype, m.layout, m.compression or "none", m.values]
        for name, m in report.matrices.items()
    ]
    heading = ["matrix", "cells", "features", "type", "layout", "compression", "values look like"]
    return output.table(heading, rows, "<>><<<<")


def _labels(report: Report) -> str:
    rows = []
    for name, column in report.obs.items():
        if column.kind == "labels":
            examples = (text if len(text) <= 24 else f"{text[:21]}..." for text in column.examples)
            rows.append([name, f"{column.classes:,}", ", ".join(examples)])
    return output.table(["label column", "classes", "such as"], rows, "<><") or "No label columns."


def _other_columns(report: Report) -> str:
    others = [name for name, column in report.obs.items() if column.kind != "labels"]
    return output.names("Other columns", others) if others else ""


def _suggest(report: Report, sources: Sources) -> tuple[str | None, str | None]:
    """Return the command to run first, if one is needed, and the pipeline."""
    chosen = _choose_matrices(report)
    if not chosen or report.cells is None:
        return None, None
    path, command = report.path, None
    if any(report.matrices[name].needs_repack for name in chosen.values()):
        stem = Location(path).basename.partition(".")[0].lstrip("-") or "cells"
        source = f"./{path}" if path.startswith("-") else path  # Or it would be taken for a flag.
        path = f"{stem}_csr.{'h5mu' if report.modalities else 'h5ad'}"
        shown = masked(options_in_force())
        flags = ["--storage-options", json.dumps(shown)] if shown else []
        flags += ["--missing-chunks", "fill"] if report.missing_chunks == "fill" else []
        command = output.shell_command(["cellpipes", "repack", source, path, *flags])

    classes = {name: column.classes or 0 for name, column in report.obs.items()}
    label = best_label({name: n for name, n in classes.items() if name not in ("index", *chosen)})
    # A bare name serves as well where only one table has it.
    if label and report.modalities and label.partition(":")[0] in report.modalities:
        bare = label.partition(":")[2]
        holders = [name for name in report.obs if name == bare or name.endswith(f":{bare}")]
        if len(holders) == 1 and bare not in ("index", *chosen):
            label = bare
    is_default = chosen == ({key: f"{key}/X" for key in report.modalities} or {"X": "X"})
    dense = all(report.matrices[name].shape[1] <= _WIDEST_DENSE for name in chosen.values())
    stages = f".shuffle(seed=0).batch(256){'.densify()' if dense else ''}.pin()"
    sources = sources.using(matrices=None if is_default else chosen, obs=[label] if label else None)
    return command, (replace(sources, data=[path]) if command else sources).script(stages)


def _choose_matrices(report: Report) -> dict[str, str]:
    """Return each modality's X, unless only a layer holds counts, which most models want."""
    chosen = {}
    for key in report.modalities or [""]:
        prefix = key and f"{key}/"
        ranked = []
        for name, matrix in report.matrices.items():
            if name.startswith(prefix):
                kind = _KINDS.index(name.removeprefix(prefix).partition("/")[0])
                has_counts = matrix.values == "counts" or (kind == 0 and matrix.values == "binary")
                ranked.append((kind == _KINDS.index("obsm"), not has_counts, kind, "count" not in name, name))
        if ranked:
            chosen[key or "X"] = min(ranked)[-1]
    return chosen


def _matrices_for_qc(report: Report) -> Iterator[tuple[str, bool]]:
    """Give the pipeline's matrices and all others of counts, each with whether it holds counts."""
    chosen = _choose_matrices(report).values()
    for name, matrix in report.matrices.items():
        are_counts = matrix.values in ("counts", "binary")
        # In obsm, a table of whole numbers holds proteins, but an array more often holds pixel positions.
        is_embedding = "obsm" in name.split("/")[:2] and matrix.layout == "dense"
        if name not in chosen and (is_embedding or not are_counts):
            continue
        if matrix.shape[1] > _MOST_QC_FEATURES:
            report.notes.append(f"There is no QC of {name}: its columns are too many to be features.")
        else:
            yield name, are_counts


def best_label(classes: Mapping[str, int]) -> str | None:
    """Guess the column that a user would look at first, given each one's number of classes."""

    def rank(name: str) -> tuple[int, bool, bool]:
        hint = next((i for i, each in enumerate(_HINTS) if re.search(each, name, re.IGNORECASE)), len(_HINTS))
        return hint, name.endswith("_id"), classes[name] == 2

    return min((name for name, n in classes.items() if 2 <= n <= _MOST_CLASSES), key=rank, default=None)
