"""Send users' objects to spawned processes: lambdas included, and with one copy of their arrays."""

import io
import os
import pickle
from multiprocessing import reduction
from typing import Any

import cloudpickle

from cellpipes._runtime import pickling
from cellpipes._runtime.buffers import SMALL_BYTES
from cellpipes._runtime.shared_memory import Mapping, Segment
from cellpipes._types import Array


class _ClassListingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also lists the classes that it meets, since the other process may get copies of them."""

    classes: list[type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            self.classes.append(value)
        reduced = pickling.reduce_array(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class SharedPickle:
    """A value in shared memory. A process that is being spawned gets it as a `ReceivedPickle`."""

    def __init__(self, value: object) -> None:
        large: list[Array] = []

        def keep_small(buffer: pickle.PickleBuffer) -> bool:
            raw = pickling.bytes_of(buffer)
            if raw.size >= SMALL_BYTES:
                large.append(raw)
            return raw.size < SMALL_BYTES

        file = io.BytesIO()
        pickler = _ClassListingPickler(file, protocol=5, buffer_callback=keep_small)
        pickler.classes = []
        pickler.dump(value)
        pickler.dump([(kind, id(kind)) for kind in pickler.classes])
        parts = [pickling.bytes_of(pickle.PickleBuffer(file.getbuffer())), *large]
        self._spans, size = pickling.lay_out(parts)
        self.segment = Segment(size)
        pickling.pack(parts, self._spans, self.segment.array())

    def __reduce__(self) -> tuple[Any, ...]:
        return ReceivedPickle, (reduction.DupFd(self.segment.descriptor), self.segment.size, self._spans)


class ReceivedPickle:
    """A `SharedPickle` on arrival, which is unpickled when the process is ready to report errors."""

    def __init__(self, descriptor: Any, size: int, spans: list[slice]) -> None:
        number = descriptor.detach()
        # As after a fork, a process's changes are its own.
        self._memory = Mapping(number, size, copy_on_write=True).array()
        self._spans = spans
        os.close(number)

    def load(self) -> tuple[Any, dict[type, int]]:
        """Return the value, and the sender's `id` of each class in it."""
        payload, *buffers = (self._memory[span] for span in self._spans)
        unpickler = pickle.Unpickler(io.BytesIO(payload.tobytes()), buffers=buffers)
        return unpickler.load(), dict(unpickler.load())
