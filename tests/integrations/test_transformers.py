"""`cellpipes.transformers.Trainer` with a tiny BERT, on one rank and on two."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

import cellpipes
import cellpipes.simulate
from cellpipes._imports import LazyModule
from tests.loading.data import flat
from tests.loading.processes import run_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.newest,
    pytest.mark.skipif(not find_spec("transformers"), reason="needs transformers"),
]
bert = LazyModule("tests.integrations.bert")  # Or every run of the quick tests would wait for its imports.


@pytest.fixture(params=["simulated", "real"])
def counts(request):
    if request.param == "simulated":
        return cellpipes.open(cellpipes.simulate.multiome(400), matrices={"X": "rna"})
    path = request.getfixturevalue("shared_data") / "multiome_bmmc_rna_csc.h5ad"
    return cellpipes.open(path)


def test_the_loss_falls_on_held_out_cells(counts, tmp_path):
    cells = counts.select("X", np.argsort(-counts.batch(256).statistics("X")["total"].to_numpy())[:200])
    training, held_out = cells.split([0.8, 0.2], seed=0)
    trainer = bert.Trainer(
        bert.transformers.BertForMaskedLM(bert.config(200)),
        bert.arguments(tmp_path, max_steps=80, learning_rate=5e-3, eval_strategy="steps", eval_steps=40),
        train_dataset=bert.tokens(training.shuffle(0), 32).mask_tokens("X", token=bert.MASK),
        eval_dataset={"held_out": bert.tokens(held_out, 32).mask_tokens("X", token=bert.MASK)},
    )
    before = trainer.evaluate()["eval_held_out_loss"]
    assert trainer.evaluate()["eval_held_out_loss"] == before == pytest.approx(np.log(203), rel=0.05)
    trainer.train()
    assert trainer.evaluate()["eval_held_out_loss"] < 0.85 * before


@pytest.mark.parametrize(
    ("options", "step", "batches"),
    [
        ({"save_steps": 16}, 16, 16),
        ({"save_steps": 13}, 13, 13),
        ({"gradient_accumulation_steps": 3, "save_steps": 7}, 7, 19),
        ({"dataloader_num_workers": 1, "save_steps": 16}, 16, 16),
    ],
    ids=["in the second epoch", "between epochs", "accumulating", "with a worker"],
)
def test_it_resumes_with_the_next_batch_and_reads_no_other(tmp_path, options, step, batches):
    whole, _ = bert.train(tmp_path, **options)
    resumed, read = bert.train(tmp_path, str(tmp_path / f"checkpoint-{step}"), **options)
    assert resumed.steps == whole.steps[batches:] != []
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))
    if "dataloader_num_workers" not in options:
        assert sorted(read) == sorted(rows for rows, _ in resumed.steps)


def test_a_checkpoint_that_trainer_would_misplace_is_refused(tmp_path):
    bert.train(tmp_path, max_steps=9)
    with pytest.raises(ValueError, match=r"after batch 9 of epoch 0.*batch 4 of epoch 1.*ignore_data_skip"):
        bert.train(tmp_path, True, gradient_accumulation_steps=2)


def test_a_checkpoint_without_a_position_resumes_only_between_epochs(tmp_path):
    whole = bert.indices_trained(tmp_path, shuffled(0))
    for step in (5, 7):
        (tmp_path / f"checkpoint-{step}" / "cellpipes_loader.json").unlink()
    assert bert.indices_trained(tmp_path, shuffled(0), 5) == whole[5:]
    with pytest.raises(ValueError, match=r"no position of a cellpipes loader.*ignore_data_skip"):
        bert.indices_trained(tmp_path, shuffled(0), 7)


def test_a_release_of_transformers_without_the_saving_hook_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(bert.transformers.Trainer, "_save_rng_state")
    with pytest.raises(RuntimeError, match=r"no Trainer\._save_rng_state"):
        bert.Trainer(bert.Echo(), bert.arguments(tmp_path))


def some_cells():
    return cellpipes.open(bert.DATA).subset(np.arange(39, -1, -1))


def shuffled(seed=None):
    return some_cells().shuffle(seed).batch(8)


@pytest.mark.parametrize(
    "make",
    [lambda: shuffled().header(5), lambda: shuffled().cycle(), lambda: shuffled().header(5).shuffle()],
    ids=["sized", "endless", "third-party shuffle"],
)
def test_a_pipe_with_no_position_is_replayed_with_its_drawn_seeds(tmp_path, make):
    whole = bert.indices_trained(tmp_path, make())
    with pytest.warns(UserWarning, match="batches that it skips"):
        assert bert.indices_trained(tmp_path, make(), 7) == whole[7:] != []


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda: shuffled(0).header(5), lambda: shuffled(1).header(5), "seed: 0 in the state, 1 here"),
        (lambda: shuffled(0).header(5), lambda: shuffled(0).header(4), "steps in an epoch: 5"),
        (lambda: shuffled(0).filter(bool), None, "batch 2 of epoch 1.*batch 7 of epoch 0"),
        (lambda: some_cells().batch_from(BatchSampler(RandomSampler(range(40)), 8, False)), None, "sampler"),
    ],
    ids=["other seed", "other length", "no length", "random sampler"],
)
def test_a_replay_that_would_repeat_cells_is_refused(tmp_path, before, after, message):
    bert.indices_trained(tmp_path, before())
    with pytest.raises(ValueError, match=message):
        bert.indices_trained(tmp_path, (after or before)(), 7)


def test_a_checkpoint_with_no_record_of_its_order_needs_a_seeded_pipe_of_the_same_length(tmp_path):
    whole = bert.indices_trained(tmp_path, shuffled(0).header(5))
    (tmp_path / "checkpoint-7" / "cellpipes_order.json").unlink()
    with pytest.warns(UserWarning, match="batches that it skips"):
        assert bert.indices_trained(tmp_path, shuffled(0).header(5), 7) == whole[7:]
    for other in (shuffled().header(5), shuffled(0).header(4)):
        with pytest.raises(ValueError, match="no position of a cellpipes loader"):
            bert.indices_trained(tmp_path, other, 7)


def predicted_rows(folder, pipe, **options):
    return bert.Trainer(bert.Echo(), bert.arguments(folder, **options)).predict(pipe).predictions.tolist()


@pytest.mark.parametrize(
    "then",
    [
        lambda pipe: pipe.filter(bool),
        lambda pipe: pipe.header(99).log1p("X"),
        lambda pipe: pipe.prefetch(2),
        lambda pipe: pipe.header(99).shuffle().loader(),
    ],
    ids=["filter", "header", "prefetch", "shuffle"],
)
def test_predictions_keep_the_cells_order_after_a_third_party_stage(tmp_path, then):
    assert predicted_rows(tmp_path, then(some_cells().batch(8, by="donor"))) == list(range(39, -1, -1))


def test_predictions_for_some_cells_or_for_copies_keep_the_cells_order(tmp_path):
    came = flat(batch["index"].tolist() for batch in shuffled(0).header(2))
    assert predicted_rows(tmp_path, shuffled(0).header(2)) == sorted(came, reverse=True)
    listed = [5, 2, 5, 9, 2]
    assert predicted_rows(tmp_path, cellpipes.open(bert.DATA).subset(listed).shuffle(0).batch(2)) == listed


def test_predictions_that_cannot_be_matched_to_cells_are_refused(tmp_path):
    def without_index(batch):
        return {"rows": batch["index"]}

    for pipe, options, message in [
        (some_cells().sample(40, seed=0).batch(8), {}, "more than once"),
        (shuffled(0).map(without_index), {}, 'no "index"'),
        (shuffled(0).concat(cellpipes.open(bert.DATA).batch(8)), {}, "several Cells"),
        (shuffled(0), {"eval_do_concat_batches": False}, "a row for each of the 40 cells"),
    ]:
        with pytest.raises(ValueError, match=message):
            predicted_rows(tmp_path, pipe, **options)
    assert predicted_rows(tmp_path, some_cells().batch(8).map(without_index)) == list(range(39, -1, -1))


def by_the_model_alone(model):
    (batch,) = bert.tokens(bert.labelled(), 199)
    with torch.no_grad():
        return model.eval()(batch["X_tokens"], batch["X_mask"], labels=batch["odd"])


def test_predictions_come_in_the_cells_order_and_each_cell_weighs_the_same(tmp_path):
    model, output = bert.classify(tmp_path, bert.labelled().shuffle(0))
    expected = by_the_model_alone(model)
    np.testing.assert_allclose(output.predictions, expected.logits, atol=1e-4)
    np.testing.assert_array_equal(output.label_ids, bert.labelled().obs["odd"])
    assert output.metrics["test_loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


def test_chosen_tokens_bring_their_own_mask_and_labels(tmp_path):
    pipe = bert.tokens(cellpipes.open(bert.DATA), 203).mask_tokens("X", token=bert.MASK)
    pipe = pipe.binarize("X", out="other").tokenize("other", 4, pad=0)
    model = bert.transformers.BertForMaskedLM(bert.config(bert.DATA.n_vars))
    trainer = bert.Trainer(model, bert.arguments(tmp_path), inputs={"input_ids": "X_tokens"})
    (given,), (batch,) = trainer.get_eval_dataloader(pipe), pipe.loader()
    expected = {"input_ids": "X_tokens", "attention_mask": "X_mask", "labels": "X_labels"}
    assert given.keys() == expected.keys()
    assert all(given[argument].equal(batch[key]) for argument, key in expected.items())


def test_a_column_named_label_is_no_argument_of_the_model(tmp_path):
    pipe = bert.tokens(cellpipes.open(bert.DATA).assign(label=np.arange(203) % 2), 203)
    model = bert.transformers.BertForMaskedLM(bert.config(bert.DATA.n_vars))
    (given,) = bert.Trainer(model, bert.arguments(tmp_path)).get_eval_dataloader(pipe)
    assert list(given) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize(
    ("inputs", "options", "is_kept"),
    [({}, {}, False), ({"inputs_embeds": "X"}, {}, True), ({}, {"remove_unused_columns": False}, True)],
)
def test_the_matrix_leaves_the_pipe_only_if_the_model_takes_it(tmp_path, inputs, options, is_kept):
    model = bert.transformers.BertForMaskedLM(bert.config(bert.DATA.n_vars))
    trainer = bert.Trainer(model, bert.arguments(tmp_path, **options), inputs=inputs)
    (batch,) = trainer.get_eval_dataloader(bert.tokens(cellpipes.open(bert.DATA), 203)).loader
    assert ("X" in batch) == is_kept
    assert batch["index"].tolist() == list(range(203))


def test_metrics_by_batch_are_told_the_last(tmp_path):
    told = []
    model = bert.transformers.BertForSequenceClassification(bert.config(bert.DATA.n_vars))
    bert.Trainer(
        model,
        bert.arguments(tmp_path, batch_eval_metrics=True),
        compute_metrics=lambda _, compute_result: told.append(compute_result) or {},
        inputs={"labels": "odd"},
    ).evaluate(bert.tokens(bert.labelled(), 80))
    assert told == [False, False, True]


def test_mistakes_are_named(tmp_path):
    cells, model = cellpipes.open(bert.DATA), bert.transformers.BertForMaskedLM(bert.config(bert.DATA.n_vars))
    for error, message, options in [
        (TypeError, "not cells", {"train_dataset": cells}),
        (TypeError, "not collated", {"train_dataset": bert.tokens(cells), "data_collator": list}),
        (ValueError, "pads with -1", {"train_dataset": cells.batch(8).tokenize("X", 4)}),
        (ValueError, "The model takes 'input_ids'", {"train_dataset": cells.batch(8)}),
        (
            KeyError,
            "inputs= names 'kind'",
            {"train_dataset": bert.tokens(cells), "inputs": {"labels": "kind"}},
        ),
    ]:
        with pytest.raises(error, match=message):
            bert.Trainer(model, bert.arguments(tmp_path), **options).train()


@pytest.fixture(scope="module")
def two_ranks(python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_ranks(python, 2, "tests.integrations.bert", folder)
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_on_two_ranks_each_cell_comes_once(two_ranks):
    first, second = ([rows for rows, _ in rank["whole"]] for rank in two_ranks[1])
    assert len(first) == len(second) == 14
    for epoch in (slice(7), slice(7, 14)):
        assert sorted(flat(first[epoch] + second[epoch])) == list(range(203))
    assert first[:7] != first[7:]


def test_two_ranks_resume_in_the_second_epoch(two_ranks):
    for rank in two_ranks[1]:
        assert rank["resumed"] == rank["whole"][9:]
        assert sorted(rank["read"]) == sorted(rows for rows, _ in rank["resumed"])
        assert rank["same weights"]


def test_two_ranks_predict_as_one_does(two_ranks, tmp_path):
    expected = by_the_model_alone(bert.classify(tmp_path, bert.labelled())[0])
    for rank in two_ranks[1]:
        np.testing.assert_allclose(rank["predictions"], expected.logits, atol=1e-4)
        assert rank["loss"] == pytest.approx(expected.loss.item(), rel=1e-5)


def test_a_checkpoint_of_two_ranks_is_refused_on_one(two_ranks, tmp_path):
    with pytest.raises(ValueError, match="same number of ranks"):
        bert.train(tmp_path, str(two_ranks[0] / "checkpoint-9"))
