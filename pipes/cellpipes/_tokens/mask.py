"""`mask_tokens`: hide some tokens, or their values, and keep them as labels."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe

from cellpipes._engine.stage import BatchInfo
from cellpipes._kernels.draws import DRAW_BITS
from cellpipes._rowpass.operations import PerFeature
from cellpipes._rowpass.transforms import suits_kernels
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import RandomStage, Schema, value_at
from cellpipes._tokens.flat_rows import draw, one_of
from cellpipes._tokens.kernels import NO_LABEL, Limits, mask_rows
from cellpipes._tokens.tokenize import TokenizeStage, as_number, as_token
from cellpipes._torch.nodes import schema_of, stages_of
from cellpipes._types import Array
from cellpipes._values.containers import with_items
from cellpipes._values.tensors import output_allocator, output_tensor, tensor_if_array


class MaskTokensStage(RandomStage, PinningStage):
    name = "mask_tokens"
    is_cellwise = True

    def __init__(
        self,
        pipe: IterDataPipe[Any],
        key: str,
        share: float,
        token: float,
        values: bool,
        keep: float,
        randomize: float,
    ) -> None:
        makers = _tokenizers(pipe, key, values)
        schema_of(pipe).require_free(f"{key}_labels", self.name)
        share, keep, randomize = _share("share", share), _share("keep", keep), _share("randomize", randomize)
        if keep + randomize > 1:
            raise ValueError(
                f"keep and randomize are shares of the chosen tokens, but sum to {keep + randomize}."
            )
        if values and randomize:
            raise ValueError("randomize puts in other features' tokens, so it cannot go with values=True.")
        self.token = as_number("token", token) if values else as_token("token", token)
        for maker in () if values else makers:
            maker.refuse_taken(maker.width, token=int(self.token))
        self.key, self.share, self.values, self._maker = key, share, bool(values), makers[0]
        self._identity = f"mask_tokens:{key}:{share}:{self.token}:{self.values}:{keep}:{randomize}"
        parts = 1, 1 - keep, max(1 - keep - randomize, 0)
        self._limits = Limits(*(round(share * part * (1 << DRAW_BITS)) for part in parts))
        others = [_feature_tokens(maker) for maker in makers] if randomize else [np.empty(0, np.int64)]
        self._random_tokens = PerFeature(np.unique(np.concatenate(others)))

    def __repr__(self) -> str:
        return f"mask_tokens({self.key!r}, {self.share:g})"

    def identity(self) -> str:
        return self._identity

    def schema_after(self, schema: Schema) -> Schema:
        row_bytes = (4 if self.values else 8) * self._maker.length
        return schema.with_keys(f"{self.key}_labels", row_bytes=row_bytes)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        hidden = f"{self.key}_values" if self.values else f"{self.key}_tokens"
        keys = f"{self.key}_tokens", f"{self.key}_mask", hidden
        tokens, is_real, source = inputs = [tensor_if_array(value_at(batch, key, self.name)) for key in keys]
        if not all(isinstance(x, torch.Tensor) and x.ndim == 2 and x.shape == tokens.shape for x in inputs):
            raise ValueError(
                f".mask_tokens() needs {list(dict.fromkeys(keys))} as tensors of one shape, cells by tokens. "
                "Put it before any .map() that changes them."
            )
        if not source.dtype.is_signed:
            raise TypeError(f".mask_tokens() got {hidden!r} as {source.dtype}, which cannot hold {NO_LABEL}.")
        is_real, seed, limits = is_real.bool(), self.seed(info), self._limits
        cls, eos, others = self._maker.layout.cls, self._maker.layout.eos, self._random_tokens
        if all(map(suits_kernels, inputs)):
            resources = self.with_pinning(resources)
            ids, flags, shown = (np.ascontiguousarray(each.numpy()) for each in (tokens, is_real, source))
            made = [output_allocator(resources)(shown.shape, shown.dtype) for _ in range(2)]
            mask_rows(ids, flags, cls, eos, shown, self.token, others.values, limits, seed, *made)
            out, labels = (output_tensor(each, resources) for each in made)
        else:
            rows, places = (torch.arange(size, device=tokens.device) for size in tokens.shape)
            is_gene = is_real & (tokens != cls) & (tokens != eos)
            drawn, out = draw(seed, rows[:, None], places).where(is_gene, limits.chosen), source
            if len(others.values):
                table = others.on(tokens.device, source.dtype)
                out = table[one_of(len(table), drawn)].where(drawn < limits.changed, source)
            labels = source.where(drawn < limits.chosen, NO_LABEL)
            out = out.masked_fill(drawn < limits.masked, self.token)
        return with_items(batch, {hidden: out, f"{self.key}_labels": labels})


def _tokenizers(pipe: IterDataPipe[Any], key: str, values: bool) -> list[TokenizeStage]:
    """Return the stages that made the tokens, which know the special ones. Joined pipes have one each."""
    every = stages_of(pipe, TokenizeStage)
    makers = [stage for stage in every if stage.key == key]
    if not makers:
        raise KeyError(
            f".mask_tokens({key!r}) must come after .tokenize({key!r}, ...). "
            f"The matrices that this pipe tokenizes are {[stage.key for stage in every]}."
        )
    if len({(stage.layout.cls, stage.layout.eos) for stage in makers}) > 1:
        raise ValueError(f"{key!r} is tokenized with different special tokens. Mask each pipe on its own.")
    if values and not all(stage.has_values for stage in makers):
        raise ValueError(f".mask_tokens(values=True) needs .tokenize({key!r}, ..., values=True) before it.")
    return makers


def _feature_tokens(stage: TokenizeStage) -> Array:
    if stage.vocabulary:
        return stage.vocabulary.tokens.values
    if stage.width is None:
        raise ValueError(
            f"randomize draws among the features of {stage.key!r}, which the pipe does not know."
        )
    return np.arange(stage.width, dtype=np.int64)


def _share(name: str, value: object) -> float:
    if not 0 <= (share := as_number(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}.")
    return share
