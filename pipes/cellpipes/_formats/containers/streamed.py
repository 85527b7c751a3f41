"""The CSC matrices of a long list of files, each of which is converted only when its rows are read."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from cellpipes._errors import changed
from cellpipes._formats.containers.container import Container
from cellpipes._formats.containers.hdf5.walked import WalkedArray
from cellpipes._formats.containers.matrices import SparseGroup
from cellpipes._formats.containers.nodes import is_group
from cellpipes._matrix import convert
from cellpipes._matrix.matrix import Provenance, RowReader, RowSpans, for_a_copy, index_dtype
from cellpipes._matrix.readers import SparseArrays, provenance_of
from cellpipes._plan.profile import WHOLE_GROUP, ReadProfile
from cellpipes._runtime import kept
from cellpipes._types import Allocate, Rows

# Up to this many files, opening takes a second at most, and CSC matrices are converted at once.
MOST_IN_SHORT_LIST = 32


def stream_or_convert(matrices: Sequence[RowReader | None]) -> list[RowReader | None]:
    """Settle how the CSC matrices of one list are read, now that it is known how many there are."""
    streamed = [matrix for matrix in matrices if isinstance(matrix, StreamedCSC)]
    if len(streamed) <= MOST_IN_SHORT_LIST:  # A few among many others should not decide the list's shuffle.
        return [convert.to_rows(m.entries()) if isinstance(m, StreamedCSC) else m for m in matrices]
    if sum(matrix.read_profile.n_bytes for matrix in matrices if matrix) <= kept.LARGEST:
        for matrix in streamed:
            matrix.keeps = "converted CSC files"
    return list(matrices)


class StreamedCSC(RowReader):
    """Every read goes through all the values, so the matrix is one group that is decoded whole.

    It opens its arrays anew for each read: for 35,000 files, the indptrs alone would take 10 GB.
    """

    is_sparse = guesses_sizes = True
    encoding = "csc"

    def __init__(self, container: Container, path: str, group: SparseGroup) -> None:
        self._container, self._path, shape = container, path, group.shape
        self.name, self.shape, self.dtype, self.stored_values = group.name, shape, group.dtype, group.count
        row_bytes = self.stored_values * (self.dtype.itemsize + index_dtype(shape[1]).itemsize) / shape[0]
        self.read_profile = ReadProfile(shape[0], row_bytes, shape[0], np.array([0, shape[0]]), WHOLE_GROUP)
        self._kept: kept.Kept[str, SparseArrays] = kept.Kept()
        # Other arrays may lie in files of their own, whose changes the container does not notice.
        is_in_one_file = all(isinstance(array, WalkedArray) for array in group.arrays.values())
        self._at_first = None if is_in_one_file else self._provenance_of(group)
        self._version = container.version if is_in_one_file else None

    @classmethod
    def of(cls, container: Container, path: str) -> Self | None:
        """Return None unless this is a CSC matrix that has values, and is small enough to convert."""
        with container.node(path) as (node, name):
            group = SparseGroup(node, name) if is_group(node) else None
            if group is None or group.encoding != "csc" or not (group.shape[0] and group.count):
                return None
            matrix = cls(container, path, group)
        return matrix if matrix.read_profile.n_bytes + 8 * group.shape[0] <= convert.users_limit() else None

    def _provenance_of(self, group: SparseGroup) -> Provenance | None:
        arrays = (group.open(self._container.open_array, role) for role in group.arrays)
        return for_a_copy(provenance_of(*arrays))

    def entries(self) -> convert.Entries:
        with self._container.node(self._path) as (node, name):
            assert is_group(node)
            group = SparseGroup(node, name)
            if (group.shape, group.dtype, group.count) != (self.shape, self.dtype, self.stored_values):
                raise changed(name, "its shape or type differs")
            if self._at_first is not None and self._provenance_of(group) != self._at_first:
                raise changed(name, "it was written to")
            return group.csc_entries(name, self._container.open_array)

    def read(self, rows: Rows, allocate: Allocate = np.empty) -> RowSpans:
        if not len(rows):
            return RowSpans(rows, rows, np.empty(0, np.int32), np.empty(0, self.dtype), owned=False)
        if not self.keeps:
            found = convert.sort_entries(self.entries(), rows, allocate)
        elif (earlier := self._kept.get("rows")) is not None:
            found = earlier
        else:
            found = convert.sort_entries(self.entries())
            self._kept.put("rows", found, int(self.read_profile.n_bytes))
        return RowSpans(found.indptr[rows], found.indptr[rows + 1], found.indices, found.data, not self.keeps)

    def row_sizes(self, rows: Rows) -> Rows:
        return np.full(len(rows), -(-self.stored_values // self.shape[0]), np.int64)

    def provenance(self) -> Provenance | None:
        return self._at_first if self._version is None else for_a_copy([(self.name, self._version)])
