"""See which third-party loader is calling, and refuse those in which cells would be repeated or lost.

Those loaders tell a dataset nothing about themselves, so the call stack is the only place to see them. A
worker sees its own loader's module on any start method. Only a forked one also sees accelerate, which is
therefore looked for in the training process too.
"""

import itertools
import sys
import traceback
from types import FrameType
from typing import Literal

from torch.utils.data import IterableDataset, get_worker_info

_ACCELERATE = "accelerate.data_loader"
_STATEFUL = "torchdata.stateful_dataloader"
_TORCH_WORKER = "torch.utils.data._utils.worker"
_LOADERS = ("torch.utils.data.dataloader", "torch.utils.data._utils", _STATEFUL)

ACCELERATE_REFUSAL = (
    "These batches are in a DataLoader that accelerate has prepared, which would repeat or lose cells: "
    "it shares out and pads whole batches, and resumes without their epoch and seed. Iterate "
    "pipe.loader(), or an unprepared DataLoader of pipe.as_dataset(). Both shard by themselves. With "
    "Hugging Face's Trainer, give the pipe to cellpipes.transformers.Trainer."
)


def _stack() -> list[tuple[str, FrameType]]:
    """Return the callers' frames with their modules' names, the nearest first."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return [(str(frame.f_globals.get("__name__")), frame) for frame in frames]


def _loader_stack() -> list[tuple[str, FrameType]]:
    """Return the stack from the nearest DataLoader outwards.

    A map-style dataset is asked for items by number, so what it iterates to make one is not the epoch.
    """
    calls = itertools.dropwhile(lambda call: not call[0].startswith(_LOADERS), _stack())
    return list(
        itertools.takewhile(lambda call: "_MapDatasetFetcher" not in call[1].f_code.co_qualname, calls)
    )


def is_under_accelerate(*, with_no_loader: bool = False) -> bool:
    """Return whether accelerate's loader is calling through a DataLoader, or `with_no_loader` in any way."""
    return any(module == _ACCELERATE for module, _ in (_stack() if with_no_loader else _loader_stack()))


def is_in_dataset_worker() -> bool:
    """Return whether this process is a DataLoader's worker, with its own copy of an `IterableDataset`."""
    worker = get_worker_info()
    return worker is not None and isinstance(worker.dataset, IterableDataset)


def reason_for_seeding() -> Literal["new epoch", "same epoch", "persistent workers"]:
    """Tell why a datapipe's `set_seed` is being called.

    When torch's DataLoader starts workers, it repeats an epoch's call in each of them and in the training
    process. When it wakes persistent workers for a later epoch, it calls once in each process.
    """
    for module, frame in _loader_stack()[:1]:
        if module == _TORCH_WORKER and get_worker_info() is None:
            return "same epoch"
        if frame.f_code.co_name == "_reset":
            return "same epoch" if frame.f_locals["first_iter"] else "persistent workers"
    return "new epoch"


def refuse_dataset_worker(what: str) -> None:
    if is_in_dataset_worker():
        raise ValueError(
            f"The {what} is inside an IterableDataset with workers, so every worker would give every cell, "
            "in the same order each epoch. Call pipe.as_dataset() in your dataset's __init__ and iterate "
            "that, or replace the DataLoader with pipe.loader(workers=...)."
        )


def refuse_resuming_loaders(what: str) -> None:
    """Raise under accelerate or StatefulDataLoader, which cannot reach the state of a pipe or a `Loader`."""
    modules = [module for module, _ in _loader_stack()]
    if _ACCELERATE in modules:
        raise ValueError(ACCELERATE_REFUSAL)
    if any(module.startswith(_STATEFUL) for module in modules):
        raise ValueError(
            f"StatefulDataLoader cannot save the epoch and seed of a {what}, so a resumed run would repeat "
            "and lose cells. Give it pipe.as_dataset(), or replace it with pipe.loader(), which has "
            "state_dict() too."
        )


def refuse_fixed_length() -> None:
    """Raise if Lightning's fit is asking for the length of a pipe whose epochs differ. It asks only once."""
    stack = _stack()
    if any(module.endswith(".loops.fit_loop") for module, _ in stack) and any(
        frame.f_code.co_name == "sized_len" for _, frame in stack
    ):
        raise ValueError(
            "The epochs of .sample() with by= differ in length, and Lightning would cut the longer ones "
            "short. Give the pipe to cellpipes.lightning.DataModule, or use pipe.loader(steps=...)."
        )


def require_reachable_state() -> None:
    """Raise if a StatefulDataLoader is starting a dataset whose state it would not save, or save too early.

    That loader takes a state as soon as it has called `iter`, before a generator has begun its epoch.
    """
    stack = _loader_stack()
    if not any(module.startswith(_STATEFUL) for module, _ in stack):
        return
    caller = stack[0][1]
    is_at_start = caller.f_code.co_qualname == "_IterableDatasetFetcher.__init__"
    if not (is_at_start and hasattr(caller.f_locals["dataset"], "load_state_dict")):
        raise ValueError(
            "StatefulDataLoader cannot save the position of pipe.as_dataset() through the dataset around "
            "it, so a resumed run would repeat and lose cells. That dataset must pass state_dict() and "
            "load_state_dict() on, and its __iter__ must return an iterator such as map(fn, dataset) and "
            "not use yield. Or move its code into .map(fn), and use pipe.as_dataset() or pipe.loader() alone."
        )
    for _, frame in stack:
        # With workers, torchdata skips the batches of such a state by itself. With none, it ignores them.
        if frame.f_code.co_qualname == "_StatefulSingleProcessDataLoaderIter.load_state_dict":
            state = frame.f_locals["state_dict"]
            if state["dataset_state"] is None:
                raise ValueError(
                    "This state has no position of pipe.as_dataset(), so its epoch would begin anew and "
                    "cells would be repeated. Leave it unloaded, call set_epoch(epoch) on the dataset, and "
                    f"skip that epoch's first {state['_num_yielded']} batches yourself."
                )
