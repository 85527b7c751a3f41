"""`cellpipes demo`: train a small autoencoder through the pipeline, and draw the embedding."""

import argparse
import os
import tempfile
import warnings
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import torch

import cellpipes
from cellpipes._cli.arguments import parse_sources, picture_path
from cellpipes._cli.demo import autoencoder
from cellpipes._cli.demo.layout import lay_out
from cellpipes._cli.demo.prepare import prepare, some_of, survey
from cellpipes._cli.labels import best_label
from cellpipes._runtime.progress import progress_bar

_BATCH = 128
# More cells would only crowd the picture, and slow its layout.
_DRAWN_CELLS = 4000
# Bounds the cache's memory, however many steps are asked for.
_CACHED_CELLS = 200_000


def run(options: argparse.Namespace) -> None:
    picture = picture_path(options.output, "--output")
    with ExitStack() as stack:
        # So small a model gains little from threads, and on busy cores they spin waiting for each other.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        files = options.files or [_simulate(stack.enter_context(tempfile.TemporaryDirectory()))]
        cells = cellpipes.open(
            parse_sources(files), matrices=options.matrix, join="inner", missing_chunks=options.missing_chunks
        )
        # A URL's query may hold a signature.
        names = [Path(file.partition("?")[0]).name for file in options.files[:2]] + ["..."] * (len(files) > 2)
        _train_and_draw(cells, options, picture, ", ".join(names) or "Simulated multiome")


def _simulate(folder: str) -> str:
    from cellpipes.simulate import multiome  # It imports mudata, which a run on files does not need.

    print("No file was given, so this runs on a simulated multiome h5mu in a temporary folder.")
    path = os.path.join(folder, "simulated.h5mu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        multiome().write(path)
    return path


def _train_and_draw(cells: cellpipes.Cells, options: argparse.Namespace, picture: Path, title: str) -> None:
    if len(cells) < 3:
        raise ValueError(f"There are {len(cells)} cells, which is too few to train on.")
    # Only as many cells as the steps can use are cached, so that an atlas starts as soon as a small file.
    used = some_of(cells, max(min(options.steps * _BATCH, _CACHED_CELLS), _DRAWN_CELLS))
    labels = _labels(some_of(used, _DRAWN_CELLS).obs, options.label)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    used = used.cache(device=device)
    shown, recipes = some_of(used, _DRAWN_CELLS), survey(used)
    print(f"{len(cells):,} cells")
    for key, recipe in recipes.items():
        print(
            f"  {key}: {cells.present[key].sum():,} cells, {len(recipe.features):,} of "
            f"{len(cells.var[key]):,} features, {recipe.description}"
        )

    torch.manual_seed(0)
    model = autoencoder.Autoencoder(recipes).to(device)
    pipe = prepare(used.shuffle(seed=0).batch(_BATCH), recipes).densify(*recipes)
    with (
        pipe.loader(workers=options.workers) as loader,
        progress_bar(total=options.steps, desc="training", unit=" steps") as bar,
    ):
        history = autoencoder.train(model, loader, options.steps, bar)
    print(f"Trained for {options.steps} steps on {device.type}, with {options.workers} workers.")
    print(f"Loss: {history.first_loss:.4f} at the start, {history.last_loss:.4f} at the end.")
    print(f"Speed: {history.cells_per_second:,.0f} cells/s, training included.")

    batches = prepare(shown.batch(256), recipes).densify(*recipes)
    latent = shown.collect(*autoencoder.embed(model, batches))
    from cellpipes._cli.demo.picture import draw  # Here, so that training does not wait for matplotlib.

    count = f"{len(shown):,}" + (f" of {len(cells):,}" if len(shown) < len(cells) else "")
    draw(lay_out(latent), labels, f"{title}: {count} cells", picture)
    colours = "uncoloured, as no column holds labels" if labels is None else f"coloured by {labels.name}"
    print(f"Saved {options.output}, {colours}.")


def _labels(obs: pd.DataFrame, name: str | None) -> pd.Series | None:
    if name is None:
        classes = {key: values.nunique() for key, values in obs.items() if values.dtype.kind not in "fcmM"}
        # Whole numbers are more often counts than classes, and a name for each cell is no label either.
        few = {key: 50 if obs[key].dtype.kind in "iu" else len(obs) // 2 for key in classes}
        texts = {key: n for key, n in classes.items() if n <= few[key] and obs[key].dtype.kind not in "iu"}
        name = best_label(texts) or best_label({key: n for key, n in classes.items() if n <= few[key]})
    elif name not in obs:
        choices = ", ".join(map(repr, obs.columns)) or "none"
        raise KeyError(
            f"There is no obs column {name!r} that has one value for each cell. Choices: {choices}."
        )
    return None if name is None else obs[name]
