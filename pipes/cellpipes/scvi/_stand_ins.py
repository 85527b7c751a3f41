"""The small AnnData or MuData on which scvi-tools builds a model."""

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from cellpipes.scvi._inputs import ModelInputs

FEWEST_PER_LABEL = 3  # scvi-tools warns of fewer.


def placeholder(inputs: ModelInputs, registry: Mapping[str, Any], n_rows: int | None) -> AnnData | MuData:
    """Make up data with a saved model's features, labels and protein mask, for its weights to load onto."""
    if n_rows is None:
        n_rows = FEWEST_PER_LABEL * max(map(len, inputs.categories.values()), default=1)
    rows = np.arange(n_rows)
    obs = {key: rows % len(labels) for key, labels in inputs.categories.items()}
    obs |= {key: np.zeros(n_rows, np.int64) for key in inputs.continuous_keys}
    matrices = {}
    for role, modality in inputs.modalities.items():
        shape = (n_rows, len(modality.features))
        matrices[role] = csr_matrix((np.ones(n_rows, np.float32), (rows, 0 * rows)), shape)
        if role == "protein":
            counts = np.tile(np.arange(1, shape[1] + 1, dtype=np.float32), (n_rows, 1))
            masks = registry["field_registries"]["proteins"]["state_registry"].get("protein_batch_mask", {})
            for code, mask in masks.items():
                counts[obs.get(inputs.batch_key or "", 0 * rows) == int(code)] *= mask
            matrices[role] = csr_matrix(counts)
    return container(inputs, matrices, obs, registry["setup_args"])


def container(
    inputs: ModelInputs,
    matrices: Mapping[str, csr_matrix],
    columns: Mapping[str, NDArray[Any]],
    arguments: Mapping[str, Any],
) -> AnnData | MuData:
    """Put each matrix and column wherever the `arguments` of a model's setup may look for it."""
    n_rows = next(iter(matrices.values())).shape[0]
    obs = pd.DataFrame(dict(columns), index=pd.RangeIndex(n_rows).astype(str))
    for key, labels in inputs.categories.items():
        # SCANVI counts its classes rightly only if some cells are unlabelled, and needs no others from here.
        is_unlabeled = inputs.has_unlabeled and key == inputs.labels_key
        codes = np.full(n_rows, len(labels) - 1) if is_unlabeled else columns[key]
        obs[key] = pd.Categorical.from_codes(codes, labels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of repeated feature names, and of changes to come in mudata.
        modalities = {}
        for role, matrix in matrices.items():
            counts = matrix.toarray() if role == "protein" else matrix
            layer = arguments.get(f"{role}_layer") or arguments.get("layer")
            var = pd.DataFrame(index=inputs.modalities[role].features.astype(str).rename(None))
            name = (arguments.get("modalities") or {}).get(f"{role}_layer", role)
            modalities[name] = AnnData(counts, obs.copy(), var, layers={layer: counts} if layer else None)
        if len(matrices) == 1 and "modalities" not in arguments:
            return modalities[name]
        joined = MuData(modalities)
        joined.obs = obs
    return joined


class _NoCounts(csr_matrix):  # type: ignore[misc]
    """A matrix that has a shape, and raises where its values are read."""

    @property
    def data(self) -> NoReturn:
        raise RuntimeError(
            "scvi_model.adata only stands in for your cells, so scvi-tools cannot train on it, answer for it "
            "or save it. Use the methods of the cellpipes.scvi model, such as train, save, load_query_data "
            "and SCANVI.from_scvi_model, or give scvi-tools' method data: dataloader=model.batches(), or "
            "your own adata."
        )


def remove_counts(stand_in: AnnData | MuData) -> None:
    """Make each later use of a stand-in's counts an error.

    The guard is in the matrices, so it also holds in copies and in models that are built from this one.
    """
    for modality in stand_in.mod.values() if isinstance(stand_in, MuData) else [stand_in]:
        modality.X = empty = csr_matrix(modality.shape, dtype=np.float32)
        for name in list(modality.layers):
            modality.layers[name] = empty
        # Only now, since scipy and anndata read a matrix that they are given.
        for matrix in (modality.X, *modality.layers.values()):
            matrix.__class__ = _NoCounts
