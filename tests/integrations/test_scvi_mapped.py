"""Models get the right inputs from mapped, masked and stacked cells."""

import numpy as np
import pytest

import cellpipes
from tests.integrations.scvi_warnings import ignore_scvi_warnings
from tests.mapping.samples import overlap_table, own_peaks, with_features

pytest.importorskip("scvi")
from cellpipes.scvi import MULTIVI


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
