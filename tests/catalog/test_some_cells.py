"""A subset reads only its own rows of obs, and must get what the whole table has for them."""

import hashlib

import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData, read_h5ad

import cellpipes
from tests.catalog.random_tables import random_source
from tests.catalog.test_long_tables import NAMES, N, state_of


@pytest.mark.parametrize("seed", range(12))
def test_a_subset_has_the_values_types_and_categories_of_the_whole(seed):
    cells = cellpipes.open(random_source(seed), source="file")
    for rows in ([], [len(cells) - 1], np.random.default_rng(seed).integers(len(cells), size=9)):
        pd.testing.assert_frame_equal(cells.subset(rows).obs, cells.obs.iloc[rows])


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    """A file with a label that only the last slice has, and that sorts first."""
    n = np.arange(N)
    columns = {
        "text": np.array(["b", "é", "a"], dtype=object)[n % 2 + (n == N - 1)],
        "label": pd.Categorical.from_codes(n % 3 - 1, ["z", "y", "unused"]),
        "count": pd.arrays.IntegerArray(n, n == N - 2),
        "share": n / N,
    }
    obs = pd.DataFrame(columns, index=NAMES).astype({"text": object})
    obs.index = obs.index.astype(object)
    path = tmp_path_factory.mktemp("long") / "a.h5ad"
    AnnData(n[:, None].astype(np.float32), obs=obs).write_h5ad(path, convert_strings_to_categoricals=False)
    return path


def test_rows_on_both_sides_of_a_slices_edge_are_anndatas(long_file):
    rows = [N - 1, 0, 65_535, 65_536, N - 2, 65_535]
    found, expected = cellpipes.open(long_file).subset(rows).obs, read_h5ad(long_file).obs.iloc[rows]
    assert found.index.tolist() == expected.index.tolist()
    assert found.pop("text").tolist() == expected.pop("text").tolist()
    pd.testing.assert_frame_equal(found.reset_index(drop=True), expected.reset_index(drop=True))


def test_strings_get_sorted_codes_whichever_slice_has_them_first(long_file):
    cells = cellpipes.open(long_file, obs=["text"])
    assert cells.categories["text"].tolist() == ["a", "b", "é"]
    (batch,) = cells.subset([0, 1, N - 1]).batch(3)
    assert batch["text"].tolist() == [1, 2, 0]
    assert cells.subset("text == 'a'").obs.index.tolist() == NAMES[-1:]


def test_strings_have_pandas_own_type_which_is_arrows_from_version_3(long_file):
    obs = cellpipes.open(long_file).obs
    assert obs.index.dtype == obs["text"].dtype == pd.Index(["text"]).dtype


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_shuffled_modalities_are_paired_as_in_mudata():
    """Some barcodes are prefixes of others, and there are more in all than the first table has room for."""
    random = np.random.default_rng(0)
    names = np.array(["", "é\0", *(f"c{i}" for i in range(3000))], dtype=object)
    orders = {key: np.append([1, 0], 2 + random.permutation(3000)[:900]) for key in "abcd"}
    modalities = {
        key: AnnData(
            1.0 + order[:, None], obs=pd.DataFrame(index=names[order]), var=pd.DataFrame(index=[key])
        )
        for key, order in orders.items()
    }
    expected = mudata.MuData(modalities)
    cells = cellpipes.open(modalities)
    barcodes = expected.obs_names.tolist()
    assert cells.obs.index.tolist() == barcodes
    digest = hashlib.sha256("".join(f"{name}\0" for name in barcodes).encode()).hexdigest()[:16]
    assert f"{len(barcodes)} cells, {digest}" in state_of(cells)
    (batch,) = cells.batch(len(cells))
    for key, adata in modalities.items():
        np.testing.assert_array_equal(batch[key], adata.to_df().reindex(barcodes, fill_value=0))
