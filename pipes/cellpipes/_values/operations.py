"""The operations on a matrix out of which row stages are composed, as plain descriptions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Protocol, TypeAlias

import numpy as np
import torch

from cellpipes._types import Array


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class PerFeature:
    """An array with an entry for each feature, copied once to each device that needs it."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._copies: dict[tuple[torch.device, torch.dtype | None], torch.Tensor] = {}

    def __reduce__(self) -> tuple[type["PerFeature"], tuple[Array]]:
        return PerFeature, (self.values,)

    def on(self, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the array on `device`. By default floats have the widest type that it has."""
        if (device, dtype) not in self._copies:
            with torch.inference_mode(False):
                tensor = torch.from_numpy(self.values)
                own = widest_float(device) if tensor.is_floating_point() else tensor.dtype
                self._copies[device, dtype] = tensor.to(device, dtype or own)
        return self._copies[device, dtype]


class PerCell(Protocol):
    """Finds a number for each cell in a batch's other keys, without making the host wait for a device."""

    def __call__(self, batch: Mapping[str, object], n_rows: int, device: torch.device) -> torch.Tensor:
        """Return `n_rows` numbers on `device`, in its widest float."""


CellNumbers: TypeAlias = Mapping[PerCell, torch.Tensor]
NO_CELL_NUMBERS: CellNumbers = MappingProxyType({})


@dataclass(frozen=True)
class Normalize:
    """Scale each row so that its own sum, or else its number in `per_cell`, would become `target_sum`."""

    target_sum: float
    per_cell: PerCell | None = None


@dataclass(frozen=True)
class Multiply:
    """Multiply each column by a finite weight. `label` names the stage in errors."""

    weights: PerFeature
    label: str


@dataclass(frozen=True)
class DivideByGeometricMean:
    """Divide each row by `exp(mean(log1p(x)))`. `per_cell` counts the zeros that the mean leaves out."""

    per_cell: PerCell
    # The width for which those were counted, if there are any.
    width: int | None
    label: str


@dataclass(frozen=True)
class Standardize:
    """Make the matrix dense, and take `(x - means) * factors`, clipped to `limit` on both sides.

    `per_cell` picks a row of the mask `measured`, and the result is zero where that is False.
    """

    means: PerFeature
    factors: PerFeature
    limit: float
    measured: PerFeature
    per_cell: PerCell
    label: str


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


Operation: TypeAlias = (
    Normalize | Log1p | Binarize | Multiply | DivideByGeometricMean | Standardize | Select | Densify
)


def per_cell_sources(operations: Iterable[Operation]) -> list[PerCell]:
    return [
        operation.per_cell
        for operation in operations
        if isinstance(operation, Normalize | DivideByGeometricMean | Standardize) and operation.per_cell
    ]


def cell_numbers(
    operations: Iterable[Operation], batch: Mapping[str, object], n_rows: int, device: torch.device
) -> CellNumbers:
    """Return the numbers for each cell that these operations take from the batch."""
    return {source: source(batch, n_rows, device) for source in per_cell_sources(operations)}


def check_width(operation: Operation, width: int) -> None:
    """Refuse a matrix with other features than those that the operation was built for."""
    if isinstance(operation, Select):
        operation.check(width)
    elif isinstance(operation, Multiply):
        require_width(width, len(operation.weights.values), operation.label)
    elif isinstance(operation, Standardize):
        require_width(width, len(operation.means.values), operation.label)
    elif isinstance(operation, DivideByGeometricMean):
        require_width(width, operation.width, operation.label)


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
