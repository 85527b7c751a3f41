"""Samples, bins and masks depend on the seed, the epoch and the batch, and on nothing else."""

import itertools
import json
import pickle
import random

import numpy as np
import pytest
import torch

from cellpipes._values import csr
from tests.stages.token_data import CLS, MASK, VOCABULARY, cells_of, counts, ignore_dropped, joined

pytestmark = ignore_dropped

KEYS = ("index", "X", "X_tokens", "X_mask", "X_values", "X_labels")


def with_draws(pipe, bins=51, share=0.3, **options):
    options = {"vocabulary": VOCABULARY, "cls": CLS, "order": "feature", "values": True} | options
    pipe = pipe.bin("X", bins).tokenize("X", 40, **options)
    return pipe.mask_tokens("X", share, token=MASK, keep=0.1, randomize=0.2)


def shuffled():
    return cells_of(counts()).shuffle(seed=5).batch(8)


def assert_same(found, expected):
    for one, other in zip(joined(found, *KEYS), joined(expected, *KEYS), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("options", [{"threads": 1}, {"threads": 3}, {"workers": 2}])
def test_any_loader_resumes_with_the_same_draws(options):
    with with_draws(shuffled()).loader() as loader:
        expected = [*loader, *itertools.islice(loader, 2)]
        state = json.dumps(loader.state_dict())
    with with_draws(shuffled()).loader(**options) as loader:
        found = [*loader, *loader]
        assert_same(found[:8], expected)
    with with_draws(shuffled()).loader(**options) as loader:
        loader.load_state_dict(json.loads(state))
        assert_same(loader, found[8:])


def test_trimmed_batches_of_a_mix_resume_by_steps_on_workers():
    mix = cells_of(counts()).assign(study=np.arange(48) % 3).sample(balance="study", replace=False, seed=0)
    pipe = mix.batch(2).tokenize("X", 512, order="feature", trim=64).mask_tokens("X", token=300).densify()
    with pipe.loader(steps=30) as loader:
        expected = list(loader)
    assert {batch["X_tokens"].shape[1] for batch in expected} == {64, 128, 192, 256, 320}
    with pipe.loader(steps=30) as stopped, pipe.loader(2, steps=30) as resumed:
        first = list(itertools.islice(stopped, 13))
        resumed.load_state_dict(stopped.state_dict())
        torch.testing.assert_close([*first, *resumed], expected)


def test_a_pickled_pipe_draws_the_same():
    pipe = with_draws(shuffled())
    assert_same(pickle.loads(pickle.dumps(pipe)), pipe)


@pytest.mark.parametrize("dense", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_device_gives_the_results_of_the_cpu(packed_device, monkeypatch, dense):
    def narrowed(pipe):  # On a device, this leaves unused entries at the end of a sparse matrix.
        pipe = pipe.log1p("X").select("X", np.arange(299, 20, -1))
        return pipe.densify() if dense else pipe

    shared = {name: 4 + token % 100 for name, token in VOCABULARY.items()}
    builds = [
        lambda pipe: with_draws(pipe.binarize("X")),
        lambda pipe: with_draws(pipe.bin("X"), order="rank", trim=True),
        lambda pipe: (
            pipe.binarize("X")
            .tokenize("X", 40, vocabulary=shared, order="feature", values=True, eos=2)
            .mask_tokens("X", token=-1, values=True)
        ),
    ]
    expected = [list(build(narrowed(shuffled()))) for build in builds]
    monkeypatch.setattr(csr, "runs_on_host", lambda values: False)
    for build, batches in zip(builds, expected, strict=True):
        assert_same(build(narrowed(shuffled().to(packed_device))), batches)


@pytest.mark.parametrize("dense", [False, True])
def test_no_draw_asks_a_device_for_a_value(dense):
    pipe = cells_of(counts()).cache(device="meta").batch(48).select("X", np.arange(200))
    [batch] = with_draws(pipe.densify() if dense else pipe, eos=0)
    assert [batch[key].shape for key in KEYS[2:]] == [(48, 40)] * 4
    assert batch["X_labels"].is_meta


@pytest.mark.parametrize("dense", [False, True])
def test_summing_shared_tokens_asks_no_device_for_a_value(dense):
    pipe = cells_of(counts()).cache(device="meta").batch(48).select("X", np.arange(200))
    shared = {name: token % 100 for name, token in VOCABULARY.items()}
    [batch] = (pipe.densify() if dense else pipe).tokenize("X", 40, vocabulary=shared)
    assert batch["X_tokens"].is_meta
    assert batch["X_tokens"].shape == (48, 40)


@pytest.mark.parametrize(
    ("add_stage", "key"),
    [
        (lambda pipe, key: pipe.bin(key), "{}"),
        (lambda pipe, key: pipe.tokenize(key, 40, order="feature"), "{}_tokens"),
        (lambda pipe, key: pipe.tokenize(key, 40).mask_tokens(key, token=300), "{}_labels"),
    ],
)
def test_each_seed_epoch_rank_step_and_stage_has_its_own_draws(add_stage, key):
    cells, seen = cells_of(np.ones((16, 300), "f4")), []
    for seed, rank in itertools.product((0, 1), (0, 1)):
        pipe = cells.shuffle(seed=seed).batch(4).binarize("X", out="Y")
        with add_stage(add_stage(pipe, "X"), "Y").loader(rank=rank, world_size=2) as loader:
            for _ in range(2):
                seen += [row.tobytes() for each in joined(loader, *map(key.format, "XY")) for row in each]
    assert len(set(seen)) == len(seen) == 128


def test_the_global_generators_are_left_alone(device):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    pipe, before = with_draws(shuffled().to(device)), states()
    with pipe.loader() as loader:
        assert len(list(loader)) == 6
    assert states() == before


@pytest.mark.parametrize(
    "change",
    [
        {"bins": 11},
        {"share": 0.2},
        {"vocabulary": VOCABULARY | {"gene1": 999}},
        {"cls": None},
        {"eos": 0},
        {"order": "rank"},
        {"values": False},
        {"pad_value": -2},
        {"trim": True},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_checkpoint_refuses_other_options(change):
    with with_draws(shuffled()).loader() as loader, with_draws(shuffled(), **change).loader() as other:
        state = loader.state_dict()
        with pytest.raises(ValueError, match="transforms"):
            other.load_state_dict(state)


def test_results_are_built_in_pinned_memory(pretend_accelerator):
    [batch] = with_draws(cells_of(counts()).batch(48), trim=True).pin().loader(threads=1)
    assert all(pretend_accelerator.is_pinned(batch[key]) for key in KEYS[2:])
    assert not pretend_accelerator.copied
