"""A recipe gives other cells what its pipe gave the first, or says why it cannot."""

import copy
import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import scipy.sparse
import torch

import cellpipes
from tests.cache.samples import assert_same_bits, counts
from tests.partners.samples import dense, make_screen, start
from tests.stages.random_pipes import WITH_TABLES, add_stages, assert_batches, random_data, random_stages

pytestmark = pytest.mark.filterwarnings("ignore:The vocabulary lacks")
GENES = ["g30", "g2", "g11", "g7"]
VOCABULARY = {f"g{i}": 5 + i // 2 for i in range(4, 60)}


def saved(pipe):
    return json.loads(json.dumps(pipe.recipe(), allow_nan=False))


def rearranged(data, seed=0):
    """The same cells, with their genes in another order, among others."""
    extra = anndata.AnnData(scipy.sparse.csr_matrix(np.ones((data.n_obs, 3), data.X.dtype)), data.obs[[]])
    extra.var_names = ["new0", "new1", "new2"]
    extra.X = extra.X.toarray() if isinstance(data.X, np.ndarray) else extra.X
    both = anndata.concat([data, extra], axis=1, merge="first")
    return both[:, np.random.default_rng(seed).permutation(both.n_vars)].copy()


def opened(data, **options):
    return cellpipes.open(data, **options).batch(64)


def projected(pipe):
    """On some of the features, and on all of them after a `scale`, which then leaves the rows sparse."""
    pipe = pipe.project("X", pipe.select("X", GENES).pca("X", 2, center=False), out="Y")
    scaled = pipe.scale("X", pipe.statistics("X"), max_value=2)
    return scaled.project("X", scaled.pca("X", 3))


# By method: calls that use all of its options.
SAVED = {
    "normalize": lambda pipe: pipe.normalize("X", None, out="Y").normalize("X", 7, totals="size"),
    "log1p": lambda pipe: pipe.log1p("X", out="Y"),
    "binarize": lambda pipe: pipe.binarize("X"),
    "reads_to_fragments": lambda pipe: pipe.reads_to_fragments("X"),
    "scale": lambda pipe: pipe.scale("X", pipe.statistics("X"), out="Y").scale(
        "X", pipe.statistics("X"), max_value=2
    ),
    "tfidf": lambda pipe: pipe.tfidf("X", pipe.statistics("X"), out="Y").tfidf(
        "X", pipe.statistics("X"), method="signac"
    ),
    "clr": lambda pipe: pipe.clr("X", out="Y").clr("X", pipe.log1p("X").statistics("X")),
    "select": lambda pipe: pipe.select("X", GENES, out="Y").select("X", [9, 3]),
    "project": projected,
    "downsample": lambda pipe: pipe.downsample("X", 0.5, out="Y").downsample("X", depth=5),
    "bin": lambda pipe: pipe.bin("X", 5),
    "tokenize": lambda pipe: (
        pipe.log1p("X", out="Y")
        .tokenize("Y", 9, order="feature", values=True, pad_value=np.nan, pad=0, trim=4)
        .tokenize("X", 12, vocabulary=VOCABULARY, scale=1.0 + np.arange(60) // 2, cls=1, eos=2)
    ),
    "mask_tokens": lambda pipe: (
        pipe.tokenize("X", 9, scale=np.arange(1.0, 61))
        .mask_tokens("X", 0.5, token=99, keep=0.2, randomize=0.3)
        .log1p("X", out="Y")
        .tokenize("Y", 9, values=True)
        .mask_tokens("Y", token=-1.5, values=True)
    ),
    "densify": lambda pipe: pipe.log1p("X", out="Y").densify("Y", dtype=torch.float16).densify(),
}
CHANGE_NO_VALUE = {
    "pin": lambda pipe: pipe.pin(),
    "to": lambda pipe: pipe.to("cpu"),
    "cache": lambda pipe: pipe.cache(),
}
REFUSED = {
    "map": (lambda pipe: pipe.map(dict), "a recipe holds no code"),
    "attach": (lambda pipe: pipe.attach("o", list(range(50))), "belong to these cells"),
    "pin": (lambda pipe: pipe.pin({list: lambda value, pin: value}), "handlers are functions"),
    "filter": (lambda pipe: pipe.filter(bool).densify(), "FilterIterDataPipe, a third-party datapipe"),
}


def test_every_stage_is_saved_or_refused():
    returns = {name: getattr(each, "__annotations__", {}) for name, each in vars(cellpipes.Batches).items()}
    stages = {name for name, own in returns.items() if own.get("return", "").startswith("Batches")}
    stages = {name for name in stages if not name.startswith("_")}
    # Partners are cells and not stages. They have their own tests below.
    known = {*SAVED, *CHANGE_NO_VALUE, *REFUSED, "pair", "neighbors", "apply"} - {"filter"}
    assert stages == known


@pytest.mark.parametrize("stage", SAVED)
def test_a_stage_is_saved_exactly(stage):
    data = counts(50, n_genes=60)
    data.obs["size"] = np.arange(50.0) + 1
    pipe = SAVED[stage](opened(data, obs=["size", "donor"]))
    recipe = saved(pipe)
    same, other = (opened(each, obs=["size", "donor"]).apply(recipe) for each in (data, rearranged(data)))
    assert start(same, 0)[1] == start(pipe, 0)[1]
    assert saved(same) == recipe
    [expected] = pipe
    for applied in (same, other):
        [found] = applied
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            assert_same_bits(found[key], value)
        assert all(applied.var[key].index.equals(var.index) for key, var in pipe.var.items())


@pytest.mark.parametrize("stage", CHANGE_NO_VALUE)
def test_where_batches_are_made_is_left_out(stage):
    pipe = opened(counts(50)).normalize("X").select("X", GENES)
    assert saved(CHANGE_NO_VALUE[stage](pipe).log1p("X")) == saved(pipe.log1p("X"))


@pytest.mark.parametrize("stage", REFUSED)
def test_code_is_refused_with_a_reason(stage):
    add, reason = REFUSED[stage]
    with pytest.raises(TypeError, match=reason):
        add(opened(counts(50))).recipe()


@pytest.mark.filterwarnings("ignore:.*filled with zeros", "ignore:.*already logged")
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sweep
def test_random_recipes_equal_numpy_on_other_genes(seed):
    rng = np.random.default_rng(seed)
    data = random_data(rng, ["float32"])
    stages, expected = random_stages(rng, data, WITH_TABLES)
    pipe = add_stages(opened(data, obs=["age", "label"]), stages)
    applied = opened(rearranged(data), obs=["age", "label"]).apply(saved(pipe.cache() if seed % 2 else pipe))
    for each in (applied, applied.cache()):
        in_order = [{key: batch[key] for key in ("X", "label", "age", "index", *expected)} for batch in each]
        assert_batches(in_order, data, expected, [list(range(data.n_obs))])


def test_other_cells_get_the_fitted_median_and_statistics():
    train, new = counts(80), counts(30, seed=1)
    logged = opened(train).normalize("X", None).log1p("X").select("X", GENES)
    [batch] = opened(rearranged(new)).apply(saved(logged.scale("X", logged.statistics("X"))))
    median = np.median(np.ravel(train.X.sum(axis=1)))
    for data in (train, new):
        sc.pp.normalize_total(data, target_sum=median)
        sc.pp.log1p(data)
    fitted, values = (data[:, GENES].X.toarray() for data in (train, new))
    np.testing.assert_allclose(batch["X"], (values - fitted.mean(0)) / fitted.std(0, ddof=1), atol=1e-5)


def test_features_that_were_selected_at_the_source_are_selected_again():
    data = counts(30)
    pipe = cellpipes.open(data).select("X", GENES).batch(64).normalize("X").densify()
    assert_same_bits(next(iter(opened(data).apply(saved(pipe))))["X"], next(iter(pipe))["X"])


def test_a_new_sample_is_counted_into_the_peaks_of_the_recipe():
    train, new = counts(5, n_genes=2), counts(5, seed=1, n_genes=3)
    train.var_names, new.var_names = (
        ["chr1:500-900", "chr1:0-100"],
        ["chr1:10-90", "chr1:450-600", "chr1:700-950"],
    )
    recipe = saved(opened({"atac": train}).densify())
    [batch] = opened({"atac": new}, peaks=recipe["features"]["atac"]).apply(recipe)
    np.testing.assert_array_equal(batch["atac"], new.X @ np.array([[0, 1], [1, 0], [1, 0]]))


def test_lacking_features_are_refused_with_their_share_or_filled():
    data = counts(30, n_genes=50)
    recipe, fewer = (
        saved(opened(data).normalize("X").select("X", GENES).densify()),
        opened(data[:, 5:].copy()),
    )
    shares = r"lacks 5 of the 50 .* \(10\.0%\), such as .*g0.* 4 that reach the batches it lacks 1 \(25\.0%\)"
    with pytest.raises(KeyError, match=f'{shares}.* Pass missing="zero"'):
        fewer.apply(recipe)
    with pytest.warns(UserWarning, match=shares):
        [batch] = fewer.apply(recipe, missing="zero")
    values = data.to_df() * (np.arange(50) >= 5)
    np.testing.assert_allclose(batch["X"], values.div(values.sum(axis=1), axis=0)[GENES] * 1e4, rtol=1e-6)


def test_unmeasured_features_are_refused_unless_the_recipes_cells_had_the_same_gaps():
    data = counts(30, n_genes=50)
    whole, fewer = data[:10].copy(), data[10:, :4:-1].copy()
    both = cellpipes.open([whole, fewer], join="outer")
    first, second = both.subset(np.arange(10)), both.subset(np.arange(10, 30))
    recipe = saved(first.batch(64).select("X", GENES).densify())
    for cells in (both, second):
        with pytest.raises(KeyError, match=r"lacks 1 of the 4 .*g2.* did not measure .*missing="):
            cells.batch(64).apply(recipe)
    with pytest.warns(UserWarning, match="lacks 1 of the 4"):
        [filled] = second.batch(64).apply(recipe, missing="zero")
    np.testing.assert_array_equal(filled["X"], data[10:].to_df()[GENES] * [1, 0, 1, 1])
    [batch] = first.batch(64).apply(recipe)
    np.testing.assert_array_equal(batch["X"], whole.to_df()[GENES])
    reordered = cellpipes.open([fewer, whole], join="outer").subset(np.arange(20))
    [batch] = reordered.batch(64).apply(saved(both.batch(64).select("X", GENES).cache().densify()))
    np.testing.assert_array_equal(batch["X"], filled["X"])


def test_features_that_no_stage_uses_may_be_absent():
    data = counts(30)
    recipe = saved(opened(data).log1p("X").select("X", GENES).normalize("X"))
    [found], [expected] = (opened(each).apply(recipe) for each in (data[:, GENES[::-1]].copy(), data))
    assert_same_bits(found["X"], expected["X"])


def test_a_matrix_that_no_stage_works_on_may_be_absent():
    rna, atac = counts(30), counts(30, seed=1, n_genes=8)
    pipe = opened({"atac": atac, "rna": rna}).normalize("rna").select("rna", GENES)
    alone = opened(rearranged(rna), matrices={"rna": "X"})
    for each in (pipe.densify(), pipe.densify("atac").densify("rna")):
        [found], [expected] = alone.apply(saved(each)), each
        assert found.keys() == {"rna", "index"}
        assert_same_bits(found["rna"], expected["rna"])
    with pytest.raises(KeyError, match="needs the matrix 'atac'"):
        alone.apply(saved(pipe.binarize("atac")))
    with pytest.raises(KeyError, match=r"needs the matrix 'rna'.*matrices=\{'rna': 'X'\}"):
        opened(rna).apply(saved(pipe))
    with pytest.raises(KeyError, match="needs the matrix 'X'"):
        alone.apply(saved(opened(rna).densify()))
    # Where it is there, a model may take it as it is stored, so it still gets the recipe's features.
    [found] = opened({"rna": rna, "atac": rearranged(atac)}).apply(saved(pipe.densify()))
    np.testing.assert_array_equal(found["atac"], atac.X.toarray())
    with pytest.raises(KeyError, match=r"(?s)lacks 4 of the 8.*not use 'atac', leave it out"):
        opened({"rna": rna, "atac": atac[:, :4].copy()}).apply(saved(pipe))


def test_cells_that_do_not_fit_are_refused():
    data = counts(10)
    data.obsm["a"], data.obsm["b"] = np.ones((10, 3)), np.ones((10, 4))
    recipe, renamed = saved(opened(data).log1p("X")), data.copy()
    renamed.var_names = "ENSG" + renamed.var_names
    with pytest.raises(KeyError, match=r"100\.0%.*named like 'ENSGg0'.*var_names"):
        opened(renamed).apply(recipe, missing="zero")
    with pytest.raises(KeyError, match=r"needs the matrix 'X', and these cells have \['rna'\]"):
        opened({"rna": data}).apply(recipe)
    with pytest.raises(ValueError, match=r"3 features of 'X', which have no names .* have 4"):
        opened(data, matrices={"X": "obsm/b"}).apply(saved(opened(data, matrices={"X": "obsm/a"})))
    with pytest.raises(TypeError, match=r"before any \.map"):
        opened(data).map(dict).apply(recipe)
    with pytest.raises(TypeError, match=r"needs cells from cellpipes\.open"):
        cellpipes.indexed(np.arange(3)).batch().apply(recipe)
    for option in ("missing", "unknown"):
        with pytest.raises(ValueError, match=f'{option} must be "error" or'):
            opened(data).apply(recipe, **{option: "ignore"})


@pytest.mark.filterwarnings("ignore:Variable names are not unique", "ignore:.*more than once")
def test_a_repeated_name_may_count_towards_a_total_but_not_be_a_feature():
    data = counts(30)
    data.var_names = ["twice", "twice", *data.var_names[2:]]
    pipe, backwards = opened(data).normalize("X"), opened(data[:, ::-1].copy())
    [found], [expected] = backwards.apply(saved(pipe.select("X", GENES))), pipe.select("X", GENES)
    assert_same_bits(found["X"], expected["X"])
    assert_same_bits(next(iter(opened(data).apply(saved(pipe))))["X"], next(iter(pipe))["X"])
    for unclear in (pipe, opened(data).select("X", [1, 2, 3]).normalize("X").select("X", [2])):
        with pytest.raises(ValueError, match="'twice' occurs more than once"):
            backwards.apply(saved(unclear))


def labelled(**columns):
    return cellpipes.open(counts(3)).assign(**columns).batch()


@pytest.mark.parametrize(
    "labels",
    [["T", "B", "NK"], [3, 1, 2], [0.3, 0.1, 0.2], pd.IntervalIndex.from_breaks(range(4))[[2, 0, 1]]],
    ids=["text", "integers", "floats", "intervals"],
)
def test_labels_get_the_codes_of_the_recipe(labels):
    recipe = saved(labelled(kind=pd.Categorical(labels)))
    [batch] = labelled(kind=pd.Categorical([labels[0], None, labels[2]])).apply(recipe)
    assert batch["kind"].tolist() == [2, -1, 1]


def test_a_new_label_is_refused_or_missing():
    recipe, new = saved(labelled(kind=["T", "B", "T"])), labelled(kind=["A", "T", "T"])
    assert recipe["labels"] == {"kind": ["B", "T"]}
    with pytest.raises(ValueError, match=r"not in its categories: 'A'.* unknown=\"missing\""):
        new.apply(recipe)
    assert next(iter(new.apply(recipe, unknown="missing")))["kind"].tolist() == [-1, 1, 1]
    assert next(iter(new))["kind"].tolist() == [0, 1, 1]
    assert "kind" not in next(iter(labelled().apply(recipe)))


def test_the_codes_of_a_recipe_are_decoded_rightly_or_refused():
    recipe, data = saved(labelled(kind=["T", "B", "NK"])), counts(3)
    data.obs["kind"] = ["T", "NK", "T"]
    cells, unlabelled = cellpipes.open(data, obs=["kind", "donor"]), cellpipes.open(data)
    own = cells.batch()
    for each in (cells, unlabelled):
        assert each.subset([0, 1]).batch().apply(recipe).labels("kind", [2, 0]).tolist() == ["T", "B"]
    for refused in (lambda: cells.labels("kind", [0]), lambda: cells.cache().categories):
        with pytest.raises(ValueError, match=r"'NK', 'T' in these cells.*pipe\.labels\('kind'"):
            refused()
    with pytest.raises(KeyError, match=r"come from a recipe.*pipe\.labels"):
        unlabelled.labels("kind", [0])
    assert own.labels("kind", next(iter(own))["kind"]).tolist() == ["T", "NK", "T"]
    assert cells.labels("donor", [2]).tolist() == [2]

    alike = cellpipes.open(data, obs="kind", categories=recipe["labels"])
    [batch] = alike.batch().apply(recipe)
    assert alike.labels("kind", batch["kind"]).tolist() == ["T", "NK", "T"]
    with pytest.raises(TypeError, match="third-party stage"):
        own.filter(bool).labels("kind", [0])


@pytest.mark.parametrize("read", [lambda cells: cells.categories, lambda cells: cells.labels("kind", [0, 1])])
def test_a_recipe_is_refused_once_other_labels_were_read_from_the_cells(read):
    recipe, data = saved(labelled(kind=["T", "B", "NK"])), counts(3)
    data.obs["kind"] = ["T", "NK", "T"]
    read(cells := cellpipes.open(data, obs="kind"))
    with pytest.raises(ValueError, match=r"'NK', 'T' in these cells.*read before \.apply.*pipe\.labels"):
        cells.subset([0, 1]).batch().apply(recipe)
    assert cells.labels("kind", cells.fetch([0, 1])["kind"]).tolist() == ["T", "NK"]

    read(alike := cellpipes.open(data, obs="kind", categories=recipe["labels"]))
    [batch] = alike.batch().apply(recipe)
    assert alike.categories["kind"][batch["kind"].tolist()].tolist() == ["T", "NK", "T"]


def test_numbers_and_labels_are_not_confused():
    with pytest.raises(TypeError, match="has 'dose' as numbers, and these cells have it as labels"):
        labelled(dose=["1", "2", "5"]).apply(saved(labelled(dose=[1.0, 2.0, 5.0])))
    [batch] = labelled(cluster=[7, 7, 5]).apply(saved(labelled(cluster=["3", "5", "7"])))
    assert batch["cluster"].tolist() == [2, 2, 1]


@pytest.mark.parametrize("prefix", ["control", "neighbor"])
def test_partners_come_before_the_recipe_and_get_its_features_and_codes(prefix):
    def with_partners(data):
        treated, controls = (data[is_control].copy() for is_control in (data.obs["gene"] == "a", slice(None)))
        pipe = opened(data if prefix == "neighbor" else treated, obs="gene")
        controls = cellpipes.open(controls, obs="gene")
        return pipe.neighbors(graph, 2) if prefix == "neighbor" else pipe.pair(controls, on=[])

    data = make_screen(60)
    graph, other = data.obsp["graph"], rearranged(data)
    other.obs["gene"] = other.obs["gene"].cat.reorder_categories(data.obs["gene"].cat.categories[::-1])
    pipe = with_partners(data).normalize(f"{prefix}_X").select(f"{prefix}_X", [4, 1]).densify()
    [found], [expected] = with_partners(other).apply(saved(pipe.cache())), pipe
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(dense(found[key]), dense(value), rtol=1e-6)
    with pytest.raises(KeyError, match=r"call \.pair\(\) or \.neighbors\(\) before"):
        opened(other).apply(saved(pipe))


def edited(recipe, path, value):
    """Return a copy with another value at this path, or with no entry there if that is `...`."""
    owner = recipe = copy.deepcopy(recipe)
    for step in path[:-1]:
        owner = owner[step]
    owner[path[-1]] = value
    if value is ...:
        del owner[path[-1]]
    return recipe


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["format_version"], 2, "from a newer cellpipes: it has format_version 2"),
        (["format_version"], "1", "malformed: it has '1' as its 'format_version'"),
        (["format_version"], 0, "malformed: there is no format_version 0"),
        (["stages"], ..., r"malformed: it lacks \['stages'\]"),
        (["labels", "donor"], [0, 0], "malformed"),
        (["features", "X"], [["g0"]], "malformed"),
        (
            ["stages", 0, "stage"],
            "write",
            "Stage 1 of the recipe is 'write', which this release does not know",
        ),
        (["stages", 0, "fn"], "print", r"malformed: stage 1, select, has the unknown entries \['fn'\]"),
        (["stages", 0, "key"], "Y", "malformed: it has no matrix 'Y'"),
        (["stages", 0, "columns"], [0, 1, 2, 500], "malformed: its columns"),
        (["stages", 0, "columns"], [0, 1, 1, -2], "malformed: its columns"),
        (["stages", 0, "columns"], [0, 1, 2, 10**30], "malformed"),
        (["stages", 1, "mean"], [1.0], "malformed: 'mean' has 1 entries for 4 features"),
        (["stages", 1, "var"], [1, 1, 1, "x"], "malformed: stage 2, scale, has"),
        (["stages", 1, "max_value"], -1, "(?s)must be a positive number.*In stage 2 of the recipe"),
        (["stages", 2, "dtype"], "load", "malformed: stage 3, densify, has 'load' as its 'dtype'"),
    ],
)
def test_a_malformed_or_newer_recipe_says_so(path, value, message):
    cells = opened(counts(20), obs="donor")
    pipe = cells.select("X", GENES)
    recipe = saved(pipe.scale("X", pipe.statistics("X")).densify())
    with pytest.raises(ValueError, match=message):
        cells.apply(edited(recipe, path, value))


def test_a_path_is_not_a_recipe():
    with pytest.raises(TypeError, match=r"not a str\. Load a saved one with json\.loads"):
        opened(counts(3)).apply("recipe.json")
