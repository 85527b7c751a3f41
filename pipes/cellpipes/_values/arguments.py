"""Convert the lists, tensors and masks that users give as arguments."""

from __future__ import annotations

from typing import TypeGuard

import numpy as np
import torch

from cellpipes._imports import pd
from cellpipes._types import Array


def holds_tensors(values: object) -> bool:
    """Return whether this is a tensor or a list of them, which pandas would take for labels."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    return isinstance(first, torch.Tensor)


def as_array(values: object) -> Array:
    """Convert a tensor on any device, or any other sequence."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple) and holds_tensors(values):
        return np.array([as_array(value) for value in values])
    return np.asarray(values)


def is_mask(values: object) -> TypeGuard[pd.Series]:
    """Return whether this is a Series of bools. After a join or a reindex, pandas holds them as objects."""
    return isinstance(values, pd.Series) and (
        pd.api.types.is_bool_dtype(values)
        or (values.dtype == object and pd.api.types.infer_dtype(values) == "boolean")
    )


def mask_array(mask: pd.Series, of_what: str) -> Array:
    if missing := mask.isna().sum():
        raise ValueError(f"The mask has no value for {missing} of the {of_what}. Fill these in.")
    return np.asarray(mask.to_numpy(bool))
