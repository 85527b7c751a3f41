from typing import NamedTuple

import pytest

from cellpipes._cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def attempt(capsys):
    def attempt(*words):
        capsys.readouterr()
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return attempt


@pytest.fixture
def run(attempt):
    """Run a command that must succeed, and give its output."""

    def run(*words):
        outcome = attempt(*words)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


@pytest.fixture
def refusal(attempt):
    """Run a command that must fail, and give its message."""

    def refusal(*words):
        outcome = attempt(*words)
        assert outcome.status in (1, 2)
        assert outcome.err.count("error: ") == 1
        assert "Traceback" not in outcome.err
        return outcome.err.partition("error: ")[2]

    return refusal
