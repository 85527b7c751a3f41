"""Seeded lists of datasets whose modalities overlap, and whose obs columns differ in type."""

import numpy as np
import pandas as pd
from anndata import AnnData

WORDS = np.array(["b", "a", "é", "10", "9", ""], dtype=object)
# Each takes a number for each cell, so that modalities agree unless they are given different numbers.
KINDS = [
    lambda n: WORDS[n % 6],
    lambda n: np.where(n % 3 == 0, np.nan, WORDS[n % 5]),
    lambda n: pd.array(np.where(n % 4 == 0, None, WORDS[n % 5]), dtype="string"),
    lambda n: pd.Categorical.from_codes(n % 4 - 1, ["z", "a", "b", "unused"]),
    lambda n: n,
    lambda n: (n % 7).astype(np.uint8),
    lambda n: n % 2 == 0,
    lambda n: np.where(n % 5 == 0, np.nan, n),
    lambda n: np.full(len(n), np.nan),
    lambda n: pd.arrays.IntegerArray(n, n % 6 == 0),
]


def random_source(seed):
    random = np.random.default_rng(seed)
    usual = {name: random.integers(len(KINDS)) for name in "pqrs"}

    def modality(dataset):
        numbers = 100 * dataset + random.permutation(24)[: random.integers(10, 24)]
        columns = {
            name: KINDS[kind if random.random() < 0.8 else random.integers(len(KINDS))](
                numbers + (random.random() < 0.15) * (numbers == numbers[0])
            )
            for name, kind in usual.items()
            if random.random() < 0.8
        }
        obs = pd.DataFrame(columns, index=[f"c{number}" for number in numbers])
        return AnnData(numbers[:, None].astype(np.float32), obs=obs)

    keys = ["rna", "atac", "adt"][: random.integers(1, 4)]
    return [{key: modality(dataset) for key in keys} for dataset in range(random.integers(1, 4))]
