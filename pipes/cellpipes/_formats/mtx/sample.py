"""One sample: Matrix Market files that share their lists of barcodes and features."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellpipes._formats.dataset import Description
from cellpipes._formats.mtx.matrix import describe_mtx, is_by_cell_ranger, read_mtx, stored_shape
from cellpipes._formats.mtx.tables import read_obs, read_var, role_of
from cellpipes._formats.tables import FrameTable, Table
from cellpipes._formats.tenx import TenxModality, WholeMatrix
from cellpipes._io.location import Location
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import ColumnMapped

# The thirds of the columns that make each matrix, in alevin-fry's USA mode. X is as its own loaders make it.
_USA_THIRDS = {"X": [0, 2], "layers/spliced": [0], "layers/unspliced": [1], "layers/ambiguous": [2]}


class Lists(NamedTuple):
    barcodes: Location
    features: Location


def read_sample(name: str, files: dict[str, Location], lists: Lists, rows: str | None = None) -> TenxModality:
    """Read the lists, and find how the matrices lie. `files` is by element, such as "layers/spliced"."""
    first = next(iter(files.values()))
    shape = stored_shape(first)
    if rows is None and shape[0] == shape[1] > 1:
        rows = _rows_of_square(first, lists)
    obs, var, transpose = _fit(first, shape, lists, rows)
    by_file = {
        file: WholeMatrix(
            cache(partial(read_mtx, file, transpose=transpose)),
            cache(partial(describe_mtx, file, transpose=transpose)),
        )
        for file in files.values()
    }
    matrices = {path: by_file[file] for path, file in files.items()}
    if _is_alevin(lists) and (genes := _usa_genes(var, shape[not transpose])):
        var = var.iloc[:genes]
        matrices = {path: _thirds(by_file[first], genes, thirds) for path, thirds in _USA_THIRDS.items()}
    return TenxModality(name, obs, FrameTable(var, lists.features.name), matrices)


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


def _thirds(whole: WholeMatrix, genes: int, thirds: list[int]) -> WholeMatrix:
    """Return the sum of some thirds. A row may repeat a column, and repeats are added up."""
    targets = np.full((3, genes), -1, np.int32)
    targets[thirds] = np.arange(genes)

    def open_part() -> RowReader:
        return ColumnMapped(whole.open(), targets.ravel(), genes)

    def describe() -> Description:
        return replace(whole.describe(), shape=(whole.describe().shape[0], genes), is_part=True)

    return WholeMatrix(open_part, describe)
