"""The CELLxGENE Census's record of which genes each of its datasets measured."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cellpipes._formats.soma import joinids
from cellpipes._formats.soma.joinids import JoinIds
from cellpipes._formats.soma.store import Store
from cellpipes._formats.soma.tables import JOINID, SomaTable
from cellpipes._imports import pd
from cellpipes._types import Array

PRESENCE_MATRIX = "feature_dataset_presence_matrix"
_DATASET = "dataset_id"


@dataclass(frozen=True)
class Presence:
    """A modality's `measured`: a row for each dataset that has some of these cells."""

    store: Store
    experiment_uri: str
    matrix_uri: str
    obs: SomaTable
    features: JoinIds

    def __call__(self) -> tuple[Array, Array] | None:
        if not self.obs.n_rows or not len(self.features):
            return None
        if _DATASET not in self.obs.columns:
            return self._shared_row(f"its obs has no {_DATASET}", "Restore that column")
        # Up from census_data/ORGANISM/ms/RNA/MATRIX. The experiment's own URI may be a relative path.
        uri = f"{self.matrix_uri.rstrip('/').rsplit('/', 5)[0]}/census_info/datasets"
        try:
            listed = self.store.open(uri).read(column_names=[JOINID, _DATASET]).concat()
        except FileNotFoundError:
            return self._shared_row(
                f"{uri}, which names its rows, is missing", "Copy that table there from the same release"
            )
        return self._by_dataset(pd.Series(listed[JOINID].to_numpy(), listed[_DATASET].to_pylist()))

    def _by_dataset(self, numbers: pd.Series) -> tuple[Array, Array]:
        """Match the cells by `numbers`, which gives each dataset's row of the presence matrix."""
        labels = self.obs.column(_DATASET).astype("category").cat.remove_unused_categories()
        names, rows = labels.cat.categories, labels.cat.codes.to_numpy()
        numbers = numbers[~numbers.index.duplicated(keep=False)]
        remedy = "Take the experiment and census_info/datasets from one release"
        if unknown := [*names.difference(numbers.index), *[None] * bool((rows < 0).any())]:
            raise self._unmatched(f"census_info/datasets does not list {unknown[0]!r} once", remedy)
        table, has_genes = self._read(numbers[names].to_numpy())
        if not has_genes.all():
            raise self._unmatched(f"it has no genes for the dataset {names[~has_genes][0]!r}", remedy)
        return table, rows

    def _shared_row(self, problem: str, remedy: str) -> tuple[Array, Array]:
        """Return one row for all cells, if every dataset measured the same features. If not, raise."""
        extent = self.store.open(self.matrix_uri).non_empty_domain()
        table, has_genes = self._read(np.arange(extent[0][1] + 1))
        table = table[has_genes]  # The others are datasets of another organism.
        if not len(table) or (table != table[0]).any():
            raise self._unmatched(problem, remedy)
        return table[:1], np.zeros(self.obs.n_rows, np.int8)

    def _read(self, ids: Array) -> tuple[Array, Array]:
        """Return these rows over our features, and whether each has any gene, ours or not."""
        order, ascending = ids.argsort(), np.sort(ids)
        table, has_genes = np.zeros((len(ids), len(self.features)), bool), np.zeros(len(ids), bool)
        for found in self.store.open(self.matrix_uri).read((ascending,)).tables():
            rows = order[ascending.searchsorted(found["soma_dim_0"].to_numpy())]
            columns = joinids.positions(self.features, found["soma_dim_1"].to_numpy())
            is_measured = found["soma_data"].to_numpy() != 0
            has_genes[rows[is_measured]] = True
            kept = is_measured & (columns >= 0)
            table[rows[kept], columns[kept]] = True
        return table, has_genes

    def _unmatched(self, problem: str, remedy: str) -> ValueError:
        return ValueError(
            f"The presence matrix of {self.experiment_uri} cannot be matched to its cells: {problem}. Genes "
            f"that a dataset did not measure would count as zeros. {remedy}. To accept those zeros, open "
            f'your copy with tiledbsoma.open(uri, "d") and run del experiment.ms[NAME]["{PRESENCE_MATRIX}"].'
        )
