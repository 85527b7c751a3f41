from pathlib import Path

import numpy as np
import pytest

from tests.cache.samples import counts


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["a.h5ad"], "X"),
        (["a.h5ad", "b.h5ad", "--join", "inner", "--matrix", "layers/twice"], "layers/twice"),
        (["rna=a.h5ad", "atac=b.h5ad"], "rna"),
    ],
)
def test_the_printed_pipe_finds_what_was_built(run, words, key):
    first, second = counts(300), counts(300, 1, 400)
    for data, name in ((first, "a.h5ad"), (second, "b.h5ad")):
        data.layers["twice"] = 2 * data.X
        data.write_h5ad(name, compression="gzip")
    n_files = next((place for place, word in enumerate(words) if word.startswith("--")), len(words))
    out = run("cache", *words[:n_files], 'my "cache"', *words[n_files:])
    built = {path: path.stat().st_mtime_ns for path in Path('my "cache"').glob("*.packed")}
    pasted = {}
    exec(out[out.index("import cellpipes") :], pasted)
    assert {path: path.stat().st_mtime_ns for path in Path('my "cache"').glob("*.packed")} == built != {}
    expected = first.X.toarray()
    if "--join" in words:
        expected = 2 * np.vstack([expected[:, :400], second.X.toarray()])
    np.testing.assert_array_equal(pasted["batch"][key], expected[pasted["batch"]["index"]])


@pytest.mark.parametrize("last", ["b.h5ad", "b.zarr"])
def test_a_forgotten_folder_does_not_write_into_the_data(refusal, last):
    counts(5).write_h5ad("a.h5ad"), counts(5).write_h5ad("b.h5ad"), counts(5).write_zarr("b.zarr")
    assert "last argument" in refusal("cache", "a.h5ad", last)
    assert not list(Path().rglob("cellpipes*"))
