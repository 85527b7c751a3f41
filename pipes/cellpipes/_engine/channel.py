"""Messages between the training process and a worker, with large arrays in shared memory."""

import os
import pickle
import socket
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cellpipes._runtime import pickling
from cellpipes._runtime.resources import SMALL_BYTES, BufferPool, Mapping, Segment, lease
from cellpipes._types import Array

# Smaller arrays cost less inside the pickle than as buffers of their own.
_IN_STREAM_BYTES = 4096
_LENGTH_BYTES = 8
# Linux passes at most 253 in one message.
_MOST_DESCRIPTORS = 250


class SharedPool(BufferPool):
    """A buffer pool in shared memory, which can tell whether an array lies in it."""

    def __init__(self) -> None:
        segments: list[weakref.ref[Segment]] = []

        def make_block(n_bytes: int) -> Array:
            segment = Segment(n_bytes)
            segments[:] = [*(held for held in segments if held() is not None), weakref.ref(segment)]
            return segment.array()

        super().__init__(make_block)
        self._segments = segments

    def locate(self, raw: Array) -> tuple[Segment, int] | None:
        address = raw.ctypes.data
        for held in self._segments[:]:
            segment = held()
            if segment is not None and 0 <= address - segment.address < segment.size:
                return segment, address - segment.address
        return None


class _Place(NamedTuple):
    segment: int
    offset: int
    size: int
    # The bytes are a copy that shares a segment with others, so a small one should not keep it in use.
    packed: bool


class Message(NamedTuple):
    """A pickled value that has not been sent yet."""

    payload: bytes
    places: list[_Place | bytearray]
    segments: dict[int, Segment]
    arrays: list[Array]


class Channel:
    """One end of a socket. Shared arrays are lent, and come back when the other end has dropped them."""

    def __init__(self, link: socket.socket, pool: SharedPool, *, most_borrowed: int | None = None) -> None:
        self.link = link
        self.parent_class_ids: dict[type, int] | None = {}
        self.spilled = False
        # Called whenever the socket's timeout passes with no progress. It raises to give up.
        self.on_silence: Callable[[], None] = lambda: None
        self._pool = pool
        self._most_borrowed = most_borrowed
        self._sent = 0
        self._lent: dict[int, list[Array]] = {}
        self._known_to_peer: dict[int, weakref.ref[Segment]] = {}
        self._borrowed: dict[int, list[weakref.ref[Array]]] = {}
        self._mapped: dict[int, Array] = {}

    def write(self, value: object) -> Message:
        """Pickle `value`. A failure leaves the channel as it was."""
        arrays: list[Array] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = np.frombuffer(buffer.raw(), np.uint8)
            if raw.size < _IN_STREAM_BYTES and not (raw.size and self._pool.locate(raw)):
                return True
            arrays.append(raw)
            return False

        payload = pickling.dumps(value, self.parent_class_ids, in_band)
        homes = [self._pool.locate(raw) for raw in arrays]
        loose = [raw for raw, home in zip(arrays, homes, strict=True) if home is None]
        if sum(raw.size for raw in loose) >= SMALL_BYTES:
            block, spans = pickling.pack(
                loose, lambda size: self._pool.allocate_pooled((size,), np.dtype("u1"))
            )
            copies = iter([block[span] for span in spans])
            arrays = [raw if home else next(copies) for raw, home in zip(arrays, homes, strict=True)]

        message = Message(payload, [], {}, [])
        for raw, home in zip(arrays, homes, strict=True):
            found = home or self._pool.locate(raw)
            if found is None:
                message.places.append(bytearray(raw.data))
                continue
            message.places.append(_Place(found[0].number, found[1], raw.size, packed=home is None))
            message.segments[found[0].number] = found[0]
            message.arrays.append(raw)
        return message

    def send(self, message: Message) -> None:
        self._sent += 1
        if message.arrays:
            self._lent[self._sent] = message.arrays
        new = [segment for number, segment in message.segments.items() if number not in self._known_to_peer]
        gone = [number for number, held in self._known_to_peer.items() if held() is None]
        returned = [number for number, leases in self._borrowed.items() if all(x() is None for x in leases)]
        for number in gone:
            del self._known_to_peer[number]
        for number in returned:
            del self._borrowed[number]
        self._known_to_peer.update((segment.number, weakref.ref(segment)) for segment in new)
        self.spilled |= any(segment.spilled for segment in new)

        announced = [(segment.number, segment.size, segment.spilled) for segment in new]
        body = pickle.dumps((self._sent, message.payload, message.places, announced, gone, returned), 5)
        left = memoryview(len(body).to_bytes(_LENGTH_BYTES, "little") + body)
        descriptors = [segment.descriptor for segment in new]
        while left:
            try:
                count = (
                    socket.send_fds(self.link, [left], descriptors) if descriptors else self.link.send(left)
                )
            except TimeoutError:
                self.on_silence()
            else:
                left, descriptors = left[count:], []

    def receive(self) -> Callable[[], Any]:
        """Take the next message, or raise EOFError. Call the result to unpickle it."""
        descriptors: list[int] = []
        try:
            length = int.from_bytes(self._read(_LENGTH_BYTES, descriptors), "little")
            number, payload, places, announced, gone, returned = pickle.loads(self._read(length, None))
            if len(descriptors) != len(announced):
                raise OSError("Too many open files to receive a batch. Raise `ulimit -n`.")
            for (segment, size, spilled), descriptor in zip(announced, descriptors, strict=True):
                self._mapped[segment] = Mapping(descriptor, size).array()
                self.spilled |= spilled
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        for segment in gone:
            del self._mapped[segment]
        for loan in returned:
            del self._lent[loan]
        buffers = self._borrow(number, places)
        return lambda: pickle.loads(payload, buffers=buffers)

    def _borrow(self, number: int, places: list[_Place | bytearray]) -> list[Any]:
        # Batches that the user keeps must not fill shared memory.
        over_limit = self._most_borrowed is not None and len(self._borrowed) >= self._most_borrowed
        buffers: list[Any] = []
        for place in places:
            if isinstance(place, bytearray):
                buffers.append(place)
                continue
            leases = self._borrowed.setdefault(number, [])
            raw = self._mapped[place.segment][place.offset : place.offset + place.size]
            if over_limit or (place.packed and place.size < SMALL_BYTES):
                buffers.append(raw.copy())
            else:
                buffers.append(lease(raw))
                leases.append(weakref.ref(buffers[-1]))
        return buffers

    def _read(self, length: int, descriptors: list[int] | None) -> bytearray:
        data = bytearray(length)
        left = memoryview(data)
        while left:
            try:
                if descriptors is None:
                    count = self.link.recv_into(left)
                else:
                    part, received, _, _ = socket.recv_fds(self.link, len(left), _MOST_DESCRIPTORS)
                    descriptors += received
                    count = len(part)
                    left[:count] = part
            except TimeoutError:
                self.on_silence()
                continue
            if count == 0:
                raise EOFError
            left = left[count:]
        return data
