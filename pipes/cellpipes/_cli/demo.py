"""`cellpipes demo`: train a small autoencoder through the pipeline, and draw the embedding."""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import cellpipes
from cellpipes._cli import output
from cellpipes._cli.inspect import best_label, kind_of_values
from cellpipes._cli.sources import Sources
from cellpipes._errors import choices
from cellpipes._io.urls import hide_signatures
from cellpipes._runtime.progress import progress_bar
from cellpipes._values.tensors import as_array

_BATCH = 128
# More cells would only crowd the picture, and slow its layout.
_DRAWN_CELLS = 4000
# Bounds the cache's memory, however many steps are asked for.
_CACHED_CELLS = 200_000
# Enough to rank features by variance.
_SURVEYED_CELLS = 1024
# The usual number of highly variable genes.
_FEATURES = 2000
# Neighbouring cells that are taken together, and mostly share a chunk.
_RUN = 16
# No logarithm of a count comes near this.
_LARGEST_LOGARITHM = 30
# Small enough to train in seconds on a CPU.
_HIDDEN, _LATENT = 64, 16
_DROPOUT = 0.2
_LEARNING_RATE = 2e-3


def run(sources: Sources, options: argparse.Namespace) -> None:
    picture = output.picture_path(options.output, "--output")
    with ExitStack() as stack:
        # So small a model gains little from threads, and on busy cores they spin waiting for each other.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if not sources.data:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            sources = Sources([_simulate(folder)], sources.options)
        names = [Path(hide_signatures(file).partition("?")[0]).name for file in options.files[:2]]
        names += ["..."] * (len(options.files) > 2)
        cells = sources.open(join=options.join or "inner")
        _train_and_draw(cells, options, picture, ", ".join(names) or "Simulated multiome")


def _simulate(folder: str) -> str:
    from cellpipes.simulate import multiome  # It imports mudata, which a run on files does not need.

    print("No file was given, so this runs on a simulated multiome h5mu in a temporary folder.")
    path = os.path.join(folder, "simulated.h5mu")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        multiome().write(path)
    return path


def _train_and_draw(cells: cellpipes.Cells, options: argparse.Namespace, picture: Path, title: str) -> None:
    if len(cells) < 3:
        raise ValueError(f"There are {len(cells)} cells, which is too few to train on.")
    # Only as many cells as the steps can use are cached, so that an atlas starts as soon as a small file.
    used = _some_of(cells, max(min(options.steps * _BATCH, _CACHED_CELLS), _DRAWN_CELLS))
    shown = _some_of(used, _DRAWN_CELLS)
    labels, recipes = _labels(shown.obs, options.label), survey(used)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{len(cells):,} cells")
    for key, recipe in recipes.items():
        print(
            f"  {output.plain(key)}: {cells.present[key].sum():,} cells, {len(recipe.features):,} of "
            f"{len(cells.var[key]):,} features, {recipe.description}"
        )

    torch.manual_seed(0)
    model = Autoencoder(recipes).to(device)
    pipe = prepare(used.shuffle(seed=0).batch(_BATCH), recipes).cache(device=device)
    with pipe.loader(options.workers, steps=options.steps) as loader:
        losses, speed = _train(model, loader)
    n = max(1, options.steps // 20)
    print(f"Trained for {options.steps} steps on {device.type}, with {options.workers} workers.")
    print(f"Loss: {np.mean(losses[:n]):.4f} at the start, {np.mean(losses[-n:]):.4f} at the end.")
    print(f"Speed: {speed:,.0f} cells/s, training included.")

    model.eval()
    with torch.no_grad():
        batches = prepare(shown.batch(256), recipes).to(device)
        latent = torch.cat([model(batch)[0] for batch in batches]).cpu().numpy()
    # Here, so that training does not wait for matplotlib.
    from cellpipes._cli.demo_picture import draw, lay_out

    count = f"{len(shown):,}" + (f" of {len(cells):,}" if len(shown) < len(cells) else "")
    draw(lay_out(latent), labels, f"{title}: {count} cells", picture)
    colours = "uncoloured, as no column holds labels" if labels is None else f"coloured by {labels.name}"
    print(output.plain(f"Saved {options.output}, {colours}."))


def _labels(obs: pd.DataFrame, name: str | None) -> pd.Series | None:
    if name is None:
        classes = {key: values.nunique() for key, values in obs.items() if values.dtype.kind not in "fcmM"}
        # Whole numbers are more often counts than classes, and a name for each cell is no label either.
        few = {key: 50 if obs[key].dtype.kind in "iu" else len(obs) // 2 for key in classes}
        texts = {key: n for key, n in classes.items() if n <= few[key] and obs[key].dtype.kind not in "iu"}
        name = best_label(texts) or best_label({key: n for key, n in classes.items() if n <= few[key]})
    elif name not in obs:
        raise KeyError(f"There is no obs column {name!r} with one value for each cell. {choices(name, obs)}")
    return None if name is None else obs[name]


@dataclass(frozen=True)
class Recipe:
    """How a matrix is prepared, decided from a sample of the cells."""

    # The total to scale each cell to, or None to leave it.
    total: float | None
    takes_log: bool
    features: NDArray[np.intp]
    # Of the chosen features, after those steps. One spread serves all, so that rare ones stay quiet.
    mean: NDArray[np.float32]
    spread: float

    @property
    def description(self) -> str:
        if self.total is not None:
            return "counts: normalize and log1p"
        return "not counts: log1p" if self.takes_log else "binary or normalised: used as it is"


def _some_of(cells: cellpipes.Cells, most: int) -> cellpipes.Cells:
    """Keep short runs from all over the data, which are cheap to read even from a compressed file."""
    if len(cells) <= most:
        return cells
    runs = np.random.default_rng(0).choice(len(cells) // _RUN, most // _RUN, replace=False)
    return cells.subset((np.sort(runs)[:, None] * _RUN + np.arange(_RUN)).ravel())


def survey(cells: cellpipes.Cells) -> dict[str, Recipe]:
    """Return a recipe for each matrix that has any values."""
    recipes = {
        key: _recipe(_some_of(cells if present.all() else cells.subset(present), _SURVEYED_CELLS), key)
        for key, present in cells.present.items()
        if present.any() and len(cells.var[key])
    }
    if not recipes:
        raise ValueError("There is nothing to train on: the matrices have no features.")
    return recipes


def _recipe(cells: cellpipes.Cells, key: str) -> Recipe:
    """Choose the highly variable features of counts, and of other values those with the most variance."""
    matrix = cells.fetch(np.arange(len(cells)))[key]
    values = as_array(matrix.data if isinstance(matrix, cellpipes.CSR) else matrix)
    kind, is_finite = kind_of_values(values), np.isfinite(values)
    are_counts = kind == "counts" and is_finite.all()
    is_large = kind != "signed" and values[is_finite].max(initial=0) > _LARGEST_LOGARITHM
    takes_log = bool(are_counts or is_large)

    pipe, total = cells.batch(256), None
    if are_counts:
        totals = cells.qc(key)["total_counts"]
        total = float(totals[totals > 0].median())
        pipe = pipe.normalize(key, total)
    if takes_log:
        pipe = pipe.log1p(key)
    if not is_finite.all():
        pipe = pipe.densify(key).map(lambda batch: {**batch, key: batch[key].nan_to_num(0, 0, 0)})
    statistics = pipe.statistics(key).fillna(0)
    variance = statistics["var"]
    if are_counts and (variance[~variance.index.duplicated(keep=False)] > 0).sum() > _FEATURES:
        # Its advice on repeated names and small samples is for an analysis, not for a demo.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            features = np.flatnonzero(variance.index.isin(cells.highly_variable(key, _FEATURES)))
    else:
        features = np.sort(np.argsort(-variance.to_numpy(), kind="stable")[:_FEATURES])
    chosen = statistics.iloc[features]
    spread = float(np.sqrt(chosen["var"].mean())) or 1.0
    return Recipe(total, takes_log, features, chosen["mean"].to_numpy(np.float32), spread)


def prepare(pipe: cellpipes.Batches, recipes: Mapping[str, Recipe]) -> cellpipes.Batches:
    for key, recipe in recipes.items():
        if recipe.total is not None:
            pipe = pipe.normalize(key, recipe.total)
        pipe = pipe.select(key, recipe.features)
        if recipe.takes_log:
            pipe = pipe.log1p(key)
    return pipe.densify(*recipes)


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


def _train(model: Autoencoder, loader: cellpipes.Loader) -> tuple[list[float], float]:
    """Return each step's loss, and the cells per second after the first batch, which starts the workers."""
    optimizer = torch.optim.Adam(model.parameters(), _LEARNING_RATE, fused=True)
    losses, sizes, times = [], [], []
    with progress_bar(total=len(loader), desc="training", unit=" steps") as bar:
        for batch in loader:
            _, loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            sizes.append(len(batch["index"]))
            times.append(time.perf_counter())
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            bar.update()
    return losses, sum(sizes[1:]) / (times[-1] - times[0])
