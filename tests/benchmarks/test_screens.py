"""The screen benchmarks compare the same work, and notice a wrong batch."""

from functools import partial

import numpy as np
import pytest

from benchmarks import study_tables, tables
from benchmarks.studies import partners, screens
from benchmarks.targets import PARTNER_TARGETS, SCREEN_MATRICES
from benchmarks.truth import WrongBatchError


@pytest.mark.parametrize("matrix", SCREEN_MATRICES.values())
def test_our_batches_pass_and_wrong_values_sets_or_controls_do_not(datasets, tmp_path, matrix):
    path = tmp_path / "screen.h5ad"
    screen = screens.write_screen(datasets.in_memory("rna.h5ad"), path)
    screens.check_ours(screen, matrix, partial(screens.our_loader, path, matrix, cached=True))
    with screens.our_loader(path, matrix, cached=False) as loader:
        batch = next(iter(loader))
    parts = [batch[key].numpy() for key in ("index", "X", "control_index", "control_X")]
    for wrong, message in [
        ([*parts[:3], 0 * parts[3]], "differs"),
        ([np.roll(part, 1, 0) for part in parts], "several groups"),
        (parts[:2] * 2, "not a control"),
    ]:
        with pytest.raises(WrongBatchError, match=message):
            screens.check(screen, matrix, *wrong)


def test_scipy_reads_as_many_rows_as_each_call(datasets):
    for name, (pipe, epoch) in partners.beside_scipy(datasets.in_memory("rna.h5ad")).items():
        ours = [[batch[key].shape for key in pipe.var] for batch in pipe]
        plain = [[part.shape for part in (rows if isinstance(rows, tuple) else [rows])] for rows in epoch()]
        assert ours == plain, name


def test_the_target_is_against_cell_loads_faster_mode():
    ways = {"cellpipes": 600, "cellpipes, cached": 900, "cell-load": 10, "cell-load, consecutive": 30}
    results = {"studies": {"cell-load": {f"All genes: {way}": speed for way, speed in ways.items()}}}
    assert list(filter(None, (target.value(results) for target in PARTNER_TARGETS))) == [20, 30]
    assert study_tables.cell_load_table(results).endswith("| All genes | 600 | 900 | 10 | 30 |")
    assert "| cell-load | 1 | 60.00\N{MULTIPLICATION SIGN} |" in tables.peers_table(results | {"races": {}})
