"""What `pair` and `neighbors` share: partners join the pipe's source, so that one job reads both."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from cellpipes._errors import warn
from cellpipes._feeds import derive
from cellpipes._feeds.feeds import PlannedFeed, SamplerFeed
from cellpipes._feeds.selection import Selection
from cellpipes._matrix.matrix import RowReader
from cellpipes._partners.selection import Partners, with_partners
from cellpipes._stages.densify import DensifyStage
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import Schema
from cellpipes._torch.known_batches import schema_of
from cellpipes._torch.nodes import SourceNode, StageNode, feed_of, flatten
from cellpipes._torch.opaque import Opaque


def source_of(pipe: IterDataPipe[Any], method: str, prefix: object) -> PlannedFeed | SamplerFeed:
    """Return the pipe's feed, if partners can be added to it."""
    feed = feed_of(pipe)
    if isinstance(feed, PlannedFeed | SamplerFeed):
        derive.with_matrices(feed.selection, method)
    if not isinstance(feed, PlannedFeed | SamplerFeed) or not schema_of(pipe).is_complete:
        raise TypeError(
            f".{method}() draws for the cells as they are read, so it comes before any .map() or third-party "
            f"stage, which might change them. Write cells.batch(...).{method}(...).map(...)."
        )
    if not isinstance(prefix, str) or not prefix:
        raise TypeError(f"prefix must be a name for the added keys to begin with, not {prefix!r}.")
    return feed


def add_partners(pipe: IterDataPipe[Any], source: PlannedFeed | SamplerFeed, partners: Partners) -> StageNode:
    """Return the stages of `pipe`, over the cells of `source` with their partners."""
    before, added = schema_of(pipe), partners.added_to(Schema())
    keys = [*before.matrices, *before.other_keys]
    for key in (*added.matrices, *added.other_keys):
        if key in keys:
            raise ValueError(
                f"The batches would have the key {key!r} twice. Choose another prefix=, or rename the column."
            )
        keys.append(key)
    feed = source.over(with_partners(source.selection, partners))
    node = StageNode(SourceNode(Opaque(feed, changes=not feed.is_constant)))
    for stage in flatten(pipe)[1]:
        # An earlier densify means the matrices that there were then.
        node = StageNode(node, replace(stage, everything=False) if isinstance(stage, DensifyStage) else stage)
    return node


def device_of(selection: Selection) -> torch.device | None:
    assert isinstance(selection.reader, CellReader)
    return selection.reader.device


def is_chunked(matrix: RowReader) -> bool:
    """Return whether a scattered row costs far more than its own bytes."""
    return bool(matrix.read_profile.chunk_rows) and not matrix.read_profile.in_memory


def warn_if_slow(matrices: Iterable[RowReader], whose: str) -> None:
    """Warn if drawing rows from these matrices is slow. `whose` names the cells that should be cached."""
    if slow := next(filter(is_chunked, matrices), None):
        warn(
            f"Rows of {slow.name} are drawn at random, and it is compressed, remote or in many files, where "
            f'scattered rows are slow to read. Call .cache() or .cache("folder") on {whose}.'
        )
