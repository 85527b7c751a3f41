import doctest
import inspect
import warnings

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

from cellpipes import simulate
from tests.catalog.samples import quietly


@pytest.fixture(scope="module")
def data():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return simulate.multiome(1200)


def held_out_accuracy(matrix, labels):
    """Of a nearest-centroid classifier, fitted on the even cells."""
    x = np.log1p(matrix.toarray())
    x -= x.mean(axis=0)
    centroids = np.stack([x[::2][labels[::2] == k].mean(axis=0) for k in np.unique(labels)])
    return np.mean((x[1::2] @ centroids.T).argmax(axis=1) == labels[1::2])


@pytest.mark.parametrize(("name", "width"), [("rna", 2000), ("atac", 5000)])
def test_matrices_are_canonical_csr_counts(data, name, width):
    x = data[name].X
    x.check_format(full_check=True)
    assert (x.format, x.dtype, x.shape) == ("csr", np.float32, (1200, width))
    assert x.has_canonical_format
    assert x.data.min() == 1 < x.data.max()
    np.testing.assert_array_equal(x.data, np.round(x.data))
    assert x.nnz / 1200 == pytest.approx(width / 10, rel=0.05)


def test_labels_are_the_same_in_every_table_and_sorted_by_type(data):
    assert list(data.obs.columns) == ["cell_type", "donor"]
    for modality in data.mod.values():
        pd.testing.assert_frame_equal(modality.obs, data.obs)
    np.testing.assert_array_equal(data.obs["cell_type"].cat.codes, np.repeat(np.arange(8), 150))
    assert data.obs["donor"].value_counts().tolist() == [200] * 6


@pytest.mark.parametrize("name", ["rna", "atac"])
def test_cell_types_are_easy_to_learn_and_donors_harder(data, name):
    types, donors = (data.obs[column].cat.codes.to_numpy() for column in ["cell_type", "donor"])
    assert held_out_accuracy(data[name].X, types) > 0.95
    assert held_out_accuracy(data[name].X, donors) > 2 / 6
    shuffled = np.random.default_rng(0).permutation(donors)
    assert held_out_accuracy(data[name].X, shuffled) < 1.5 / 6


def test_non_zeros_follow_the_request():
    data = simulate.multiome(400, n_genes=300, n_peaks=9000, genes_per_cell=150, peaks_per_cell=20)
    assert data["rna"].X.nnz / 400 == pytest.approx(150, rel=0.05)
    assert data["atac"].X.nnz / 400 == pytest.approx(20, rel=0.05)


def test_a_modality_depends_on_the_seed_and_not_on_the_other_modality():
    first = simulate.multiome(50)["rna"].X
    assert (first != simulate.multiome(50, n_peaks=7)["rna"].X).nnz == 0
    assert (first != simulate.multiome(50, seed=1)["rna"].X).nnz > 0


def test_fewer_cells_than_types():
    assert simulate.multiome(1, n_genes=1, n_peaks=1).shape == (1, 2)


def test_survives_a_round_trip(data, tmp_path):
    data.copy().write(tmp_path / "data.h5mu")
    back = mudata.read_h5mu(tmp_path / "data.h5mu")
    assert (back["atac"].X != data["atac"].X).nnz == 0
    assert back.obs["donor"].tolist() == data.obs["donor"].tolist()
    data["rna"].write_h5ad(tmp_path / "rna.h5ad")
    assert anndata.read_h5ad(tmp_path / "rna.h5ad").shape == (1200, 2000)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"n_cells": 0}, ValueError),
        ({"n_donors": -1}, ValueError),
        ({"n_genes": 1e3}, TypeError),
        ({"genes_per_cell": 1001}, ValueError),
        ({"peaks_per_cell": 0}, ValueError),
    ],
)
def test_bad_arguments_are_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        simulate.multiome(**options)


def test_the_docstring_example_runs():
    failed, attempted = doctest.testmod(inspect.getmodule(simulate.multiome))
    assert failed == 0 < attempted


def test_mitochondrial_genes_and_poor_cells_leave_the_rest_as_it_was(data):
    other = simulate.multiome(1200, n_mito_genes=3, low_quality=0.1)
    is_poor = other.obs["low_quality"].to_numpy()
    assert is_poor.sum() == 120
    assert other["rna"].var_names[2000:].tolist() == ["MT-0", "MT-1", "MT-2"]
    for key, own in data.mod.items():
        changed = other[key].X[:, : own.n_vars]
        assert (changed[~is_poor] != own.X[~is_poor]).nnz == 0
        assert changed[is_poor].sum() / own.X[is_poor].sum() == pytest.approx(0.1, abs=0.02)
    share = other["rna"].X[:, 2000:].toarray().sum(axis=1) / other["rna"].X.toarray().sum(axis=1)
    assert np.median(share[~is_poor]) < 0.05 < 0.25 < np.median(share[is_poor])


def test_arc_runs_have_their_own_peaks_and_the_cut_sites_of_their_fragments(tmp_path):
    study = simulate.arc(tmp_path, 45, n_samples=2, n_rna_only=1, n_genes=20, n_peaks=40)
    runs = [
        quietly(sc.read_10x_h5, outs / "filtered_feature_bc_matrix.h5", gex_only=False)
        for outs in sorted(study.glob("*/outs"))
    ]
    assert [run.shape for run in runs] == [(15, 54), (15, 54), (15, 20)]
    assert runs[0].var_names.intersection(runs[1].var_names).equals(runs[2].var_names)
    barcodes = pd.read_csv(study / "cell_types.csv")["barcode"]
    assert sorted(barcodes) == sorted({barcode for run in runs for barcode in run.obs_names})

    path = study / "sample_1/outs/atac_fragments.tsv.gz"
    lines = pd.read_csv(path, sep="\t", comment="#", names=["chrom", "start", "end", "barcode", "reads"])
    assert lines["barcode"].nunique() > 15
    cuts = lines.melt(["chrom", "barcode"], ["start", "end"])
    for chrom, start, end in pd.read_csv(path.with_name("atac_peaks.bed"), sep="\t", header=None).to_numpy():
        inside = cuts[(cuts["chrom"] == chrom) & cuts["value"].between(start, end - 1)]
        expected = inside["barcode"].value_counts().reindex(runs[1].obs_names, fill_value=0)
        np.testing.assert_array_equal(runs[1][:, f"{chrom}:{start}-{end}"].X.toarray().ravel(), expected)
    with pytest.raises(FileExistsError, match="not empty"):
        simulate.arc(study)
