"""Checkpoints, and the promises about order, over sizes, workers, ranks and resume points."""

import json
import shutil

import numpy as np
import pytest
import torch

import cellpipes
from tests.loading.data import counts, epochs, flat, numbers, order, right_epoch, rows_of, slow
from tests.loading.processes import bytes_read, needs_proc


def saved(loader):
    return json.loads(json.dumps(loader.state_dict(), allow_nan=False))


def state_after(pipe, steps, **options):
    with pipe.loader(**options) as loader:
        batches = iter(loader)
        for _ in range(steps):
            next(batches)
        return saved(loader)


def run_to(loader, end):
    return [batch for _ in range(loader.epoch, end) for batch in loader]


@pytest.mark.parametrize(("before", "after"), [(0, 0), slow(0, 2), (2, 0)])
def test_resume_at_every_step_and_over_an_epochs_end(small, before, after):
    def make():
        pipe = cellpipes.open(small).shuffle(block=4, window=32).batch(16).densify()
        return pipe.map(lambda batch, rng: (rows_of(batch), rng.random(), torch.rand(()).item()), rng=True)

    with make().loader(before) as loader:
        states, unbroken = [(0, saved(loader))], []
        for _ in range(2):
            for batch in loader:
                unbroken.append(batch)
                states.append((len(unbroken), saved(loader)))
            states.append((len(unbroken), saved(loader)))
        unbroken += loader
    assert len(unbroken) == 21
    for done, state in states:
        with make().loader(after) as loader:
            loader.load_state_dict(state)
            assert saved(loader) == state
            assert run_to(loader, 3) == unbroken[done:]


def test_a_running_loader_goes_back_to_a_state(small, workers):
    pipe = cellpipes.open(small).shuffle(0).batch(10)
    with pipe.loader(workers) as loader:
        order(loader)
        batches = iter(loader)
        next(batches)
        loader.load_state_dict(state_after(pipe, 4))
        with pytest.raises(RuntimeError, match="loaded a state"):
            next(batches)
        assert order(run_to(loader, 2)) == flat(epochs(pipe))[4:]


@pytest.mark.parametrize("steps", [4, 11])
def test_set_epoch_keeps_a_loaded_position_in_that_epoch_alone(small, steps):
    pipe = cellpipes.open(small).shuffle(0).batch(10)
    expected, state = epochs(pipe, 3), state_after(pipe, steps)
    with pipe.loader() as loader:
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert len(loader) == 11
        assert [order(loader), order(loader)] == [expected[0][steps:], expected[1]]
        loader.load_state_dict(state)
        loader.set_epoch(2)
        assert order(loader) == expected[2]
        loader.load_state_dict(state)
        batches = iter(loader)  # As Lightning does it.
        loader.sampler.set_epoch(0)
        assert order(batches) == expected[0][steps:]


def test_a_new_seed_waits_for_the_end_of_a_loaded_epoch():
    pipe = numbers(40).shuffle().batch(4)
    with pipe.loader() as loader:
        loader.load_state_dict(state_after(pipe, 5))
        loader.seed(123)
        assert order(loader) == epochs(pipe)[0][5:]
        assert order(loader) == epochs(numbers(40).shuffle(123).batch(4))[1]


def run_leg(pipe, state, world_size, steps, workers=0):
    """Take up to `steps` steps on each rank. Give each rank's batches, and the state that they share."""
    batches, states = [], []
    for rank in range(world_size):
        with pipe.loader(workers if rank == 0 else 0, rank=rank, world_size=world_size) as loader:
            loader.load_state_dict(state)
            batches.append([rows_of(batch) for _, batch in zip(range(steps), loader, strict=False)])
            states.append(saved(loader))
    assert all(state == states[0] for state in states)
    assert len(set(map(len, batches))) == 1
    return batches, states[0]


@pytest.mark.parametrize("first", range(1, 9))
def test_from_two_ranks_to_three_and_again_to_four(first):
    pipe = numbers(101).shuffle(0, block=4, window=20).batch(5)
    state, seen = saved(pipe.loader()), []
    for world_size, steps in [(2, first), (3, 1), (4, 99)]:
        batches, state = run_leg(pipe, state, world_size, steps)
        seen += flat(flat(batches))
    assert sorted(seen) == list(range(101))
    batches, _ = run_leg(pipe, state, 4, 99)
    assert batches[3] == epochs(pipe, rank=3, world_size=4)[1]


def test_too_few_cells_left_for_the_new_ranks_is_an_error_with_a_way_out():
    pipe = numbers(12).shuffle(0).batch(5)
    with pipe.loader(rank=0, world_size=3) as loader:
        loader.load_state_dict(state_after(pipe, 2))
        with pytest.raises(ValueError, match=r"(?s)2 cells cannot be cut.*set_epoch\(1\)"):
            next(iter(loader))
        loader.set_epoch(1)
        assert order(loader) == epochs(pipe, rank=0, world_size=3)[1]


@pytest.mark.parametrize("seed", [*range(12), *map(slow, range(12, 60))])
@pytest.mark.sweep
def test_any_chain_of_resumes_gives_each_cell_once(seed):
    rng = np.random.default_rng(seed)
    n_cells, size, block = int(rng.integers(150, 400)), int(rng.integers(4, 12)), int(rng.choice([1, 3, 16]))
    groups = rng.integers(0, 3, n_cells)
    cells = numbers(n_cells).assign(group=groups)
    by = "group" if seed % 3 == 0 else None
    ordered = [
        cells,
        cells.shuffle(seed),
        cells.shuffle(seed, block=block, window=block * int(rng.integers(1, 20))),
        cells.sample(seed=seed),
    ][seed % 4]
    pipe = ordered.batch(size, by=by)
    whole = flat(epochs(pipe, 1)[0])
    assert seed % 4 == 3 or sorted(whole) == list(range(n_cells))
    state, seen = saved(pipe.loader()), []
    for is_last in (False, False, False, True):
        world_size = int(rng.integers(1, 5))
        steps = (
            n_cells if is_last else int(rng.integers(0, (n_cells - len(seen)) // (2 * size * world_size) + 1))
        )
        unbroken, _ = run_leg(pipe, state, world_size, n_cells)
        batches, state = run_leg(
            pipe, state, world_size, steps, workers=int(rng.integers(3)) * (seed % 5 == 0)
        )
        assert batches == [own[:steps] for own in unbroken]
        assert run_leg(pipe, state, world_size, n_cells)[0] == [own[steps:] for own in unbroken] or is_last
        for batch in flat(batches):
            assert 1 <= len(batch) <= size
            assert by is None or len(set(groups[batch])) == 1
        seen += flat(flat(batches))
    assert sorted(seen) == sorted(whole)


@needs_proc
def test_resuming_a_compressed_file_rereads_only_the_open_window(files, wide):
    pipe = cellpipes.open(files["gzip"]).shuffle(0, block=64, window=128).batch(32)
    start = bytes_read()
    whole = list(pipe.loader())
    epoch_bytes = bytes_read() - start
    with pipe.loader() as loader:
        loader.load_state_dict(state_after(pipe, 41))
        start = bytes_read()
        rest = list(loader)
        assert 0 < bytes_read() - start < epoch_bytes / 4
    assert right_epoch(whole[:41] + rest, wide) == order(whole)


def test_the_state_follows_the_data_to_another_place_and_storage(files, wide, tmp_path):
    def make(source):
        return cellpipes.open(source).shuffle().batch(64)

    pipe = make(files["gzip"])
    state, expected = state_after(pipe, 7), order(pipe)[7:]
    assert files["gzip"].stem not in json.dumps(state)
    for source in (shutil.copy(files["gzip"], tmp_path / "moved.h5ad"), files["plain"], wide):
        with make(source).loader() as loader:
            loader.load_state_dict(state)
            assert order(loader) == expected


def test_the_state_is_small_whatever_the_pipe():
    data = counts(300)
    cells = cellpipes.open([{f"modality_number_{n}": data for n in range(60)}] * 3).subset(range(0, 900, 2))
    pipe = cells.sample(weights=np.arange(450.0), seed=0).batch(2, by="modality_number_0:donor")
    for key in list(pipe.var):
        pipe = pipe.normalize(key).select(key, [3, 1])
    with pipe.loader(rank=np.int64(0), world_size=np.int64(2)) as loader:
        next(iter(loader))
        assert len(json.dumps(loader.state_dict())) < 4096


def renamed(data, axis):
    data = data.copy()
    setattr(data, axis, getattr(data, axis)[::-1])
    return data


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (lambda data, cells: cellpipes.open(renamed(data, "obs_names")).shuffle(1).batch(10), "barcodes"),
        (lambda data, cells: cellpipes.open(renamed(data, "var_names")).shuffle(1).batch(10), "X"),
        (
            lambda data, cells: cells.subset(range(100)).shuffle(1).batch(10),
            "cells: 103 in the state, 100 in",
        ),
        (
            lambda data, cells: cells.subset(range(102, -1, -1)).shuffle(1).batch(10),
            "rows: 'all' in the state",
        ),
        (lambda data, cells: cells.shuffle(2).batch(10), "seed: 1 in the state, 2 in this pipe"),
        (lambda data, cells: cells.shuffle(1, block=2).batch(10), "block: 1 in the state, 2 in this pipe"),
        (lambda data, cells: cells.shuffle(1, window=9).batch(10), "in the state, 9 in this pipe"),
        (lambda data, cells: cells.sample(seed=1).batch(10), "order: 'shuffle' in the state, 'sample'"),
        (lambda data, cells: cells.shuffle(1).batch(11), "size: 10 in the state, 11 in this pipe"),
        (lambda data, cells: cells.shuffle(1).batch(10, drop_last=True), "drop_last: False in the state"),
        (lambda data, cells: cells.shuffle(1).batch(10, min_size=5), "min_size: 1 in the state, 5"),
        (lambda data, cells: cells.shuffle(1).batch(10, by="donor"), "by: None in the state"),
        (lambda data, cells: cells.shuffle(1).batch(10).log1p("X"), "transforms: '' in the state, 'log1p"),
    ],
)
def test_a_state_from_another_pipe_is_refused_with_the_difference(small, change, shown):
    cells = cellpipes.open(small)
    state = state_after(cells.shuffle(1).batch(10), 3)
    other = change(small, cells)
    with other.loader() as loader:
        with pytest.raises(ValueError, match=f"(?s)other data or options:.*{shown}"):
            loader.load_state_dict(state)
        assert order(loader) == order(other)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format_version": 2}, "format_version 2.*Upgrade"),
        ({"plan_version": 99}, "plan_version 99.*Upgrade"),
        ({"epoch": -1}, "damaged"),
        ({"epoch": "0"}, "damaged"),
        ({"legs": [[0, 3]]}, "damaged"),
        ({"legs": [3]}, "damaged"),
        ({"finished": "false"}, "damaged"),
        ({"settings": {"seed": 0, "block": 0, "window": 8}}, "damaged"),
        ({"settings": {}}, "seed: None in the state"),
        ({"identity": None}, "damaged"),
    ],
    ids=str,
)
def test_a_damaged_or_newer_state_is_refused(damage, message):
    pipe = numbers(20).shuffle(0).batch(4)
    with pytest.raises(ValueError, match=message):
        pipe.loader().load_state_dict(state_after(pipe, 3) | damage)


@pytest.mark.parametrize("state", [None, {}, {"serialized_datapipe": b""}])
def test_something_else_is_not_taken_for_a_state(state):
    with pytest.raises(ValueError, match="not a state from a cellpipes Loader"):
        numbers(20).batch(4).loader().load_state_dict(state)


def test_a_graph_whose_position_is_unknown_refuses_a_state():
    pytest.importorskip("torchdata.datapipes")
    pipe = numbers(20).batch(4)
    for other in (pipe.header(3), cellpipes.Batches(pipe.cycle(2)).pin(), numbers(20).batch_from([[0]])):
        with pytest.raises(TypeError, match="cannot save or load"):
            cellpipes.Loader(other).state_dict()
        with pytest.raises(TypeError, match="cannot save or load"):
            cellpipes.Loader(other).load_state_dict(saved(pipe.loader()))
