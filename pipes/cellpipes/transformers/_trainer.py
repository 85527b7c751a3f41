"""The trainer and its checkpoints. Only this module uses private names of transformers.

A pipe with a sampler or a third-party stage has no position. Its checkpoint holds what fixes its order, and
`Trainer` reads and drops the batches that it has trained on.
"""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import EvalLoopOutput, get_last_checkpoint, has_length

from cellpipes._api.batches import Batches
from cellpipes._api.cells import Cells
from cellpipes._api.loader import Loader
from cellpipes._engine.ranks import differences
from cellpipes._errors import warn
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes.transformers._loaders import (
    EvaluationBatches,
    ModelBatches,
    ModelInputs,
    TrainingBatches,
    gather_uneven,
    in_cells_order,
    refuse_negative_padding,
    without_unused_matrices,
)

_STATE_FILE = "cellpipes_loader.json"
_ORDER_FILE = "cellpipes_order.json"
_BEGIN_ANEW = "set ignore_data_skip=True to begin an epoch anew"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose datasets may be pipes, or loaders of them.

    The pipe sets the batch size, shards among the ranks, and resumes from a checkpoint with its next batch.
    Any other dataset is treated as usual.

    Parameters
    ----------
    *arguments, **options
        Those of `transformers.Trainer`.
    inputs
        Model argument to batch key, such as `{"labels": "cell_type"}`. By default the tokens of `tokenize`
        are `input_ids` and `attention_mask`, the labels of `mask_tokens` are `labels`, and other keys go to
        the arguments of their own names.

    Examples
    --------
    >>> import transformers, cellpipes.simulate
    >>> from cellpipes.transformers import Trainer
    >>> cells = cellpipes.open(cellpipes.simulate.multiome(100, n_genes=50)["rna"])
    >>> pipe = cells.shuffle(seed=0).batch(25).tokenize("X", 8, pad=50).mask_tokens("X", token=51)
    >>> config = transformers.BertConfig(vocab_size=52, hidden_size=12, num_hidden_layers=1)
    >>> arguments = transformers.TrainingArguments("checkpoints", num_train_epochs=1, report_to=[])
    >>> trainer = Trainer(transformers.BertForMaskedLM(config), arguments, train_dataset=pipe)
    >>> trainer.num_examples(trainer.get_train_dataloader())
    100
    """

    def __init__(self, *arguments: Any, inputs: Mapping[str, str] | None = None, **options: Any) -> None:
        for name in ("train_dataset", "eval_dataset"):
            if _is_ours(options.get(name)) and options.get("data_collator") is not None:
                raise TypeError("A pipe's batches are not collated. To change them, end it with .map(fn).")
        super().__init__(*arguments, **options)
        # Our override would hide that this is gone, and checkpoints would lack the loader's position.
        if not hasattr(transformers.Trainer, "_save_rng_state"):
            raise RuntimeError(
                f"transformers {transformers.__version__} has no Trainer._save_rng_state, through which "
                "cellpipes saves its position. Upgrade cellpipes, or install an earlier transformers."
            )
        self._named_inputs = dict(inputs or {})
        self._checkpoint: str | None = None
        self._training: TrainingBatches | None = None
        self._evaluating: EvaluationBatches | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """Train, and save the pipe's position with each checkpoint.

        Parameters
        ----------
        resume_from_checkpoint
            A checkpoint's folder, or True for the last one. Training goes on with the batch after it.
        *arguments, **options
            Those of `transformers.Trainer.train`.

        Examples
        --------
        >>> trainer.train().global_step  # doctest: +ELLIPSIS
        {'train_runtime': ...}
        4
        """
        given = resume_from_checkpoint
        self._checkpoint = get_last_checkpoint(self.args.output_dir) if given is True else given or None
        try:
            return super().train(given, *arguments, **options)
        finally:
            if self._training is not None and self._training.loader is not self.train_dataset:
                self._training.loader.shutdown()
            self._checkpoint = self._training = None

    def get_train_dataloader(self) -> Any:
        """Return the training batches as the model's keyword arguments, with the pipe's batch size.

        Examples
        --------
        >>> inputs = next(iter(trainer.get_train_dataloader()))
        >>> sorted(inputs), inputs["input_ids"].shape
        (['attention_mask', 'input_ids', 'labels'], torch.Size([25, 8]))
        """
        if not _is_ours(self.train_dataset):
            return super().get_train_dataloader()
        loader, steps_done = self._loader(self.train_dataset), 0
        if self._checkpoint is not None and not self.args.ignore_data_skip:
            steps_done = _load_position(loader, self._checkpoint, self.args.gradient_accumulation_steps)
        batches = TrainingBatches(loader, self._model_inputs(), steps_done)
        if self.is_in_train and self._training is None:  # A callback may ask for another, to look at.
            self._training = batches
        return batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        # Skip nothing if the loader has moved past those batches. Older releases do not call this.
        if isinstance(dataloader, TrainingBatches) and dataloader.steps_done == num_batches:
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[given] if isinstance(given, str) else given
        return (
            self._for_evaluation(dataset) if _is_ours(dataset) else super().get_eval_dataloader(eval_dataset)
        )

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _is_ours(test_dataset):
            return self._for_evaluation(test_dataset, is_prediction=True)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> int:
        known = dataloader.n_cells if isinstance(dataloader, ModelBatches) else None
        return int(super().num_examples(dataloader)) if known is None else known

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        total: int = super().get_total_train_batch_size(args)
        size = None if self._training is None else self._training.feed.batch_size
        return total // self._train_batch_size * size if size else total

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> EvalLoopOutput:
        if not isinstance(dataloader, EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        with ExitStack() as restore:
            for owner, name, value in (
                (self, "_evaluating", dataloader),
                (self, "gather_function", partial(gather_uneven, self.accelerator)),
                # Trainer repeats each loss this many times. `prediction_step` gives one for each cell.
                (self.args, "per_device_eval_batch_size", 1),
                # With this, it multiplies the loss by the number of ranks, even if the model takes a mean.
                (self.args, "average_tokens_across_devices", False),
            ):
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            if dataloader.is_own:
                restore.callback(dataloader.loader.shutdown)
            output = super().evaluation_loop(dataloader, *arguments, **options)
        if not dataloader.is_prediction:  # Metrics have been computed, and `evaluate` returns no rows.
            return output
        return in_cells_order(self.accelerator, output, dataloader.loader.datapipe.pipe, dataloader.indices)

    def prediction_step(self, *arguments: Any, **options: Any) -> tuple[Any, Any, Any]:
        loss, logits, labels = super().prediction_step(*arguments, **options)
        if self._evaluating is not None and loss is not None:
            loss = loss.expand(self._evaluating.batch_cells)
        return loss, logits, labels

    def _save_rng_state(self, output_dir: str) -> None:
        """Trainer calls this for each checkpoint that can be resumed from, before it marks it complete."""
        super()._save_rng_state(output_dir)
        if self._training is not None and self.args.should_save:
            _save_position(self._training.loader, output_dir, self.args.gradient_accumulation_steps)

    def _for_evaluation(
        self, dataset: IterDataPipe[Any] | Loader, is_prediction: bool = False
    ) -> EvaluationBatches:
        loader = self._loader(dataset)
        return EvaluationBatches(
            loader, self._model_inputs(), is_own=loader is not dataset, is_prediction=is_prediction
        )

    def _model_inputs(self) -> ModelInputs:
        self._set_signature_columns_if_needed()
        # Trainer lists these two for its collator to rename. Here they would be obs columns by chance.
        for_collator = {"label", "label_ids"} - set(self.label_names)
        accepted = [name for name in self._signature_columns if name not in for_collator]
        return ModelInputs(self._named_inputs, accepted if self.args.remove_unused_columns else None)

    def _loader(self, dataset: IterDataPipe[Any] | Loader) -> Loader:
        if isinstance(dataset, Loader):
            return dataset
        if super().get_total_train_batch_size(self.args) != (
            self._train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        ):
            raise ValueError(
                "Some of these ranks share a model, and so need the same batches. In place of the pipe, give "
                "pipe.loader(mesh=..., mesh_dims=...) with the data-parallel dimensions."
            )
        inputs = self._model_inputs()
        if "input_ids" in (inputs.accepted or ()):
            refuse_negative_padding(dataset)
        pipe = without_unused_matrices(Batches(dataset), inputs)
        if self.args.device.type != "cpu":
            pipe = pipe.to(self.args.device)
        start_method = getattr(self.args, "dataloader_multiprocessing_context", None)
        return pipe.loader(self.args.dataloader_num_workers, start_method=start_method)


def _is_ours(dataset: object) -> bool:
    if isinstance(dataset, Cells):
        raise TypeError("Trainer takes batches, not cells. Pass cells.shuffle(seed=0).batch(size).")
    return isinstance(dataset, Batches | Loader)


def _save_position(loader: Loader, checkpoint: str, accumulation_steps: int) -> None:
    session = loader.datapipe
    if session.graph.plan is not None:
        Path(checkpoint, _STATE_FILE).write_text(json.dumps(loader.state_dict()))
        return
    position, layout = session.epochs.position, _layout(loader, accumulation_steps)
    state = {
        "epoch": position.epoch,
        "steps": position.steps,
        "layout": layout,
        "order": session.order_state(),
    }
    Path(checkpoint, _ORDER_FILE).write_text(json.dumps(state))


def _load_position(loader: Loader, checkpoint: str, accumulation_steps: int) -> int:
    """Prepare the loader to continue the checkpoint's run, and return the steps that it has moved past."""
    progress = _read(checkpoint, "trainer_state.json")
    # Trainer finds its own place from the optimizer's steps, as if every epoch had been like today's.
    epoch, updates = 0, progress["global_step"]
    if has_length(loader):
        epoch, updates = divmod(updates, max(-(-len(loader) // accumulation_steps), 1))
    due = (epoch, updates * accumulation_steps)

    if Path(checkpoint, _STATE_FILE).is_file():
        loader.load_state_dict(_read(checkpoint, _STATE_FILE))
        if (counter := loader.datapipe.by_steps) and loader.datapipe.epochs.position.steps == counter.steps:
            loader.set_epoch(loader.epoch + 1)  # A whole iteration has been trained on.
        position = loader.datapipe.epochs.position
        steps = 0 if position.finished else position.steps
        if (steps and loader.datapipe.steps_left() is not None) or (loader.epoch, steps) != due:
            raise _misplaced(checkpoint, (loader.epoch, steps), due)
        return steps

    if Path(checkpoint, _ORDER_FILE).is_file():
        _load_order(loader, checkpoint, accumulation_steps, due)
    elif updates and not _may_be_same_run(loader, progress["epoch"], due):
        raise ValueError(
            f"{checkpoint} is from the middle of an epoch and has no position of a cellpipes loader, so "
            "skipping batches could repeat and lose cells. Resume from the end of an epoch, or "
            f"{_BEGIN_ANEW}."
        )
    if updates and loader.datapipe.graph.has_random_sampler:
        raise ValueError(
            f"{checkpoint} is from the middle of an epoch, and the sampler of .batch_from() may not list "
            "that epoch's batches again, so cells could be repeated and lost. Use .batch(), resume from the "
            f'end of an epoch (save_strategy="epoch"), or {_BEGIN_ANEW}.'
        )
    if updates:
        warn(
            f"This pipe has no position, so Trainer reads the {due[1]:,} batches that it skips, which may be "
            "slow. A pipe of .batch() and cellpipes' own stages reads none."
        )
    return 0


def _load_order(loader: Loader, checkpoint: str, accumulation_steps: int, due: tuple[int, int]) -> None:
    state, layout = _read(checkpoint, _ORDER_FILE), _layout(loader, accumulation_steps)
    if found := differences(state["layout"], layout, "in the checkpoint", "here"):
        raise ValueError(
            f"{checkpoint} counts its steps otherwise:{found}\nUse its values, or {_BEGIN_ANEW}."
        )
    loader.datapipe.load_order_state(state["order"])
    saved = (state["epoch"], state["steps"])
    if due != (saved if saved[1] != layout["steps in an epoch"] else (saved[0] + 1, 0)):
        raise _misplaced(checkpoint, saved, due)


def _may_be_same_run(loader: Loader, epochs_done: float, due: tuple[int, int]) -> bool:
    """Check what can be checked of a checkpoint from a release that saved nothing for such a pipe."""
    if loader.datapipe.graph.plan is not None or loader.datapipe.has_drawn_seed:
        return False
    return (
        math.isclose(epochs_done, due[0] + due[1] / len(loader)) if has_length(loader) else epochs_done <= 1
    )


def _layout(loader: Loader, accumulation_steps: int) -> dict[str, int | None]:
    return {
        "ranks": loader.datapipe.sharding.ranks().world_size,
        "gradient_accumulation_steps": accumulation_steps,
        "steps in an epoch": len(loader) if has_length(loader) else None,
    }


def _read(checkpoint: str, name: str) -> Any:
    return json.loads(Path(checkpoint, name).read_text())


def _misplaced(checkpoint: str, saved: tuple[int, int], due: tuple[int, int]) -> ValueError:
    return ValueError(
        f"{checkpoint} was saved after batch {saved[1]} of epoch {saved[0]}, and Trainer would continue "
        f"after batch {due[1]} of epoch {due[0]}, on today's ranks. Resume with the same number of ranks and "
        f"gradient_accumulation_steps, and a pipe that has a length, or {_BEGIN_ANEW}."
    )
