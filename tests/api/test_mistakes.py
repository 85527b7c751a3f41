"""Mistakes that name their remedy, and the right calls beside them, which stay silent."""

import difflib

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
import zarr

import cellpipes
from tests.caps import run_within_caps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_table_of_other_labels_is_not_taken_for_names(adata, cells):
    mine = adata.obs[["ill"]].assign(ill=~adata.obs["ill"])
    for call in (
        lambda: cells.split(0.5, stratify=mine),
        lambda: cells.sample(balance=mine),
        lambda: cells.batch(by=mine),
        lambda: cells.batch(by=adata.obs["donor"]),
        lambda: cellpipes.open(adata, obs={"ill": mine["ill"]}),
    ):
        with pytest.raises(TypeError, match=r"cells\.assign\("):
            call()
    assert cells.assign(**mine[["ill"]]).fetch([0, 1, 2])["ill"].tolist() == mine["ill"].tolist()[:3]
    for options in ({"matrices": mine}, {"obs": "ill", "categories": {"ill": mine}, "unknown": "missing"}):
        with pytest.raises(TypeError, match="not a DataFrame"):
            cellpipes.open(adata, **options)


def test_open_takes_no_table_for_obs(adata):
    for table in (adata.obs[["ill"]], adata.obs[["ill"]].rename(columns={"ill": "new"})):
        with pytest.raises(TypeError, match=r"not a DataFrame.*cells\.join\(table\)"):
            cellpipes.open(adata, obs=table)


def test_groups_are_named_and_not_given_as_a_table(cells):
    with pytest.raises(TypeError, match="by a column's name"):
        cells.split(0.5, by=cells.obs[["donor"]])


def test_shuffle_is_no_switch(cells):
    for switch in (False, True, np.True_):
        with pytest.raises(TypeError, match="always shuffles"):
            cells.shuffle(switch)


def set_one(cells):
    cells.obs.loc["cell0", "label"] = "B" if cells.obs.loc["cell0", "label"] != "B" else "T"


@pytest.mark.parametrize(
    "edit",
    [
        set_one,
        lambda cells: cells.obs.drop(index="cell0", inplace=True),
        lambda cells: setattr(cells, "obs", pd.DataFrame()),
    ],
)
def test_an_edit_of_obs_is_not_passed_over(cells, edit):
    edit(cells)
    for call in (
        cells.batch,
        cells.shuffle,
        cells.sample,
        lambda: cells.subset("ill"),
        lambda: cells.split(0.5),
    ):
        with pytest.raises(ValueError, match=r"cells\.assign\("):
            call()
    del cells.obs
    assert len(cells.batch(300)) == 2


def test_a_new_column_of_obs_warns(cells):
    cells.obs["new"] = 1
    with pytest.warns(UserWarning, match=r"cells\.assign\(") as caught:
        cells.batch()
    assert caught[0].filename == __file__


def test_the_remedy_for_an_edit_keeps_the_codes(cells):
    cells.obs["label"] = "T"
    assert cells.assign(**cells.obs[["label"]]).fetch([0, 1])["label"].tolist() == [2, 2]


ABSURD = {
    "draws": lambda cells: cells.sample(10**10),
    "weights": lambda cells: cells.sample(weights=range(10**9)),
    "a batch of draws": lambda cells: cells.sample(10**9).batch(10**9),
    "a batch": lambda cells: cells.batch(10**30),
    "a block": lambda cells: cells.shuffle(block=10**30),
    "a set": lambda cells: cells.batch_sets(4, 10**9, by="donor"),
    "sets": lambda cells: cells.batch_sets(10**9, 4, by="donor"),
    "parts": lambda cells: cells.split([1e-6] * 10**6),
    "a range of parts": lambda cells: cells.split(range(10**9)),
    "subset": lambda cells: cells.subset(range(10**9)),
    "fetch": lambda cells: cells.fetch(range(10**30)),
    "assign": lambda cells: cells.assign(n=range(10**9)),
    "labels": lambda cells: cells.labels("label", range(10**9)),
    "positions": lambda cells: cells.positions(range(10**9)),
}


@pytest.mark.parametrize("call", ABSURD.values(), ids=ABSURD)
def test_an_absurd_size_is_refused_at_once(cells, call):
    def work():
        with pytest.raises((ValueError, IndexError), match=r"limit|64 bits|600 cells|distinct values"):
            call(cells)

    run_within_caps(work)


def test_large_sizes_that_are_real_are_taken(cells):
    def work():
        assert len(cells.sample(10**9, seed=0).batch(1000)) == 10**6
        assert len(cells.subset(slice(10**30))) == 600
        assert len(cells.shuffle(0, block=10**13, window=10**15).batch(10**12)) == 1

    run_within_caps(work)
    (batch,) = cells.shuffle(0, block=10**13, window=10**15).batch(10**12)
    assert sorted(batch["index"].tolist()) == list(range(600))


def test_a_window_that_no_memory_holds_is_refused(tmp_path):
    array = zarr.create_array(tmp_path / "x", shape=(10**5, 10**6), chunks=(10, 1000), dtype="f4")
    cells = cellpipes.open(anndata.AnnData(array), missing_chunks="fill")
    with pytest.raises(ValueError, match="the limit is 256 GiB"):
        cells.shuffle(0, window=10**15)


def test_an_edit_that_is_assigned_reaches_the_batches(adata, cells):
    assert len(cells.obs) == len(cells.shuffle())
    cells.obs["new"] = np.arange(600)
    assert next(iter(cells.assign(new=cells.obs["new"]).batch(3)))["new"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("label == 'nk'", "is 'nk'.*include .'NK'"),
        ("label != 'Tcell'", "is 'Tcell'"),
        ("`cell type` in ['B', 'NKK'] & ill", "is 'NKK'"),
        ("ill & ('NKK' == label) | (depth > 3)", "is 'NKK'"),
        ("label.isin(@wanted)", "is 'b'"),
        ("donor == 3", "is 3"),
        ("ill == 'True'", "is 'True'"),
        ("text not in ('d1', 'd99')", "is 'd99'"),
    ],
)
def test_a_label_that_no_cell_has_warns(adata, query, words):
    adata.obs["text"] = adata.obs["donor"].astype(object)
    wanted = np.array(["T", "b"])  # noqa: F841
    with pytest.warns(UserWarning, match=words) as caught:
        cellpipes.open(adata, obs={"label": "cell type"}).subset(query)
    assert caught[0].filename == __file__


def test_an_absent_label_is_compared_with_few_others(monkeypatch):
    compared = []
    monkeypatch.setattr(difflib, "get_close_matches", lambda _, labels: compared.extend(labels))
    cells = cellpipes.indexed(range(5000)).assign(name=[f"n{row}" for row in range(5000)])
    with pytest.warns(UserWarning, match="is 'absent'"):
        assert len(cells.subset("name in ['n4999', 'absent']")) == 1
    assert 0 < len(compared) <= 1000


def test_labels_that_only_a_subset_lacks_and_numbers_do_not_warn(adata):
    adata.obs["text"] = adata.obs["donor"].astype(object)
    ill = cellpipes.open(adata).subset("ill")
    for query in ("donor == 'd1'", "text == 'd1'", "depth == 1000", "donor == text & text.str.contains('&')"):
        assert len(ill.subset(query)) == 0


def test_an_epoch_with_no_steps_warns(cells):
    with pytest.warns(UserWarning, match="no cells"):
        cells.subset("depth < 0").batch()
    with pytest.warns(UserWarning, match="drops all 600 cells"):
        cells.batch(601, drop_last=True)
    with pytest.warns(UserWarning, match="no steps on 2 ranks"):
        assert not list(cells.batch(600, drop_last=True).loader(rank=0, world_size=2))


def test_groups_that_drop_last_drops_whole_are_named(cells):
    with pytest.warns(UserWarning, match="drops 1 of the 3 groups whole.*'B'"):
        pipe = cells.shuffle(0).batch(90, by="label", drop_last=True)
    assert {int(batch["label"][0]) for batch in pipe} == {1, 2}
    pipe = cells.sample(balance="label", seed=0).batch(90, by="label", drop_last=True)
    assert {int(batch["label"][0]) for batch in pipe} == {0, 1, 2}
    with pytest.raises(ValueError, match="group 'B'") as error:
        len(cells.batch(100, by="label", min_size=90))
    assert "drop_last" not in str(error.value)


@pytest.mark.parametrize(
    ("slip", "kind", "words"),
    [
        (lambda cells: torch.nn.Linear(20, 1)(cells.fetch([0])["X"]), TypeError, r"\.densify\(\)"),
        (lambda cells: torch.nn.LayerNorm(20)(cells.fetch([0])["X"]), TypeError, r"\.densify\(\)"),
        (lambda cells: torch.cat([cells.fetch([0])["X"]]), TypeError, r"\.densify\(\)"),
        (lambda cells: torch.nn.BatchNorm1d(20)(cells.fetch([0])["X"]), AttributeError, r"\.densify\(\)"),
        (lambda cells: cells.fetch([0])["X"].float(), AttributeError, r"no \.float.*\.to_dense\(\)"),
        (lambda cells: cells.var.index, AttributeError, r"\.var\['X'\]\.index"),
        (lambda cells: cells.batch().measured.shape, AttributeError, r"\.measured\['X'\]\.shape"),
        (lambda cells: cells.batch().normalize(["X", "Y"]), TypeError, "once for each"),
        (lambda cells: cells.batch().normalize("X", "Y"), TypeError, "once for each"),
        (lambda cells: cells.batch().log1p(["X"]), TypeError, "once for each"),
        (lambda cells: cells.select(["X"], [0]), TypeError, "once for each"),
        (lambda cells: cells.fetch([0])["donor"], KeyError, r"obs=\[.*donor"),
        (lambda cells: cells.fetch([0])[0], KeyError, "index its values"),
        (lambda cells: cells.batch().loader(num_workers=2), TypeError, "Write workers="),
        (lambda cells: cellpipes.ReadingService(num_workers=2), TypeError, "Write workers="),
        (lambda cells: cellpipes.Loader(cells, batch_size=2), TypeError, r"cells\.batch\("),
        (lambda cells: cells.batch(batch_size=2), TypeError, r"cells\.batch\("),
        (lambda cells: cells.batch(2, shuffle=True), TypeError, r"cells\.shuffle\(\)"),
        (lambda cells: cellpipes.open("a.h5ad", layer="counts"), TypeError, "matrices="),
        (lambda cells: cells.batch().normalize("X", layer="counts"), TypeError, "matrices="),
    ],
)
def test_a_slip_names_its_remedy(cells, slip, kind, words):
    with pytest.raises(kind, match=words):
        slip(cells)
