"""A pipe as a plain `IterableDataset`, whose epoch and state other loaders can reach.

The workers of those loaders are copies. They either last one epoch and then forget it, or last longer and
hear nothing. So the dataset keeps its epoch and settings in shared memory.
"""

import json
import os
from collections.abc import Iterator, Mapping
from multiprocessing import context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from cellpipes._engine import ranks
from cellpipes._engine.epochs import EpochCounter, Position, identity_of, read_state, write_state
from cellpipes._engine.stage import EpochSpec, InFlight
from cellpipes._runtime.pickling import Opaque
from cellpipes._stages.schema import DescribedFeed
from cellpipes._torch import callers
from cellpipes._torch.nodes import SourceNode, StageNode, flatten, own_worker_shard, run_alone

# Shared memory is sized before the workers are known. These are far above what a loader needs.
_MOST_WORKERS = 256
_SETTINGS_BYTES = 1024


class PipeDataset(IterableDataset[Any]):
    """The batches of a `Loader`, with `set_epoch`, `state_dict` and `load_state_dict`.

    It is no datapipe, because torch's loaders wrap those and hide such methods.
    """

    def __init__(self, pipe: StageNode, sharding: ranks.Sharding) -> None:
        root, stages = flatten(pipe)
        if not isinstance(root, SourceNode) or root.feed.value.plan is None:
            raise TypeError(
                "This pipe has no position to save, because a sampler or a datapipe from outside cellpipes "
                "decides its batches. Use .batch() and cellpipes' own stages, or use pipe.loader()."
            )
        if root.feed.value.is_shuffled and callers.is_in_dataset_worker():
            raise ValueError(
                "This dataset is being made in a DataLoader's worker, where it cannot share its seed and "
                "epoch with the other workers. Call pipe.as_dataset() once, in your dataset's __init__."
            )
        self._feed, self._stages = root.feed, Opaque(stages)
        self._sharding = sharding
        self._under_accelerate = False
        self._epochs = _SharedEpochCounter()

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is None:
            return vars(self)
        # A spawned worker is in no process group, and does not see who started it.
        sharding = ranks.Sharding(self._sharding.ranks())
        return vars(self) | {"_sharding": sharding, "_under_accelerate": callers.is_under_accelerate()}

    def __len__(self) -> int:
        feed = self._own_feed()
        if feed.plan is not None and not feed.plan.has_equal_epochs:
            callers.refuse_fixed_length()
        return feed.steps(EpochSpec(self._epochs.upcoming, world_size=self._sharding.ranks().world_size))

    def __iter__(self) -> Iterator[Any]:
        if self._under_accelerate or callers.is_under_accelerate():
            raise ValueError(callers.ACCELERATE_REFUSAL)
        callers.require_reachable_state()
        own, feed = self._sharding.ranks(), self._own_feed()
        if (own.world_size > 1 or own.communicates or own.has_replicas) and "unseeded" in feed.automatic():
            raise ValueError(
                "In another loader, the ranks cannot share a drawn seed. "
                "Pass the same seed= to shuffle or sample on every rank."
            )
        self._epochs.on_iter()
        spec = self._epochs.begin().spec(own.rank, own.world_size, 0)
        spec = spec._replace(worker_shard=own_worker_shard())
        return self._values(run_alone(feed, self._stages.value, spec), spec)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next epoch, for the workers too. A loaded position in that epoch is kept."""
        # accelerate calls this on every rank, but may iterate on one alone.
        if callers.is_under_accelerate(with_no_loader=True):
            raise ValueError(callers.ACCELERATE_REFUSAL)
        self._epochs.set(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that this process gave."""
        settings = self._epochs.settings or self._feed.value.settings()
        return write_state(self._epochs.own_position, settings, self._identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue after the state's batch, on the same numbers of ranks and workers."""
        position, self._epochs.settings = read_state(state_dict, self._feed.value, self._identity())
        self._epochs.load(position)

    def _values(self, batches: Iterator[InFlight], spec: EpochSpec) -> Iterator[Any]:
        for batch in batches:
            self._epochs.on_batch(spec, batch.info.key.step + 1)
            yield batch.value

    def _own_feed(self) -> DescribedFeed:
        return self._feed.value.with_settings(self._epochs.settings)

    def _identity(self) -> dict[str, Any]:
        # A worker's position covers its own steps alone, so it cannot be shared out anew.
        layout = {
            "ranks": self._sharding.ranks().world_size,
            "worker": "{} of {}".format(*own_worker_shard()),
        }
        return identity_of(self._feed.value, self._stages.value) | layout


class _Pass(NamedTuple):
    """The pass over the data that a worker last began."""

    # It rises with each pass of any loader.
    serial: int
    # Together these are the same in all workers of a pass: their base seed, and their count of passes.
    seed: int
    number: int
    epoch: int
    # How many calls of `set_epoch` it has seen.
    choices: int


class _SharedEpochCounter(EpochCounter):
    """The first worker to begin a pass chooses its epoch, and the others follow it."""

    def __init__(self) -> None:
        super().__init__()
        with torch.inference_mode(False), torch.device("cpu"):
            self._shared = {
                "passes": torch.zeros(_MOST_WORKERS, len(_Pass._fields), dtype=torch.int64).share_memory_(),
                # The number of calls of `set_epoch`, and the latest epoch.
                "choice": torch.zeros(2, dtype=torch.int64).share_memory_(),
                "settings": torch.zeros(_SETTINGS_BYTES, dtype=torch.uint8).share_memory_(),
            }
        self._count = 0
        # The process whose own `position` the next iteration takes, if there is one.
        self._chosen_in: int | None = None
        self._has_iterated = False
        self.set(0)
        self.settings = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for tensor in self._shared.values():
            tensor.share_memory_()  # A plain copy is no longer shared.

    @property
    def settings(self) -> dict[str, int]:
        """What a loaded state has put in the place of a drawn seed and "auto"."""
        return dict(json.loads(self._shared["settings"].numpy().tobytes()))

    @settings.setter
    def settings(self, settings: dict[str, int]) -> None:
        self._shared["settings"].numpy()[:] = list(json.dumps(settings).encode().ljust(_SETTINGS_BYTES))

    @property
    def upcoming(self) -> int:
        return super().upcoming if self._chosen_in else self._after(self._newest(0)[0])[0]

    @property
    def own_position(self) -> Position:
        """The position of this process's copy, or else the start of the workers' next epoch."""
        return self.position if self._chosen_in or self._has_iterated else Position(self.upcoming)

    def set(self, epoch: int) -> None:
        self.finish()
        super().set(epoch)
        self._share_choice()

    def load(self, position: Position) -> None:
        super().load(position)
        self._share_choice()

    def on_iter(self) -> None:
        if self._chosen_in not in (None, os.getpid()):
            raise ValueError(
                "This dataset loaded a position within an epoch, which its copies in a DataLoader's workers "
                "cannot share out. Save and load the state of a StatefulDataLoader, or of pipe.loader()."
            )
        epoch = self._join_pass(self.upcoming if self._chosen_in else None)
        self._chosen_in, self._has_iterated = None, True
        self.finish()
        super().set(epoch)

    def _share_choice(self) -> None:
        """Only the training process speaks for all workers, and only of the start of an epoch."""
        if self.position.segments or get_worker_info() is not None:
            self._chosen_in = os.getpid()
            return
        self._chosen_in, self._has_iterated = None, False
        choice = self._shared["choice"].numpy()
        choice[1] = self.position.epoch
        choice[0] += 1

    def _join_pass(self, loaded: int | None) -> int:
        """Begin this worker's next pass, in the `loaded` epoch if there is one, and return its epoch."""
        worker = get_worker_info()
        own, seed = (0, -1) if worker is None else (worker.id, worker.seed - worker.id)
        if worker is not None and worker.num_workers > _MOST_WORKERS:
            raise ValueError(f"pipe.as_dataset() serves up to {_MOST_WORKERS} workers. Lower num_workers.")
        newest, is_behind = self._newest(own)
        self._count += 1
        if not (is_behind and newest.seed == seed and newest.number >= self._count):
            newest = _Pass(newest.serial + 1, seed, self._count, *self._after(newest))
        elif newest.number > self._count:
            # Another worker is several passes ahead, as when a user's dataset cycles through this one.
            return max(newest.epoch - (newest.number - self._count), 0) if loaded is None else loaded
        newest = newest if loaded is None else newest._replace(epoch=loaded)
        slot = self._shared["passes"].numpy()[own]
        slot[1:] = newest[1:]
        slot[0] = newest.serial  # Last, so that nobody follows a slot that is half written.
        return newest.epoch

    def _newest(self, own: int) -> tuple[_Pass, bool]:
        """Return the newest pass, and whether the worker `own` has yet to begin it."""
        passes = self._shared["passes"].numpy()
        leader = int(np.argmax(passes[:, 0]))
        mine, theirs = _Pass(*passes[own].tolist()), _Pass(*passes[leader].tolist())
        return (theirs, True) if theirs.serial > mine.serial else (mine, False)

    def _after(self, newest: _Pass) -> tuple[int, int]:
        choices, chosen = self._shared["choice"].tolist()
        return chosen if choices != newest.choices else newest.epoch + 1, choices
