"""Copies to a CUDA GPU on a side stream. All of the stream and event logic is here.

A tensor that was made on the side stream is safe to use on another once two things are done: that stream
waits for the copy, and the allocator is told not to reuse the tensor's memory until that stream is done.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from cellpipes._values import pinning
from cellpipes._values.containers import convert_contents
from cellpipes._values.csr import CSR, entries

T = TypeVar("T")

# The host may run this far ahead of a GPU. Each copy that the GPU has yet to use holds memory on both sides.
_MOST_BYTES_AHEAD = 512 << 20
# CUDA itself stops the host at about this many queued launches.
_MOST_COPIES_AHEAD = 1024


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Backlog:
    """The copies that were handed to the loop, and that a GPU may not have reached yet."""

    def __init__(self) -> None:
        self._copies: deque[tuple[torch.cuda.Event, int]] = deque()
        self._n_bytes = 0
        self._lock = threading.Lock()

    def add(self, reached: torch.cuda.Event, n_bytes: int) -> None:
        """Note a copy, and wait for the GPU if it has fallen too far behind."""
        with self._lock:
            self._copies.append((reached, n_bytes))
            self._n_bytes += n_bytes
            if len(self._copies) > _MOST_COPIES_AHEAD:
                self._n_bytes -= self._copies.popleft()[1]
            # Two always stay, so that even huge batches keep the GPU busy.
            while self._n_bytes > _MOST_BYTES_AHEAD and len(self._copies) > 2:
                oldest, freed = self._copies.popleft()
                self._n_bytes -= freed
                oldest.synchronize()


@functools.cache
def _backlog(device: torch.device) -> _Backlog:
    return _Backlog()


class Upload(Generic[T]):
    """Runs `copy`, which queues work for `device`, on the side stream. Any thread may start one.

    With `after_queued`, it first waits for the work that the calling thread has queued. Users' types need
    that: they may hide tensors from `receive`, whose memory the copy could otherwise reuse too early.
    `resident` are tensors that the device holds already, and that are used with the copy.

    On another kind of device, `copy` runs when it is received, since Metal aborts if two threads call it.
    """

    def __init__(
        self,
        device: torch.device,
        copy: Callable[[], T],
        *,
        after_queued: bool = False,
        resident: Sequence[torch.Tensor | None] = (),
    ) -> None:
        self._device, self._resident = device, resident
        self._receiver: torch.cuda.Stream | None = None
        # Whether more than one stream has received it.
        self.is_shared = False
        self._deferred = None if device.type == "cuda" else copy
        if self._deferred is not None:
            return
        # Leaving a stream of another GPU than the current one would start a context on the current one.
        with torch.cuda.device(device):
            side = _side_stream(device)
            if after_queued:
                side.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(side):
                self._value = copy()
            self._copied = side.record_event()

    def receive(self, tensors_of: Callable[[T], Any]) -> T:
        """Return the copy's result, whose `tensors_of` are then safe on the calling thread's stream."""
        if self._deferred is not None:
            self._value, self._deferred = self._deferred(), None
        elif self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device.index)
            # To torch, a stream is neither equal nor unequal to None.
            if self._receiver is None or stream != self._receiver:
                stream.wait_event(self._copied)
                _keep_for(stream, self._resident, [])
                sizes: list[int] = []
                _keep_for(stream, tensors_of(self._value), sizes)
                if self._receiver is None:
                    _backlog(self._device).add(stream.record_event(), sum(sizes))
                self._receiver, self.is_shared = stream, self._receiver is not None
        return self._value


def _keep_for(stream: torch.cuda.Stream, value: Any, sizes: list[int]) -> Any:
    """Keep the memory of the tensors in `value` until `stream` is done with it, and note their sizes."""
    if isinstance(value, CSR):
        _keep_for(stream, (value.indptr, *entries(value)), sizes)
    elif not isinstance(value, torch.Tensor):
        convert_contents(value, lambda item: _keep_for(stream, item, sizes))
    elif value.layout != torch.strided:
        _keep_for(stream, pinning.sparse_parts(value), sizes)
    elif value.device == stream.device:
        value.record_stream(stream)
        sizes.append(value.nbytes)
    return value
