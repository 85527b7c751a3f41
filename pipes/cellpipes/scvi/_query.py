"""Mapping a query onto a reference with scArches."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from scvi.model.base import BaseModelClass
from scvi.nn import FCLayers

from cellpipes import Cells
from cellpipes.scvi import _building, _saved
from cellpipes.scvi._base import Model
from cellpipes.scvi._columns import absent_labels, labels_in, with_more_labels
from cellpipes.scvi._inputs import Missing, ModelInputs, require_cells
from cellpipes.scvi._sample import SAMPLE_SIZE
from cellpipes.scvi._saved import NOTES, Notes

# What scvi-tools estimates from each batch's cells. The batch is their last axis.
_PRIORS = ("library_log_means", "library_log_vars", "background_pro_alpha", "background_pro_log_beta")

_M = TypeVar("_M", bound=Model)


class QueryMixin(Model):
    @classmethod
    def load_query_data(
        cls,
        cells: Cells,
        reference_model: Self | str | os.PathLike[str],
        *,
        missing: Missing = "error",
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> Self:
        """Return a copy of a reference that has weights for the query's batches. Train it next.

        The reference's weights are frozen as scArches has them, and stay so through `save` and `load`.

        Parameters
        ----------
        cells
            The query. Features are matched by name, and batches and categorical covariates may be new.
        reference_model
            A trained model of this class, which is left as it is, or a folder for `load`.
        missing
            `"zero"` fills features that the query lacks with zeros, here and in the new model's methods.
        **options
            Passed to scvi-tools' `load_query_data`: `freeze_dropout`, `unfrozen`, `accelerator` and so on.
        """
        require_cells(cells)
        if missing not in ("error", "zero"):
            raise ValueError(f'missing must be "error" or "zero", not {missing!r}.')
        reference = trained_model(cls, reference_model)
        if reference._weighs_each_cell:
            raise ValueError('A reference with modality_weights="cell" has no weights for a query\'s cells.')
        model, inputs = cls.__new__(cls), replace(_with_labels_of(cells, reference._inputs), missing=missing)
        sample = model._take_sample(cells, inputs, sample_size, reference.scvi_model.registry_["setup_args"])
        scvi_model = cls._native.load_query_data(sample, reference.scvi_model, **options)
        _realign_covariates(reference.scvi_model, scvi_model)

        notes = _notes_of_query(cells, reference._notes, missing, options)
        setattr(scvi_model, NOTES, notes)
        # scvi-tools has given the new labels their codes.
        model._inputs = inputs = _saved.inputs_of(scvi_model.registry_, notes)
        if (key := inputs.batch_key) and (unseen := reference._notes.get("untrained", {}).get(key)):
            _estimate_priors(scvi_model, inputs.categories[key].get_indexer(unseen).tolist())
        model._adopt(scvi_model)
        model._inherit(reference)
        return model

    def _inherit(self, reference: Self) -> None:
        """Take from the reference what is not among its weights."""


def trained_model(kind: type[_M], given: _M | str | os.PathLike[str]) -> _M:
    """Return the model from which another starts, given as an object or a folder."""
    model = kind.load(given, accelerator="cpu") if isinstance(given, str | os.PathLike) else given
    if not isinstance(model, kind):
        raise TypeError(
            f"Expected a cellpipes.scvi.{kind.__name__} or a saved model's folder, not "
            f"{type(model).__module__}.{type(model).__name__}. Pass the model itself, not its scvi_model, "
            "and save one that scvi-tools made to a folder first."
        )
    if not model.scvi_model.is_trained:
        raise ValueError(f"The {kind.__name__} to start from is untrained. Call its train() first.")
    return model


def _with_labels_of(cells: Cells, inputs: ModelInputs) -> ModelInputs:
    """Return the inputs with the query's new labels too. A classifier takes no new classes."""
    categories = {
        key: labels
        if inputs.has_unlabeled and key == inputs.labels_key
        else with_more_labels(key, labels, labels_in(cells, key))
        for key, labels in inputs.categories.items()
    }
    return replace(inputs, categories=categories)


def _notes_of_query(cells: Cells, reference: Notes, missing: Missing, options: Mapping[str, Any]) -> Notes:
    untrained = {key: absent_labels(cells, key, each) for key, each in reference.get("untrained", {}).items()}
    notes: Notes = {"modalities": reference.get("modalities", {}), "missing": missing, "untrained": untrained}
    if not options.get("unfrozen"):
        notes["frozen"] = {name: value for name, value in options.items() if name.startswith("freeze_")}
    return notes


@torch.no_grad()
def _realign_covariates(reference: BaseModelClass, query: BaseModelClass) -> None:
    """Give each of the reference's labels its own weights back.

    A layer's last inputs are one block of columns for each categorical covariate. scvi-tools appends all new
    columns after the last block, so a new batch would take another covariate's weights, and shift the rest.
    """
    for old, new in zip(reference.module.modules(), query.module.modules(), strict=True):
        if not isinstance(old, FCLayers) or old.n_cat_list == new.n_cat_list:
            continue
        growth = [after - before for before, after in zip(old.n_cat_list, new.n_cat_list, strict=True)]
        for before, after in zip(old.fc_layers, new.fc_layers, strict=True):
            weight, width = after[0].weight, before[0].in_features
            if weight.shape[1] == width:
                continue
            start = width - sum(old.n_cat_list)
            kept = weight[:, start:width].split(old.n_cat_list, dim=1)
            added = weight[:, width:].split(growth, dim=1)
            for known, fresh in zip(kept, added, strict=True):
                if not known.shape[1]:
                    fresh[:, :1] = 0  # An only label had no column, so it must go on adding nothing.
            weight[:, start:] = torch.cat(
                [block for pair in zip(kept, added, strict=True) for block in pair], dim=1
            )


@torch.no_grad()
def _estimate_priors(model: BaseModelClass, batches: list[int]) -> None:
    """Take from the query the priors of batches that the reference knew by name alone, as after a split."""
    state = model.module.state_dict()
    if names := [name for name in _PRIORS if name in state and state[name].ndim == 2]:
        estimates = type(model)(model.adata, **_building.options_of(model)).module.state_dict()
        for name in names:
            state[name][:, batches] = estimates[name][:, batches].to(state[name])
