"""What the three models share: training, inference, saving and loading."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import scvi
import torch
from scvi.model._utils import get_max_epochs_heuristic
from scvi.model.base import BaseModelClass

from cellpipes import Batches, Cells
from cellpipes.lightning import DataModule
from cellpipes.scvi import _building, _stand_ins, _training
from cellpipes.scvi._building import SAVED, Names
from cellpipes.scvi._columns import absent_labels, barcode_digest, find_untrained
from cellpipes.scvi._inputs import POSITION, Missing, ModelInputs, require_cells


class Model:
    """A scvi-tools model and the cells that it reads.

    It is no subclass, since scvi-tools' own methods would quietly work on the sample alone.
    """

    # scvi-tools' class, and the name of its method that registers data.
    _native: ClassVar[type[BaseModelClass]]
    _setup: ClassVar[str]
    _may_lack_modalities: ClassVar[bool] = False

    scvi_model: BaseModelClass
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
        self._inputs = inputs = _building.choose_inputs(
            cells, matrices, batch_key, labels_key, categorical, continuous, options
        )
        self._check_presence(cells, self._keys_in(cells))
        sample = _stand_ins.sample(cells, inputs, sample_size, _training.shared_seed())
        self.scvi_model = _building.build(self._native, self._setup, sample, inputs, options)
        setattr(self.scvi_model, SAVED, _building.notes_to_save(cells, inputs, options))
        if self._weighs_each_cell:
            module = self.scvi_model.module
            module.n_obs = len(cells)
            module.mod_weights = torch.nn.Parameter(torch.ones(len(cells), module.mod_weights.shape[1]))
            getattr(self.scvi_model, SAVED)["barcodes"] = barcode_digest(cells)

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
        _training.check_options(validation, train_size, options)
        training = cells = self._resolve(None)
        if validation is None:
            training, validation = _training.split(cells, train_size)
        else:
            validation = self._resolve(validation)
        defaults = _training.defaults_of(self._native)
        size = options.get("batch_size", defaults["batch_size"]) or scvi.settings.batch_size

        def pipe(part: Cells, cut: Callable[[Cells], Batches]) -> Batches:
            keys = self._keys_in(part)
            self._check_presence(part, keys)
            return self._inputs.pipe(part, cut, keys)

        fewest = _training.fewest_in_a_batch(size)
        data: Any = DataModule(
            pipe(training, lambda part: order(part).batch(size, min_size=fewest)),
            None if validation is None else pipe(validation, lambda part: part.batch(size)),
            workers=workers,
        )
        untrained = {key: absent_labels(cells, key, labels) for key, labels in self._untrained.items()}
        if validation is not None and (problem := find_untrained(validation, untrained)):
            warnings.warn(
                f"{problem} So the validation metrics, and early stopping, rest on untrained weights. "
                "Split with stratify= in place of by=.",
                stacklevel=2,
            )
        data.n_train, data.n_val = len(training), 0 if validation is None else len(validation)
        options = _training.validation_options(validation is not None, defaults) | options
        if max_epochs is None:
            max_epochs = defaults["max_epochs"] or get_max_epochs_heuristic(len(cells))
        with self._replacing("_data_splitter_cls", data):
            self.scvi_model.train(max_epochs=max_epochs, **self._training_options(len(cells), options))
        self._untrained.update(untrained)

    def batches(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing = "error"
    ) -> Batches:
        """Return batches in cell order, for the `dataloader` argument of scvi-tools' methods.

        Parameters
        ----------
        cells
            By default the model's own. Features and labels are matched by name.
        missing
            `"zero"` fills features that the cells lack with zeros, and warns with their share.
        """
        cells = self._resolve(cells)
        if problem := find_untrained(cells, self._untrained):
            raise ValueError(
                f"{problem} Its weights for them are untrained. Train on such cells too, leave them out "
                "with .subset(), or map them to known labels with .assign()."
            )
        return self._inputs.pipe(cells, lambda part: part.batch(batch_size), self._keys_in(cells), missing)

    def get_latent_representation(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing = "error", **options: Any
    ) -> Any:
        """Return the latent representation as an array in the order of `cells.obs`.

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
        """Return the mean evidence lower bound of a cell, where higher is better. See `batches`."""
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
        model = cls.__new__(cls)
        model.scvi_model, model._inputs = _building.load(cls._native, cls._setup, path, options)
        model.cells = None if cells is None else require_cells(cells)
        return model

    @property
    def _weighs_each_cell(self) -> bool:
        return getattr(self.scvi_model.module, "modality_weights", None) == "cell"

    @property
    def _untrained(self) -> dict[str, list[object]]:
        """By column, the labels that the model has weights for, but has had no cells of."""
        untrained: dict[str, list[object]] = getattr(self.scvi_model, SAVED, {}).get("untrained", {})
        return untrained

    def _resolve(self, cells: Cells | None) -> Cells:
        if cells is None and self.cells is None:
            raise ValueError("This model was loaded without cells. Pass them here, or to load().")
        cells = require_cells(self.cells if cells is None else cells)
        if not self._weighs_each_cell:
            return cells
        if barcode_digest(cells) != getattr(self.scvi_model, SAVED, {}).get("barcodes"):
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
    def _replacing(self, factory: str, product: object) -> Iterator[None]:
        """Make one of the model's factories give `product`, where scvi-tools has no argument for it."""
        setattr(self.scvi_model, factory, lambda *_, **__: product)
        try:
            yield
        finally:
            delattr(self.scvi_model, factory)
