import math

import numpy as np
import pytest
from scipy.stats import entropy

from cellpipes._plan.batching import Batching
from cellpipes._plan.epoch import EpochSegment, Plan
from cellpipes._plan.order import PLAN_VERSION, Order
from cellpipes._plan.profile import ReadProfile, choose_block, choose_remote_windows
from cellpipes._plan.seeds import digest, stream


def batches_of(plan, epoch=0, world_size=1, earlier=(), first_step=0):
    planned = plan.epoch(epoch, world_size, earlier)
    return [
        [batch.tolist() for window in planned.windows(rank, first_step) for batch in window.batches]
        for rank in range(world_size)
    ]


def flat(ranks, steps=None):
    return [cell for batches in ranks for batch in batches[:steps] for cell in batch]


def random_plan(rng, *, drop_last=False):
    count, size = int(rng.integers(0, 200)), int(rng.integers(1, 20))
    kind = str(rng.choice(["stored", "shuffle", "shuffle", "sample"])) if count else "shuffle"
    block = int(rng.choice([1, 2, 7, 300])) if kind == "shuffle" else 1
    order = Order(
        kind, int(rng.integers(100)), block, block + int(rng.integers(80)), draws=int(rng.integers(150))
    )
    n_groups = int(rng.integers(1, 5))
    groups = rng.integers(n_groups, size=count) if rng.random() < 0.4 else None
    min_size = int(rng.integers(1, size + 1)) if rng.random() < 0.4 else 1
    return Plan(count, order, Batching(size, drop_last, min_size, groups, tuple("abcd"[:n_groups])))


def is_possible(cells, batching, world_size):
    """Search all numbers of batches, for each group."""
    groups = [0] * len(cells) if batching.groups is None else batching.groups[cells]
    totals = {0}
    for members in np.unique(groups, return_counts=True)[1]:
        counts = [k for k in range(1, members + 1) if k * batching.min_size <= members <= k * batching.size]
        totals = {total + k for total in totals for k in counts}
    return any(total % world_size == 0 for total in totals)


def test_each_cell_once_with_equal_steps_or_a_true_refusal():
    rng = np.random.default_rng(0)
    refusals = 0
    for _ in range(600):
        plan, world_size = random_plan(rng), int(rng.integers(1, 6))
        batching = plan.batching
        cells = plan.order.sequence(plan.count, 3) if plan.order.kind == "sample" else np.arange(plan.count)
        if not is_possible(cells, batching, world_size):
            refusals += 1
            with pytest.raises(ValueError, match="cannot be cut"):
                plan.steps(3, world_size)
            continue
        ranks = batches_of(plan, 3, world_size)
        assert sorted(flat(ranks)) == sorted(cells)
        assert {len(batches) for batches in ranks} == {plan.steps(3, world_size)}
        for batch in (batch for batches in ranks for batch in batches):
            assert batching.min_size <= len(batch) <= batching.size
            assert batching.groups is None or len(set(batching.groups[batch])) == 1
    assert 20 < refusals < 300


def test_drop_last_drops_less_than_a_step():
    rng = np.random.default_rng(1)
    for _ in range(200):
        plan, world_size = random_plan(rng, drop_last=True), int(rng.integers(1, 5))
        if plan.order.kind == "sample":
            continue
        ranks, size, groups = batches_of(plan, 0, world_size), plan.batching.size, plan.batching.groups
        full = plan.count // size if groups is None else (np.bincount(groups) // size).sum()
        assert [len(batches) for batches in ranks] == [full // world_size] * world_size
        assert len(set(flat(ranks))) == len(flat(ranks)) == full // world_size * world_size * size


def test_resuming_gives_the_same_batches_and_other_ranks_finish_the_epoch():
    rng = np.random.default_rng(2)
    finished = 0
    for _ in range(400):
        plan, segments, seen = random_plan(rng), (), []
        try:
            whole = sorted(flat(batches_of(plan, 1)))
            for world_size in rng.integers(1, 4, 3).tolist():
                ranks = batches_of(plan, 1, world_size, segments)
                stop = int(rng.integers(0, len(ranks[0]) + 1))
                assert batches_of(plan, 1, world_size, segments, stop) == [
                    batches[stop:] for batches in ranks
                ]
                assert sorted(seen + flat(ranks)) == whole
                seen += flat(ranks, stop)
                segments += (EpochSegment(world_size, stop),)
        except ValueError:  # Too few cells are left for these ranks.
            continue
        finished += 1
    assert finished > 200


@pytest.mark.parametrize(
    ("count", "batching", "world_size", "sizes"),
    [
        (129, Batching(128, min_size=2), 1, [[65, 64]]),
        (129, Batching(128), 1, [[128, 1]]),
        (5, Batching(2), 2, [[2, 1], [1, 1]]),
        (25, Batching(4), 2, [[4, 4, 3, 2], [4, 4, 2, 2]]),
    ],
)
def test_only_the_last_batches_are_evened(count, batching, world_size, sizes):
    ranks = batches_of(Plan(count, Order(), batching), 0, world_size)
    assert [[len(batch) for batch in batches] for batches in ranks] == sizes
    assert flat(ranks) == list(range(count))


def test_a_uniform_shuffle_favours_no_place():
    places = np.zeros((6, 6))
    for epoch in range(3000):
        places[np.arange(6), Order("shuffle", 0).sequence(6, epoch)] += 1
    assert abs(places - 500).max() < 5 * math.sqrt(500)


def test_seed_and_epoch_do_not_trade_off():
    assert not np.array_equal(Order("shuffle", 0).sequence(50, 1), Order("shuffle", 1).sequence(50, 0))


def test_a_window_is_made_of_runs():
    plan = Plan(100_000, Order("shuffle", 0, 32, 8192), Batching(256))
    for window in plan.epoch(0, 3).windows(1):
        cells = np.sort(np.concatenate(window.batches))
        assert len(cells) <= 8192
        assert (np.diff(cells) > 1).sum() <= len(cells) / 32 + 2


def test_windows_that_start_small_never_change_and_resume_on_other_ranks():
    plan = Plan(60_000, Order("shuffle", 0, 32, 16_768, first_window=768), Batching(256))

    def lengths(*arguments):
        return [len(window.batches) for window in plan.epoch(*arguments).windows(0)]

    assert lengths(0, 1) == [3, 12, 48, 57, 57, 58]
    # Not in a later epoch, nor in one so short that it would mix notably less.
    assert (lengths(1, 1), lengths(0, 2)) == ([58, 59, 59, 59], [59, 59])
    whole = batches_of(plan)
    for stop in (1, 3, 10, 70):
        assert batches_of(plan, first_step=stop) == [whole[0][stop:]]
        rest = batches_of(plan, 0, 3, (EpochSegment(1, stop),))
        assert sorted(flat(whole, stop) + flat(rest)) == list(range(60_000))


def least_entropy(count, order, world_size=1):
    """Return the least of any rank, for 200 sorted samples, as a share of a uniform shuffle's."""
    rng = np.random.default_rng(0)
    samples = np.sort(rng.choice(200, count, p=rng.dirichlet(np.full(200, 3))))

    def of_ranks(order, world_size):
        ranks = batches_of(Plan(count, order, Batching(256, drop_last=True)), 0, world_size)
        return [np.mean([entropy(np.bincount(samples[rows])) for rows in batches]) for batches in ranks]

    return min(of_ranks(order, world_size)) / of_ranks(Order("shuffle"), 1)[0]


@pytest.mark.parametrize(("count", "row_bytes"), [(60_000, 16_000), (120_000, 16_000), (50_000, 72_000)])
def test_a_remote_epoch_that_starts_small_mixes_well(count, row_bytes):
    profile = ReadProfile(count, row_bytes, 2**19 / row_bytes)
    block = choose_block(profile)
    window, first = choose_remote_windows(profile, block)
    assert 0 < first <= window / 16
    assert least_entropy(count, Order("shuffle", 0, block, window, first_window=first)) >= 0.98


@pytest.mark.parametrize(("world_size", "block"), [(8, 16), (16, 8)])
def test_400_blocks_for_each_rank_mix_well_as_the_manual_says(world_size, block):
    assert least_entropy(60_000, Order("shuffle", 0, block, 1024 * block), world_size) >= 0.98


GROUPS = Batching(3, groups=np.arange(14) % 2, group_names=("a", "b"))
GOLDEN = {
    "uniform": (Order("shuffle", 7), Batching(4), ()),
    "blocks": (Order("shuffle", 7, 2, 8), Batching(4), ()),
    "groups": (Order("shuffle", 7, 2, 8), GROUPS, ()),
    "resized": (Order("shuffle", 7, 2, 8), Batching(2), (EpochSegment(3, 1),)),
    "sample": (Order("sample", 7, draws=8), Batching(4), ()),
    "weighted": (Order("sample", 7, draws=8, cumulative_weights=np.arange(14.0).cumsum()), Batching(4), ()),
}
ORDERS_OF_VERSION_1 = {
    "uniform": [[[2, 0, 3, 6], [4, 10, 12]], [[13, 8, 9, 1], [5, 7, 11]]],
    "blocks": [[[7, 8, 5, 11], [12, 6, 0]], [[4, 3, 13, 1], [9, 10, 2]]],
    "groups": [[[5, 11, 7], [9, 3, 13], [12, 8, 6]], [[1], [10, 2, 4], [0]]],
    "resized": [[[11, 12], [3, 6]], [[2, 9], [13, 4]]],
    "sample": [[[13, 0, 7, 6]], [[1, 6, 6, 5]]],
    "weighted": [[[13, 11, 11, 13]], [[6, 11, 11, 13]]],
}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_orders_that_checkpoints_rely_on_never_change(name):
    order, batching, earlier = GOLDEN[name]
    assert PLAN_VERSION == 1
    assert batches_of(Plan(14, order, batching), 1, 2, earlier) == ORDERS_OF_VERSION_1[name]


@pytest.mark.parametrize("count", [2**15 - 1, 2**15, 2**15 + 1, 2**16 + 2, 100_003, 1_234_567])
def test_a_large_uniform_shuffle_is_numpys(count):
    for epoch in range(3):
        expected = np.arange(count)
        stream("shuffle", 5, epoch).shuffle(expected)
        np.testing.assert_array_equal(Order("shuffle", 5).sequence(count, epoch), expected)


def test_blocks_of_over_a_million_cells_are_in_the_first_releases_order():
    sequence = Order("shuffle", 0, 32, 16_384).sequence(2_200_001, 0)
    assert digest(sequence) == "fb989eb8207b561d"
