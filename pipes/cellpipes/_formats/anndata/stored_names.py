"""Comparing the feature names of two files without making a Python string of each."""

from cellpipes._formats.hdf5.classic.file import UNACCOUNTED, Unaccounted, require
from cellpipes._formats.hdf5.classic.nodes import ClassicArray, ClassicGroup
from cellpipes._formats.stored_tables import GroupTable
from cellpipes._formats.tables import ALL_ROWS

# The members of a categorical column and of a nullable one.
_ENCODINGS = (["categories", "codes"], ["mask", "values"])


class AnnDataTable(GroupTable):
    def stored_bytes(self, column: str | None) -> list[bytes] | None:
        """Return all that the index and `column` are decoded from, or None if that takes h5py.

        Tables with equal bytes have equal values. The strings themselves are among the bytes: an array holds
        only references to the file's heap, which are the same for any other names of the same lengths.
        """
        if self._index is None:
            return None
        members = [self._index, *([] if column is None else [self._members[column]])]
        with self._container.root() as root:
            try:
                require(isinstance(root, ClassicGroup))
                table = root[self._path]
                require(isinstance(table, ClassicGroup) and all(member in table for member in members))
                return [piece for member in members for piece in _bytes_of(table[member])]
            except UNACCOUNTED:
                return None


def _bytes_of(node: object) -> list[bytes]:
    if isinstance(node, ClassicGroup):
        require(list(node) in _ENCODINGS)
        return [piece for member in node for piece in (member.encode(), *_bytes_of(node[member]))]
    if not isinstance(node, ClassicArray) or "categories" in node.attrs:
        raise Unaccounted
    return [node.dtype.str.encode(), node.read_bytes(ALL_ROWS)]
