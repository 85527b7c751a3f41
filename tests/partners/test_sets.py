import numpy as np
import pytest

import cellpipes
from tests.loading.data import assert_right, counts
from tests.partners.samples import COLUMNS, joined, lists, start

BY = ["line", "gene"]


def sets_of(batches, size):
    index, repeat = joined(batches, "index", "repeat")
    return index.reshape(-1, size), repeat.reshape(-1, size)


def as_sets(batches, size):
    return {frozenset(cells) for cells in sets_of(batches, size)[0].tolist()}


def test_sets_hold_one_group_and_each_cell_comes_once(source, screen):
    pipe = cellpipes.open(source, obs=COLUMNS).shuffle(0).batch_sets(4, 8, by=BY)
    batches, groups = list(pipe), screen.obs.groupby(BY, observed=True).ngroup().to_numpy()
    index, repeat = sets_of(batches, 8)
    assert len(batches) == len(pipe)
    assert {len(batch["index"]) for batch in batches[:-1]} == {32}
    assert len(index) == np.ceil(np.bincount(groups) / 8).sum()
    assert (groups[index] == groups[index[:, :1]]).all()
    assert sorted(index[~repeat]) == list(range(240))
    for cells in index:  # A cell comes twice in a set only if its group is too small.
        assert len(set(cells)) == min(8, (groups == groups[cells[0]]).sum())
    for batch in batches:
        assert_right(batch, screen)


def test_a_shuffle_makes_new_sets_each_epoch_and_interleaves_the_groups(screen):
    cells = cellpipes.open(screen, obs=COLUMNS)
    with cells.shuffle(0).batch_sets(4, 8, by="line").loader() as loader:
        first, second = list(loader), list(loader)
    assert not as_sets(first, 8) & as_sets(second, 8)
    assert np.count_nonzero(np.diff(joined(first, "line")[0])) > 10
    with cells.batch_sets(4, 8, by="line").loader() as loader:
        first, second = list(loader), list(loader)
    index, repeat = sets_of(first, 8)
    assert lists(first, "index") == lists(second, "index")
    assert index[~repeat].tolist() == np.argsort(screen.obs["line"].cat.codes, kind="stable").tolist()


def test_sets_are_runs_of_rows_only_if_blocks_are_asked_for(tmp_path):
    counts(8192).write_h5ad(tmp_path / "sorted.h5ad", compression="gzip")
    cells = cellpipes.open(tmp_path / "sorted.h5ad").assign(group=np.arange(8192) // 4096)
    assert "block=1," not in repr(cells.shuffle(0))

    def share_in_runs(shuffled):
        index = sets_of(shuffled.batch_sets(64, 16, by="group"), 16)[0]
        return (np.diff(np.sort(index)) == 1).mean()

    assert share_in_runs(cells.shuffle(0)) < 0.05
    assert share_in_runs(cells.shuffle(0, block=16)) > 0.8


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(30))
def test_ranks_take_equal_steps_and_other_ranks_resume_with_no_cell_repeated_or_lost(seed):
    rng = np.random.default_rng(seed)
    n_cells, sets, size = (int(rng.integers(1, most)) for most in (150 if seed % 3 else 6, 5, 7))
    groups = rng.integers(rng.integers(1, 8), size=n_cells)
    cells = cellpipes.open(counts(n_cells)).assign(group=groups)
    cells = [cells, cells.shuffle(seed), cells.shuffle(seed, block=4)][rng.integers(3)]
    pipe, state, seen = cells.batch_sets(sets, size, by="group"), None, []
    for world_size, is_last in zip(rng.permutation(5)[:3] + 1, (False, False, True), strict=True):
        options = [{"rank": rank, "world_size": int(world_size)} for rank in range(world_size)]
        ranks = [start(pipe, None, state, **own)[0] for own in options]
        sizes = [[len(batch["index"]) for batch in batches] for batches in ranks]
        assert all(own == sizes[0] for own in sizes)
        assert set(sizes[0][:-1]) <= {sets * size}
        if state is None:
            with pipe.loader(**options[0]) as loader:
                assert len(loader) == len(sizes[0])
        steps = len(sizes[0]) if is_last else int(rng.integers(len(sizes[0])))
        seen += [batch for batches in ranks for batch in batches[:steps]]
        state = start(pipe, steps, state, **options[0])[1]
    index, repeat = sets_of(seen, size)
    assert sorted(index[~repeat]) == list(range(n_cells))
    assert (groups[index] == groups[index[:, :1]]).all()


def test_the_sets_that_even_out_the_ranks_have_cells_of_their_own(screen):
    pipe = cellpipes.open(screen).shuffle(0).batch_sets(2, 100, by="line")
    for rank in range(7):
        [batch], _ = start(pipe, None, rank=rank, world_size=7)
        assert len(batch["index"]) == 100
        assert not batch["repeat"].all()


def test_a_resume_continues_with_the_very_next_batch(screen):
    def pipe(size=8, sets=2):
        return cellpipes.open(screen).shuffle(window=50).batch_sets(sets, size, by=BY)

    first = pipe()
    whole, state = start(first, None)[0], start(first, 4)[1]
    assert lists(start(pipe(), None, state)[0], "index", "repeat") == lists(whole[4:], "index", "repeat")
    for other in (pipe(4, 4), cellpipes.open(screen).shuffle(window=50).batch(16, by=BY)):
        with pytest.raises(ValueError, match="set size"):
            start(other, None, state)


def test_drop_last_leaves_only_full_sets_and_steps(screen):
    cells = cellpipes.open(screen).shuffle(0)
    n_sets = (screen.obs["line"].value_counts() // 7).sum()
    pipe = cells.batch_sets(4, 7, by="line", drop_last=True)
    index, repeat = sets_of([b for r in range(2) for b in start(pipe, None, rank=r, world_size=2)[0]], 7)
    assert len(index) == n_sets // 8 * 8
    assert len(np.unique(index)) == index.size
    assert not repeat.any()
    with pytest.warns(UserWarning, match="drops 1 of the 4 groups whole.*fewer than 30 cells.*'c'"):
        cells.batch_sets(2, 30, by="gene", drop_last=True)
    with pytest.warns(UserWarning, match="drops all sets"):
        cells.batch_sets(50, 7, by="line", drop_last=True)


def test_balanced_draws_make_sets_too(screen):
    pipe = (
        cellpipes.open(screen, obs=COLUMNS).sample(2000, balance="gene", seed=0).batch_sets(8, 10, by="gene")
    )
    gene, repeat = joined(pipe, "gene", "repeat")
    assert (~repeat).sum() == 2000
    assert np.ptp(gene.reshape(-1, 10), axis=1).max() == 0
    assert np.bincount(gene).min() > 400


def test_statistics_count_no_filler(screen):
    pipe = cellpipes.open(screen).shuffle(0).batch_sets(4, 50, by=BY)
    for each in (pipe, pipe.map(lambda batch: {**batch, "new": ~batch["repeat"]})):
        np.testing.assert_allclose(each.statistics("X")["total"], np.ravel(screen.X.sum(axis=0)))


def test_print_shows_the_sets(screen):
    text = repr(cellpipes.open(screen).batch_sets(4, 100, by=BY))
    assert "batch_sets(4, 100, by=12 groups)" in text
    assert "(400, 30)" in text
    assert "index, repeat" in text


def test_mistakes_are_named(screen):
    cells = cellpipes.open(screen)
    with pytest.raises(ValueError, match="size must be 1 or more"):
        cells.batch_sets(4, 0, by="line")
    with pytest.raises(KeyError, match="no obs column 'lines'"):
        cells.batch_sets(4, 8, by="lines")
    with pytest.raises(TypeError, match="by= must name"):
        cells.batch_sets(4, 8, by=None)
    with pytest.raises(ValueError, match="have that key already"):
        cells.assign(repeat=1).batch_sets(4, 8, by="line")
    with pytest.raises(TypeError, match="needs cells from"):
        cellpipes.indexed(np.arange(4)).assign(group=0).batch_sets(1, 2, by="group")
    with pytest.warns(UserWarning, match="There are no cells"):
        pipe = cells.subset([]).shuffle(0).batch_sets(4, 8, by="line")
    assert list(pipe) == []
