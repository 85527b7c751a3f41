"""Kernels that several processes compile into one cache at the same time."""

import runpy
from pathlib import Path

import numpy as np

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


def test_a_change_to_any_shared_kernel_compiles_its_callers_again(tmp_path, monkeypatch):
    (tmp_path / "kernel.py").write_text(SOURCE)

    def cache_hits():
        first = runpy.run_path(tmp_path / "kernel.py", run_name=__name__)["first"]
        first(np.ones(1))
        return first.stats.cache_hits.total()

    assert [cache_hits(), cache_hits()] == [0, 1]
    monkeypatch.setattr(jit, "_SHARED_SOURCES", (*jit._SHARED_SOURCES[1:], 0))
    assert cache_hits() == 0
