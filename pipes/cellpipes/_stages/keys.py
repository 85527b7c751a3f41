"""Find a stage's input in a batch of any make."""

from collections.abc import Mapping
from typing import Any

import torch

from cellpipes._imports import scipy
from cellpipes._values.csr import CSR
from cellpipes._values.tensors import tensor_if_array


def require_mapping(batch: object, stage: str) -> None:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f".{stage}() needs batches with keys, but got a {type(batch).__name__}. Map it to a dict."
        )


def value_at(batch: Any, key: str, stage: str) -> Any:
    require_mapping(batch, stage)
    if key not in batch:
        raise KeyError(f".{stage}() found no {key!r} in the batch, whose keys are {list(batch)}.")
    return batch[key]


def matrix_at(batch: Any, key: str, stage: str) -> CSR | torch.Tensor:
    value = value_at(batch, key, stage)
    if isinstance(value, CSR):
        return value
    value = tensor_if_array(value)
    if scipy.sparse.issparse(value) or (isinstance(value, torch.Tensor) and value.layout != torch.strided):
        return CSR(value)
    if not isinstance(value, torch.Tensor) or value.ndim != 2:
        raise TypeError(f".{stage}() needs a matrix of cells by features, which the batch's {key!r} is not.")
    return value
