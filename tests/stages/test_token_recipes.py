"""The manual's own chains, against the models' recipes written out for one cell at a time."""

import re
from pathlib import Path

import anndata
import numpy as np
import pytest
import scipy.sparse

import cellpipes
from tests.stages.token_data import allowed_bins, ignore_dropped

pytestmark = [ignore_dropped, pytest.mark.filterwarnings("ignore:Variable names are not unique")]

MANUAL = (Path(__file__).resolve().parents[2] / "docs" / "tokens.md").read_text()


def run_example(heading, data, **names):
    cells = cellpipes.open(data)
    names |= {"cells": cells, "genes": cells.var["X"].index}
    exec(re.search(rf"^## {heading}\n.*?```python\n(.*?)```", MANUAL, re.MULTILINE | re.DOTALL)[1], names)
    return names


@pytest.fixture(params=["generated", "multiome_bmmc_rna_csc.h5ad"])
def data(request):
    """Counts, with some cells that are longer than each model's limit."""
    if request.param != "generated":
        stored = anndata.read_h5ad(request.getfixturevalue("shared_data") / request.param)[:70]
        return anndata.AnnData(scipy.sparse.csr_matrix(stored.layers["counts"]), var=stored.var[[]])
    rng = np.random.default_rng(0)
    is_seen = rng.random((70, 6000)) < np.linspace(0, 1, 70)[:, None] ** 4
    data = anndata.AnnData(scipy.sparse.csr_matrix(rng.geometric(0.4, is_seen.shape) * is_seen, dtype="f4"))
    data.var_names = [f"ensg{number % 5990}" for number in range(6000)]
    return data


@pytest.mark.parametrize(("version", "length"), [("v1", 2048), ("v2", 4096)])
def test_geneformer(data, version, length):
    rng, names = np.random.default_rng(0), [name.upper() for name in data.var_names]
    # Some names are unknown, some are aliases of others, and some genes have no token.
    aliases = {name: names[n // 2] if n % 11 == 0 else name for n, name in enumerate(names) if n % 13}
    known = [name for n, name in enumerate(rng.permutation(sorted(set(names))).tolist()) if n % 17]
    tokens = {name: np.int16(n) for n, name in enumerate(["<pad>", "<mask>", "<cls>", "<eos>", *known])}
    medians = dict(zip(known, rng.lognormal(size=len(known)).round(1) + 0.1, strict=True))
    example = run_example("Geneformer", data, tokens=tokens, medians=medians, aliases=aliases)
    assert sum(len(batch["index"]) for batch in example["pretraining"]) == len(data)
    for batch in example[version]:
        assert batch["X_mask"][:, -1].any()
        rows = data.X[batch["index"].numpy()]
        for row, found, mask in zip(rows, batch["X_tokens"].numpy(), batch["X_mask"].numpy(), strict=True):
            sums, total = {}, float(row.sum())
            for column, count in zip(row.indices, row.data.tolist(), strict=True):
                if (gene := aliases.get(names[column])) in tokens:
                    sums[gene] = sums.get(gene, 0) + count
            scores = {tokens[gene]: count / total * 10_000 / medians[gene] for gene, count in sums.items()}
            assert not found[~mask].any()
            found = found[: mask.sum()].tolist()
            if version == "v2":
                assert (found.pop(0), found.pop()) == (2, 3)
            # Ties have no order, so the scores are compared, place by place.
            expected = sorted(scores.values(), reverse=True)[: length - 2 * (version == "v2")]
            np.testing.assert_allclose([scores[token] for token in found], expected, rtol=1e-12)
            assert len(set(found)) == len(found)


def test_scgpt(data):
    columns = {name: n for n, name in reversed(list(enumerate(data.var_names))) if not name.endswith("7")}
    vocab = {name: number for number, name in enumerate([*sorted(columns), "<pad>", "<cls>"])}
    column_of = {vocab[name]: column for name, column in columns.items()}
    example = run_example("scGPT", data, vocab=vocab)
    counts = data.X[example["batch"]["index"].numpy()].toarray()
    counts[:, np.setdiff1d(np.arange(data.n_vars), list(columns.values()))] = 0
    genes, values, masked = (example[key].numpy() for key in ("gene", "expr", "masked_expr"))
    assert genes.shape[1] == min(1200, 1 + np.count_nonzero(counts, axis=1).max())
    for row, own_genes, own_values in zip(counts, genes, values, strict=True):
        end = min(1200, 1 + np.count_nonzero(row))
        assert (own_genes[0], own_values[0]) == (vocab["<cls>"], -2)
        assert (own_genes[end:] == vocab["<pad>"]).all()
        assert (own_values[end:] == -2).all()
        chosen = [column_of[token] for token in own_genes[1:end]]
        assert chosen == sorted(set(chosen))
        assert row[chosen].all()
        lowest, highest = allowed_bins(row)  # Of the whole cell: binning comes before the sample.
        assert ((lowest[chosen] <= own_values[1:end]) & (own_values[1:end] <= highest[chosen])).all()
    is_hidden = masked != values
    assert (masked[is_hidden] == -1).all()
    assert not is_hidden[values == -2].any()
    assert is_hidden[values != -2].mean() == pytest.approx(0.15, abs=0.015)
