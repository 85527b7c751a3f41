"""The small AnnData or MuData on which scvi-tools builds a model."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, vstack

from cellpipes import CSR, Cells
from cellpipes.scvi._inputs import TENSOR_KEYS, Modality, ModelInputs

_FEWEST_PER_BATCH = 32  # scvi-tools estimates priors for each batch.
_FEWEST_PER_LABEL = 3  # scvi-tools warns of fewer.


def sample(cells: Cells, inputs: ModelInputs, size: int, seed: int) -> AnnData | MuData:
    """Read about `size` random cells, equally many from each batch, and a few with each other label."""
    columns = inputs.columns(cells)
    batches = np.zeros(len(cells), np.int64) if inputs.batch_key is None else columns[inputs.batch_key]
    order = np.random.default_rng(seed).permutation(len(cells))
    share = max(size // len(np.unique(batches)), _FEWEST_PER_BATCH)
    chosen = np.zeros(len(cells), bool)
    for codes, count in [(batches, share), *((columns[key], _FEWEST_PER_LABEL) for key in inputs.categories)]:
        chosen[order[pd.Series(order).groupby(codes[order]).cumcount().to_numpy() < count]] = True
    if "protein" in inputs.modalities:
        _add_rare_proteins(cells, inputs, batches, chosen)
    obs = {key: values[chosen] for key, values in columns.items()}
    matrices: dict[str, list[csr_matrix]] = {role: [] for role in inputs.modalities}
    for part in _read(cells.subset(chosen), inputs):
        for role, parts in matrices.items():
            parts.append(part[role])
    stacked = {role: vstack(parts, format="csr") for role, parts in matrices.items()}
    return _container(inputs, stacked, obs, {})


def _read(cells: Cells, inputs: ModelInputs) -> Iterator[dict[str, csr_matrix]]:
    keys = {role: modality.key for role, modality in inputs.modalities.items()}
    pipe, keys = inputs.select(cells.batch(256), keys, "error")
    for batch in pipe:
        yield {role: _as_scipy(batch[key]) for role, key in keys.items()}


def _as_scipy(matrix: CSR | torch.Tensor) -> csr_matrix:
    values = matrix.to_scipy() if isinstance(matrix, CSR) else matrix.numpy()
    return csr_matrix(values, dtype=np.float32, copy=True)


def _add_rare_proteins(
    cells: Cells, inputs: ModelInputs, batches: NDArray[Any], chosen: NDArray[np.bool_]
) -> None:
    """Choose cells until each batch shows every protein that it has, or scvi-tools would mask the rest."""
    seen = np.zeros((batches.max() + 1, len(inputs.modalities["protein"].features)), bool)

    def look_through(positions: NDArray[Any]) -> None:
        start = 0
        for part in _read(cells.subset(positions), inputs) if len(positions) else ():
            rows, proteins = part["protein"].nonzero()
            owners = positions[start + rows]
            is_new = ~seen[batches[owners], proteins]
            pairs = np.ravel_multi_index((batches[owners[is_new]], proteins[is_new]), seen.shape)
            pairs, first = np.unique(pairs, return_index=True)
            seen.flat[pairs], chosen[owners[is_new][first]] = True, True
            start += part["protein"].shape[0]

    look_through(np.flatnonzero(chosen))
    has_proteins = cells.present[inputs.modalities["protein"].key]
    look_through(np.flatnonzero(has_proteins & ~chosen & np.take(~seen.all(axis=1), batches)))


def inputs_of(registry: Mapping[str, Any], saved: Mapping[str, Any]) -> ModelInputs:
    """Read a saved model's inputs from its registry, and from what we saved beside that."""
    arguments = registry["setup_args"]
    states = {name: field["state_registry"] for name, field in registry["field_registries"].items()}
    modalities = {}
    for role, name in TENSOR_KEYS.items():
        if name in states:
            key = (arguments.get("modalities") or {}).get(f"{role}_layer", role)
            found = saved.get("modalities", {}).get(role, {"key": key})
            modalities[role] = Modality(features=pd.Index(states[name]["column_names"]), **found)
    categories = dict(states["extra_categorical_covs"].get("mappings", {}))
    for name in ("batch", "labels"):
        if arguments.get(f"{name}_key") is not None:
            categories[arguments[f"{name}_key"]] = states[name]["categorical_mapping"]
    return ModelInputs(
        modalities,
        arguments["batch_key"],
        arguments.get("labels_key"),
        list(arguments["categorical_covariate_keys"] or ()),
        list(arguments["continuous_covariate_keys"] or ()),
        {key: pd.Index(labels) for key, labels in categories.items()},
    )


def placeholder(inputs: ModelInputs, registry: Mapping[str, Any], n_rows: int | None) -> AnnData | MuData:
    """Make up data with a saved model's features, labels and protein mask, for its weights to load onto."""
    if n_rows is None:
        n_rows = _FEWEST_PER_LABEL * max(map(len, inputs.categories.values()), default=1)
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
    return _container(inputs, matrices, obs, registry["setup_args"])


def _container(
    inputs: ModelInputs,
    matrices: Mapping[str, csr_matrix],
    columns: Mapping[str, NDArray[Any]],
    arguments: Mapping[str, Any],
) -> AnnData | MuData:
    """Put each matrix and column wherever the `arguments` of a model's setup may look for it."""
    n_rows = next(iter(matrices.values())).shape[0]
    obs = pd.DataFrame(dict(columns), index=pd.RangeIndex(n_rows).astype(str))
    for key, labels in inputs.categories.items():
        obs[key] = pd.Categorical.from_codes(columns[key], labels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of repeated feature names, and of changes to come in mudata.
        modalities = {}
        for role, matrix in matrices.items():
            counts = matrix.toarray() if role == "protein" else matrix
            layer = arguments.get(f"{role}_layer") or arguments.get("layer")
            var = pd.DataFrame(index=inputs.modalities[role].features.astype(str).rename(None))
            name = (arguments.get("modalities") or {}).get(f"{role}_layer", role)
            modalities[name] = AnnData(counts, obs.copy(), var, layers={layer: counts} if layer else None)
        if list(matrices) == ["rna"] and "modalities" not in arguments:
            return modalities["rna"]
        container = MuData(modalities)
        container.obs = obs
    return container
