"""Read one batch now, with no engine."""

import contextlib
from typing import Any

import torch

from cellpipes._engine.stage import BatchInfo, BatchKey, InFlight, device_index_of
from cellpipes._feeds.selection import Selection
from cellpipes._runtime.resources import Resources
from cellpipes._stages.readers import DatasetReader, ReadRequest
from cellpipes._types import Rows


def fetch(selection: Selection, positions: Rows) -> Any:
    """Read one batch now, on the calling thread."""
    reader, request = selection.reader, ReadRequest(selection.rows_at(positions), positions, {})
    if isinstance(reader, DatasetReader):
        return reader.read(request)
    reader.expect_scattered(request.rows)
    reader.watch_waste(request.rows)
    job, stages = [InFlight(request, BatchInfo(BatchKey()))], selection.fetch_stages
    index = device_index_of(stages)
    # Pinning for the current GPU would start a context there.
    with contextlib.nullcontext() if index is None else torch.cuda.device(index):
        for stage in stages:
            job = stage.run(job, Resources(device_index=index))
    return job[0].value
