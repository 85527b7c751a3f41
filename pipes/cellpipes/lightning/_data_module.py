"""The data module: it makes a loader for each pipe, on the Trainer's ranks."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lightning.pytorch import LightningDataModule

from cellpipes import Loader
from cellpipes._hints import refuse_unknown_options
from cellpipes._runtime.machine import usable_cpus
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes.lightning._loaders import EvaluationLoader, RepeatingLoader, TrainingLoader, overfits, ranks_of

_Pipe: TypeAlias = IterDataPipe[Any]
_Pipes: TypeAlias = _Pipe | Sequence[_Pipe] | None

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_ROLES_OF_STAGE = {"fit": ("train", "val"), "validate": ("val",), "test": ("test",), "predict": ("predict",)}
_RANK_OPTIONS = ("rank", "world_size", "group", "mesh")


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
        Passed to each `Loader`. The ranks are by default the Trainer's. `steps` is for `train` alone, and
        sets the length of the Trainer's epochs.

    Examples
    --------
    >>> import lightning, cellpipes.simulate
    >>> from lightning.pytorch.demos import BoringModel
    >>> from cellpipes.lightning import DataModule
    >>> def prepare(cells):
    ...     return cells.batch(32).densify().map(lambda batch: batch["X"])
    >>> train, val = cellpipes.open(cellpipes.simulate.multiome(100, n_genes=32)["rna"]).split(0.8)
    >>> data = DataModule(prepare(train.shuffle()), prepare(val), test=prepare(val), predict=prepare(val))
    >>> trainer = lightning.Trainer(max_epochs=1, barebones=True)
    >>> trainer.fit(BoringModel(), datamodule=data)
    >>> trainer.global_step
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

    def __setattr__(self, name: str, value: object) -> None:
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
        """Return the loader of `train`, which stays the same until the pipe changes or the stage ends.

        Examples
        --------
        >>> len(data.train_dataloader())
        3
        """
        loader = self._loaders("train")
        if isinstance(loader, TrainingLoader):
            loader.on_reload()
            if self._to_load:
                loader.load_state_dict(self._to_load)
                self._to_load = None
        return loader

    def val_dataloader(self) -> Any:
        """Return the loader or loaders of `val`.

        Examples
        --------
        >>> [len(batch) for batch in data.val_dataloader()]
        [20]
        """
        return self._loaders("val")

    def test_dataloader(self) -> Any:
        """Return the loader or loaders of `test`.

        Examples
        --------
        >>> [len(batch) for batch in data.test_dataloader()]
        [20]
        """
        return self._loaders("test")

    def predict_dataloader(self) -> Any:
        """Return the loader or loaders of `predict`.

        Examples
        --------
        >>> [len(batch) for batch in data.predict_dataloader()]
        [20]
        """
        return self._loaders("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the training position and seed. Lightning restores these from every kind of checkpoint.

        Examples
        --------
        >>> data.state_dict()["train"]["epoch"]
        0
        """
        for _, loader in self._open.get("train", ()):
            if isinstance(loader, TrainingLoader):
                return {"train": loader.state_dict()}
        return {"train": self._to_load} if self._to_load else self._at_close

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next fit continue from `state_dict`.

        Parameters
        ----------
        state_dict
            What `state_dict` returned. `Trainer.fit(ckpt_path=...)` passes it for you.

        Examples
        --------
        >>> resumed = DataModule(data.train)
        >>> resumed.load_state_dict(data.state_dict())
        >>> resumed.state_dict() == data.state_dict()
        True
        """
        if self.trainer is None or self.trainer.state.fn in (None, "fit"):
            self._to_load = state_dict.get("train")

    def teardown(self, stage: str) -> None:
        """Stop the workers and threads of this stage's loaders.

        Parameters
        ----------
        stage
            "fit", "validate", "test" or "predict".

        Examples
        --------
        >>> loader = data.train_dataloader()
        >>> data.teardown("fit")
        >>> data.train_dataloader() is loader
        False
        """
        if stage == "fit":
            self._at_close, self._to_load = DataModule.state_dict(self), None
        for role in _ROLES_OF_STAGE.get(stage) or list(self._open):
            self._close(role)

    def on_exception(self, exception: BaseException) -> None:
        """Stop the loaders, since Lightning skips `teardown` after an error.

        Parameters
        ----------
        exception
            The error, which Lightning raises afterwards.

        Examples
        --------
        >>> loader = data.train_dataloader()
        >>> data.on_exception(KeyboardInterrupt())
        >>> data.train_dataloader() is loader
        False
        """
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
        options = self._options if role == "train" else {**self._options, "steps": None}
        if self.trainer is None:
            return Loader(pipe, **options)
        if all(options.get(name) is None for name in _RANK_OPTIONS):
            options = {**options, **ranks_of(self.trainer)}
        if options.get("threads") is None and self.trainer.num_devices > 1:
            options = {**options, "threads": usable_cpus(ranks=self.trainer.num_devices)}
        if role == "train":
            return TrainingLoader(pipe, self.trainer, **options)
        is_overfitting = overfits(self.trainer) and self.trainer.state.fn == "fit"
        return (RepeatingLoader if is_overfitting else EvaluationLoader)(pipe, **options)

    def _close(self, role: str) -> None:
        for _, loader in self._open.pop(role, ()):
            loader.shutdown()
