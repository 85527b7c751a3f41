"""The benchmarks run against the real package. No test here looks at a timing."""

import json
import sys

import pytest
import torch

from benchmarks import gpu, results
from benchmarks.cases import CASES
from benchmarks.contenders import cellpipes as ours
from benchmarks.gpu_ways import WAYS
from benchmarks.runner import Runner
from benchmarks.targets import TARGETS
from tests.loading.processes import run

CONTENDERS = {
    f"{case.name}-{number}": each
    for case in CASES
    for number, each in enumerate(case.contenders)
    if each.module == "cellpipes" and "workers" not in each.settings[0]
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("contender", CONTENDERS.values(), ids=CONTENDERS)
def test_cellpipes_delivers_each_workload(datasets, contender):
    work, (setting,) = contender.work, contender.settings
    runner = Runner(lambda: ours.build(work, datasets, **setting), work, datasets.truth(work.dataset))
    try:
        runner.check(0)
        assert runner.entropy() > 0.8
    finally:
        runner.close()


@pytest.mark.slow
def test_memory_counts_a_forks_own_pages_and_not_inherited_ones():
    script = """
from benchmarks.processes import Remote, peak_memory
inherited = b"x" * 200_000_000
print(peak_memory(lambda: Remote(lambda: b"y" * 100_000_000), "__len__"))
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
work = Work("rna.h5ad", in_memory=True, output="prepared")
plain = Contender("scipy", "scipy", work, ({{"beforehand": False}}, {{"beforehand": True}}))
case = Case("", "", (ours(work, "broken", workers=-1), ours(work), plain))
print(json.dumps([vars(row) for row in race(case, Datasets(Path({str(datasets.folder)!r}), {tiny!r}))]))
"""
    broken, *others = json.loads(python.output("-c", script))
    assert "workers" in broken["error"]
    assert broken["speed"] is None
    assert [(row["label"], row["error"]) for row in others] == [("cellpipes", None), ("scipy", None)]
    assert all(row["entropy"] > 0.9 for row in others)


@pytest.mark.slow
def test_the_parquet_study_checks_its_batches_and_mixes_the_plates(python, tmp_path, tiny):
    pytest.importorskip("pyarrow")
    script = f"""
from pathlib import Path
from benchmarks.datasets import Datasets
from benchmarks.scale import Scale
from benchmarks.studies import parquet
print(parquet.run(Datasets(Path({str(tmp_path)!r}), {tiny!r}))[0].entropy)
"""
    assert float(python.output("-c", script).split()[-1]) >= 0.98


@pytest.mark.slow
def test_the_gpu_benchmark_runs_on_the_cpu(capsys, tmp_path):
    options = "--device cpu --cells 100 --batch-size 32 --repeats 1 --seconds 0.01 --only ^(?!annbatch)"
    gpu.main([*options.split(), "--output", str(tmp_path / "gpu.json")])
    printed = capsys.readouterr().out
    assert all(way.label in printed for way in WAYS if "annbatch" not in way.label)
    [table] = results.load(tmp_path / "gpu.json").values()
    assert table.machine.startswith("no GPU")
    assert all(table.figure(each.label, each.field) for each in TARGETS if each.study.startswith("gpu/"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_gpu_benchmark_says_when_there_is_no_gpu():
    with pytest.raises(SystemExit, match="no CUDA GPU"):
        gpu.main([])
