"""`tokenize`, which turns each cell into a sequence of tokens, and `mask_tokens`, which hides some of them.

Each runs as a kernel on the CPU, and as torch operations with the same result elsewhere.
"""

import math
import numbers
import operator
from typing import Any, SupportsIndex

import numpy as np
import torch

from cellpipes._engine.stage import BatchInfo
from cellpipes._errors import check_choice
from cellpipes._kernels.draws import DRAW_BITS
from cellpipes._kernels.ranking import sort_space
from cellpipes._matrix.columns import ColumnMap
from cellpipes._matrix.matrix import RowSpans, refuse_columns
from cellpipes._plan.seeds import digest
from cellpipes._rowpass.operations import PerFeature, require_width, widest_float
from cellpipes._rowpass.torch_pass import map_columns
from cellpipes._rowpass.transforms import AnyMatrix, spans_of, suits_kernels
from cellpipes._runtime.machine import require_batch_fits
from cellpipes._runtime.resources import Resources
from cellpipes._stages.device import PinningStage
from cellpipes._stages.schema import JoinableStage, Schema, matrix_at, value_at
from cellpipes._stages.transforms import has_names
from cellpipes._tokens.bin import BinStage
from cellpipes._tokens.flat_rows import FlatRows, Seeds, draw, one_of
from cellpipes._tokens.kernels import (
    NO_LABEL,
    NO_TOKEN,
    Layout,
    Limits,
    Tables,
    mask_rows,
    row_space,
    tokenize_rows,
)
from cellpipes._tokens.vocabulary import find_tables
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of, schema_of, stages_of
from cellpipes._types import Array
from cellpipes._values import csr
from cellpipes._values.containers import with_items
from cellpipes._values.tensors import NUMPY_FLOATS, output_allocator, output_tensor, tensor_if_array

# Models read some thousands of tokens, and a whole genome has 60,000 genes.
_MOST_TOKENS = 1 << 20


class TokenizeStage(JoinableStage, PinningStage):
    name = "tokenize"
    is_cellwise = True

    def __init__(
        self,
        pipe: IterDataPipe[Any],
        key: str,
        length: int,
        scale: object,
        pad: int,
        vocabulary: object,
        cls: int | None,
        eos: int | None,
        order: str,
        values: bool,
        pad_value: float,
        trim: bool | int,
    ) -> None:
        schema = schema_of(pipe)
        schema.require_matrix(key, self.name)
        matrix = schema.matrices.get(key)
        self.key, self.has_values = key, bool(values)
        # A batch's length is a multiple of this. With 0, it is not trimmed.
        self.trim = _as_multiple(trim)
        self.length, self.width = _as_integer("length", length), matrix.width if matrix else None
        self.layout = Layout(
            _as_integer("pad", pad),
            NO_TOKEN if cls is None else _as_token("cls", cls),
            NO_TOKEN if eos is None else _as_token("eos", eos),
            _as_number("pad_value", pad_value),
            by_rank=order == "rank",
        )
        self.n_special = (cls is not None) + (eos is not None)
        if self.length <= self.n_special:
            counts = " It counts the special tokens." * (self.n_special > 0)
            raise ValueError(f"length must be {self.n_special + 1} or more, not {length}.{counts}")
        check_choice("order", order, "rank", "feature")
        if order == "feature" and scale is not None:
            raise ValueError('scale only changes ranks, and order="feature" has none. Leave one of them out.')
        # With no vocabulary, each column is its own slot and its own token.
        self.vocabulary, self.scale = find_tables(key, matrix, vocabulary, scale)
        self.named_key = key if vocabulary is not None or has_names(scale) else None
        self._summing = self.vocabulary.summing() if self.vocabulary else None
        if values and self._summing and any(stage.out == key for stage in stages_of(pipe, BinStage)):
            raise ValueError(
                f"Some features of {key!r} share a token, and the sum of their bins would be no bin. "
                "Before .bin(), select one feature for each token."
            )
        # A token and its mask take 9 bytes, and a value 4.
        self._row_bytes = (9 + 4 * self.has_values) * self.length
        shortest = self._trimmed_length(0)
        remedy = "Choose a shorter length, or pass trim=True to cut each batch to its longest cell."
        if shortest > _MOST_TOKENS:
            name = "trim" if shortest == self.trim else "length"
            raise ValueError(f"{name} must be at most {_MOST_TOKENS:,}, not {shortest:,}. {remedy}")
        rows = (feed_of(pipe).batch_size or 1) * (matrix.origin.rows_per_cell if matrix else 1)
        least_bytes = rows * shortest * self._row_bytes // self.length
        require_batch_fits(least_bytes, f"{rows:,} cells of {shortest:,} tokens", remedy)
        self.entries_per_row = self._trimmed_length((self.width or 0) + self.n_special)
        self.refuse_taken(self.width, cls=self.layout.cls, eos=self.layout.eos)
        self._new_keys = [f"{key}_tokens", f"{key}_mask", *[f"{key}_values"] * self.has_values]
        for new_key in self._new_keys:
            schema.require_free(new_key, self.name)

    def __repr__(self) -> str:
        return f"tokenize({self.key!r}, {self.length})"

    def identity(self) -> str:
        pad, cls, eos, pad_value, by_rank = self.layout
        options = {
            "vocabulary": self.vocabulary and digest(np.concatenate([t.values for t in self.vocabulary])),
            "cls": None if cls == NO_TOKEN else cls,
            "eos": None if eos == NO_TOKEN else eos,
            "order": None if by_rank else "feature",
            "values": pad_value if self.has_values else None,
            "trim": True if self.trim == 1 else self.trim or None,
        }
        # An option at its default adds nothing, so that checkpoints from before it existed still match.
        given = "".join(f":{name}={value}" for name, value in options.items() if value is not None)
        scale = digest(self.scale.values) if self.scale else ""
        return f"tokenize:{self.key}:{self.length}:{pad}:{scale}{given}"

    def saved(self) -> dict[str, Any]:
        pad, cls, eos, pad_value, by_rank = self.layout
        tokens, scale = None, None if self.scale is None else self.scale.values
        if self.vocabulary is not None:  # From slots to columns. The added entries are for dropped ones.
            slots = self.vocabulary.slots.values
            tokens = np.append(self.vocabulary.tokens.values, -1)[slots]
            scale = None if scale is None else np.append(scale, 1)[slots]
        return {
            "key": self.key,
            "length": self.length,
            "scale": scale,
            "pad": pad,
            "vocabulary": tokens,
            "cls": None if cls == NO_TOKEN else cls,
            "eos": None if eos == NO_TOKEN else eos,
            "order": "rank" if by_rank else "feature",
            "values": self.has_values,
            "pad_value": pad_value,
            "trim": self.trim,
        }

    def schema_after(self, schema: Schema) -> Schema:
        return schema.with_keys(*self._new_keys, row_bytes=self._row_bytes)

    def refuse_taken(self, width: int | None, **special: int) -> None:
        """Refuse special tokens that a model could not tell from a feature's."""
        taken = self.vocabulary.tokens.values if self.vocabulary else range(width or 0)
        for name, token in special.items():
            if token in taken:
                raise ValueError(
                    f"{name}={token} is also the token of a feature of {self.key!r}. Choose one that no "
                    f"feature has, such as {taken.stop if isinstance(taken, range) else taken.max() + 1}."
                )

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix, seed = matrix_at(batch, self.key, self.name), self.seed(info)
        if table := self.vocabulary.slots if self.vocabulary else self.scale:
            require_width(matrix.shape[1], len(table.values), repr(self))
        if matrix.shape[1] != self.width:
            self.refuse_taken(matrix.shape[1], cls=self.layout.cls, eos=self.layout.eos)
        if suits_kernels(matrix):
            made = self._with_kernel(matrix, seed, self.with_pinning(resources))
        else:
            made, _ = self._with_torch(matrix, seed)
        return with_items(batch, dict(zip(self._new_keys, made, strict=True)))

    def run_joined(self, batch: Any, seeds: torch.Tensor, widths: dict[str, list[int]]) -> dict[str, Any]:
        made, own_widths = self._with_torch(batch[self.key], seeds)
        if self.trim:
            widths |= dict.fromkeys(self._new_keys, own_widths)
        return dict(zip(self._new_keys, made, strict=True))

    def _trimmed_length(self, longest: int) -> int:
        """Return the length of a batch whose longest cell has this many tokens."""
        return min(self.length, -(-max(longest, 1) // self.trim) * self.trim) if self.trim else self.length

    def _with_kernel(self, matrix: AnyMatrix, seed: int, resources: Resources) -> list[torch.Tensor]:
        spans, width, allocate = spans_of(matrix), matrix.shape[1], output_allocator(resources)
        slots = self.vocabulary.slots.values if self.vocabulary else np.empty(0, np.int32)
        if self._summing:
            spans, width, slots = _summed(spans, self._summing, resources), self._summing.width, slots[:0]
        size = int((spans.ends - spans.starts).max(initial=0))
        length = self._trimmed_length(size + self.n_special)
        tokens, mask = (allocate((len(matrix), length), np.dtype(kind)) for kind in (np.int64, bool))
        dtype = NUMPY_FLOATS[_value_type(matrix)]
        values = allocate(tokens.shape, dtype) if self.has_values else np.empty((0, 0), dtype)
        tables = Tables(
            slots,
            self.vocabulary.tokens.values if self.vocabulary else np.empty(0, np.int64),
            self.scale.values if self.scale else np.empty(0),
        )
        scratch = row_space(size), sort_space(size)
        longest = tokenize_rows(spans[:4], width, tables, self.layout, seed, *scratch, (tokens, mask, values))
        if longest < 0:
            refuse_columns(spans, width, "A matrix in the batch")
        results = [tokens, mask, values][: len(self._new_keys)]
        if (needed := self._trimmed_length(longest)) < length:  # Some entries have no token.
            results = [_trimmed(result, needed, resources) for result in results]
        return [output_tensor(result, resources) for result in results]

    def _with_torch(self, matrix: AnyMatrix, seed: Seeds) -> tuple[list[torch.Tensor], list[int]]:
        """Do as the kernel does, and return each batch's length too. Only trimming waits for the device."""
        flat, device, (pad, cls, eos, pad_value, _) = self._in_slots(matrix), matrix.device, self.layout
        order, is_kept = self._choose(flat, seed)
        places, counts = flat.count_in_rows(is_kept)
        lengths, widths = counts + self.n_special, [self.length]
        if self.trim:
            by_batch = lengths.unflatten(0, (1 if isinstance(seed, int) else len(seed), -1))
            longest = torch.nn.functional.pad(by_batch, (0, 1)).amax(dim=1)
            widths = [self._trimmed_length(each) for each in longest.tolist()]
        length = max(widths)
        # What is not kept goes to a spare row, as padding does, which spares the host a count of what is.
        rows = flat.rows.where(is_kept, len(matrix))
        places = (places + int(cls != NO_TOKEN)).where(is_kept, 0)

        def lay_out(entries: torch.Tensor, fill: float) -> torch.Tensor:
            return entries.new_full((len(matrix) + 1, length), fill).index_put_((rows, places), entries)[:-1]

        slots = flat.columns[order]
        tokens = lay_out(self.vocabulary.tokens.on(device)[slots] if self.vocabulary else slots, pad)
        if cls != NO_TOKEN:
            tokens[:, 0].fill_(cls)
        if eos != NO_TOKEN:
            tokens.scatter_(1, lengths[:, None] - 1, eos)
        values = [lay_out(flat.values[order].to(_value_type(matrix)), pad_value)] if self.has_values else []
        return [tokens, torch.arange(length, device=device) < lengths[:, None], *values], widths

    def _in_slots(self, matrix: AnyMatrix) -> FlatRows:
        """Return the entries with slots in the place of columns. One that has no slot becomes zero."""
        if self.vocabulary is None:
            return FlatRows.of(matrix)
        if self._summing:
            return FlatRows.of(_summed_with_torch(matrix, self.vocabulary.slots, self._summing.width))
        flat = FlatRows.of(matrix)
        slots = self.vocabulary.slots.on(matrix.device)[flat.columns].long()
        return flat._replace(columns=slots.clamp(min=0), values=flat.values.where(slots >= 0, 0))

    def _choose(self, flat: FlatRows, seed: Seeds) -> tuple[torch.Tensor | slice, torch.Tensor]:
        """Return the order of the entries, and which of them, in that order, become tokens."""
        if self.layout.by_rank:
            values = flat.values
            scores = values / self.scale.on(values.device)[flat.columns] if self.scale else values
            order = flat.order_by(0.0 - scores)  # Unlike negation, this gives both zeros one sign.
        else:
            order = flat.order_by(flat.draw(seed))
        is_counted = (flat.values.abs() > 0)[order]
        is_kept = is_counted & (flat.count_in_rows(is_counted)[0] < self.length - self.n_special)
        is_kept &= flat.rows < len(flat.indptr) - 1
        if self.layout.by_rank:
            return order, is_kept
        return slice(None), torch.empty_like(is_kept).scatter_(0, order, is_kept)


class MaskTokensStage(JoinableStage, PinningStage):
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
        share, keep, randomize = (
            _as_share("share", share),
            _as_share("keep", keep),
            _as_share("randomize", randomize),
        )
        if keep + randomize > 1:
            raise ValueError(
                f"keep and randomize are shares of the chosen tokens, but sum to {keep + randomize}."
            )
        if values and randomize:
            raise ValueError("randomize puts in other features' tokens, so it cannot go with values=True.")
        self.token = _as_number("token", token) if values else _as_token("token", token)
        for maker in () if values else makers:
            maker.refuse_taken(maker.width, token=int(self.token))
        self.key, self.share, self.values, self._maker = key, share, bool(values), makers[0]
        self._hidden = f"{key}_values" if values else f"{key}_tokens"
        self.entries_per_row = self._maker.entries_per_row
        self._identity = f"mask_tokens:{key}:{share}:{self.token}:{self.values}:{keep}:{randomize}"
        self._options = {"share": share, "keep": keep, "randomize": randomize}
        parts = 1, 1 - keep, max(1 - keep - randomize, 0)
        self._limits = Limits(*(round(share * part * (1 << DRAW_BITS)) for part in parts))
        others = [_feature_tokens(maker) for maker in makers] if randomize else [np.empty(0, np.int64)]
        self._random_tokens = PerFeature(np.unique(np.concatenate(others)))

    def __repr__(self) -> str:
        return f"mask_tokens({self.key!r}, {self.share:g})"

    def identity(self) -> str:
        return self._identity

    def saved(self) -> dict[str, Any]:
        return {"key": self.key, "token": self.token, "values": self.values, **self._options}

    def schema_after(self, schema: Schema) -> Schema:
        row_bytes = (4 if self.values else 8) * self._maker.length
        return schema.with_keys(f"{self.key}_labels", row_bytes=row_bytes)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        hidden = self._hidden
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
            out, labels = self._with_torch(tokens, is_real, source, seed)
        return with_items(batch, {hidden: out, f"{self.key}_labels": labels})

    def run_joined(self, batch: Any, seeds: torch.Tensor, widths: dict[str, list[int]]) -> dict[str, Any]:
        tokens, is_real, source = batch[f"{self.key}_tokens"], batch[f"{self.key}_mask"], batch[self._hidden]
        out, labels = self._with_torch(tokens, is_real, source, seeds)
        if self._hidden in widths:
            widths[f"{self.key}_labels"] = widths[self._hidden]
        return {self._hidden: out, f"{self.key}_labels": labels}

    def _with_torch(
        self, tokens: torch.Tensor, is_real: torch.Tensor, source: torch.Tensor, seed: Seeds
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layout, limits, others = self._maker.layout, self._limits, self._random_tokens
        rows, places = (torch.arange(size, device=tokens.device) for size in tokens.shape)
        is_gene = is_real & (tokens != layout.cls) & (tokens != layout.eos)
        drawn, out = draw(seed, len(rows), rows[:, None], places).where(is_gene, limits.chosen), source
        if len(others.values):
            table = others.on(tokens.device, source.dtype)
            out = table[one_of(len(table), drawn)].where(drawn < limits.changed, source)
        labels = source.where(drawn < limits.chosen, NO_LABEL)
        return out.masked_fill(drawn < limits.masked, self.token), labels


def _summed(spans: RowSpans, columns: ColumnMap, resources: Resources) -> RowSpans:
    """Add up the columns that share a slot. NaN makes no token, so it adds nothing."""
    if spans.data.dtype.kind == "f" and (is_nan := np.isnan(spans.data)).any():
        spans = spans._replace(data=np.where(is_nan, 0, spans.data))
    summed = columns.apply(spans, np.dtype(np.float64), "A matrix in the batch", resources.allocate)
    assert isinstance(summed, RowSpans)
    return summed


def _summed_with_torch(matrix: AnyMatrix, slots: PerFeature, width: int) -> AnyMatrix:
    values = csr.entries(matrix)[1] if isinstance(matrix, csr.CSR) else matrix
    values = values.detach().to(widest_float(matrix.device)).nan_to_num(0, math.inf, -math.inf)
    wide = csr.with_values(matrix, values) if isinstance(matrix, csr.CSR) else values
    return map_columns(wide, slots, width, sums=True)


def _value_type(matrix: AnyMatrix) -> torch.dtype:
    return torch.float64 if matrix.dtype == torch.float64 else torch.float32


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


def _as_multiple(trim: object) -> int:
    if trim is None or isinstance(trim, bool | np.bool_):
        return int(bool(trim))
    if not isinstance(trim, SupportsIndex) or operator.index(trim) < 0:
        raise ValueError(f"trim must be True, False or a whole number such as 64, not {trim!r}.")
    return operator.index(trim)


def _as_share(name: str, value: object) -> float:
    if not 0 <= (share := _as_number(name, value)) <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}.")
    return share


def _trimmed(result: Array, length: int, resources: Resources) -> Array:
    """Return a contiguous copy, since models call `view` on their inputs."""
    trimmed = output_allocator(resources)((len(result), length), result.dtype)
    trimmed[...] = result[:, :length]
    return trimmed


def _as_integer(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex):
        example = f" Write {name}=vocabulary[{value!r}]." * isinstance(value, str)
        raise TypeError(f"{name} must be a token's number, not {value!r}.{example}")
    if not -(1 << 63) <= (number := operator.index(value)) < 1 << 63:
        raise ValueError(f"{name} must fit in an int64, and {number} does not.")
    return number


def _as_token(name: str, value: object) -> int:
    if isinstance(value, bool) or (token := _as_integer(name, value)) < 0:
        raise ValueError(f"{name} must be a token's number, which is 0 or more, not {value}.")
    return token


def _as_number(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return float(value)
