"""The same cells over other matrices: with other features, without a modality, or cached."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cellpipes._cache.build import cache_matrices
from cellpipes._cache.matrices import as_cache, device_of
from cellpipes._catalog.catalog import Catalog, Narrowing
from cellpipes._catalog.features import Item, stack_items
from cellpipes._catalog.naming import rename_features
from cellpipes._catalog.peaks import map_onto
from cellpipes._feeds.selection import Selection
from cellpipes._formats.contract import Element
from cellpipes._formats.regions.inputs import as_regions
from cellpipes._imports import pd
from cellpipes._io.location import Location
from cellpipes._matrix.columns import ColumnMap
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import MemoryDense
from cellpipes._matrix.views import blank_rows, map_columns
from cellpipes._plan.seeds import digest, position_dtype
from cellpipes._stages.device import require_cuda
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import selected_var
from cellpipes._types import Array, Rows


class Place(NamedTuple):
    """Where a cache is kept. With neither, it is in memory."""

    folder: Path | None
    device: torch.device | None

    @classmethod
    def of(cls, path: object, device: torch.device | str | int | None) -> Place:
        return cls(_as_folder(path), _as_device(device))


def with_matrices(selection: Selection, method: str) -> Selection:
    if selection.catalog is None:
        raise TypeError(
            f".{method}() needs cells from cellpipes.open: a dataset's batches have no known matrices."
        )
    return selection


def distinct_rows(selection: Selection) -> Rows | None:
    """Return the rows in ascending order, or None if they are all of the source's."""
    if selection.rows is None:
        return None
    is_used = np.zeros(selection.n_rows, bool)
    is_used[selection.rows] = True
    return None if is_used.all() else np.flatnonzero(is_used)


def select(
    selection: Selection, key: str, schema: MatrixSchema, sources: Array, names: pd.Index | None
) -> Selection:
    kept = Narrowing(
        selected_var(schema.var, sources, names), schema.measured().select(sources), digest(sources)
    )
    return _with_columns(selection, key, ColumnMap.taking(sources, schema.width), kept)


def map_features(selection: Selection, key: str, to: object, out: str | None) -> Selection:
    columns, var = rename_features(selection.schema.matrices[key].var(), to, repr(key))
    return _mapped(selection, key, out, columns, var, "map_features")


def map_regions(selection: Selection, key: str, regions: object, out: str | None) -> Selection:
    var = as_regions(regions)
    columns = map_onto(selection.schema.matrices[key].var(), repr(key), var)
    return _mapped(selection, key, out, columns, var, "map_regions")


def _mapped(
    selection: Selection, key: str, out: str | None, columns: ColumnMap, var: pd.DataFrame, method: str
) -> Selection:
    catalog, schema = selection.catalog, selection.schema
    assert catalog is not None
    if out is not None and out != key:
        for new in [out, f"{out}_present"] if key in catalog.present else [out]:
            schema.require_free(new, method)
        selection = replace(selection, source=catalog.with_copy(key, out))
    measured = schema.matrices[key].measured().mapped(columns)
    features = Narrowing(var, measured, digest(columns.numbers()), "mapped")
    return _with_columns(selection, key if out is None else out, columns, features)


def _with_columns(selection: Selection, key: str, columns: ColumnMap, features: Narrowing) -> Selection:
    catalog = selection.catalog
    assert catalog is not None
    matrix = _in_place_of(catalog.matrices[key], map_columns(catalog.matrices[key], columns), key, selection)
    return replace(selection, source=catalog.with_matrices({key: matrix}, {key: features}))


def mask(selection: Selection, key: str, positions: Rows) -> Selection:
    """Take the modality of `key` from these cells, in all of its matrices."""
    catalog, schema = selection.catalog, selection.schema
    assert catalog is not None
    is_absent, is_chosen = np.zeros(selection.n_rows, bool), np.zeros(len(selection), bool)
    is_absent[selection.rows_at(positions)] = is_chosen[positions] = True
    if (selection.pick(is_absent) != is_chosen).any():
        raise ValueError(
            "Some of these cells are here several times, and .mask() was given only some of the copies. "
            "To keep the others, stack them: cellpipes.concat([cells, cells.mask(...)])."
        )
    modality, masked = catalog.modality_of.get(key, key), {}
    for name, matrix in catalog.matrices.items():
        if catalog.modality_of.get(name, name) == modality:
            if name not in catalog.present:
                schema.require_free(f"{name}_present", "mask")
            masked[name] = _in_place_of(matrix, blank_rows(matrix, is_absent), name, selection)
    return replace(selection, source=catalog.without_rows(masked, is_absent))


def _in_place_of(old: RowReader, new: RowReader, key: str, selection: Selection) -> RowReader:
    """Return a view of a matrix. A device's kernels read only packed rows, so there it is packed anew."""
    device = None if new is old else device_of(old)
    return cache_matrices({key: new}, distinct_rows(selection), None, device)[key] if device else new


def add_array(selection: Selection, key: str, values: Array) -> Selection:
    """Return the cells with a copy of `values`, which has a row for each position, as a dense matrix."""
    catalog, rows = with_matrices(selection, "assign").catalog, selection.rows
    assert catalog is not None
    if len(values) != len(selection):
        raise ValueError(f"{key} has the shape {values.shape}, but there are {len(selection)} cells.")
    if key in selection.schema.other_keys:
        raise ValueError(f"The batches already have the column {key!r}. Choose another name for the matrix.")
    stored, row_of = MemoryDense(values.copy(), f"The array {key!r}"), None
    if rows is not None:
        row_of = np.full(selection.n_rows, -1, position_dtype(len(rows)))
        row_of[rows] = np.arange(len(rows))
        copies = np.flatnonzero(row_of[rows] != np.arange(len(rows)))
        if not np.array_equal(values[copies], values[row_of[rows[copies]]], equal_nan=True):
            raise ValueError(
                f"{key} has different rows for copies of one cell, and a matrix has one row for each cell. "
                "Assign its columns one by one, which may differ between copies."
            )
    matrix, measured = stack_items([Item(Element(stored, None), selection.n_rows, row_of)], None)
    if device := next(filter(None, map(device_of, catalog.matrices.values())), None):
        matrix = cache_matrices({key: matrix}, distinct_rows(selection), None, device)[key]
    return replace(selection, source=catalog.with_new_matrix(key, "assigned", matrix, measured))


def cache(
    selection: Selection, path: str | os.PathLike[str] | None, device: torch.device | str | int | None
) -> Selection:
    catalog, place = selection.catalog, Place.of(path, device)
    assert catalog is not None
    return over_caches(
        selection, cache_matrices(catalog.matrices, distinct_rows(selection), *place), {}, place
    )


def over_caches(
    selection: Selection, caches: Mapping[str, RowReader], narrowed: Mapping[str, Narrowing], place: Place
) -> Selection:
    assert selection.catalog is not None
    where = f"on {place.device}" if place.device else f"in {place.folder or 'memory'}"
    source, before = selection.catalog.with_matrices(caches, narrowed), selection.profile_before_cache()
    return replace(selection, source=source, cached_where=where, uncached_profile=before)


def without_upload(catalog: Catalog) -> Catalog:
    """Return the same matrices, for a pass that should not fill a GPU that no loader has chosen yet."""
    caches = {key: as_cache(matrix) for key, matrix in catalog.matrices.items()}
    return catalog.with_matrices({key: cache.without_upload() for key, cache in caches.items() if cache}, {})


def _as_folder(path: object) -> Path | None:
    if path is None:
        return None
    if isinstance(path, torch.device) or (
        isinstance(path, str) and path.partition(":")[0] in ("cuda", "cpu")
    ):
        raise TypeError(
            f'The first argument is a folder. Write .cache(device="{path}"), or "./{path}" for a folder.'
        )
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f".cache() takes the path of a folder, or nothing for memory, not {path!r}.")
    if not str(path):
        raise ValueError("The cache's path is empty. Name a folder, or pass nothing to cache in memory.")
    location = Location(path)
    if location.is_remote:
        raise ValueError(f"A cache needs a folder on a file system of this machine, not {location}.")
    return Path(location.name)


def _as_device(device: torch.device | str | int | None) -> torch.device | None:
    """Return the device, or None for the host."""
    target = torch.device("cpu" if device is None else device)
    if target.type == "cuda":
        require_cuda(target)
        # Among several GPUs, a launcher may choose this rank's only later.
        return torch.device("cuda", 0) if target.index is None and torch.cuda.device_count() == 1 else target
    return None if target.type == "cpu" else target
