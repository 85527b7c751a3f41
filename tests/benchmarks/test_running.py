"""The benchmarks run against the real package. No test here looks at a timing."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import gpu
from benchmarks.cases import CASES
from benchmarks.contenders import cellpipes as ours
from benchmarks.gpu_ways import WAYS
from benchmarks.runner import Runner
from tests.loading.processes import run

WORKS = dict.fromkeys(
    each.work
    for case in CASES
    for each in case.contenders
    if each.module == "cellpipes" and ".annbatch." not in each.work.dataset
)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("work", WORKS, ids=lambda work: f"{work.dataset}-{work.output}")
def test_cellpipes_delivers_each_workload(datasets, work):
    work = replace(work, batch_size=256)
    runner = Runner(lambda: ours.build(work, datasets), work, datasets.truth(work.dataset))
    try:
        runner.check(0)
        assert runner.entropy() > 0.8
    finally:
        runner.close()


@pytest.mark.slow
def test_memory_counts_a_forks_own_pages_and_not_inherited_ones():
    script = """
from benchmarks.processes import Remote, memory_in_use
inherited = b"x" * 200_000_000
before = memory_in_use()
with Remote(lambda: b"y" * 100_000_000) as remote:
    remote.call("__len__")
    print(memory_in_use() - before)
"""
    output, _ = run([sys.executable, "-c", script])  # A fork would share its pages with the fork server.
    assert int(output) == pytest.approx(100e6, rel=0.1)


@pytest.mark.slow
def test_a_race_reports_each_contender_and_a_failure_stops_no_other(python, datasets, tiny):
    script = f"""
import json
from pathlib import Path
from benchmarks.cases import ours
from benchmarks.datasets import Datasets
from benchmarks.race import race
from benchmarks.scale import Scale
from benchmarks.work import Case, Contender, Work
work = Work("rna.h5ad", in_memory=True)
per_cell = Contender("per cell", "per_cell", work, ({{"densify": "cell"}}, {{"densify": "batch"}}))
contenders = (ours(work, "broken", window="wide"), ours(work), per_cell)
print(json.dumps(race(Case("", "", contenders), Datasets(Path({str(datasets.folder)!r})), {tiny!r})))
"""
    entries = json.loads(python.output("-c", script))
    assert list(entries["broken"]) == ["error"]
    assert len(entries["cellpipes"]["speeds"]) == len(entries["per cell"]["speeds"]) == 2
    assert (
        entries["per cell"]["setting"]
        == max(entries["per cell"]["trials"], key=lambda t: t["speed"])["setting"]
    )


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_the_cpu(capsys):
    options = "--device cpu --cells 100 --batch-size 32 --repeats 1 --seconds 0.01 --only ^(?!annbatch)"
    gpu.main(options.split())
    printed = capsys.readouterr().out
    assert all(way.label in printed for way in WAYS if "annbatch" not in way.label)
    assert "missed" not in printed


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_benchmark_says_when_there_is_no_gpu():
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([])
