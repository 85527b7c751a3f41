"""What a fork server does once, so that each of its forks need not."""

import anndata  # noqa: F401
from numba.core.registry import cpu_target

import cellpipes  # noqa: F401

cpu_target.target_context.refresh()  # numba does so before a process's first kernel, even a cached one.
