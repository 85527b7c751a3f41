"""Stages of torch and torchdata between ours, in any order."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes.iter import Concater, IterableWrapper
from torch.utils.data.graph_settings import apply_sharding

import cellpipes
from tests.loading.data import assert_right, counts, epochs, flat, numbers, order, right_epoch

needs_datapipes = pytest.mark.skipif(
    "header" not in IterDataPipe.functions, reason="this torchdata has no datapipes"
)
GENES = ["gene7", "gene2"]


@pytest.fixture
def pipe(small):
    return cellpipes.open(small, obs=["donor"]).shuffle(0).batch(10)


def starts_even(batch):
    return int(batch["index"][0]) % 2 == 0


def run(pipe, workers=0):
    with pipe.loader(workers) as loader:
        return list(loader)


@needs_datapipes
def test_header_then_densify(pipe, small, workers):
    batches = run(pipe.header(3).densify(), workers)
    assert order(batches) == epochs(pipe)[0][:3]
    for batch in batches:
        assert isinstance(batch["X"], torch.Tensor)
        assert_right(batch, small)
    assert len(pipe.header(3).densify()) == len(pipe.header(3).densify().loader()) == 3


def test_a_filter_may_stand_anywhere(pipe, small, workers):
    stages = [
        lambda pipe: pipe.log1p("X"),
        lambda pipe: pipe.select("X", GENES),
        lambda pipe: pipe.densify(),
        lambda pipe: pipe.pin(),
    ]
    for place in range(len(stages) + 1):
        mixed = pipe
        for stage in [*stages[:place], lambda pipe: pipe.filter(starts_even), *stages[place:]]:
            mixed = stage(mixed)
        assert isinstance(mixed, cellpipes.Batches)
        assert mixed.var["X"].index.tolist() == GENES
        batches = run(mixed, workers)
        assert order(batches) == [rows for rows in epochs(pipe, 1)[0] if rows[0] % 2 == 0]
        found = torch.cat([batch["X"] for batch in batches])
        expected = np.log1p(small[flat(order(batches)), GENES].X.toarray())
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_each_cell_comes_once_in_torchs_workers_and_each_epoch_has_its_order(pipe, small):
    loader = DataLoader(pipe.filter(bool).densify(), batch_size=None, num_workers=2)
    assert right_epoch(loader, small) != right_epoch(loader, small)


def test_set_epoch_reaches_the_source(pipe):
    mixed = pipe.filter(bool).densify()
    mixed.set_epoch(1)
    assert order(mixed) == epochs(pipe)[1]


@needs_datapipes
def test_mistakes_still_show_when_the_pipe_is_built(pipe):
    with pytest.raises(KeyError, match="found no matrix 'rna'"):
        pipe.cycle(2).header(3).log1p("rna")


@pytest.mark.filterwarnings("ignore:Local function is not supported by pickle")
def test_a_function_that_sees_the_batch_may_change_it(pipe, small):
    def add_a_copy(batch):
        batch["copy"] = batch["X"]
        return True

    for batch in pipe.filter(add_a_copy).binarize("copy").densify():
        np.testing.assert_array_equal(batch["copy"], small.X[batch["index"].numpy()].toarray() > 0)


def test_features_are_known_after_concat_only_if_both_sources_have_them(pipe, small):
    other = counts(20, seed=1)
    both = pipe.concat(cellpipes.open(other, obs=["donor"]).batch(20)).select("X", GENES).densify()
    np.testing.assert_array_equal(run(both)[-1]["X"], other[:, GENES].X.toarray())
    reversed_genes = cellpipes.open(other[:, ::-1].copy(), obs=["donor"]).batch(20)
    with pytest.raises(ValueError, match="no known names"):
        pipe.concat(reversed_genes.map(dict)).select("X", GENES)


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a.concat(b),
        lambda a, b: a.concat(a).mux(b),
        lambda a, b: cellpipes.Loader(Concater(a, b)),
    ],
)
def test_pipes_are_combined_only_if_their_columns_and_codes_mean_the_same(combine):
    def opened(labels, genes=slice(None), **options):
        data = counts(4)[:, genes].copy()
        data.obs["kind"] = list(labels)
        return cellpipes.open(data, obs=["kind"], **options).batch(4)

    with pytest.raises(ValueError, match="code 0 of 'kind' stands for both 'a' and 'b'"):
        combine(opened("aabb"), opened("bbcc"))
    with pytest.raises(ValueError, match="differ in the features of 'X'"):
        combine(opened("aabb"), opened("aabb", slice(None, None, -1)))
    first, second = combine(opened("aabb"), opened("bbcc", categories={"kind": list("abc")}))
    assert (first["kind"].tolist(), second["kind"].tolist()) == ([0, 0, 1, 1], [1, 1, 2, 2])


def test_named_statistics_are_not_matched_by_position(pipe, small):
    mixed = pipe.concat(cellpipes.open(small[:, ::-1].copy(), obs=["donor"]).batch(20).map(dict))
    with pytest.raises(ValueError, match="no known names"):
        mixed.scale("X", small.var.assign(mean=1.0, var=2.0))


def test_nothing_is_assumed_after_a_stage_that_makes_other_items(pipe, small):
    pairs = pipe.zip(pipe.log1p("X"))
    assert not pairs.var
    for plain, logged in run(pairs.densify()):
        assert_right(plain, small)
        torch.testing.assert_close(logged["X"], plain["X"].log1p())


def test_each_branch_of_a_fork_has_our_stages(pipe, small, workers):
    left, right = pipe.fork(2)
    for dense, narrow in run(left.densify().zip(right.select("X", GENES).densify()), workers):
        assert_right(dense, small)
        torch.testing.assert_close(narrow["X"], dense["X"][:, [7, 2]])


def test_random_numbers_after_a_third_party_stage_follow_the_shuffles_seed(workers):
    def draws(seed, workers=0):
        pipe = numbers(6).shuffle(seed).batch(2).map(lambda _, rng: [rng.random()], rng=True)
        return flat(run(pipe.filter(bool).map(lambda first, rng: [*first, rng.random()], rng=True), workers))

    assert draws(0, workers) == draws(0) != draws(1)
    assert len(set(draws(0))) == 6


def test_a_plain_map_after_a_third_party_stage_is_seeded_for_each_batch():
    def draws():
        pipe = numbers(3).batch(1).filter(np.iterable).map(lambda _: torch.rand(()).item())
        return [*pipe, *pipe]

    before = torch.get_rng_state()
    assert draws() == draws()
    assert len(set(draws())) == 6
    assert torch.get_rng_state().equal(before)


def test_a_chained_sharding_filter_is_sharded_once_by_hand_or_by_torch():
    by_hand, by_torch = (cellpipes.Batches(IterableWrapper(range(6))).sharding_filter() for _ in range(2))
    by_hand.apply_sharding(2, 1)
    apply_sharding(by_torch, 2, 1)
    assert list(by_hand) == list(by_torch) == [1, 3, 5]


def test_what_worked_on_the_bare_third_party_datapipe_still_does(pipe):
    kept = pipe.filter(bool)
    assert kept
    assert kept.filter_fn is bool
    assert [batch["n"] for batch in kept.map(len, "index", "n")] == [10] * 10 + [3]
    assert [len(group) for group in kept.batch(4)] == [4, 4, 3]
    first, second = (order(numbers(30).batch(1).filter(np.iterable).shuffle().set_seed(5)) for _ in range(2))
    assert first == second != sorted(first)


def test_the_repr_shows_the_whole_pipe(pipe):
    lines = [line.strip() for line in repr(pipe.log1p("X").filter(bool).densify()).splitlines()]
    places = [lines.index(line) for line in ("batch(10)", "log1p('X')", "FilterIterDataPipe")]
    assert places == sorted(places)
    assert "X: dense float32 (n, 40)" in lines


def test_a_position_is_refused_with_the_reason(pipe):
    with pytest.raises(TypeError, match="cannot save or load a position"):
        pipe.filter(bool).densify().loader().state_dict()
