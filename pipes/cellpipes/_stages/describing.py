"""What a pipe says about itself: its repr, and the fix for a slip."""

from collections.abc import Sequence

from cellpipes._loading import foreign
from cellpipes._loading.parts import Stage
from cellpipes._loading.placement import count_worker_stages
from cellpipes._stages.schema import DescribedFeed, Schema

_ON_CELLS = "works on cells, before .batch(): write cells.{name}(...).batch(256)."
SLIPS = {
    **dict.fromkeys(("shuffle", "sample", "subset", "assign"), _ON_CELLS),
    "split": "works on cells, before .batch(): write train, test = cells.split(...), and batch each.",
    **dict.fromkeys(("batch", "batch_from"), "is called once, and this pipe is already batched."),
    **dict.fromkeys(("fetch", "collect"), "belongs to the cells: write cells.{name}(...)."),
    "sharding_filter": "is not needed and would lose cells: .loader() shards among workers and ranks.",
    "pin_memory": "is torchdata's stage, which breaks custom types: write .pin().",
}


def format_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def describe(source: object, stages: Sequence[Stage], schema: Schema) -> str:
    feed = source if isinstance(source, DescribedFeed) else None
    lines = feed.describe() if feed else [type(source).__name__]
    shared_out = feed is not None or foreign.is_shared_out(source)
    boundary = count_worker_stages(stages)
    lines += map(repr, stages[:boundary])
    if shared_out:
        lines.append("-- workers, if any, run the above; the training process runs the rest --")
    lines += map(repr, stages[boundary:])
    size = feed.batch_size if feed else None
    if schema.matrices:
        amount = "" if size is None else f", about {format_bytes(size * schema.row_bytes())}"
        caveat = "" if schema.is_complete else " (and whatever your functions change)"
        lines += [f"each batch{amount}{caveat}:", *(f"  {line}" for line in schema.describe(size))]
    return "\n  ".join(["Batches", *lines])
