"""The default shuffle of row groups, for atlases with the sizes of Tahoe-100M's files."""

from itertools import islice

import numpy as np
import pytest

from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import EpochSegment, Plan
from cellpipes._plan.order import Order
from cellpipes._plan.profile import ReadProfile, choose_block, choose_window, followed_groups

FILE_ROWS, ROW_BYTES = 28_225, 11_600


def default_plan(n_files, group_rows):
    count = n_files * FILE_ROWS
    edges = np.append(np.arange(0, count, FILE_ROWS)[:, None] + np.arange(0, FILE_ROWS, group_rows), count)
    cost = ReadProfile(count, ROW_BYTES, count / (len(edges) - 1), edges)
    block = choose_block(cost)
    window = choose_window(cost, block)
    order = Order("shuffle", 0, block, window, group_edges=followed_groups(cost))
    return Plan(count, order, Batching(256))


def entropy(batches):
    shares = [np.unique(labels, return_counts=True)[1] / len(labels) for labels in batches]
    return np.mean([-(each * np.log(each)).sum() for each in shares])


@pytest.mark.sweep
@pytest.mark.parametrize("group_rows", [1000, FILE_ROWS])
@pytest.mark.parametrize(("n_files", "world_size"), [(3, 1), (14, 8), (140, 8)])
def test_plates_are_mixed_on_every_rank_within_a_bounded_window(n_files, world_size, group_rows):
    plan, random = default_plan(n_files, group_rows), np.random.default_rng(0)
    assert plan.order.window * ROW_BYTES <= 1.5 * 2**30
    uniform, epoch = random.integers(plan.count, size=(100, 256)), plan.epoch(0, world_size)
    turns = random.permutation(n_files) % 14
    for rank in {0, world_size - 1}:
        batches = [batch for window in islice(epoch.windows(rank), 4) for batch in window.batches[:15]]
        for label, least in (
            (lambda rows: rows * 14 // plan.count, 0.98),
            (lambda rows: turns[rows // FILE_ROWS], 0.98),
            # All files are sorted alike.
            (lambda rows: rows % FILE_ROWS * 10 // FILE_ROWS, 0.95),
        ):
            assert entropy(map(label, batches)) >= least * entropy(map(label, uniform))


def test_small_groups_are_blocks():
    plan = default_plan(14, 1000)
    sequence = plan.order.sequence(plan.count, 0)
    assert np.isin(sequence[1:][np.diff(sequence) != 1], plan.order.group_edges).all()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_any_groups_give_each_cell_once_over_a_change_of_ranks(seed):
    random = np.random.default_rng(seed)
    edges = np.cumsum([0, *random.integers(1, random.choice([3, 40, 400]), random.integers(40, 300))])
    block = int(random.choice([2, 7, 64, 1000]))
    order = Order("shuffle", seed, block, block * int(random.choice([1, 5, 200])), group_edges=edges)
    plan = Plan(int(edges[-1]), order, Batching(8))

    def batches(epoch, rank):
        return [batch for window in epoch.windows(rank) for batch in window.batches]

    before = [batch for rank in range(2) for batch in batches(plan.epoch(0, 2), rank)[:1]]
    after = [batch for rank in range(3) for batch in batches(plan.epoch(0, 3, (EpochSegment(2, 1),)), rank)]
    np.testing.assert_array_equal(np.sort(np.concatenate(before + after)), np.arange(plan.count))


def test_the_order_is_fixed():
    """Checkpoints rely on it."""
    order = Order("shuffle", 0, 2, 6, group_edges=np.array([0, 6, 8, 13, 14, 20]))
    expected = [11, 12, 0, 1, 16, 17, 6, 7, 18, 19, 2, 3, 8, 13, 9, 10, 4, 5, 14, 15]
    assert order.sequence(20, 1).tolist() == expected
