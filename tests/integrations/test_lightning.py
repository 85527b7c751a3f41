import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings

import lightning
import numpy as np
import pytest

import cellpipes
from cellpipes.lightning import DataModule
from tests.integrations.recording import N_CELLS, StatsRecorder, TrainingRecorder, cells, trainer

HOOKS = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]


def epochs_of(pipe, count):
    with pipe.loader() as loader:
        return [[batch["index"].tolist() for batch in loader] for _ in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_sanity_val_steps": 0},
        {"reload_dataloaders_every_n_epochs": 1},
        {"reload_dataloaders_every_n_epochs": 2},
        {"limit_train_batches": 3},
        {"limit_train_batches": 3, "reload_dataloaders_every_n_epochs": 1},
        {"val_check_interval": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("validates", [False, True])
def test_each_epoch_has_the_order_of_a_plain_loader(tmp_path, options, validates):
    pipe, model = cells().shuffle().batch(8), StatsRecorder()
    data = DataModule(pipe, cells(10).batch(2) if validates else None)
    trainer(tmp_path, max_epochs=4, **options).fit(model, data)
    limit = options.get("limit_train_batches")
    assert model.steps == [step for epoch in epochs_of(pipe, 4) for step in epoch[:limit]]
    assert len({tuple(order) for order in model.epochs.values()}) == 4
    assert model.evaluated[-10:] == (list(range(10)) if validates else [])


def test_a_second_fit_goes_on_with_the_next_epoch(tmp_path):
    pipe, model, fitter = cells().shuffle().batch(8), StatsRecorder(), trainer(tmp_path, max_epochs=2)
    data = DataModule(pipe)
    fitter.fit(model, data)
    fitter.fit_loop.max_epochs = 3
    fitter.fit(model, data)
    assert model.steps == [step for epoch in epochs_of(pipe, 3) for step in epoch]


def test_plain_loaders_serve_a_trainer_too(tmp_path):
    pipe, model = cells().shuffle(0).batch(8), StatsRecorder()
    with pipe.loader() as train, cells(6).batch(4).loader() as val:
        trainer(tmp_path, max_epochs=2, num_sanity_val_steps=0).fit(model, train, val)
    assert model.steps == [step for epoch in epochs_of(pipe, 2) for step in epoch]
    assert model.evaluated == [*range(6)] * 2


def test_validate_test_and_predict(tmp_path):
    some, model, runner = cells().subset([7, 3, 30]), StatsRecorder(), trainer(tmp_path)
    data = DataModule(None, [cells(3).batch(2), cells(2).batch(2)], cells(5).batch(2), some.batch(2))
    runner.validate(model, data, verbose=False)
    runner.test(model, data, verbose=False)
    assert model.evaluated == [0, 1, 2, 0, 1, 0, 1, 2, 3, 4]
    outputs, index = zip(*runner.predict(model, data), strict=True)
    assert some.collect(outputs, index).ravel().tolist() == [8, 4, 31]


def test_no_validation_pipe_gives_no_warning(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*val_dataloader")
        model = TrainingRecorder()
        trainer(tmp_path, max_epochs=1).fit(model, DataModule(cells().batch(8)))
    assert model.epochs[0] == list(range(N_CELLS))


def test_a_subclass_may_set_and_change_its_pipes(tmp_path):
    class Growing(DataModule):
        def setup(self, stage):
            self.val = cells(3).batch(8)

        def train_dataloader(self):
            self.train = cells(10 * (self.trainer.current_epoch + 1)).batch(8)
            return super().train_dataloader()

    model = StatsRecorder()
    options = {"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
    trainer(tmp_path, max_epochs=2, **options).fit(model, Growing(None))
    assert model.epochs == {0: list(range(10)), 1: list(range(20))}
    assert model.evaluated == [0, 1, 2] * 2


@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_batches_arrive_whole_in_every_step_and_hook(tmp_path, precision):
    objects, seen = [object() for _ in range(N_CELLS)], set()

    def check(place, batch):
        assert type(batch) is cellpipes.Batch
        assert type(batch["X"]) is cellpipes.CSR
        assert batch["X"].to_dense().ravel().tolist() == (batch["index"] + 1).tolist()
        assert batch["object"] == [objects[row] for row in batch["index"]]
        seen.add(place)
        return batch

    def checking(prefix, name, position):
        return lambda self, *arguments, **_: check(prefix + name, arguments[position])

    stages = ["train", "validation", "test", "predict"]
    places = {f"on_{stage}_batch_{edge}": int(edge == "end") for stage in stages for edge in ("start", "end")}
    steps = {"validation_step": 0, "test_step": 0, "predict_step": 0}
    methods = {name: checking("model.", name, position) for name, position in (places | steps).items()}
    methods["training_step"] = lambda self, batch, _: self.weight * len(check("training_step", batch))
    methods["validation_step"] = lambda self, batch, _: check("model.validation_step", batch) and None
    methods["test_step"] = lambda self, batch, _: check("model.test_step", batch) and None
    watching = {name: checking("callback.", name, position + 2) for name, position in places.items()}
    hooks = {name: checking("data.", name, 0) for name in HOOKS if name != "transfer_batch_to_device"}

    pipe = cells().batch(16).attach("object", objects)
    data = type("Data", (DataModule,), hooks)(pipe, pipe, pipe, pipe)
    model = type("Model", (StatsRecorder,), methods)()
    callback = type("Watcher", (lightning.Callback,), watching)()
    runner = trainer(tmp_path, max_epochs=1, precision=precision, callbacks=[callback])
    runner.fit(model, data)
    runner.test(model, data, verbose=False)
    runner.predict(model, data)
    assert len(seen) == len(methods) + len(watching) + len(hooks)


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("kind", ["own", "mixin", "static"])
def test_a_hook_that_returns_none_is_named(tmp_path, hook, kind):
    def forget(self, batch, *_):
        pass

    bases = (type("Mixin", (), {hook: forget}), DataModule) if kind == "mixin" else (DataModule,)
    members = {"own": {hook: forget}, "mixin": {}, "static": {hook: staticmethod(forget)}}[kind]
    with pytest.raises(TypeError, match=f"Forgetful.{hook} returned None"):
        trainer(tmp_path, max_epochs=1).fit(
            StatsRecorder(), type("Forgetful", bases, members)(cells().batch(8))
        )


@pytest.mark.filterwarnings("ignore:You have overridden `on_after_batch_transfer`")
def test_the_models_own_transfer_hooks_still_run(tmp_path):
    class Shifting(StatsRecorder):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "index": batch["index"] + 100}

    model = Shifting()
    trainer(tmp_path, max_epochs=1).fit(model, type("Data", (DataModule,), {})(cells(3).batch(8)))
    assert model.steps == [[100, 101, 102]]


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_loaders_are_closed_at_the_end(tmp_path, workers, fails):
    def running():
        return {*multiprocessing.active_children(), *threading.enumerate()}

    class Watching(StatsRecorder):
        def on_train_epoch_end(self):
            self.started = running() - before
            self.loaders = [self.trainer.train_dataloader, self.trainer.val_dataloaders]
            if fails:
                raise ZeroDivisionError

    model, before = Watching(), running()
    data = DataModule(cells().batch(8).densify(), cells().batch(8), workers=workers)
    try:
        trainer(tmp_path, max_epochs=1).fit(model, data)
    except ZeroDivisionError:
        assert fails
    assert len(model.started) >= 2 * workers
    assert not model.started & set(multiprocessing.active_children())
    for loader in model.loaders:
        with pytest.raises(RuntimeError, match="shut"):
            next(iter(loader))


def test_a_used_data_module_can_be_pickled(tmp_path):
    data = DataModule(cells().batch(16))
    trainer(tmp_path, max_epochs=1).fit(StatsRecorder(), data)
    expected = [batch["index"].tolist() for batch in data.train_dataloader()]
    copy = pickle.loads(pickle.dumps(data))
    assert [batch["index"].tolist() for batch in copy.train_dataloader()] == expected
    assert np.concatenate(expected).tolist() == list(range(N_CELLS))


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"val must be a pipe such as cells.batch\(256\), not Cells"):
        DataModule(cells().batch(), cells())
    with pytest.raises(TypeError, match=r"train must be a pipe .* not Loader"):
        DataModule(cells().batch().loader())
    with pytest.raises(TypeError, match="num_workers"):
        DataModule(cells().batch(), num_workers=2)
    with pytest.raises(ValueError, match="no test pipe"):
        trainer(tmp_path).test(StatsRecorder(), DataModule(cells().batch()))


@pytest.mark.slow
def test_a_missing_extra_is_named():
    script = """
import importlib, sys
sys.modules["lightning"] = sys.modules["scvi"] = None
for extra in ("lightning", "scvi"):
    try:
        importlib.import_module(f"cellpipes.{extra}")
    except ImportError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "pip install '.[lightning]'" in output
    assert "pip install '.[scvi]'" in output


@pytest.mark.parametrize("reload", [0, 1])
def test_overfitting_repeats_the_same_batches(tmp_path, reload):
    train, val, model = cells().shuffle().batch(8), cells().shuffle().batch(4), StatsRecorder()
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, "reload_dataloaders_every_n_epochs": reload}
    trainer(tmp_path, overfit_batches=2, **options).fit(model, DataModule(train, val))
    assert model.steps == epochs_of(train, 1)[0][:2] * 3
    assert model.evaluated == np.ravel(epochs_of(val, 1)[0][:2]).tolist() * 3


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_overfitting_takes_a_plain_loader_only_if_it_does_not_shuffle(tmp_path):
    model = TrainingRecorder()
    trainer(tmp_path, overfit_batches=1, max_epochs=2).fit(model, cells().batch(2).loader())
    assert model.steps == [[0, 1]] * 2
    with pytest.raises(ValueError, match="needs to subclass"):
        trainer(tmp_path, overfit_batches=1, max_epochs=2).fit(model, cells().shuffle().batch(2).loader())


def test_printing_shows_each_pipe():
    text = str(DataModule(cells().shuffle(3).batch(8), [cells(6).batch(2), cells(7).batch(3)]))
    assert all(part in text for part in ("train: ", "seed=3", "val: ", "6 cells", "7 cells"))
    assert str(DataModule(None)) == "DataModule"


def test_torchs_option_for_workers_names_ours():
    with pytest.raises(TypeError, match=r"DataModule\(\) takes no num_workers=.*workers="):
        DataModule(cells().batch(8), num_workers=2)
