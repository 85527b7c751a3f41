"""The models of one modality that need no labels."""

from typing import Any

import scvi

from cellpipes import Cells
from cellpipes.scvi._building import Names, choose_inputs, default_key
from cellpipes.scvi._inputs import Missing
from cellpipes.scvi._query import QueryMixin
from cellpipes.scvi._sample import SAMPLE_SIZE
from cellpipes.scvi._training import TrainingMixin


class SCVI(TrainingMixin, QueryMixin):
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
        About how many cells are read for scvi-tools to estimate its priors from.
    **options
        Passed to `scvi.model.SCVI`, such as `n_latent`.

    Attributes
    ----------
    scvi_model : scvi.model.SCVI
        The model itself. Its `adata` has no counts, so give its methods `dataloader=self.batches()`.
    cells : Cells or None
        The cells that it trains on, and that methods take by default.
    """

    _native = scvi.model.SCVI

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
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        matrices = {"rna": (default_key(cells, "rna") if rna is None else rna, rna_features)}
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        inputs = choose_inputs(cells, matrices, batch_key, labels_key, *covariates, options)
        self._build(cells, inputs, sample_size, options)


class PEAKVI(TrainingMixin, QueryMixin):
    """scvi-tools' PEAKVI, for ATAC counts or their presence.

    Parameters
    ----------
    atac
        The key of the matrix: by default the only matrix, or else `"atac"`.
    atac_features
        The regions to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.PEAKVI`. The other parameters and the attributes are those of `SCVI`.
    """

    _native = scvi.model.PEAKVI

    def __init__(
        self,
        cells: Cells,
        *,
        atac: str | None = None,
        atac_features: Any = None,
        batch_key: str | None = None,
        labels_key: str | None = None,
        categorical_covariate_keys: Names = None,
        continuous_covariate_keys: Names = None,
        **options: Any,
    ) -> None:
        matrices = {"atac": (default_key(cells, "atac") if atac is None else atac, atac_features)}
        covariates = (categorical_covariate_keys, continuous_covariate_keys)
        inputs = choose_inputs(cells, matrices, batch_key, labels_key, *covariates, options)
        self._build(cells, inputs, 0, options)  # It estimates no priors, so the smallest sample will do.

    def get_normalized_accessibility(
        self,
        cells: Cells | None = None,
        *,
        batch_size: int = 256,
        missing: Missing | None = None,
        **options: Any,
    ) -> Any:
        """Return each cell's probability that each region is open, in the order of cells and of features.

        The arguments are those of `batches`, and scvi-tools' `region_list`, `transform_batch` and so on.
        The result is an array, or with `threshold` a sparse matrix.
        """
        options |= {"return_numpy": True}
        return self._apply("get_normalized_accessibility", cells, batch_size, missing, options)

    def get_library_size_factors(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing | None = None
    ) -> Any:
        """Return each cell's factor for its depth. See `batches`."""
        return self._apply("get_library_size_factors", cells, batch_size, missing, {})
