"""Arithmetic on one row's values, in place, as loops that the compiler vectorises."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from cellpipes._kernels.jit import LOOP_OPTIONS, inner_loop, loop
from cellpipes._types import Array

# A float32 holds factors up to this, and down to its inverse, with all its digits.
LARGEST_FACTOR = 1e30
# A float64 holds the product of this many counts of up to 65,000.
_FACTORS_IN_PRODUCT = 64


def _total(values: Array) -> float:
    total = 0.0
    for k in range(values.size):
        total += values[k]
    return total


# In float64 the order of the additions cannot change a sum of counts.
total = inner_loop(_total, fastmath={"reassoc"})


@inner_loop
def exceeds(values: Array, limit: float) -> bool:
    """Return whether a value is NaN, or further from zero than `limit`, which the values' type must hold."""
    high, found = values.dtype.type(limit), False
    for k in range(values.size):
        found |= not abs(values[k]) <= high
    return found


@loop
def has_all_bits(values: Array, mask: int) -> bool:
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


@inner_loop
def copy_scaled(source: Array, target: Array, factor: float) -> None:
    """Copy and multiply in the target's type, which must hold the factor."""
    rounded = target.dtype.type(factor)
    for k in range(source.size):
        target[k] = target.dtype.type(source[k]) * rounded


@inner_loop
def scale(values: Array, factor: float) -> None:
    # Multiplying in the values' own type is twice as fast, if that type holds the factor well.
    rounded = np.float32(factor)
    if values.itemsize == 4 and 1 / LARGEST_FACTOR < abs(rounded) < LARGEST_FACTOR:
        for k in range(values.size):
            values[k] = values[k] * rounded
    else:
        for k in range(values.size):
            values[k] = values[k] * factor


@inner_loop
def scale_nonzeros(values: Array, factor: float) -> None:
    if factor < np.inf:
        scale(values, factor)
        return
    for k in range(values.size):
        if values[k] != 0:
            values[k] *= factor


@inner_loop
def multiply(values: Array, weights: Array) -> None:
    for k in range(values.size):
        values[k] *= weights[k]


@inner_loop
def multiply_sparse(columns: Array, values: Array, weights: Array) -> None:
    for k in range(values.size):
        values[k] *= weights[np.uint32(columns[k])]


@inner_loop
def standardize(values: Array, means: Array, factors: Array, limit: float, kept: Array) -> bool:
    """Return whether a value was NaN or infinite before it was clipped."""
    high, zero, is_unusual = values.dtype.type(limit), values.dtype.type(0), False
    for k in range(values.size):
        value = (values[k] - means[k]) * factors[k]
        is_unusual |= value - value != zero
        # Unlike min and max, these comparisons pass NaN on.
        value = high if value > high else value
        value = -high if value < -high else value
        values[k] = value if kept[k] else zero
    return is_unusual


def _total_of_logs(values: Array) -> float:
    """Return the sum of `log(1 + x)`. Logarithms of products spare nearly all the calls, and a copy."""
    total = 0.0
    for start in range(0, values.size, _FACTORS_IN_PRODUCT):
        block = values[start : start + _FACTORS_IN_PRODUCT]
        product, has_negative = 1.0, False
        for k in range(block.size):
            product *= 1.0 + block[k]
            has_negative |= block[k] < 0
        if product < np.inf and not has_negative:
            total += math.log(product)
        else:
            for k in range(block.size):
                total += math.log1p(np.float64(block[k]))
    return total


total_of_logs = inner_loop(_total_of_logs, fastmath={"reassoc"})


@inner_loop
def binarize(values: Array) -> bool:
    """Return whether a value was NaN or infinite."""
    is_unusual = False
    for k in range(values.size):
        is_unusual |= values[k] - values[k] != values.dtype.type(0)
        values[k] = values[k] != 0
    return is_unusual


def log1p(values: Array) -> None:
    """Take `log(1 + x)`, to within three units in the last place. Only kernels can call it."""
    raise NotImplementedError


@overload(log1p, jit_options={**LOOP_OPTIONS, "fastmath": {"contract"}}, strict=False)  # type: ignore[untyped-decorator]
def _log1p_for(values: types.Array) -> Callable[[Array], None]:
    """The C library's function takes one value at a time, and is several times slower than numpy's."""
    if not isinstance(values.dtype, types.Float):
        return lambda values: None  # A pass that takes logarithms works in floats.
    real: Any = np.dtype(str(values.dtype)).type
    whole: Any = np.int32 if real is np.float32 else np.int64
    fraction_bits = int(np.finfo(real).nmant)
    root_half = real(math.sqrt(0.5)).view(whole)
    # log(m) = 2 atanh(s) with s = (m - 1) / (m + 1). Here s squared is below 0.03: five bits for each term.
    terms = tuple(real(2 / (2 * n + 1)) for n in range(fraction_bits // 5, 0, -1))
    one, two, log_two = real(1), real(2), real(math.log(2))

    def take_logarithms(values: Array) -> None:
        for k in range(values.size):
            x = values[k]
            u = one + x
            # Write u as m times 2 to the exponent, with m between the roots of 1/2 and 2.
            exponent = whole(whole(real(u).view(whole) - root_half) >> fraction_bits)
            m = whole(real(u).view(whole) - whole(exponent << fraction_bits)).view(real)
            excess = x if exponent == 0 else m - one  # Adding 1 has rounded a small x.
            s = excess / (two + excess)
            series = real(0)
            for term in terms:
                series = (series + term) * (s * s)
            result = real(exponent) * log_two + (two * s + s * series)
            unusual = real(-np.inf) if u == 0 else x if u > 0 else real(np.nan)
            values[k] = result if (u > 0) & (u < real(np.inf)) else unusual

    return take_logarithms
