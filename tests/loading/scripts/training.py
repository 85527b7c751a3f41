"""Trains on PATH for three epochs, from FOLDER's checkpoint if it has one, and is killed at STEP."""

import os
import signal
import sys
from pathlib import Path

import torch

import cellpipes


def add_noise(batch):
    return batch["X"].log1p() + torch.randn(batch["X"].shape)


def train(path, folder, workers, last_step=None):
    checkpoint = folder / "checkpoint.pt"
    torch.manual_seed(int(checkpoint.exists()))  # A restart draws other weights and another seed.
    torch.set_num_threads(1)
    model = torch.nn.Linear(2000, 4)
    optimizer = torch.optim.Adam(model.parameters())
    loader = (
        cellpipes.open(path).shuffle(block=4, window=512).batch(128).densify().map(add_noise).loader(workers)
    )
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)
    with loader:
        for _ in range(loader.epoch, 3):
            for values in loader:
                optimizer.zero_grad()
                (model(values) - values[:, :4]).square().mean().backward()
                optimizer.step()
                step += 1
                if step % 4 == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                if step == last_step:
                    os.kill(os.getpid(), signal.SIGKILL)
    torch.save((step, model.weight.detach()), folder / "final.pt")


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:]))
