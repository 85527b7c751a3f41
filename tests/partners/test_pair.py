import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import torch

import cellpipes
from tests.partners.samples import SLOW, dense, joined, lists, rows_of, start, treated_and_controls

KEYS = ("index", "control_index")
may_be_slow = pytest.mark.filterwarnings(f"ignore:.*{SLOW}")


@may_be_slow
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


@may_be_slow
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


@pytest.fixture
def other(screen):
    """The controls as another file has them: with one gene more, and genes and labels in other orders."""
    controls = screen[screen.obs["gene"] == "control"]
    values = np.hstack([controls.X.toarray(), np.full((len(controls), 1), 9, np.float32)])
    other = anndata.AnnData(scipy.sparse.csr_matrix(values), controls.obs.copy())
    other.var_names = [*screen.var_names, "extra"]
    other = other[:, np.random.default_rng(0).permutation(31)].copy()
    other.layers["dense"] = other.X.toarray() + 1
    other.obs["line"] = other.obs["line"].cat.reorder_categories(["z", "y", "x"])
    other.obs["plate"] = other.obs["plate"].astype(float)
    return other


def assert_has_features(pipe, other, names):
    assert pipe.var["control_X"].index.tolist() == list(names)
    for batch in pipe:
        expected = rows_of(other[:, list(names)].X, batch["control_index"])
        assert np.array_equal(dense(batch["control_X"]), expected)


@pytest.mark.parametrize("is_cached", [False, True])
def test_partners_from_another_file_get_the_cells_features_in_every_matrix(screen, other, is_cached):
    data, matrices = screen.copy(), {"X": "X", "dense": "layers/dense"}
    data.layers["dense"] = data.X.toarray()
    controls = cellpipes.open(other, matrices=matrices)
    pipe = cellpipes.open(data, matrices=matrices).batch(64)
    pipe = pipe.pair(controls.cache() if is_cached else controls, on=["line", "plate"])
    assert_has_features(pipe, other, screen.var_names)
    for batch in pipe.normalize("control_X", 1).densify():
        own, control = screen[batch["index"].numpy()], other[batch["control_index"].numpy(), screen.var_names]
        assert np.array_equal(own.obs[["line", "plate"]], control.obs[["line", "plate"]])
        assert np.array_equal(batch["control_dense"], control.layers["dense"])
        values = control.X.toarray()
        np.testing.assert_allclose(batch["control_X"], values / values.sum(1, keepdims=True).clip(1), 1e-5)


def test_partners_follow_a_select_on_the_cells_or_one_that_they_share_with_the_pipe(screen, other):
    cells, controls, genes = cellpipes.open(screen), cellpipes.open(other), ["gene7", "gene2", "gene25"]
    narrowed = cells.batch(64).select("X", genes)
    assert_has_features(cells.select("X", genes).batch(64).pair(controls, on=[]), other, genes)
    assert_has_features(narrowed.pair(controls, on=[]), other, screen.var_names)
    assert_has_features(narrowed.pair(controls.select("X", genes[::-1]), on=[]), other, genes)
    assert_has_features(narrowed.pair(cells.select("X", genes[::-1]), on=[]), screen, genes)
    # Within one source, each side keeps a width that was chosen for it.
    assert_has_features(cells.batch(64).pair(cells.select("X", genes), on=[]), screen, genes)
    assert_has_features(cells.select("X", genes).batch(64).pair(cells, on=[]), screen, screen.var_names)


def test_features_that_the_partners_lack_are_refused_and_both_remedies_work(screen, other):
    few = other[:, other.var_names != "gene3"].copy()
    cells, controls = cellpipes.open(screen), cellpipes.open(few)
    with pytest.raises(ValueError, match=r"lack 1 of the cells' 30 features of 'X', such as 'gene3'"):
        cells.batch(64).pair(controls, on=[])
    shared = cells.select("X", cells.var["X"].index.isin(controls.var["X"].index))
    assert_has_features(shared.batch(64).pair(controls, on=[]), few, screen.var_names.drop("gene3"))
    with pytest.warns(UserWarning, match="filled with zeros"):
        filled = controls.select("X", cells.var["X"].index, missing="zero")
    pipe = cells.batch(64).pair(filled, on=[])
    assert np.array_equal(pipe.measured["control_X"][0], screen.var_names != "gene3")


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_features_with_no_names_or_repeated_ones_are_not_guessed(screen, other):
    matrices = {"z": "obsm/embedding"}
    pipe = cellpipes.open(screen, matrices=matrices).batch(8)
    other.obsm["embedding"] = np.ones((len(other), 5), np.float32)
    with pytest.raises(ValueError, match="do not both have names"):
        pipe.pair(cellpipes.open(other, matrices=matrices), on=[])
    other.obsm["embedding"] = np.ones((len(other), 4), np.float32)
    assert next(iter(pipe.pair(cellpipes.open(other, matrices=matrices), on=[])))["control_z"].eq(1).all()
    other.var_names = other.var_names.str.replace("extra", "gene3")
    with pytest.raises(ValueError, match="'gene3' of 'X' repeat"):
        cellpipes.open(screen).batch(8).pair(cellpipes.open(other), on=[])


def test_a_label_has_one_code_for_the_cells_and_all_their_partners(screen, other):
    treated = screen[screen.obs["gene"] != "control"].copy()
    other.obs["gene"] = pd.Categorical(np.resize(["none", "b", None], len(other)), ["none", "b"])
    second = other.copy()
    second.obs["gene"] = np.resize(["mock", "none"], len(other))
    cells, first, more = (cellpipes.open(each, obs=["line", "gene"]) for each in (treated, other, second))
    pipe = cells.batch(64).pair(first.subset(slice(5, None)), on="line").pair(more, on=[], prefix="more")
    assert np.array_equal(*joined(pipe, "line", "control_line"))
    for prefix, data in (("", treated), ("control_", other), ("more_", second)):
        codes, index = joined(pipe, f"{prefix}gene", f"{prefix}index")
        expected = pd.Categorical(data.obs["gene"].astype(object), ["a", "b", "c", "none", "mock"]).codes
        assert np.array_equal(codes, expected[index])


def test_statistics_of_matched_partners_are_those_of_their_own_file(screen, other):
    cells, controls = (cellpipes.open(each, obs=["line"]) for each in (screen, other))
    pipe, expected = cells.batch(64).pair(controls, on="line"), other[:, screen.var_names].to_df()
    np.testing.assert_allclose(pipe.statistics("control_X")["mean"], expected.mean(), 1e-5)
    for line, means in expected.groupby(other.obs["line"], observed=True).mean().iterrows():
        found = pipe.statistics("control_X", by="line").loc[line]
        np.testing.assert_allclose(found["mean"], means, 1e-5)


def test_matching_features_leaves_a_checkpoints_identity_as_it_was():
    """The stored text is from version 0.1.0, which drew the same partners and did not match them."""
    obs = pd.DataFrame({"line": pd.Categorical(list("ab") * 20)}, index=[f"c{i}" for i in range(40)])
    data = anndata.AnnData(scipy.sparse.eye(40, 6, format="csr", dtype="f4"), obs)
    cells, controls = (cellpipes.open(each, obs=["line"]) for each in (data, data[:, ::-1].copy()))
    with cells.batch(16).pair(controls, on="line").loader() as loader:
        assert loader.state_dict()["identity"]["partners control"] == (
            "40 cells, 75dfef344fdac0e1; pools b6855daaa2149eaa bdeaa17672bf4f32 24efada6a78b6699"
        )


def test_codes_are_never_paired_with_plain_numbers(screen):
    coded = cellpipes.open(screen, obs=["plate"], categories={"plate": [1, 0]})
    plain = cellpipes.open(screen, obs=["plate"])
    for cells, partners in ((coded, plain), (plain, coded)):
        with pytest.raises(ValueError, match="'plate' holds codes of labels"):
            cells.batch(8).pair(partners, on=[])


def test_a_dose_is_one_label_in_float32_and_float64(screen):
    doses, cells = np.resize([0.1, 0.3, 5], 240), cellpipes.open(screen)
    pipe = cells.assign(dose=doses).batch(64)
    pipe = pipe.pair(cells.assign(dose=doses.astype(np.float32)), on="dose", fallback=[])
    own, control = joined(pipe, *KEYS)
    assert np.array_equal(doses[own], doses[control])


@pytest.mark.parametrize("label", [1.5, "high"])
def test_a_missing_label_matches_nothing(screen, label):
    has_label = np.arange(240) % 3 > 0
    cells = cellpipes.open(screen).assign(dose=[label if each else None for each in has_label])
    with pytest.raises(ValueError, match=r"80 cells have no partner.*cells\.obs\[\['dose'\]\]\.notna"):
        cells.batch(64).pair(cells, on=["line", "dose"])
    labelled = cells.subset(cells.obs[["dose"]].notna().all(axis=1))
    assert has_label[joined(labelled.batch(64).pair(cells, on="dose"), "control_index")[0]].all()
    own, control = joined(cells.batch(64).pair(cells, on="dose", fallback="line"), *KEYS)
    assert has_label[control[has_label[own]]].all()
    assert has_label[control[~has_label[own]]].any()


def test_controls_come_from_a_cells_own_file(screen):
    treated, controls = treated_and_controls([screen[:100], screen[100:]], source="file")
    own, control = joined(treated.shuffle(0).batch(64).pair(controls, on=["file", "line"]), *KEYS)
    assert np.array_equal(own < 100, control < 100)


@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_compressed_partners_stay_in_their_file_until_they_are_cached(screen, tmp_path, layout):
    data = screen.copy()
    data.X = data.X.toarray() if layout == "dense" else data.X.asformat(layout)
    data.write_h5ad(tmp_path / "controls.h5ad", compression="gzip")
    controls = treated_and_controls(tmp_path / "controls.h5ad")[1]
    batches = treated_and_controls(screen)[0].shuffle(0).batch(64)
    cached = batches.pair(controls.cache(), on="line")
    in_place, unread = batches.pair(controls, on="line"), batches.pair(controls, on="plate")
    assert "partners cached in memory" in repr(cached)
    assert "cached" not in repr(in_place)
    assert lists(in_place.cache(), *KEYS) == lists(batches.pair(controls.cache(), on="line"), *KEYS)
    with pytest.warns(UserWarning, match=rf"{SLOW}\. End the pipe with \.cache\(\)"):
        assert lists(in_place, *KEYS) == lists(cached, *KEYS)
    assert_has_features(in_place, screen, screen.var_names)
    (tmp_path / "controls.h5ad").write_bytes(b"")
    assert_has_features(cached, screen, screen.var_names)
    with pytest.raises(OSError, match=r"controls\.h5ad"), pytest.warns(UserWarning, match=SLOW):
        list(unread)


def test_partners_in_many_csc_files_are_read_in_place(screen, tmp_path):
    paths = [tmp_path / f"{part}.h5ad" for part in range(40)]
    for path, rows in zip(paths, np.split(np.arange(240), 40), strict=True):
        anndata.AnnData(screen.X[rows].tocsc(), screen.obs.iloc[rows], screen.var).write_h5ad(path)
    pipe = cellpipes.open(screen).batch(64).pair(cellpipes.open(paths), on="line")
    with pytest.warns(UserWarning, match=SLOW):
        assert_has_features(pipe, screen, screen.var_names)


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
