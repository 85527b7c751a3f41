"""The token stages against numpy: each alone in CPU time, and the models' whole chains from a file."""

import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

import cellpipes
from benchmarks import token_recipes
from benchmarks.datasets import Datasets
from benchmarks.processes import keep_freed_memory
from benchmarks.scale import Scale
from benchmarks.studies.timing import drain, median_seconds
from benchmarks.token_recipes import MASK, V2_SHARE

_BATCH_SIZE = 256
_BATCHES = 10


def _plain_epoch(plain: Callable[..., Any], matrix: Any, batches: Iterable[Any]) -> None:
    drain(plain(matrix, rows) for rows in batches)


def chains(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells a second for an epoch: ours from the h5ad, and numpy's from the matrix in memory."""
    keep_freed_memory()
    warnings.filterwarnings("ignore", "The vocabulary lacks")
    held, cells = data.in_memory("rna.h5ad"), cellpipes.open(data.folder / "rna.h5ad")
    order = np.random.default_rng(0).permutation(len(cells))
    # numpy reads nothing ahead, so a part of an epoch gives its speed.
    batches = np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE))[: 2 * _BATCHES]
    actions, sizes = {}, {}
    for name, way in token_recipes.chains(held.var_names).items():
        # With no loader, no work on the next epoch can begin while another chain is timed.
        actions[name] = partial(drain, way.ours(cells.shuffle(seed=0, block=1).batch(_BATCH_SIZE)))
        actions[f"numpy_{name}"] = partial(_plain_epoch, way.plain, held.X, batches)
        sizes |= {name: len(cells), f"numpy_{name}": sum(map(len, batches))}
    return {name: sizes[name] / taken for name, taken in median_seconds(actions, scale.max_repeats).items()}


def each_stage(data: Datasets, scale: Scale) -> dict[str, float]:
    """CPU seconds of each stage alone and of numpy, for batches of RNA cells that are already in memory."""
    keep_freed_memory()
    warnings.filterwarnings("ignore", "The vocabulary lacks")
    held = data.in_memory("rna.h5ad")[:_BATCH_SIZE].copy()
    genes, rows, rng = held.var_names, np.arange(len(held)), np.random.default_rng(0)
    source = cellpipes.open(held).batch(_BATCH_SIZE)
    ranks, features = (
        token_recipes.geneformer(genes, V2_SHARE, 4096, special=True),
        token_recipes.scgpt(genes, whole=False),
    )
    tokenizers = {
        "tokenize": token_recipes.chains(genes)["ranks"],
        "tokenize with a vocabulary": ranks,
        "tokenize with shared tokens": token_recipes.with_shared_tokens(genes),
        "tokenize in feature order, with values": features,
    }
    binning, masking = token_recipes.bin_rows, token_recipes.mask
    ranked, valued = ranks.plain(held.X, rows), features.plain(held.X, rows)
    # For each: the pipe before the stage, the stage, and numpy's way.
    stages = {name: (source, way.ours, partial(way.plain, held.X, rows)) for name, way in tokenizers.items()}
    stages |= {
        "bin, sparse": (source, lambda pipe: pipe.bin("X"), partial(binning, held.X, rng)),
        "bin of fractions": (
            source.log1p("X"),
            lambda pipe: pipe.bin("X"),
            partial(binning, held.X.log1p(), rng),
        ),
        "bin, dense": (source.densify(), lambda pipe: pipe.bin("X"), partial(binning, held.X.toarray(), rng)),
        "mask_tokens": (
            ranks.ours(source),
            lambda pipe: pipe.mask_tokens("X", token=MASK),
            partial(masking, ranked, rng),
        ),
        "mask_tokens as BERT": (
            ranks.ours(source),
            lambda pipe: pipe.mask_tokens("X", token=MASK, keep=0.1, randomize=0.1),
            partial(masking, ranked, rng, n_tokens=len(genes)),
        ),
        "mask_tokens of values": (
            features.ours(source),
            lambda pipe: pipe.mask_tokens("X", token=-1, values=True),
            partial(masking, valued, rng, values=True),
        ),
    }
    figures = {}
    for name, (before, add_stage, plain) in stages.items():
        # These hand on one batch again and again, and the pipe still knows its features.
        with add_stage(before.in_memory_cache().repeat(_BATCHES)).loader(threads=1) as loader:
            actions = {
                name: partial(drain, loader),
                f"numpy {name}": lambda plain=plain: drain(plain() for _ in range(_BATCHES)),
            }
            figures |= median_seconds(actions, scale.max_repeats, time.process_time)
    return figures
