"""The obsp of an AnnData or MuData, in a file or in memory."""

from collections.abc import Mapping

from cellpipes._errors import reading
from cellpipes._formats.anndata.stored import members_of
from cellpipes._formats.containers import nodes
from cellpipes._formats.containers.container import Container
from cellpipes._formats.graphs import Graphs
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import take_columns, take_rows
from cellpipes._types import Array


class StoredGraphs(Graphs):
    def __init__(self, container: Container, path: str) -> None:
        self._container, self._path = container, path

    def _members(self) -> dict[str, str]:
        name = f"{self._container.name}:{self._path}"
        with self._container.root() as root, reading(name):
            group = nodes.child(root, self._path)
            return members_of(group, name) if nodes.is_group(group) else {}

    def names(self) -> list[str]:
        return list(self._members())

    def open(self, name: str) -> RowReader | None:
        with self._container.root() as root:
            # A store that cannot be listed, as over HTTP, still has its members.
            path = f"{self._path}/{self._members().get(name, name)}"
            return self._container.matrix(path) if name and path in root else None


class HeldGraphs(Graphs):
    """The graphs that an object had when it was opened. A view has its parent's, and its `rows` in them."""

    def __init__(
        self, graphs: Mapping[str, object], name: str, fills_gaps: bool, rows: Array | None = None
    ) -> None:
        self._graphs, self._name, self._fills_gaps, self._rows = dict(graphs), name, fills_gaps, rows

    def names(self) -> list[str]:
        return list(self._graphs)

    def open(self, name: str) -> RowReader | None:
        from cellpipes._formats.anndata.matrices import (
            as_matrix,
        )  # It imports anndata, which files do not need.

        if name not in self._graphs:
            return None
        graph, rows = as_matrix(self._graphs[name], f"{self._name}:obsp/{name}", self._fills_gaps), self._rows
        return graph if rows is None else take_rows(take_columns(graph, rows), rows)
