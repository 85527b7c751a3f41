"""Sizes as people read them, and the most that fits in memory."""

from cellpipes._runtime.machine import memory_limit


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


PHYSICAL_MEMORY = memory_limit()


def require_batch_fits(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse a batch that could never fit. Allocating it may succeed, and filling it then kills the job."""
    if n_bytes > PHYSICAL_MEMORY:
        raise ValueError(
            f"{what} would take {format_bytes(n_bytes)} in each batch, and this process may use "
            f"{format_bytes(PHYSICAL_MEMORY)} of memory. {remedy}"
        )
