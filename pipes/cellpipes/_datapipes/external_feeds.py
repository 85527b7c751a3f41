"""Other people's sharded datapipes, of which each worker iterates a copy."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from cellpipes._datapipes import external
from cellpipes._engine.feed import Turn
from cellpipes._engine.prefetch import Items
from cellpipes._engine.stage import Item, Program, Step, run_stages
from cellpipes._engine.workers.pool import Workers
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.seeding import seed_globals


class Stream:
    """A datapipe in which every item passes a sharding filter."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.running: Iterator[tuple[int, Any]] = iter(())

    def __iter__(self) -> Iterator[Any]:
        yield from self.pipe

    def length(self, turn: Turn, workers: int) -> int:
        """Add up the workers' lengths: each batches, or takes the head of, its own share."""
        lengths = []
        for worker in range(workers):
            external.shard(self.pipe, turn.rank, turn.world_size, worker, workers)
            lengths.append(len(self.pipe))
        return sum(lengths)

    def prepare(self, turn: Turn, worker: int = 0, workers: int = 1) -> None:
        external.shard(self.pipe, turn.rank, turn.world_size, worker, workers)
        external.seed(self.pipe, (turn.seed, turn.epoch), turn.rank, worker)


def _begin(program: Program, turn: Turn, worker: int, workers: int) -> None:
    stream: Stream = program.source
    stream.prepare(turn, worker, workers)
    seed_globals(derive_seed("worker", turn.seed, turn.epoch, turn.rank, worker))
    stream.running = enumerate(stream)


def _pull(program: Program, turn: Turn, worker: int, workers: int) -> Item | None:
    for number, value in program.source.running:
        step = Step((turn.seed, turn.epoch, 0, turn.rank, number * workers + worker))
        return run_stages(program, Item(value, step))
    return None


def pull_from_workers(workers: Workers, turn: Turn) -> Items:
    """Take an item from each worker in turn, until all have run out."""
    numbers = range(workers.count)
    begun = [workers.submit_to(number, _begin, turn, number, workers.count) for number in numbers]
    for task in begun:
        task.result()
    pending = deque(
        (number, workers.submit_to(number, _pull, turn, number, workers.count)) for number in [*numbers] * 2
    )
    try:
        while pending:
            number, task = pending.popleft()
            if (item := task.result()) is not None:
                pending.append((number, workers.submit_to(number, _pull, turn, number, workers.count)))
                yield item
    finally:
        for _, task in pending:
            task.cancel()
