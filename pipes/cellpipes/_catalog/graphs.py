"""One graph over a catalog's cells, from the obsp of each of its datasets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.pairing import Pairing
from cellpipes._errors import choices
from cellpipes._formats.contract import NO_MODALITY, Dataset
from cellpipes._formats.graphs import Graphs
from cellpipes._matrix.matrix import RowReader
from cellpipes._matrix.views import move_columns, stack, take_rows
from cellpipes._types import Array


class DatasetGraphs(NamedTuple):
    pairing: Pairing
    # By modality. A MuData's own are under `NO_MODALITY`, like an AnnData's.
    graphs: dict[str, Graphs]

    @classmethod
    def of(cls, dataset: Dataset, pairing: Pairing) -> "DatasetGraphs":
        parts = {NO_MODALITY: dataset.global_part, **dataset.modalities}
        return cls(pairing, {key: own for key, part in parts.items() if part and (own := part.graphs())})

    def paths(self) -> list[str]:
        found = [f"{key}/obsp/{name}" for key, graphs in self.graphs.items() for name in graphs.names()]
        return [path.removeprefix("/") for path in found]

    def open(self, modality: str, name: str, targets: Array, width: int) -> RowReader | None:
        """Return a row for each cell, with each neighbour at its entry of `targets`, or None for no edges."""
        pairing = self.pairing
        if modality and modality not in pairing.modalities:
            return None
        place = pairing.modalities.get(modality, pairing.global_part)
        graph = self.graphs[modality].open(name) if modality in self.graphs else None
        if graph is None or place is None:
            raise self.missing(f"{modality}/obsp/{name}".removeprefix("/"))
        if modality not in pairing.modalities and pairing.unclear_barcode is not None:
            raise ValueError(
                f"{graph.name} cannot be matched to the cells, since the barcode "
                f"{pairing.unclear_barcode!r} repeats. Make the barcodes unique."
            )
        table, rows = place
        if graph.shape != (table.n_rows, table.n_rows):
            raise ValueError(
                f"{graph.name} has shape {graph.shape}, but {table.name} lists {table.n_rows} cells."
            )
        if rows is not None:
            by_cell, targets = targets, np.full(table.n_rows, -1, targets.dtype)
            targets[rows[rows >= 0]] = by_cell[rows >= 0]
        return take_rows(move_columns(graph, targets, width), rows)

    def missing(self, path: str) -> KeyError:
        return KeyError(
            f"There is no graph {path!r} in {self.pairing.name}. {choices(path, self.paths())} "
            "A graph from elsewhere, or one made after cellpipes.open(), can be passed as a scipy matrix."
        )


def open_graph(datasets: Sequence[DatasetGraphs], path: str, targets: Array, width: int) -> RowReader:
    """Return the graph at "obsp/NAME" or "MODALITY/obsp/NAME", with a row for each of the catalog's cells.

    Each cell's column is its entry of `targets`, and is dropped where that is -1. No edge joins two datasets.
    """
    modality, found, name = f"/{path.strip('/').removeprefix('mod/')}".partition("/obsp/")
    modality, lengths = modality.removeprefix("/"), [each.pairing.n_cells for each in datasets]
    if not found or (modality and not any(modality in each.pairing.modalities for each in datasets)):
        raise datasets[0].missing(path)
    own_targets = np.split(targets, np.cumsum(lengths)[:-1])
    parts = [each.open(modality, name, own, width) for each, own in zip(datasets, own_targets, strict=True)]
    return stack(parts, lengths)
