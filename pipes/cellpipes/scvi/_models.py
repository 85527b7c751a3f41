"""The three models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scvi

from cellpipes import Cells
from cellpipes.scvi._base import Model
from cellpipes.scvi._building import Names
from cellpipes.scvi._inputs import require_cells

# Enough cells for the means and variances that scvi-tools takes as priors.
_SAMPLE_SIZE = 2048


class SCVI(Model):
    """scvi-tools' SCVI, for RNA counts.

    Parameters
    ----------
    cells
        The cells to train on, with no order of their own.
    rna
        The key of the matrix of counts: by default the only matrix, or else `"rna"`.
    rna_features
        The genes to model, as for `Batches.select`; by default all.
    batch_key, labels_key, categorical_covariate_keys, continuous_covariate_keys
        Columns of `cells.obs`, as in scvi-tools.
    sample_size
        About how many cells are held in memory, for scvi-tools to estimate its priors from.
    **options
        Passed to `scvi.model.SCVI`, such as `n_latent`.

    Attributes
    ----------
    scvi_model : scvi.model.SCVI
        The model itself. Its `adata` is only a stand-in, so give its methods `dataloader=self.batches()`.
    cells : Cells or None
        The cells that it trains on, and that methods take by default.
    """

    _native = scvi.model.SCVI
    _setup = "setup_anndata"

    def __init__(
        self,
        cells: Cells,
        *,
        rna: str | None = None,
        rna_features: Any = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        categorical_covariate_keys: Names = None,
        continuous_covariate_keys: Names = None,
        sample_size: int = _SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        if rna is None:
            rna = next(iter(cells.var)) if len(require_cells(cells).var) == 1 else "rna"
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        self._build(
            cells, {"rna": (rna, rna_features)}, batch_key, labels_key, *covariates, sample_size, options
        )


class MULTIVI(Model):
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
    _may_lack_modalities = True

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
        sample_size: int = _SAMPLE_SIZE,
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
        self._build(cells, matrices, batch_key, None, *covariates, sample_size, options)

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        if lacking := int((~np.any([cells.present[key] for key in keys.values()], axis=0)).sum()):
            raise ValueError(
                f"{lacking} cells have none of {list(keys.values())}. Leave them out with .subset()."
            )


class TOTALVI(Model):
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
        sample_size: int = _SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        matrices = {"rna": (rna, rna_features), "protein": (protein, protein_features)}
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        self._build(cells, matrices, batch_key, None, *covariates, sample_size, options)
        # scvi-tools has no mask for a batch that only the validation cells have.
        module, sizes = self.scvi_model.module, self.scvi_model.summary_stats
        if masks := module.protein_batch_mask:
            measured = np.ones(sizes.n_proteins, bool)
            module.protein_batch_mask = {
                str(code): masks.get(str(code), measured) for code in range(sizes.n_batch)
            }

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        super()._check_presence(cells, keys)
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
