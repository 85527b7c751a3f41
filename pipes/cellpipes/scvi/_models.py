"""The five models: their arguments, and where each differs from the others."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import scvi
import torch
from scvi.model.base import BaseModelClass

from cellpipes import Cells
from cellpipes._errors import warn
from cellpipes.scvi import _internals
from cellpipes.scvi._base import Model
from cellpipes.scvi._data_modules import DataModule, Part, SemisupervisedDataModule
from cellpipes.scvi._inputs import Missing, barcodes_of, column_of, encoded_key, has_column, labels_in

_IS_LABELLED = "_scvi_is_labelled"


class _ModelOfRNA(Model):
    def get_normalized_expression(self, cells: Cells | None = None, **options: Any) -> Any:
        """Return each cell's denoised expression, as a DataFrame by barcode, with genes in the model's order.

        MULTIVI imputes cells that lack RNA.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`, and scvi-tools' `gene_list`, `transform_batch`,
            `n_samples`, `return_numpy` and so on.

        Examples
        --------
        >>> model.get_normalized_expression(gene_list=["gene_0", "gene_1"]).shape
        (100, 2)
        """
        return self._impute("get_normalized_expression", ["rna"], cells, options)[0]


class SCVI(_ModelOfRNA):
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
    missing
        `"zero"` accepts zeros for features that some cells' files did not measure, as after an outer join.
    sample_size
        About how many cells are read for scvi-tools to estimate its priors from.
    **options
        Passed to `scvi.model.SCVI`, such as `n_latent`.

    Attributes
    ----------
    scvi_model : scvi.model.SCVI
        The model itself. Its `adata` has no counts, so its methods must be given data.
    cells : Cells or None
        The cells that it trains on, and that methods take by default.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> from cellpipes.scvi import SCVI
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100, n_genes=50), matrices="rna")
    >>> model = SCVI(cells, batch_key="donor", n_latent=4)
    >>> model.train(max_epochs=1, enable_progress_bar=False)
    >>> model.get_latent_representation().shape
    (100, 4)
    """

    _native = scvi.model.SCVI

    def __init__(
        self,
        cells: Cells,
        *,
        rna: str | None = None,
        rna_features: Any = None,
        labels_key: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(cells, {"rna": (rna, rna_features)}, labels_key, **options)


class SCANVI(_ModelOfRNA):
    """scvi-tools' SCANVI, for RNA counts of cells of which some have labels.

    Each training step has a second batch, of labelled cells, for the classification loss.
    `train(n_samples_per_label=...)` limits those to so many of each label, drawn anew in each epoch.

    Parameters
    ----------
    cells, rna, rna_features
        As in `SCVI`.
    labels_key
        The column of labels. Its classes are those that `cells` have.
    unlabeled_category
        The label of cells that have none. A missing value means the same.
    **options
        Passed to `scvi.model.SCANVI`. The other parameters and the attributes are those of `SCVI`.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> from cellpipes.scvi import SCANVI
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100, n_genes=50), matrices="rna")
    >>> cells = cells.assign(known=["T", "B", "Unknown", "Unknown"] * 25)
    >>> model = SCANVI(cells, labels_key="known", unlabeled_category="Unknown")
    >>> model.train(max_epochs=1, enable_progress_bar=False)
    >>> sorted(model.predict(soft=True).columns)
    ['B', 'T']
    """

    _native = scvi.model.SCANVI
    _stratify = _IS_LABELLED  # As scvi-tools does, so that each part has its share of a few labelled cells.

    def __init__(
        self,
        cells: Cells,
        *,
        labels_key: str,
        unlabeled_category: str | float,
        rna: str | None = None,
        rna_features: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(cells, {"rna": (rna, rna_features)}, labels_key, unlabeled_category, **options)

    @classmethod
    def from_scvi_model(
        cls,
        scvi_model: SCVI | str | os.PathLike[str],
        unlabeled_category: str | float,
        labels_key: str | None = None,
        cells: Cells | None = None,
        *,
        missing: Missing | None = None,
        **options: Any,
    ) -> Self:
        """Return a SCANVI that starts from the weights, genes and covariates of a trained `SCVI`.

        Parameters
        ----------
        scvi_model
            The `SCVI`, which is left as it is, or a folder for its `load`.
        unlabeled_category
            As in `SCANVI`.
        labels_key, cells, missing
            By default those of the `SCVI`.
        **options
            Passed to `scvi.model.SCANVI`, beside those with which the `SCVI` was built.

        Examples
        --------
        >>> from cellpipes.scvi import SCVI
        >>> unlabelled = SCVI(cells)
        >>> unlabelled.train(max_epochs=1, enable_progress_bar=False)
        >>> SCANVI.from_scvi_model(unlabelled, "Unknown", labels_key="known")
        SCANVI(rna: 50 features; 100 cells; untrained)
        """
        source = SCVI._trained(scvi_model)
        cells, inherited = source._resolve(cells), _internals.options_of(source.scvi_model)
        if (labels_key := labels_key or source._inputs.labels_key) is None:
            raise ValueError("The SCVI was built without a labels_key, so pass one.")
        if changed := [name for name, value in options.items() if inherited.get(name, value) != value]:
            raise ValueError(
                f"The SCVI's weights are for {changed[0]}={inherited[changed[0]]!r}. Leave it out."
            )
        model = cls.__new__(cls)
        # The priors come with the weights, so the smallest sample will do.
        inputs = source._inputs.with_classes(cells, labels_key, unlabeled_category).with_missing(missing)
        model._build(cells, inputs, 0, inherited | options)
        _internals.start_from(model.scvi_model, source.scvi_model)
        model._notes["untrained"] = {
            key: [label for label in labels if label in source._untrained.get(key, ())]
            for key, labels in model._untrained.items()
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
        """Return an array of each cell's likeliest label, in the order of `cells.obs`.

        Parameters
        ----------
        cells, batch_size, missing
            As in `batches`. The cells need no labels.
        soft
            Return each label's probability instead, as a DataFrame by barcode.
        use_posterior_mean
            Classify the mean of each cell's latent distribution, and not a draw from it.

        Examples
        --------
        >>> labels = model.predict(cells.subset("known == 'Unknown'"))
        >>> len(labels), set(labels) <= {"B", "T"}
        (50, True)
        """
        if not self.scvi_model.is_trained:
            raise RuntimeError("This SCANVI is untrained. Call its train() first.")
        cells, results = self._resolve(cells), []
        batches = self.batches(cells, batch_size=batch_size, missing=missing, device=self.scvi_model.device)
        # scvi-tools' own `predict` fails on a dataloader with soft=True before its 1.5.
        for batch in batches:
            scores = _internals.classify(self.scvi_model, batch, use_posterior_mean)
            results.append((scores if soft else scores.argmax(dim=1)).cpu())
        values, classes = torch.cat(results).numpy(), self._labels[:-1]
        if soft:
            return pd.DataFrame(values, barcodes_of(cells), classes)
        return np.array(classes.tolist())[values]

    @property
    def _labels(self) -> pd.Index:
        """The classes, and then the unlabeled category."""
        return self._inputs.categories[str(self._inputs.classes_key)]

    def _encode_for_training(self, cells: Cells) -> Cells:
        key = str(self._inputs.classes_key)
        if not has_column(cells, key):
            warn(f"These cells have no column {key!r}, so all are unlabelled.")
        elif unknown := labels_in(cells, key).difference(self._labels, sort=False)[:10].tolist():
            warn(
                f"The model has no classes for the {key!r} labels {unknown}, so their cells are unlabelled. "
                f"Its classes are named like {self._labels[:3].tolist()}."
            )
        cells = super()._encode_for_training(cells)
        is_labelled = column_of(cells, encoded_key(key)).to_numpy() != len(self._labels) - 1
        return cells.assign(**{_IS_LABELLED: is_labelled})

    def _data_module(
        self, training: Part, validation: Part | None, workers: int, options: Mapping[str, Any]
    ) -> DataModule:
        return SemisupervisedDataModule(training, validation, workers, options.get("n_samples_per_label"))

    def _default_epochs(self, n_cells: int) -> int:
        epochs = super()._default_epochs(n_cells)
        # scvi-tools' rule, which it would apply to the size of the sample.
        return min(10, max(2, round(epochs / 3))) if self.scvi_model.was_pretrained else epochs


class PEAKVI(Model):
    """scvi-tools' PEAKVI, for ATAC counts or their presence.

    Parameters
    ----------
    cells, labels_key
        As in `SCVI`.
    atac
        The key of the matrix: by default the only matrix, or else `"atac"`.
    atac_features
        The regions to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.PEAKVI`. The other parameters and the attributes are those of `SCVI`.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> from cellpipes.scvi import PEAKVI
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100, n_peaks=50), matrices="atac")
    >>> model = PEAKVI(cells, n_latent=4)
    >>> model.train(max_epochs=1, enable_progress_bar=False)
    >>> model.get_latent_representation().shape
    (100, 4)
    """

    _native = scvi.model.PEAKVI

    def __init__(
        self,
        cells: Cells,
        *,
        atac: str | None = None,
        atac_features: Any = None,
        labels_key: str | None = None,
        **options: Any,
    ) -> None:
        options.setdefault("sample_size", 0)  # It estimates no priors, so the smallest sample will do.
        super().__init__(cells, {"atac": (atac, atac_features)}, labels_key, **options)

    def get_normalized_accessibility(self, cells: Cells | None = None, **options: Any) -> Any:
        """Return each cell's probability that each region is open, in the order of cells and of features.

        The result is an array, or with `threshold` a sparse matrix.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`, and scvi-tools' `region_list`, `transform_batch`,
            `threshold` and so on.

        Examples
        --------
        >>> model.get_normalized_accessibility().shape
        (100, 50)
        """
        options["return_numpy"] = True
        return self._impute("get_normalized_accessibility", ["atac"], cells, options)[0]

    def get_library_size_factors(self, cells: Cells | None = None, **options: Any) -> Any:
        """Return each cell's factor for its depth.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`.

        Examples
        --------
        >>> model.get_library_size_factors().shape
        (100,)
        """
        return self._apply("get_library_size_factors", cells, **options)


class MULTIVI(_ModelOfRNA):
    """scvi-tools' MULTIVI, for RNA with ATAC, proteins or both. Cells may lack any modality.

    Parameters
    ----------
    cells
        As in `SCVI`.
    rna, atac, protein
        The key of each modality's matrix of counts, or None to do without it. At least two are needed.
    rna_features, atac_features, protein_features
        The features to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.MULTIVI`. The other parameters and the attributes are those of `SCVI`.

    Examples
    --------
    >>> import cellpipes.simulate
    >>> from cellpipes.scvi import MULTIVI
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100, n_genes=50, n_peaks=50))
    >>> model = MULTIVI(cells.mask("atac", slice(20)), batch_key="donor", n_latent=4)
    >>> model.train(max_epochs=1, enable_progress_bar=False)
    >>> model.get_latent_representation().shape  # The 20 cells without ATAC are embedded too.
    (100, 4)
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
        **options: Any,
    ) -> None:
        if [rna, atac, protein].count(None) > 1:
            raise ValueError("MULTIVI needs at least two of rna, atac and protein. For RNA alone, use SCVI.")
        matrices = {
            "rna": (rna, rna_features),
            "atac": (atac, atac_features),
            "protein": (protein, protein_features),
        }
        super().__init__(cells, {role: m for role, m in matrices.items() if m[0] is not None}, **options)

    def get_normalized_accessibility(self, cells: Cells | None = None, **options: Any) -> Any:
        """Return each cell's probability that each region is open, also for cells that lack ATAC.

        The result is a DataFrame by barcode, with regions in the model's order.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`, and scvi-tools' `region_list`, `transform_batch`,
            `threshold`, `return_numpy` and so on.

        Examples
        --------
        >>> without_atac = model.cells.subset(~model.cells.present["atac"])
        >>> model.get_normalized_accessibility(without_atac).shape
        (20, 50)
        """
        return self._impute("get_normalized_accessibility", ["atac"], cells, options)[0]

    def _keys_in(self, cells: Cells) -> dict[str, str]:
        return self._inputs.keys_in(cells, may_lack=self._inputs.modalities)

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        if lacking := int((~np.any([cells.present[key] for key in keys.values()], axis=0)).sum()):
            raise ValueError(
                f"{lacking} cells have none of {list(keys.values())}. Leave them out with .subset()."
            )


class TOTALVI(Model):
    """scvi-tools' TOTALVI, for RNA with proteins. Whole batches may lack some proteins, or all.

    Parameters
    ----------
    cells
        As in `SCVI`.
    rna, protein
        The key of each modality's matrix of counts. They may be one matrix, split by their features.
    rna_features, protein_features
        The features to model, as for `Batches.select`; by default all.
    **options
        Passed to `scvi.model.TOTALVI`. The other parameters and the attributes are those of `SCVI`.

    Examples
    --------
    >>> import numpy as np, cellpipes.simulate
    >>> from cellpipes.scvi import TOTALVI
    >>> adata = cellpipes.simulate.multiome(100, n_genes=200)["rna"]
    >>> adata.obsm["protein"] = np.float32(np.random.default_rng(0).poisson(20, (100, 5)))
    >>> model = TOTALVI(cellpipes.open(adata, matrices={"rna": "X", "protein": "obsm/protein"}), n_latent=4)
    >>> model.train(max_epochs=1, enable_progress_bar=False)
    >>> model.get_latent_representation().shape
    (100, 4)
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
        **options: Any,
    ) -> None:
        super().__init__(
            cells, {"rna": (rna, rna_features), "protein": (protein, protein_features)}, **options
        )

    def get_normalized_expression(self, cells: Cells | None = None, **options: Any) -> tuple[Any, Any]:
        """Return each cell's denoised genes and proteins, as two DataFrames by barcode.

        To impute the proteins that a batch lacks, name one that has them as `transform_batch`.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`, and scvi-tools' `gene_list`, `protein_list`,
            `transform_batch`, `n_samples`, `return_numpy` and so on.

        Examples
        --------
        >>> genes, proteins = model.get_normalized_expression()
        >>> genes.shape, proteins.shape
        ((100, 200), (100, 5))
        """
        genes, proteins = self._impute("get_normalized_expression", ["rna", "protein"], cells, options)
        return genes, proteins

    def _complete(self, reference: BaseModelClass | None) -> None:
        super()._complete(reference)
        _internals.complete_protein_masks(self.scvi_model, reference)

    def _keys_in(self, cells: Cells) -> dict[str, str]:
        return self._inputs.keys_in(cells, may_lack=["protein"] if self._inputs.missing == "zero" else [])

    def _check_measured(self, cells: Cells, keys: Mapping[str, str], missing: Missing) -> None:
        # It masks the proteins that a batch lacks.
        super()._check_measured(cells, {"rna": keys["rna"]}, missing)

    def _check_for_training(self, cells: Cells, keys: Mapping[str, str]) -> None:
        super()._check_for_training(cells, keys)
        if "protein" not in keys:
            return
        present, column = cells.present[keys["protein"]], self._inputs.batch_key
        batches = np.zeros(len(cells)) if column is None else self._inputs.columns(cells)[column]
        if lacking := int(np.isin(batches[~present], batches[present]).sum()):
            raise ValueError(
                f"{lacking} cells lack {keys['protein']!r} while others of their batch have it, so TOTALVI "
                "would learn from zeros. Give them a batch of their own, leave them out, or use MULTIVI."
            )
        masks, mask_of = self._inputs.measured_in(cells, "protein", keys["protein"])
        panel_of = np.unique(masks, axis=0, return_inverse=True)[1].ravel()[mask_of]
        if (
            self._inputs.missing == "error"
            and (pd.Series(panel_of).groupby(batches[present]).nunique() > 1).any()
        ):
            raise ValueError(
                f"Cells of one batch measured different features of {keys['protein']!r}, so TOTALVI would "
                'learn from zeros. Give each panel a batch of its own, or accept them with missing="zero".'
            )

    def _training_options(self, n_cells: int, options: dict[str, Any]) -> dict[str, Any]:
        # scvi-tools' default, which it would compute from the size of the sample.
        if options.get("n_steps_kl_warmup") is None:
            return {**options, "n_steps_kl_warmup": int(0.75 * n_cells)}
        return options
