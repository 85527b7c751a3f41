"""What a user sees of a pipe and a batch in a notebook, and what an editor knows of them."""

import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import _pytree

import cellpipes


def test_a_batch_prints_a_line_for_each_key():
    batch = cellpipes.Batch(
        X=cellpipes.CSR(torch.eye(300).to_sparse()),
        dense=torch.zeros(300, 2000, dtype=torch.bfloat16, device="meta"),
        names=np.array(["a"] * 300),
        objects=[object()] * 300,
        loss=0.5,
    )
    assert [line.split() for line in str(batch).splitlines()] == [
        ["Batch("],
        ["X:", "CSR", "(300,", "300)", "float32", "cpu"],
        ["dense:", "Tensor", "(300,", "2000)", "bfloat16", "meta"],
        ["names:", "ndarray", "(300,)", "<U1", "cpu"],
        ["objects:", "list", "(300,)"],
        ["loss:", "float", "0.5"],
        [")"],
    ]
    assert str(cellpipes.Batch()) == "Batch(\n)"


def test_a_batch_is_a_pytree_as_a_dict_is(cells):
    batch = next(iter(cells.batch(8).densify()))
    doubled = _pytree.tree_map(lambda value: value * 2, batch)
    assert type(doubled) is cellpipes.Batch
    torch.testing.assert_close(dict(doubled), _pytree.tree_map(lambda value: value * 2, dict(batch)))
    paths = [[path for path, _ in _pytree.tree_leaves_with_path(each)] for each in (batch, dict(batch))]
    assert paths[0] == paths[1]
    torch.testing.assert_close(torch.vmap(lambda cell: cell["X"].sum())(batch), batch["X"].sum(1))


def test_a_pipe_completes_to_our_stages(cells):
    pipe = cells.batch(8)
    offered = {name for name in dir(pipe) if not name.startswith("_")}
    ours = {name for name in vars(cellpipes.Batches) if not name.startswith("_")}
    assert ours | {"set_epoch", "filter"} <= offered
    assert offered - ours <= {"set_epoch", "concat", "cycle", "filter", "header", "mux"}
    assert len(list(pipe.zip(pipe.densify()))) == len(pipe)


def test_help_lists_the_options_of_a_loader(cells):
    options = list(inspect.signature(cells.batch(8).loader).parameters)
    assert options == list(inspect.signature(cellpipes.Loader).parameters)[1:]
    described = " ".join(re.findall(r"^\w[\w, ]*$", inspect.getdoc(cellpipes.Batches.loader), re.MULTILINE))
    assert set(options) <= set(re.findall(r"\w+", described))


def test_habits_from_anndata_and_pandas_get_a_hint(adata, cells):
    with pytest.raises(TypeError, match=r"cells\.subset\(function\(cells\.obs\)\)"):
        cells.subset(lambda obs: obs["ill"])
    with pytest.raises(AttributeError, match=r"len\(cells\)"):
        _ = cells.shape
    with pytest.raises(TypeError, match=r"\.densify\(\)"):
        cells.fetch([0, 1])["X"][0]
    with pytest.raises(KeyError, match=r"obs=\['donor'\]"):
        cellpipes.open(adata).categories["donor"]
    assert pickle.loads(pickle.dumps(cells.categories)).keys() == cells.categories.keys()


PROGRAM = """\
from typing import Any, assert_type

import cellpipes

train, _ = cellpipes.open("cells.h5ad").split(0.9)
pipe = train.shuffle().batch(256).log1p("X").densify().pin()
assert_type(next(iter(pipe)), cellpipes.Batch)
assert_type(next(iter(pipe.cycle().header(3).densify())), cellpipes.Batch)
assert_type(next(iter(pipe.map(len))), int)
assert_type(train.fetch([0]), cellpipes.Batch)
assert_type(next(iter(cellpipes.indexed([1]).shuffle().batch())), Any)
with pipe.loader(workers=2) as loader:
    assert_type(next(iter(loader)), cellpipes.Batch)
pipe.normalise("X")  # wrong
pipe.loader(num_workers=2)  # wrong
train.densify()  # wrong
"""


# Of other libraries, only torch's datapipes matter here. Reading them all would take half a minute.
SETTINGS = f"""\
[mypy]
mypy_path = {Path(cellpipes.__file__).parents[1]}
follow_imports = skip
[mypy-cellpipes.*,torch.utils.data.*]
follow_imports = silent
"""


@pytest.mark.slow
def test_a_type_checker_knows_batches_and_finds_misspellings(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.chdir(tmp_path)
    Path("mypy.ini").write_text(SETTINGS)
    report, _, _ = api.run(["--command", PROGRAM])
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^<string>:(\d+): error", report, re.MULTILINE))) == wrong, report
