"""The obsp of an AnnData or MuData, in a file or in memory."""

from collections.abc import Mapping

from cellpipes._formats.contract import OpenOptions
from cellpipes._formats.graphs import Graphs
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import take_columns, take_rows
from cellpipes._types import Array


class HeldGraphs(Graphs):
    """The graphs that an object had when it was opened. A view has its parent's, and its `rows` in them."""

    def __init__(
        self, graphs: Mapping[str, object], name: str, options: OpenOptions, rows: Array | None = None
    ) -> None:
        self._graphs, self._name, self._options, self._rows = dict(graphs), name, options, rows

    def names(self) -> list[str]:
        return list(self._graphs)

    def open(self, name: str) -> RowReader | None:
        from cellpipes._formats.anndata.matrices import (
            as_matrix,
        )  # It imports anndata, which files do not need.

        if name not in self._graphs:
            return None
        graph, rows = as_matrix(self._graphs[name], f"{self._name}:obsp/{name}", self._options), self._rows
        return graph if rows is None else take_rows(take_columns(graph, rows), rows)
