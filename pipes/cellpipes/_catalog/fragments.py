"""`fragments=True`: each run's peak matrix gives way to counts of the fragments that lie beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cellpipes._catalog import peaks
from cellpipes._catalog.features import Peaks
from cellpipes._errors import listing
from cellpipes._formats.contract import Dataset
from cellpipes._formats.fragments import require_pyarrow
from cellpipes._formats.regions import intervals
from cellpipes._formats.regions.inputs import as_regions
from cellpipes._formats.tables import Table, read_names
from cellpipes._imports import LazyModule, is_instance
from cellpipes._io.location import Location

_COUNTED = "cellpipes._formats.fragments.modality"
_counted, _text = LazyModule(_COUNTED), LazyModule("cellpipes._formats.fragments.text")
_vendors = LazyModule("cellpipes._formats.vendors")

# As Cell Ranger ARC and Cell Ranger ATAC call the file, and as it is called once it has been unzipped.
_FILE_NAMES = [f"{start}fragments.tsv{end}" for end in (".gz", "") for start in ("atac_", "")]
_NAME_IT = 'name the file: {"rna": matrix, "atac": cellpipes.formats.Fragments(path, regions)}.'


def recounted(datasets: Sequence[Dataset], onto: Peaks) -> list[Dataset]:
    """Count `atac` into the regions of `peaks=`, or into each run's own peaks if that gives none."""
    require_pyarrow()
    called = {i: _peaks_table(each) for i, each in enumerate(datasets) if "atac" in each.modalities}
    if not called:
        raise ValueError(
            f"fragments=True is for the folders of Cell Ranger ARC and ATAC, but {datasets[0].name} has no "
            f"peaks. Leave it out, or {_NAME_IT}"
        )
    files = {i: _text.FragmentsFile(_find_fragments(datasets[i])) for i in called}
    peaks.require_one_genome(called.values())
    if isinstance(onto, str):
        onto = peaks.merged_peaks(list(called.values())) if onto == "merge" else None
    shared = None if onto is None else _counted.SharedRegions(onto)
    result = list(datasets)
    for i, var in called.items():
        regions = shared or _counted.SharedRegions(as_regions(read_names(var)), var.name)
        barcodes = read_names(datasets[i].modalities["atac"].obs)
        genomes = var.column(intervals.GENOME, slice(1)) if intervals.GENOME in var.columns else ()
        atac = _counted.counted(files[i], regions, barcodes, "cut_sites", genomes)
        modalities, paths = {**datasets[i].modalities, "atac": atac}, (*datasets[i].paths, files[i].name)
        result[i] = replace(datasets[i], modalities=modalities, paths=paths)
    return result


def require_one_genome(datasets: Sequence[Dataset]) -> None:
    """Refuse fragments that were aligned to different genomes, whatever regions they are counted into."""
    tables = [modality.obs for dataset in datasets for modality in dataset.modalities.values()]
    counted: list[Any] = [table for table in tables if is_instance(table, f"{_COUNTED}.FragmentCells")]
    intervals.require_one_genome((table.name, table.genomes) for table in counted)


def _peaks_table(dataset: Dataset) -> Table:
    var = dataset.modalities["atac"].open_var()
    if var is None:
        raise ValueError(f"{dataset.name} has no names for its peaks, so it is no output of Cell Ranger.")
    return var


def _find_fragments(dataset: Dataset) -> Location:
    """Return the file beside the matrix. A download has the sample's name in front of both."""
    matrix = dataset.location
    if matrix is None or not (found := _vendors.MATRIX_NAME.fullmatch(matrix.basename)):
        raise ValueError(
            f"fragments=True is for the folders of Cell Ranger ARC and ATAC, and {dataset.name} is not one. "
            f"Leave it out, and {_NAME_IT}"
        )
    names = [(found["sample"] or "") + name for name in _FILE_NAMES]
    for name in names:
        if (matrix.parent / name).is_file():
            return matrix.parent / name
    raise FileNotFoundError(
        f"fragments=True needs each sample's fragments, but {matrix.parent.name} has neither of "
        f"{listing(names[:2])} beside {matrix.basename!r}. Put the file there, or leave out fragments=True "
        "to map each sample's own peaks, which is approximate."
    )
