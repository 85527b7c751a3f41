"""Runs under torchrun, and writes what this rank saw under accelerate and Trainer to FOLDER/RANK.json."""

import json
import operator

import accelerate
import torch
import transformers
from torch.utils.data import DataLoader

import cellpipes
from tests.loading.data import assert_right, counts, rows_of

DATA = counts(650)
FIRST = operator.itemgetter(0)


def cells(count):
    return cellpipes.open(DATA).subset(slice(count))


def pipe_of(count=640, seed=0):
    return cells(count).shuffle(seed).batch(32).densify()


def outcome(scenario):
    try:
        return {"epochs": scenario()}
    except ValueError as error:
        return {"error": str(error)}


def prepared(pipe, dispatch=None, **options):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
    # accelerate itself fails on batch_size=None unless it dispatches.
    batching = {"batch_size": 1, "collate_fn": FIRST} if dispatch is False else {"batch_size": None}
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    return accelerator.prepare(DataLoader(pipe, **batching, **options))


def epochs(loader, count=2):
    seen = []
    for _ in range(count):
        seen.append([])
        for batch in loader:
            assert_right(batch, DATA)
            seen[-1].append(rows_of(batch))
    return seen


class Model(transformers.PreTrainedModel):
    def __init__(self):
        super().__init__(transformers.PretrainedConfig())
        self.linear, self.steps = torch.nn.Linear(DATA.n_vars, 1), []
        self.post_init()

    def forward(self, X, index):
        assert_right({"X": X, "index": index}, DATA)
        self.steps.append(index.tolist())
        return {"loss": self.linear(X / 1000).square().mean()}


class TrainerOnLoader(transformers.Trainer):
    def get_train_dataloader(self):
        return self.train_dataset.loader()


def train(folder, count, kind):
    """Return two epochs, and the steps of a run that resumes within the second."""
    runs = []
    for checkpoint in (None, str(folder / "checkpoint-14")):
        arguments = transformers.TrainingArguments(
            str(folder),
            use_cpu=True,
            ddp_backend="gloo",
            num_train_epochs=2,
            per_device_train_batch_size=1,
            save_steps=14,
            disable_tqdm=True,
            report_to=[],
        )
        model = Model()
        kind(model, arguments, data_collator=FIRST, train_dataset=pipe_of(count)).train(checkpoint)
        runs.append(model.steps)
    half = len(runs[0]) // 2
    return [runs[0][:half], runs[0][half:], runs[1]]


def main(folder):
    state = accelerate.PartialState(cpu=True)
    torch.manual_seed(state.process_index)  # So each rank draws another seed for a shuffle.
    two = {"num_workers": 2}
    scenarios = {
        "pipe": lambda: epochs(DataLoader(pipe_of(641, None), batch_size=None)),
        "pipe, workers": lambda: epochs(DataLoader(pipe_of(641, None), batch_size=None, **two)),
        "dataset": lambda: epochs(DataLoader(pipe_of(641).as_dataset(), batch_size=None, **two)),
        "loader": lambda: epochs(accelerate.Accelerator(cpu=True).prepare(pipe_of(641, None).loader())),
        "trainer, loader": lambda: train(folder / "loader", 641, TrainerOnLoader),
        "dispatch": lambda: epochs(prepared(pipe_of(641))),
        "dispatch, workers": lambda: epochs(prepared(pipe_of(), **two)),
        "dispatch, dataset": lambda: epochs(prepared(pipe_of().as_dataset(), **two)),
        "shard": lambda: epochs(prepared(pipe_of(), False)),
        "shard, dataset": lambda: epochs(prepared(pipe_of().as_dataset(), False)),
        "trainer": lambda: train(folder / "plain", 640, transformers.Trainer),
        "sampler": lambda: epochs(DataLoader(cells(4).batch_from([[0], [1]]), batch_size=None)),
    }
    report = {name: outcome(scenario) for name, scenario in scenarios.items()}
    (folder / f"{state.process_index}.json").write_text(json.dumps(report))
    state.wait_for_everyone()
