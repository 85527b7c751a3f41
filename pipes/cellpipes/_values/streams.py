"""Copies to a CUDA GPU on a side stream. All of the stream and event logic is here.

A tensor that was made on the side stream is safe to use on another once two things are done: that stream
waits for the copy, and the allocator is told not to reuse the tensor's memory until that stream is done.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from cellpipes._values import pinning
from cellpipes._values.containers import convert_contents
from cellpipes._values.csr import CSR, entries

T = TypeVar("T")


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Upload(Generic[T]):
    """Runs `copy`, which queues work for `device`, on the side stream. Any thread may start one.

    With `after_queued`, it first waits for the work that the calling thread has queued. Users' types need
    that: they may hide tensors from `receive`, whose memory the copy could otherwise reuse too early.
    """

    def __init__(self, device: torch.device, copy: Callable[[], T], *, after_queued: bool = False) -> None:
        self._device = device
        self._receiver: torch.cuda.Stream | None = None
        if device.type != "cuda":
            self._value = copy()
            return
        side = _side_stream(device)
        if after_queued:
            side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            self._value = copy()
        self._copied = side.record_event()

    def receive(self, tensors_of: Callable[[T], Any]) -> T:
        """Return the copy's result, whose `tensors_of` are then safe on the calling thread's stream."""
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            # To torch, a stream is neither equal nor unequal to None.
            if self._receiver is None or stream != self._receiver:
                stream.wait_event(self._copied)
                _keep_for(stream, tensors_of(self._value))
                self._receiver = stream
        return self._value


def _keep_for(stream: torch.cuda.Stream, value: Any) -> Any:
    if isinstance(value, CSR):
        _keep_for(stream, (value.indptr, *entries(value)))
    elif not isinstance(value, torch.Tensor):
        convert_contents(value, lambda item: _keep_for(stream, item))
    elif value.layout != torch.strided:
        _keep_for(stream, pinning.sparse_parts(value))
    elif value.device == stream.device:
        value.record_stream(stream)
    return value
