"""The one way in which kernels are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def kernel(function: F) -> F:
    """Compile `function` on first use, without the GIL, and keep the machine code on disk."""
    try:
        return cast(F, numba.njit(function, nogil=True, cache=True, error_model="numpy"))
    except RuntimeError:  # A read-only installation with no writable cache folder.
        return cast(F, numba.njit(function, nogil=True, error_model="numpy"))
