"""The models of several modalities."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import numpy as np
import scvi

from cellpipes import Cells
from cellpipes.scvi import _internals
from cellpipes.scvi._building import Names, choose_inputs
from cellpipes.scvi._query import QueryMixin
from cellpipes.scvi._sample import SAMPLE_SIZE
from cellpipes.scvi._training import TrainingMixin


class MULTIVI(TrainingMixin, QueryMixin):
    """scvi-tools' MULTIVI, for RNA with ATAC, proteins or both. Cells may lack any modality.

    Parameters
    ----------
    rna, atac, protein
        The key of each modality's matrix of counts, or None to do without it. At least two are needed.
    rna_features, atac_features, protein_features
        The features to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.MULTIVI`. The other parameters and the attributes are those of `SCVI`.
    """

    _native = scvi.model.MULTIVI
    _setup = "setup_mudata"

    def __init__(
        self,
        cells: Cells,
        *,
        rna: str | None = "rna",
        atac: str | None = "atac",
        protein: str | None = None,
        rna_features: Any = None,
        atac_features: Any = None,
        protein_features: Any = None,
        batch_key: str | None = None,
        categorical_covariate_keys: Names = None,
        continuous_covariate_keys: Names = None,
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        if [rna, atac, protein].count(None) > 1:
            raise ValueError("MULTIVI needs at least two of rna, atac and protein. For RNA alone, use SCVI.")
        matrices = {
            "rna": (rna, rna_features),
            "atac": (atac, atac_features),
            "protein": (protein, protein_features),
        }
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        inputs = choose_inputs(cells, matrices, batch_key, None, *covariates, options)
        self._build(cells, inputs, sample_size, options)

    @property
    def _may_lack(self) -> Collection[str]:
        return self._inputs.modalities.keys()

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        if lacking := int((~np.any([cells.present[key] for key in keys.values()], axis=0)).sum()):
            raise ValueError(
                f"{lacking} cells have none of {list(keys.values())}. Leave them out with .subset()."
            )


class TOTALVI(TrainingMixin, QueryMixin):
    """scvi-tools' TOTALVI, for RNA with proteins. Whole batches may lack some proteins, or all.

    Parameters
    ----------
    rna, protein
        The key of each modality's matrix of counts. They may be one matrix, split by their features.
    rna_features, protein_features
        The features to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.TOTALVI`. The other parameters and the attributes are those of `SCVI`.
    """

    _native = scvi.model.TOTALVI
    _setup = "setup_mudata"

    def __init__(
        self,
        cells: Cells,
        *,
        rna: str = "rna",
        protein: str = "protein",
        rna_features: Any = None,
        protein_features: Any = None,
        batch_key: str | None = None,
        categorical_covariate_keys: Names = None,
        continuous_covariate_keys: Names = None,
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        matrices = {"rna": (rna, rna_features), "protein": (protein, protein_features)}
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        inputs = choose_inputs(cells, matrices, batch_key, None, *covariates, options)
        self._build(cells, inputs, sample_size, options)
        _internals.complete_protein_masks(self.scvi_model)

    def _inherit(self, reference: Self) -> None:
        _internals.complete_protein_masks(self.scvi_model, reference.scvi_model)

    @property
    def _may_lack(self) -> Collection[str]:
        return ["protein"] if self._inputs.missing == "zero" else []

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        super()._check_presence(cells, keys)
        if "protein" not in keys:
            return
        present, column = cells.present[keys["protein"]], self._inputs.batch_key
        batches = np.zeros(len(cells)) if column is None else self._inputs.columns(cells)[column]
        if lacking := int(np.isin(batches[~present], batches[present]).sum()):
            raise ValueError(
                f"{lacking} cells lack {keys['protein']!r} while others of their batch have it, so TOTALVI "
                "would learn from zeros. Give them a batch of their own, leave them out, or use MULTIVI."
            )

    def _training_options(self, n_cells: int, options: dict[str, Any]) -> dict[str, Any]:
        # scvi-tools' default, which it would compute from the size of the sample.
        if options.get("n_steps_kl_warmup") is None:
            return {**options, "n_steps_kl_warmup": int(0.75 * n_cells)}
        return options
