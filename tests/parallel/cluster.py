"""Runs the jobs on a Dask cluster that can use no address but loopback, and prints their results."""

import functools
import json
import sys
from unittest import mock

import dask
import distributed
import pytest

import cellpipes
from cellpipes._parallel import pools
from tests.parallel import jobs


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind") and isinstance(arguments[1], tuple):
        assert arguments[1][0] == "127.0.0.1", arguments[1]


def main(files, folder):
    path, pools._READ_BYTES = files / "plain.h5ad", 1
    waiting = mock.Mock(distributed.Client, asynchronous=True)
    with pytest.raises(TypeError, match="asynchronous=False"), cellpipes.parallel(waiting):
        pass
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    distributed.utils.get_mp_context().set_forkserver_preload(["tests.parallel.cluster"])
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # For its health page, which stays.
        local_directory=folder,
        memory_limit=None,
    )
    with cluster, distributed.Client(cluster) as client, cellpipes.parallel(client):
        print(json.dumps(jobs.results(files)))
        jobs.assert_caches(path, folder / "cache")
        with pytest.raises(KeyError, match="a bad cell"):
            jobs.statistics_that(jobs.fail, path)
        pools._PIECE_BYTES = 1000  # So that the work is kept in pieces, which may die with the worker.
        after_death = jobs.statistics_that(functools.partial(jobs.die, folder / "died"), path)
    assert jobs.bits(after_death) == jobs.bits(jobs.statistics_that(int, path))


sys.addaudithook(refuse_other_hosts)
