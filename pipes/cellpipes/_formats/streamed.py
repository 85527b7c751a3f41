"""CSC matrices that are opened only as far as their shapes, until they are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from cellpipes._formats.nodes import Node, is_group
from cellpipes._formats.stored_matrices import OpenArray, check_sparse, open_parts
from cellpipes._matrix import checks, convert
from cellpipes._matrix.matrix import Provenance
from cellpipes._matrix.stored import provenance_of
from cellpipes._matrix.streamed import Columns, StreamedCSC


@dataclass(frozen=True)
class StoredColumns:
    # Gives the matrix's group and its name.
    opened: Callable[[], AbstractContextManager[tuple[Node, str]]]
    open_array: OpenArray

    def open(self) -> Columns:
        with self.opened() as (group, name):
            assert is_group(group)
            _, shape, parts = check_sparse(group, name, tenx=False)
            return Columns(*open_parts(parts, shape[0], name, self.open_array))

    def provenance(self) -> Provenance | None:
        with self.opened() as (group, name):
            assert is_group(group)
            parts = zip(("indptr", "indices", "data"), check_sparse(group, name, tenx=False)[2], strict=True)
            return provenance_of(*(self.open_array(part, f"{name}/{role}", None) for role, part in parts))


def streamed_matrix(node: Node, name: str, source: StoredColumns) -> StreamedCSC | None:
    """Return None unless the node is a CSC matrix that has values, and is small enough to convert."""
    if not is_group(node):
        return None
    encoding, shape, (_, _, data) = check_sparse(node, name, tenx=False)
    if encoding != "csc" or not (shape[0] and data.shape[0]):
        return None
    matrix = StreamedCSC(name, shape, checks.value_dtype(data.dtype, name), data.shape[0], source)
    return matrix if convert.fits_limit(matrix) else None
