"""`Cells.collect(fill=)` and `Cells.to_anndata`."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes


@pytest.mark.parametrize(
    ("dtype", "fill", "expected"),
    [
        ("float32", np.nan, "float32"),
        ("float16", 1e6, "float64"),
        ("int32", -1, "int32"),
        ("int64", np.nan, "float64"),
        ("int64", 0.5, "float64"),
        ("uint8", -1, "int64"),
        ("bool", False, "bool"),
        ("bool", -1, "int64"),
        ("U1", "unknown", "U7"),
        ("int64", "unknown", "object"),
        ("U1", None, "object"),
    ],
)
def test_gaps_get_the_fill_in_a_type_that_holds_it(cells, dtype, fill, expected):
    outputs = np.array([1, 0]).astype(dtype)
    found = cells.subset([7, 3, 5]).collect([outputs], [torch.tensor([5, 7])], fill=fill)
    assert found.dtype == expected
    np.testing.assert_equal(found.tolist(), [outputs.tolist()[1], fill, outputs.tolist()[0]])


def test_a_fill_does_not_round_large_integers(cells):
    part, outputs, index = cells.subset([7, 3]), [torch.tensor([2**60 + 1])], [torch.tensor([3])]
    assert part.collect(outputs, index, fill=-1).tolist() == [-1, 2**60 + 1]
    with pytest.raises(OverflowError, match="a fill that int64 holds"):
        part.collect(outputs, index, fill=np.nan)


def test_each_key_may_have_its_own_fill_and_repeats_still_raise(cells):
    part, index = cells.subset([7, 3]), [torch.tensor([3])]
    outputs = [{"z": torch.ones(1, 2), "label": torch.tensor([4])}]
    found = part.collect(outputs, index, fill={"z": np.nan, "label": -1})
    np.testing.assert_array_equal(found["z"], [[np.nan, np.nan], [1, 1]])
    assert found["label"].tolist() == [-1, 4]
    with pytest.raises(ValueError, match="once: 1 are repeated"):
        part.collect(outputs * 2, index * 2, fill=0)
    with pytest.raises(ValueError, match="once: 1 are not among"):
        part.collect(outputs, [torch.tensor([599])], fill=0)


def test_results_are_aligned_and_copied(cells, adata):
    part, names = cells.subset([9, 2, 4]), ["cell9", "cell2", "cell4"]
    embedding = torch.arange(6.0).reshape(3, 2).requires_grad_()
    result = part.to_anndata(
        obs={"guess": torch.tensor([1, 0, 1]), "again": adata.obs["depth"][::-1]},
        obsm={
            "X_model": embedding,
            "X_half": embedding.half(),
            "frame": adata.to_df()[::-1],
            "sparse": scipy.sparse.eye(3),
        },
    )
    assert result.X is None
    assert result.obs_names.tolist() == names
    assert result.obs["guess"].tolist() == [1, 0, 1]
    assert result.obs["again"].equals(adata.obs["depth"][names])
    assert result.obs["donor"].equals(adata.obs["donor"][names])
    assert result.obsm["frame"].to_dict() == adata.to_df().loc[names].to_dict()
    assert result.obsm["X_half"].dtype == np.float32
    assert result.obsm["X_model"].tolist() == embedding.tolist()
    result.obsm["X_model"][:] = result.obs.loc["cell9", "depth"] = -1
    assert embedding.min() == 0
    assert "guess" not in part.obs
    assert part.obs["depth"].min() >= 0


def test_results_that_do_not_fit_are_refused(cells, adata):
    with pytest.raises(ValueError, match=r"obsm\['z'\] has the shape \(5, 2\), but there are 600"):
        cells.to_anndata(obsm={"z": np.ones((5, 2))})
    with pytest.raises(ValueError, match="no row for 1 cells, such as 'cell0'"):
        cells.to_anndata(obsm={"z": adata.to_df()[1:]})
    with pytest.raises(TypeError, match="obsm= takes names"):
        cells.to_anndata(obsm=np.ones((600, 2)))


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_awkward_columns_and_repeated_barcodes_are_written(tmp_path):
    columns = {
        "text": (["b", None, "a"], ["b", None, "a"]),
        "string": (pd.array(["b", None, "a"], "string"), ["b", None, "a"]),
        "mixed": ([1, "a", None], ["1", "a", None]),
        "nothing": ([None] * 3, [None] * 3),
        "flag": ([True, None, False], [True, None, False]),
        "count": (pd.array([1, None, 3]), [1, None, 3]),
        "dose": (pd.array([0.5, None, 1]), [0.5, None, 1]),
        "day": (pd.to_datetime(["2020-01-02", None, "2020-01-03"]), ["2020-01-02", None, "2020-01-03"]),
        "bin": (pd.cut([1, 3, 9], [0, 2, 4]), ["(0, 2]", "(2, 4]", None]),
    }
    obs = pd.DataFrame({name: given for name, (given, _) in columns.items()}, index=["x", "y", "x"])
    cells = cellpipes.open(anndata.AnnData(np.ones((3, 1)), obs=obs))
    with pytest.warns(UserWarning, match="now 'CD4_CD8'"):
        result = cells.to_anndata(obs={"CD4/CD8": [1, 2, 3]}, obsm={"z": pd.DataFrame(np.eye(3), obs.index)})
    result.write_h5ad(tmp_path / "result.h5ad")
    read = anndata.read_h5ad(tmp_path / "result.h5ad")
    assert read.obs_names.tolist() == ["x", "y", "x"]
    assert read.obs["CD4_CD8"].tolist() == [1, 2, 3]
    np.testing.assert_array_equal(read.obsm["z"], np.eye(3))
    for name, (_, expected) in columns.items():
        assert [None if pd.isna(value) else value for value in read.obs[name]] == expected, name


def test_names_with_slashes_stay_distinct_and_readable(tmp_path):
    cells = cellpipes.open(anndata.AnnData(np.ones((2, 2), np.float32)))
    with pytest.warns(UserWarning, match="h5ad cannot hold"):
        adata = cells.to_anndata(obs={"a/b_c": [1, 2], "a_b/c": [3, 4]}, obsm={"rna/z": np.eye(2)})
    adata.write_h5ad(tmp_path / "out.h5ad")
    read = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert read.obs.to_dict("list") == {"a_b_c": [1, 2], "a_b_c_": [3, 4]}
    np.testing.assert_array_equal(read.obsm["rna_z"], np.eye(2))
