"""The CELLxGENE Census's record of which genes each of its datasets measured."""

from __future__ import annotations

import warnings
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
        if not self.obs.n_rows or not len(self.features) or (numbers := self._dataset_numbers()) is None:
            return None
        labels = self.obs.column(_DATASET).astype("category").cat.remove_unused_categories()
        names, rows = labels.cat.categories, labels.cat.codes.to_numpy()
        if unknown := [*names.difference(numbers.index), *[None] * bool((rows < 0).any())]:
            raise ValueError(
                f"{self.experiment_uri} has cells of the dataset {unknown[0]!r}, which census_info/datasets "
                "does not list, so their measured genes are unknown. Take both from one release."
            )
        ids = numbers[names].to_numpy()
        order, ascending = ids.argsort(), np.sort(ids)
        table = np.zeros((len(names), len(self.features)), bool)
        for found in self.store.open(self.matrix_uri).read((ascending,)).tables():
            columns = joinids.positions(self.features, found["soma_dim_1"].to_numpy())
            kept = (columns >= 0) & (found["soma_data"].to_numpy() != 0)
            table[order[ascending.searchsorted(found["soma_dim_0"].to_numpy()[kept])], columns[kept]] = True
        return table, rows

    def _dataset_numbers(self) -> pd.Series | None:
        """Return each dataset's row of the presence matrix. The list is outside the experiment."""
        # Up from census_data/ORGANISM/ms/RNA/MATRIX. The experiment's own URI may be a relative path.
        uri = f"{self.matrix_uri.rstrip('/').rsplit('/', 5)[0]}/census_info/datasets"
        problem = f"its obs has no {_DATASET}"
        if _DATASET in self.obs.columns:
            try:
                listed = self.store.open(uri).read(column_names=[JOINID, _DATASET]).concat()
                return pd.Series(listed[JOINID].to_numpy(), listed[_DATASET].to_pylist())
            except FileNotFoundError:
                problem = f"{uri}, which names its rows, is missing"
        warnings.warn(
            f"{self.experiment_uri} has a presence matrix, but {problem}. Genes that a dataset did not "
            "measure therefore count as zeros.",
            stacklevel=2,
        )
        return None
