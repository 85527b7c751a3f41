"""A recipe as format_version 1 stores it. Users have such files, so never edit this one: add to it."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import cellpipes

RECIPE = """{
  "format_version": 1,
  "features": {"X": ["a", "b", "c"]},
  "labels": {"kind": ["T", "B"]},
  "numeric_columns": ["size"],
  "stages": [
    {"stage": "normalize", "key": "X", "out": "by_size", "target_sum": 2.0, "totals": "size"},
    {"stage": "binarize", "key": "X", "out": "binary"},
    {"stage": "reads_to_fragments", "key": "X", "out": "fragments"},
    {"stage": "tfidf", "key": "X", "out": "tfidf", "mean": [1.0, 2.0, 4.0], "method": "signac"},
    {"stage": "clr", "key": "X", "out": "by_cell", "mean": null},
    {"stage": "clr", "key": "X", "out": "by_feature", "mean": [0.0, 1.0, 2.0]},
    {"stage": "downsample", "key": "X", "out": "thin", "share": null, "depth": "inf"},
    {"stage": "bin", "key": "X", "out": "bins", "bins": 4},
    {"stage": "project", "key": "X", "out": "scores", "loadings": [[1.0, 0.0], [0.0, 0.6], [0.0, 0.8]],
     "mean": [2.0, 1.0, 0.0], "names": ["PC1", "PC2"]},
    {"stage": "tokenize", "key": "X", "length": 5, "scale": [1.0, 1.0, 100.0], "pad": 0,
     "vocabulary": [7, -1, 9], "cls": 1, "eos": null, "order": "rank", "values": true, "pad_value": -2.0,
     "trim": false},
    {"stage": "mask_tokens", "key": "X", "token": 3, "values": false, "share": 1.0, "keep": 0.0,
     "randomize": 0.0},
    {"stage": "normalize", "key": "X", "out": "X", "target_sum": 16.0, "totals": null},
    {"stage": "log1p", "key": "X", "out": "X"},
    {"stage": "select", "key": "X", "out": "X", "columns": [2, -1, 0], "names": ["c", "z", "a"]},
    {"stage": "scale", "key": "X", "out": "X", "mean": [1.0, "nan", 0.5], "var": [4.0, "nan", 0.01],
     "max_value": 3.0},
    {"stage": "densify", "keys": ["X"], "dtype": "float64"}
  ]
}"""


@pytest.mark.filterwarnings("ignore:The vocabulary lacks 1 of the 3")
def test_a_recipe_of_version_1_gives_the_same_batch():
    obs, var = pd.DataFrame({"kind": ["B"], "size": [4.0]}, ["cell"]), pd.DataFrame(index=list("cdab"))
    data = anndata.AnnData(scipy.sparse.csr_matrix(np.float32([[5, 9, 1, 2]])), obs, var)
    [batch] = cellpipes.open(data, obs=["kind", "size"]).batch().apply(json.loads(RECIPE))
    row = np.array([1.0, 2, 5])
    expected = {
        "kind": 1,
        "by_size": row / 2,
        "binary": [1, 1, 1],
        "fragments": [1, 1, 3],
        "tfidf": np.log1p(row / 8 * 1e4 / [1, 2, 4]),
        "by_cell": np.log1p(row / np.exp(np.log1p(row).mean())),
        "by_feature": np.log1p(row / np.exp([0, 1, 2])),
        "thin": row,
        "scores": [-1, 4.6],
        "X_tokens": [1, 3, 3, 0, 0],
        "X_labels": [-100, 7, 9, -100, -100],
        "X_values": [-2, 1, 5, -2, -2],
        "X": [(np.log(11) - 1) / 2, 0, 3],
    }
    assert batch["X"].dtype == torch.float64
    for key, values in expected.items():
        np.testing.assert_allclose(batch[key].to_dense()[0], values, rtol=1e-6, err_msg=key)
    assert batch["bins"].to_dense()[0].tolist() in ([1, b, c] for b in (1, 2) for c in (2, 3))
