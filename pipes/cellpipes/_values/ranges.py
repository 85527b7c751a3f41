"""What is known of a matrix's values, and the errors for results that a type cannot hold.

An operation is proved safe from the range of its input where that is possible. Checking the values themselves
costs a pass over them, and on a device it makes the host wait.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from cellpipes._kernels.arithmetic import widen_range
from cellpipes._types import Array


class ValueRange(NamedTuple):
    """Bounds on zero and the finite values. NaN and infinity in the input are not faults."""

    low: float
    high: float
    # No positive value is below this.
    least: float = 0.0
    # The same for the totals that the batch gives to `normalize`. It is 0 if one may be negative.
    least_total: float = 0.0

    @classmethod
    def of_type(cls, dtype: torch.dtype) -> "ValueRange":
        if dtype.is_floating_point or dtype.is_complex:
            return cls(torch.finfo(dtype).min, torch.finfo(dtype).max)
        return cls(0, 1, 1) if dtype == torch.bool else cls(torch.iinfo(dtype).min, torch.iinfo(dtype).max, 1)

    @classmethod
    def of(cls, values: Array) -> "ValueRange":
        return cls.found_by(lambda found: widen_range(values.reshape(-1), found))

    @classmethod
    def found_by(cls, widen: Callable[[Array], None]) -> "ValueRange":
        """Return what a kernel finds, rounded outwards so that most batches can share one proof."""
        widen(found := np.array([0.0, 0.0, 1.0]))
        low, high, least = found.tolist()
        return cls(-_rounded_up(-low), _rounded_up(high), 2.0 ** (math.frexp(least)[1] - 1))

    def with_totals(self, columns: Iterable[torch.Tensor]) -> "ValueRange":
        totals = [ValueRange.of(column.numpy(force=True)) for column in columns]
        return self._replace(
            least_total=min((0 if each.low < 0 else each.least for each in totals), default=0)
        )

    def union(self, other: "ValueRange") -> "ValueRange":
        return ValueRange(min(self.low, other.low), max(self.high, other.high), min(self.least, other.least))

    def times(self, most: float, least: float = 0.0) -> "ValueRange":
        """Return the range after multiplying by factors that are zero, or from `least` to `most`."""
        return self._replace(low=self.low * most, high=self.high * most, least=self.least * least)

    def fits(self, dtype: torch.dtype) -> bool:
        room = ValueRange.of_type(dtype)
        return dtype == torch.bool or (room.low <= self.low and self.high <= room.high)


def _rounded_up(value: float) -> float:
    fraction, exponent = math.frexp(value)
    return math.ceil(fraction * 32) / 32 * 2.0 * 2.0 ** (exponent - 1)


def stage_name(label: str) -> str:
    return label.partition("(")[0]


class Checks:
    """Gathers the faults of several operations on a device, so that the host waits only once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._found: list[tuple[torch.Tensor, torch.Tensor, type[Exception], str]] = []

    def refuse(self, is_bad: torch.Tensor, values: torch.Tensor, error: type[Exception], text: str) -> None:
        """Note a fault wherever `is_bad`. The `{}` in `text` stands for the first such of the `values`."""
        if not is_bad.is_meta:
            self._found.append((is_bad, values.detach(), error, text))

    def overflow(
        self, before: torch.Tensor, after: torch.Tensor, label: str, among: torch.Tensor | bool = True
    ) -> None:
        text = (
            f"holds {{}}, for which the result of .{stage_name(label)}() is too large for {after.dtype}. "
            "Densify to a wider dtype before that stage."
        )
        self.refuse(before.isfinite() & ~after.isfinite() & among, before, OverflowError, text)

    def cast(self, values: torch.Tensor, dtype: torch.dtype) -> None:
        """Refuse a cast that would wrap around or overflow."""
        if can_always_cast(values.dtype, dtype):
            return
        room = ValueRange.of_type(dtype)
        if dtype.is_floating_point:
            # The types of one byte have no `isfinite`, and some of them clip.
            is_lost = values.abs() > room.high if dtype.itemsize == 1 else ~values.to(dtype).isfinite()
            is_bad = values.isfinite() & is_lost
        elif values.is_floating_point():
            whole = values.to(torch.promote_types(values.dtype, torch.float32)).trunc()
            is_bad = ~((whole >= float(room.low)) & (whole < float(room.high + 1)))
        else:
            own = ValueRange.of_type(values.dtype)
            is_bad = (values < max(room.low, own.low)) | (values > min(room.high, own.high))
        self.refuse(
            is_bad, values, OverflowError, f"holds {{}}, which {dtype} cannot. Densify to a wider dtype."
        )

    def finish(self) -> None:
        """Raise the first fault, if there is one."""
        failed = torch.stack([is_bad.any() for is_bad, *_ in self._found]).tolist() if self._found else []
        if any(failed):
            is_bad, values, error, text = self._found[failed.index(True)]
            value = values.expand_as(is_bad)[is_bad][0].item()
            raise error(f"{self._name} {text.replace('{}', f'{value:.7g}' if value % 1 else str(value), 1)}")


def can_always_cast(source: torch.dtype, target: torch.dtype) -> bool:
    if source == target or source.is_complex or target.is_complex or target == torch.bool:
        return True
    keeps_nan = target.is_floating_point or not source.is_floating_point
    return keeps_nan and ValueRange.of_type(source).fits(target)
