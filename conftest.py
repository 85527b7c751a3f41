"""Set-up for the examples in the docstrings. `tests/conftest.py` must be the first to import numpy."""

from importlib.util import find_spec

import pytest

from tests.examples import EXTRAS, class_continued_by, names_made_by
from tests.integrations.scvi_warnings import ignore_scvi_warnings

# These packages cannot be imported without the library of the same name.
collect_ignore = [f"pipes/cellpipes/{extra}" for extra in EXTRAS if find_spec(extra) is None]


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.name.startswith("cellpipes.scvi."):
        item.add_marker(ignore_scvi_warnings)


@pytest.fixture(autouse=True)
def _set_up_an_example(request: pytest.FixtureRequest) -> None:
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("caplog").set_level("WARNING", logger="scvi")  # It logs to standard output.
        # doctest clears an example's names afterwards, which would break a reader that stayed registered.
        request.getfixturevalue("monkeypatch").setattr("cellpipes._formats.registry._registered", {})
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        if kind := class_continued_by(request.node.name):
            request.node.dtest.globs.update(names_made_by(kind))
