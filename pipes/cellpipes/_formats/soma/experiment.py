"""An experiment or an axis query as modalities, one for each measurement."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from cellpipes._formats.contract import Matrix, Modality
from cellpipes._formats.soma.config import s3_options, tiledb_config
from cellpipes._formats.soma.matrices import open_matrix
from cellpipes._formats.soma.presence import PRESENCE_MATRIX, Presence
from cellpipes._formats.soma.store import Store
from cellpipes._formats.soma.tables import SomaTable
from cellpipes._io.location import Location
from cellpipes._types import Array

# The layer that is X: that of tiledbsoma.io.to_anndata, the Census's counts, or Seurat's.
_DEFAULT_LAYERS = ("data", "raw", "counts")
# How deep a Census keeps its experiments.
_DEPTH_OF_EXPERIMENTS = 2


def read(source: Any) -> dict[str, Modality] | None:
    """Take a location, or any of tiledbsoma's objects and queries."""
    if isinstance(source, Location):
        return _read_location(source) if _is_tiledb_group(source) else None
    if not hasattr(source, "measurement_name"):
        return _read_experiment(_store_of(source), source.uri)
    ids = source.obs_joinids().to_numpy(), source.var_joinids().to_numpy()
    experiment = source.experiment
    return _read_experiment(_store_of(experiment), experiment.uri, source.measurement_name, *ids)


def _is_tiledb_group(location: Location) -> bool:
    try:
        return (location / "__group").is_dir()
    except PermissionError:  # A server may forbid whatever it does not have.
        return False


def _read_location(location: Location) -> dict[str, Modality]:
    try:
        import tiledbsoma  # noqa: F401
    except ImportError as error:
        raise ImportError(
            f"{location} is a TileDB-SOMA store, which needs tiledbsoma: run `pip install '.[soma]'` in the "
            "cellpipes folder."
        ) from error
    options = location.storage_options
    config = tiledb_config(location.name, options) if location.is_remote else {}
    return _read_experiment(Store(time.time_ns() // 1_000_000, config, options), location.address)


def _store_of(opened: Any) -> Store:
    """Return a store with the configuration and the timestamp of a user's object, which may then close."""
    config = {name: str(value) for name, value in opened.context.tiledb_config.items()}
    scheme = opened.uri.partition("://")[0] if "://" in opened.uri else "file"
    return Store(opened.tiledb_timestamp_ms, config, {"file": {}, "s3": s3_options(config)}.get(scheme))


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


def _uris(measurement: Any, name: str) -> dict[str, str]:
    """Return where the members of X or obsm are, without opening them."""
    members = measurement[name].members() if name in measurement else {}
    return {key: members[key][0] for key in sorted(members)}


def _read_measurement(
    store: Store, experiment_uri: str, measurement: Any, obs: SomaTable, features: Array | None
) -> Modality:
    var = SomaTable(store, _member(measurement, "var"), "var_id", features)
    layers = _uris(measurement, "X")
    matrices: dict[str, Callable[[], Matrix]] = {}
    default = next((name for name in _DEFAULT_LAYERS if name in layers), next(iter(layers), None))
    if default in _DEFAULT_LAYERS or len(layers) == 1:
        matrices["X"] = partial(open_matrix, store, layers[str(default)], obs.ids, var.ids)
    for name, uri in layers.items():
        matrices[f"layers/{name}"] = partial(open_matrix, store, uri, obs.ids, var.ids)
    for name, uri in _uris(measurement, "obsm").items():
        matrices[f"obsm/{name}"] = partial(open_matrix, store, uri, obs.ids, None)
    members = measurement.members()
    measured = None
    if PRESENCE_MATRIX in members:
        measured = Presence(store, experiment_uri, members[PRESENCE_MATRIX][0], obs, var.ids)
    unread = sorted(set(members) - {"var", "X", "obsm", PRESENCE_MATRIX})
    return Modality(obs, var, matrices, measured, unread)
