"""A pipe as a plain `IterableDataset`, whose epoch and state other loaders can reach."""

from collections.abc import Iterator, Mapping
from multiprocessing import context
from typing import Any

from torch.utils.data import IterableDataset

from cellpipes._engine import ranks
from cellpipes._engine.checkpoint import Position, as_epoch, check_state, identity_of, write_state
from cellpipes._engine.feed import EpochSpec
from cellpipes._engine.stage import InFlight
from cellpipes._plan.epoch import EpochSegment
from cellpipes._stages.schema import DescribedFeed
from cellpipes._torch import callers
from cellpipes._torch.nodes import SourceNode, StageNode, flatten
from cellpipes._torch.opaque import Opaque
from cellpipes._torch.outer_loader import own_worker_shard, run_alone
from cellpipes._torch.shared_epoch import SharedEpochCounter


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
        self._epochs = SharedEpochCounter()

    def __getstate__(self) -> dict[str, Any]:
        if context.get_spawning_popen() is None:
            return vars(self)
        # A spawned worker is in no process group.
        known = {
            "_sharding": ranks.Sharding(self._ranks()),
            "_under_accelerate": callers.is_under_accelerate(),
        }
        return vars(self) | known

    def __len__(self) -> int:
        return self._own_feed().steps(EpochSpec(self._epochs.upcoming, world_size=self._ranks().world_size))

    def __iter__(self) -> Iterator[Any]:
        if self._under_accelerate or callers.is_under_accelerate():
            raise callers.accelerate_error()
        callers.require_reachable_state()
        own, feed = self._ranks(), self._own_feed()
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
        if callers.is_called_by_accelerate():  # It calls this on every rank, but may iterate on one alone.
            raise callers.accelerate_error()
        self._epochs.set(as_epoch(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that this process gave."""
        settings = self._epochs.settings or self._feed.value.settings()
        return write_state(self._epochs.own_position, settings, self._identity())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue after the state's batch, on the same numbers of ranks and workers."""
        position, self._epochs.settings = check_state(state_dict, self._feed.value, self._identity())
        self._epochs.load(position)

    def _values(self, batches: Iterator[InFlight], spec: EpochSpec) -> Iterator[Any]:
        for batch in batches:
            taken = EpochSegment(spec.world_size, batch.info.key.step + 1)
            self._epochs.on_batch(Position(spec.epoch, (taken,)))
            yield batch.value

    def _ranks(self) -> ranks.Ranks:
        return self._sharding.ranks()

    def _own_feed(self) -> DescribedFeed:
        return self._feed.value.with_settings(self._epochs.settings)

    def _identity(self) -> dict[str, Any]:
        # A worker's position covers its own steps alone, so it cannot be shared out anew.
        layout = {"ranks": self._ranks().world_size, "worker": "{} of {}".format(*own_worker_shard())}
        return identity_of(self._feed.value, self._stages.value) | layout
