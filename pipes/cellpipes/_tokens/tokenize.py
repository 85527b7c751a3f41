"""The stage that turns each cell into a sequence of tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._plan.seeds import digest
from cellpipes._runtime.resources import Resources
from cellpipes._stages.drawing import DrawingStage
from cellpipes._stages.keys import matrix_at
from cellpipes._stages.schema import Schema
from cellpipes._tokens.format import TokenFormat
from cellpipes._tokens.on_host import tokenize
from cellpipes._values.containers import with_items
from cellpipes._values.operations import require_width


def token_bytes(form: TokenFormat) -> int:
    """Return the most that a cell's sequence takes. A token and its mask take 9 bytes, and a value 4."""
    return (9 + 4 * form.values) * form.length


@dataclass(frozen=True, eq=False, repr=False)
class TokenizeStage(DrawingStage):
    key: str
    form: TokenFormat
    # The matrix's number of features, if the pipe knows it.
    width: int | None

    name = "tokenize"

    def __repr__(self) -> str:
        return f"tokenize({self.key!r}, {self.form.length})"

    def identity(self) -> str:
        form = self.form
        options = {
            "vocabulary": form.vocabulary and digest(np.concatenate([t.values for t in form.vocabulary])),
            "cls": form.cls,
            "eos": form.eos,
            "order": None if form.order == "rank" else form.order,
            "values": form.pad_value if form.values else None,
            "trim": form.trim or None,
        }
        # An option at its default adds nothing, so that checkpoints from before it existed still match.
        given = "".join(f":{name}={value}" for name, value in options.items() if value is not None)
        scale = digest(form.scale.values) if form.scale else ""
        return f"tokenize:{self.key}:{form.length}:{form.pad}:{scale}{given}"

    @property
    def new_keys(self) -> list[str]:
        return [f"{self.key}_{suffix}" for suffix in ("tokens", "mask", *["values"] * self.form.values)]

    def schema_after(self, schema: Schema) -> Schema:
        return schema.with_keys(*self.new_keys, row_bytes=token_bytes(self.form))

    def refuse_taken(self, width: int | None, **special: int | None) -> None:
        """Refuse special tokens that a model could not tell from a feature's."""
        taken = self.form.vocabulary.tokens.values if self.form.vocabulary else range(width or 0)
        for name, token in special.items():
            if token is not None and token in taken:
                raise ValueError(
                    f"{name}={token} is also the token of a feature of {self.key!r}. Choose one that no "
                    f"feature has, such as {taken.stop if isinstance(taken, range) else taken.max() + 1}."
                )

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        matrix, form = matrix_at(batch, self.key, self.name), self.form
        require_width(matrix.shape[1], form.width, repr(self))
        if matrix.shape[1] != self.width:
            self.refuse_taken(matrix.shape[1], cls=form.cls, eos=form.eos)
        made = tokenize(matrix, form, self.seed(info), self.with_pinning(resources))
        return with_items(batch, dict(zip(self.new_keys, made, strict=False)))
