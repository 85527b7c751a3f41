"""The demo's model, and the loops that train and apply it."""

import itertools
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from cellpipes._cli.demo.prepare import Recipe

# Small enough to train in seconds on a CPU.
_HIDDEN, _LATENT = 64, 16
_DROPOUT = 0.2
_LEARNING_RATE = 2e-3


class _Modality(nn.Module):
    mean: Tensor

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.register_buffer("mean", torch.from_numpy(recipe.mean))
        self.spread = recipe.spread
        self.encoder = nn.Linear(len(recipe.features), _HIDDEN)
        self.decoder = nn.Linear(_HIDDEN, len(recipe.features))

    def standardize(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.spread).nan_to_num_(0, 0, 0)


class Autoencoder(nn.Module):
    """One latent space for all modalities. A cell's absent ones add nothing to its code or to the loss."""

    def __init__(self, recipes: Mapping[str, Recipe]) -> None:
        super().__init__()
        # A list beside the keys, since a ModuleDict refuses names with a dot.
        self.parts = {key: _Modality(recipe) for key, recipe in recipes.items()}
        self.registered = nn.ModuleList(self.parts.values())
        self.down = nn.Sequential(
            nn.LayerNorm(_HIDDEN), nn.GELU(), nn.Dropout(_DROPOUT), nn.Linear(_HIDDEN, _LATENT)
        )
        self.up = nn.Sequential(nn.Linear(_LATENT, _HIDDEN), nn.GELU())

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return each cell's code, and the mean squared error."""
        everyone = torch.ones_like(batch["index"])
        masks = torch.stack([batch.get(f"{key}_present", everyone).float() for key in self.parts])
        inputs = [(part, part.standardize(batch[key])) for key, part in self.parts.items()]
        hidden = torch.stack([part.encoder(values) for part, values in inputs])
        code = self.down((hidden * (masks / masks.sum(0).clamp(min=1))[..., None]).sum(0))
        shared = self.up(code)
        errors = torch.stack([(part.decoder(shared) - values).square().mean(1) for part, values in inputs])
        return code, (errors * masks).sum() / masks.sum().clamp(min=1)


class History(NamedTuple):
    # Means over the first and the last twentieth of the steps.
    first_loss: float
    last_loss: float
    # After the first batch, which also starts the workers.
    cells_per_second: float


def train(model: Autoencoder, loader: Iterable[Mapping[str, Tensor]], steps: int, bar: tqdm) -> History:
    optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    losses: list[float] = []
    cells, began = 0, 0.0
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(epochs, steps):
        _, loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) == 1:
            began = time.perf_counter()
        else:
            cells += len(batch["index"])
        bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
        bar.update()
    n = max(1, steps // 20)
    return History(sum(losses[:n]) / n, sum(losses[-n:]) / n, cells / (time.perf_counter() - began))


@torch.no_grad()
def embed(model: Autoencoder, batches: Iterable[Mapping[str, Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the codes and the row numbers of each batch."""
    model.eval()
    pairs = [(model(batch)[0].cpu(), batch["index"].cpu()) for batch in batches]
    return [code for code, _ in pairs], [index for _, index in pairs]
