"""The cost of Python on the GPU path, beside that of an earlier commit. It needs Triton and git."""

import statistics
import sys
from contextlib import ExitStack
from functools import partial
from unittest import mock

from benchmarks.datasets import ROOT, Datasets
from benchmarks.processes import Remote
from benchmarks.results import Row
from benchmarks.stubbed_gpu import StubbedGpu
from benchmarks.study import Study


def run(data: Datasets) -> list[Row]:
    sources = {"": ROOT / "pipes", ", launched for each batch": data.earlier_source()}
    with ExitStack() as stack:
        trees = {}
        for suffix, source in sources.items():
            make = partial(StubbedGpu, source, data.path("rna.h5ad"), data.scale.narrow_genes)
            with mock.patch.object(sys, "path", [str(source), *sys.path]):  # A spawned process takes it over.
                trees[suffix] = stack.enter_context(Remote(make, "spawn"))
        turns = [(name, suffix) for name in ("dense", "prepared", "mapped") for suffix in trees]
        rounds = [
            {(name, suffix): trees[suffix].call("microseconds", name) for name, suffix in turns}
            for _ in range(3 * data.scale.max_repeats + 1)
        ]
        found = {turn: statistics.median(each[turn] for each in rounds[1:]) for turn in turns}
        rows = []
        for suffix, tree in trees.items():
            rows += [
                Row(f"Dense{suffix}", microseconds=found["dense", suffix]),
                Row(f"Prepared{suffix}", microseconds=found["prepared", suffix]),
                Row(
                    f"Added by `.map`{suffix}",
                    microseconds=found["mapped", suffix] - found["prepared", suffix],
                ),
                Row(f"Tokens{suffix}", operations=tree.call("token_operations")),
            ]
    return rows


STUDY = Study(
    "launches",
    "Python's cost on the GPU path",
    "No GPU takes part. Cells are cached on the CPU as if it were the device, and Triton's launcher runs up "
    "to its driver, which drops the launch. The times are the training thread's, for shuffled batches of 256 "
    "out of 150,000 cells with the RNA's genes and one label. They leave out CUDA's own calls. The `.map` "
    "does nothing. The RNA cells go through `bin`, `tokenize` and `mask_tokens` on the `meta` device, and "
    "that count includes decoding their rows. Rows that are launched for each batch are of an earlier "
    "release.",
    run,
    lambda data: (data.path("rna.h5ad"), data.earlier_source()),
)
