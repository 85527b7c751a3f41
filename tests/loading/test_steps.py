"""Loaders that count steps, and draws in set shares."""

import itertools
import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import cellpipes
from tests.loading.data import counts, epochs, flat, numbers, order, slow

STUDIES = np.repeat(["a", "b", "c"], [23, 9, 4])
SHARES = {"a": 5, "b": 3, "c": 2}


def studies():
    return numbers(36).assign(study=STUDIES, odd=np.arange(36) % 2)


def mix(n=None, **options):
    return studies().sample(
        n, **{"balance": "study", "shares": SHARES, "replace": False, "seed": 0} | options
    )


PIPES = {
    "shuffled": lambda: numbers(22).shuffle(0).batch(4),
    "in blocks": lambda: numbers(22).shuffle(0, block=2, window=8).batch(4, drop_last=True),
    "unequal epochs": lambda: studies().sample(20, seed=0).batch(4, by="study"),
    "sets": lambda: (
        cellpipes.open(counts(24)).shuffle(0).batch_sets(2, 3, by="donor").map(lambda batch: batch["index"])
    ),
    "mix": lambda: mix(22).batch(4),
}
each_pipe = pytest.mark.parametrize("make", PIPES.values(), ids=PIPES)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def after(pipe, taken, steps, **options):
    with pipe.loader(steps=steps, **options) as loader:
        return order(itertools.islice(loader, taken)), saved(loader)


def resumed(pipe, state, steps, **options):
    with pipe.loader(steps=steps, **options) as loader:
        loader.load_state_dict(state)
        return order(loader)


def in_time(by_rank):
    return [row for step in zip(*by_rank, strict=True) for batch in step for row in batch]


def assert_rounds(rows, labels=STUDIES):
    """Check that each group's draws are whole rounds of its cells, and then part of one."""
    for label in set(labels):
        size, own = sum(labels == label), [row for row in rows if labels[row] == label]
        rounds = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in rounds)


@each_pipe
@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 2}])
def test_iterations_run_on_through_the_epochs(make, ranks):
    expected = flat(epochs(make(), 20, **ranks))
    with make().loader(steps=8, **ranks) as loader:
        assert len(loader) == 8
        assert order(loader) + order(loader) == expected[:16]
        assert (loader.epoch, loader.stats().batches) == (2, 8)
        next(iter(loader))
        assert order(loader) == expected[24:32]
        for iteration in (1, 4, 0):
            loader.set_epoch(iteration)
            assert resumed(make(), saved(loader), 8, **ranks) == expected[8 * iteration :][:8]
            assert order(loader) == expected[8 * iteration :][:8]


@each_pipe
def test_a_run_resumes_around_the_ends_of_epochs_and_can_be_made_longer(make):
    pipe = make().map(lambda batch, random: np.append(batch, random.integers(1000)), rng=True)
    whole, _ = after(pipe, 17, 17)
    for taken in (0, 1, 4, 5, 6, 7, 12, 13, 14):
        first, state = after(pipe, taken, 14)
        assert first + resumed(pipe, state, 14) == whole[:14]
        assert first + resumed(pipe, state, 17) == whole


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_workers_change_no_batch(workers):
    pipe = mix(22).batch(4)
    whole, _ = after(pipe, 20, 20)
    first, state = after(pipe, 8, 20, workers=workers)
    assert first + resumed(pipe, state, 20, workers=2) == whole


@pytest.mark.parametrize(("before", "now"), [(1, 3), (3, 2)])
def test_other_ranks_take_the_steps_left_and_lose_no_cell(before, now):
    for pipe, labels in ((mix(50).batch(4), STUDIES), (numbers(50).shuffle(0).batch(4), np.zeros(50))):
        begun = [after(pipe, 7, 30, rank=rank, world_size=before) for rank in range(before)]
        rest = [resumed(pipe, begun[0][1], 30, rank=rank, world_size=now) for rank in range(now)]
        assert [len(each) for each in rest] == [23] * now
        assert_rounds(in_time([first for first, _ in begun]) + in_time(rest), labels)


@pytest.mark.timeout(60)
def test_a_trillion_steps_start_and_resume_without_counting_to_them():
    pipe = mix(24).batch(4)
    with pipe.loader() as plain, pipe.loader(steps=10**12) as loader:
        assert len(loader) == 10**12
        loader.set_epoch(3)
        batches = iter(loader)
        first, state = next(batches), saved(loader)
        plain.set_epoch(10**12 // 2)
        expected = order(plain)
    with pipe.loader(steps=10**12) as loader:
        loader.load_state_dict(state)
        assert order([first, *itertools.islice(loader, 5)]) == expected


def test_a_new_seed_waits_for_the_datas_next_epoch():
    with numbers(20).shuffle().batch(4).loader(steps=3) as loader:
        first = order(loader)
        loader.seed(5)
        rows = flat(first + order(loader) + order(loader))
    assert sorted(rows[:20]) == list(range(20))
    assert rows[20:] == flat(epochs(numbers(20).shuffle(5).batch(4))[1])[:16]


def test_a_pipe_with_no_position_runs_by_steps():
    pipe = numbers(22).shuffle(0).batch(4).header(3)
    with pipe.loader(steps=7) as loader:
        first, second = order(loader), order(loader)
        assert first == flat(epochs(pipe, 3))[:7] != second
        loader.set_epoch(1)
        assert order(loader) == second


def test_steps_that_cannot_be_given_are_refused():
    pipe = numbers(6).batch(4, drop_last=True)
    for steps, error in ((0, ValueError), (1e5, TypeError), (True, TypeError)):
        with pytest.raises(error, match="steps must be"):
            pipe.loader(steps=steps)
    with pytest.raises(ValueError, match="no batches on 2 rank"):
        list(pipe.loader(steps=3, rank=0, world_size=2))
    _, state = after(pipe, 2, 5)
    with pytest.raises(ValueError, match="Pass steps="):
        pipe.loader().load_state_dict(state)
    with pytest.raises(ValueError, match="Leave steps= out"):
        resumed(pipe, pipe.loader().state_dict(), 5)
    with pytest.raises(ValueError, match="damaged"):
        resumed(pipe, state | {"steps": {"taken": -1}}, 5)


@pytest.mark.parametrize(("n", "world_size", "by"), [(3, 1, None), (50, 3, None), (200, 2, "study")])
def test_no_cell_comes_again_until_its_whole_group_has(n, world_size, by):
    pipe, count = mix(n).batch(4, by=by), 600 // n
    rows = in_time(
        [flat(epochs(pipe, count, rank=rank, world_size=world_size)) for rank in range(world_size)]
    )
    assert Counter(STUDIES[rows]) == {"a": 300, "b": 180, "c": 120}
    assert_rounds(rows)


def test_rounds_are_uniform_shuffles_and_groups_are_mixed():
    [rows] = epochs(numbers(4).sample(4 * 4800, replace=False, seed=1).batch(4 * 4800), 1)[0]
    orders = Counter(map(tuple, np.reshape(rows, (-1, 4))))
    assert len(orders) == 24
    assert 150 < min(orders.values()) <= max(orders.values()) < 250
    [rows] = epochs(numbers(5000).sample(replace=False, seed=1).batch(5000), 1)[0]
    assert sorted(rows) == list(range(5000))
    assert abs(np.corrcoef([rows[:-1], rows[1:], range(4999)])[0, 1:]).max() < 0.05
    assert all(len(set(STUDIES[batch])) == 3 for batch in epochs(mix(1000).batch(50), 1)[0])


def test_the_order_of_draws_without_replacement_never_changes():
    assert epochs(mix(10).batch(10)) == [
        [[32, 27, 18, 5, 24, 20, 35, 25, 8, 11]],
        [[29, 3, 19, 17, 34, 31, 33, 10, 0, 23]],
    ]


@pytest.mark.parametrize("replace", [True, False])
def test_groups_come_in_their_shares(replace):
    shares = pd.Series({("a", 0): 0.6, ("a", 1): 0, ("b", 0): 0.1, ("b", 1): 0.3, ("c", 0): 0, ("c", 1): 0})
    [rows] = epochs(mix(20_000, balance=["study", "odd"], shares=shares, replace=replace).batch(20_000), 1)[0]
    found = Counter((STUDIES[row], row % 2) for row in rows)
    assert {key: count / 20_000 for key, count in found.items()} == pytest.approx(
        dict(shares[shares > 0]), 0.06
    )
    state = mix(replace=replace).batch().loader().state_dict()
    with pytest.raises(ValueError, match="other data or options"):
        mix(shares=SHARES | {"c": 3}, replace=replace).batch().loader().load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": None}, "needs the column"),
        ({"shares": [5, 3, 2]}, "must map each label"),
        ({"shares": {"a": 1, "b": 1}}, "lacks 'c'"),
        ({"shares": SHARES | {"d": 1}}, "names 'd'.*'a', 'b', 'c'"),
        ({"shares": SHARES | {"a": -1}}, "'a' has -1"),
        ({"shares": SHARES | {"a": np.nan}}, "'a' has nan"),
        ({"shares": dict.fromkeys("abc", 0)}, "more than 0"),
        ({"shares": pd.Series([1, 1, 1, 2], list("abca"))}, "twice"),
        ({"weights": np.ones(36)}, "weights= cannot apply"),
        ({"weights": 1.0 * (STUDIES != "c"), "replace": True}, "names 'c', but no cell that can be drawn"),
    ],
)
def test_shares_that_cannot_be_met_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mix(**options)
