"""CSC matrices that are opened only as far as their shapes, until they are read."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from cellpipes._errors import changed
from cellpipes._formats.containers.hdf5.classic import ClassicArray
from cellpipes._formats.containers.matrices import ROLES, OpenArray, SparsePart, check_sparse, csc_entries
from cellpipes._formats.containers.nodes import ArrayNode, Node, is_group
from cellpipes._matrix import checks, convert
from cellpipes._matrix.convert import StreamedCSC
from cellpipes._matrix.matrix import Provenance, for_a_copy
from cellpipes._matrix.stored import provenance_of


class StoredColumns:
    """`opened` gives the matrix's group and its name."""

    def __init__(
        self,
        opened: Callable[[], AbstractContextManager[tuple[Node, str]]],
        origin: str,
        open_array: OpenArray,
    ) -> None:
        self._opened, self._origin, self._open_array = opened, origin, open_array
        self._at_first: Provenance | None = None

    def streamed(self, node: Node, name: str) -> StreamedCSC | None:
        """Return None unless the node is a CSC matrix that has values, and is small enough to convert."""
        if not is_group(node):
            return None
        encoding, shape, parts = check_sparse(node, name, tenx=False)
        count = parts[2].shape[0]
        if encoding != "csc" or not (shape[0] and count):
            return None
        matrix = StreamedCSC(name, shape, checks.value_dtype(parts[2].dtype, name), count, self)
        if matrix.read_profile.n_bytes > convert.users_limit():
            return None
        # Other arrays may lie in files of their own, whose changes the container does not notice.
        if not all(isinstance(part, ClassicArray) for part in parts):
            self._at_first = self._provenance_of(parts, shape[0], name)
        return matrix

    def open(self) -> convert.Entries:
        with self._opened() as (group, name):
            assert is_group(group)
            _, shape, parts = check_sparse(group, name, tenx=False)
            if self._at_first is not None and self._provenance_of(parts, shape[0], name) != self._at_first:
                raise changed(name, "it was written to")
            return csc_entries(parts, shape, name, self._origin, self._open_array)

    def provenance(self) -> Provenance | None:
        if self._at_first is not None:
            return self._at_first
        with self._opened() as (group, name):
            assert is_group(group)
            _, shape, parts = check_sparse(group, name, tenx=False)
            return self._provenance_of(parts, shape[0], name)

    def _provenance_of(self, parts: list[ArrayNode], width: int, name: str) -> Provenance | None:
        known = (SparsePart(role, width, parts[2].shape[0]) for role in ROLES)
        named = zip(parts, known, strict=True)
        arrays = (self._open_array(node, f"{name}/{part.role}", part) for node, part in named)
        return for_a_copy(provenance_of(*arrays))
