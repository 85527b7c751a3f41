"""Sizes as people read them, and the most that fits in memory."""

import os

from cellpipes._runtime import cgroups


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def memory_limit() -> int:
    """Return the bytes that the machine has, or that this process's container or job may use of them."""
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(limit.most for limit in cgroups.memory_limits())])


PHYSICAL_MEMORY = memory_limit()


def require_batch_fits(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse a batch that could never fit. Allocating it may succeed, and filling it then kills the job."""
    if n_bytes > PHYSICAL_MEMORY:
        raise ValueError(
            f"{what} would take {format_bytes(n_bytes)} in each batch, and this process may use "
            f"{format_bytes(PHYSICAL_MEMORY)} of memory. {remedy}"
        )
