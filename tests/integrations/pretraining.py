"""Pretraining on a mix of three data sets, on two ranks. `main` writes what each saw to FOLDER/RANK.json."""

import json

import torch
import transformers

import cellpipes
from cellpipes.transformers import Trainer
from tests.integrations.bert import MASK, PAD, Recording, arguments, config

SIZES = {"blood": 90, "lung": 40, "brain": 10}
SHARES = {"blood": 0.5, "lung": 0.3, "brain": 0.2}
STEPS, STOP = 25, 13


class Stopping(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        control.should_save = control.should_training_stop = state.global_step == STOP


def pretrain(folder, checkpoint=None, workers=0, callbacks=None):
    cells = cellpipes.open([folder / f"{name}.h5ad" for name in SIZES], source={"dataset": list(SIZES)})
    vocabulary = {gene: 3 + i for i, gene in enumerate(cells.var["X"].index)}
    mix = cells.sample(balance="dataset", shares=SHARES, replace=False).batch(8)
    pipe = mix.tokenize("X", 12, vocabulary=vocabulary, pad=PAD, trim=4).mask_tokens("X", 0.5, token=MASK)
    model, options = (
        Recording(config(len(vocabulary))),
        arguments(folder, num_train_epochs=1, ddp_backend="gloo"),
    )
    with pipe.loader(workers, steps=STEPS) as loader:
        Trainer(model, options, train_dataset=loader, callbacks=callbacks).train(checkpoint)
    return model


def main(folder):
    models = {}
    for name, seed, options in (
        ("whole", 0, {}),
        ("stopped", 0, {"callbacks": [Stopping()]}),
        ("resumed", 1, {"checkpoint": str(folder / f"checkpoint-{STOP}"), "workers": 2}),
    ):
        torch.manual_seed(seed)  # The pipe draws its seed, so the resumed run must take the checkpoint's.
        models[name] = pretrain(folder, **options)
        torch.distributed.barrier()
    report = {name: model.steps for name, model in models.items()}
    report["same weights"] = all(
        map(torch.equal, models["whole"].parameters(), models["resumed"].parameters())
    )
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
