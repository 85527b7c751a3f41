"""Matrix Market folders, as Cell Ranger, STARsolo, kallisto, alevin-fry, Parse and GEO leave them.

One sample: Matrix Market files that share their lists of barcodes and features.

Which lists of barcodes and features belong to a Matrix Market file, going by the files' names.

A name is a sample's words and a role's, in any order: GSM1_a_barcodes.tsv.gz or GSM1_barcodes_a.tsv.gz.
"""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.contract import Dataset, Description, LazyMatrix, Modality, open_matrix
from cellpipes._formats.mtx.arguments import MatrixMarket
from cellpipes._formats.mtx.lists import (
    Companions,
    Words,
    matrix_name,
    read_obs,
    read_var,
    role_of,
    without_gzipped_twins,
)
from cellpipes._formats.mtx.matrix import describe_mtx, is_by_cell_ranger, read_mtx, stored_shape
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._formats.tenx import split_by_type
from cellpipes._io.location import Location
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import ColumnMapped

_FORMAT = "10x mtx"


def read(source: Location | MatrixMarket, name: str) -> Dataset | None:
    """Return the dataset for a folder or for one matrix file, or None if `source` is neither."""
    if isinstance(source, MatrixMarket):
        return _read_as_told(source)
    if not source.is_dir():
        return _dataset(name, {"X": source}, _find_lists(source)) if matrix_name(source.basename) else None
    layers = _find_layers(source)
    if not layers:  # alevin-fry's own loaders take the folder above the matrix.
        return read(source / "alevin", name) if (source / "alevin").is_dir() else None
    lists = {layer: _find_lists(file) for layer, file in layers.items()}
    if len(set(lists.values())) > 1:  # kallisto's spliced and unspliced matrices each list their own cells.
        modalities: dict[str, Modality] = {
            layer or "rna": read_sample(file.name, {"X": file}, lists[layer])
            for layer, file in layers.items()
        }
        return Dataset(name, modalities, format=_FORMAT)
    main = layers.get("") or layers.get("spliced") or (len(layers) == 1 and next(iter(layers.values())))
    files = {"X": main} if main else {}
    files |= {f"layers/{layer}": file for layer, file in layers.items() if layer}
    return _dataset(name, files, next(iter(lists.values())))


def _dataset(name: str, files: dict[str, Location], lists: Lists, rows: str | None = None) -> Dataset:
    return Dataset(name, split_by_type(read_sample(name, files, lists, rows)), format=_FORMAT)


def _read_as_told(told: MatrixMarket) -> Dataset:
    matrix = Location(told.matrix)
    if not matrix.is_file():
        if matrix.is_dir():
            raise IsADirectoryError(f"MatrixMarket takes the matrix's file, but {matrix.name} is a folder.")
        raise matrix.not_found()
    beside = Companions(matrix)
    lists = Lists(
        beside.find("barcodes") if told.barcodes is None else Location(told.barcodes),
        beside.find("features") if told.features is None else Location(told.features),
    )
    return _dataset(matrix.name, {"X": matrix}, lists, told.rows)


def _find_lists(matrix: Location) -> Lists:
    beside = Companions(matrix)
    return Lists(beside.find("barcodes"), beside.find("features"))


def _find_layers(folder: Location) -> dict[str, Location]:
    """Return the matrices of the folder's one sample by layer, with "" for the main one."""
    listed = [file.basename for file in folder.children()]
    names = {basename: name for basename in without_gzipped_twins(listed) if (name := matrix_name(basename))}
    # Browsers add .txt to a matrix's name. Beside a matrix without it, such a file is a note or a copy.
    names = {
        basename: name for basename, name in names.items() if ".mtx.txt" not in basename.lower()
    } or names
    samples = {name.sample for name in names.values()}
    layers = {name.layer: folder / basename for basename, name in names.items()}
    if len(layers) < len(names) or len(samples) > 1:
        raise ValueError(
            f"{folder.name} holds several matrices: {listing(names, 10)}. Open one of these files, or stack "
            f"them with a list{_glob_advice(folder, listed, samples)}."
        )
    return layers


def _glob_advice(folder: Location, basenames: list[str], samples: set[Words]) -> str:
    """Name a pattern only if it takes each sample once: a gzipped twin or a layer would repeat its cells."""
    for pattern in ("*.mtx*", "*.mtx.gz", "*.mtx"):
        matches = [matrix_name(each) for each in basenames if fnmatchcase(each, pattern) and each[0] != "."]
        if len(matches) == len(samples) and {name.sample for name in matches if name} == samples:
            return f" or a glob, such as {folder.name.rstrip('/') + '/' + pattern!r}"
    return ""


# The thirds of the columns that make each matrix, in alevin-fry's USA mode. X is as its own loaders make it.
_USA_THIRDS = {"X": [0, 2], "layers/spliced": [0], "layers/unspliced": [1], "layers/ambiguous": [2]}


class Lists(NamedTuple):
    barcodes: Location
    features: Location


def read_sample(name: str, files: dict[str, Location], lists: Lists, rows: str | None = None) -> Modality:
    """Read the lists, and find how the matrices lie. `files` is by element, such as "layers/spliced"."""
    first = next(iter(files.values()))
    shape = stored_shape(first)
    if rows is None and shape[0] == shape[1] > 1:
        rows = _rows_of_square(first, lists)
    obs, var, transpose = _fit(first, shape, lists, rows)
    by_file = {
        file: LazyMatrix(
            cache(partial(read_mtx, file, transpose=transpose)),
            cache(partial(describe_mtx, file, transpose=transpose)),
        )
        for file in files.values()
    }
    matrices = {path: by_file[file] for path, file in files.items()}
    if _is_alevin(lists) and (genes := _usa_genes(var, shape[not transpose])):
        var = var.iloc[:genes]
        matrices = {path: _thirds(by_file[first], genes, thirds) for path, thirds in _USA_THIRDS.items()}
    return Modality(obs, FrameTable(var, lists.features.name), matrices, name=name)


def _fit(
    file: Location, shape: tuple[int, int], lists: Lists, rows: str | None
) -> tuple[Table, pd.DataFrame, bool]:
    """Return obs, var, and whether the file's rows are features, as the lengths of the lists show."""
    usual = not _is_by_cell(file, lists)
    lengths = []
    for transpose in [rows == "features"] if rows else [usual, not usual]:
        n_cells, n_features = shape[::-1] if transpose else shape
        obs, var = read_obs(lists.barcodes, n_cells), read_var(lists.features, n_features)
        widths = (len(var), 3 * len(var)) if _is_alevin(lists) else (len(var),)
        if obs.n_rows == n_cells and n_features in widths:
            return obs, var, transpose
        lengths.append((obs.n_rows, len(var), (n_cells, n_features)))
    n_barcodes, n_names, by_cell = lengths[0]
    raise ValueError(
        f"{file.name} has shape {by_cell}, as cells by features, but {lists.barcodes.name} lists "
        f"{n_barcodes} cells and {lists.features.name} lists {n_names} features. Check that they belong to "
        f"it. {_choose(file, 'barcodes=PATH, features=PATH, rows=...')}"
    )


def _is_alevin(lists: Lists) -> bool:
    return role_of(lists.features) == "quants_mat_cols"


def _is_by_cell(file: Location, lists: Lists) -> bool:
    """Return whether the names are those of alevin-fry, Parse or kallisto."""
    return _is_alevin(lists) or role_of(lists.barcodes) == "cell_metadata" or "cells_x_" in file.basename


def _rows_of_square(file: Location, lists: Lists) -> str:
    """Go by what only one pipeline writes. Cell Ranger's file names prove nothing, as everyone uses them."""
    if is_by_cell_ranger(file):
        return "features"
    is_parse = (role_of(lists.barcodes), role_of(lists.features)) == ("cell_metadata", "all_genes")
    if is_parse or _is_alevin(lists) or "cells_x_" in file.basename:
        return "cells"
    choose = _choose(file, 'rows="cells"')
    raise ValueError(
        f"{file.name} is square, so its shape does not show whether its rows are cells or features. {choose} "
        'For the layout of Cell Ranger, STARsolo and Seurat, pass rows="features".'
    )


def _choose(file: Location, arguments: str) -> str:
    return f"To say how to read it, open cellpipes.formats.MatrixMarket({file.basename!r}, {arguments})."


def _usa_genes(var: pd.DataFrame, n_columns: int) -> int:
    """Return the number of genes if each has three columns, and else 0. Early releases list each once."""
    genes, names = n_columns // 3, var.index.tolist()
    tripled = [name + end for end in ("", "-U", "-A") for name in names[:genes]]
    return genes if len(names) != n_columns or names == tripled else 0


def _thirds(whole: LazyMatrix, genes: int, thirds: list[int]) -> LazyMatrix:
    """Return the sum of some thirds. A row may repeat a column, and repeats are added up."""
    targets = np.full((3, genes), -1, np.int32)
    targets[thirds] = np.arange(genes)

    def open_part() -> RowReader:
        return ColumnMapped(open_matrix(whole, ""), targets.ravel(), genes)

    def describe() -> Description:
        return whole.describe().of_columns(genes)

    return LazyMatrix(open_part, describe)
