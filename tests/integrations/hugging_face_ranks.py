"""Runs under torchrun, and writes what this rank saw under accelerate and Trainer to FOLDER/RANK.json."""

import json
import operator
import warnings

import accelerate
import torch
import transformers
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import cellpipes
from tests.loading.data import assert_right, counts, order, rows_of

DATA = counts(650)
FIRST = operator.itemgetter(0)


def cells(count):
    return cellpipes.open(DATA).subset(slice(count))


def pipe_of(count=640, seed=0):
    return cells(count).shuffle(seed).batch(32).densify()


def outcome(scenario):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = {"epochs": scenario()}
        except ValueError as error:
            result = {"error": str(error)}
    return result | {"warnings": [str(each.message) for each in caught if "cellpipes" in each.filename]}


def prepared(pipe, dispatch=None, stateful=False, **options):
    config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=stateful)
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


def directly_after_a_break():
    pipe = pipe_of(seed=None)
    loader = prepared(pipe, False)
    running = iter(loader)
    next(running)
    return [order(pipe)] if torch.distributed.get_rank() == 1 else []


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


def train(folder, count, dispatch, kind=transformers.Trainer):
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
            accelerator_config={"dispatch_batches": dispatch},
        )
        model = Model()
        kind(model, arguments, data_collator=FIRST, train_dataset=pipe_of(count)).train(checkpoint)
        runs.append(model.steps)
    half = len(runs[0]) // 2
    return [runs[0][:half], runs[0][half:], runs[1]]


def main(folder):
    state = accelerate.PartialState(cpu=True)
    torch.manual_seed(state.process_index)  # So each rank draws another seed for a shuffle.
    two, lasting = {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    sharded = cellpipes.Batches(IterableWrapper(torch.arange(8).view(4, 2)).sharding_filter())
    scenarios = {
        "dispatch": lambda: epochs(prepared(pipe_of(seed=None))),
        "dispatch, workers": lambda: epochs(prepared(pipe_of(), **two)),
        "dispatch, lasting workers": lambda: epochs(prepared(pipe_of(), **lasting)),
        "dispatch, short end": lambda: epochs(prepared(pipe_of(650))),
        "shard": lambda: epochs(prepared(pipe_of(seed=None), False)),
        "shard, workers": lambda: epochs(prepared(pipe_of(), False, **two)),
        "shard, lasting workers": lambda: epochs(prepared(pipe_of(), False, **lasting)),
        "shard, spawned worker": lambda: epochs(
            prepared(pipe_of(), False, persistent_workers=True, **spawned)
        ),
        "shard, short end": lambda: epochs(prepared(pipe_of(650), False)),
        "shard, groups": lambda: epochs(prepared(cells(650).shuffle(0).batch(32, by="donor"), False)),
        "unprepared": lambda: epochs(DataLoader(pipe_of(), batch_size=None)),
        "loader": lambda: epochs(accelerate.Accelerator(cpu=True).prepare(pipe_of(650, None).loader())),
        "padded": lambda: epochs(prepared(pipe_of(641)), 1),
        "direct": directly_after_a_break,
        # Rank 1 would wait for rank 0's broadcast, so rank 0 makes the first fetch of these alone.
        "dispatch, groups": lambda: fetch_alone(prepared(cells(650).batch(32, by="donor").densify())),
        "dispatch, evened": lambda: fetch_alone(prepared(cells(641).batch(32, min_size=8).densify())),
        "dispatch, sampler": lambda: fetch_alone(prepared(cells(4).batch_from([[0], [1, 2, 3]]))),
        "dispatch, filter": lambda: fetch_alone(prepared(sharded)),
        "shard, drawn seed": lambda: epochs(prepared(pipe_of(seed=None), False, **two)),
        "dataset": lambda: epochs(DataLoader(pipe_of().as_dataset(), batch_size=None)),
        "trainer, dispatch": lambda: train(folder / "dispatch", 640, None),
        "trainer, shard": lambda: train(folder / "shard", 650, False),
        "trainer, loader": lambda: train(folder / "loader", 650, None, TrainerOnLoader),
    }
    if accelerate.utils.is_torchdata_stateful_dataloader_available():
        scenarios["stateful"] = lambda: epochs(prepared(pipe_of(), stateful=True))
        scenarios["stateful, workers"] = lambda: fetch_alone(prepared(pipe_of(), stateful=True, **two))
    report = {name: outcome(scenario) for name, scenario in scenarios.items()}
    (folder / f"{state.process_index}.json").write_text(json.dumps(report))
    state.wait_for_everyone()


def fetch_alone(loader):
    if torch.distributed.get_rank() == 0:
        return [order(loader)]
    iter(loader.base_dataloader)  # torch's ranks share a seed here.
    return []
