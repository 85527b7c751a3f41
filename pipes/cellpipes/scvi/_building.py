"""Making the scvi-tools model: anew for some cells, or from a saved folder."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from anndata import AnnData
from mudata import MuData
from scvi.model.base import BaseModelClass

from cellpipes import Cells
from cellpipes.scvi import _stand_ins
from cellpipes.scvi._columns import absent_labels, categories_of
from cellpipes.scvi._inputs import Modality, ModelInputs

# scvi-tools saves and restores a model's attributes whose names end with an underscore.
SAVED = "cellpipes_"

Names: TypeAlias = str | Sequence[str] | None


def choose_inputs(
    cells: Cells,
    matrices: Mapping[str, tuple[str | None, Any]],
    batch_key: str | None,
    labels_key: str | None,
    categorical: Names,
    continuous: Names,
    options: Mapping[str, object],
) -> ModelInputs:
    """Check a model's arguments. `matrices` has each modality's key, or None, and its features."""
    if unsupported := {"size_factor_key", "panel_key", "layer"} & set(options):
        raise TypeError(
            f"cellpipes.scvi does not take {min(unsupported)}. Its models read the matrices that "
            "cellpipes.open(..., matrices=...) names, with batch, label and covariate columns."
        )
    categorical, continuous = _as_list(categorical), _as_list(continuous)
    coded = [key for key in (batch_key, labels_key, *categorical) if key is not None]
    if both := set(coded) & set(continuous):
        raise ValueError(f"The column {min(both)!r} cannot be both categorical and continuous.")
    modalities = {
        role: Modality.choose(cells, role, key, features)
        for role, (key, features) in matrices.items()
        if key is not None
    }
    categories = {key: categories_of(cells, key) for key in coded}
    return ModelInputs(modalities, batch_key, labels_key, categorical, continuous, categories)


def build(
    native: type[BaseModelClass],
    setup: str,
    sample: AnnData | MuData,
    inputs: ModelInputs,
    options: Mapping[str, object],
) -> BaseModelClass:
    """Register `sample` through the method that `setup` names, and return a model of it."""
    arguments: dict[str, object] = {} if inputs.labels_key is None else {"labels_key": inputs.labels_key}
    if setup == "setup_mudata":
        arguments["modalities"] = {f"{role}_layer": role for role in inputs.modalities}
    getattr(native, setup)(
        sample,
        batch_key=inputs.batch_key,
        categorical_covariate_keys=inputs.categorical_keys or None,
        continuous_covariate_keys=inputs.continuous_keys or None,
        **arguments,
    )
    return native(sample, **options)


def notes_to_save(cells: Cells, inputs: ModelInputs, options: Mapping[str, object]) -> dict[str, object]:
    """Return what scvi-tools' registry lacks: where the features were found, and the labels with no cells."""
    found = {
        role: {"key": each.key, "source": each.source, "columns": each.columns}
        for role, each in inputs.modalities.items()
    }
    # Labels select weights only through a dispersion of their own.
    labels_key = inputs.labels_key if options.get("dispersion") == "gene-label" else None
    weighted = [key for key in (inputs.batch_key, *inputs.categorical_keys, labels_key) if key]
    untrained = {key: absent_labels(cells, key, inputs.categories[key].tolist()) for key in weighted}
    return {"modalities": found, "untrained": untrained}


def load(
    native: type[BaseModelClass], setup: str, path: str | os.PathLike[str], options: Mapping[str, object]
) -> tuple[BaseModelClass, ModelInputs]:
    """Return the model that is saved in a folder, and what it reads."""
    file = Path(path) / f"{options.get('prefix') or ''}model.pt"
    saved = torch.load(file, map_location="cpu", weights_only=False)
    attributes = saved["attr_dict"]
    registry = attributes["registry_"]
    if (name := registry.get("model_name")) != native.__name__:
        raise ValueError(f"{file} holds a {name} model, not {native.__name__}.")
    if registry.get("setup_method_name", "setup_anndata") != setup or any(
        registry["setup_args"].get(key) for key in ("size_factor_key", "panel_key")
    ):
        raise ValueError(
            f"{file} was not set up by {setup}, or uses size_factor_key or panel_key. "
            "Load it with scvi-tools itself."
        )
    inputs = _stand_ins.inputs_of(registry, attributes.get(SAVED, {}))
    weights = saved["model_state_dict"].get("mod_weights")
    n_rows = len(weights) if weights is not None and weights.ndim == 2 else None
    placeholder = _stand_ins.placeholder(inputs, registry, n_rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would speak of the placeholder.
        return native.load(os.fspath(path), adata=placeholder, **options), inputs


def _as_list(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
