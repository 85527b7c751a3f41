"""What all models share: building, training, inference, saving and mapping a query."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scvi
import torch
from scipy.sparse import issparse
from scvi.model.base import BaseModelClass

from cellpipes import Batches, Cells
from cellpipes._errors import listing
from cellpipes.scvi import _building, _internals
from cellpipes.scvi._building import NOTES, SAMPLE_SIZE, shared_seed
from cellpipes.scvi._data_modules import DataModule, Part
from cellpipes.scvi._inputs import (
    POSITION,
    Missing,
    Modality,
    ModelInputs,
    Notes,
    Untrained,
    barcodes_of,
    categories_of,
    digest,
    refuse_untrained,
    require_cells,
    still_untrained,
)

_TRAIN_SIZE = 0.9  # scvi-tools' default.
# The argument with which scvi-tools' methods choose among each modality's features.
_FEATURE_LISTS = {"rna": "gene_list", "atac": "region_list", "protein": "protein_list"}
_SPLITTER_OPTIONS = (
    "datamodule",
    "datasplitter_kwargs",
    "external_indexing",
    "load_sparse_tensor",
    "shuffle_set_split",
    "validation_size",
)


class Model:
    """A scvi-tools model and the cells that it reads.

    It is no subclass, since scvi-tools' own methods look for the cells in an AnnData.
    """

    # scvi-tools' class, and the name of its method that registers data.
    _native: ClassVar[type[BaseModelClass]]
    _setup: ClassVar[str] = "setup_anndata"
    # The column of encoded cells by which the split for validation is stratified.
    _stratify: ClassVar[str | None] = None

    scvi_model: BaseModelClass
    cells: Cells | None
    _inputs: ModelInputs

    def __init__(
        self,
        cells: Cells,
        matrices: Mapping[str, tuple[str | None, Any]],
        labels_key: str | None = None,
        unlabeled_category: str | float | None = None,
        /,
        *,
        batch_key: str | None = None,
        categorical_covariate_keys: str | Sequence[str] | None = None,
        continuous_covariate_keys: str | Sequence[str] | None = None,
        missing: Missing = "error",
        sample_size: int = SAMPLE_SIZE,
        **options: Any,
    ) -> None:
        """Take the arguments that all models have. `matrices` has each modality's key and features."""
        require_cells(cells)
        if unsupported := {"size_factor_key", "panel_key", "layer"} & set(options):
            raise TypeError(
                f"cellpipes.scvi does not take {min(unsupported)}. Its models read the matrices that "
                "cellpipes.open(..., matrices=...) names, with batch, label and covariate columns."
            )
        categorical, continuous = _as_list(categorical_covariate_keys), _as_list(continuous_covariate_keys)
        coded = [key for key in (batch_key, labels_key, *categorical) if key is not None]
        if both := set(coded) & set(continuous):
            raise ValueError(f"The column {min(both)!r} cannot be both categorical and continuous.")
        modalities = {role: Modality.choose(cells, role, *chosen) for role, chosen in matrices.items()}
        categories = {key: categories_of(cells, key) for key in coded}
        inputs = ModelInputs(
            modalities, batch_key, labels_key, categorical, continuous, categories, missing=missing
        )
        if labels_key is not None and unlabeled_category is not None:
            inputs = inputs.with_classes(cells, labels_key, unlabeled_category)
        self._build(cells, inputs, sample_size, options)

    def __repr__(self) -> str:
        matrices = [f"{role}: {len(m.features)} features" for role, m in self._inputs.modalities.items()]
        state = "trained" if self.scvi_model.is_trained else "untrained"
        return f"{type(self).__name__}({', '.join(matrices)}; {len(self.cells or ())} cells; {state})"

    @property
    def history(self) -> Any:
        """scvi-tools' metrics for each epoch, as a dict of DataFrames.

        Examples
        --------
        >>> model.history["elbo_train"].columns.tolist()
        ['elbo_train']
        """
        return self.scvi_model.history

    def train(
        self,
        max_epochs: int | None = None,
        *,
        validation: Cells | None = None,
        train_size: float | None = None,
        order: Callable[[Cells], Cells] = Cells.shuffle,
        workers: int = 0,
        **options: Any,
    ) -> None:
        """Train with scvi-tools' own training plan, on batches from cellpipes.

        Parameters
        ----------
        max_epochs
            By default what scvi-tools would choose for this many cells.
        validation
            Cells to validate on. The model's own are then all used for training.
        train_size
            Otherwise, the share of the model's cells to train on, by default 0.9. The rest validate.
        order
            Gives the training cells their order, as `lambda cells: cells.sample(balance="donor")` does.
        workers
            As for `Loader`.
        **options
            Passed to the scvi-tools model's `train`: `batch_size`, `early_stopping`, `plan_kwargs` and so on.

        Examples
        --------
        >>> model.train(1, order=lambda cells: cells.sample(balance="donor"), enable_progress_bar=False)
        >>> model
        SCVI(rna: 50 features; 100 cells; trained)
        """
        if refused := [name for name in _SPLITTER_OPTIONS if name in options]:
            raise TypeError(f"{refused[0]} is for scvi-tools' own loader. Use validation= or train_size=.")
        cells = self._resolve(None)
        untrained = still_untrained(cells, self._untrained)
        training, validation = self._split(cells, validation, train_size, untrained)
        native = {name: p.default for name, p in inspect.signature(self._native.train).parameters.items()}
        size = options.get("batch_size", native["batch_size"]) or scvi.settings.batch_size
        data = self._data_module(
            Part(training, self._inputs, self._keys_in(training), size, order),
            None if validation is None else Part(validation, self._inputs, self._keys_in(validation), size),
            workers,
            options,
        )
        if max_epochs is None:
            max_epochs = native["max_epochs"] or self._default_epochs(len(cells))
        if validation is None:
            options = dict.fromkeys({"early_stopping", "reduce_lr_on_plateau"} & set(native), False) | options
        else:
            options.setdefault("check_val_every_n_epoch", 1)
        # scArches freezes weights by zeroing their gradients, which does not stop their decay.
        if "frozen" in self._notes and "weight_decay" in native:
            options.setdefault("weight_decay", 0.0)
        elif "frozen" in self._notes and options.get("plan_config") is None:
            options["plan_kwargs"] = {"weight_decay": 0.0} | (options.get("plan_kwargs") or {})
        with _internals.training_on(self.scvi_model, data):
            self.scvi_model.train(max_epochs=max_epochs, **self._training_options(len(cells), options))
        self._notes["untrained"] = untrained

    def batches(
        self,
        cells: Cells | None = None,
        *,
        batch_size: int = 256,
        missing: Missing | None = None,
        device: str | torch.device | None = None,
    ) -> Batches:
        """Return batches in cell order, for the `dataloader` argument of scvi-tools' methods.

        Parameters
        ----------
        cells
            By default the model's own. Features and labels are matched by name.
        batch_size
            The number of cells in a batch.
        missing
            `"zero"` fills features that the cells lack, or that their files did not measure, with zeros, and
            warns. The default is what the model or `load_query_data` was given.
        device
            Where to make the batches. Sparse rows go to a GPU, and are densified there.

        Examples
        --------
        >>> next(iter(model.batches(batch_size=32)))["X"].shape
        torch.Size([32, 50])
        """
        cells = self._resolve(cells)
        refuse_untrained(
            cells,
            self._untrained,
            "Its weights for them are untrained. Train on such cells too, leave them out with .subset(), or "
            "map them to known labels with .assign().",
        )
        keys = self._keys_in(cells)
        self._check_measured(cells, keys, self._inputs.with_missing(missing).missing)
        pipe = self._inputs.pipe(self._inputs.encode(cells).batch(batch_size), keys, missing)
        return pipe(None if device is None else torch.device(device))

    def get_latent_representation(self, cells: Cells | None = None, **options: Any) -> Any:
        """Return the latent representation as an array in the order of `cells.obs`.

        Parameters
        ----------
        cells
            As in `batches`.
        **options
            `batch_size` and `missing`, as in `batches`, and scvi-tools' `give_mean`, `return_dist` and
            `modality`.

        Examples
        --------
        >>> model.get_latent_representation(cells.subset(slice(10))).shape
        (10, 4)
        """
        return self._apply("get_latent_representation", cells, **options)

    def get_elbo(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing | None = None
    ) -> float:
        """Return the mean evidence lower bound of a cell, where higher is better.

        Parameters
        ----------
        cells, batch_size, missing
            As in `batches`.

        Examples
        --------
        >>> model.get_elbo(cells.subset(slice(10))) < 0
        True
        """
        return float(self._apply("get_elbo", cells, batch_size, missing))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder in scvi-tools' format, which holds no counts.

        Parameters
        ----------
        path
            The folder.
        overwrite
            Replace a model that is there.

        Examples
        --------
        >>> import os
        >>> model.save("model")
        >>> os.listdir("model")
        ['model.pt']
        """
        self.scvi_model.save(os.fspath(path), overwrite=overwrite)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        cells: Cells | None = None,
        *,
        missing: Missing | None = None,
        **options: Any,
    ) -> Self:
        """Load a folder that `save` or scvi-tools wrote. It is a pickle, so load only what you trust.

        Parameters
        ----------
        path
            The folder.
        cells
            Become the model's own cells, for further training and as the default of other methods.
        missing
            Replaces what the model was built with. See `batches`.
        **options
            Passed to scvi-tools' `load`: `accelerator`, `device` and `prefix`.

        Examples
        --------
        >>> model.save("model")
        >>> SCVI.load("model", cells.subset(slice(10)))
        SCVI(rna: 50 features; 10 cells; trained)
        """
        model = cls.__new__(cls)
        model.scvi_model, inputs = _building.load(cls._native, cls._setup, path, options)
        model._inputs = inputs.with_missing(missing)
        model._notes["missing"] = model._inputs.missing
        _building.remove_counts(model.scvi_model.adata)
        model.cells = None if cells is None else require_cells(cells)
        return model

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
        sample_size
            As in `SCVI`.
        **options
            Passed to scvi-tools' `load_query_data`: `freeze_dropout`, `unfrozen`, `accelerator` and so on.

        Examples
        --------
        >>> SCVI.load_query_data(cells.subset(slice(40)).assign(donor="new"), model)
        SCVI(rna: 50 features; 40 cells; untrained)
        """
        require_cells(cells)
        reference = cls._trained(reference_model)
        if reference._weighs_each_cell:
            raise ValueError('A reference with modality_weights="cell" has no weights for a query\'s cells.')
        model, old = cls.__new__(cls), reference.scvi_model
        inputs = reference._inputs.for_query(cells, missing)
        sample = model._take_sample(cells, inputs, sample_size, old.registry_["setup_args"])
        model.scvi_model = new = cls._native.load_query_data(sample, old, **options)
        _internals.realign_covariates(old, new)

        notes: Notes = {"modalities": reference._notes.get("modalities", {}), "missing": missing}
        notes["untrained"] = still_untrained(cells, reference._untrained)
        if not options.get("unfrozen"):
            notes["frozen"] = {name: value for name, value in options.items() if name.startswith("freeze_")}
        setattr(new, NOTES, notes)
        # scvi-tools has given the new labels their codes.
        model._inputs = inputs = ModelInputs.of_registry(new.registry_, notes)
        if (key := inputs.batch_key) and (unseen := reference._untrained.get(key)):
            batches = inputs.categories[key].get_indexer(unseen).tolist()
            _internals.estimate_priors(new, batches, has_proteins="protein" in inputs.modalities)
        model._complete(old)
        return model

    @classmethod
    def _trained(cls, given: Self | str | os.PathLike[str]) -> Self:
        """Return the model from which another starts, given as an object or a folder."""
        model = cls.load(given, accelerator="cpu") if isinstance(given, str | os.PathLike) else given
        if not isinstance(model, cls):
            raise TypeError(
                f"Expected a cellpipes.scvi.{cls.__name__} or a saved model's folder, not "
                f"{type(model).__module__}.{type(model).__name__}. Pass the model itself, not its "
                "scvi_model, and save one that scvi-tools made to a folder first."
            )
        if not model.scvi_model.is_trained:
            raise ValueError(f"The {cls.__name__} to start from is untrained. Call its train() first.")
        return model

    def _build(self, cells: Cells, inputs: ModelInputs, sample_size: int, options: Mapping[str, Any]) -> None:
        sample = self._take_sample(cells, inputs, sample_size, {})
        _building.register(getattr(self._native, self._setup), sample, inputs)
        self.scvi_model = self._native(sample, **options)
        self._notes["modalities"] = {
            role: {"key": each.key, "source": each.source, "columns": each.columns}
            for role, each in inputs.modalities.items()
        }
        self._notes["missing"] = inputs.missing
        # Labels select weights only through a dispersion of their own.
        labels_key = inputs.labels_key if options.get("dispersion") == "gene-label" else None
        keys = [key for key in (inputs.batch_key, *inputs.categorical_keys, labels_key) if key]
        self._notes["untrained"] = still_untrained(cells, {k: inputs.categories[k].tolist() for k in keys})
        if self._weighs_each_cell:
            _internals.weigh_each_cell(self.scvi_model, len(cells))
            self._notes["barcodes"] = digest(barcodes_of(cells))
        self._complete(None)

    def _take_sample(self, cells: Cells, inputs: ModelInputs, size: int, arguments: Mapping[str, Any]) -> Any:
        """Make `cells` the model's own, and return a sample for a setup with these `arguments`."""
        self.cells, self._inputs = cells, inputs
        keys = self._keys_in(cells)
        self._check_for_training(cells, keys)
        return _building.read_sample(cells, inputs, keys, size, arguments)

    def _complete(self, reference: BaseModelClass | None) -> None:
        """Finish a model that has just been built on a sample, anew or from a reference."""
        _building.remove_counts(self.scvi_model.adata)

    def _apply(
        self,
        method: str,
        cells: Cells | None,
        batch_size: int = 256,
        missing: Missing | None = None,
        **options: Any,
    ) -> Any:
        """Call a method of scvi-tools on these cells, whose batches are made on the model's device."""
        if options.keys() & {"adata", "indices", "n_samples_overall"}:
            raise TypeError("Choose the cells by passing Cells, such as cells.subset(indices).")
        batches = self.batches(cells, batch_size=batch_size, missing=missing, device=self.scvi_model.device)
        function = getattr(self.scvi_model, method)
        # Some have no `dataloader`, and those that impute ignore `transform_batch` and `gene_list` beside it.
        if "dataloader" in inspect.signature(function).parameters and not method.startswith("get_normalized"):
            return function(dataloader=batches, **options)
        with _internals.reading(self.scvi_model, batches):
            return function(**options)

    def _impute(
        self, method: str, roles: Sequence[str], cells: Cells | None, options: dict[str, Any]
    ) -> list[Any]:
        """Return a method's estimates for these modalities, labelled as scvi-tools would label them."""
        if lacking := [role for role in roles if role not in self._inputs.modalities]:
            raise ValueError(f"This model was built without {lacking[0]}, so it has no {method}.")
        batches = np.atleast_1d(options.get("transform_batch", [])).tolist()
        for label in self._untrained.get(self._inputs.batch_key or "", ()):
            if label in batches:
                raise ValueError(f"transform_batch= cannot be {label!r}: the model has no cells of it.")
        features = [self._inputs.modalities[role].features.astype(str) for role in roles]
        masks = [
            _chosen(own, _FEATURE_LISTS[role], options) for own, role in zip(features, roles, strict=True)
        ]
        # MULTIVI looks for the regions in its second modality, so without RNA they are chosen here.
        lacks_rna = len(self._inputs.modalities) > 1 and "rna" not in self._inputs.modalities
        picks_late = lacks_rna and options.pop("region_list", None) is not None
        wants_arrays, options["return_numpy"] = options.get("return_numpy"), True
        found = self._apply(method, cells, **options)
        estimates = list(found) if len(roles) > 1 else [found[:, masks[0]] if picks_late else found]
        if wants_arrays or estimates[0].ndim > 2:
            return estimates
        barcodes = barcodes_of(self._resolve(cells))
        make = pd.DataFrame.sparse.from_spmatrix if issparse(estimates[0]) else pd.DataFrame
        return [
            make(values, index=barcodes, columns=names[mask])
            for values, names, mask in zip(estimates, features, masks, strict=True)
        ]

    @property
    def _weighs_each_cell(self) -> bool:
        return _internals.options_of(self.scvi_model).get("modality_weights") == "cell"

    @property
    def _notes(self) -> Notes:
        notes: Notes = vars(self.scvi_model).setdefault(NOTES, {})
        return notes

    @property
    def _untrained(self) -> Untrained:
        return self._notes.get("untrained", {})

    def _resolve(self, cells: Cells | None) -> Cells:
        if cells is None and self.cells is None:
            raise ValueError("This model was loaded without cells. Pass them here, or to load().")
        cells = require_cells(self.cells if cells is None else cells)
        if not self._weighs_each_cell:
            return cells
        if digest(barcodes_of(cells)) != self._notes.get("barcodes"):
            raise ValueError(
                'With modality_weights="cell" a model serves only the cells that cellpipes built it on, in '
                'the same order. Validate with train_size=, or use modality_weights="universal".'
            )
        return cells.assign(**{POSITION: np.arange(len(cells))})

    def _keys_in(self, cells: Cells) -> dict[str, str]:
        return self._inputs.keys_in(cells, may_lack=())

    def _check_for_training(self, cells: Cells, keys: Mapping[str, str]) -> None:
        self._check_measured(cells, keys, self._inputs.missing)

    def _check_measured(self, cells: Cells, keys: Mapping[str, str], missing: Missing) -> None:
        """Refuse zeros that stand for what was not measured, unless the model can tell them from counts."""
        self._check_presence(cells, keys)
        self._inputs.check_measured(cells, keys, missing)

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        key = next(iter(keys.values()))
        if lacking := int((~cells.present[key]).sum()):
            raise ValueError(
                f"{lacking} cells lack {key!r}, which {type(self).__name__} needs. "
                f"Use cells.subset(cells.present[{key!r}]), or MULTIVI."
            )

    def _split(
        self, cells: Cells, validation: Cells | None, train_size: float | None, untrained: Untrained
    ) -> tuple[Cells, Cells | None]:
        """Return the encoded cells to train on, and those to validate on if there are any."""
        if validation is not None and train_size is not None:
            raise ValueError("Give validation or train_size, not both.")
        if train_size is not None and not 0 < train_size <= 1:
            raise ValueError(f"train_size must be above 0 and at most 1, not {train_size}.")
        cells = self._encode_for_training(cells)
        if validation is not None:
            validation = self._resolve(validation)
            refuse_untrained(
                validation,
                untrained,
                "The validation metrics, and early stopping, would rest on untrained weights. Split with "
                "stratify= in place of by=, or leave those cells out of validation.",
            )
            return cells, self._encode_for_training(validation)
        count = math.ceil((train_size or _TRAIN_SIZE) * len(cells))
        if count >= len(cells):
            return cells, None
        parts = cells.split([count, len(cells) - count], stratify=self._stratify, seed=shared_seed())
        return parts[0], parts[1]

    def _encode_for_training(self, cells: Cells) -> Cells:
        self._check_for_training(cells, self._keys_in(cells))
        return self._inputs.encode(cells)

    def _data_module(
        self, training: Part, validation: Part | None, workers: int, options: Mapping[str, Any]
    ) -> DataModule:
        return DataModule(training, validation, workers)

    def _default_epochs(self, n_cells: int) -> int:
        return _internals.default_epochs(n_cells)

    def _training_options(self, n_cells: int, options: dict[str, Any]) -> dict[str, Any]:
        return options


def _as_list(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _chosen(features: pd.Index, option: str, options: dict[str, Any]) -> Any:
    """Return a mask of the features that an option lists. scvi-tools would pass over unknown names."""
    if options.get(option) is None:
        return np.ones(len(features), bool)
    # scvi-tools searches it for each feature, which in a list of regions takes minutes.
    options[option] = wanted = pd.Index(_as_list(options[option]))
    if unknown := wanted.difference(features, sort=False).tolist():
        raise KeyError(f"The model has no {listing(unknown, 5)} of {option}= among its features.")
    return features.isin(wanted)
