"""The global generators around a `.map`: seeded for each batch, and left as the training loop had them."""

import random

import anndata
import numpy as np
import pytest
import torch

import cellpipes
from cellpipes._runtime import seeding


def draw(_=None):
    """An odd number of normal draws leaves the second of a pair waiting."""
    return [
        random.random(),
        random.gauss(0, 1),
        np.random.random(),
        np.random.normal(),
        torch.rand(()).item(),
    ]


@pytest.fixture(params=["as usual", "unknown layout", "PCG64"])
def generators(request, monkeypatch):
    usual = np.random.get_bit_generator()
    if request.param == "unknown layout":
        monkeypatch.setattr(seeding, "_knows_twisters", lambda: False)
    np.random.set_bit_generator(np.random.PCG64() if request.param == "PCG64" else usual)
    yield
    np.random.set_bit_generator(usual)


def batches():
    return cellpipes.open(anndata.AnnData(np.ones((12, 2), np.float32))).shuffle(seed=0).batch(2)


def draws_in_loop(pipe, seed):
    with pipe.loader() as loader:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        return [(batch, draw()) for batch in loader]


@pytest.mark.usefixtures("generators")
def test_a_map_and_the_loop_do_not_move_each_others_draws():
    mapped, in_loop = zip(*draws_in_loop(batches().map(draw), 1), strict=True)
    assert list(in_loop) == [drawn for _, drawn in draws_in_loop(batches(), 1)]
    assert list(mapped) == [batch for batch, _ in draws_in_loop(batches().map(draw), 2)]
    assert len(np.unique(mapped)) == 6 * 5


@pytest.mark.usefixtures("generators")
def test_they_are_restored_after_a_map_that_replaces_one_and_raises():
    def fail(batch):
        draw()
        np.random.set_bit_generator(np.random.SFC64())
        raise KeyError("mine")

    with batches().map(fail).loader() as loader:
        np.random.normal()
        before = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()
        with pytest.raises(KeyError, match="mine"):
            next(iter(loader))
        after = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy()
    np.testing.assert_equal(after, before)
