"""The default shuffle of many CSC files, planned with no file."""

import numpy as np
import pytest
from scipy.stats import entropy

from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import WHOLE_GROUP, ReadProfile, choose_block, choose_lanes, choose_window

ROW_BYTES = 16_000
# What a window takes of the decoded bytes of counts.
COUNTS = 0.28


def default_order(sizes, row_bytes=ROW_BYTES, window=None, held=1.0):
    edges = np.append(0, np.cumsum(sizes))
    cost = ReadProfile(int(edges[-1]), row_bytes, sizes.mean(), edges, WHOLE_GROUP, held_share=held)
    block = choose_block(cost, window)
    return Order(
        "shuffle", 0, block, window or choose_window(cost, block), group_edges=edges, lanes=choose_lanes(cost)
    )


def file_sizes(n_files, median):
    return np.ceil(np.random.default_rng(0).lognormal(np.log(median), 0.7, n_files)).astype(np.int64)


@pytest.mark.parametrize(
    ("n_files", "median", "held", "most_decodes", "in_order", "at_random", "window"),
    [
        (1000, 200, 1, 2, 0.99, 0.98, None),
        (600, 1500, COUNTS, 2, 0.99, 0.98, None),
        (600, 1500, 1, 4.5, 0.99, 0.98, None),
        (300, 6000, COUNTS, 5, 0.99, 0.98, None),
        (300, 6000, 1, 5, 0.95, 0.9, None),
        (300, 6000, 1, 4.5, 0.99, 0.98, 400_000),
    ],
)
def test_files_are_seldom_decoded_and_mix_well(
    n_files, median, held, most_decodes, in_order, at_random, window
):
    sizes = file_sizes(n_files, median)
    order, file_of = default_order(sizes, window=window, held=held), np.repeat(np.arange(n_files), sizes)
    assert order.window == window or order.window * ROW_BYTES * held <= 1.5 * 2**30
    epoch = Plan(len(file_of), order, Batching(256)).epoch(0, 2)
    windows = [each.batches for rank in (0, 1) for each in epoch.windows(rank)]
    assert sum(sizes[np.unique(file_of[np.concatenate(own)])].sum() for own in windows) <= (
        most_decodes * sizes.sum()
    )

    random = np.random.default_rng(1)
    batches = [batch for own in windows for batch in own[:20]]
    uniform = random.integers(0, len(file_of), (len(batches), 256))
    # Each file has one of 14 labels.
    for labels, share in (
        (np.arange(n_files) * 14 // n_files, in_order),
        (random.integers(0, 14, n_files), at_random),
    ):
        ours, best = (
            np.mean([entropy(np.bincount(labels[file_of[batch]])) for batch in some])
            for some in (batches, uniform)
        )
        assert ours >= share * best


def test_the_window_does_not_grow_with_the_list():
    assert {default_order(np.full(n_files, 100)).window for n_files in (200, 1000, 35_000)} == {17_600}
