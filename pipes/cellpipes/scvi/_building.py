"""Making a new scvi-tools model from a constructor's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from anndata import AnnData
from mudata import MuData
from scvi.model.base import BaseModelClass

from cellpipes import Cells
from cellpipes.scvi._columns import categories_of
from cellpipes.scvi._inputs import Modality, ModelInputs, require_cells

Names: TypeAlias = str | Sequence[str] | None


def default_key(cells: Cells, role: str) -> str:
    """Return the key of the only matrix, or else the modality's usual key."""
    return next(iter(cells.var)) if len(require_cells(cells).var) == 1 else role


def choose_inputs(
    cells: Cells,
    matrices: Mapping[str, tuple[str | None, Any]],
    batch_key: str | None,
    labels_key: str | None,
    categorical: Names,
    continuous: Names,
    options: Mapping[str, object],
) -> ModelInputs:
    """Check a model's arguments. `matrices` has each modality's key, or None, and its features."""
    require_cells(cells)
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
    return ModelInputs(modalities, batch_key, labels_key, categorical, continuous, categories)


def build(
    native: type[BaseModelClass],
    setup: str,
    sample: AnnData | MuData,
    inputs: ModelInputs,
    options: Mapping[str, object],
) -> BaseModelClass:
    """Register `sample` through the method that `setup` names, and return a model of it."""
    arguments: dict[str, object] = {} if inputs.labels_key is None else {"labels_key": inputs.labels_key}
    if inputs.has_unlabeled and inputs.labels_key is not None:
        arguments["unlabeled_category"] = inputs.categories[inputs.labels_key][-1]
    if setup == "setup_mudata":
        arguments["modalities"] = {f"{role}_layer": role for role in inputs.modalities}
    getattr(native, setup)(
        sample,
        batch_key=inputs.batch_key,
        categorical_covariate_keys=inputs.categorical_keys or None,
        continuous_covariate_keys=inputs.continuous_keys or None,
        **arguments,
    )
    return native(sample, **options)


def _as_list(names: Names) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)
