"""From a batch to a model's keyword arguments."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterDataPipe

from cellpipes._datapipes.nodes import flatten
from cellpipes._errors import listing
from cellpipes._stages.tokenize import TokenizeStage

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
        if "input_ids" not in self.named and (self.accepted is None or "input_ids" in self.accepted):
            keys = _token_keys(batch) | keys
        if self.accepted is not None:
            keys = {argument: key for argument, key in keys.items() if argument in self.accepted}
        if not (keys := keys | dict(self.named)):
            raise ValueError(
                f"The model takes {listing(self.accepted or (), 8)}, and the batch has {listing(batch)}. "
                "Match them with Trainer(inputs={argument: key})."
            )
        return {argument: batch[key] for argument, key in keys.items()}


def _token_keys(batch: Mapping[str, Any]) -> dict[str, str]:
    """Return where `tokenize` and `mask_tokens` left what transformers' models take."""
    matrices = [key.removesuffix("_tokens") for key in batch if key.endswith("_tokens")]
    if "input_ids" in batch or not matrices:
        return {}
    if len(matrices) > 1:
        raise ValueError(
            f"The batch has tokens of {listing(matrices)}. Choose, with Trainer(inputs={{'input_ids': "
            f"'{matrices[0]}_tokens', 'attention_mask': '{matrices[0]}_mask'}})."
        )
    keys = {argument: f"{matrices[0]}_{suffix}" for argument, suffix in _TOKEN_SUFFIXES.items()}
    return {argument: key for argument, key in keys.items() if key in batch}


def refuse_negative_padding(pipe: IterDataPipe[Any]) -> None:
    """An embedding fails on it with no word of the cause, and on a GPU ends the process."""
    stages = flatten(pipe)[1]
    if any(stage.name == "map" for stage in stages):
        return
    for stage in stages:
        if isinstance(stage, TokenizeStage) and stage.form.pad < 0:
            raise ValueError(
                f"{stage!r} pads with {stage.form.pad}, which no embedding has. Pass the model's own: "
                "tokenize(..., pad=model.config.pad_token_id)."
            )
