"""Collect the ranks' results, whose last batches differ in size, and put them in the cells' order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from cellpipes._feeds.selection import Selection
from cellpipes._types import Array


def gather_uneven(accelerator: Accelerator, results: Any) -> Any:
    """Concatenate each tensor over the ranks. accelerate's own gather needs equal lengths."""
    if accelerator.num_processes == 1:
        return results

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        lengths = accelerator.gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = tensor.new_zeros(max(lengths), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        parts = accelerator.gather(padded).split(len(padded))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    return recursively_apply(gather, results)


def cells_order(accelerator: Accelerator, indices: Sequence[torch.Tensor], cells: Selection) -> Array | None:
    """Return which gathered row belongs to each cell, or None unless each came once."""
    gathered = [gather_uneven(accelerator, index.to(accelerator.device)).cpu() for index in indices]
    came, rows = torch.cat(gathered).numpy(), cells.rows_at(np.arange(len(cells)))
    came_order, rows_order = np.argsort(came, kind="stable"), np.argsort(rows, kind="stable")
    if not np.array_equal(came[came_order], rows[rows_order]):
        return None
    order = np.empty_like(came_order)
    order[rows_order] = came_order
    return order


def take(results: Any, order: Array) -> Any:
    """Reorder every array that has a row for each cell."""
    return recursively_apply(
        lambda array: array[order],
        results,
        test_type=lambda each: isinstance(each, np.ndarray) and each.shape[:1] == order.shape,
    )
