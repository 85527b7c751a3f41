"""What is known of a matrix's values, and the errors for results that a type cannot hold.

An operation is proved safe from the range of its input where that is possible. Checking the values themselves
costs a pass over them, and on a device it makes the host wait.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from numba.extending import overload

from cellpipes._kernels.jit import LOOP_OPTIONS, loop
from cellpipes._types import Array

_EXPONENT_BITS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000}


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


def require_room(values: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Refuse a cast that would wrap around or overflow. On a device this waits, unless no value could."""
    if can_always_cast(values.dtype, dtype) or not values.numel():
        return
    if not dtype.is_floating_point:
        # torch cannot compare the wide unsigned types.
        values = values if values.dtype.is_signed or values.dtype.itemsize == 1 else values.double()
        values = torch.stack(values.detach().aminmax())
    checks = Checks(name)
    checks.cast(values, dtype)
    checks.finish()


def cast_into(bits: Array, values: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    """Cast a tensor on the host into an array of integers of the new type's size, if its values fit."""
    if not bits.size:
        return
    torch.from_numpy(bits).view(dtype).copy_(values)
    if can_always_cast(values.dtype, dtype):
        return
    # Looking for infinity in the narrow result is several times faster than the whole check.
    if dtype not in _EXPONENT_BITS or _has_all_bits(bits.reshape(-1), _EXPONENT_BITS[dtype]):
        require_room(values, dtype, name)


@loop
def _has_all_bits(values: Array, mask: int) -> bool:
    """Return whether an integer has all the bits of `mask`, as the exponent of NaN or infinity has."""
    bits, highest = values.dtype.type(mask), values.dtype.type(0)
    for k in range(values.size):
        highest = max(highest, values.dtype.type(values[k] & bits))
    return highest == bits  # type: ignore[no-any-return]


def _extremes(values: Array) -> tuple[float, float, float]:
    """Return the lowest, highest and least positive of 0, 1 and the finite values, in a kernel."""
    raise NotImplementedError


@overload(_extremes, jit_options=LOOP_OPTIONS, strict=False)  # type: ignore[untyped-decorator]
def _extremes_for(values: types.Array) -> Callable[[Array], tuple[Any, Any, Any]]:
    own: Any = np.dtype(str(values.dtype)).type

    def of_integers(values: Array) -> tuple[Any, Any, Any]:
        low, high = own(0), own(1)
        for k in range(values.size):
            low, high = min(low, values[k]), max(high, values[k])
        return np.float64(low), np.float64(high), 1.0

    if not isinstance(values.dtype, types.Float):
        return of_integers
    whole: Any = np.int32 if own is np.float32 else np.int64
    zero, one, infinity = (own(each).view(whole) for each in (0, 1, np.inf))
    all_but_sign = whole(np.iinfo(whole).max)

    def of_floats(values: Array) -> tuple[Any, Any, Any]:
        # A float's bits are ordered as its size is, and the compiler vectorises only comparisons of integers.
        low, high, least = zero, one, one
        for k in range(values.size):
            bits = own(values[k]).view(whole)
            size = whole(bits & all_but_sign)
            size = size if size < infinity else zero
            low, high = max(low, size if bits < zero else zero), max(high, size if bits > zero else zero)
            least = min(least, bits if bits > zero else one)
        return -whole(low).view(own), whole(high).view(own), whole(least).view(own)

    return of_floats


@loop
def widen_range(values: Array, found: Array) -> None:
    """Make `found`, the lowest, the highest and the least positive value, cover the finite `values` too."""
    low, high, least = _extremes(values)
    found[0], found[1], found[2] = min(found[0], low), max(found[1], high), min(found[2], least)
