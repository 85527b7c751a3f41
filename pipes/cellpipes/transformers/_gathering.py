"""Collect the ranks' results, whose last batches differ in size, and put them in the cells' order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from torch.utils.data import IterDataPipe
from transformers.trainer_utils import EvalLoopOutput

from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._torch import external
from cellpipes._torch.nodes import SourceNode, feed_of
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


def _unknown_order(cause: str, remedy: str) -> ValueError:
    return ValueError(f"predict gives its rows in the order of the cells, but {cause}. {remedy}")


def in_cells_order(
    accelerator: Accelerator, output: EvalLoopOutput, pipe: IterDataPipe[Any], indices: Sequence[torch.Tensor]
) -> EvalLoopOutput:
    """Sort the predictions and labels by the cells' positions, given each batch's `index`."""
    feeds = [feed_of(node) for node in external.walk(pipe) if isinstance(node, SourceNode)]
    selections = [feed.selection for feed in feeds if isinstance(feed, SelectionFeed)]
    if output.predictions is None or not selections:
        return output
    cells = selections[0]
    if any(other.source is not cells.source or other.rows is not cells.rows for other in selections):
        raise _unknown_order("this pipe joins several Cells", "Call predict on a pipe of each.")
    if not indices:
        plan = feed_of(pipe).plan
        is_plain = plan is not None and plan.batching.groups is None and not feed_of(pipe).is_shuffled
        if is_plain and accelerator.num_processes == 1:
            return output
        raise _unknown_order('these batches have no "index"', "Keep that key in your functions' results.")

    gathered = [gather_uneven(accelerator, index.to(accelerator.device)).cpu() for index in indices]
    order = _order(torch.cat([index.flatten() for index in gathered]).numpy(), cells)
    if (order == np.arange(len(order))).all():
        return output
    reordered: list[Array] = []

    def take(array: Array) -> Array:
        reordered.append(array)
        return array[order]

    def has_cell_rows(value: object) -> bool:
        return isinstance(value, np.ndarray) and value.shape[:1] == order.shape

    predictions = recursively_apply(take, output.predictions, test_type=has_cell_rows)
    if not reordered:
        raise _unknown_order(
            f"no result is an array with a row for each of the {len(order):,} cells",
            "Return one row for each cell and keep eval_do_concat_batches=True, or loop over pipe.loader().",
        )
    labels = recursively_apply(take, output.label_ids, test_type=has_cell_rows)
    return output._replace(predictions=predictions, label_ids=labels)


def _order(came: Array, cells: Selection) -> Array:
    """Return which of the rows that came is the first cell's, which the second's, and so on."""
    rows = cells.rows_at(np.arange(len(cells)))
    came_order, rows_order = np.argsort(came, kind="stable"), np.argsort(rows, kind="stable")
    ascending = came[came_order]
    # A subset may list a row several times. Its copies take that row's positions in turn.
    copy_numbers = np.arange(len(came)) - ascending.searchsorted(ascending)
    places = rows[rows_order].searchsorted(ascending) + copy_numbers
    if (places >= len(rows)).any() or (rows[rows_order[places]] != ascending).any():
        raise _unknown_order(
            'this pipe gave a cell more than once, or changed its "index"',
            "Leave out .sample(), .cycle() and their like, or loop over pipe.loader().",
        )
    order: Array = came_order[np.argsort(rows_order[places])]
    return order
