"""A TileDB-SOMA experiment or an axis query as modalities, one for each measurement."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cellpipes._formats.contract import Matrix, Modality
from cellpipes._formats.soma.arrays import JOINID, JoinIds, SomaTable, open_matrix, positions
from cellpipes._formats.soma.store import Store
from cellpipes._imports import pd
from cellpipes._io.location import Location
from cellpipes._types import Array

# The layer that is X: that of tiledbsoma.io.to_anndata, the Census's counts, or Seurat's.
_DEFAULT_LAYERS = ("data", "raw", "counts")
# How deep a Census keeps its experiments.
_DEPTH_OF_EXPERIMENTS = 2
# The Census's record of which genes each of its datasets measured, and the column of obs that names those.
_PRESENCE_MATRIX, _DATASET = "feature_dataset_presence_matrix", "dataset_id"


def read(source: Any) -> dict[str, Modality] | None:
    """Take a location, or any of tiledbsoma's objects and queries."""
    if isinstance(source, Location):
        return _read_experiment(Store.at(source), source.address) if _is_tiledb_group(source) else None
    if not hasattr(source, "measurement_name"):
        return _read_experiment(Store.of(source), source.uri)
    ids = source.obs_joinids().to_numpy(), source.var_joinids().to_numpy()
    return _read_experiment(Store.of(source.experiment), source.experiment.uri, source.measurement_name, *ids)


def _is_tiledb_group(location: Location) -> bool:
    try:
        return (location / "__group").is_dir()
    except PermissionError:  # A server may forbid whatever it does not have.
        return False


def _read_experiment(
    store: Store, uri: str, only: str | None = None, cells: Array | None = None, features: Array | None = None
) -> dict[str, Modality]:
    experiment = store.open(uri)
    if experiment.soma_type != "SOMAExperiment":
        inside = _experiments_in(experiment, _DEPTH_OF_EXPERIMENTS)
        advice = f"Open one of those in it: {', '.join(inside)}." if inside else "Open the one that holds it."
        raise ValueError(f"{uri} is a {experiment.soma_type}, not an experiment. {advice}")
    obs = SomaTable(store, _member(experiment, "obs"), "obs_id", cells)
    measurements = _member(experiment, "ms")
    names = sorted(measurements) if only is None else [only]
    return {
        name: _read_measurement(store, experiment.uri, measurements[name], obs, features) for name in names
    }


def _read_measurement(
    store: Store, experiment_uri: str, measurement: Any, obs: SomaTable, features: Array | None
) -> Modality:
    var = SomaTable(store, _member(measurement, "var"), "var_id", features)

    def members(collection: str, columns: JoinIds | None) -> dict[str, partial[Matrix]]:
        found = measurement[collection].members() if collection in measurement else {}
        return {key: partial(open_matrix, store, found[key][0], obs.ids, columns) for key in sorted(found)}

    layers = members("X", var.ids)
    defaults = [name for name in _DEFAULT_LAYERS if name in layers] or (
        list(layers) if len(layers) == 1 else []
    )
    matrices = {"X": layers[defaults[0]]} if defaults else {}
    matrices |= {f"layers/{name}": matrix for name, matrix in layers.items()}
    matrices |= {f"obsm/{name}": matrix for name, matrix in members("obsm", None).items()}
    parts, measured = measurement.members(), None
    if _PRESENCE_MATRIX in parts:
        measured = _Presence(store, experiment_uri, parts[_PRESENCE_MATRIX][0], obs, var.ids)
    unread = sorted(set(parts) - {"var", "X", "obsm", _PRESENCE_MATRIX})
    return Modality(obs, var, matrices, measured, unread, graphs=members("obsp", obs.ids))


def _member(collection: Any, name: str) -> Any:
    if name not in collection:
        raise ValueError(f"{collection.uri} has no {name}. Perhaps it was not written to the end.")
    return collection[name]


def _experiments_in(opened: Any, depth: int) -> list[str]:
    if opened.soma_type == "SOMAExperiment":
        return [opened.uri.removeprefix("file://")]
    if opened.soma_type != "SOMACollection" or not depth:
        return []
    return [uri for name in sorted(opened) for uri in _experiments_in(opened[name], depth - 1)]


@dataclass(frozen=True)
class _Presence:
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
            columns = positions(self.features, found["soma_dim_1"].to_numpy())
            is_measured = found["soma_data"].to_numpy() != 0
            has_genes[rows[is_measured]] = True
            kept = is_measured & (columns >= 0)
            table[rows[kept], columns[kept]] = True
        return table, has_genes

    def _unmatched(self, problem: str, remedy: str) -> ValueError:
        return ValueError(
            f"The presence matrix of {self.experiment_uri} cannot be matched to its cells: {problem}. Genes "
            f"that a dataset did not measure would count as zeros. {remedy}. To accept those zeros, open "
            f'your copy with tiledbsoma.open(uri, "d") and run del experiment.ms[NAME]["{_PRESENCE_MATRIX}"].'
        )
