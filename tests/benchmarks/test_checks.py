"""The benchmark notices a loader that delivers the wrong thing, and counts only what was delivered."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.contenders import scipy as plain
from benchmarks.runner import Runner
from benchmarks.truth import WrongBatchError
from benchmarks.work import Feed, Work

WORK = Work("multiome.h5mu", in_memory=True, batch_size=100)
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def check(batches, datasets, work=WORK):
    Runner(lambda: Feed(batches), work, datasets.truth(work.dataset)).check(0)


@pytest.mark.parametrize("output", ["dense", "sparse"])
def test_right_batches_pass_and_one_wrong_value_does_not(datasets, output):
    work = replace(WORK, output=output)
    batches = list(plain.build(work, datasets).batches)
    check(batches, datasets, work)
    last = batches[-1]["atac"]
    (last.view(-1) if output == "dense" else last.values())[-1] += 1
    with pytest.raises(WrongBatchError, match="atac differs"):
        check(batches, datasets, work)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("rna", lambda x: x.roll(1, 0), "differs"),
        ("rna", lambda x: x.roll(1, 1), "differs"),
        ("rna", lambda x: x.double(), "float64"),
        ("rna", lambda x: x.to_sparse_csr(), "sparse_csr"),
        ("cell_type", lambda x: x.flip(0), "labels"),
    ],
)
def test_a_wrong_batch_is_refused(datasets, key, spoil, message):
    batches = list(plain.build(WORK, datasets).batches)
    batches[3][key] = spoil(batches[3][key])
    with pytest.raises(WrongBatchError, match=message):
        check(batches, datasets)


@pytest.mark.parametrize("output", ["prepared", "tokens"])
def test_a_recipe_passes_and_one_wrong_value_does_not(datasets, output):
    work = replace(WORK, dataset="rna.h5ad", output=output)
    batches = list(plain.build(work, datasets).batches)
    check(batches, datasets, work)
    batches[-1]["X_tokens" if output == "tokens" else "X"][-1, 0] += 1
    with pytest.raises(WrongBatchError, match="X differs"):
        check(batches, datasets, work)


def test_lost_and_repeated_cells_are_refused(datasets):
    batches = list(plain.build(WORK, datasets).batches)
    with pytest.raises(WrongBatchError, match="900 of 1000"):
        check(batches[1:], datasets)
    with pytest.raises(WrongBatchError, match="twice"):
        check([batches[1], *batches[1:]], datasets)


def test_entropy_tells_sorted_from_shuffled(datasets):
    truth = datasets.truth("rna.h5ad")
    assert truth.relative_entropy(np.split(np.arange(1000), 10)) == 0
    assert truth.relative_entropy(np.split(np.arange(1000), 5)) == pytest.approx(np.log10(2), abs=0.01)
    shuffled = np.random.default_rng(1).permutation(1000)
    assert truth.relative_entropy(np.split(shuffled, 10)) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("cycle", "expected"), [(100, 1), (400, 4), (None, 10)])
def test_the_clock_stops_only_at_the_end_of_a_cycle(datasets, cycle, expected):
    taken = []

    def finish(batch):
        taken.append(batch)
        return batch

    feed = Feed(plain.build(WORK, datasets).batches, cycle, finish)
    Runner(lambda: feed, WORK, datasets.truth(WORK.dataset)).speed(1e-9)
    assert len(taken) == expected
