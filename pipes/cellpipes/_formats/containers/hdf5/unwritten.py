"""Refuse a dataset whose writer stopped early. Unlike zarr, HDF5 stores every chunk that it is given."""

import math

import h5py

from cellpipes._formats.containers.matrices import SparsePart
from cellpipes._matrix.arrays import TO_FILL, StoredArray

# Sparse matrices store a few zeros, but do not end in this many.
_ZEROS_AT_THE_END = 64


def unfinished(name: str) -> OSError:
    return OSError(
        f"A part of {name} was never written, as when the program that makes a file is interrupted. "
        f"Write the file again. {TO_FILL}"
    )


def written_share(dataset: h5py.Dataset) -> float:
    """Return the share of the dataset that has room in the file, or that a virtual one has a source for."""
    if not dataset.size or dataset.external:
        return 1
    if dataset.is_virtual:
        if None in dataset.maxshape:  # It is as long as its sources.
            return 1
        return float(
            sum(each.vspace.get_select_npoints() for each in dataset.virtual_sources()) / dataset.size
        )
    if not dataset.chunks:
        return float(dataset.id.get_storage_size() > 0)
    count = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return float(dataset.id.get_num_chunks() / count)


def check_written(dataset: h5py.Dataset, name: str) -> None:
    if written_share(dataset) < 1:
        raise unfinished(name)


def check_end(array: StoredArray, part: SparsePart | None) -> None:
    """Check a sparse matrix's array that has no chunks. It gets all of its room at the first write."""
    header = array.header
    if part is None or part.role == "indptr" or part.is_all_zeros or part.count < _ZEROS_AT_THE_END:
        return
    if header.chunks == header.shape and not header.compression:
        end = array.read_slice(part.count - _ZEROS_AT_THE_END, part.count)
        # Cells with one value each may all have it in the first column.
        if not end.any() and (part.role == "data" or _size_of_last_row(part) > 1):
            raise OSError(
                f"{header.name} ends in a run of zeros, so a part of it was never written, unless the matrix "
                f"stores zeros on purpose. Write the file again. {TO_FILL}"
            )


def _size_of_last_row(part: SparsePart) -> int:
    """Return the number of values in the last row that has any, or 0 if that is not known."""
    if part.indptr is None:
        return 0
    return part.count - int(part.indptr[part.indptr.searchsorted(part.count) - 1])
