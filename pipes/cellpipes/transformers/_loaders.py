"""A `Loader` as `Trainer` wants to see it: batches as keyword arguments, and results in the cells' order."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import find_batch_size, recursively_apply
from torch.utils.data import BatchSampler
from transformers.trainer_utils import EvalLoopOutput, has_length

from cellpipes._api.batches import Batches
from cellpipes._api.loader import Loader
from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import listing
from cellpipes._feeds.selection import SelectionFeed
from cellpipes._obs.results import find_places
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._tokens.tokenize import TokenizeStage
from cellpipes._torch import datapipes
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import SourceNode, feed_of, flatten, stages_of
from cellpipes._torch.session import LikeDataLoader
from cellpipes._types import Array
from cellpipes._values.batch import Batch

_TOKEN_SUFFIXES = {"input_ids": "tokens", "attention_mask": "mask", "labels": "labels"}


@dataclass(frozen=True)
class ModelInputs:
    # Model argument to batch key, as the user asked.
    named: Mapping[str, str]
    # The model's arguments, or None to pass every key on.
    accepted: Collection[str] | None

    def __call__(self, batch: object) -> dict[str, Any]:
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"Trainer needs batches with keys, not a {type(batch).__name__}. Map it to a dict."
            )
        if missing := [key for key in self.named.values() if key not in batch]:
            raise KeyError(f"inputs= names {listing(missing)}, but the batch has {listing(batch)}.")
        keys = {key: key for key in batch}
        if self.accepted is None or "input_ids" in self.accepted:
            keys = _token_keys(batch, self.named.get("input_ids")) | keys
        if self.accepted is not None:
            keys = {argument: key for argument, key in keys.items() if argument in self.accepted}
        if not (keys := keys | dict(self.named)):
            raise ValueError(
                f"The model takes {listing(self.accepted or (), 8)}, and the batch has {listing(batch)}. "
                "Match them with Trainer(inputs={argument: key})."
            )
        return {argument: batch[key] for argument, key in keys.items()}

    def takes(self, key: str) -> bool:
        return self.accepted is None or key in self.accepted or key in self.named.values()


def _token_keys(batch: Mapping[str, Any], chosen: str | None) -> dict[str, str]:
    """Return where `tokenize` and `mask_tokens` left the tokens, with their mask and labels."""
    candidates = [chosen] if chosen else [] if "input_ids" in batch else batch
    matrices = [key.removesuffix("_tokens") for key in candidates if key.endswith("_tokens")]
    if not matrices:
        return {}
    if len(matrices) > 1:
        raise ValueError(
            f"The batch has tokens of {listing(matrices)}. Choose, with "
            f"Trainer(inputs={{'input_ids': '{matrices[0]}_tokens'}})."
        )
    keys = {argument: f"{matrices[0]}_{suffix}" for argument, suffix in _TOKEN_SUFFIXES.items()}
    return {argument: key for argument, key in keys.items() if key in batch}


@dataclass(frozen=True, eq=False, repr=False)
class _DropStage(DescribedStage):
    keys: frozenset[str]

    name = "drop"

    def schema_after(self, schema: Schema) -> Schema:
        kept = {key: matrix for key, matrix in schema.matrices.items() if key not in self.keys}
        return replace(schema, matrices=kept)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        if not isinstance(batch, Mapping):
            return batch
        return Batch({key: value for key, value in batch.items() if key not in self.keys})


def without_unused_matrices(pipe: Batches, inputs: ModelInputs) -> Batches:
    """Keep the counts behind the tokens from being copied out of a worker, or to a GPU.

    A pipe with no tokens is left alone: its rows may go to a GPU packed, which a stage here would prevent.
    """
    unused = frozenset(key for key in pipe.var if not inputs.takes(key))
    return pipe._then(_DropStage(unused)) if unused and stages_of(pipe, TokenizeStage) else pipe


def refuse_negative_padding(pipe: IterDataPipe[Any]) -> None:
    """An embedding fails on it with no word of the cause, and on a GPU ends the process."""
    stages = flatten(pipe)[1]
    if any(stage.name == "map" for stage in stages):
        return
    for stage in stages:
        if isinstance(stage, TokenizeStage) and stage.layout.pad < 0:
            raise ValueError(
                f"{stage!r} pads with {stage.layout.pad}, which no embedding has. Pass the model's own: "
                "tokenize(..., pad=model.config.pad_token_id)."
            )


class ModelBatches(LikeDataLoader):
    """A loader's batches as a model's keyword arguments."""

    def __init__(self, loader: Loader, inputs: ModelInputs) -> None:
        self.loader, self._inputs = loader, inputs
        self.feed = feed_of(loader.datapipe.pipe)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def n_cells(self) -> int | None:
        """The cells of an epoch, over all ranks."""
        plan = self.feed.plan
        if plan is not None and self.loader.datapipe.by_steps is not None:
            return len(self) * plan.batching.size * self.loader.datapipe.sharding.ranks().world_size
        return None if plan is None else plan.order.length(plan.count)


class TrainingBatches(ModelBatches):
    """To resume, an older `Trainer` builds a `DataLoader` around `sampler` and drops its first batches.

    The loader has already moved past them, so the sampler gives placeholders that cost no read.
    """

    def __init__(self, loader: Loader, inputs: ModelInputs, steps_done: int) -> None:
        super().__init__(loader, inputs)
        self.set_epoch = loader.set_epoch
        self.sampler = _Sampler(self, steps_done)
        self.steps_done = steps_done
        is_planned = self.feed.plan is not None or not loader.datapipe.has_equal_epochs
        self._steps = len(loader) if is_planned and has_length(loader) else None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.loader.datapipe.has_equal_epochs:
            # Trainer leaves an epoch running after its last batch, and `len` would count that one.
            self.loader.datapipe.epochs.finish()
        if self._steps is not None and self._steps != len(self.loader):
            raise ValueError(
                f"Trainer takes {self._steps} steps in every epoch, but epoch {self.loader.epoch} of this "
                f"pipe has {len(self.loader)}. "
                "Pass pipe.loader(steps=...) in place of the pipe, or use .shuffle() and not .sample()."
            )
        return map(self._inputs, self.loader)


class _Sampler(BatchSampler):
    def __init__(self, batches: TrainingBatches, steps_done: int) -> None:
        self._batches, self._steps_done = batches, steps_done
        self.set_epoch = batches.set_epoch

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(itertools.repeat(None, self._steps_done), self._batches)


class EvaluationBatches(ModelBatches, DataLoaderStateMixin):  # type: ignore[misc]
    """Always the first epoch, so that masks and draws are the same in every evaluation."""

    def __init__(self, loader: Loader, inputs: ModelInputs, *, is_own: bool, is_prediction: bool) -> None:
        super().__init__(loader, inputs)
        # False if the user made the loader, and may use it again.
        self.is_own = is_own
        self.is_prediction = is_prediction
        self.gradient_state = GradientState()
        # The size of the latest batch, and the `index` of each so far that had one.
        self.batch_cells = 0
        self.indices: list[torch.Tensor] = []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self.loader.set_epoch(0)
        self.indices = []
        self.begin()  # `batch_eval_metrics` asks accelerate which batch is the last.
        try:
            for batch, following in itertools.pairwise(itertools.chain(self.loader, [None])):
                self.end_of_dataloader = following is None
                inputs = self._inputs(batch)
                index = batch.get("index") if isinstance(batch, Mapping) else None
                if self.is_prediction and isinstance(index, torch.Tensor):
                    self.indices.append(index.clone())
                self.batch_cells = find_batch_size(index if isinstance(index, torch.Tensor) else inputs)
                yield inputs
        finally:
            self.end()


def gather_uneven(accelerator: Accelerator, results: Any) -> Any:
    """Concatenate each tensor over the ranks. accelerate's own gather needs equal lengths."""
    if accelerator.num_processes == 1:
        return results

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    return recursively_apply(gather, results)


def _unknown_order(cause: str, remedy: str) -> ValueError:
    return ValueError(f"predict gives its rows in the order of the cells, but {cause}. {remedy}")


def in_cells_order(
    accelerator: Accelerator, output: EvalLoopOutput, pipe: IterDataPipe[Any], indices: Sequence[torch.Tensor]
) -> EvalLoopOutput:
    """Sort the predictions and labels by the cells' positions, given each batch's `index`."""
    feeds = [feed_of(node) for node in datapipes.walk(pipe) if isinstance(node, SourceNode)]
    selections = [feed.selection for feed in feeds if isinstance(feed, SelectionFeed)]
    if output.predictions is None or not selections:
        return output
    cells = selections[0]
    if any(other.source is not cells.source or other.rows is not cells.rows for other in selections):
        raise _unknown_order("this pipe joins several Cells", "Call predict on a pipe of each.")
    if not indices:
        plan = feed_of(pipe).plan
        is_plain = plan is not None and plan.batching.groups is None and not feed_of(pipe).is_shuffled
        if is_plain and accelerator.num_processes == 1:
            return output
        raise _unknown_order('these batches have no "index"', "Keep that key in your functions' results.")

    gathered = [gather_uneven(accelerator, index.to(accelerator.device)).cpu() for index in indices]
    came = torch.cat([index.flatten() for index in gathered]).numpy()
    if (positions := find_places(cells.rows_at(np.arange(len(cells))), came)) is None:
        raise _unknown_order(
            'this pipe gave a cell more than once, or changed its "index"',
            "Leave out .sample(), .cycle() and their like, or loop over pipe.loader().",
        )
    order = np.argsort(positions)
    if (order == np.arange(len(order))).all():
        return output
    reordered: list[Array] = []

    def take(array: Array) -> Array:
        reordered.append(array)
        return array[order]

    def has_cell_rows(value: object) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == order.shape

    predictions = recursively_apply(take, output.predictions, test_type=has_cell_rows)
    if not reordered:
        raise _unknown_order(
            f"no result is an array with a row for each of the {len(order):,} cells",
            "Return one row for each cell and keep eval_do_concat_batches=True, or loop over pipe.loader().",
        )
    labels = recursively_apply(take, output.label_ids, test_type=has_cell_rows)
    return output._replace(predictions=predictions, label_ids=labels)
