import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(path, data=None):
        notebook = nbformat.read(path, as_version=4)
        if data is not None:
            [cell] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
            cell.source += f"\n{data}"
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=250)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        assert any("image/png" in output.get("data", {}) for output in outputs)

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_plots_on_simulated_data(run, path):
    run(path)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_on_a_given_path(run, path, shared_data):
    rna, atac = (str(shared_data / f"multiome_bmmc_{name}_csc.h5ad") for name in ("rna", "atac"))
    paired = f"DATA = { {'rna': rna, 'atac': atac} }"
    run(path, f"PATHS, DONOR = {[rna, rna]}, 'batch'" if "atlas" in path.stem else paired)
