"""Models get the right inputs from mapped, masked and stacked cells."""

import numpy as np
import pytest

import cellpipes
from tests.integrations.scvi_samples import TINY, as_if_trained
from tests.integrations.scvi_warnings import ignore_scvi_warnings
from tests.mapping.samples import overlap_table, own_peaks, with_features

pytest.importorskip("scvi")
from cellpipes.scvi import MULTIVI, PEAKVI, SCVI, TOTALVI


@ignore_scvi_warnings
def test_multivi_gets_summed_counts_and_no_masked_ones():
    peaks = [own_peaks(0), own_peaks(1)]
    rna = [with_features(["a.1", "b.1", "a.2"], seed=i, dtype="i4") for i in (0, 1)]
    atac = [with_features(peaks[i], seed=i, dtype="i4") for i in (0, 1)]
    parts = [cellpipes.open({"rna": rna[i], "atac": atac[i]}) for i in (0, 1)]
    cells = cellpipes.concat(parts, peaks="merge", join="inner", source="sample")
    cells = cells.map_features("rna", lambda name: name[0]).mask("atac", [2])
    (batch,) = MULTIVI(cells, batch_key="sample", n_hidden=8, n_latent=3).batches()

    genes = np.vstack([each.X @ [[1, 0], [0, 1], [1, 0]] for each in rna])
    regions = np.vstack([atac[i].X @ overlap_table(peaks[i], cells.var["atac"].index) for i in (0, 1)])
    regions[2] = 0
    np.testing.assert_array_equal(batch["X"], genes)
    np.testing.assert_array_equal(batch["atac"] > 0, regions > 0)
    assert batch["batch"].ravel().tolist() == [0] * 6 + [1] * 6


@ignore_scvi_warnings
@pytest.mark.parametrize("kind", [SCVI, PEAKVI])
def test_zeros_that_were_not_measured_are_refused_unless_accepted(kind, tmp_path):
    peaks = [own_peaks(0), own_peaks(1)]
    options = {"peaks": "merge"} if kind is PEAKVI else {"peaks": "exact"}
    files = [with_features([*peaks[i], "chr3:0-500"], seed=i) for i in (0, 1)]
    cells = cellpipes.open(files, join="outer", **options)
    in_all = cells.measured["X"].all(axis=0)
    refused = pytest.raises(ValueError, match=rf"12 cells did not measure {(~in_all).sum()} of the model's")
    with refused:
        kind(cells, **TINY)
    with pytest.warns(UserWarning, match="did not measure .* filled with zeros"):
        kind(cells, missing="zero", **TINY)
    kind(cells, **{"atac_features" if kind is PEAKVI else "rna_features": in_all}, **TINY)

    # The first file has all that this model reads, and the second does not.
    model = as_if_trained(kind(cells.subset(slice(6)).select("X", cells.measured["X"][0]), **TINY))
    assert len(model.get_latent_representation(cells.subset(slice(6)))) == 6
    for call in (model.get_latent_representation, lambda cells: model.train(validation=cells)):
        with pytest.raises(ValueError, match="6 cells did not measure"):
            call(cells)
    with pytest.raises(ValueError, match="6 cells did not measure"):
        kind.load_query_data(cells, model)
    with pytest.warns(UserWarning, match="6 cells did not measure"):
        assert len(model.get_latent_representation(cells, missing="zero")) == 12
    model.save(tmp_path / "model")
    with pytest.warns(UserWarning, match="6 cells did not measure"):
        kind.load(tmp_path / "model", cells, missing="zero").batches()
    with pytest.raises(ValueError, match="1 cells lack 'X'"):
        model.get_latent_representation(model.cells.mask("X", [0]))


@ignore_scvi_warnings
@pytest.mark.filterwarnings(
    "ignore:Some proteins have all 0 counts", "ignore:This dataset has some empty cells"
)
def test_totalvi_takes_a_panel_of_proteins_for_each_batch():
    data = [
        {"rna": with_features("abc", 40, seed), "protein": with_features(panel, 40, seed)}
        for seed, panel in enumerate(["pq", "qr"])
    ]
    cells = cellpipes.open(data, join="outer", source="sample")
    masks = TOTALVI(cells, batch_key="sample", empirical_protein_background_prior=False).scvi_model.module
    assert [mask.tolist() for mask in masks.protein_batch_mask.values()] == cells.measured["protein"].tolist()
    with pytest.raises(ValueError, match="Cells of one batch measured different features"):
        TOTALVI(cells)
    with pytest.raises(ValueError, match="80 cells did not measure 2 of"):
        MULTIVI(cells, atac=None, protein="protein", batch_key="sample")
