"""Seeded random data and runs of stages, with what plain numpy makes of them."""

from typing import NamedTuple

import anndata
import numpy as np
import pandas as pd
import scipy.sparse
import torch

import cellpipes

N_CELLS = 23
HALVES = (torch.float16, torch.bfloat16)
# Each stage's chance. The kernels are compiled anew for the second set, which is therefore used on one type.
PLAIN = {"normalize": 0.25, "log1p": 0.2, "binarize": 0.05, "select": 0.25, "densify": 0.25}
WITH_TABLES = {"normalize": 0.2, "log1p": 0.05, "binarize": 0.03, "select": 0.22, "densify": 0.1}
WITH_TABLES |= {"scale": 0.12, "tfidf": 0.12, "clr": 0.16}


class Expected(NamedTuple):
    values: np.ndarray
    dtype: torch.dtype
    is_dense: bool
    features: list[str]
    tolerance: float = 2e-5
    # After `scale`. Sums of such values cancel and their logarithms are NaN, so fewer stages may follow.
    is_centred: bool = False


def random_data(rng, dtypes=("float32", "float32", "float64", "uint16")):
    """Counts with empty cells, zeros, large values and long gaps; perhaps dense, unsorted or with repeats."""
    width = int(rng.choice([7, 300, 5000]))
    sizes = np.minimum(rng.choice([0, 1, 5, 60, 1100], N_CELLS), width)
    form = rng.choice(["sorted", "sorted", "unsorted", "repeats", "dense"])
    rows = [rng.choice(rng.choice([size, width]) or 1, size, replace=form == "repeats") for size in sizes]
    rows = [np.union1d(row[1:], [width - 1])[: len(row)] if form == "sorted" else row for row in rows]
    indices, dtype = np.concatenate(rows), rng.choice(dtypes)
    data = rng.choice([0, 1, 1, 1, 2, 3, 40, 900, 2.5], len(indices)).astype(dtype)
    indptr = np.cumsum([0, *map(len, rows)])
    matrix = scipy.sparse.csr_matrix((data, indices, indptr), shape=(N_CELLS, width))
    obs = pd.DataFrame(
        {"label": pd.Categorical(rng.choice(list("abc"), N_CELLS)), "age": rng.random(N_CELLS, np.float32)},
        index=[f"cell{i}" for i in range(N_CELLS)],
    )
    var = pd.DataFrame(index=[f"gene{i}" for i in range(width)])
    return anndata.AnnData(matrix.toarray() if form == "dense" else matrix, obs=obs, var=var)


def random_stages(rng, data, chances=PLAIN):
    """Return up to six stages as (name, arguments, options), and the matrices that they should make."""
    is_dense = isinstance(data.X, np.ndarray)
    dtype = torch.int32 if data.X.dtype == np.uint16 else getattr(torch, data.X.dtype.name)
    values = (data.X if is_dense else data.X.toarray()).astype(np.float64)
    matrices, stages = {"X": Expected(values, dtype, is_dense, list(data.var_names))}, []
    for number in range(rng.integers(1, 7)):
        name, key = rng.choice(list(chances), p=list(chances.values())), str(rng.choice(list(matrices)))
        if matrices[key].is_centred and name in ("normalize", "log1p", "tfidf", "clr"):
            name = rng.choice(["select", "scale"])
        if name == "densify":
            dtype = [torch.float32, torch.float32, torch.float32, torch.float64, *HALVES][rng.integers(6)]
            dtype = torch.float32 if dtype == torch.float64 and chances is WITH_TABLES else dtype
            keys = [key] if rng.random() < 0.5 else []
            stages.append((name, keys, {"dtype": dtype}))
            for each in keys or matrices:
                tolerance = max(matrices[each].tolerance, 0.05 * (dtype in HALVES))
                matrices[each] = matrices[each]._replace(dtype=dtype, is_dense=True, tolerance=tolerance)
            continue
        options = {"out": f"out{number}"} if rng.random() < 0.25 else {}
        if name in ("scale", "tfidf", "clr"):
            arguments, made = _apply_statistics(rng, name, matrices[key], options)
        elif name == "normalize" and chances is WITH_TABLES and rng.random() < 0.6:
            values = matrices[key].values * 0.1 / data.obs[["age"]].to_numpy(np.float64)
            arguments, made, options["totals"] = [0.1], matrices[key]._replace(values=values), "age"
        else:
            arguments, made = _apply(rng, name, matrices[key], options)
        stages.append((name, [key, *arguments], options))
        matrices[options.get("out", key)] = made
    return stages, matrices


def _apply(rng, name, matrix, options):
    values = matrix.values
    floats = matrix.dtype if matrix.dtype.is_floating_point else torch.float32
    if name == "normalize":
        target, totals = float(rng.choice([10, 1e4])), values.sum(axis=1, keepdims=True)
        return [target], matrix._replace(values=values * target / np.where(totals, totals, 1), dtype=floats)
    if name == "log1p":
        return [], matrix._replace(values=np.log1p(values), dtype=floats)
    if name == "binarize":
        return [], matrix._replace(values=(values != 0).astype(float))
    places = rng.permutation(values.shape[1])[: rng.integers(1, values.shape[1] + 1)]
    places = np.sort(places) if rng.random() < 0.5 else places
    values, features = values[:, places], [matrix.features[place] for place in places]
    if rng.random() < 0.3:
        options["missing"] = "zero"
        values, features = np.pad(values, ((0, 0), (1, 0))), [f"absent{rng.integers(10**9)}", *features]
    return [features], matrix._replace(values=values, features=features)


def _apply_statistics(rng, name, matrix, options):
    values, measured = matrix.values, np.char.startswith(matrix.features, "gene")
    mean, var = rng.uniform(0.01, 1, len(measured)), rng.uniform(1, 9, len(measured))
    table = pd.DataFrame({"mean": mean, "var": var}, matrix.features).sample(frac=1, random_state=0)
    if name == "scale":
        options["max_value"] = limit = [None, 0.3, 10][rng.integers(3)]
        values = ((values - mean) / np.sqrt(var)).clip(-(limit or np.inf), limit) * measured
        return [table], matrix._replace(values=values, is_dense=True, is_centred=True)
    if name == "tfidf":
        options["method"], totals = str(rng.choice(["muon", "signac"])), values.sum(axis=1, keepdims=True)
        tf = 1e4 * values / np.where(totals, totals, 1)
        values = np.log1p(tf) * np.log1p(1 / mean) if options["method"] == "muon" else np.log1p(tf / mean)
        return [table], matrix._replace(values=values)
    if rng.random() < 0.4:
        return [table], matrix._replace(values=np.log1p(values / np.exp(mean)))
    mean = np.log1p(values).sum(axis=1, keepdims=True) / max(measured.sum(), 1)
    return [], matrix._replace(values=np.log1p(values / np.exp(mean)))


def add_stages(pipe, stages, between=lambda pipe: pipe):
    for name, arguments, options in stages:
        pipe = between(getattr(pipe, name)(*arguments, **options))
    return pipe


def assert_batches(batches, data, matrices, order, device="cpu"):
    batches = list(batches)
    assert [batch["index"].tolist() for batch in batches] == order
    for batch, rows in zip(batches, order, strict=True):
        assert list(batch) == ["X", "label", "age", "index", *list(matrices)[1:]]
        assert all(value.device.type == device for value in batch.values())
        assert batch["label"].tolist() == data.obs["label"].cat.codes.iloc[rows].tolist()
        assert batch["age"].tolist() == data.obs["age"].iloc[rows].tolist()
        for key, expected in matrices.items():
            found = batch[key]
            assert (found.dtype, isinstance(found, cellpipes.CSR)) == (expected.dtype, not expected.is_dense)
            if not expected.is_dense:
                assert len(found.indices) == len(found.data) == found.indptr[-1]
                assert found.to_scipy().has_canonical_format
            dense = found.double().cpu().numpy() if expected.is_dense else found.to_scipy().toarray()
            # Subtracting a mean of up to 1 leaves the rounding error of a value of that size.
            least = expected.tolerance if expected.is_centred else expected.tolerance / 100
            np.testing.assert_allclose(dense, expected.values[rows], expected.tolerance, least)
