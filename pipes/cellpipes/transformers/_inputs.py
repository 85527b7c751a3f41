"""From a batch to a model's keyword arguments."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._api.batches import Batches
from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import listing
from cellpipes._runtime.resources import Resources
from cellpipes._stages.schema import DescribedStage, Schema
from cellpipes._tokens.tokenize import TokenizeStage
from cellpipes._torch.nodes import flatten, stages_of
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
