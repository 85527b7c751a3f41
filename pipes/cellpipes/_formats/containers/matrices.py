"""Matrices as AnnData and Cell Ranger lay them out, in an HDF5 file or a zarr store alike."""

import math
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

_ROLES: tuple[Role, ...] = ("indptr", "indices", "data")
# Values that a description reads in each of two places.
_SAMPLE = 4096


class SparseGroup:
    """A CSR or CSC group whose header has been checked; with `tenx`, Cell Ranger's, which is CSR by cell."""

    def __init__(self, group: Group, name: str, *, tenx: bool = False) -> None:
        if tenx:
            declared = group.get("shape")
            if getattr(declared, "shape", None) != (2,):
                raise ValueError(f"{name} is not a Cell Ranger matrix: it needs a `shape` of two numbers.")
            encoding, declared = "csr", nodes.read_array(declared, name)[::-1]
        else:
            tag = nodes.text_attribute(group, "h5sparse_format") or nodes.text_attribute(
                group, "encoding-type"
            )
            encoding = (tag or "group with no encoding-type").removesuffix("_matrix")
            if encoding not in ("csr", "csc"):
                raise ValueError(f"{name} is a {tag or encoding}, not a dense, CSR or CSC matrix.")
            declared = nodes.attribute(group, "shape" if "shape" in group.attrs else "h5sparse_shape")
        self.name, self.encoding, self.shape = name, encoding, checks.matrix_shape(declared, name)
        checks.check_counts(name, features=self.shape[1] if encoding == "csc" else 0)
        self.arrays = {role: group.get(role) for role in _ROLES}
        for role, node in self.arrays.items():
            if getattr(node, "shape", None) is None:
                raise ValueError(f"{name} is corrupt: it has no `{role}` array.")
        indptr, indices, data = self.arrays.values()
        checks.check_lengths(indptr.shape, indices.shape, data.shape, self.shape[encoding == "csc"], name)
        checks.stored_index_dtype(indptr.dtype, f"{name}/indptr")
        checks.stored_index_dtype(indices.dtype, f"{name}/indices")
        self.dtype, self.count = checks.value_dtype(data.dtype, name), int(data.shape[0])

    def part(self, role: Role, indptr: Rows | None = None) -> SparsePart:
        return SparsePart(role, self.shape[self.encoding == "csr"], self.count, indptr)

    def open(self, open_array: OpenArray, role: Role, indptr: Rows | None = None) -> StoredArray:
        return open_array(self.arrays[role], f"{self.name}/{role}", self.part(role, indptr))

    def open_all(self, open_array: OpenArray) -> tuple[Rows, StoredArray, StoredArray]:
        """Return the checked indptr, and the readers of the indices and of the data."""
        indptr = read_indptr(self.open(open_array, "indptr"), self.count, self.name)
        return indptr, self.open(open_array, "indices", indptr), self.open(open_array, "data", indptr)

    def csc_entries(self, origin: str, open_array: OpenArray) -> convert.Entries:
        indptr, indices, data = self.open_all(open_array)
        blocks = partial(convert.column_blocks, indptr, indices.read_slice, data.read_slice)
        compression = data.header.compression
        return convert.Entries(
            self.name, origin, self.shape, self.dtype, self.count, blocks, "csc", compression
        )


def element_matrix(
    node: Node, name: str, origin: str, open_array: OpenArray, *, tenx: bool = False
) -> RowReader:
    """Open a dense array or a sparse group of the file `origin`."""
    if not is_group(node):
        _check_dense(node, name)
        return StoredDense(open_array(node, name, None))
    group = SparseGroup(node, name, tenx=tenx)
    if group.encoding == "csr":
        return StoredCSR(name, group.shape, *group.open_all(open_array))
    return convert.to_rows(group.csc_entries(origin, open_array))


def describe_element(node: Node, name: str, open_array: OpenArray, *, tenx: bool = False) -> Description:
    if is_group(node):
        group = SparseGroup(node, name, tenx=tenx)
        encoding, shape, values = group.encoding, group.shape, group.open(open_array, "data")
    else:
        encoding, shape, values = "dense", _check_dense(node, name), open_array(node, name, None)
    header = values.header
    length, step = header.shape[0], max(1, _SAMPLE // max(1, math.prod(header.shape[1:])))
    # From the start and the middle: a file may begin with odd cells, or rare features.
    spans = [(0, length)] if length <= 2 * step else [(0, step), (length // 2, length // 2 + step)]
    dtype = checks.value_dtype(header.dtype, name)
    sample = np.concatenate([values.read_slice(*span).ravel() for span in spans]).astype(dtype)
    return Description(shape, dtype, encoding, header.compression, math.prod(header.shape), sample)


def _check_dense(node: ArrayNode, name: str) -> tuple[int, int]:
    if nodes.is_null(node):
        raise ValueError(f"{name} is not a matrix: it was saved as None.")
    shape = checks.matrix_shape(getattr(node, "shape", None), name, allow_vector=True)
    checks.check_counts(name, features=shape[1])
    checks.value_dtype(node.dtype, name)
    return shape
