from collections import Counter

import numpy as np
import pandas as pd
import pytest

from tests.catalog import samples
from tests.catalog.samples import make, multi, quietly, save

TRIALS = 120


def write_original(folder, kind):
    names = [f"cell{i}" for i in range(40)]
    rna = make(names, kind=pd.Categorical(list("BT") * 20), n=np.arange(40))
    mdata = multi(rna=rna, atac=make(names[::-2], "pq", form=np.asarray))
    if kind == "gzip":
        quietly(rna.write, folder / "a.h5ad", compression="gzip")
        return folder / "a.h5ad"
    if kind == "tenx":
        return samples.write_tenx_h5(folder / "a.h5")
    if kind.startswith("mtx"):
        return samples.write_mtx(folder / "mtx", zipped=kind == "mtx.gz")
    return save(mdata if kind == "h5mu" else rna, folder / f"a.{kind}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["h5mu", "gzip", "zarr", "tenx", "mtx", "mtx.gz"])
def test_random_damage_gives_no_crash_and_no_hang(python, tmp_path, kind):
    output = python.output("-m", "tests.catalog.damage", write_original(tmp_path, kind), TRIALS)
    outcomes = Counter(line.split(" ", 1)[1] for line in output.splitlines())
    assert set(outcomes) <= {"read", "refused"}
    assert outcomes.total() == TRIALS
    assert outcomes["refused"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mark", "damage", "message"),
    [
        (b"GCOL\1\0\0\0\0\x10\0\0\0\0\0\0", bytes(64), "the heap of strings"),
        (b"_index\0\0\x19", b"\3", "holds sequences"),
    ],
    ids=["endless loop", "segmentation fault"],
)
@pytest.mark.newest
def test_damage_that_the_hdf5_library_does_not_survive(python, tmp_path, mark, damage, message):
    path = save(make(), tmp_path / "a.h5ad")
    content = bytearray(path.read_bytes())
    at = content.index(mark) + len(mark)
    content[at : at + len(damage)] = damage
    path.write_bytes(content)
    run = python.run("-c", "import cellpipes, sys; cellpipes.open(sys.argv[1])", path)
    assert run.returncode == 1
    assert message in run.stderr
