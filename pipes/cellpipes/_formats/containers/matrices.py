"""Matrices as AnnData and Cell Ranger lay them out, in an HDF5 file or a zarr store alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.nodes import ArrayNode, Group, Node, is_group
from cellpipes._formats.contract import Description
from cellpipes._matrix import checks, convert
from cellpipes._matrix.arrays import StoredArray
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.readers import StoredCSR, StoredDense, read_indptr
from cellpipes._types import Rows

Role: TypeAlias = Literal["indptr", "indices", "data"]


@dataclass(frozen=True)
class SparsePart:
    """One of a sparse matrix's three arrays, with what is known of its values."""

    role: Role
    # The number of positions that `indices` chooses from, and of stored values.
    width: int
    count: int
    # None until it has been read.
    indptr: Rows | None = None

    @property
    def is_all_zeros(self) -> bool:
        """Return whether the array can hold nothing else."""
        return self.count == 0 or (self.role == "indices" and self.width == 1)


# As `Container.open_array`.
OpenArray: TypeAlias = Callable[[ArrayNode, str, SparsePart | None], StoredArray]

ROLES: tuple[Role, ...] = ("indptr", "indices", "data")
# Values that a description reads.
_SAMPLE = 4096


def element_matrix(
    node: Node, name: str, origin: str, open_array: OpenArray, *, tenx: bool = False
) -> RowReader:
    """Open a dense array or a sparse group of the file `origin`."""
    if not is_group(node):
        _check_dense(node, name)
        return StoredDense(open_array(node, name, None))
    encoding, shape, parts = check_sparse(node, name, tenx)
    if encoding == "csr":
        return StoredCSR(name, shape, *open_parts(parts, shape[1], name, open_array))
    return convert.to_rows(csc_entries(parts, shape, name, origin, open_array))


def describe_element(node: Node, name: str, open_array: OpenArray, *, tenx: bool = False) -> Description:
    if not is_group(node):
        encoding, shape = "dense", _check_dense(node, name)
        values, count = open_array(node, name, None), shape[0] * shape[1]
        step = max(1, _SAMPLE // max(1, shape[1]))
    else:
        encoding, shape, parts = check_sparse(node, name, tenx)
        count = parts[2].shape[0]
        values = open_array(parts[2], f"{name}/data", SparsePart("data", shape[encoding == "csr"], count))
        step = _SAMPLE // 2
    length = values.header.shape[0]
    # From the start and the middle: a file may begin with odd cells, or rare features.
    spans = [(0, length)] if length <= 2 * step else [(0, step), (length // 2, length // 2 + step)]
    dtype = checks.value_dtype(values.header.dtype, name)
    sample = np.concatenate([values.read_slice(*span).ravel() for span in spans]).astype(dtype)
    return Description(shape, dtype, encoding, values.header.compression, count, sample)


def csc_entries(
    parts: list[ArrayNode], shape: tuple[int, int], name: str, origin: str, open_array: OpenArray
) -> convert.Entries:
    indptr, indices, data = open_parts(parts, shape[0], name, open_array)
    blocks = partial(convert.column_blocks, indptr, indices.read_slice, data.read_slice)
    dtype, count = checks.value_dtype(data.header.dtype, name), data.header.shape[0]
    return convert.Entries(name, origin, shape, dtype, count, blocks, "csc", data.header.compression)


def open_parts(
    parts: list[ArrayNode], width: int, name: str, open_array: OpenArray
) -> tuple[Rows, StoredArray, StoredArray]:
    """Return the checked indptr, and the readers of the indices, which are below `width`, and of the data."""
    count = parts[2].shape[0]
    stored_indptr = open_array(parts[0], f"{name}/indptr", SparsePart("indptr", width, count))
    indptr = read_indptr(stored_indptr, count, name)
    indices = open_array(parts[1], f"{name}/indices", SparsePart("indices", width, count, indptr))
    return indptr, indices, open_array(parts[2], f"{name}/data", SparsePart("data", width, count, indptr))


def check_sparse(group: Group, name: str, tenx: bool) -> tuple[str, tuple[int, int], list[ArrayNode]]:
    """Return the encoding, the shape as cells by features, and the three arrays."""
    if tenx:
        declared = group.get("shape")
        if getattr(declared, "shape", None) != (2,):
            raise ValueError(f"{name} is not a Cell Ranger matrix: it needs a `shape` of two numbers.")
        encoding, shape = "csr", checks.matrix_shape(nodes.read_array(declared, name)[::-1], name)
    else:
        tag = nodes.text_attribute(group, "h5sparse_format") or nodes.text_attribute(group, "encoding-type")
        encoding = (tag or "group with no encoding-type").removesuffix("_matrix")
        if encoding not in ("csr", "csc"):
            raise ValueError(f"{name} is a {tag or encoding}, not a dense, CSR or CSC matrix.")
        declared = nodes.attribute(group, "shape" if "shape" in group.attrs else "h5sparse_shape")
        shape = checks.matrix_shape(declared, name)
        checks.check_counts(name, features=shape[1] if encoding == "csc" else 0)
    parts = [group.get(part) for part in ROLES]
    for part, node in zip(ROLES, parts, strict=True):
        if getattr(node, "shape", None) is None:
            raise ValueError(f"{name} is corrupt: it has no `{part}` array.")
    indptr, indices, data = parts
    checks.check_lengths(indptr.shape, indices.shape, data.shape, shape[encoding == "csc"], name)
    checks.stored_index_dtype(indptr.dtype, f"{name}/indptr")
    checks.stored_index_dtype(indices.dtype, f"{name}/indices")
    checks.value_dtype(data.dtype, name)
    return encoding, shape, parts


def _check_dense(node: ArrayNode, name: str) -> tuple[int, int]:
    if nodes.is_null(node):
        raise ValueError(f"{name} is not a matrix: it was saved as None.")
    shape = checks.matrix_shape(getattr(node, "shape", None), name, allow_vector=True)
    checks.check_counts(name, features=shape[1])
    checks.value_dtype(node.dtype, name)
    return shape
