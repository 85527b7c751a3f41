import os

import pytest


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    """Lightning and scvi-tools write logs to the working folder, and seeds to the environment."""
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
