"""Numba kernels that release the GIL. They know nothing of the other layers."""
