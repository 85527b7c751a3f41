import pickle
import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

import cellpipes
from cellpipes._api import partners
from tests.partners.samples import dense, joined, lists, rows_of, start, treated_and_controls

KEYS = ("index", "control_index")


def test_each_cell_gets_a_control_that_agrees_with_its_matrices_and_columns(source, screen):
    treated, controls = treated_and_controls(source, matrices={"X": "X", "z": "obsm/embedding"})
    controls = controls.assign(number=np.arange(len(controls)))
    batches = list(treated.shuffle(0).batch(32).pair(controls, on=["line", "plate"]))
    for batch in batches:
        for prefix in ("", "control_"):
            index = batch[f"{prefix}index"]
            assert isinstance(batch[f"{prefix}X"], cellpipes.CSR)
            assert np.array_equal(dense(batch[f"{prefix}X"]), rows_of(screen.X, index))
            assert np.array_equal(batch[f"{prefix}z"], rows_of(screen.obsm["embedding"], index))
            assert np.array_equal(batch[f"{prefix}total"], screen.obs["total"].iloc[index])
    own, control, number = joined(batches, *KEYS, "control_number")
    obs = screen.obs
    assert sorted(own) == np.flatnonzero(obs["gene"] != "control").tolist()
    assert np.array_equal(np.flatnonzero(obs["gene"] == "control")[number], control)
    assert np.array_equal(obs[["line", "plate"]].iloc[own], obs[["line", "plate"]].iloc[control])


def test_draws_are_even_and_new_in_each_epoch_and_for_each_prefix(screen):
    treated, controls = treated_and_controls(screen)
    pipe = treated.sample(6000, seed=0).batch(500).pair(controls, on=[]).pair(controls, on=[], prefix="other")
    control, other = joined(pipe, "control_index", "other_index")
    rows, times = np.unique(control, return_counts=True)
    assert len(rows) == len(controls)
    assert scipy.stats.chisquare(times).pvalue > 0.001
    assert (control == other).mean() < 0.03
    assert (control[:500] == control[500:1000]).mean() < 0.05
    with treated.batch(64).pair(controls, on="line").loader() as loader:
        assert np.mean(joined(loader, "control_index")[0] == joined(loader, "control_index")[0]) < 0.15


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 2},
        {"threads": 1},
        pytest.param({"workers": 1, "start_method": "spawn"}, marks=pytest.mark.slow),
    ],
)
def test_workers_and_a_resume_give_the_same_partners(files, screen, options):
    def pipe(source):
        treated, controls = treated_and_controls(source)
        return treated.shuffle(0, window=64).batch_sets(2, 4, by="gene").pair(controls, on="line").densify()

    whole, state = start(pipe(screen), None)[0], start(pipe(screen), 5)[1]
    rest = start(pipe(files["gzip"]), None, state, **options)[0]
    assert lists(rest, *KEYS, "repeat", "control_X") == lists(whole[5:], *KEYS, "repeat", "control_X")


def test_a_checkpoint_notices_other_partners(screen):
    treated, controls = treated_and_controls(screen)
    pipe = treated.shuffle(0).batch(16)
    state = start(pipe.pair(controls, on="line"), 2)[1]
    renamed = screen.copy()
    renamed.obs_names = renamed.obs_names + "b"
    for other in (
        pipe,
        pipe.pair(controls.subset(slice(1, None)), on="line"),
        pipe.pair(controls, on="plate"),
        pipe.pair(controls, on="line", fixed=True),
        pipe.pair(controls.select("X", [0, 1]), on="line"),
        pipe.pair(treated_and_controls(renamed)[1], on="line"),
    ):
        with pytest.raises(ValueError, match="partners control"):
            start(other, 1, state)
    start(pickle.loads(pickle.dumps(pipe.pair(controls.cache(), on="line"))), 1, state)


def test_a_missing_control_raises_when_the_pipe_is_built(screen):
    treated, controls = treated_and_controls(screen)
    n_lost = (treated.obs["line"] == "y").sum()
    with pytest.raises(
        ValueError, match=rf"{n_lost} cells have no partner.*groups are: 'y'\. .*have: 'x'; 'z'"
    ):
        treated.batch(8).pair(controls.subset("line != 'y'"), on="line")
    with pytest.raises(ValueError, match=rf"{n_lost} cells have no partner that agrees in \['line'\]"):
        treated.batch(8).pair(controls.subset("line != 'y'"), on=["line", "plate"], fallback="line")
    with pytest.raises(ValueError, match="no partners to draw from"):
        treated.batch(8).pair(controls.subset([]), on=[])


def test_the_fallback_serves_only_the_cells_that_have_no_closer_partner(screen):
    treated, controls = treated_and_controls(screen)
    few = controls.subset("line != 'y' or plate == 0")
    pipe = treated.batch(64).pair(few, on=["line", "plate"], fallback="line")
    line, plate, their_line, their_plate = joined(pipe, "line", "plate", "control_line", "control_plate")
    assert np.array_equal(line, their_line)
    assert np.array_equal(plate != their_plate, (line == 1) & (plate == 1))
    with pytest.warns(UserWarning, match="all use the fallback"):
        treated.batch(8).pair(controls.assign(plate=7), on="plate", fallback=[])


def test_fixed_pairs_last_and_share_the_partners_out_evenly(screen):
    treated, controls = treated_and_controls(screen)

    def pairs(batches):
        return dict(zip(*joined(batches, *KEYS), strict=True))

    def pipe(seed):
        return treated.shuffle(seed).batch(16).pair(controls, on="line", fixed=True)

    with pipe(1).loader() as loader:
        first = pairs(loader)
        assert pairs(loader) == first != pairs(pipe(2))
    assert pairs(start(pipe(1), None, rank=1, world_size=2)[0]).items() < first.items()
    lines = screen.obs["line"].to_numpy()
    assert np.array_equal(lines[list(first)], lines[list(first.values())])
    uses = pd.Series(list(first.values())).value_counts()
    assert len(uses) == len(controls)
    assert uses.groupby(lines[uses.index]).agg(np.ptp).max() <= 1


def test_partners_from_another_file_are_matched_by_label(screen):
    other = screen[screen.obs["gene"] == "control"].copy()[:, np.arange(30)[::-1]].copy()
    other.obs["line"] = other.obs["line"].cat.reorder_categories(["z", "y", "x"])
    other.obs["plate"] = other.obs["plate"].astype(float)
    pipe = treated_and_controls(screen)[0].batch(64)
    with pytest.warns(UserWarning, match="other features than those of X"):
        mixed = pipe.pair(cellpipes.open(other), on=["line", "plate"])
    for batch in mixed.select("control_X", ["gene3", "gene0"]):
        own, control = screen[batch["index"].numpy()], other[batch["control_index"].numpy()]
        assert (
            own.obs[["line", "plate"]].to_numpy().tolist()
            == control.obs[["line", "plate"]].to_numpy().tolist()
        )
        assert np.array_equal(dense(batch["control_X"]), control[:, ["gene3", "gene0"]].X.toarray())
    with pytest.warns(UserWarning, match="codes in control_line stand for other labels"):
        pipe.pair(cellpipes.open(other, obs=["line"]).select("X", screen.var_names), on="line")


def test_a_missing_label_matches_only_a_missing_label(screen):
    cells = cellpipes.open(screen).assign(dose=np.where(np.arange(240) % 3, 1.5, np.nan))
    dose, theirs = joined(cells.batch(64).pair(cells, on="dose"), "dose", "control_dose")
    np.testing.assert_array_equal(dose, theirs)
    with pytest.raises(ValueError, match=r"groups are: \(missing\)"):
        cells.batch(64).pair(cells.subset("dose > 0"), on="dose")


def test_controls_come_from_a_cells_own_file(screen):
    treated, controls = treated_and_controls([screen[:100], screen[100:]], source="file")
    own, control = joined(treated.shuffle(0).batch(64).pair(controls, on=["file", "line"]), *KEYS)
    assert np.array_equal(own < 100, control < 100)


def test_compressed_partners_are_read_once_for_all_pipes(files, screen, tmp_path):
    controls = treated_and_controls(shutil.copy(files["gzip"], tmp_path))[1].assign(group=0)
    treated = treated_and_controls(screen)[0]
    pipes = [treated.batch(64).pair(controls, on="line")]
    (tmp_path / "gzip.h5ad").unlink()
    pipes.append(treated.shuffle(0).batch(8).pair(controls, on=[]))
    for batch in (batch for pipe in pipes for batch in pipe):
        assert np.array_equal(dense(batch["control_X"]), rows_of(screen.X, batch["control_index"]))


def test_partners_too_large_to_cache_unasked_are_read_in_place(files, screen, monkeypatch):
    monkeypatch.setattr(partners, "_MOST_CACHED_BYTES", 100)
    treated, controls = treated_and_controls(files["gzip"])
    with pytest.warns(UserWarning, match=r"slow to read. Call \.cache"):
        pipe = treated.shuffle(0).batch(64).pair(controls, on="line")
    for batch in pipe:
        assert np.array_equal(dense(batch["control_X"]), rows_of(screen.X, batch["control_index"]))


def test_earlier_stages_leave_the_partners_as_they_are(screen):
    treated, controls = treated_and_controls(screen)
    pipe = treated.batch(64).log1p("X").densify(dtype=torch.float64)
    batch = next(iter(pipe.pair(controls, on="line")))
    np.testing.assert_allclose(batch["X"], np.log1p(rows_of(screen.X, batch["index"])), rtol=1e-6)
    assert isinstance(batch["control_X"], cellpipes.CSR)
    assert np.array_equal(dense(batch["control_X"]), rows_of(screen.X, batch["control_index"]))
    assert "control_X" not in next(iter(pipe))


def test_a_samplers_batches_get_partners_too(screen):
    treated, controls = treated_and_controls(screen)
    batches = list(treated.batch_from([[5, 5, 1], [], [2]]).pair(controls, on="line").densify())
    assert [tuple(batch["control_X"].shape) for batch in batches] == [(3, 30), (0, 30), (1, 30)]
    assert lists(batches, "line") == lists(batches, "control_line")


def test_statistics_count_each_cell_and_each_partner_once(screen):
    treated, controls = treated_and_controls(screen)
    treated = treated.subset(slice(None, None, -1))
    pipe = treated.shuffle(0).batch(16).pair(controls, on="line").log1p("control_X", out="logged")
    is_control, values = (screen.obs["gene"] == "control").to_numpy(), screen.X.toarray()
    by_line = pipe.statistics("logged", by="line")["mean"]
    expected = np.log1p(values[is_control & (screen.obs["line"] == "y")]).mean(axis=0)
    np.testing.assert_allclose(by_line["y"], expected, rtol=1e-5)

    def check(batch):
        assert torch.equal(batch["line"], batch["control_line"])
        return batch

    for each in (pipe, pipe.map(check)):
        np.testing.assert_allclose(each.statistics("X")["mean"], values[~is_control].mean(axis=0), rtol=1e-5)
    sums = dense(next(iter(pipe.normalize("control_X", None)))["control_X"]).sum(axis=1)
    np.testing.assert_allclose(sums, np.median(values[is_control].sum(axis=1)), rtol=1e-5)
    with pytest.raises(TypeError, match="cannot each be counted once"):
        pipe.map(check).statistics("control_X")


def test_print_shows_the_partners_and_their_fused_pass(screen):
    treated, controls = treated_and_controls(screen)
    text = repr(treated.batch(8).pair(controls, on="line").log1p("control_X").densify())
    assert f"pair({len(controls)} cells, on=['line'], prefix='control')" in text
    assert "control_X: [read, log1p, densify]" in text


def test_mistakes_are_named(screen):
    treated, controls = treated_and_controls(screen)
    pipe = treated.batch(8)
    bare = cellpipes.open(anndata.AnnData(screen.X))
    for call, error, message in [
        (lambda: pipe.pair(screen, on="line"), TypeError, "as Cells"),
        (lambda: pipe.pair(controls.batch(8), on="line"), TypeError, "as Cells"),
        (lambda: pipe.pair(controls.shuffle(), on="line"), ValueError, r"remove their \.shuffle"),
        (lambda: pipe.pair(controls, on=None), TypeError, "names of obs columns"),
        (lambda: pipe.pair(bare, on="line"), KeyError, "no obs column 'line'"),
        (lambda: pipe.pair(controls, on="line", prefix=""), TypeError, "prefix must be"),
        (lambda: pipe.pair(controls, on="line").pair(controls, on="line"), ValueError, "'control_X' twice"),
        (lambda: pipe.map(dict).pair(controls, on="line"), TypeError, r"before any \.map"),
        (lambda: pipe.filter(bool).pair(controls, on="line"), TypeError, "third-party"),
        (lambda: cellpipes.indexed([1]).batch().pair(controls, on=[]), TypeError, "from cellpipes.open"),
        (lambda: treated.pair(controls, on="line"), AttributeError, "works on batches"),
        (
            lambda: pipe.pair(controls, on="line").normalize("control_X", totals="total"),
            ValueError,
            "Pass totals='control_total'",
        ),
        (
            lambda: pipe.pair(controls.assign(total=-1), on=[]).normalize(
                "control_X", totals="control_total"
            ),
            ValueError,
            "negative",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_ranks_draw_apart_and_other_ranks_resume_with_right_partners(screen):
    treated, controls = treated_and_controls(screen)
    pipe = treated.shuffle(0).batch_sets(2, 8, by="line").pair(controls, on=[])
    ranks = [start(pipe, 2, rank=rank, world_size=2) for rank in range(2)]
    assert np.equal(*(joined(batches, "control_index")[0] for batches, _ in ranks)).mean() < 0.2
    rest = [start(pipe, None, ranks[0][1], rank=rank, world_size=3) for rank in range(3)]
    assert len({len(batches) for batches, _ in rest}) == 1
    seen = [batch for batches, _ in ranks + rest for batch in batches]
    own, repeat = joined(seen, "index", "repeat")
    assert sorted(own[~repeat]) == np.flatnonzero(screen.obs["gene"] != "control").tolist()
    for batch in seen:
        assert np.array_equal(dense(batch["control_X"]), rows_of(screen.X, batch["control_index"]))
