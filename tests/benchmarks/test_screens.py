"""The screen benchmarks notice a wrong batch."""

import anndata
import numpy as np
import pytest

from benchmarks.studies import screens
from benchmarks.truth import WrongBatchError


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("matrix", ["X", "obsm/X_hvg"])
def test_our_batches_pass_and_wrong_values_sets_or_controls_do_not(datasets, matrix, cached):
    path = screens.generate(datasets)
    screen = anndata.read_h5ad(path)
    with screens.our_loader(path, matrix, cached=cached) as loader:
        batch = next(iter(loader))
    parts = [batch[key].numpy() for key in ("index", "X", "control_index", "control_X")]
    screens.check(screen, matrix, *parts)
    for wrong, message in [
        ([*parts[:3], 0 * parts[3]], "differs"),
        ([np.roll(part, 1, 0) for part in parts], "several groups"),
        (parts[:2] * 2, "not a control"),
    ]:
        with pytest.raises(WrongBatchError, match=message):
            screens.check(screen, matrix, *wrong)
