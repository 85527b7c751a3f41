"""What `pair` and `neighbors` share: partners join the pipe's source, so that one job reads both."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from cellpipes._api import derive
from cellpipes._datapipes.known_batches import schema_of
from cellpipes._datapipes.nodes import SourceNode, StageNode, feed_of, flatten
from cellpipes._datapipes.opaque import Opaque
from cellpipes._feeds.paired import Partners, with_partners
from cellpipes._feeds.planned import PlannedFeed
from cellpipes._feeds.sampler import SamplerFeed
from cellpipes._feeds.selection import Selection
from cellpipes._matrix.matrix import Matrix
from cellpipes._runtime.seeding import cpu_by_default
from cellpipes._runtime.sizes import format_bytes
from cellpipes._stages.densify import DensifyStage
from cellpipes._stages.readers import CellReader
from cellpipes._stages.schema import Schema

# Decoded bytes of partners that are cached unasked. As packed counts they take about a quarter of that.
_MOST_CACHED_BYTES = 8 << 30
# Pipes that are given the same partners share one cache, on each device.
_caches: weakref.WeakKeyDictionary[Selection, dict[torch.device | None, Selection]] = (
    weakref.WeakKeyDictionary()
)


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


def is_chunked(matrices: Sequence[Matrix]) -> bool:
    """Return whether a scattered row costs far more than its own bytes."""
    return any(each.read_profile.chunk_rows and not each.read_profile.in_memory for each in matrices)


def ready_to_draw(cells: Selection, device: torch.device | None) -> Selection:
    """Return the cells where scattered rows are cheap: on the batches' device, or not compressed."""
    held_on = device_of(cells)
    if held_on is not None and device is None:
        raise ValueError(
            f"The partners are cached on {held_on}, and the pipe's own cells are not. Cache both there, or "
            f'keep the partners on the host and add .to("{held_on}") to the pipe.'
        )
    if held_on == device and not is_chunked(list(cells.reader.matrices.values())):
        return cells
    if device is None and (size := len(cells) * cells.read_cost().row_bytes) > _MOST_CACHED_BYTES:
        warnings.warn(
            f"Partners are drawn from {format_bytes(size)} of cells in compressed, remote or many files, "
            'where scattered rows are slow to read. Call .cache("folder") or .cache() on those cells.',
            stacklevel=4,
        )
        return cells
    caches = _caches.setdefault(cells, {})
    if device not in caches:
        with cpu_by_default():
            caches[device] = derive.cache(cells, None, device)
    return caches[device]
