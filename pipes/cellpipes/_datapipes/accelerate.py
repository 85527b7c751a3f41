"""A pipe in a `DataLoader` that Hugging Face's accelerate has prepared.

torch hides a datapipe in a wrapper that passes no `set_epoch` on, and tells it to shard among the ranks
although accelerate does that too. So the pipe asks accelerate which loader is running.
"""

import sys
import warnings
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.datapipe import _IterDataPipeSerializationWrapper as Wrapper

from cellpipes._datapipes import external
from cellpipes._datapipes.external_feeds import PipeFeed
from cellpipes._datapipes.known_batches import DescribedNode
from cellpipes._engine import ranks
from cellpipes._engine.feed import EpochSpec
from cellpipes._stages.schema import DescribedFeed

REMEDY = "Iterate pipe.loader() instead, which shards by itself and needs no prepare()."
_OR_SHARD = f"{REMEDY} Or set dispatch_batches=False, with a batch size of 1."


class PreparedLoader(NamedTuple):
    """What a pipe must know of the accelerate loader that holds it."""

    # Rank 0 reads for all; or each rank reads all and keeps some; or the loader only skips batches.
    mode: Literal["dispatch", "shard", "skip"]
    epoch: int
    rank: int
    world_size: int
    batch_size: int | None
    drop_last: bool
    splits_batches: bool
    is_resuming: bool
    # No other datapipe stands between ours and the loader.
    is_direct: bool


def spans_processes() -> bool:
    """Return whether accelerate has been set up here, on several processes."""
    module = sys.modules.get("accelerate.state")
    return module is not None and module.PartialState._shared_state.get("num_processes", 1) > 1


def _is_shard(dataset: object) -> bool:
    module = sys.modules.get("accelerate.data_loader")
    return module is not None and isinstance(dataset, module.IterableDatasetShard)


def is_rebuilt(dataset: object) -> bool:
    """Return whether a loader's dataset was taken from another loader, as accelerate takes it."""
    return _is_shard(dataset) or (isinstance(dataset, Wrapper) and isinstance(dataset._datapipe, Wrapper))


def find_prepared_loader(pipe: IterDataPipe[Any], *, is_pulling: bool) -> PreparedLoader | None:
    """Return accelerate's latest loader if it holds `pipe`. With `is_pulling`, it must be the caller too."""
    module = sys.modules.get("accelerate.data_loader")
    if module is None or (loader := (state := module.GradientState()).active_dataloader) is None:
        return None
    shard = loader.dataset if _is_shard(loader.dataset) else None
    wrapper = loader.dataset if shard is None else shard.dataset
    if not isinstance(wrapper, Wrapper):
        return None
    while isinstance(wrapper._datapipe, Wrapper):
        wrapper = wrapper._datapipe
    if not any(node is pipe for node in external.walk(wrapper._datapipe)):
        return None
    # A loader that was left by `break` stays accelerate's latest.
    if is_pulling and not getattr(wrapper._datapipe_iter, "gi_running", wrapper._datapipe_iter is not None):
        return None
    mode: Literal["dispatch", "shard", "skip"] = "shard"
    rank, world_size = (0, 1) if shard is None else (shard.process_index, shard.num_processes)
    if isinstance(loader, module.DataLoaderDispatcher):
        mode, world_size = "dispatch", 1 if loader.submesh_tp else loader.state.num_processes
    elif not isinstance(loader, module.DataLoaderShard):
        mode = "skip"
    # accelerate does not count an epoch that was left by `break`, but it keeps a reference for each.
    unfinished = sum(other is loader for other in state.dataloader_references) - 1
    return PreparedLoader(
        mode,
        max(getattr(loader, "iteration", 0), unfinished),
        rank,
        world_size,
        loader.batch_size,
        loader.drop_last,
        getattr(shard or loader, "split_batches", False),
        loader.skip_batches > 0,
        wrapper._datapipe is pipe,
    )


def arrange(
    prepared: PreparedLoader, feed: DescribedFeed, spec: EpochSpec
) -> tuple[DescribedFeed, EpochSpec, int]:
    """Return what to read so that each cell comes once, and how many times to offer each batch."""
    if isinstance(feed, PipeFeed):
        sharders = filter(external.is_sharder, external.walk(feed.pipe))
        has_filter = any(not isinstance(sharder, DescribedNode) for sharder in sharders)
        if has_filter and prepared.mode == "dispatch" and prepared.world_size > 1:
            raise ValueError(
                "accelerate reads on rank 0 alone, so .sharding_filter() would lose the other ranks' "
                f"items. {REMEDY}"
            )
        return feed, spec, 1
    if prepared.is_resuming and "unseeded" in feed.automatic():
        warnings.warn(
            "accelerate skips the batches of an earlier run, but this run drew its own seed. If the two "
            "differ, cells are repeated and lost. Pass seed= to shuffle or sample.",
            stacklevel=1,
        )
    if prepared.is_direct and (prepared.batch_size or 1) > 1:
        warnings.warn(
            f"The pipe gives whole batches, and accelerate's loader takes {prepared.batch_size} of them at a "
            "time, so cells may be repeated or lost. Set its batch size (per_device_train_batch_size) to 1.",
            stacklevel=1,
        )
    if prepared.mode == "dispatch":
        if prepared.world_size > 1 and prepared.is_direct:
            _check_dispatch(prepared, feed, spec)
        return feed, spec, 1
    feed = _with_one_seed(feed, prepared)
    if prepared.world_size > 1 and prepared.is_direct and prepared.batch_size == 1 and not prepared.drop_last:
        if feed.plan is None:
            warnings.warn(
                "accelerate shares the sampler's batches among the ranks. Unless every rank's sampler lists "
                f"the same ones, in a multiple of {prepared.world_size}, cells are repeated or lost.",
                stacklevel=1,
            )
        elif spec.worker_shard[1] > 1 or feed.steps(EpochSpec(spec.epoch)) % prepared.world_size:
            # Of each `world_size` batches accelerate keeps this rank's, and it would pad the last with
            # repeats. So cut the epoch for the ranks, and put this rank's batch in every place.
            return (
                feed,
                spec._replace(rank=prepared.rank, world_size=prepared.world_size),
                prepared.world_size,
            )
    return feed, spec, 1


def _with_one_seed(feed: DescribedFeed, prepared: PreparedLoader) -> DescribedFeed:
    if "seed" not in feed.automatic():
        return feed
    if get_worker_info() is None:
        own = ranks.Sharding().ranks()
        return feed.with_settings(ranks.gather(feed.settings(), own.peers)[0]) if own.communicates else feed
    if prepared.world_size > 1 or spans_processes():
        raise ValueError(
            "In the workers of accelerate's loader, the ranks cannot share a drawn seed. "
            "Pass the same number as seed= to shuffle or sample on every rank."
        )
    return feed


def _check_dispatch(prepared: PreparedLoader, feed: DescribedFeed, spec: EpochSpec) -> None:
    """accelerate joins a step's batches and cuts them into equal parts, with no regard for what is left."""
    plan = feed.plan
    if plan is None or plan.batching.groups is not None:
        raise ValueError(
            "accelerate joins batches on rank 0 and cuts them anew, which would mix those of "
            f".batch(by=...), .batch_sets() or .batch_from(), and lose cells. {_OR_SHARD}"
        )
    size, cells = plan.batching.size, plan.order.length(plan.count)
    cells -= cells % size * plan.batching.drop_last
    if 0 < cells % size < plan.batching.min_size or (prepared.splits_batches and size % prepared.world_size):
        raise ValueError(
            f"accelerate cuts each step into {prepared.world_size} equal parts, and would lose the cells "
            f"that are left over from these batches. {_OR_SHARD}"
        )
    # With a batch size, the collate function decides whether accelerate counts cells or batches.
    counts = (cells,) if prepared.batch_size is None else (cells, feed.steps(EpochSpec(spec.epoch)))
    if not prepared.drop_last and any(count % prepared.world_size for count in counts):
        warnings.warn(
            f"This epoch does not divide evenly among {prepared.world_size} ranks, so accelerate may fill "
            f"its last step with repeated cells. {_OR_SHARD}",
            stacklevel=1,
        )
