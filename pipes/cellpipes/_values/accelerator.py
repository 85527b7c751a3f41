"""Every call that needs an accelerator in order to pin."""

import contextlib
import ctypes
import functools
import threading

import torch

# CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: only a capture of the thread's own restricts its calls.
_IGNORE_OTHER_THREADS_CAPTURES = 1
# Has the `index` that this thread works for. Users' code, which might change it, never runs on our threads.
_prepared = threading.local()


def can_pin() -> bool:
    """Return whether there is an accelerator that uses pinned memory."""
    if not torch.accelerator.is_available():
        return False
    found = torch.accelerator.current_accelerator()
    return found is not None and found.type != "mps"


def current_index() -> int:
    return torch.accelerator.current_device_index()


def use_index(index: int) -> None:
    """Prepare one of our threads to work for this device. By default each rank would use GPU 0.

    By default too, a thread that allocates memory breaks a `torch.cuda.graph` capture on any other thread.
    """
    if getattr(_prepared, "index", None) == index:
        return
    torch.accelerator.set_device_index(index)
    if torch.version.cuda:
        mode = ctypes.c_int(_IGNORE_OTHER_THREADS_CAPTURES)
        _cuda_driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    _prepared.index = index


def using(index: int | None) -> contextlib.AbstractContextManager[object]:
    """Work for this GPU for a while, since pinning for the current one would start a context there."""
    return contextlib.nullcontext() if index is None or index == current_index() else torch.cuda.device(index)


@functools.cache
def _cuda_driver() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")  # torch does not expose the capture mode.


def is_pinned(tensor: torch.Tensor) -> bool:
    return tensor.is_pinned()


def pin(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory()


def pinned_empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate from torch's caching host allocator, which alone knows when a copy has finished."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
