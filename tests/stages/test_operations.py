"""Every instruction and operation runs on every back end, and gives what numpy gives."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import cellpipes
from cellpipes._rowpass.instructions import KINDS
from cellpipes._rowpass.operations import Densify, Operation
from cellpipes._torch.nodes import flatten

# The rows are sorted, empty, unsorted, and then have a repeated column.
ENTRIES = [[(0, 1), (2, 4), (3, 9)], [], [(3, 2), (1, 7)], [(1, 3), (0, 2), (1, 5)], [(2, -0.5), (2, 3.5)]]
TOTALS = np.float64([[4], [1], [0], [20], [2]])
MEANS = np.float64([0.5, 1, 2, 0.25])
TABLE = pd.DataFrame({"mean": MEANS, "var": 4.0}, list("0123"))


def shares(x):
    return 1e4 * x / x.sum(axis=1, keepdims=True).clip(min=1e-9)


# An elementwise instruction needs only its line here.
ELEMENTWISE = {
    "log1p": np.log1p,
    "binarize": lambda x: 1.0 * (x != 0),
    "reads_to_fragments": lambda x: np.ceil(x / 2),
}
CASES = {
    name: (lambda pipe, name=name: getattr(pipe, name)("X"), reference)
    for name, reference in ELEMENTWISE.items()
} | {
    "normalize": (lambda pipe: pipe.normalize("X"), shares),
    "dense normalize": (lambda pipe: pipe.densify().normalize("X"), shares),
    "totals": (
        lambda pipe: pipe.normalize("X", 8, totals="t"),
        lambda x: 8 * x / np.where(TOTALS, TOTALS, 8),
    ),
    "select": (lambda pipe: pipe.select("X", [2, 1]), lambda x: x[:, [2, 1]]),
    "tfidf": (lambda pipe: pipe.tfidf("X", TABLE), lambda x: np.log1p(shares(x)) * np.log1p(1 / MEANS)),
    "clr": (lambda pipe: pipe.clr("X"), lambda x: np.log1p(x / np.exp(np.log1p(x).mean(axis=1))[:, None])),
    "scale": (lambda pipe: pipe.scale("X", TABLE, max_value=3), lambda x: ((x - MEANS) / 2).clip(-3, 3)),
}


def matrix_of(rows):
    columns, values = zip(*(entry for row in rows for entry in row), strict=True)
    indptr = np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csr_matrix((np.float32(values), columns, indptr), shape=(len(rows), 4))


def cells_of(matrix):
    return cellpipes.open(anndata.AnnData(matrix)).assign(t=TOTALS[:, 0])


def assert_case(case, start):
    """Run it alone, and before a sum, which needs repeats to have been added up by then."""
    build, reference = CASES[case]
    pipe, expected = build(start), reference(matrix_of(ENTRIES).toarray().astype(np.float64))
    runs = [(pipe, expected), (pipe.densify(), expected)]
    if (expected >= 0).all():
        runs.append((pipe.normalize("X").densify(), shares(expected)))
    for stages, values in runs:
        with stages.loader(threads=1) as loader:
            found = [batch["X"].to_dense().cpu() for batch in loader]
        np.testing.assert_allclose(np.concatenate(found), values, rtol=1e-5, atol=1e-6)


def test_the_cases_use_every_instruction_and_operation():
    seen, codes = set(), set()
    for build, _ in CASES.values():
        pipe, is_dense = build(cells_of(matrix_of(ENTRIES)).batch()), False
        for stage in flatten(pipe)[1]:
            for operation in getattr(stage, "operations", None) or [Densify(stage.dtype)]:
                seen.add(type(operation))
                codes.update(each.code for each in operation.instructions(4, is_dense))
                is_dense |= isinstance(operation, Densify)
    assert seen == set(Operation.__subclasses__())
    assert codes == set(range(len(KINDS)))


@pytest.mark.parametrize("case", CASES)
def test_on_the_host_and_in_torch_operations(case, device):
    sparse, dense = cells_of(matrix_of(ENTRIES)), cells_of(matrix_of(ENTRIES).toarray())
    # In batches of one, a row with repeats cannot have the others mended along with it.
    for start in (
        sparse.batch(1),
        sparse.cache().batch(),
        dense.batch(),
        sparse.batch().to(device).map(dict),
    ):
        assert_case(case, start)


@pytest.mark.parametrize("case", CASES)
def test_from_packed_rows(case, packed_device):
    assert_case(case, cells_of(matrix_of(ENTRIES)).batch().to(packed_device))
