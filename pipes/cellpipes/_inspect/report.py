"""What is in a file, found without reading or converting a matrix."""

import warnings
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from cellpipes._catalog.inputs import read_dataset
from cellpipes._catalog.pairing import pair
from cellpipes._formats.anndata.stored import StoredModality
from cellpipes._formats.dataset import NO_MODALITY, Dataset, Modality, global_matrices
from cellpipes._formats.detect import open_container
from cellpipes._inspect.columns import ColumnReport, describe_column
from cellpipes._inspect.matrices import MatrixReport, describe
from cellpipes._io.location import Location

# What one odd or damaged element raises, which is no reason to say nothing of the others.
_UNREADABLE = (ValueError, TypeError, KeyError, OSError)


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


def inspect(path: str) -> Report:
    location = Location(path)
    dataset = read_dataset(path)
    report = Report(path, _format_of(dataset, location))
    with dataset.opened():
        if dataset.is_plain:
            report.cells = dataset.modalities[NO_MODALITY].obs.n_rows
        else:
            _add_overlaps(report, dataset)
        if dataset.global_part is not None:
            _add_columns(report, dataset.global_part, "")
        for key, modality in dataset.modalities.items():
            _add_matrices(report, modality, modality.elements(), key and f"{key}/", location)
            _add_columns(report, modality, key and f"{key}:")
            if not modality.has("X"):
                report.notes.append(f"{key or 'The file'} has no X.")
        if dataset.global_part is not None:
            _add_matrices(report, dataset.global_part, global_matrices(dataset), "", location)
    return report


def _format_of(dataset: Dataset, location: Location) -> str:
    first = next(iter(dataset.modalities.values()))
    if not isinstance(first, StoredModality):
        return "10x mtx" if open_container(location) is None else "Cell Ranger h5"
    if first.container.format == "zarr":
        return "AnnData zarr" if dataset.is_plain else "MuData zarr"
    return "h5ad" if dataset.is_plain else "h5mu"


def _add_overlaps(report: Report, dataset: Dataset) -> None:
    report.modalities = {key: modality.obs.n_rows for key, modality in dataset.modalities.items()}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            pairing = pair(dataset)
        except ValueError as error:
            report.notes.append(str(error))
            return
    report.notes += [str(warning.message) for warning in caught if warning.category is UserWarning]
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


def _add_matrices(report: Report, modality: Modality, paths: list[str], prefix: str, at: Location) -> None:
    for path in paths:
        try:
            found = describe(modality, path, at)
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


def _add_columns(report: Report, modality: Modality, prefix: str) -> None:
    for name in modality.obs.columns:
        try:
            report.obs[prefix + name] = describe_column(modality, name)
        except _UNREADABLE as error:
            report.notes.append(f"The column {prefix}{name} cannot be loaded: {error}")
