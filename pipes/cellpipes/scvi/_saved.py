"""What a saved model holds, and loading it without its data."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd
import torch
from scvi.model.base import BaseModelClass

from cellpipes import Cells
from cellpipes.scvi import _internals, _stand_ins
from cellpipes.scvi._columns import absent_labels
from cellpipes.scvi._inputs import TENSOR_KEYS, Missing, Modality, ModelInputs

# scvi-tools saves and restores a model's attributes whose names end with an underscore.
NOTES = "cellpipes_"


class Notes(TypedDict, total=False):
    """What scvi-tools' registry lacks. A model that scvi-tools made has none of it."""

    # Where each modality's features were found.
    modalities: dict[str, dict[str, Any]]
    missing: Missing
    # By column, the labels that the model has weights for, but has had no cells of.
    untrained: dict[str, list[object]]
    # The digest of the cells that have a weight each.
    barcodes: str
    # The options of `load_query_data` that froze a query's model.
    frozen: dict[str, Any]


def notes_on(cells: Cells, inputs: ModelInputs, options: Mapping[str, object]) -> Notes:
    """Return the notes of a new model."""
    found = {
        role: {"key": each.key, "source": each.source, "columns": each.columns}
        for role, each in inputs.modalities.items()
    }
    # Labels select weights only through a dispersion of their own.
    labels_key = inputs.labels_key if options.get("dispersion") == "gene-label" else None
    weighted = [key for key in (inputs.batch_key, *inputs.categorical_keys, labels_key) if key]
    untrained = {key: absent_labels(cells, key, inputs.categories[key].tolist()) for key in weighted}
    return {"modalities": found, "missing": inputs.missing, "untrained": untrained}


def inputs_of(registry: Mapping[str, Any], notes: Notes) -> ModelInputs:
    """Read a model's inputs from its registry and our notes."""
    arguments = registry["setup_args"]
    states = {name: field["state_registry"] for name, field in registry["field_registries"].items()}
    modalities = {}
    for role, name in ({"atac": "X"} if registry["model_name"] == "PEAKVI" else TENSOR_KEYS).items():
        if name in states:
            key = (arguments.get("modalities") or {}).get(f"{role}_layer", role)
            found = notes.get("modalities", {}).get(role, {"key": key})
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
        has_unlabeled="unlabeled_category" in arguments,
        missing=notes.get("missing", "error"),
    )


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
    inputs = inputs_of(registry, notes)
    placeholder = _stand_ins.placeholder(inputs, registry, _internals.n_weighted_cells(saved))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would speak of the placeholder.
        model = native.load(os.fspath(path), adata=placeholder, **options)
        if "frozen" in notes:
            # scvi-tools saves nothing of what is frozen, so further training would change the reference.
            place = {name: options[name] for name in ("accelerator", "device") if name in options}
            model = native.load_query_data(placeholder, model, **notes["frozen"], **place)
            model.is_trained = saved["attr_dict"]["is_trained_"]
    return model, inputs
