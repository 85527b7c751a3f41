"""Making scvi-tools' models, which need an AnnData or a MuData to be built on.

A new model gets a sample of real cells, from which it estimates its priors. A saved one gets made-up cells.
Afterwards the counts of either are removed, so that nothing takes them for the user's data.
"""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import scvi
import torch
from anndata import AnnData
from mudata import MuData
from scipy.sparse import csr_matrix, vstack
from scvi.model.base import BaseModelClass

from cellpipes import CSR, Cells
from cellpipes._types import Array
from cellpipes.scvi import _internals
from cellpipes.scvi._inputs import ModelInputs

# scvi-tools saves and restores a model's attributes whose names end with an underscore.
NOTES = "cellpipes_"
SAMPLE_SIZE = 2048  # Enough cells for the means and variances that scvi-tools takes as priors.
_FEWEST_PER_BATCH = 32  # scvi-tools estimates priors for each batch.
_FEWEST_PER_LABEL = 3  # scvi-tools warns of fewer.


def shared_seed() -> int:
    """Return a seed that all ranks share."""
    return int(scvi.settings.seed or 0)


def register(setup: Callable[..., None], sample: AnnData | MuData, inputs: ModelInputs) -> None:
    """Tell scvi-tools where the inputs are in `sample`, through a model's method `setup`."""
    arguments: dict[str, object] = {} if inputs.labels_key is None else {"labels_key": inputs.labels_key}
    if inputs.classes_key is not None:
        arguments["unlabeled_category"] = inputs.categories[inputs.classes_key][-1]
    if isinstance(sample, MuData):
        arguments["modalities"] = {f"{role}_layer": role for role in inputs.modalities}
    setup(
        sample,
        batch_key=inputs.batch_key,
        categorical_covariate_keys=inputs.categorical_keys or None,
        continuous_covariate_keys=inputs.continuous_keys or None,
        **arguments,
    )


def read_sample(
    cells: Cells, inputs: ModelInputs, keys: Mapping[str, str], size: int, arguments: Mapping[str, Any]
) -> AnnData | MuData:
    """Read about `size` random cells, equally many from each batch, and a few with each other label.

    `keys` names each modality's matrix, and `arguments` are those of the setup that will read the sample.
    """
    columns = inputs.columns(cells)
    batches = np.zeros(len(cells), np.int64) if inputs.batch_key is None else columns[inputs.batch_key]
    order = np.random.default_rng(shared_seed()).permutation(len(cells))
    share = max(size // len(np.unique(batches)), _FEWEST_PER_BATCH)
    chosen = np.zeros(len(cells), bool)
    for codes, count in [(batches, share), *((columns[key], _FEWEST_PER_LABEL) for key in inputs.categories)]:
        chosen[first_of_each(codes, order, count)] = True
    if "protein" in keys:
        _add_rare_proteins(cells, inputs, keys, batches, chosen)
    obs = {key: values[chosen] for key, values in columns.items()}
    parts = list(_read(cells.subset(chosen), inputs, keys))
    matrices = {
        role: vstack([part[role] for part in parts], format="csr")
        if role in keys
        else csr_matrix((chosen.sum(), len(modality.features)), dtype=np.float32)
        for role, modality in inputs.modalities.items()
    }
    return _container(inputs, matrices, obs, arguments)


def first_of_each(codes: Array, order: Array, count: int) -> Array:
    """Return the first `count` positions in `order` that have each code."""
    return np.compress(pd.Series(order).groupby(codes[order]).cumcount().to_numpy() < count, order)


def _read(cells: Cells, inputs: ModelInputs, keys: Mapping[str, str]) -> Iterator[dict[str, csr_matrix]]:
    pipe, keys = inputs.select(cells.batch(256), keys)
    for batch in pipe:
        yield {role: _as_scipy(batch[key].to("cpu")) for role, key in keys.items()}


def _as_scipy(matrix: CSR | torch.Tensor) -> csr_matrix:
    values = matrix.to_scipy() if isinstance(matrix, CSR) else matrix.numpy()
    return csr_matrix(values, dtype=np.float32, copy=True)


def _add_rare_proteins(
    cells: Cells, inputs: ModelInputs, keys: Mapping[str, str], batches: Array, chosen: Array
) -> None:
    """Choose cells until each batch shows every protein that it has, or scvi-tools would mask the rest."""
    seen = np.zeros((batches.max() + 1, len(inputs.modalities["protein"].features)), bool)

    def look_through(positions: Array) -> None:
        start = 0
        for part in _read(cells.subset(positions), inputs, keys) if len(positions) else ():
            rows, proteins = part["protein"].nonzero()
            owners = positions[start + rows]
            is_new = ~seen[batches[owners], proteins]
            pairs = np.ravel_multi_index((batches[owners[is_new]], proteins[is_new]), seen.shape)
            pairs, first = np.unique(pairs, return_index=True)
            seen.flat[pairs], chosen[owners[is_new][first]] = True, True
            start += part["protein"].shape[0]

    look_through(np.flatnonzero(chosen))
    has_proteins = cells.present[keys["protein"]]
    look_through(np.flatnonzero(has_proteins & ~chosen & np.take(~seen.all(axis=1), batches)))


def load(
    native: type[BaseModelClass], setup: str, path: str | os.PathLike[str], options: Mapping[str, object]
) -> tuple[BaseModelClass, ModelInputs]:
    """Return the model that is saved in a folder, and what it reads."""
    file = Path(path) / f"{options.get('prefix') or ''}model.pt"
    saved = torch.load(file, map_location="cpu", weights_only=False)
    registry, notes = saved["attr_dict"]["registry_"], saved["attr_dict"].get(NOTES, {})
    if (name := registry.get("model_name")) != native.__name__:
        raise ValueError(f"{file} holds a {name} model, not {native.__name__}.")
    if registry.get("setup_method_name", "setup_anndata") != setup or any(
        registry["setup_args"].get(key) for key in ("size_factor_key", "panel_key")
    ):
        raise ValueError(
            f"{file} was not set up by {setup}, or uses size_factor_key or panel_key. "
            "Load it with scvi-tools itself."
        )
    inputs = ModelInputs.of_registry(registry, notes)
    placeholder = _placeholder(inputs, registry, _internals.n_weighted_cells(saved))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would speak of the placeholder.
        model = native.load(os.fspath(path), adata=placeholder, **options)
        if "frozen" in notes:
            # scvi-tools saves nothing of what is frozen, so further training would change the reference.
            place = {name: options[name] for name in ("accelerator", "device") if name in options}
            model = native.load_query_data(placeholder, model, **notes["frozen"], **place)
            model.is_trained = saved["attr_dict"]["is_trained_"]
    return model, inputs


def _placeholder(inputs: ModelInputs, registry: Mapping[str, Any], n_rows: int | None) -> AnnData | MuData:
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
    columns: Mapping[str, Array],
    arguments: Mapping[str, Any],
) -> AnnData | MuData:
    """Put each matrix and column wherever the `arguments` of a model's setup may look for it."""
    n_rows = next(iter(matrices.values())).shape[0]
    obs = pd.DataFrame(dict(columns), index=pd.RangeIndex(n_rows).astype(str))
    for key, labels in inputs.categories.items():
        # SCANVI counts its classes rightly only if some cells are unlabelled, and needs no others from here.
        codes = np.full(n_rows, len(labels) - 1) if key == inputs.classes_key else columns[key]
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
            "or save it. Use the methods of the cellpipes.scvi model, such as train, save, load_query_data, "
            "get_normalized_expression and SCANVI.from_scvi_model. Or give scvi-tools' method your own "
            "adata, or dataloader=model.batches() if it has that argument."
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
