"""Pipes as a Lightning data module."""

import contextlib
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.utils.data import IterDataPipe, SequentialSampler

from cellpipes import Loader
from cellpipes._api.hints import refuse_unknown_options
from cellpipes._runtime.machine import usable_cpus

try:
    from lightning.pytorch import LightningDataModule, Trainer
    from lightning.pytorch.strategies import ModelParallelStrategy
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "lightning":
        raise
    raise ImportError(
        "cellpipes.lightning needs Lightning: run `pip install '.[lightning]'` in the cellpipes folder."
    ) from error

__all__ = ["DataModule"]

_Pipe: TypeAlias = IterDataPipe[Any]
_Pipes: TypeAlias = _Pipe | Sequence[_Pipe] | None

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_RANK_OPTIONS = ("rank", "world_size", "group", "mesh")


def _overfits(trainer: Any) -> bool:
    return bool(trainer.overfit_batches)


class _EpochHook(SequentialSampler):
    """Stands where Lightning looks for a sampler. Under `overfit_batches` it accepts no other class."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        super().__init__(())
        self.set_epoch = set_epoch


class _RepeatingLoader(Loader):
    """A loader that gives its first epoch every time, for `overfit_batches`."""

    @property
    def sampler(self) -> Any:
        return SequentialSampler(())

    def __iter__(self) -> Iterator[Any]:
        self.set_epoch(0)
        return super().__iter__()


class _TrainingLoader(Loader):
    """A loader that keeps step with a Trainer.

    A resumed Trainer may skip an epoch number or split an epoch in two, so the epochs are counted here.
    """

    def __init__(self, pipe: _Pipe, trainer: Trainer, **options: Any) -> None:
        super().__init__(pipe, **options)
        self._trainer = trainer
        self._progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        self._own_epoch: int | None = None
        self._trainer_epoch: int | None = None
        self._resuming = self._is_recounted = False
        # The number of steps taken when a resumed run began a new epoch, until the next iteration.
        self._resumed_at: int | None = None
        # The states around the latest step, and the number of steps before that one.
        self._before = self._after = self._snapshot()
        self._step: int | None = None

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
            state_dict = {"epoch": state_dict["epoch"], "loader": state_dict, "unfinished": True}
        try:
            if state_dict["loader"] is not None:
                super().load_state_dict(state_dict["loader"])
        except (TypeError, ValueError) as error:
            if state_dict["unfinished"]:
                raise
            # Between epochs no cell is at stake, and people do change the batch size or the data there.
            warnings.warn(
                f"Training continues with a pipe that is not the checkpoint's. {error}", stacklevel=2
            )
            state_dict = {**state_dict, "loader": None}
        self._before = self._after = dict(state_dict)
        self._own_epoch, self._step, self._resuming = state_dict["epoch"], None, True

    def _snapshot(self) -> dict[str, Any]:
        try:
            position = super().state_dict()
        except TypeError:  # A sampler or a foreign stage decides the batches.
            position = None
        return {"epoch": self._own_epoch, "loader": position}

    def _on_epoch_start(self, epoch: int) -> None:
        """Lightning calls this after it has restored its counters, and before it acts on them."""
        if self._resuming and self._after["unfinished"] and self._after["loader"] is not None:
            with contextlib.suppress(ValueError):  # If no cut is possible, iteration explains it.
                self._recount(self.datapipe.steps_left())
        elif not _overfits(self._trainer):
            self.set_epoch(epoch)

    def _recount(self, steps_left: int | None) -> None:
        """On other devices an epoch has other steps, so move Lightning's count to end with its last cell."""
        limit, current = self._trainer.limit_train_batches, self._progress.current
        if steps_left is None or current.ready == 0 or (isinstance(limit, int) and limit < len(self)):
            return
        shift = min(len(self) - steps_left, self._trainer.num_training_batches - 1) - current.processed
        for counter in ("ready", "started", "processed", "completed"):
            setattr(current, counter, getattr(current, counter) + shift)
        self._progress.is_last_batch, self._is_recounted = False, True

    def _enter_epoch(self) -> bool:
        """Set the epoch and the position, and tell whether any batch is due."""
        is_due, is_continued = True, False
        resumed_at, self._resumed_at = self._resumed_at, None
        # Without a length the Trainer reads ahead, before it has reset its count of steps.
        is_in_epoch = self._progress.current.ready > 0 and math.isfinite(self._trainer.num_training_batches)
        is_in_epoch, self._is_recounted = is_in_epoch or self._is_recounted, False
        if self._own_epoch is None:
            self._own_epoch = self._trainer.current_epoch
        elif not self._resuming:
            # Early releases of Lightning 2.5 drop what they read ahead on resuming, and iterate again.
            was_trained_on = resumed_at != self._progress.total.processed
            self._own_epoch += was_trained_on and self._trainer_epoch != self._trainer.current_epoch
        elif is_in_epoch and not self._after["unfinished"]:
            is_due = False  # The Trainer has gone back into an epoch that was over.
        elif is_in_epoch and self._after["loader"] is not None:
            super().load_state_dict(self._after["loader"])  # The Trainer's set_epoch may have dropped it.
            is_continued = True
        else:
            self._own_epoch += 1
            self._resumed_at = self._progress.total.processed
            if self._after["unfinished"] and self._after["loader"] is None:
                warnings.warn(
                    "The checkpoint is from the middle of an epoch, but a sampler or a datapipe from outside "
                    "cellpipes decides the batches, so the rest of that epoch comes from a new order. "
                    "Save at the ends of epochs to see each cell once.",
                    stacklevel=2,
                )
        self._trainer_epoch, self._resuming = self._trainer.current_epoch, False
        if not _overfits(self._trainer):
            self.set_epoch(self._own_epoch)
        elif not is_continued:
            self.set_epoch(1)  # Drops a loaded position, which would otherwise be kept in epoch 0.
            self.set_epoch(0)
        return is_due


def _requiring_a_batch(hook: Callable[..., Any], name: str) -> Callable[..., Any]:
    @functools.wraps(hook)
    def checked(self: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        result = hook(self, batch, *arguments, **options)
        if result is None and batch is not None:
            raise TypeError(f"{type(self).__name__}.{name} returned None. End it with `return batch`.")
        return result

    return checked


def _listed(role: str, pipes: _Pipes) -> list[_Pipe]:
    is_several = isinstance(pipes, list | tuple) and role != "train"
    listed: list[Any] = [] if pipes is None else list(pipes) if is_several else [pipes]
    for pipe in listed:
        if not isinstance(pipe, IterDataPipe):
            raise TypeError(
                f"{role} must be a pipe such as cells.batch(256), not {type(pipe).__name__}. "
                "The data module makes the loaders."
            )
    return listed


class DataModule(LightningDataModule):
    """A `LightningDataModule` over pipes, with a new order each epoch, sharding and exact resume.

    Parameters
    ----------
    train, val, test, predict
        A pipe for each stage, or None. All but `train` may be lists of pipes. They are kept as attributes,
        which a subclass may set in `setup`.
    workers, **loader_options
        Passed to each `Loader`. The ranks are by default the Trainer's.

    Examples
    --------
    >>> import cellpipes, cellpipes.simulate
    >>> train, val = cellpipes.open(cellpipes.simulate.multiome(100)).split(0.8)
    >>> data = DataModule(train.shuffle().batch(32).densify(), val.batch(32).densify())
    >>> len(data.train_dataloader())
    3
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Only overrides are wrapped: a hook of our own would make Lightning ignore the model's.
        for name in _TRANSFER_HOOKS:
            if (hook := getattr(cls, name)) is not getattr(LightningDataModule, name):
                is_static = isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
                unbound = functools.wraps(hook)(lambda _, *a, hook=hook, **k: hook(*a, **k))
                setattr(cls, name, _requiring_a_batch(unbound if is_static else hook, name))

    def __init__(
        self,
        train: _Pipe | None,
        val: _Pipes = None,
        test: _Pipes = None,
        predict: _Pipes = None,
        workers: int = 0,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        for role, pipes in (("train", train), ("val", val), ("test", test), ("predict", predict)):
            _listed(role, pipes)
        refuse_unknown_options(loader_options, type(self).__name__)
        inspect.signature(Loader).bind(train, **loader_options)
        self.train, self.val, self.test, self.predict = train, val, test, predict
        self._options = {"workers": workers, **loader_options}
        self._open: dict[str, list[tuple[_Pipe, Loader]]] = {}
        self._to_load: dict[str, Any] | None = None
        self._at_close: dict[str, Any] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "val" and type(self).val_dataloader is DataModule.val_dataloader:
            # Lightning takes a method that differs from its own as a promise of validation data.
            vars(self).pop("val_dataloader", None)
            if value is None:
                vars(self)["val_dataloader"] = functools.partial(LightningDataModule.val_dataloader, self)

    def __str__(self) -> str:
        # Lightning's own would make every loader, and take it for a torch DataLoader.
        lines = [
            f"{role}: {pipe!r}".replace("\n", "\n  ")
            for role in ("train", "val", "test", "predict")
            for pipe in _listed(role, getattr(self, role, None))
        ]
        return "\n  ".join([type(self).__name__, *lines])

    def __getstate__(self) -> dict[str, Any]:
        # Spawned ranks make their own loaders, and an earlier Trainer still holds its closed ones.
        return {**vars(self), "_open": {}, "trainer": None}

    def train_dataloader(self) -> Any:
        """Give the loader of `train`, which stays the same until the pipe changes or the stage ends."""
        loader = self._loaders("train")
        if self._to_load and isinstance(loader, _TrainingLoader):
            loader.load_state_dict(self._to_load)
            self._to_load = None
        return loader

    def val_dataloader(self) -> Any:
        """Give the loader or loaders of `val`."""
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        """Give the loader or loaders of `test`."""
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        """Give the loader or loaders of `predict`."""
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """Give the training position and seed. Lightning restores these from every kind of checkpoint."""
        for _, loader in self._open.get("train", ()):
            if isinstance(loader, _TrainingLoader):
                return {"train": loader.state_dict()}
        return {"train": self._to_load} if self._to_load else self._at_close

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next fit continue from `state_dict`."""
        if self.trainer is None or self.trainer.state.fn in (None, "fit"):
            self._to_load = state_dict.get("train")

    def teardown(self, stage: str) -> None:
        """Stop the workers and threads of this stage's loaders."""
        if stage == "fit":
            self._at_close, self._to_load = DataModule.state_dict(self), None
        for role in _ROLES_OF_STAGE.get(stage) or list(self._open):
            self._close(role)

    def on_exception(self, exception: BaseException) -> None:
        """Stop the loaders, since Lightning skips `teardown` after an error."""
        DataModule.teardown(self, (self.trainer and self.trainer.state.fn) or "fit")

    def _loaders(self, role: str) -> Loader | list[Loader]:
        given = getattr(self, role)
        if given is None:
            raise ValueError(f"This data module has no {role} pipe. Pass it as DataModule(..., {role}=pipe).")
        pipes = _listed(role, given)
        if [id(pipe) for pipe in pipes] != [id(pipe) for pipe, _ in self._open.get(role, ())] or (
            role == "train" and getattr(self._open[role][0][1], "_trainer", None) is not self.trainer
        ):
            self._close(role)
            self._open[role] = [(pipe, self._make_loader(role, pipe)) for pipe in pipes]
        loaders = [loader for _, loader in self._open.get(role, ())]
        return loaders if isinstance(given, list | tuple) else loaders[0]

    def _make_loader(self, role: str, pipe: _Pipe) -> Loader:
        if self.trainer is None:
            return Loader(pipe, **self._options)
        options = self._options
        if all(options.get(name) is None for name in _RANK_OPTIONS):
            options = {**options, **_ranks_of(self.trainer)}
        if options.get("threads") is None and self.trainer.num_devices > 1:
            options = {**options, "threads": usable_cpus(ranks=self.trainer.num_devices)}
        if role == "train":
            return _TrainingLoader(pipe, self.trainer, **options)
        is_overfitting = _overfits(self.trainer) and self.trainer.state.fn == "fit"
        return (_RepeatingLoader if is_overfitting else Loader)(pipe, **options)

    def _close(self, role: str) -> None:
        for _, loader in self._open.pop(role, ()):
            loader.shutdown()


def _ranks_of(trainer: Trainer) -> dict[str, Any]:
    """Give the Trainer's data-parallel ranks, unless they are those of the process group."""
    if not trainer._accelerator_connector.use_distributed_sampler:
        return {"rank": 0, "world_size": 1}
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return {"mesh": trainer.strategy.device_mesh, "mesh_dims": "data_parallel"}
    ranks = trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
    if dist.is_available() and dist.is_initialized() and ranks["num_replicas"] == dist.get_world_size():
        return {}  # The loaders then share rank 0's seed and check that their pipes agree.
    return {"rank": ranks["rank"], "world_size": ranks["num_replicas"]}
