"""Options for fsspec: they reach every request, and their secrets go nowhere else."""

import json
import os
import pickle
import traceback
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy
import torch

import cellpipes
from cellpipes._cli import main
from cellpipes.formats import Location, MatrixMarket, Parquet
from tests.formats.files import assert_reads, counts, write_hdf5, write_zarr

VALUES = counts()
SECRET, SIGNATURE = "open-sesame", "signed%2Fby-me"
OPTIONS = {"headers": {"Authorization": f"Bearer {SECRET}"}}
pytestmark = pytest.mark.usefixtures("loopback_only", "short_pauses")


@pytest.fixture
def guarded(web):
    web.intercept = lambda request: None if SECRET in request.headers.get("Authorization", "") else (401,)
    return web


@pytest.fixture
def no_keys(s3, monkeypatch):
    """Leave botocore nowhere to look: the `s3` fixture has switched off files and the instance's metadata."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("BOTO_CONFIG", os.devnull)


def test_options_reach_globs_lists_and_dicts(tmp_path, guarded):
    urls = [guarded.url(write(tmp_path / write.__name__, VALUES)) for write in (write_hdf5, write_zarr)]
    twice = np.vstack([VALUES, VALUES])
    assert_reads(cellpipes.open(guarded.url(tmp_path) + "/write_*", storage_options=OPTIONS), twice)
    assert_reads(cellpipes.open([{"rna": url} for url in urls], storage_options=OPTIONS), twice)
    with pytest.raises(PermissionError, match=f"{urls[0]} answered 401.*storage_options="):
        cellpipes.open(urls[0])


def test_options_by_protocol(tmp_path, guarded):
    path = write_hdf5(tmp_path / "x", VALUES)
    cells = cellpipes.open([guarded.url(path), path], storage_options={"s3": {"anon": True}, "http": OPTIONS})
    assert_reads(cells, np.vstack([VALUES, VALUES]))


def test_a_upath_has_options_of_its_own(tmp_path, guarded):
    upath = pytest.importorskip("upath")
    url = guarded.url(write_hdf5(tmp_path / "x", VALUES)) + "?key=a%2Fb"
    cells = cellpipes.open(upath.UPath(url, **OPTIONS), storage_options={"headers": {"Authorization": "no"}})
    assert_reads(cells, VALUES)
    assert {asked for asked, _ in guarded.requests} == {"/x?key=a%2Fb"}
    (tmp_path / "t.csv").write_text("barcode,n\n" + "".join(f"{name},1\n" for name in cells.obs.index))
    assert cells.join(upath.UPath(guarded.url(tmp_path / "t.csv"), **OPTIONS)).obs["n"].sum() == len(VALUES)


def test_options_that_do_not_fit_fail_at_once(tmp_path, web, short_pauses):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    with pytest.raises(TypeError, match="anon") as caught:
        cellpipes.open(url, storage_options={"anon": True})
    assert "suits http://" in caught.value.__notes__[-1]
    assert not short_pauses
    with pytest.raises(TypeError, match="takes a dict"):
        cellpipes.open(url, storage_options="anon")


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_options_reach_workers(tmp_path, guarded, start_method):
    values = counts((200, 50))
    urls = [
        guarded.url(write_hdf5(tmp_path / "x", values, chunks=(8,))),
        guarded.url(write_zarr(tmp_path / "z", values)),
    ]
    pipe = cellpipes.open(urls, storage_options=OPTIONS).shuffle(seed=0).batch(50).densify()
    with pipe.loader(workers=1, start_method=start_method) as loader:
        batches = list(loader)
    rows = torch.cat([batch["index"] for batch in batches])
    assert sorted(rows.tolist()) == list(range(400))
    np.testing.assert_array_equal(torch.cat([batch["X"] for batch in batches]), values[rows % 200])


def test_options_reach_the_objects_that_describe_a_format(tmp_path, guarded):
    upath, _ = pytest.importorskip("upath"), pytest.importorskip("pyarrow")
    top, genes = guarded.url(tmp_path), [f"gene{i}" for i in range(VALUES.shape[1])]
    scipy.io.mmwrite(tmp_path / "m.mtx", scipy.sparse.coo_matrix(VALUES))
    (tmp_path / "g.txt").write_text("\n".join(genes))
    (tmp_path / "c.txt").write_text("\n".join(f"cell{i}" for i in range(len(VALUES))))
    pd.DataFrame({"name": genes}).to_parquet(tmp_path / "var.parquet")
    lists = {"f": [np.flatnonzero(row) for row in VALUES], "v": [row[row != 0] for row in VALUES]}
    pd.DataFrame(lists).to_parquet(tmp_path / "part0.parquet")

    for at, options in ((f"{top}/".__add__, OPTIONS), (upath.UPath(f"{top}/", **OPTIONS).joinpath, None)):
        for source in (
            MatrixMarket(at("m.mtx"), barcodes=at("c.txt"), features=at("g.txt")),
            Parquet(at("part*.parquet"), features="f", values="v", var=at("var.parquet")),
        ):
            cells = cellpipes.open([source], storage_options=options)
            assert_reads(pickle.loads(pickle.dumps(cells)), VALUES)


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_secrets_are_not_shown_or_stored(tmp_path, guarded, write):
    url = f"{guarded.url(write(tmp_path / 'x', VALUES))}?id=1&X-Amz-Signature={SIGNATURE}"
    cells = cellpipes.open(url, storage_options=OPTIONS, source="file")
    cached = cells.cache(tmp_path / "cache")
    assert_reads(cached, VALUES)
    pipe, location = cells.shuffle().batch(8), Location(url, OPTIONS)
    with pipe.loader() as loader:
        next(iter(loader))
        shown = [cells, cached, pipe, loader, loader.state_dict()]
    shown += [location, str(location / "a"), location.storage_options]
    shown += [file.read_bytes() for file in (tmp_path / "cache").iterdir()]
    for action in (
        lambda: cellpipes.open(url, storage_options=OPTIONS, matrices="layers/absent"),
        lambda: cellpipes.open(url.replace("/x?", "/y?"), storage_options=OPTIONS),
        lambda: cellpipes.open(url.replace("/x?", "/y*?"), storage_options=OPTIONS),
    ):
        with pytest.raises((KeyError, FileNotFoundError), match=r"\?id=1&X-Amz-Signature=\*\*\*") as caught:
            action()
        shown += traceback.format_exception(caught.value)
    assert SECRET not in repr(shown)
    assert SIGNATURE not in repr(shown)
    assert (Location(location).address, dict(location.parent.storage_options)) == (url, OPTIONS)


def test_a_password_in_a_url_is_sent_and_not_shown(tmp_path, web):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    cells = cellpipes.open(url.replace("//", f"//me:{SECRET}@"))
    assert_reads(cells, VALUES)
    assert {headers["Authorization"] for headers in web.headers} == {"Basic bWU6b3Blbi1zZXNhbWU="}
    with pytest.raises(KeyError, match=r"//me:\*\*\*@") as caught:
        cellpipes.open(url.replace("//", f"//me:{SECRET}@"), obs="absent")
    assert SECRET not in str(caught.value)


def test_source_labels_hide_secrets_and_stay_distinct(tmp_path, web):
    plain = web.url(write_hdf5(tmp_path / "x", VALUES))
    urls = [f"{plain}?sig={SIGNATURE}{n}" for n in (1, 2)] + [f"{plain}?plate={n}" for n in (1, 2)]
    urls += [plain.replace("//", f"//me:{SECRET}{n}@") for n in (1, 2)]
    cells = cellpipes.open(urls, source="file")
    labels = list(cells.categories["file"])
    assert len(set(labels)) == len(urls)
    cells.subset([0]).to_anndata().write_h5ad(tmp_path / "out.h5ad")
    paired = cellpipes.open({"a": urls[0], "b": urls[4]}, source="file")
    shown = repr([labels, list(paired.categories["file"]), (tmp_path / "out.h5ad").read_bytes()])
    assert SECRET not in shown
    assert SIGNATURE not in shown
    assert list(cellpipes.open(urls[2:4], source="file").categories["file"]) == urls[2:4]


def test_a_table_may_name_files_by_their_signed_urls(tmp_path, web):
    url = f"{web.url(write_hdf5(tmp_path / 'x', VALUES))}?sig={SIGNATURE}"
    cells = cellpipes.open([url, url + "2"], source="file")
    joined = cells.join(pd.DataFrame({"file": [url + "2", url], "age": [2, 1]}), on="file")
    assert joined.obs["age"].tolist() == [1] * len(VALUES) + [2] * len(VALUES)


@pytest.mark.parametrize(
    ("pattern", "secret"),
    [
        ("https://me:{}@127.0.0.1/a", "it's a/b"),
        ("https://me:{}@127.0.0.1/a", "p@ss"),
        ("ftp://me@lab.org:{}@127.0.0.1/a", "sesame"),
        ("https://{}@127.0.0.1/a", "sesame"),
        ("https://{}:x@127.0.0.1/a", "0a1b2c3d4e5f6a7b8c9d0e1f"),
        ("https://127.0.0.1/a?password={}", "abc"),
        ("https://127.0.0.1/a?n=1&Token={}&m=2", "it's sesame"),
        ("https://127.0.0.1/a?s={}", "0a1b2c3d4e5f6a7b8c9d0e1f"),
        ("https://127.0.0.1/a?{}==", "0a1b2c3d4e5f6a7b8c9d0e1f"),
        ("https://127.0.0.1/a#access_token={}", "sesame"),
        ("https://127.0.0.1/a?e={}", "Xk3fQ9ab"),
        ("https://127.0.0.1/a?n=1&t={}", "7f3a9c21"),
        ("https://127.0.0.1/s/{}/download", "Xk3fQ9abT7mzLw2"),
        ("https://127.0.0.1/s/{}", "x7k2m9qpl4r8tvb"),
        ("https://127.0.0.1/exp=1~hmac={}/a.h5ad?n=1", "0a1b2c3d4e5f6a7b8c9d0e1f"),
        ("az://box/a?sv=2024&sig={}", "sesame"),
    ],
)
def test_the_places_of_secrets_in_a_url(pattern, secret):
    url = pattern.format(secret)
    location = Location(url)
    assert location.address == url
    assert "***" in location.name
    assert secret[-4:] not in repr([location, location.name, location.basename, location / "b"])
    assert Location(location.name).name == location.name


@pytest.mark.parametrize(
    "url",
    [
        "https://127.0.0.1:8080/R&D_key=plate01/a@b.h5ad?file=GSM1234567_filtered_matrix.h5&barcode=ACGTACGT",
        "https://127.0.0.1/Plate1DonorAReplicate2/a?set=pbmc1000k&acc=GSE123456&format=ZipArchive",
        "https://127.0.0.1/patient01timepoint2/HumanPBMC10kMultiome/GSM1234567donor1/a?sample=donor1rep2",
        "https://127.0.0.1/Sample1rep2lane3/20240115run1lane2/Covid19patient12/pbmc10kMultiome/a.h5ad",
        f"https://127.0.0.1/lab/resolve/{'0a1b' * 10}/0a1b2c3d4e5f6a7b8c9d0e1f.h5ad",
        "https://127.0.0.1/9f1c3a7e-52bd-4e08-a6f3-1d2c7b9e4a50/a.h5ad",
        "s3://bucket/0a1b2c3d4e5f6a7b8c9d0e1f/a.h5ad",
        "abfs://box@account/a.h5ad",
        "hf://datasets/lab/atlas@main/a:b.h5ad",
    ],
)
def test_a_url_with_no_secret_is_its_own_name(url):
    assert Location(url).name == url


def test_keys_in_paths_are_hidden_and_leave_the_order_of_a_glob_alone(tmp_path, web):
    keys = [f"{letter}k3fQ9abT7mzLw2" for letter in "abcd"]
    for number, key in enumerate(keys, 1):
        (tmp_path / key).mkdir()
        write_hdf5(tmp_path / key / "a.h5ad", VALUES * number)
    cells = cellpipes.open(f"{web.url(tmp_path)}/*/a.h5ad", source="file")
    assert_reads(cells, np.vstack([VALUES * number for number in range(1, 5)]))
    with pytest.raises(KeyError, match=r"/\*\*\*\w+/a.h5ad") as caught:
        cellpipes.open(web.url(tmp_path / keys[0] / "a.h5ad"), obs="absent")
    assert "k3fQ9" not in repr([list(cells.categories["file"]), cells, caught.value])


def test_no_secret_is_shown_by_a_description_of_a_format_or_a_url_made_a_path():
    url = f"https://me:{SECRET}@127.0.0.1/a.mtx?sig={SIGNATURE}"
    with pytest.raises(FileNotFoundError) as caught:
        cellpipes.open(Path(url))
    shown = repr(
        [str(caught.value), MatrixMarket(url, barcodes=url), Parquet(url, features="f", values="v", var=url)]
    )
    assert SECRET not in shown
    assert SIGNATURE not in shown


def test_an_answer_that_is_not_http_shows_no_secret_in_any_chained_error(tmp_path, web):
    web.intercept = lambda request: request.wfile.write(b"nonsense\r\n\r\n") and (200,)
    url = f"{web.url(tmp_path / 'x')}?sig={SIGNATURE}".replace("//", f"//me:{SECRET}@")
    with pytest.raises(ConnectionError) as caught:
        cellpipes.open(url)
    error, shown = caught.value, ""
    while error:
        shown += f"{error} {error!r} {getattr(error, '__notes__', '')}"
        error = error.__cause__ or error.__context__
    for secret in (SECRET, SIGNATURE, web.headers[0]["Authorization"].split()[1]):
        assert secret not in shown


def test_links_that_differ_only_in_a_secret_share_no_cache(tmp_path, web):
    paths = [write_hdf5(tmp_path / f"first{n}", VALUES * n) for n in (1, 2)]
    tags = {"ETag": "same", "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    web.intercept = lambda request: (200, tags, (tmp_path / request.path.partition("=")[2]).read_bytes())
    for n, path in enumerate(paths, 1):
        assert_reads(
            cellpipes.open(f"{web.url(tmp_path / 'get')}?key={path.name}").cache(tmp_path / "c"), VALUES * n
        )


def test_a_checkpoint_resumes_from_a_link_that_was_signed_again(tmp_path, web):
    url = web.url(write_hdf5(tmp_path / "x", VALUES))
    old, new = (
        cellpipes.open(f"{url}?sig={SIGNATURE}{n}", source="file").shuffle(0).batch(8) for n in (1, 2)
    )
    with old.loader() as loader, new.loader() as resumed:
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        assert [batch["index"].tolist() for batch in resumed] == [
            batch["index"].tolist() for batch in batches
        ]


def test_commands_print_no_signature(tmp_path, web, capsys):
    url = f"{web.url(write_hdf5(tmp_path / 'x', VALUES))}?token={SIGNATURE}"
    for words in (["inspect", url], ["inspect", url, "--json"], ["cache", f"rna={url}", str(tmp_path / "c")]):
        assert main(words) == 0
        printed = "".join(capsys.readouterr())
        assert "/x?token=***" in printed
        assert SIGNATURE not in printed
    assert main(["cache", f"rna={url}", url, str(tmp_path / "c")]) == 1
    with pytest.raises(SystemExit):
        main(["inspect", url, f"--unknown={url}"])
    errors = capsys.readouterr().err
    assert errors.count("/x?token=***") == 2
    assert SIGNATURE not in errors


def test_inspect_measures_a_signed_link(tmp_path, web, capsys):
    web.intercept = lambda request: None if request.path.endswith(SIGNATURE) else (403,)
    url = f"{web.url(write_hdf5(tmp_path / 'x', VALUES))}?token={SIGNATURE}"
    assert main(["inspect", url, "--qc", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["qc"]["X"]["total_counts"]["max"] == VALUES.sum(1).max()


def test_a_secret_that_a_driver_quotes_is_hidden(monkeypatch):
    import fsspec

    class Careless(fsspec.AbstractFileSystem):
        def __init__(self, token, fails_early=False, **options):
            super().__init__(**options)
            self.token = token
            if fails_early:
                self.info("")

        def info(self, path):
            try:
                raise KeyError(self.token)
            except KeyError as error:
                raise ValueError(f"bad token {self.token!r}") from error

    fsspec.register_implementation("careless", Careless, clobber=True)
    for fails_early in (False, True):
        with pytest.raises(ValueError, match=r"bad token '\*\*\*'") as caught:
            cellpipes.open("careless://a/x", storage_options={"token": SECRET, "fails_early": fails_early})
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_commands_flag(tmp_path, guarded, capsys):
    (tmp_path / "in").mkdir()
    for number in (10, 9):
        write_hdf5(tmp_path / f"in/{number}.h5ad", VALUES * number)
    folder, flag = guarded.url(tmp_path / "in"), ["--storage-options", json.dumps(OPTIONS)]
    assert main(["inspect", f"{folder}/9.h5ad", *flag]) == 0
    assert main(["repack", f"{folder}/*.h5ad", str(tmp_path / "all.h5ad"), *flag]) == 0
    assert main(["inspect", f"{folder}/9.h5ad"]) == 1
    with pytest.raises(SystemExit):
        main(["inspect", folder, "--storage-options", f"token={SECRET}"])
    printed, errors = capsys.readouterr()
    assert "storage_options={'headers': {'Authorization': '***'}}" in printed
    assert "give them in --storage-options" in errors
    assert SECRET not in printed + errors
    assert_reads(cellpipes.open(tmp_path / "all.h5ad"), np.vstack([VALUES * 9, VALUES * 10]))


def test_repack_does_not_replace_a_match_of_its_pattern(tmp_path, capsys):
    paths = [write_hdf5(tmp_path / name, VALUES) for name in ("a.h5ad", "b.h5ad")]
    assert main(["repack", f"{tmp_path}/*.h5ad", str(paths[1]), "--overwrite"]) == 1
    assert "is a source" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.usefixtures("no_keys")
def test_a_public_bucket(tmp_path, s3, capsys, short_pauses):
    path = write_hdf5(tmp_path / "x", VALUES)
    url, private = s3.upload(path, ACL="public-read"), s3.upload(path)
    with pytest.raises(PermissionError, match=f'credentials for {url} .*storage_options={{"anon": True}}'):
        cellpipes.open(url)
    assert main(["inspect", url]) == 1
    assert """--storage-options '{"anon": true}'""" in capsys.readouterr().err
    s3.proxy.heads.clear()
    assert_reads(cellpipes.open(url, storage_options={"anon": True}), VALUES)
    assert s3.proxy.heads
    assert not any(b"authorization" in head.lower() for head in s3.proxy.heads)
    with pytest.raises(PermissionError, match=f"{private} is denied.*requester_pays"):
        assert_reads(cellpipes.open(private, storage_options={"anon": True}), VALUES)
    assert not short_pauses


@pytest.mark.slow
@pytest.mark.usefixtures("no_keys")
def test_a_bucket_whose_requester_pays(tmp_path, s3):
    write_hdf5(tmp_path / "a", VALUES), write_zarr(tmp_path / "b", VALUES, chunks=(500,))
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": s3.endpoint, "requester_pays": True}
    pattern = s3.upload(tmp_path) + "/*"
    s3.proxy.heads.clear()
    assert_reads(cellpipes.open(pattern, storage_options=options), np.vstack([VALUES, VALUES]))
    assert s3.proxy.heads
    assert all(b"x-amz-request-payer: requester" in head.lower() for head in s3.proxy.heads)


@pytest.mark.slow
def test_a_bucket_behind_a_proxy(tmp_path, s3, closed_port, monkeypatch):
    url = s3.upload(write_hdf5(tmp_path / "x", VALUES))
    monkeypatch.setenv("http_proxy", s3.endpoint)
    monkeypatch.setenv("no_proxy", "")
    assert_reads(
        cellpipes.open(url, storage_options={"endpoint_url": f"http://127.0.0.1:{closed_port}"}), VALUES
    )
