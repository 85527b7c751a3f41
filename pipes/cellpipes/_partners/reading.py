"""Reading other cells with each batch: its controls or its neighbours."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cellpipes._catalog.catalog import Catalog
from cellpipes._catalog.encoding import Column
from cellpipes._engine.stage import Job
from cellpipes._matrix.matrix import RowReader, RowSpans
from cellpipes._partners.draws import Draw
from cellpipes._stages.readers import CellReader, JobRead, ReadRequest
from cellpipes._types import Allocate, Array, Rows
from cellpipes._values.host_pass import SparseRows
from cellpipes._values.packed import PackedRows


class PartnerSource(NamedTuple):
    """What a job needs in order to add one kind of partner. Their keys begin with `prefix` and "_"."""

    prefix: str
    draw: Draw
    reader: CellReader
    # The row at each of their positions, or None for all rows in order.
    rows: Array | None
    # The labels in which -1 stands for no cell: the index, and the columns of codes.
    coded: frozenset[str]
    # By column: the batch's code for each of the partners' own. The last entry keeps -1 as it is.
    new_codes: Mapping[str, Array]

    def request(self, positions: Rows, cells: Rows) -> ReadRequest:
        padding = positions < 0 if self.draw.may_lack else None
        if padding is not None:
            # A missing neighbour is read as the cell itself, which is at hand, and is then emptied.
            positions = np.where(padding, cells.repeat(self.draw.k), positions)
        rows = positions if self.rows is None else self.rows.take(positions).astype(np.int64)
        return ReadRequest(rows, positions, {}, padding=padding)

    def labels(self, request: ReadRequest) -> dict[str, Array]:
        labels = self.reader.labels(request)
        for key, codes in self.new_codes.items():
            labels[key] = codes.take(labels[key])
        if request.padding is not None:
            for key, values in labels.items():
                values[request.padding] = -1 if key in self.coded else 0
            labels["mask"] = ~request.padding
        return {f"{self.prefix}_{key}": values for key, values in labels.items()}


class PairedReader(CellReader):
    """Draws and reads the partners in the job that reads the batch. Their matrices are like any other."""

    def __init__(
        self, catalog: Catalog, assigned: Mapping[str, Column], sources: Sequence[PartnerSource]
    ) -> None:
        super().__init__(catalog, assigned)
        self._sources = sources
        added = {
            f"{source.prefix}_{key}": (matrix, source.draw.k)
            for source in sources
            for key, matrix in source.reader.matrices.items()
        }
        self.matrices = {**self.matrices, **{key: matrix for key, (matrix, _) in added.items()}}
        self._rows_per_cell = {key: k for key, (_, k) in added.items()}
        self.device = self.device or next(
            (each.reader.device for each in sources if each.reader.device), None
        )

    def inputs(self) -> list[RowReader]:
        return [*super().inputs(), *(graph for source in self._sources for graph in source.draw.inputs())]

    def rows_per_cell(self, key: str) -> int:
        return self._rows_per_cell.get(key, 1)

    def prepare(self, job: Job) -> JobRead:
        read, keys = super().prepare(job), [batch.info.key for batch in job]
        cells = np.concatenate([batch.value.positions for batch in job])
        for source in self._sources:
            request = source.request(source.draw(cells, keys, read.bounds, source.prefix), cells)
            read.labels.update(source.labels(request))
            for key, matrix in source.reader.matrices.items():
                read.requests[f"{source.prefix}_{key}"] = request
                matrix.will_need(request.rows)
        return read

    def rows(self, key: str, request: ReadRequest, allocate: Allocate) -> SparseRows | Array:
        found, padding = super().rows(key, request, allocate), request.padding
        if padding is None or not padding.any():
            return found
        if isinstance(found, RowSpans):
            return found._replace(ends=np.where(padding, found.starts, found.ends), owned=False)
        if isinstance(found, PackedRows):
            return found._replace(sizes=np.where(padding, 0, found.sizes))
        found[padding] = 0
        return found
