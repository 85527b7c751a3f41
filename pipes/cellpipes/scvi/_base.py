"""What all models share: their cells, inference, saving and loading."""

import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import scvi
import torch
from anndata import AnnData
from mudata import MuData
from scvi.model.base import BaseModelClass

from cellpipes import Batches, Cells
from cellpipes.scvi import _building, _internals, _sample, _saved, _stand_ins
from cellpipes.scvi._columns import barcodes_of, digest, find_untrained
from cellpipes.scvi._inputs import POSITION, Missing, ModelInputs, require_cells
from cellpipes.scvi._saved import NOTES, Notes


def shared_seed() -> int:
    """Return a seed that all ranks share."""
    return int(scvi.settings.seed or 0)


class Model:
    """A scvi-tools model and the cells that it reads.

    It is no subclass, since scvi-tools' own methods look for the cells in an AnnData.
    """

    # scvi-tools' class, and the name of its method that registers data.
    _native: ClassVar[type[BaseModelClass]]
    _setup: ClassVar[str] = "setup_anndata"

    scvi_model: BaseModelClass
    cells: Cells | None
    _inputs: ModelInputs

    def _build(self, cells: Cells, inputs: ModelInputs, sample_size: int, options: Mapping[str, Any]) -> None:
        sample = self._take_sample(cells, inputs, sample_size, {})
        self._adopt(_building.build(self._native, self._setup, sample, inputs, options))
        setattr(self.scvi_model, NOTES, _saved.notes_on(cells, inputs, options))
        if self._weighs_each_cell:
            _internals.weigh_each_cell(self.scvi_model, len(cells))
            self._notes["barcodes"] = digest(barcodes_of(cells))

    def _take_sample(
        self, cells: Cells, inputs: ModelInputs, size: int, arguments: Mapping[str, Any]
    ) -> AnnData | MuData:
        """Make `cells` the model's own, and return a sample for a setup with these `arguments`."""
        self.cells, self._inputs = cells, inputs
        keys = self._keys_in(cells)
        self._check_presence(cells, keys)
        return _sample.sample(cells, inputs, keys, size, shared_seed(), arguments)

    def _adopt(self, scvi_model: BaseModelClass) -> None:
        _stand_ins.remove_counts(scvi_model.adata)
        self.scvi_model = scvi_model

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
        missing
            `"zero"` fills features that the cells lack with zeros, and warns with their share. The default
            is `"error"`, or what `load_query_data` was given.
        device
            Where to make the batches. Sparse rows go to a GPU, and are densified there.
        """
        cells = self._resolve(cells)
        if problem := find_untrained(cells, self._notes.get("untrained", {})):
            raise ValueError(
                f"{problem} Its weights for them are untrained. Train on such cells too, leave them out "
                "with .subset(), or map them to known labels with .assign()."
            )
        pipe = self._inputs.pipe(self._inputs.encode(cells).batch(batch_size), self._keys_in(cells), missing)
        return pipe(None if device is None else torch.device(device))

    def get_latent_representation(
        self,
        cells: Cells | None = None,
        *,
        batch_size: int = 256,
        missing: Missing | None = None,
        **options: Any,
    ) -> Any:
        """Return the latent representation as an array in the order of `cells.obs`.

        The arguments are those of `batches`, and scvi-tools' `give_mean`, `return_dist` and `modality`.
        """
        return self._apply("get_latent_representation", cells, batch_size, missing, options)

    def get_elbo(
        self, cells: Cells | None = None, *, batch_size: int = 256, missing: Missing | None = None
    ) -> float:
        """Return the mean evidence lower bound of a cell, where higher is better. See `batches`."""
        return float(self._apply("get_elbo", cells, batch_size, missing, {}))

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
        scvi_model, model._inputs = _saved.load(cls._native, cls._setup, path, options)
        model._adopt(scvi_model)
        model.cells = None if cells is None else require_cells(cells)
        return model

    def _apply(
        self,
        method: str,
        cells: Cells | None,
        batch_size: int,
        missing: Missing | None,
        options: Mapping[str, Any],
    ) -> Any:
        """Call a method of scvi-tools on these cells, whose batches are made on the model's device."""
        if options.keys() & {"adata", "indices", "n_samples_overall"}:
            raise TypeError("Choose the cells by passing Cells, such as cells.subset(indices).")
        batches = self.batches(cells, batch_size=batch_size, missing=missing, device=self.scvi_model.device)
        function = getattr(self.scvi_model, method)
        # Some have no `dataloader`, and those that have one ignore `transform_batch` beside it.
        if "dataloader" in inspect.signature(function).parameters and "transform_batch" not in options:
            return function(dataloader=batches, **options)
        with _internals.reading(self.scvi_model, batches):
            return function(**options)

    @property
    def _weighs_each_cell(self) -> bool:
        return _internals.options_of(self.scvi_model).get("modality_weights") == "cell"

    @property
    def _notes(self) -> Notes:
        notes: Notes = vars(self.scvi_model).setdefault(NOTES, {})
        return notes

    @property
    def _may_lack(self) -> Collection[str]:
        """The modalities for which cells need no matrix."""
        return ()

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
        return self._inputs.keys_in(cells, self._may_lack)

    def _check_presence(self, cells: Cells, keys: Mapping[str, str]) -> None:
        """Refuse to learn from the zeros of cells that lack a modality."""
        key = next(iter(keys.values()))
        if lacking := int((~cells.present[key]).sum()):
            raise ValueError(
                f"{lacking} cells lack {key!r}, which {type(self).__name__} needs. "
                f"Use cells.subset(cells.present[{key!r}]), or MULTIVI."
            )
