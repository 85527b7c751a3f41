"""Which files of a folder make one sample, and which way round its matrices are stored."""

from fnmatch import fnmatchcase
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellpipes._errors import listing
from cellpipes._formats.contract import Dataset, LazyMatrix, Modality
from cellpipes._formats.mtx import MatrixMarket
from cellpipes._formats.mtx.lists import (
    Companions,
    Words,
    matrix_name,
    read_obs,
    read_var,
    role_of,
    without_gzipped_twins,
)
from cellpipes._formats.mtx.matrix import describe_mtx, read_banner, read_mtx
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._formats.tenx import split_by_type
from cellpipes._io.location import Location
from cellpipes._matrix.views import move_columns

_FORMAT = "10x mtx"
# The thirds of the columns that make each matrix, in alevin-fry's USA mode. X is as its own loaders make it.
_USA_THIRDS = {"X": [0, 2], "layers/spliced": [0], "layers/unspliced": [1], "layers/ambiguous": [2]}


class _Lists(NamedTuple):
    barcodes: Location | None
    features: Location

    @property
    def are_of_alevin(self) -> bool:
        return role_of(self.features) == "quants_mat_cols"


def read(source: Location | MatrixMarket) -> Dataset | None:
    """Return the dataset for a folder or for one matrix file, or None if `source` is neither."""
    if isinstance(source, MatrixMarket):
        return _read_file(source, may_lack_barcodes=True)
    if source.is_dir():
        return _read_folder(source, source.name)
    return _read_file(MatrixMarket(source)) if matrix_name(source.basename) else None


def _read_file(told: MatrixMarket, *, may_lack_barcodes: bool = False) -> Dataset:
    matrix = Location(told.matrix)
    if not matrix.is_file():
        if matrix.is_dir():
            raise IsADirectoryError(f"MatrixMarket takes the matrix's file, but {matrix.name} is a folder.")
        raise matrix.not_found()
    sample = _read_sample(matrix.name, {"X": matrix}, _find_lists(told, may_lack_barcodes), told.rows)
    return Dataset(matrix.name, split_by_type(sample), format=_FORMAT)


def _read_folder(folder: Location, name: str) -> Dataset | None:
    layers = _find_layers(folder)
    if not layers:  # alevin-fry's own loaders take the folder above the matrix.
        return _read_folder(folder / "alevin", name) if (folder / "alevin").is_dir() else None
    lists = {layer: _find_lists(MatrixMarket(file)) for layer, file in layers.items()}
    if len(set(lists.values())) > 1:  # kallisto's spliced and unspliced matrices each list their own cells.
        modalities = {
            layer or "rna": _read_sample(file.name, {"X": file}, lists[layer])
            for layer, file in layers.items()
        }
        return Dataset(name, modalities, format=_FORMAT)
    main = layers.get("") or layers.get("spliced") or (len(layers) == 1 and next(iter(layers.values())))
    files = {"X": main} if main else {}
    files |= {f"layers/{layer}": file for layer, file in layers.items() if layer}
    return Dataset(name, split_by_type(_read_sample(name, files, next(iter(lists.values())))), format=_FORMAT)


def _find_lists(told: MatrixMarket, may_lack_barcodes: bool = False) -> _Lists:
    beside = Companions(Location(told.matrix))
    barcodes: Location | None
    if told.barcodes is not None:
        barcodes = Location(told.barcodes)
    else:
        barcodes = None if may_lack_barcodes and not beside.has_barcodes() else beside.find("barcodes")
    return _Lists(barcodes, beside.find("features") if told.features is None else Location(told.features))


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


def _read_sample(name: str, files: dict[str, Location], lists: _Lists, rows: str | None = None) -> Modality:
    """Read matrices that share their lists. `files` is by element, such as "layers/spliced"."""
    first = next(iter(files.values()))
    obs, var, transpose, width = _read_lists(first, lists, rows)
    # A file is converted once, for all of its feature types and thirds.
    convert = cache(partial(read_mtx, transpose=transpose))
    describe = cache(partial(describe_mtx, transpose=transpose))
    matrices = {
        path: LazyMatrix(partial(convert, file), partial(describe, file)) for path, file in files.items()
    }
    if lists.are_of_alevin and (genes := _usa_genes(var, width)):

        def add_up(thirds: list[int]) -> LazyMatrix:
            targets = np.full((3, genes), -1, np.int32)
            targets[thirds] = np.arange(genes)
            return LazyMatrix(
                lambda: move_columns(convert(first), targets.ravel(), genes),
                lambda: describe(first).of_columns(genes),
            )

        var, matrices = var.iloc[:genes], {path: add_up(thirds) for path, thirds in _USA_THIRDS.items()}
    return Modality(obs, FrameTable(var, lists.features.name), matrices, name=name)


def _read_lists(file: Location, lists: _Lists, rows: str | None) -> tuple[Table, pd.DataFrame, bool, int]:
    """Return obs, var, whether the file's rows are features, and how many features it stores."""
    banner, has_parse_cells = read_banner(file), role_of(lists.barcodes) == "cell_metadata"
    is_alevin_or_kallisto = lists.are_of_alevin or "cells_x_" in file.basename
    choose = f"To say how to read it, open cellpipes.formats.MatrixMarket({file.basename!r}, "
    is_symmetric = banner.mirror == 1  # It is then the same either way round.
    if rows is None and banner.shape[0] == banner.shape[1] > 1 and not is_symmetric:
        # Go by what only one pipeline writes. Cell Ranger's file names prove nothing, as everyone uses them.
        if banner.is_by_cell_ranger:
            rows = "features"
        elif is_alevin_or_kallisto or (has_parse_cells and role_of(lists.features) == "all_genes"):
            rows = "cells"
        else:
            raise ValueError(
                f"{file.name} is square, so its shape does not show whether its rows are cells or features. "
                f'{choose}rows="cells"). For the layout of Cell Ranger, STARsolo and Seurat, pass '
                'rows="features".'
            )
    if rows is None and lists.barcodes is None and abs(banner.shape[0] - banner.shape[1]) == 1:
        raise ValueError(  # The list of features would fit one way with a heading, and the other without.
            f"{file.name} is nearly square and has no barcodes, so its rows could be cells or features. "
            f'{choose}rows="cells"), or rows="features".'
        )
    usual = not (is_alevin_or_kallisto or has_parse_cells)
    lengths = []
    for transpose in [rows == "features"] if rows else [usual, not usual]:
        n_cells, width = banner.shape[::-1] if transpose else banner.shape
        obs, var = read_obs(lists.barcodes, n_cells), read_var(lists.features, width)
        if obs.n_rows == n_cells and (width == len(var) or (lists.are_of_alevin and width == 3 * len(var))):
            return obs, var, transpose, width
        lengths.append((obs.n_rows, len(var), (n_cells, width)))
    n_barcodes, n_names, by_cell = lengths[0]
    cells = f"{lists.barcodes.name} lists {n_barcodes} cells and " if lists.barcodes else ""
    raise ValueError(
        f"{file.name} has shape {by_cell}, as cells by features, but {cells}{lists.features.name} lists "
        f"{n_names} features. Check that they belong to it. {choose}barcodes=PATH, features=PATH, rows=...)."
    )


def _usa_genes(var: pd.DataFrame, n_columns: int) -> int:
    """Return the number of genes if each has three columns, and else 0. Early releases list each once."""
    genes, names = n_columns // 3, var.index.tolist()
    tripled = [name + end for end in ("", "-U", "-A") for name in names[:genes]]
    return genes if len(names) != n_columns or names == tripled else 0
