import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from cellpipes import Loader
from cellpipes.lightning import DataModule
from tests.integrations.recording import N_CELLS, StatsRecorder, cells, trainer

STEPS = 5


class SavingEverywhere(lightning.Callback):
    """Saves in each hook, and notes how many steps had been taken."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []

    def save(self, fitter, model, hook):
        if not fitter.sanity_checking and 0 < len(model.steps) <= 2 * STEPS:
            path = self.folder / f"{hook}-{len(model.steps)}.ckpt"
            fitter.save_checkpoint(path)
            self.saved.append((path, len(model.steps)))

    def on_train_batch_end(self, fitter, model, *_):
        self.save(fitter, model, "step")

    def on_validation_end(self, fitter, model):
        self.save(fitter, model, "validation")

    def on_train_epoch_end(self, fitter, model):
        self.save(fitter, model, "epoch_end")


def unseeded(validates=False, **options):
    """Each call draws another seed, as a restarted script would."""
    return DataModule(cells().shuffle().batch(8), cells(4).batch(2) if validates else None, **options)


def resume(folder, path, data, **options):
    model = StatsRecorder()
    trainer(folder, **options).fit(model, data, ckpt_path=path)
    return model


@pytest.mark.parametrize(
    ("validates", "options"),
    [
        (False, {"max_epochs": 3}),
        (True, {"max_epochs": 3}),
        (True, {"max_epochs": 3, "val_check_interval": 2}),
        (True, {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}),
        (False, {"max_epochs": 4, "limit_train_batches": 3}),
        (False, {"max_steps": 17}),
        (True, {"max_steps": 17}),
        (False, {"max_steps": 14, "limit_train_batches": 3}),
        (True, {"max_epochs": 4, "limit_train_batches": 3}),
        (False, {"max_epochs": 4, "overfit_batches": 3}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_checkpoint_resumes_the_unbroken_run(tmp_path, validates, options):
    unbroken, saver = StatsRecorder(), SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], **options).fit(unbroken, unseeded(validates))
    assert len(saver.saved) >= 12
    for path, taken in saver.saved:
        resumed = resume(tmp_path, path, unseeded(validates), **options)
        assert resumed.steps == unbroken.steps[taken:], path.name
        assert resumed.weight == unbroken.weight


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_a_run_stopped_by_max_steps_continues_twice(tmp_path):
    unbroken, steps, path = StatsRecorder(), [], None
    torch.manual_seed(0)
    trainer(tmp_path, max_steps=22).fit(unbroken, unseeded())
    torch.manual_seed(0)
    for stop in (7, 10, 13, 22):
        saver = ModelCheckpoint(tmp_path / str(stop))
        options = {"callbacks": [saver], "enable_checkpointing": True, "max_steps": stop}
        steps += resume(tmp_path, path, unseeded(), **options).steps
        path = saver.best_model_path
    assert steps == unbroken.steps


def test_a_checkpoint_saved_after_fit(tmp_path):
    data, first, unbroken, fitter = (
        unseeded(),
        StatsRecorder(),
        StatsRecorder(),
        trainer(tmp_path, max_epochs=1),
    )
    fitter.fit(first, data)
    fitter.save_checkpoint(tmp_path / "after.ckpt")
    trainer(tmp_path, max_epochs=3).fit(unbroken, data)
    assert (
        first.steps + resume(tmp_path, tmp_path / "after.ckpt", unseeded(), max_epochs=3).steps
        == unbroken.steps
    )


@pytest.mark.parametrize("taken", [5, 7, 9])
@pytest.mark.filterwarnings("ignore:.*The last model of the previous", "ignore:.*there is no last checkpoint")
def test_a_step_that_failed_is_run_again(tmp_path, taken):
    class Failing(StatsRecorder):
        def training_step(self, batch, number):
            if len(self.steps) == taken:
                raise ZeroDivisionError
            return super().training_step(batch, number)

    data, unbroken, saver = unseeded(), StatsRecorder(), OnExceptionCheckpoint(tmp_path)
    trainer(tmp_path, max_epochs=3).fit(unbroken, data)
    with pytest.raises(ZeroDivisionError):
        trainer(tmp_path, max_epochs=3, callbacks=[saver], enable_checkpointing=True).fit(Failing(), data)
    assert resume(tmp_path, saver.ckpt_path, unseeded(), max_epochs=3).steps == unbroken.steps[taken:]


@pytest.fixture
def unbroken(tmp_path):
    model = StatsRecorder()
    trainer(tmp_path, max_epochs=3, callbacks=[SavingEverywhere(tmp_path)]).fit(model, unseeded())
    return model


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_resume_in_an_epoch_at_its_last_step_and_after_it(tmp_path, unbroken, workers):
    for name, taken in (("step-7", 7), ("step-10", 10), ("epoch_end-5", 5)):
        resumed = resume(tmp_path, f"{name}.ckpt", unseeded(workers=workers), max_epochs=3)
        assert resumed.steps == unbroken.steps[taken:]


def test_a_hook_that_sets_the_epoch_out_of_habit_changes_nothing(tmp_path, unbroken):
    class Setting(lightning.Callback):
        def on_train_epoch_start(self, fitter, model):
            fitter.train_dataloader.set_epoch(fitter.current_epoch)
            fitter.train_dataloader.sampler.set_epoch(fitter.current_epoch)

    for name, taken in (("step-2", 2), ("step-5", 5), ("epoch_end-5", 5)):
        resumed = resume(tmp_path, f"{name}.ckpt", unseeded(), max_epochs=3, callbacks=[Setting()])
        assert resumed.steps == unbroken.steps[taken:]


def test_a_checkpoint_from_the_start_of_an_epoch_skips_no_batch(tmp_path):
    class SavingAtStart(lightning.Callback):
        def on_train_epoch_start(self, fitter, model):
            fitter.save_checkpoint(tmp_path / f"{fitter.current_epoch}.ckpt")

    unbroken = StatsRecorder()
    trainer(tmp_path, max_steps=15, callbacks=[SavingAtStart()]).fit(unbroken, unseeded())
    for epoch in range(2):
        assert (
            resume(tmp_path, f"{epoch}.ckpt", unseeded(), max_steps=15).steps
            == unbroken.steps[epoch * STEPS :]
        )


@pytest.mark.parametrize(("before", "after"), [(5, 1), (1, 5), (1, 2)])
@pytest.mark.parametrize("hook", ["step", "validation"])
def test_an_epoch_ends_with_its_last_cell_on_other_ranks(tmp_path, before, after, hook):
    def data(world_size):
        return DataModule(cells().shuffle(0).batch(2), cells(10).batch(1), rank=0, world_size=world_size)

    options = {"max_epochs": 1, "num_sanity_val_steps": 0}
    saver = SavingEverywhere(tmp_path)
    trainer(tmp_path, callbacks=[saver], val_check_interval=2, **options).fit(StatsRecorder(), data(before))
    resumed = resume(tmp_path, f"{hook}-2.ckpt", data(after), **options)
    with data(after).train.loader(rank=0, world_size=after) as loader:
        loader.load_state_dict(
            torch.load(f"{hook}-2.ckpt", weights_only=False)["DataModule"]["train"]["loader"]
        )
        assert resumed.steps == [batch["index"].tolist() for batch in loader] != []
    assert resumed.evaluated[-10 // after :] == list(range(10 // after))


def test_a_checkpoint_from_a_plain_loader(tmp_path):
    unbroken = StatsRecorder()
    with cells().shuffle().batch(8).loader() as loader:
        trainer(tmp_path, max_epochs=3, callbacks=[SavingEverywhere(tmp_path)]).fit(unbroken, loader)
    assert resume(tmp_path, "step-7.ckpt", unseeded(), max_epochs=3).steps == unbroken.steps[7:]


def test_another_pipe_is_refused_in_an_epoch_and_allowed_between_epochs(tmp_path, unbroken):
    other = DataModule(cells().shuffle().batch(10))
    with pytest.raises(ValueError, match="other data or options"):
        resume(tmp_path, "step-7.ckpt", other, max_epochs=3)
    with pytest.warns(UserWarning, match="not the checkpoint's"):
        resumed = resume(tmp_path, "epoch_end-10.ckpt", other, max_epochs=3)
    assert {epoch: sorted(rows) for epoch, rows in resumed.epochs.items()} == {2: list(range(N_CELLS))}


def test_testing_a_checkpoint_does_not_move_a_later_fit(tmp_path, unbroken):
    data, model = DataModule(cells().shuffle(3).batch(8), test=cells(2).batch()), StatsRecorder()
    trainer(tmp_path).test(StatsRecorder(), data, ckpt_path="step-7.ckpt", verbose=False)
    trainer(tmp_path, max_epochs=1).fit(model, data)
    assert model.steps == [batch["index"].tolist() for batch in cells().shuffle(3).batch(8)]


class Rotating:
    """A sampler with no length, whose order follows the epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ([(row + self.epoch) % N_CELLS] for row in range(STEPS))


class SizedRotating(Rotating):
    def __len__(self):
        return STEPS


@pytest.mark.parametrize(
    "make",
    [
        lambda: cells().batch_from(Rotating()),
        lambda: cells().batch_from(SizedRotating()),
        lambda: cells().shuffle(0).batch(4).header(STEPS),
    ],
    ids=["unsized sampler", "sampler", "third-party stage"],
)
def test_a_pipe_with_no_position_trains_and_resumes_between_epochs(tmp_path, make):
    unbroken = StatsRecorder()
    trainer(tmp_path, max_epochs=4, callbacks=[SavingEverywhere(tmp_path)]).fit(unbroken, DataModule(make()))
    with Loader(make()) as loader:
        assert unbroken.steps == [batch["index"].tolist() for _ in range(4) for batch in loader]
    assert len({tuple(order) for order in unbroken.epochs.values()}) == 4
    resumed = resume(tmp_path, "epoch_end-10.ckpt", DataModule(make()), max_epochs=4)
    assert resumed.steps == unbroken.steps[10:]
    with pytest.raises(ValueError, match=r"middle of an epoch.*Resume from the end of an epoch"):
        resume(tmp_path, "step-7.ckpt", DataModule(make()), max_epochs=3)


def test_a_pipe_with_no_position_resumes_where_limit_train_batches_ended_an_epoch(tmp_path):
    def data():
        return DataModule(cells().shuffle(0).batch(8).filter(bool))

    unbroken, options = StatsRecorder(), {"max_epochs": 3, "limit_train_batches": 3}
    trainer(tmp_path, callbacks=[SavingEverywhere(tmp_path)], **options).fit(unbroken, data())
    for name in ("step-3.ckpt", "epoch_end-3.ckpt"):
        assert resume(tmp_path, name, data(), **options).steps == unbroken.steps[3:] != []
    with pytest.raises(ValueError, match="middle of an epoch"):
        resume(tmp_path, "step-4.ckpt", data(), **options)


@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:You.re resuming from a checkpoint")
def test_another_loaders_checkpoint_resumes_only_between_epochs(tmp_path):
    batches = torch.utils.data.DataLoader(list(cells().batch(8)), batch_size=None, collate_fn=dict)
    trainer(tmp_path, max_epochs=2, callbacks=[SavingEverywhere(tmp_path)]).fit(StatsRecorder(), batches)
    resumed = resume(tmp_path, "epoch_end-5.ckpt", unseeded(), max_epochs=2)
    assert {epoch: sorted(rows) for epoch, rows in resumed.epochs.items()} == {1: list(range(N_CELLS))}
    with pytest.raises(ValueError, match="no position of a cellpipes loader"):
        resume(tmp_path, "step-7.ckpt", unseeded(), max_epochs=2)
