"""What the three models share: training, inference, saving and loading."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import scvi
import torch
from scvi.model._utils import get_max_epochs_heuristic

from cellpipes import Batches, Cells
from cellpipes.lightning import DataModule
from cellpipes.scvi import _stand_ins
from cellpipes.scvi._inputs import (
    POSITION,
    Missing,
    Modality,
    ModelInputs,
    absent_labels,
    categories_of,
    digest,
    require_cells,
)

# scvi-tools saves and restores a model's attributes whose names end with an underscore.
_SAVED = "cellpipes_"
_FEWEST_IN_A_BATCH = 3  # Batch normalisation needs several cells.
_SPLITTER_OPTIONS = (
    "datamodule",
    "datasplitter_kwargs",
    "external_indexing",
    "load_sparse_tensor",
    "shuffle_set_split",
    "validation_size",
)

Names = str | Sequence[str] | None


class Model:
    """A scvi-tools model and the cells that it reads.

    It is no subclass, since scvi-tools' own methods would quietly work on the sample alone.
    """

    _native: ClassVar[Any]
    _setup: ClassVar[str]
    _may_lack_modalities: ClassVar[bool] = False

    scvi_model: Any
    cells: Cells | None
    _inputs: ModelInputs

    def _build(
        self,
        cells: Cells,
        matrices: Mapping[str, tuple[str | None, Any]],
        batch_key: str | None,
        labels_key: str | None,
        categorical: Names,
        continuous: Names,
        sample_size: int,
        options: Mapping[str, Any],
    ) -> None:
        self.cells = require_cells(cells)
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
        self._inputs = ModelInputs(modalities, batch_key, labels_key, categorical, continuous, categories)
        self._check_presence(cells, self._keys_in(cells))
        sample = _stand_ins.sample(cells, self._inputs, sample_size, _seed())
        arguments: dict[str, Any] = {} if labels_key is None else {"labels_key": labels_key}
        if self._setup == "setup_mudata":
            arguments["modalities"] = {f"{role}_layer": role for role in modalities}
        getattr(self._native, self._setup)(
            sample,
            batch_key=batch_key,
            categorical_covariate_keys=categorical or None,
            continuous_covariate_keys=continuous or None,
            **arguments,
        )
        self.scvi_model = self._native(sample, **options)
        found = {
            role: {"key": m.key, "source": m.source, "columns": m.columns} for role, m in modalities.items()
        }
        # Labels select weights only through a dispersion of their own.
        weighted = [
            batch_key,
            *categorical,
            labels_key if options.get("dispersion") == "gene-label" else None,
        ]
        untrained = {key: absent_labels(cells, key, categories[key].tolist()) for key in weighted if key}
        setattr(self.scvi_model, _SAVED, {"modalities": found, "untrained": untrained})
        if self._weighs_each_cell:
            module = self.scvi_model.module
            module.n_obs = len(cells)
            module.mod_weights = torch.nn.Parameter(torch.ones(len(cells), module.mod_weights.shape[1]))
            getattr(self.scvi_model, _SAVED)["barcodes"] = digest(cells.obs.index)

    def __repr__(self) -> str:
        matrices = ", ".join(
            f"{role}: {len(m.features)} features" for role, m in self._inputs.modalities.items()
        )
        state = "trained" if self.scvi_model.is_trained else "untrained"
        return f"{type(self).__name__}({matrices}; {len(self.cells or ())} cells; {state})"

    @property
    def history(self) -> Any:
        """scvi-tools' metrics for each epoch, such as `history["elbo_train"]`."""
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
        """
        if refused := [name for name in _SPLITTER_OPTIONS if name in options]:
            raise TypeError(f"{refused[0]} is for scvi-tools' own loader. Use validation= or train_size=.")
        if validation is not None and train_size is not None:
            raise ValueError("Give validation or train_size, not both.")
        if train_size is not None and not 0 < train_size <= 1:
            raise ValueError(f"train_size must be above 0 and at most 1, not {train_size}.")
        training = cells = self._resolve(None)
        if validation is not None:
            validation = self._resolve(validation)
        elif (count := int(np.ceil((train_size or 0.9) * len(cells)))) < len(cells):
            training, validation = cells.split([count, len(cells) - count], seed=_seed())
        defaults = {name: p.default for name, p in inspect.signature(self._native.train).parameters.items()}
        size = options.get("batch_size", defaults["batch_size"]) or scvi.settings.batch_size

        def pipe(part: Cells, cut: Callable[[Cells], Batches]) -> Batches:
            keys = self._keys_in(part)
            self._check_presence(part, keys)
            return self._inputs.pipe(part, cut, keys)

        fewest = min(_FEWEST_IN_A_BATCH, (size + 1) // 2)
        data: Any = DataModule(
            pipe(training, lambda part: order(part).batch(size, min_size=fewest)),
            None if validation is None else pipe(validation, lambda part: part.batch(size)),
            workers=workers,
        )
        untrained = {key: absent_labels(cells, key, labels) for key, labels in self._untrained.items()}
        if validation is not None and (problem := _find_untrained(validation, untrained)):
            warnings.warn(
                f"{problem} So the validation metrics, and early stopping, rest on untrained weights. "
                "Split with stratify= in place of by=.",
                stacklevel=2,
            )
        data.n_train, data.n_val = len(training), 0 if validation is None else len(validation)
        if validation is None:
            options = {
                name: False for name in ("early_stopping", "reduce_lr_on_plateau") if name in defaults
            } | options
        else:
            options.setdefault("check_val_every_n_epoch", 1)
        if max_epochs is None:
            max_epochs = defaults["max_epochs"] or get_max_epochs_heuristic(len(cells))
        with self._replacing("_data_splitter_cls", data):
            self.scvi_model.train(max_epochs=max_epochs, **self._training_options(len(cells), options))
        self._untrained.update(untrained)

    def batches(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing = "error"
    ) -> Batches:
        """Give batches in cell order, for the `dataloader` argument of scvi-tools' methods.

        Parameters
        ----------
        cells
            By default the model's own. Features and labels are matched by name.
        missing
            `"zero"` fills features that the cells lack with zeros, and warns with their share.
        """
        cells = self._resolve(cells)
        if problem := _find_untrained(cells, self._untrained):
            raise ValueError(
                f"{problem} Its weights for them are untrained. Train on such cells too, leave them out "
                "with .subset(), or map them to known labels with .assign()."
            )
        return self._inputs.pipe(cells, lambda part: part.batch(batch_size), self._keys_in(cells), missing)

    def get_latent_representation(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing = "error", **options: Any
    ) -> Any:
        """Give the latent representation as an array in the order of `cells.obs`.

        The arguments are those of `batches`, and scvi-tools' `give_mean`, `return_dist` and `modality`.
        """
        if "indices" in options or "adata" in options:
            raise TypeError("Choose the cells by passing Cells, such as cells.subset(indices).")
        batches = self.batches(cells, batch_size=batch_size, missing=missing)
        method = self.scvi_model.get_latent_representation
        if "dataloader" in inspect.signature(method).parameters:
            return method(dataloader=batches, **options)
        with self._replacing("_make_data_loader", batches):  # MULTIVI before scvi-tools 1.5.
            return method(**options)

    def get_elbo(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing = "error"
    ) -> float:
        """Give the mean evidence lower bound of a cell, where higher is better. See `batches`."""
        batches = self.batches(cells, batch_size=batch_size, missing=missing)
        return float(self.scvi_model.get_elbo(dataloader=batches))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder in scvi-tools' format, which holds no counts."""
        self.scvi_model.save(os.fspath(path), overwrite=overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str], cells: Cells | None = None, **options: Any) -> Self:
        """Load a folder that `save` or scvi-tools wrote. It is a pickle, so load only what you trust.

        Parameters
        ----------
        cells
            Become the model's own cells, for further training and as the default of other methods.
        **options
            Passed to scvi-tools' `load`: `accelerator`, `device` and `prefix`.
        """
        file = Path(path) / f"{options.get('prefix') or ''}model.pt"
        saved = torch.load(file, map_location="cpu", weights_only=False)
        attributes = saved["attr_dict"]
        registry = attributes["registry_"]
        if (name := registry.get("model_name")) != cls._native.__name__:
            raise ValueError(f"{file} holds a {name} model, not {cls._native.__name__}.")
        if registry.get("setup_method_name", "setup_anndata") != cls._setup or any(
            registry["setup_args"].get(key) for key in ("size_factor_key", "panel_key")
        ):
            raise ValueError(
                f"{file} was not set up by {cls._setup}, or uses size_factor_key or panel_key. "
                "Load it with scvi-tools itself."
            )
        model = cls.__new__(cls)
        model.cells = None if cells is None else require_cells(cells)
        model._inputs = _stand_ins.inputs_of(registry, attributes.get(_SAVED, {}))
        weights = saved["model_state_dict"].get("mod_weights")
        n_rows = len(weights) if weights is not None and weights.ndim == 2 else None
        placeholder = _stand_ins.placeholder(model._inputs, registry, n_rows)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would speak of the placeholder.
            model.scvi_model = cls._native.load(os.fspath(path), adata=placeholder, **options)
        return model

    @property
    def _weighs_each_cell(self) -> bool:
        return getattr(self.scvi_model.module, "modality_weights", None) == "cell"

    @property
    def _untrained(self) -> dict[str, list[Any]]:
        """By column, the labels that the model has weights for, but has had no cells of."""
        untrained: dict[str, list[Any]] = getattr(self.scvi_model, _SAVED, {}).get("untrained", {})
        return untrained

    def _resolve(self, cells: Cells | None) -> Cells:
        if cells is None and self.cells is None:
            raise ValueError("This model was loaded without cells. Pass them here, or to load().")
        cells = require_cells(self.cells if cells is None else cells)
        if not self._weighs_each_cell:
            return cells
        if digest(cells.obs.index) != getattr(self.scvi_model, _SAVED, {}).get("barcodes"):
            raise ValueError(
                'With modality_weights="cell" a model serves only the cells that cellpipes built it on, in '
                'the same order. Validate with train_size=, or use modality_weights="universal".'
            )
        return cells.assign(**{POSITION: np.arange(len(cells))})

    def _keys_in(self, cells: Cells) -> dict[str, str]:
        return self._inputs.keys_in(cells, self._may_lack_modalities)

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        """Refuse to learn from the zeros of cells that lack a modality."""
        if lacking := int((~cells.present[keys["rna"]]).sum()):
            raise ValueError(
                f"{lacking} cells lack {keys['rna']!r}, which {type(self).__name__} needs. "
                f"Use cells.subset(cells.present[{keys['rna']!r}]), or MULTIVI."
            )

    def _training_options(self, n_cells: int, options: dict[str, Any]) -> dict[str, Any]:
        return options

    @contextlib.contextmanager
    def _replacing(self, factory: str, product: Any) -> Iterator[None]:
        """Make one of the model's factories give `product`, where scvi-tools has no argument for it."""
        setattr(self.scvi_model, factory, lambda *_, **__: product)
        try:
            yield
        finally:
            delattr(self.scvi_model, factory)


def _find_untrained(cells: Cells, untrained: Mapping[str, list[Any]]) -> str | None:
    for key, labels in untrained.items():
        absent = absent_labels(cells, key, labels) if labels else []
        if found := [label for label in labels if label not in absent]:
            return f"The model does not know the {key!r} labels {found[:10]}: none of its own cells has them."
    return None


def _as_list(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def _seed() -> int:
    """Give a seed that all ranks share."""
    return int(scvi.settings.seed or 0)
