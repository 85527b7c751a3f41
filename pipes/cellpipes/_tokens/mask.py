"""The stage that hides some tokens, or their values, and keeps them as labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._kernels.draws import DRAW_BITS
from cellpipes._rowpass.operations import PerFeature
from cellpipes._rowpass.transforms import suits_kernels
from cellpipes._runtime.resources import Resources
from cellpipes._stages.drawing import DrawingStage
from cellpipes._stages.schema import Schema, value_at
from cellpipes._tokens.flat_rows import draw, one_of
from cellpipes._tokens.format import TokenFormat
from cellpipes._tokens.kernels import NO_LABEL, NO_TOKEN, Limits, mask_rows
from cellpipes._values.containers import with_items
from cellpipes._values.tensors import output_allocator, output_tensor, tensor_if_array


@dataclass(frozen=True, eq=False, repr=False)
class MaskTokensStage(DrawingStage):
    key: str
    share: float
    # An int, unless it stands in for values.
    token: float
    values: bool
    # Shares of the chosen tokens.
    keep: float
    randomize: float
    random_tokens: PerFeature
    # That of the `tokenize` before it.
    form: TokenFormat

    name = "mask_tokens"

    def __repr__(self) -> str:
        return f"mask_tokens({self.key!r}, {self.share:g})"

    def identity(self) -> str:
        return f"mask_tokens:{self.key}:{self.share}:{self.token}:{self.values}:{self.keep}:{self.randomize}"

    def schema_after(self, schema: Schema) -> Schema:
        return schema.with_keys(f"{self.key}_labels", row_bytes=(4 if self.values else 8) * self.form.length)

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
        if all(map(suits_kernels, inputs)):
            made = self._mask(tokens, is_real.bool(), source, self.seed(info), self.with_pinning(resources))
        else:
            made = self._mask_with_torch(tokens, is_real.bool(), source, self.seed(info))
        return with_items(batch, dict(zip((hidden, f"{self.key}_labels"), made, strict=True)))

    @property
    def _limits(self) -> Limits:
        shares = 1, 1 - self.keep, max(1 - self.keep - self.randomize, 0)
        return Limits(*(round(self.share * share * (1 << DRAW_BITS)) for share in shares))

    @property
    def _special(self) -> list[int]:
        return [NO_TOKEN if token is None else token for token in (self.form.cls, self.form.eos)]

    def _mask(
        self,
        tokens: torch.Tensor,
        is_real: torch.Tensor,
        source: torch.Tensor,
        seed: int,
        resources: Resources,
    ) -> list[torch.Tensor]:
        ids, flags, shown = (np.ascontiguousarray(each.numpy()) for each in (tokens, is_real, source))
        out, labels = (output_allocator(resources)(shown.shape, shown.dtype) for _ in range(2))
        (cls, eos), others = self._special, self.random_tokens.values
        mask_rows(ids, flags, cls, eos, shown, self.token, others, self._limits, seed, out, labels)
        return [output_tensor(out, resources), output_tensor(labels, resources)]

    def _mask_with_torch(
        self, tokens: torch.Tensor, is_real: torch.Tensor, source: torch.Tensor, seed: int
    ) -> list[torch.Tensor]:
        rows, places = (torch.arange(size, device=tokens.device) for size in tokens.shape)
        (cls, eos), limits = self._special, self._limits
        is_gene = is_real & (tokens != cls) & (tokens != eos)
        drawn = draw(seed, rows[:, None], places).where(is_gene, limits.chosen)
        out = source
        if self.randomize:
            others = self.random_tokens.on(tokens.device, source.dtype)
            out = others[one_of(len(others), drawn)].where(drawn < limits.changed, source)
        labels = source.where(drawn < limits.chosen, NO_LABEL)
        return [out.masked_fill(drawn < limits.masked, self.token), labels]
