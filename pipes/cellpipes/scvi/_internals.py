"""Every use of what scvi-tools and Lightning do not document, apart from the layout of a saved model.

Each function raises if a name or a layout that it relies on has changed, since the model would otherwise be
wrong in silence.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import scvi
import torch
from lightning.pytorch import LightningDataModule, Trainer
from scvi.model._utils import get_max_epochs_heuristic
from scvi.model.base import BaseModelClass
from scvi.nn import FCLayers

from cellpipes import Batches

# What scvi-tools estimates from each batch's cells. The batch is their last axis.
_LIBRARY_PRIORS = ("library_log_means", "library_log_vars")
_PROTEIN_PRIORS = ("background_pro_alpha", "background_pro_log_beta")
# A change of layout shows in any label, so a few are enough to check it.
_MOST_LABELS_TO_TRY = 8


def _changed(what: str) -> RuntimeError:
    return RuntimeError(
        f"cellpipes.scvi cannot work with scvi-tools {scvi.__version__}, which has changed {what}. "
        "Install a version that cellpipes supports, with `pip install '.[scvi]'` in the cellpipes folder."
    )


def _replace(owner: object, name: str, value: object) -> None:
    if not hasattr(owner, name):
        raise _changed(f"{type(owner).__name__}.{name}")
    setattr(owner, name, value)


@contextlib.contextmanager
def _giving(model: BaseModelClass, factory: str, product: object) -> Iterator[None]:
    """Make one of the model's factories give `product`, where scvi-tools has no argument for it."""
    _replace(model, factory, lambda *_, **__: product)
    try:
        yield
    finally:
        delattr(model, factory)


@contextlib.contextmanager
def reading(model: BaseModelClass, batches: Batches) -> Iterator[None]:
    """Make the model's methods read `batches`. TOTALVI would first check the counts of its own `adata`."""
    with _giving(model, "_make_data_loader", batches), _giving(model, "_validate_anndata", model.adata):
        yield


def training_on(model: BaseModelClass, data: LightningDataModule) -> contextlib.AbstractContextManager[None]:
    return _giving(model, "_data_splitter_cls", data)


def default_epochs(n_cells: int) -> int:
    return int(get_max_epochs_heuristic(n_cells))


def step_in_epoch(trainer: Trainer) -> int:
    """Return the number of the batch that is about to be trained or validated on."""
    loop = trainer.fit_loop.epoch_loop
    return (loop if trainer.training else loop.val_loop).batch_progress.current.ready


def options_of(model: BaseModelClass) -> dict[str, Any]:
    """Return the arguments with which a model was built, apart from its data."""
    options = dict(model.init_params_["non_kwargs"])
    for more in model.init_params_["kwargs"].values():
        options |= more
    return options


def weigh_each_cell(model: BaseModelClass, n_cells: int) -> None:
    """Give MULTIVI weights for all the cells, in place of those for the sample that it was built on."""
    weights = torch.nn.Parameter(torch.ones(n_cells, model.module.mod_weights.shape[1]))
    _replace(model.module, "mod_weights", weights)
    _replace(model.module, "n_obs", n_cells)


def n_weighted_cells(saved: Mapping[str, Any]) -> int | None:
    """Return the number of cells that have weights of their own in a saved MULTIVI, if any have."""
    if saved["attr_dict"]["init_params_"]["non_kwargs"].get("modality_weights") != "cell":
        return None
    return len(saved["model_state_dict"]["mod_weights"])


def complete_protein_masks(model: BaseModelClass, reference: BaseModelClass | None = None) -> None:
    """Give each of TOTALVI's batches a mask of its proteins. It has none for those that the sample lacks."""
    known = {} if reference is None else reference.module.protein_batch_mask or {}
    if not (known or model.module.protein_batch_mask):
        return
    measured = np.ones(model.summary_stats.n_proteins, bool)
    sampled = np.unique(model.adata_manager.get_from_registry("batch"))
    masks = {str(code): known.get(str(code), measured) for code in range(model.summary_stats.n_batch)}
    masks |= model.module.protein_batch_mask or dict.fromkeys(map(str, sampled), measured)
    model.module.protein_batch_mask = masks
    model.registry_["field_registries"]["proteins"]["state_registry"]["protein_batch_mask"] = masks


def start_from(scanvi: BaseModelClass, source: BaseModelClass) -> None:
    """Give a SCANVI all the weights of an SCVI. It has more of its own."""
    if lost := scanvi.module.load_state_dict(source.module.state_dict(), strict=False).unexpected_keys:
        raise _changed(f"SCANVI's name for SCVI's {lost[0]}")
    _replace(scanvi, "was_pretrained", True)


def classify(
    scanvi: BaseModelClass, batch: Mapping[str, torch.Tensor], use_posterior_mean: bool
) -> torch.Tensor:
    """Return each cell's probability of each class."""
    scores: torch.Tensor = scanvi.module.classify(
        batch["X"],
        batch_index=batch["batch"],
        cont_covs=batch.get("extra_continuous_covs"),
        cat_covs=batch.get("extra_categorical_covs"),
        use_posterior_mean=use_posterior_mean,
    )
    return scores.softmax(dim=1) if scanvi.module.classifier.logits else scores


@torch.no_grad()
def estimate_priors(model: BaseModelClass, batches: list[int], *, has_proteins: bool) -> None:
    """Take from a query the priors of batches that the reference knew by name alone, as after a split."""
    state, options = model.module.state_dict(), options_of(model)
    learns_sizes = not options.get("use_observed_lib_size", True)
    names = _PROTEIN_PRIORS * has_proteins + _LIBRARY_PRIORS * learns_sizes
    if lost := [name for name in names if name not in state]:
        raise _changed(f"the prior {lost[0]}")
    if by_batch := [name for name in names if state[name].ndim == 2]:
        estimates = type(model)(model.adata, **options).module.state_dict()
        for name in by_batch:
            state[name][:, batches] = estimates[name][:, batches].to(state[name])


@torch.no_grad()
def realign_covariates(reference: BaseModelClass, query: BaseModelClass) -> None:
    """Give each of the reference's labels its own weights back.

    A layer's last inputs are one block of columns for each categorical covariate. scvi-tools appends all new
    columns after the last block, so a new batch would take another covariate's weights, and shift the rest.
    """
    pairs = list(zip(reference.module.modules(), query.module.modules(), strict=True))
    widened = {
        new: old
        for old, new in pairs
        if isinstance(old, torch.nn.Linear) and old.in_features != new.in_features
    }
    for old, new in pairs:
        if not isinstance(old, FCLayers) or old.n_cat_list == new.n_cat_list:
            continue
        for layer in new.modules():
            if layer in widened:
                _realign(widened.pop(layer).weight, layer.weight, old.n_cat_list, new.n_cat_list)
        if not torch.allclose(_response(old, old.n_cat_list), _response(new, old.n_cat_list), atol=1e-4):
            raise _changed("the order of a layer's covariates")
    if widened:
        raise _changed("the layers that take covariates")


def _realign(old: torch.Tensor, new: torch.Tensor, old_sizes: list[int], new_sizes: list[int]) -> None:
    start = old.shape[1] - sum(old_sizes)
    kept = old[:, start:].to(new).split(old_sizes, dim=1)
    growth = [after - before for before, after in zip(old_sizes, new_sizes, strict=True)]
    added = new[:, old.shape[1] :].split(growth, dim=1)
    for known, fresh in zip(kept, added, strict=True):
        if not known.shape[1]:
            fresh[:, :1] = 0  # An only label had no column, so it must go on adding nothing.
    new[:, start:] = torch.cat([block for pair in zip(kept, added, strict=True) for block in pair], dim=1)


def _response(layers: FCLayers, sizes: list[int]) -> torch.Tensor:
    """Return what the layers make of empty cells with the reference's labels, of which there are `sizes`."""
    # A copy, so that the model keeps its mode. In float64, the place of a column changes no result.
    layers = copy.deepcopy(layers).to("cpu", torch.float64).eval()
    first = next(layer for layer in layers.modules() if isinstance(layer, torch.nn.Linear))
    rows = torch.arange(min(max(*sizes, 1), _MOST_LABELS_TO_TRY))[:, None]
    values = first.weight.new_zeros(len(rows), first.in_features - sum(layers.n_cat_list))
    response: torch.Tensor = layers(values, *(rows % max(size, 1) for size in sizes))
    return response
