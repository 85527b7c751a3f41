"""Mapping a query onto a reference with scArches."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypeVar

from cellpipes import Cells
from cellpipes.scvi import _internals, _saved
from cellpipes.scvi._base import Model
from cellpipes.scvi._columns import absent_labels, labels_in, with_more_labels
from cellpipes.scvi._inputs import Missing, ModelInputs, require_cells
from cellpipes.scvi._sample import SAMPLE_SIZE
from cellpipes.scvi._saved import NOTES, Notes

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
        _internals.realign_covariates(reference.scvi_model, scvi_model)

        notes = _notes_of_query(cells, reference._notes, missing, options)
        setattr(scvi_model, NOTES, notes)
        # scvi-tools has given the new labels their codes.
        model._inputs = inputs = _saved.inputs_of(scvi_model.registry_, notes)
        if (key := inputs.batch_key) and (unseen := reference._notes.get("untrained", {}).get(key)):
            batches = inputs.categories[key].get_indexer(unseen).tolist()
            _internals.estimate_priors(scvi_model, batches, has_proteins="protein" in inputs.modalities)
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
