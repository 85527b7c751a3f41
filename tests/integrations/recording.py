"""A model that records the batches that a Trainer gives it."""

from collections import defaultdict

import lightning
import numpy as np
import scipy.sparse
import torch
from anndata import AnnData

import cellpipes

N_CELLS = 40


def cells(count=N_CELLS):
    """Cells whose only value is their row number plus one."""
    return cellpipes.open(AnnData(scipy.sparse.csr_matrix(np.arange(1.0, count + 1)[:, None])))


def trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "enable_checkpointing": False, "default_root_dir": folder}
    return lightning.Trainer(**quiet | defaults | options)


class TrainingRecorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = []
        self.epochs = defaultdict(list)

    def training_step(self, batch, _):
        self.steps.append(batch["index"].tolist())
        self.epochs[self.current_epoch] += self.steps[-1]
        return (self.weight * batch["X"].to_dense()).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class StatsRecorder(TrainingRecorder):
    def __init__(self):
        super().__init__()
        self.evaluated = []

    def validation_step(self, batch, _, dataloader_idx=0):
        self.evaluated += batch["index"].tolist()

    def test_step(self, batch):
        self.evaluated += batch["index"].tolist()

    def predict_step(self, batch, _):
        return batch["X"].to_dense(), batch["index"]
