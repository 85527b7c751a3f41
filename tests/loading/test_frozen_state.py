"""A version 1 state, as users have it on disk. It must load forever, so never edit it."""

import json

import cellpipes
from tests.loading.data import counts, order

VERSION_1 = """
{
  "format_version": 1,
  "plan_version": 1,
  "epoch": 3,
  "legs": [[2, 2], [1, 1]],
  "finished": false,
  "settings": {
    "seed": 4503599627370495,
    "block": 2,
    "window": 8
  },
  "identity": {
    "barcodes": "30 cells, 5af01629883ee89c",
    "matrix rna": "rna/X, 40 features, 5b576e899961e9c4",
    "cells": 26,
    "rows": "11418733280bd117 of 30",
    "order": "shuffle",
    "draws": 0,
    "weights": null,
    "size": 3,
    "drop_last": false,
    "min_size": 1,
    "by": null,
    "transforms": "normalize:rna:rna:10000.0 select:rna:rna:c8c657ddd3eb1ff8"
  }
}
"""


def test_a_version_1_state_continues_with_the_same_batches():
    cells = cellpipes.open({"rna": counts(30)}).subset(range(2, 28))
    with cells.shuffle().batch(3).normalize("rna").select("rna", [3, 1]).loader() as loader:
        loader.load_state_dict(json.loads(VERSION_1))
        assert order(loader) == [[25, 11, 24], [18, 27, 26], [16, 3, 5], [2, 4]]
        assert order(loader)[0] == [10, 9, 23]
