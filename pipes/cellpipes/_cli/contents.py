"""What is in a file, found without reading or converting a matrix."""

import warnings
from dataclasses import dataclass, field
from itertools import combinations
from typing import Literal

import numpy as np

from cellpipes._catalog.inputs import read_dataset
from cellpipes._catalog.pairing import pair
from cellpipes._formats.contract import NO_MODALITY, Dataset, Description, Modality, OpenOptions
from cellpipes._formats.tables import Table
from cellpipes._io import urls
from cellpipes._matrix.convert import Entries, convert_limit
from cellpipes._types import Array

# Of a longer column, only this many values are read.
HEAD = 50_000
_EXAMPLES = 3
# What one odd or damaged element raises, which is no reason to say nothing of the others.
_UNREADABLE = (ValueError, TypeError, KeyError, OSError)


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


@dataclass(frozen=True)
class Overlap:
    modalities: tuple[str, str]
    cells: int


@dataclass
class Report:
    """Matrices and columns are keyed as `cellpipes.open` spells them."""

    path: str
    format: str
    # Over all modalities; None if they cannot be paired.
    cells: int | None = None
    # Each one's cells. It is empty for an AnnData.
    modalities: dict[str, int] = field(default_factory=dict)
    overlaps: list[Overlap] = field(default_factory=list)
    matrices: dict[str, MatrixReport] = field(default_factory=dict)
    obs: dict[str, ColumnReport] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # As the file was opened.
    missing_chunks: Literal["error", "fill"] = "error"


def inspect(path: str, missing_chunks: Literal["error", "fill"] = "error") -> Report:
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
            _add_columns(report, modality, key and f"{key}:")
            if "X" not in modality.matrices:
                report.notes.append(f"{key or 'The file'} has no X.")
        if dataset.global_part is not None:
            _add_matrices(report, dataset.global_part, dataset.global_matrices(), "")
    return report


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
        Overlap((a, b), int((present[a] & present[b]).sum())) for a, b in combinations(present, 2)
    ]


def _add_matrices(report: Report, modality: Modality, paths: list[str], prefix: str) -> None:
    for path in paths:
        try:
            found = _matrix_report(modality.describe(path))
        except _UNREADABLE as error:
            report.notes.append(f"{prefix}{path} cannot be loaded: {error}")
            continue
        if found.shape[0] == modality.obs.n_rows:
            report.matrices[prefix + path] = found
        else:
            report.notes.append(
                f"{prefix}{path} cannot be loaded: it has {found.shape[0]:,} rows for "
                f"{modality.obs.n_rows:,} cells."
            )


def _matrix_report(found: Description) -> MatrixReport:
    entries = Entries("", "", found.shape, found.dtype, found.stored_values, list, found.encoding, None)
    return MatrixReport(
        shape=(int(found.shape[0]), int(found.shape[1])),
        dtype=found.dtype.name,
        layout=found.encoding,
        compression=found.compression,
        stored_values=None if found.is_part else int(found.stored_values),
        values=kind_of_values(found.sample),
        needs_repack=found.encoding in ("csc", "mtx") and bool(entries.converted_bytes > convert_limit()),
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
        try:
            report.obs[prefix + name] = _column_report(modality.obs, name)
        except _UNREADABLE as error:
            report.notes.append(f"The column {prefix}{name} cannot be loaded: {error}")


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
