"""SCANVI, which learns from the labels that some cells have."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scvi
import torch

from cellpipes import Cells
from cellpipes._errors import warn
from cellpipes.scvi import _internals
from cellpipes.scvi._building import Names, choose_inputs, default_key
from cellpipes.scvi._columns import barcodes_of, has_column, labels_in, with_more_labels
from cellpipes.scvi._inputs import Missing, ModelInputs
from cellpipes.scvi._labelled import SemisupervisedDataModule, label_codes
from cellpipes.scvi._query import QueryMixin, trained_model
from cellpipes.scvi._sample import SAMPLE_SIZE
from cellpipes.scvi._training import DataModule, Part, TrainingMixin
from cellpipes.scvi._unimodal import SCVI

_IS_LABELLED = "_scvi_is_labelled"


class SCANVI(TrainingMixin, QueryMixin):
    """scvi-tools' SCANVI, for RNA counts of cells of which some have labels.

    Each training step has a second batch, of labelled cells, for the classification loss.
    `train(n_samples_per_label=...)` limits those to so many of each label, drawn anew in each epoch.

    Parameters
    ----------
    labels_key
        The column of labels. Its classes are those that `cells` have.
    unlabeled_category
        The label of cells that have none. A missing value means the same.
    **options
        Passed to `scvi.model.SCANVI`. The other parameters and the attributes are those of `SCVI`.
    """

    _native = scvi.model.SCANVI

    def __init__(
        self,
        cells: Cells,
        *,
        labels_key: str,
        unlabeled_category: str | float,
        rna: str | None = None,
        rna_features: Any = None,
        batch_key: str | None = None,
        categorical_covariate_keys: Names = None,
        continuous_covariate_keys: Names = None,
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        matrices = {"rna": (default_key(cells, "rna") if rna is None else rna, rna_features)}
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        inputs = choose_inputs(cells, matrices, batch_key, None, *covariates, options)
        self._build(cells, _with_classes(cells, inputs, labels_key, unlabeled_category), sample_size, options)

    @classmethod
    def from_scvi_model(
        cls,
        scvi_model: SCVI | str | os.PathLike[str],
        unlabeled_category: str | float,
        labels_key: str | None = None,
        cells: Cells | None = None,
        **options: Any,
    ) -> Self:
        """Return a SCANVI that starts from the weights, genes and covariates of a trained `SCVI`.

        Parameters
        ----------
        scvi_model
            The `SCVI`, which is left as it is, or a folder for its `load`.
        labels_key, cells
            By default those of the `SCVI`.
        **options
            Passed to `scvi.model.SCANVI`, beside those with which the `SCVI` was built.
        """
        source = trained_model(SCVI, scvi_model)
        cells, inherited = source._resolve(cells), _internals.options_of(source.scvi_model)
        if (labels_key := labels_key or source._inputs.labels_key) is None:
            raise ValueError("The SCVI was built without a labels_key, so pass one.")
        if changed := [name for name, value in options.items() if inherited.get(name, value) != value]:
            raise ValueError(
                f"The SCVI's weights are for {changed[0]}={inherited[changed[0]]!r}. Leave it out."
            )
        model = cls.__new__(cls)
        # The priors come with the weights, so the smallest sample will do.
        inputs = _with_classes(cells, source._inputs, labels_key, unlabeled_category)
        model._build(cells, inputs, 0, inherited | options)
        _internals.start_from(model.scvi_model, source.scvi_model)
        untrained = source._notes.get("untrained", {})
        model._notes["untrained"] = {
            key: [label for label in labels if label in untrained.get(key, ())]
            for key, labels in model._notes["untrained"].items()
        }
        return model

    @torch.inference_mode()
    def predict(
        self,
        cells: Cells | None = None,
        *,
        soft: bool = False,
        use_posterior_mean: bool = True,
        batch_size: int = 256,
        missing: Missing | None = None,
    ) -> Any:
        """Return an array of each cell's likeliest label, in the order of `cells.obs`. See `batches`.

        With `soft`, return each label's probability, as a DataFrame by barcode. The cells need no labels.
        """
        if not self.scvi_model.is_trained:
            raise RuntimeError("This SCANVI is untrained. Call its train() first.")
        cells, results = self._resolve(cells), []
        # scvi-tools' own `predict` fails on a dataloader with soft=True before its 1.5.
        for batch in self.batches(
            cells, batch_size=batch_size, missing=missing, device=self.scvi_model.device
        ):
            scores = _internals.classify(self.scvi_model, batch, use_posterior_mean)
            results.append((scores if soft else scores.argmax(dim=1)).cpu())
        values, classes = torch.cat(results).numpy(), self._labels[:-1]
        return (
            pd.DataFrame(values, barcodes_of(cells), classes) if soft else np.array(classes.tolist())[values]
        )

    @property
    def _labels_key(self) -> str:
        assert self._inputs.labels_key is not None
        return self._inputs.labels_key

    @property
    def _labels(self) -> pd.Index:
        """The classes, and then the unlabeled category."""
        return self._inputs.categories[self._labels_key]

    def _encode_for_training(self, cells: Cells) -> Cells:
        key = self._labels_key
        if not has_column(cells, key):
            warn(f"These cells have no column {key!r}, so all are unlabelled.")
        elif unknown := labels_in(cells, key).difference(self._labels, sort=False)[:10].tolist():
            warn(
                f"The model has no classes for the {key!r} labels {unknown}, so their cells are unlabelled. "
                f"Its classes are named like {self._labels[:3].tolist()}."
            )
        return super()._encode_for_training(cells)

    def _split(
        self, cells: Cells, train_size: float | None, stratify: str | None = None
    ) -> tuple[Cells, Cells | None]:
        # As scvi-tools does, so that each part has its share of a few labelled cells.
        is_labelled = label_codes(cells, self._labels_key) != len(self._labels) - 1
        return super()._split(cells.assign(**{_IS_LABELLED: is_labelled}), train_size, _IS_LABELLED)

    def _data_module(
        self, training: Part, validation: Part | None, workers: int, options: Mapping[str, Any]
    ) -> DataModule:
        per_label = options.get("n_samples_per_label")
        if per_label is not None and per_label < 1:
            raise ValueError(f"n_samples_per_label must be 1 or more, not {per_label}.")
        return SemisupervisedDataModule(training, validation, workers, self._labels_key, per_label)

    def _default_epochs(self, n_cells: int) -> int:
        epochs = super()._default_epochs(n_cells)
        # scvi-tools' rule, which it would apply to the size of the sample.
        return min(10, max(2, round(epochs / 3))) if self.scvi_model.was_pretrained else epochs


def _with_classes(cells: Cells, inputs: ModelInputs, key: str, unlabeled: str | float) -> ModelInputs:
    """Return the inputs with `key` as their labels, in the order that scvi-tools gives them."""
    covariates = [inputs.batch_key, *inputs.categorical_keys]
    if key in (*covariates, *inputs.continuous_keys):
        raise ValueError(f"The column {key!r} cannot be both the labels and a batch or covariate.")
    labels = with_more_labels(key, labels_in(cells, key), pd.Index([unlabeled])).tolist()
    if len(labels) < 3:
        raise ValueError(f"SCANVI needs cells of two labels besides {unlabeled!r}, but {key!r} has {labels}.")
    place = labels.index(unlabeled)
    labels[place], labels[-1] = labels[-1], labels[place]
    categories = {name: each for name, each in inputs.categories.items() if name in covariates}
    return replace(
        inputs, labels_key=key, categories=categories | {key: pd.Index(labels)}, has_unlabeled=True
    )
