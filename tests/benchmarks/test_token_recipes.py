"""numpy's side of the token benchmarks does the work that ours does."""

import numpy as np
import pytest

import cellpipes
from benchmarks import token_recipes
from tests.stages.token_data import ignore_dropped

pytestmark = ignore_dropped


def both(datasets, make):
    held = datasets.in_memory("rna.h5ad")
    way = make(held.var_names)
    [ours] = way.ours(cellpipes.open(held).batch(len(held)))
    return {key: np.asarray(value) for key, value in ours.items() if key != "X"}, way.plain(
        held.X, np.arange(len(held))
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda genes: token_recipes.geneformer(genes, 0.7, 16, special=False),
        lambda genes: token_recipes.geneformer(genes, 0.5, 4096, special=True),
        token_recipes.with_shared_tokens,
        lambda genes: token_recipes.scgpt(genes, whole=False),
    ],
)
def test_tokens_are_equal(datasets, make):
    ours, plain = both(datasets, make)
    for key, expected in plain.items():
        np.testing.assert_array_equal(ours[key], expected, strict=True)


@pytest.mark.parametrize(
    ("name", "key", "token"), [("scgpt", "X_values", -1), ("geneformer_masked", "X_tokens", 1)]
)
def test_bins_and_masks_are_alike(datasets, name, key, token):
    def summary(batch):
        is_chosen = batch["X_labels"] != -100
        return is_chosen.sum(), (batch[key] == token).sum(), batch["X_labels"][is_chosen].mean()

    ours, plain = both(datasets, lambda genes: token_recipes.chains(genes)[name])
    np.testing.assert_allclose(summary(ours), summary(plain), rtol=0.1)


@pytest.mark.slow
def test_the_studies_give_each_figure_that_a_target_needs(python, datasets):
    script = f"""
from pathlib import Path
from benchmarks.datasets import Datasets
from benchmarks.scale import Scale
from benchmarks.studies import tokens
from benchmarks.targets import TOKEN_TARGETS
data, scale = Datasets(Path({str(datasets.folder)!r})), Scale(max_repeats=1)
studies = {{"token-chains": tokens.chains(data, scale), "each-stage-tokens": tokens.each_stage(data, scale)}}
print([target.text for target in TOKEN_TARGETS if target.value({{"studies": studies}}) is None])
"""
    assert python.output("-c", script).strip() == "[]"
