"""Kernels that several processes compile into one cache at the same time."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from cellpipes._kernels import jit

SOURCE = """
from cellpipes._kernels.jit import loop

@loop
def first(values):
    return values[0]
"""


def test_two_processes_that_save_at_once_do_not_swap_their_machine_code(tmp_path):
    (tmp_path / "kernel.py").write_text(SOURCE)

    def in_a_new_process():
        return runpy.run_path(tmp_path / "kernel.py", run_name=__name__)["first"]

    one = in_a_new_process()
    assert one(np.ones(1, np.float32)) == 1
    # The other read the index before this was saved, and it saves its code later but its index earlier.
    [index] = Path(one.stats.cache_path).glob("*.nbi")
    saved = index.read_bytes()
    index.unlink()
    assert in_a_new_process()(np.ones(1, np.int32)) == 1
    index.write_bytes(saved)

    later = in_a_new_process()
    assert later(np.ones(1, np.float32)) == 1
    assert later.stats.cache_hits.total() == 1


@pytest.mark.parametrize("line", ["from cellpipes.made import up", "from cellpipes.made.up import ONE"])
def test_a_change_to_an_imported_module_compiles_a_kernel_again(tmp_path, monkeypatch, line):
    monkeypatch.setattr(jit, "_PACKAGE", tmp_path)
    (tmp_path / "made").mkdir()
    (tmp_path / "made" / "up.py").write_text("from cellpipes.deeper import (\n    ONE,\n)")
    (tmp_path / "kernel.py").write_text(f'"""\n{line}\n"""{SOURCE}')

    def cache_hits(constant):
        (tmp_path / "deeper.py").write_text(f"ONE = {constant}")
        jit._source_digest.cache_clear()
        first = runpy.run_path(tmp_path / "kernel.py", run_name=__name__)["first"]
        first(np.ones(1))
        return first.stats.cache_hits.total()

    assert [cache_hits(1), cache_hits(1), cache_hits(2)] == [0, 1, 0]


def test_a_killed_process_leaves_no_code_under_the_index_of_another_version(tmp_path):
    def in_a_new_process(constant):
        (tmp_path / "kernel.py").write_text(f"ADDED = {constant}{SOURCE.rstrip()} + ADDED")
        jit._source_digest.cache_clear()
        return runpy.run_path(tmp_path / "kernel.py", run_name=__name__)["first"]

    old = in_a_new_process(1)
    assert old(np.zeros(1)) == 1
    [index] = Path(old.stats.cache_path).glob("*.nbi")
    saved = index.read_bytes()
    assert in_a_new_process(2)(np.zeros(1)) == 2
    index.write_bytes(saved)
    assert in_a_new_process(1)(np.zeros(1)) == 1
