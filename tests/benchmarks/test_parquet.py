import pytest

pytest.importorskip("pyarrow")


@pytest.mark.slow
def test_the_study_checks_its_batches_and_fills_its_table(python, tmp_path, tiny):
    script = f"""
from pathlib import Path
from benchmarks import study_tables
from benchmarks.datasets import Datasets
from benchmarks.scale import Scale
from benchmarks.studies import parquet
from benchmarks.targets import PARQUET_TARGETS
results = {{"studies": {{"parquet": parquet.shuffled(Datasets(Path({str(tmp_path)!r})), {tiny!r})}}}}
assert all(target.value(results) is not None for target in PARQUET_TARGETS)
print(study_tables.parquet_table(results))
"""
    rows = python.output("-c", script).splitlines()[2:]
    assert [row.split()[1] for row in rows] == ["50", "200"]
    assert all(float(row.split()[-2].rstrip("%")) >= 98 for row in rows)
