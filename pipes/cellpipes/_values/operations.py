"""What `select`, `normalize`, `log1p`, `binarize` and `densify` do to a matrix, as plain descriptions."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from cellpipes._types import Array


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class PerFeature:
    """An array with an entry for each feature, copied once to each device that needs it."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._copies: dict[torch.device, torch.Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerFeature, (self.values,)

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            with torch.inference_mode(False):
                tensor = torch.from_numpy(self.values)
                dtype = widest_float(device) if tensor.is_floating_point() else tensor.dtype
                self._copies[device] = tensor.to(device, dtype)
        return self._copies[device]


@dataclass(frozen=True)
class Normalize:
    target_sum: float


@dataclass(frozen=True)
class Log1p:
    pass


@dataclass(frozen=True)
class Binarize:
    pass


@dataclass(frozen=True)
class Densify:
    dtype: torch.dtype
    # Leave the type of a matrix that is dense already.
    only_sparse: bool = False


class Select:
    """New column `i` is the old column `sources[i]`, or zeros where that is -1.

    `width` is the width that it was built for, if that was known, and `label` names its stage in errors.
    """

    def __init__(self, sources: Array, width: int | None, label: str) -> None:
        self.sources, self.width, self.label = PerFeature(sources), width, label
        self.fills_zeros = bool((sources < 0).any())
        self._highest = int(sources.max())
        self._numbers: dict[int, PerFeature] = {}

    def __len__(self) -> int:
        return len(self.sources.values)

    def check(self, width: int) -> None:
        require_width(width, self.width, self.label)
        if self._highest >= width:
            raise IndexError(f"Feature {self._highest} is out of range for {width} features.")

    def numbers(self, width: int) -> PerFeature:
        """Return each old column's new number, or -1 if it is dropped."""
        if width not in self._numbers:
            self.check(width)
            self._numbers[width] = PerFeature(new_numbers(self.sources.values, width))
        return self._numbers[width]


Operation: TypeAlias = Normalize | Log1p | Binarize | Select | Densify


def new_numbers(sources: Array, width: int) -> Array:
    """Turn each new column's old number into each old column's new number. -1 stands for none."""
    found = np.flatnonzero(sources >= 0)
    numbers = np.full(width, -1, np.int32)
    numbers[sources[found]] = found
    return numbers


def require_width(found: int, expected: int | None, label: str) -> None:
    if expected not in (None, found):
        raise ValueError(
            f".{label} was built for {expected} features, but the batch has {found}. "
            "Put it before any .map() that changes the features."
        )
