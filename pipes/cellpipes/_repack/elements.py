"""Write AnnData's elements a piece at a time: a table by columns, and a matrix by slabs of rows.

anndata's own writers for these take them whole, and would store strings in encodings that older readers lack.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import h5py
import numpy as np
import pandas as pd
from anndata.io import write_elem

from cellpipes._catalog.obs_values import holds_text
from cellpipes._formats.tables import as_names
from cellpipes._matrix.matrix import RowReader, RowSpans, index_dtype, nonzero_spans
from cellpipes._obs.results import writable
from cellpipes._runtime.resources import DEFAULT_RESOURCES
from cellpipes._types import Rows
from cellpipes._values.canonical import canonical

# Values that are in memory at once.
SLAB = 1 << 22
# A slab grows up to this to span a stored chunk, which would otherwise be decoded again and again.
_LARGEST_SLAB = 1 << 25
# Values in a chunk of the output, which needs chunks only because its length is not known in advance.
_CHUNK = 1 << 16
# The most values that 32-bit offsets can address.
NARROW_OFFSETS = np.iinfo(np.int32).max

# Called with the number of rows that have just been written.
Advance = Callable[[int], object]


def tag(node: h5py.HLObject, encoding: str, version: str = "0.1.0") -> h5py.HLObject:
    node.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return node


def mapping(parent: h5py.Group, name: str) -> h5py.Group:
    return tag(parent.require_group(name), "dict")


def write_table(
    parent: h5py.Group, name: str, index: pd.Index, columns: Iterable[tuple[str, pd.Series]]
) -> list[str]:
    """Write one column at a time, and return the names of those that HDF5 has no place for."""
    group = tag(parent.create_group(name), "dataframe", "0.2.0")
    written, refused = [], []
    for column, values in columns:
        if _is_free(group, column):
            above, _, last = column.rpartition("/")
            is_text = holds_text(values) and not values.hasnans
            write_elem(
                group.require_group(above or "."), last, as_names(values) if is_text else writable(values)
            )
            written.append(column)
        else:
            refused.append(column)
    key = index.name if isinstance(index.name, str) and _is_free(group, index.name) else "_index"
    write_elem(group, key, as_names(index))
    group.attrs["_index"] = key
    group.attrs.create("column-order", written, dtype=h5py.string_dtype())
    return refused


def _is_free(group: h5py.Group, name: str) -> bool:
    """Return whether the name can be written. A slash makes a subgroup, unless a column is in the way."""
    parts = name.split("/")
    if name == "_index" or {"", "."} & set(parts):
        return False
    above = (group.get("/".join(parts[:end])) for end in range(1, len(parts)))
    return not any(node is not None and "encoding-type" in node.attrs for node in above) and name not in group


def write_csr(parent: h5py.Group, name: str, matrix: RowReader, advance: Advance) -> None:
    """Write rows with sorted columns and repeats summed."""
    group = tag(parent.create_group(name), "csr_matrix")
    group.attrs["shape"] = matrix.shape
    sizes = matrix.row_sizes(np.arange(matrix.shape[0]))
    chunks = (int(np.clip(sizes.sum(), 1, _CHUNK)),)
    datasets = [
        group.create_dataset(part, (0,), dtype, maxshape=(None,), chunks=chunks)
        for part, dtype in (("indices", index_dtype(matrix.shape[1])), ("data", matrix.dtype))
    ]
    indptr = np.zeros(matrix.shape[0] + 1, np.int64)
    for rows in _slabs(matrix, sizes):
        found = matrix.read(rows)
        spans = found if isinstance(found, RowSpans) else nonzero_spans(found)
        offsets, *parts = canonical(spans, matrix.shape[1], matrix.name, DEFAULT_RESOURCES)
        start = indptr[rows[0]]
        indptr[rows + 1] = start + offsets[1:]
        for dataset, values in zip(datasets, parts, strict=True):
            dataset.resize((start + len(values),))
            dataset[start:] = values
        advance(len(rows))
    is_narrow = indptr[-1] <= NARROW_OFFSETS and datasets[0].dtype == np.int32
    group.create_dataset("indptr", data=indptr.astype(np.int32) if is_narrow else indptr)


def write_dense(parent: h5py.Group, name: str, matrix: RowReader, advance: Advance) -> None:
    dataset = tag(parent.create_dataset(name, matrix.shape, matrix.dtype), "array", "0.2.0")
    for rows in _slabs(matrix, np.full(matrix.shape[0], matrix.shape[1])):
        dataset[rows[0] : rows[-1] + 1] = matrix.read(rows)
        advance(len(rows))


def _slabs(matrix: RowReader, sizes: Rows) -> Iterator[Rows]:
    # Each row counts for one more, so that a slab of empty rows ends too.
    ends = np.cumsum(sizes + 1)
    if not len(ends):
        return
    size = int(max(SLAB, min(matrix.read_profile.chunk_rows * ends[-1] / len(ends), _LARGEST_SLAB)))
    edges = np.unique([0, *ends.searchsorted(np.arange(size, ends[-1], size), side="right"), len(ends)])
    for start, stop in pairwise(edges):
        yield np.arange(start, stop)
