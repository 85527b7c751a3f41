"""A Census in a bucket on loopback, and the extra's absence."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cellpipes
from cellpipes._formats.soma.store import tiledb_config

# In a process of its own: TileDB may keep the GIL from the server's threads, and reads AWS's settings once.
SCRIPT = """
import os, sys
from tests.formats.servers import refusing_other_hosts

settings, guard = dict(os.environ), refusing_other_hosts()
guard.__enter__()
os.environ.update(settings)  # The guard removes the dead proxy, which is for the native client.

import numpy as np, tiledbsoma as soma
import cellpipes
from tests.formats.experiments import DATA, MEASURED
from tests.formats.sources import assert_epoch, state_after

url, endpoint, local = sys.argv[1:]
options = {"anon": True, "endpoint_url": endpoint, "client_kwargs": {"region_name": "us-east-1"}}
config = {
    "vfs.s3.no_sign_request": "true",
    "vfs.s3.region": "us-east-1",
    "vfs.s3.scheme": "http",
    "vfs.s3.endpoint_override": endpoint.removeprefix("http://"),
    "vfs.s3.use_virtual_addressing": "false",
}
with soma.open(url, context=soma.SOMATileDBContext(tiledb_config=config)) as experiment:
    by_context = cellpipes.open(experiment)
state = state_after(cellpipes.open(local).batch(100), 1)
for cells in (cellpipes.open(url, storage_options=options), by_context):
    assert_epoch(cells.batch(100), "RNA", DATA.X)
    assert np.array_equal(cells.measured["RNA"][cells.measured_row["RNA"]], MEASURED)
    cells.batch(100).loader().load_state_dict(state)
assert_epoch(cells.batch(100), "RNA", DATA.X, workers=1, start_method="fork", timeout=60)
"""


def confined_environment(endpoint, closed_port):
    """Return settings that keep every request on loopback, since native code gets past Python's guard."""
    host = "127.0.0.1"
    dead = f"http://{host}:{closed_port}"
    proxies = {f"{scheme}_proxy": dead for scheme in ("http", "https", "all")} | {"no_proxy": host}
    return {
        # The bucket's fixture has left only dummy AWS settings.
        **{name: value for name, value in os.environ.items() if not name.startswith("TILEDB_")},
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": dead,
        "GCE_METADATA_ROOT": f"{host}:{closed_port}",
        "TILEDB_REST_SERVER_ADDRESS": dead,
        # TileDB's client for S3 has proxy settings of its own, with no exception for loopback. So its proxy
        # is the bucket's server, which answers every request itself and forwards none.
        "TILEDB_VFS_S3_PROXY_HOST": host,
        "TILEDB_VFS_S3_PROXY_PORT": endpoint.rpartition(":")[2],
        "TILEDB_VFS_S3_PROXY_SCHEME": "http",
    }


@pytest.mark.slow
def test_a_public_bucket_is_read_with_no_signature(s3, tmp_path, monkeypatch, closed_port):
    pytest.importorskip("tiledbsoma")
    from werkzeug.serving import WSGIRequestHandler

    from tests.formats.experiments import write_census

    local = write_census(tmp_path / "census")
    url = s3.upload(tmp_path / "census")
    everything = f"arn:aws:s3:::{url.removeprefix('s3://')}/*"
    allowed = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": [everything]}
    s3.client.put_bucket_policy(Bucket="cells", Policy=json.dumps({"Statement": [allowed]}))
    seen, serve = [], WSGIRequestHandler.run_wsgi
    monkeypatch.setattr(WSGIRequestHandler, "run_wsgi", lambda self: seen.append(self.headers) or serve(self))
    arguments = [f"{url}/census_data/homo_sapiens", s3.client.meta.endpoint_url, local]
    environment = confined_environment(s3.client.meta.endpoint_url, closed_port)
    try:
        root = Path(__file__).parents[2]
        subprocess.run(
            [sys.executable, "-c", SCRIPT, *arguments], check=True, timeout=250, cwd=root, env=environment
        )
        assert any("aws-sdk-cpp" in headers["User-Agent"] for headers in seen)
        assert not any("Authorization" in headers for headers in seen)
    finally:
        s3.client.delete_bucket_policy(Bucket="cells")


def test_an_option_that_tiledb_cannot_follow_is_refused():
    assert tiledb_config("s3://cells/x", {"anon": True})["vfs.s3.no_sign_request"] == "true"
    with pytest.raises(ValueError, match=r"no setting for the storage options \['profile'\]. Leave"):
        tiledb_config("s3://cells/x", {"anon": True, "profile": "lab"})


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "__group").mkdir()
    monkeypatch.setitem(sys.modules, "tiledbsoma", None)
    with pytest.raises(ImportError, match=r"TileDB-SOMA store.*pip install '\.\[soma\]'"):
        cellpipes.open(tmp_path)
