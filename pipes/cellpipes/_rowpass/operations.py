"""The operations out of which row stages are composed. Each says here all that the passes know of it."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from cellpipes._rowpass import instructions as codes
from cellpipes._types import Array
from cellpipes._values.ranges import ValueRange, can_always_cast

# A float32 holds factors and products up to this, with room for rounding.
_LARGEST = 1e37
# The most by which rounding can enlarge a value in one operation, even in bfloat16.
_ROUNDING = 1.01
# No row has more values than this.
_LONGEST_ROW = 2.0**32


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class PerFeature:
    """An array with an entry for each feature, copied once to each device that needs it."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._copies: dict[tuple[torch.device, torch.dtype | None], torch.Tensor] = {}

    def __reduce__(self) -> tuple[type["PerFeature"], tuple[Array]]:
        return PerFeature, (self.values,)

    @functools.cached_property
    def range(self) -> ValueRange:
        return ValueRange.of(self.values)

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


class Instruction(NamedTuple):
    """`instructions.py` says what each code does."""

    code: int
    target: float = 0.0
    # For SELECT: each new column's old number, or -1 for zeros.
    sources: Array | None = None
    # Both have rows with an entry for each column.
    weights: Array | None = None
    measured: Array | None = None
    per_cell: PerCell | None = None

    @property
    def kind(self) -> codes.Kind:
        return codes.KINDS[self.code]


class Operation(ABC):
    """Something that is done to each row.

    A `label` names the operation's stage in errors. One that takes a number for each cell has a `per_cell`.
    """

    @property
    def word(self) -> str:
        return type(self).__name__.lower()

    def dtype_after(self, dtype: torch.dtype, is_dense: bool) -> torch.dtype:
        return float_type(dtype)

    def check_width(self, width: int) -> None:  # noqa: B027
        """Refuse a matrix with other features than those that the operation was built for."""

    @abstractmethod
    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        """Return what the CPU and GPU kernels do for it."""

    @abstractmethod
    def range_after(self, before: ValueRange) -> ValueRange | None:
        """Return the range of the results, or None if some might be NaN, infinite or meaningless."""


def float_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


@dataclass(frozen=True)
class Elementwise(Operation):
    """Run one of the elementwise instructions, whose record has all the rest."""

    code: int
    label: str

    @property
    def kind(self) -> codes.Kind:
        return codes.KINDS[self.code]

    @property
    def word(self) -> str:
        return self.kind.word

    def of(self, values: torch.Tensor) -> torch.Tensor:
        assert self.kind.formula is not None
        dtype = self.dtype_after(values.dtype, True)
        return self.kind.formula(values.to(dtype)).to(dtype)

    def dtype_after(self, dtype: torch.dtype, is_dense: bool) -> torch.dtype:
        return float_type(dtype) if self.kind.makes_floats else dtype

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        return [Instruction(self.code)]

    def range_after(self, before: ValueRange) -> ValueRange | None:
        if before.low <= self.kind.undefined_up_to:
            return None
        ends = torch.tensor([*map(float, before[:3])], dtype=torch.float64, device="cpu")
        low, high, least = self.of(ends).tolist()
        return before._replace(low=min(low, high, 0), high=max(low, high, 0), least=least)


@dataclass(frozen=True)
class Normalize(Operation):
    """Scale each row so that its own sum, or else its number in `per_cell`, would become `target_sum`."""

    target_sum: float
    per_cell: PerCell | None = None
    label: str = "normalize"

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        if self.per_cell is None:
            total = Instruction(codes.SUM_DENSE if is_dense else codes.SUM, self.target_sum)
            return [total, Instruction(codes.SCALE)]
        total = Instruction(codes.GIVEN_TOTAL, self.target_sum, per_cell=self.per_cell)
        return [total, Instruction(codes.SCALE_NONZEROS)]

    def range_after(self, before: ValueRange) -> ValueRange | None:
        least_total = before.least if self.per_cell is None else before.least_total
        if self.target_sum > _LARGEST * least_total:
            return None
        if self.per_cell is not None:
            return before.times(max(self.target_sum / least_total, 1))
        least = before.least * self.target_sum / (_LONGEST_ROW * max(before.high, 1))
        return None if before.low < 0 else before._replace(high=self.target_sum, least=least)


@dataclass(frozen=True)
class Multiply(Operation):
    """Multiply each column by a finite weight that is not negative."""

    weights: PerFeature
    label: str

    def check_width(self, width: int) -> None:
        require_width(width, len(self.weights.values), self.label)

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        return [Instruction(codes.MULTIPLY, weights=self.weights.values[None])]

    def range_after(self, before: ValueRange) -> ValueRange | None:
        weights = self.weights.range
        return before.times(weights.high, weights.least) if weights.high < _LARGEST else None


@dataclass(frozen=True)
class DivideByGeometricMean(Operation):
    """Divide each row by `exp(mean(log1p(x)))`. `per_cell` counts the zeros that the mean leaves out."""

    per_cell: PerCell
    # The width for which those were counted, if there are any.
    width: int | None
    label: str

    @property
    def word(self) -> str:
        return "divide by geometric mean"

    def check_width(self, width: int) -> None:
        require_width(width, self.width, self.label)

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        return [Instruction(codes.LOG_MEAN, width, per_cell=self.per_cell), Instruction(codes.SCALE_NONZEROS)]

    def range_after(self, before: ValueRange) -> ValueRange | None:
        return None if before.low < 0 else before.times(1)


@dataclass(frozen=True)
class Standardize(Operation):
    """Make the matrix dense, and take `(x - means) * factors`, clipped to `limit` on both sides.

    `per_cell` picks a row of the mask `measured`, and the result is zero where that is False.
    """

    means: PerFeature
    factors: PerFeature
    limit: float
    measured: PerFeature
    per_cell: PerCell
    label: str

    def check_width(self, width: int) -> None:
        require_width(width, len(self.means.values), self.label)

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        weights = np.stack([self.means.values, self.factors.values])
        return [
            Instruction(codes.STANDARDIZE, self.limit, None, weights, self.measured.values, self.per_cell)
        ]

    def range_after(self, before: ValueRange) -> ValueRange | None:
        means, factor = self.means.range, self.factors.range.high
        distance = max(before.high - means.low, means.high - before.low)
        if max(distance, factor, distance * factor) > _LARGEST:
            return None
        # An infinite value is clipped too, so the limit can always be reached.
        reach = self.limit if self.limit < math.inf else distance * factor
        return before._replace(low=-reach, high=reach, least=0)


@dataclass(frozen=True)
class Densify(Operation):
    dtype: torch.dtype
    # Leave the type of a matrix that is dense already.
    only_sparse: bool = False

    def dtype_after(self, dtype: torch.dtype, is_dense: bool) -> torch.dtype:
        return dtype if is_dense and self.only_sparse else self.dtype

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        return []  # A pass densifies as it writes.

    def range_after(self, before: ValueRange) -> ValueRange:
        return before._replace(high=max(before.high, 1)) if self.dtype == torch.bool else before


class Select(Operation):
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

    def dtype_after(self, dtype: torch.dtype, is_dense: bool) -> torch.dtype:
        return dtype

    def instructions(self, width: int, is_dense: bool) -> list[Instruction]:
        return [Instruction(codes.SELECT, sources=self.sources.values)]

    def range_after(self, before: ValueRange) -> ValueRange:
        return before

    def check_width(self, width: int) -> None:
        require_width(width, self.width, self.label)
        if self._highest >= width:
            raise IndexError(f"Feature {self._highest} is out of range for {width} features.")

    def numbers(self, width: int) -> PerFeature:
        """Return each old column's new number, or -1 if it is dropped."""
        if width not in self._numbers:
            self.check_width(width)
            self._numbers[width] = PerFeature(new_numbers(self.sources.values, width))
        return self._numbers[width]


@functools.lru_cache(maxsize=1024)
def is_safe(
    operations: tuple[Operation, ...], dtype: torch.dtype, is_dense: bool, known: ValueRange | None = None
) -> bool:
    """Return whether no finite value of this type, within `known`, can give a result that must be refused."""
    values = known or ValueRange.of_type(dtype)
    for operation in operations:
        before, dtype = dtype, operation.dtype_after(dtype, is_dense)
        after = operation.range_after(values)
        # A range says nothing of NaN, which no integer holds.
        if after is None or (before.is_floating_point and not dtype.is_floating_point):
            return False
        only_moves = isinstance(operation, Select | Densify)
        if dtype.is_floating_point and not (only_moves and dtype == before):
            after = after.times(_ROUNDING, 1 / _ROUNDING)
        if not (after.fits(dtype) or (only_moves and can_always_cast(before, dtype))):
            return False
        values, is_dense = after, is_dense or isinstance(operation, Densify | Standardize)
    return True


def before_densify(operations: Iterable[Operation]) -> tuple[Operation, ...]:
    return tuple(itertools.takewhile(lambda operation: not isinstance(operation, Densify), operations))


def per_cell_sources(operations: Iterable[Operation]) -> list[PerCell]:
    return [source for operation in operations if (source := getattr(operation, "per_cell", None))]


def given_totals(operations: Iterable[Operation]) -> list[PerCell]:
    return per_cell_sources(each for each in operations if isinstance(each, Normalize))


def cell_numbers(
    operations: Iterable[Operation], batch: Mapping[str, object], n_rows: int, device: torch.device
) -> CellNumbers:
    """Return the numbers for each cell that these operations take from the batch."""
    return {source: source(batch, n_rows, device) for source in per_cell_sources(operations)}


def part_of(numbers: CellNumbers, cells: slice) -> CellNumbers:
    return {source: values[cells] for source, values in numbers.items()}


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
