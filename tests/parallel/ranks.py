"""What each rank of `test_ranks.py` runs. It writes a report."""

import json
import os
import time

import torch
import torch.distributed as dist

import cellpipes
from cellpipes._cache.drafts import Draft
from cellpipes._parallel import ranks
from cellpipes._plan import profile
from tests.loading.processes import bytes_read
from tests.parallel import jobs


def outcome(function, over=None):
    """Return the error with which a block ends, or else None."""
    try:
        with cellpipes.parallel(over):
            function()
    except Exception as error:
        return f"{type(error).__name__}: {error} {getattr(error, '__notes__', '')} {error.__cause__}"
    return None


def share_read(function, path):
    with cellpipes.parallel():
        before = bytes_read()
        function()
        return (bytes_read() - before) / path.stat().st_size


def mismatches(files, is_last):
    cells = cellpipes.open(files / "plain.h5ad")
    other = cellpipes.open(files / "same barcodes.h5ad") if is_last else cells
    pipe = cells.batch()
    return {
        "method": lambda: cells.qc("X") if is_last else pipe.statistics("X"),
        "cells": lambda: cells.subset(range(is_last, 2000 + is_last)).qc("X"),
        "values": lambda: other.qc("X"),
        "stages": lambda: pipe.normalize("X", 1 + is_last).statistics("X"),
        "closure": lambda: pipe.densify().map(lambda b: {**b, "X": b["X"] * (1 + is_last)}).statistics("X"),
        "groups": lambda: (
            cells.assign(a=cells.obs["donor"] == 1).batch().statistics("X", by=["donor", "a"][is_last])
        ),
        "qc groups": lambda: cells.qc("X", some=f"g{1 + is_last}"),
        "flavor": lambda: cells.highly_variable("X", 9, flavor=["seurat", "cell_ranger"][is_last]),
        "one more call": lambda: is_last and cells.qc("X"),
        "one call less": lambda: is_last or cells.qc("X"),
        "folder": lambda: cells.cache(files / f"cache {is_last}"),
    }


def failures(files, is_last):
    path = files / "plain.h5ad"
    cells = cellpipes.open(path)

    def narrow_at_the_end(batch):
        return {**batch, "X": batch["X"][:, : 9 + (is_last and bool(batch["index"][0]))]}

    return {
        "in a pass": lambda: jobs.statistics_that(jobs.fail, path),
        "before a pass": lambda: jobs.fail() if is_last else cells.qc("X"),
        "after a pass": lambda: (cells.qc("X"), is_last and jobs.fail()),
        "in a merge": lambda: cells.batch(100).densify().map(narrow_at_the_end).statistics("X"),
    }


def cells_read_beside_a_failure(path, is_last):
    """The last rank fails at once, while the others are slow."""
    seen = []

    def slowly(batch):
        jobs.fail() if is_last and batch["index"][0] else time.sleep(0.1)
        seen.append(len(batch["index"]))
        return batch

    assert "a bad cell" in outcome(lambda: cellpipes.open(path).batch(10).map(slowly).statistics("X"))
    return sum(seen)


def stopped_cache(path, folder, is_last):
    add = Draft.add
    Draft.add = lambda draft, part: jobs.fail() if jobs.N_CELLS - 1 in part.slots else add(draft, part)
    cells = cellpipes.open(path)
    error = outcome(lambda: cells.cache(folder))
    Draft.add = add
    packed, pack = [], cellpipes._cache.packing.Build._pack
    cellpipes._cache.packing.Build._pack = lambda b, slots, *more: (
        packed.extend(slots) or pack(b, slots, *more)
    )
    with cellpipes.parallel():
        jobs.assert_caches(path, folder)
    return error, len(packed)


def main(folder, backend, files):
    files = folder / files
    dist.init_process_group(backend)
    rank, path = dist.get_rank(), files / "plain.h5ad"
    is_last = rank == dist.get_world_size() - 1
    profile._PART_BYTES = jobs.CACHE_PART_BYTES
    cells = cellpipes.open(path)
    with torch.inference_mode(), cellpipes.parallel():
        report = {"results": jobs.results(files), "iterated": jobs.iterated_pca(files)}
        jobs.assert_caches(path, folder / "cache")
        jobs.assert_caches(path, folder / "cache")
        cells.qc("X")
    report["read"] = [
        share_read(function, path)
        for function in (lambda: cells.batch().statistics("X"), lambda: cells.cache(folder / "new"))
    ]
    report["mismatches"] = {name: outcome(call) for name, call in mismatches(files, is_last).items()}
    report["failures"] = {name: outcome(call) for name, call in failures(files, is_last).items()}
    report["stopped cache"] = stopped_cache(path, folder / "stopped", is_last)
    ranks._ASK_SECONDS = 0
    report["read beside a failure"] = cells_read_beside_a_failure(path, is_last)

    group = dist.new_group(list(range(dist.get_world_size()))[-2:])
    report["group"] = outcome(lambda: report.update(qc=jobs.bits(cells.qc("X"))), group)
    # Outside a block nothing is collective.
    report["outside"] = jobs.bits(cells.qc("X")) if is_last else None
    (folder / f"{rank}.json").write_text(json.dumps(report))
    # With the code 0, so that the launcher does not end the other ranks.
    report["death"] = outcome(lambda: jobs.statistics_that(lambda: os._exit(0), path))
    (folder / f"{rank}.json").write_text(json.dumps(report))
