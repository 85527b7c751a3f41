"""Check the stored arrays behind a dask array, as from `read_lazy`. dask reads a lost chunk as zeros."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import anndata.abc
import h5py
import zarr

from cellpipes._formats.containers.hdf5.unwritten import check_written
from cellpipes._formats.containers.matrices import ROLES, SparsePart, check_sparse
from cellpipes._formats.containers.nodes import is_group
from cellpipes._formats.containers.zarr.missing_chunks import Files, Gaps, is_stored
from cellpipes._io.remote.client import IN_FLIGHT


def check_sources(array: Any, name: str) -> None:
    for value in _constants(array):
        # anndata binds its reader to a backed matrix, or to an HDF5 file's path and an element.
        match value.args if isinstance(value, partial) else (value,):
            case (anndata.abc.CSRDataset() | anndata.abc.CSCDataset() as backed, *_):
                _check_element(backed.group, name)
            case (zarr.Array() | h5py.Dataset() as node, *_):
                _check_element(node, name)
            case (Path() as path, str(element)) if h5py.is_hdf5(path):
                with h5py.File(path, "r") as file:
                    if element in file:
                        _check_element(file[element], name)


def _constants(array: Any) -> Iterator[object]:
    """Yield the objects and functions that a dask array's tasks were made with."""
    for layer in getattr(array.dask, "layers", {}).values():
        yield from getattr(layer, "mapping", {}).values()
        yield from (value for value, index in getattr(layer, "indices", ()) if index is None)


def _check_element(node: Any, name: str) -> None:
    if not is_group(node):
        _check_array(node, name, None)
        return
    encoding, shape, parts = check_sparse(node, name, tenx=False)
    for role, array in zip(ROLES, parts, strict=True):
        part = SparsePart(role, shape[encoding == "csr"], parts[2].shape[0])
        if not part.is_all_zeros:
            _check_array(array, f"{name}/{role}", part)


def _check_array(array: Any, name: str, part: SparsePart | None) -> None:
    if isinstance(array, h5py.Dataset):
        check_written(array, name)
    elif array.ndim in (1, 2):
        files = Files(array)

        def first_stored(band: int) -> str | None:
            return next(filter(partial(is_stored, array), files.keys([band])), None)

        with ThreadPoolExecutor(IN_FLIGHT) as threads:
            stored = list(filter(None, threads.map(first_stored, range(files.grid[0]))))
        Gaps(files, name, part, fills_gaps=False).check_listing(stored)
