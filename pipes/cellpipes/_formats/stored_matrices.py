"""Matrices as AnnData and Cell Ranger lay them out, in an HDF5 file or a zarr store alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from cellpipes._formats.zarr.missing_chunks import SparsePart
from cellpipes._matrix import checks, convert
from cellpipes._matrix.arrays import StoredArray
from cellpipes._matrix.matrix import Matrix
from cellpipes._matrix.stored import StoredCSR, StoredDense, read_indptr
from cellpipes._types import Array

# Gives the reader of an h5py.Dataset or a zarr.Array, under a name, and told if it is of a sparse matrix.
OpenArray: TypeAlias = Callable[[Any, str, SparsePart | None], StoredArray]

_PARTS = ("indptr", "indices", "data")
_SAMPLE = 4096


@dataclass(frozen=True)
class Description:
    """What a matrix is, found with nothing converted."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    encoding: str
    compression: str | None
    stored_values: int
    # A few thousand stored values, as a vector.
    sample: Array


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray | list) and len(np.ravel(value)) == 1:  # As R writes a string.
        value = np.ravel(value)[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _check_dense(node: Any, name: str) -> tuple[int, int]:
    if _text(node.attrs.get("encoding-type")) == "null":
        raise ValueError(f"{name} is not a matrix: it was saved as None.")
    shape = checks.matrix_shape(getattr(node, "shape", None), name, allow_vector=True)
    checks.value_dtype(node.dtype, name)
    return shape


def _check_sparse(group: Any, name: str, tenx: bool) -> tuple[str, tuple[int, int], list[Any]]:
    """Give the encoding, the shape as cells by features, and the three arrays."""
    attrs = group.attrs
    if tenx:
        declared = group.get("shape")
        if getattr(declared, "shape", None) != (2,):
            raise ValueError(f"{name} is not a Cell Ranger matrix: it needs a `shape` of two numbers.")
        encoding, shape = "csr", checks.matrix_shape(declared[:], name)[::-1]
    else:
        tag = _text(attrs.get("h5sparse_format", attrs.get("encoding-type", "group with no encoding-type")))
        encoding = tag.removesuffix("_matrix")
        if encoding not in ("csr", "csc"):
            raise ValueError(f"{name} is a {tag}, not a dense, CSR or CSC matrix.")
        shape = checks.matrix_shape(attrs.get("shape", attrs.get("h5sparse_shape")), name)
    parts = [group.get(part) for part in _PARTS]
    for part, node in zip(_PARTS, parts, strict=True):
        if getattr(node, "shape", None) is None:
            raise ValueError(f"{name} is corrupt: it has no `{part}` array.")
    indptr, indices, data = parts
    checks.check_lengths(indptr.shape, indices.shape, data.shape, shape[encoding == "csc"], name)
    checks.stored_index_dtype(indptr.dtype, f"{name}/indptr")
    checks.stored_index_dtype(indices.dtype, f"{name}/indices")
    checks.value_dtype(data.dtype, name)
    return encoding, shape, parts


def element_matrix(node: Any, name: str, origin: str, open_array: OpenArray, *, tenx: bool = False) -> Matrix:
    """Open a dense array or a sparse group of the file `origin`."""
    if _is_array(node):
        _check_dense(node, name)
        return StoredDense(open_array(node, name, None))
    encoding, shape, parts = _check_sparse(node, name, tenx)
    width, count = shape[encoding == "csr"], parts[2].shape[0]
    stored_indptr = open_array(parts[0], f"{name}/indptr", SparsePart("indptr", width, count))
    indptr = read_indptr(stored_indptr, count, name)
    indices = open_array(parts[1], f"{name}/indices", SparsePart("indices", width, count, indptr))
    data = open_array(parts[2], f"{name}/data", SparsePart("data", width, count, indptr))
    if encoding == "csr":
        return StoredCSR(name, shape, indptr, indices, data)
    blocks = partial(convert.column_blocks, indptr, indices.read_slice, data.read_slice)
    dtype = checks.value_dtype(data.header.dtype, name)
    return convert.to_rows(
        convert.Entries(name, origin, shape, dtype, count, blocks, "csc", data.header.compression)
    )


def describe_element(node: Any, name: str, open_array: OpenArray, *, tenx: bool = False) -> Description:
    if _is_array(node):
        encoding, shape = "dense", _check_dense(node, name)
        values, count = open_array(node, name, None), shape[0] * shape[1]
        step = max(1, _SAMPLE // max(1, shape[1]))
    else:
        encoding, shape, parts = _check_sparse(node, name, tenx)
        values, count = open_array(parts[2], f"{name}/data", None), parts[2].shape[0]
        step = _SAMPLE // 2
    length = values.header.shape[0]
    # From the start and the middle: a file may begin with odd cells, or rare features.
    spans = [(0, length)] if length <= 2 * step else [(0, step), (length // 2, length // 2 + step)]
    dtype = checks.value_dtype(values.header.dtype, name)
    sample = np.concatenate([values.read_slice(*span).ravel() for span in spans]).astype(dtype)
    return Description(shape, dtype, encoding, values.header.compression, count, sample)
