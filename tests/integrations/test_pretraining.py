"""Training by steps under the trainers, and epochs of unequal length under Lightning."""

import json
from collections import Counter

import numpy as np
import pytest
import transformers

import cellpipes
from cellpipes.lightning import DataModule
from tests.integrations import bert, pretraining
from tests.integrations.recording import StatsRecorder, cells, trainer
from tests.integrations.test_lightning_resume import SavingEverywhere, resume
from tests.loading.data import counts, epochs, flat
from tests.loading.processes import run_ranks
from tests.loading.test_steps import assert_rounds, in_time


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pretraining_on_a_mix_stops_and_resumes_on_two_ranks(python, tmp_path):
    for seed, (name, size) in enumerate(pretraining.SIZES.items()):
        counts(size, density=0.1, seed=seed).write_h5ad(tmp_path / f"{name}.h5ad")
    run_ranks(python, 2, "tests.integrations.pretraining", tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for rank in ranks:
        assert (len(rank["whole"]), len(rank["stopped"])) == (pretraining.STEPS, pretraining.STOP)
        assert rank["stopped"] + rank["resumed"] == rank["whole"]
        assert rank["same weights"]
        assert {len(tokens[0]) for _, tokens in rank["whole"]} == {8, 12}
    rows = in_time([[index for index, _ in rank["whole"]] for rank in ranks])
    labels = np.repeat(list(pretraining.SIZES), list(pretraining.SIZES.values()))
    assert_rounds(rows, labels)
    assert Counter(labels[rows[:280]]) == {"blood": 140, "lung": 84, "brain": 56}


def unequal():
    """Its epochs have 4, 5, 4 and 4 steps."""
    return cells().assign(kind=np.arange(40) % 3).sample(12, seed=5).batch(4, by="kind")


@pytest.mark.slow
@pytest.mark.parametrize("step", [4, 6])
def test_hugging_face_resumes_within_and_between_iterations(tmp_path, step):
    whole = bert.indices_trained(tmp_path, unequal().loader(steps=4))
    assert whole == flat(epochs(unequal(), 3))[:9]
    assert bert.indices_trained(tmp_path, unequal().loader(steps=4), step) == whole[step:]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [7, None])
def test_lightning_trains_on_every_batch_and_resumes_anywhere(tmp_path, steps):
    def data():
        return DataModule(unequal(), unequal(), steps=steps)

    expected = epochs(unequal(), 7)
    assert len(expected[0]) < len(expected[1]) > len(expected[2])
    options = {"max_epochs": 3, "num_sanity_val_steps": 0}
    unbroken, saver = StatsRecorder(), SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], **options).fit(unbroken, data())
    assert unbroken.steps == (flat(expected)[:21] if steps else flat(expected[:3]))
    assert unbroken.evaluated == flat(flat(expected[:3]))
    for path, taken in saver.saved:
        assert resume(tmp_path, path, data(), **options).steps == unbroken.steps[taken:], path.name


def test_lightning_starts_and_resumes_a_billion_steps_of_a_trimmed_mix(tmp_path):
    mix = cellpipes.open(counts(30)).sample(balance="donor", shares={0: 3, 1: 2, 2: 1}, replace=False, seed=0)
    pipe = mix.batch(4).tokenize("X", 128, trim=64)
    options = {"max_steps": 12, "limit_val_batches": 0}
    unbroken, saver = StatsRecorder(), SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], **options).fit(unbroken, DataModule(pipe, steps=10**9))
    assert unbroken.steps == flat(epochs(pipe, 2))[:12]
    path, taken = saver.saved[6]
    assert resume(tmp_path, path, DataModule(pipe, steps=10**9), **options).steps == unbroken.steps[taken:]


@pytest.mark.slow
def test_lightning_resumes_a_plain_loader_of_steps(tmp_path):
    unbroken, saver = StatsRecorder(), SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], max_epochs=2, limit_val_batches=0).fit(
        unbroken, unequal().loader(steps=7)
    )
    assert unbroken.steps == flat(epochs(unequal(), 5))[:14]
    for path, taken in saver.saved[4:10]:
        found = resume(tmp_path, path, unequal().loader(steps=7), max_epochs=2, limit_val_batches=0)
        assert found.steps == unbroken.steps[taken:], path.name


@pytest.mark.slow
def test_lightning_runs_unequal_epochs_whole_behind_a_third_party_stage(tmp_path):
    def data():
        return DataModule(unequal().header(99))

    options = {"max_epochs": 3, "limit_val_batches": 0}
    unbroken, saver = StatsRecorder(), SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], **options).fit(unbroken, data())
    assert unbroken.steps == flat(epochs(unequal(), 3))
    path = [path for path, taken in saver.saved if taken == 4][-1]
    assert resume(tmp_path, path, data(), **options).steps == unbroken.steps[4:]


@pytest.mark.slow
def test_hugging_face_refuses_unequal_epochs_behind_a_third_party_stage(tmp_path):
    with pytest.raises(ValueError, match="takes 4 steps in every epoch, but epoch 1 of this pipe has 5"):
        bert.indices_trained(tmp_path, unequal().header(99))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(transformers.Trainer, "get_resumed_dataloader"), reason="It must count.")
def test_hugging_face_resumes_without_counting_through_the_steps(tmp_path, monkeypatch):
    whole = bert.indices_trained(tmp_path, unequal().loader(steps=10**9))
    monkeypatch.delattr("transformers.trainer.skip_first_batches")
    assert bert.indices_trained(tmp_path, unequal().loader(steps=10**9), 6) == whole[6:]


@pytest.mark.parametrize("build", [unequal, lambda: unequal().header(99)], ids=["plain", "third party"])
def test_lightning_is_refused_a_plain_loader_whose_epochs_differ(tmp_path, build):
    with pytest.raises(ValueError, match=r"differ in length.*DataModule"):
        trainer(tmp_path, max_epochs=2, limit_val_batches=0).fit(StatsRecorder(), build().loader())
