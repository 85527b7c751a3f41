"""Running one chain of stages, on threads and perhaps workers."""

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from cellpipes._loading import placement, streams
from cellpipes._loading.lookahead import Items, ahead, in_turn
from cellpipes._loading.parts import Crew, Feed, Item, Pending, Program, Stage, Step, Turn, run_stages
from cellpipes._loading.workers import Workers
from cellpipes._runtime.buffers import BufferPool
from cellpipes._runtime.resources import PLAIN, Resources
from cellpipes._runtime.threads import Threads, usable_cpus

_LOOKAHEAD_BYTES = 1 << 30


@dataclass(frozen=True)
class Staffing:
    """Who does the work."""

    workers: int = 0
    threads: int | None = None
    start_method: str | None = None
    timeout: float | None = None


class _ThreadCrew:
    def __init__(self, threads: Threads, program: Program, buffers: BufferPool, depth: int) -> None:
        self.depth = depth
        self.allocate = buffers.allocate
        self._threads, self._program = threads, program

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Pending:
        return self._threads.submit(function, self._program, *arguments)


class Engine:
    """Owns a chain's threads, workers and buffers. They start with its first epoch and last until `stop`.

    `origin` is one of our feeds, a datapipe that workers share out, or any other iterable.
    """

    def __init__(
        self, origin: Feed | streams.Stream | Iterable[Any], stages: Sequence[Stage], staffing: Staffing
    ) -> None:
        self.origin = origin
        self.stages = tuple(stages)
        self.staffing = staffing
        self._threads: Threads | None = None
        self._workers: Workers | None = None
        self._buffers = BufferPool()
        self._owner = os.getpid()
        self._warned = False
        self._reader = (origin.reader,) if isinstance(origin, Feed) else ()
        uses_workers = staffing.workers > 0 and isinstance(origin, Feed | streams.Stream)
        self._in_workers = placement.count_worker_stages(stages) if uses_workers else None

    def start_workers(self) -> None:
        if self._owner != os.getpid():  # After a fork, the threads and workers are the parent's.
            self.stop()
        if self._in_workers is not None and self._workers is None:
            stages = placement.fuse((*self._reader, *self.stages[: self._in_workers]))
            program = Program(stages, PLAIN, self._reader[0] if self._reader else self.origin)
            staffing = self.staffing
            self._workers = Workers(program, staffing.workers, staffing.start_method, staffing.timeout)

    def stop(self) -> None:
        for crew in (self._workers, self._threads):
            if crew is not None:
                crew.close()
        self._threads = self._workers = None
        self._buffers = BufferPool()
        self._owner = os.getpid()
        if isinstance(self.origin, Feed):
            self.origin.release()

    def run(self, turn: Turn) -> Items:
        """Give one epoch's batches."""
        self.start_workers()
        if self._threads is None:
            self._threads = Threads(self.staffing.threads or usable_cpus())
        threads, workers, origin = self._threads, self._workers, self.origin
        local = (*self._reader, *self.stages) if workers is None else self.stages[self._in_workers :]
        devices = [index for stage in local if (index := stage.device_index()) is not None]
        resources = Resources(self._buffers.allocate, threads.split, devices[0] if devices else None)
        size = origin.batch_bytes(self.stages) if isinstance(origin, Feed) else None
        depth = 2 if size is None else min(max(_LOOKAHEAD_BYTES // max(size, 1), 1), threads.count + 1)
        # With a batch for every thread, splitting each as well would only add hand-overs.
        on_threads = resources._replace(split=PLAIN.split) if depth > threads.count else resources

        def crew_for(stages: tuple[Stage, ...]) -> Crew:
            program = Program(stages, on_threads, self._reader[0] if self._reader else None)
            return _ThreadCrew(threads, program, self._buffers, depth)

        if isinstance(origin, Feed):
            items = origin.schedule(turn, workers or crew_for(()))
            if workers is not None:
                items = ahead(items, functools.partial(workers.submit, run_stages), workers.depth)
        elif isinstance(origin, streams.Stream) and workers is not None:
            items = streams.pull_from_workers(workers, turn)
        else:
            items = _numbered(origin, turn)
        if workers is not None:
            items = in_turn(items, self._warn_if_spilled)

        # A user's source may hand out one buffer again and again, so nothing may be read ahead of its use.
        is_ours = workers is not None or (isinstance(origin, Feed) and not origin.reader.calls_user_code)
        for place, stages in placement.divide(local, use_threads=is_ours):
            work = functools.partial(run_stages, Program(stages, resources))
            if place == "threads":
                items = ahead(items, functools.partial(crew_for(stages).submit, run_stages), depth)
            elif place == "device" and (launch := stages[0].launcher()) is not None:
                items = ahead(items, functools.partial(_launch, launch, work), 1)
            else:
                items = in_turn(items, work)
        return items

    def _warn_if_spilled(self, item: Item) -> Item:
        if not self._warned and self._workers is not None and self._workers.spilled:
            self._warned = True
            warnings.warn(
                "Shared memory (/dev/shm) is full, so batches leave the workers through temporary files, "
                "which is slower. Enlarge it (docker run --shm-size=2g), or use workers=0.",
                stacklevel=1,
            )
        return item


def _launch(
    launch: Callable[[Callable[[], Item]], Pending], work: Callable[[Item], Item], item: Item
) -> Pending:
    return launch(functools.partial(work, item))


def _numbered(values: Iterable[Any], turn: Turn) -> Items:
    for number, value in zip(itertools.count(*turn.share), values):
        yield Item(value, Step((turn.seed, turn.epoch, 0, turn.rank, number)))
