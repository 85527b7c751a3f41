"""The two processes of test_lightning_ddp.py. Each writes what it saw as JSON."""

import json
import os
import sys
from pathlib import Path

import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

from cellpipes.lightning import DataModule
from tests.integrations.recording import StatsRecorder, cells, trainer

# Of 9 in an epoch, where two devices take 5.
ONE_DEVICE_STEPS = (1, 3, 7, 14)


class Parallel(StatsRecorder):
    def configure_model(self):
        """ModelParallelStrategy asks for this."""


def fit(folder, checkpoint=None, kind=StatsRecorder, **options):
    model, data = kind(), DataModule(cells(45).shuffle().batch(5), cells(11).batch(4))
    trainer(folder, max_epochs=3, num_sanity_val_steps=0, **options).fit(model, data, ckpt_path=checkpoint)
    return {"steps": model.steps, "epochs": list(model.epochs.values()), "evaluated": model.evaluated}


def main(rank, folder):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.manual_seed(rank)  # The ranks draw different seeds.
    ddp = {"strategy": "ddp", "devices": 2}
    savers = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    seen = {"unbroken": fit(folder, callbacks=savers, enable_checkpointing=True, **ddp)}
    for name in ("step=7", "step=10", "epoch=0"):
        seen[name] = fit(folder, folder / f"{name}.ckpt", **ddp)
    if rank == 0:
        assert torch.distributed.is_initialized()
        saver = ModelCheckpoint(folder / "alone", "{step}", every_n_train_steps=1, save_top_k=-1)
        seen["alone"] = fit(folder, devices=1, callbacks=[saver], enable_checkpointing=True)
        seen["shrunk"] = fit(folder, folder / "step=7.ckpt", devices=1)
    torch.distributed.barrier()
    for step in ONE_DEVICE_STEPS:
        seen[f"grown {step}"] = fit(folder, folder / "alone" / f"step={step}.ckpt", **ddp)
    seen["unsharded"] = fit(folder, use_distributed_sampler=False, **ddp)
    torch.manual_seed(rank)
    one_model = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
    seen["tensor parallel"] = fit(folder, kind=Parallel, strategy=one_model, devices=2)
    torch.distributed.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), nprocs=2, start_method="fork")
