"""Runs each notebook, and then one more cell that checks what the notebook computed."""

import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.slow

# These run in the notebook's own namespace, on simulated and on real data.
CHECKS = {
    "1_multiome_model": """
assert np.isfinite(history).all()
assert (np.array(history[-1]) < history[0]).all(), "the training and validation losses must fall"
assert sorted(torch.cat(index).tolist()) == list(range(len(cells)))

some = cells.subset(slice(None, None, 7))
with torch.no_grad():
    alone = torch.cat([model.embed(batch) for batch in prepare(some)])
np.testing.assert_allclose(embedding[::7], alone.cpu(), atol=1e-3)

from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

types = cells.obs[LABEL].astype(str).to_numpy()
accuracy = cross_val_score(KNeighborsClassifier(), embedding, types, cv=2).mean()
commonest = cells.obs[LABEL].value_counts(normalize=True).max()
# Simulated types lie far apart. Real ones overlap, so they need only beat a guess by far.
assert accuracy > (0.95 if SIMULATED else 2 * commonest), (accuracy, commonest)
""",
    "2_devices_and_custom_data": """
np.testing.assert_allclose(dense, [256 * len(cells.var[key]) * 4 / 1e6 for key in matrices])
assert len(matrices) == 2 and sum(sparse) < sum(dense)
assert len(set(expected)) == 5 and expected != sorted(expected)

assert type(patch) is Patch and patch.pixels.shape == (100, 3, 16, 16)
sources, targets = patch.neighbours.edges.tolist()
assert len(set(sources)) == 100 and targets == [(source + 1) % 1000 for source in sources]
assert patch.neighbours.edges.device.type == device

assert [note["barcode"] for note in batch["note"]] == cells.obs.index[batch["index"].numpy()].tolist()
""",
    "3_atlas": """
import anndata

files = [anndata.read_h5ad(path) for path in PATHS]
assert len(atlas) == sum(file.n_obs for file in files)
assert set(atlas.var["X"].index) == {gene for file in files for gene in file.var_names}
last = files[-1][-3:].to_df().reindex(columns=atlas.var["X"].index, fill_value=0)
np.testing.assert_array_equal(atlas.fetch(np.arange(len(atlas))[-3:])["X"].to_dense(), last)

stored, blocks, default, uniform = (float(axis.get_title().split("\\n")[1].split()[0]) for axis in axes)
assert stored < uniform and uniform > 0.95 * np.log2(len(PATHS))
if SIMULATED:  # The real files are too small for blocks to matter.
    assert stored < blocks < default

assert len(train) and len(test) and len(train) + len(test) == len(atlas)
assert len(resumed) == len(pipe) - 3
rows = [row for batch in resumed for row in batch]
assert len(set(rows)) == len(rows) == len(train) - 3 * 64
""",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(path, data=None):
        notebook = nbformat.read(path, as_version=4)
        if data is not None:
            [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
            cell.source += f"\n{data}"
        notebook.cells.append(nbformat.v4.new_code_cell(f"SIMULATED = {data is None}{CHECKS[path.stem]}"))
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=250)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", {}) for output in outputs)

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_the_right_results_on_simulated_data(run, path):
    run(path)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_the_right_results_on_a_given_path(run, path, shared_data):
    rna, atac = (str(shared_data / f"multiome_bmmc_{name}_csc.h5ad") for name in ("rna", "atac"))
    paired = f"DATA = { {'rna': rna, 'atac': atac} }"
    run(path, f"PATHS, DONOR = {[rna, rna]}, 'batch'" if "atlas" in path.stem else paired)
