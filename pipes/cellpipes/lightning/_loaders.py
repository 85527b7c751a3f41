"""Loaders that follow a Trainer's ranks, epochs, steps and checkpoints.

Only this module uses Lightning's private names: `_accelerator_connector`, and the counters of
`fit_loop.epoch_loop.batch_progress`. Each is read with no default, so a renamed one raises.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils.data import SequentialSampler

from cellpipes import Loader
from cellpipes._errors import warn
from cellpipes._torch.datapipes import IterDataPipe


def overfits(trainer: Trainer) -> bool:
    return bool(trainer.overfit_batches)  # type: ignore[attr-defined]


def ranks_of(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's data-parallel ranks, unless they are those of the process group."""
    if not trainer._accelerator_connector.use_distributed_sampler:
        return {"rank": 0, "world_size": 1}
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return {"mesh": trainer.strategy.device_mesh, "mesh_dims": "data_parallel"}
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    if dist.is_available() and dist.is_initialized() and ranks["num_replicas"] == dist.get_world_size():
        return {}  # The loaders then share rank 0's seed and check that their pipes agree.
    return {"rank": ranks["rank"], "world_size": ranks["num_replicas"]}


class _EpochHook(SequentialSampler):
    """Stands where Lightning looks for a sampler. Under `overfit_batches` it accepts no other class."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        super().__init__(())
        self.set_epoch = set_epoch


class EvaluationLoader(Loader):
    """A loader that has no length if its epochs differ, since the Trainer would keep the first one's."""

    def __len__(self) -> int:
        if not self.datapipe.has_equal_epochs:
            raise TypeError("The epochs of this loader differ in length.")
        return len(self.datapipe)


class RepeatingLoader(EvaluationLoader):
    """A loader that gives its first epoch every time, for `overfit_batches`."""

    @property
    def sampler(self) -> Any:
        return SequentialSampler(())

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(0)
        return super().__iter__()


class TrainingLoader(Loader):
    """A loader that keeps step with a Trainer.

    A resumed Trainer may skip an epoch number or split an epoch in two. So only the first epoch takes its
    number from the Trainer, and the loader counts on from there.
    """

    def __init__(self, pipe: IterDataPipe[Any], trainer: Trainer, **options: Any) -> None:
        super().__init__(pipe, **options)
        self._trainer = trainer
        # Lightning's annotations omit the count of processed steps.
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        # The Trainer's epoch at the latest iteration, by which one that is begun again is known.
        self._iterated_in: int | None = None
        self._is_resuming = self._is_recounted = False
        # The number of steps taken when a resumed run began a new epoch, until the next iteration.
        self._resumed_at: int | None = None
        # The states around the latest step, and the number of steps before that one.
        self._before = self._after = self._snapshot()
        self._step: int | None = None
        self._has_own_lengths = not self.datapipe.has_equal_epochs and self.datapipe.graph.plan is not None
        if self._has_own_lengths:
            # Only then does the Trainer ask for the length of each epoch.
            trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]

    def __len__(self) -> int:
        if not (self.datapipe.has_equal_epochs or self._has_own_lengths):
            # Behind a third-party stage no batch is known as the last. The Trainer must read to the end.
            raise TypeError("The epochs of this loader differ in length.")
        return len(self.datapipe)

    def on_reload(self) -> None:
        """End an epoch whose last batch has come. The Trainer stops there, and asks for the next length."""
        if self.datapipe.epochs.position.finished:
            self.datapipe.epochs.finish()

    @property
    def sampler(self) -> Any:
        return _EpochHook(self._on_epoch_start)

    def __iter__(self) -> Iterator[Any]:
        # As a generator this waits for the first batch, by when the Trainer has restored its counters.
        if not self._enter_epoch():
            return
        for batch in super().__iter__():
            if self._step != self._progress.total.processed:
                self._before, self._step = self._after, self._progress.total.processed
            self._after = self._snapshot()
            yield batch

    def state_dict(self) -> dict[str, Any]:
        # A step that has not finished, as in a checkpoint on an exception, is run again.
        is_in_step = self._step == self._progress.total.processed
        is_unfinished = self._progress.current.processed > 0 and (
            is_in_step or not self._progress.is_last_batch
        )
        return {**(self._before if is_in_step else self._after), "unfinished": is_unfinished}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "format_version" in state_dict:  # From a run that gave the Trainer a plain Loader.
            epoch = state_dict["steps"]["iteration"] if "steps" in state_dict else state_dict["epoch"]
            state_dict = {"epoch": epoch, "loader": state_dict, "unfinished": True}
        try:
            if state_dict["loader"] is not None:
                super().load_state_dict(state_dict["loader"])
        except (TypeError, ValueError) as error:
            if state_dict["unfinished"]:
                raise
            # Between epochs no cell is at stake, and people do change the batch size or the data there.
            warn(f"Training continues with a pipe that is not the checkpoint's. {error}")
            state_dict = {**state_dict, "loader": None}
        self._before = self._after = dict(state_dict)
        self._step, self._is_resuming = None, True

    def _snapshot(self) -> dict[str, Any]:
        epoch = None if self._iterated_in is None else self.datapipe.epochs.position.epoch
        return {"epoch": epoch, "loader": None if self.datapipe.graph.plan is None else super().state_dict()}

    def _on_epoch_start(self, epoch: int) -> None:
        """Lightning calls this after it has restored its counters, and before it acts on them."""
        if self._is_resuming and self._after["unfinished"] and self._after["loader"] is not None:
            with contextlib.suppress(ValueError):  # If no cut is possible, iteration explains it.
                self._recount(self.datapipe.steps_left())
        elif self._is_resuming and self._progress.is_last_batch and self._has_own_lengths:
            # The Trainer tells that its epoch is over by a length, and has taken that of the next epoch.
            self._move_count(int(self._trainer.num_training_batches))
        elif self._after["epoch"] is None and self._iterated_in is None and not overfits(self._trainer):
            self.set_epoch(epoch)  # For `len`, which Lightning asks next.

    def _recount(self, steps_left: int | None) -> None:
        """On other devices an epoch has other steps, so move Lightning's count to end with its last cell."""
        limit, current = self._trainer.limit_train_batches, self._progress.current
        if steps_left is None or current.ready == 0 or (isinstance(limit, int) and limit < len(self)):
            return
        self._move_count(int(min(len(self) - steps_left, self._trainer.num_training_batches - 1)))
        self._progress.is_last_batch, self._is_recounted = False, True

    def _move_count(self, processed: int) -> None:
        current = self._progress.current
        shift = processed - current.processed
        for counter in ("ready", "started", "processed", "completed"):
            setattr(current, counter, getattr(current, counter) + shift)

    def _require_epoch_boundary(self) -> None:
        """Raise if the Trainer has restored a step within an epoch, for which there is no position."""
        limit = self._trainer.limit_train_batches
        steps = min(self._trainer.num_training_batches, limit if isinstance(limit, int) else math.inf)
        if 0 < self._progress.current.processed < steps and not self._progress.is_last_batch:
            raise ValueError(
                "The checkpoint is from the middle of an epoch and has no position of a cellpipes loader, so "
                "cells would be repeated and lost. Resume from the end of an epoch, or load only its weights "
                "and start a new fit. A position is saved for a pipe of .batch() and cellpipes' own stages, "
                "but not with .batch_from() or a third-party stage."
            )

    def _enter_epoch(self) -> bool:
        """Set the epoch and the position, and return whether any batch is due."""
        trainer, saved, steps = self._trainer, self._after, self._progress.total.processed
        is_resuming, self._is_resuming = self._is_resuming, False
        iterated_in, self._iterated_in = self._iterated_in, trainer.current_epoch
        resumed_at, self._resumed_at = self._resumed_at, None
        # Without a length the Trainer reads ahead, before it has reset its count of steps.
        is_in_epoch = self._progress.current.ready > 0 and math.isfinite(trainer.num_training_batches)
        is_in_epoch, self._is_recounted = is_resuming and (is_in_epoch or self._is_recounted), False
        if is_in_epoch and saved["unfinished"] and saved["loader"] is not None:
            super().load_state_dict(saved["loader"])  # A call of `set_epoch` may have dropped it.
            self.set_epoch(self.datapipe.epochs.position.epoch)
            return True

        if saved["epoch"] is None and (is_resuming or iterated_in is None):
            self._require_epoch_boundary()
            self.set_epoch(trainer.current_epoch)
            is_in_epoch = False
        elif is_resuming:
            if saved["loader"] is None:
                self._require_epoch_boundary()
            self.set_epoch(saved["epoch"] + 1)
            self._resumed_at = steps
        elif iterated_in == trainer.current_epoch or resumed_at == steps:
            # Early releases of Lightning 2.5 drop what they read ahead on resuming, and iterate again.
            self.set_epoch(self.datapipe.epochs.position.epoch)
        if overfits(trainer):
            self.set_epoch(1)  # Drops a loaded position, which would otherwise be kept in epoch 0.
            self.set_epoch(0)
        return not is_in_epoch  # The Trainer may have gone back into an epoch that was over.
