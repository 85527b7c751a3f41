"""See which third-party loader is calling, and refuse those in which cells would be repeated or lost.

Those loaders tell a dataset nothing about themselves, so the call stack is the only place to see them. A
forked worker inherits the stack of the call that started it.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType

from torch.utils.data import IterableDataset, get_worker_info

_ACCELERATE = "accelerate.data_loader"
_STATEFUL = "torchdata.stateful_dataloader"
_TORCH = ("torch.utils.data.dataloader", "torch.utils.data._utils")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _loader_frames() -> Iterator[FrameType]:
    """Yield the frames from the nearest DataLoader outwards.

    A map-style dataset is asked for items by number, so what it iterates to make one is not the epoch.
    """
    frame = inspect.currentframe()
    while frame is not None and not _module(frame).startswith((*_TORCH, _STATEFUL)):
        frame = frame.f_back
    while frame is not None and not frame.f_code.co_qualname.startswith("_MapDatasetFetcher."):
        yield frame
        frame = frame.f_back


def _is_under(module: str) -> bool:
    return any(_module(frame).startswith(module) for frame in _loader_frames())


def is_under_accelerate() -> bool:
    return _is_under(_ACCELERATE)


def is_called_by_accelerate() -> bool:
    """Return whether accelerate's loader is calling, even with no DataLoader in between."""
    return any(_module(frame) == _ACCELERATE for frame, _ in traceback.walk_stack(inspect.currentframe()))


def is_in_dataset_worker() -> bool:
    """Return whether this process is a DataLoader's worker, with its own copy of an `IterableDataset`."""
    worker = get_worker_info()
    return worker is not None and isinstance(worker.dataset, IterableDataset)


def is_seeding_again() -> bool:
    """Return whether torch's DataLoader is repeating an epoch's `set_seed`, as it does to start workers."""
    caller = next(_loader_frames(), None)
    if caller is not None and _module(caller) == "torch.utils.data._utils.worker":
        return get_worker_info() is None
    return _reset_is_first() is True


def is_waking_workers() -> bool:
    """Return whether torch's DataLoader is starting a later epoch of its persistent workers."""
    return _reset_is_first() is False


def _reset_is_first() -> bool | None:
    caller = next(_loader_frames(), None)
    return caller.f_locals["first_iter"] if caller and caller.f_code.co_name == "_reset" else None


def accelerate_error() -> ValueError:
    return ValueError(
        "These batches are in a DataLoader that accelerate has prepared, which would repeat or lose cells: "
        "it shares out and pads whole batches, and resumes without their epoch and seed. Iterate "
        "pipe.loader(), or an unprepared DataLoader of pipe.as_dataset(). Both shard by themselves. With "
        "Hugging Face's Trainer, give the pipe to cellpipes.transformers.Trainer."
    )


def worker_error(what: str) -> ValueError:
    return ValueError(
        f"The {what} is inside an IterableDataset with workers, so every worker would give every cell, in "
        "the same order each epoch. Call pipe.as_dataset() in your dataset's __init__ and iterate that, "
        "or replace the DataLoader with pipe.loader(workers=...)."
    )


def refuse_resuming_loaders(what: str) -> None:
    """Raise under accelerate or StatefulDataLoader, which cannot reach the state of a pipe or a `Loader`."""
    if is_under_accelerate():
        raise accelerate_error()
    if _is_under(_STATEFUL):
        raise ValueError(
            f"StatefulDataLoader cannot save the epoch and seed of a {what}, so a resumed run would repeat "
            "and lose cells. Give it pipe.as_dataset(), or replace it with pipe.loader(), which has "
            "state_dict() too."
        )


def require_reachable_state() -> None:
    """Raise if a StatefulDataLoader is starting a dataset whose state it would not save, or save too early.

    That loader takes a state as soon as it has called `iter`, before a generator has begun its epoch.
    """
    if not _is_under(_STATEFUL):
        return
    caller = next(_loader_frames())
    is_at_start = caller.f_code.co_qualname == "_IterableDatasetFetcher.__init__"
    if not (is_at_start and hasattr(caller.f_locals["dataset"], "load_state_dict")):
        raise ValueError(
            "StatefulDataLoader cannot save the position of pipe.as_dataset() through the dataset around "
            "it, so a resumed run would repeat and lose cells. That dataset must pass state_dict() and "
            "load_state_dict() on, and its __iter__ must return an iterator such as map(fn, dataset) and "
            "not use yield. Or move its code into .map(fn), and use pipe.as_dataset() or pipe.loader() alone."
        )
    for frame in _loader_frames():
        # With workers, torchdata skips the batches of such a state by itself. With none, it ignores them.
        if frame.f_code.co_qualname == "_StatefulSingleProcessDataLoaderIter.load_state_dict":
            state = frame.f_locals["state_dict"]
            if state["dataset_state"] is None:
                raise ValueError(
                    "This state has no position of pipe.as_dataset(), so its epoch would begin anew and "
                    "cells would be repeated. Leave it unloaded, call set_epoch(epoch) on the dataset, and "
                    f"skip that epoch's first {state['_num_yielded']} batches yourself."
                )
