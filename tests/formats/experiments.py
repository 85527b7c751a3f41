"""Simulated TileDB-SOMA experiments, written with tiledbsoma."""

import anndata as ad
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp

soma = pytest.importorskip("tiledbsoma")

_rng = np.random.default_rng(0)
# Each dataset's row of the presence matrix, out of order. Row 0 is a dataset of another organism.
DATASETS = {"mouse": 0, "c": 1, "a": 2, "b": 4}
_DATASET = np.repeat(["c", "a", "b"], [90, 120, 90])
_PRESENCE = _rng.random((5, 40)) < 0.7
_PRESENCE[0], _PRESENCE[4, :20], _PRESENCE[1, 20:] = False, True, True
MEASURED = _PRESENCE[[DATASETS[name] for name in _DATASET]]
_COUNTS = (_rng.poisson(_rng.gamma(0.7, 3, 40), (300, 40)) * MEASURED).astype(np.float32)
OBS = pd.DataFrame(
    {
        "dataset_id": pd.Categorical(_DATASET, list(DATASETS)),
        "cell_type": pd.Categorical(_rng.choice(["T", "B"], 300), ["T", "NK", "B"]),
        "is_primary_data": _rng.random(300) < 0.6,
        "donor_id": _rng.choice(["d1", "d2"], 300),
        "age": pd.array([None, *range(299)], "Int64"),
    }
)
VAR = pd.DataFrame({"feature_id": [f"ENSG{i}" for i in range(40)], "feature_length": np.arange(40) * 100})
DATA = ad.AnnData(sp.csr_matrix(_COUNTS), var=pd.DataFrame(index=VAR["feature_id"].to_numpy()))
# The Census's layout, in small.
_TILES = {"capacity": 128, "allows_duplicates": True, "dims": {f"soma_dim_{i}": {"tile": 16} for i in (0, 1)}}


def add_table(parent, name, frame, ids, index=("soma_joinid",)):
    table = pa.Table.from_pandas(frame.assign(soma_joinid=ids), preserve_index=False)
    domain = [(0, int(max(ids))) if column == "soma_joinid" else None for column in index]
    stored = parent.add_new_dataframe(name, schema=table.schema, index_column_names=index, domain=domain)
    stored.close()
    with soma.open(stored.uri, "w") as again:  # Through the first handle, the categories can be lost.
        again.write(table)


def coordinates(values, rows, columns):
    found = sp.coo_array(values)
    return pa.table(
        {"soma_dim_0": rows[found.row], "soma_dim_1": columns[found.col], "soma_data": found.data}
    )


def add_matrix(parent, name, values, rows, columns):
    stored = parent.add_new_sparse_ndarray(
        name,
        type=pa.from_numpy_dtype(values.dtype),
        shape=(int(max(rows)) + 1, int(max(columns)) + 1),
        platform_config={"tiledb": {"create": _TILES}},
    )
    for half in (slice(1, None, 2), slice(0, None, 2)):  # Two writes whose cells interleave.
        stored.write(coordinates(values[half], rows[half], columns))


def add_measurement(measurements, name, cells, genes, layers):
    measurement = measurements.add_new_collection(name, soma.Measurement)
    add_table(measurement, "var", VAR, genes)
    group = measurement.add_new_collection("X")
    for layer, values in layers.items():
        add_matrix(group, layer, values, cells, genes)
    return measurement


def write_experiment(path, cells=None, genes=None, index=("soma_joinid",), **measurements):
    cells, genes = np.arange(300) if cells is None else cells, np.arange(40) if genes is None else genes
    with soma.Experiment.create(str(path)) as experiment:
        add_table(experiment, "obs", OBS, cells, index)
        group = experiment.add_new_collection("ms")
        for name, layers in (measurements or {"RNA": {"raw": _COUNTS}}).items():
            add_measurement(group, name, cells, genes, layers)
    return str(path)


def write_census(path):
    """Return the experiment of a Census with three datasets."""
    cells, genes = np.arange(300), np.arange(40)
    with soma.Collection.create(str(path)) as census:
        datasets = pd.DataFrame({"dataset_id": list(DATASETS)})
        add_table(census.add_new_collection("census_info"), "datasets", datasets, list(DATASETS.values()))
        human = census.add_new_collection("census_data").add_new_collection("homo_sapiens", soma.Experiment)
        add_table(human, "obs", OBS, cells)
        layers = {"normalized": _COUNTS / 2, "raw": _COUNTS}
        rna = add_measurement(human.add_new_collection("ms"), "RNA", cells, genes, layers)
        add_matrix(rna, "feature_dataset_presence_matrix", _PRESENCE, np.arange(5), genes)
        add_matrix(rna.add_new_collection("obsm"), "X_scvi", _COUNTS[:, :3], cells, genes[:3])
    return f"{path}/census_data/homo_sapiens"
