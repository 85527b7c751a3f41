"""The requests and time to open a long list of files in a bucket that answers late."""

import time
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import cellpipes
from benchmarks.datasets import Datasets
from benchmarks.processes import in_fresh_process
from benchmarks.results import Row
from benchmarks.studies.many_files import generate
from benchmarks.studies.remote import serving
from benchmarks.study import Study


def run(data: Datasets) -> list[Row]:
    folder = generate(data)["gzip"]
    with serving(folder) as (address, requests):
        return in_fresh_process(partial(_open, folder, address, requests))


def _open(folder: Path, address: str, requests: "Synchronized[int]") -> list[Row]:
    # Neither imports nor the loading of kernels is timed.
    import gcsfs  # noqa: F401

    cellpipes.open(sorted(folder.iterdir())[:40], obs="cell_type")
    options = {"endpoint_url": address, "token": "anon", "project": "dummy"}
    began = time.perf_counter()
    cellpipes.open("gs://atlas/*.h5ad", obs="cell_type", source="file", storage_options=options)
    return [Row("To open", seconds=time.perf_counter() - began, requests=requests.value)]


STUDY = Study(
    "remote-list",
    "Opening 1,000 h5ad files in a bucket, at 30 ms a request",
    "The figure is one timing of a `gs://` glob with one label, for simulated gzip files in the layout of "
    "scBaseCount. A loopback server stands in for Google, and answers each request after 30 ms.",
    run,
    generate,
)
