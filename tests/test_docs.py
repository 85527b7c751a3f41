"""Runs the Python blocks of the README and the manual, and checks their links."""

import re
from pathlib import Path

import pytest

import cellpipes.simulate
from tests.integrations.scvi_warnings import ignore_scvi_warnings

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
TRAINS_WITH_AN_EXTRA = {"lightning", "scvi", "transformers"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in TRAINS_WITH_AN_EXTRA))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
@ignore_scvi_warnings
@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty", "ignore:.* are filled with zeros")
def test_examples_run(page, tmp_path, monkeypatch):
    if "import tiledbsoma" in page.read_text():
        pytest.importorskip("tiledbsoma")  # It cannot be installed beside the newest pandas.
    monkeypatch.chdir(tmp_path)
    data = cellpipes.simulate.multiome(600, n_peaks=2000)  # LSI takes a time cubic in the peaks.
    data["rna"].write_h5ad("rna.h5ad")
    data["atac"].write_h5ad("atac.h5ad")
    data.write("pbmc.h5mu")
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in headings]


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_has_a_stored_picture_for_the_site(path):
    assert '"image/png"' in path.read_text(), f"Run `jupyter execute --inplace notebooks/{path.name}`."
