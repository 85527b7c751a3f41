import errno
import os
import pickle
from fnmatch import fnmatchcase

import numpy as np
import pytest

import cellpipes
from cellpipes.formats import Location
from tests.formats.files import assert_reads, counts, write_hdf5, write_zarr

VALUES = counts()
pytestmark = pytest.mark.usefixtures("loopback_only", "short_pauses")


def write_rows(folder, *names):
    """Write row i of `VALUES` to the i-th name."""
    for row, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (write_zarr if name.endswith(".zarr") else write_hdf5)(folder / name, VALUES[row : row + 1])
    return folder


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")
    return folder


def test_matches_are_stacked_in_natural_order(tmp_path, publish):
    names = ["plate1.h5ad", "plate2.zarr", "plate10 é.h5ad"]
    folder = touch(write_rows(tmp_path / "atlas", *names), "README.md", "._plate1.h5ad")
    cells = cellpipes.open(f"{publish(folder)}/*plate*", source="file")
    assert [Location(label).basename for label in cells.obs["file"]] == names
    assert_reads(cells, VALUES[:3])


def test_patterns_and_names_in_one_list(tmp_path):
    write_rows(tmp_path, "z.h5ad", "a9.h5ad", "a10.h5ad", "b/c.h5ad")
    items = [tmp_path / "z.h5ad", tmp_path / "a*.h5ad", f"{tmp_path}/?/[a-c].h5ad"]
    cells = cellpipes.open(items, source={"sample": list("pqrs")})
    assert cells.obs["sample"].tolist() == list("pqrs")
    assert_reads(cells, VALUES[:4])


def test_patterns_over_folders(tmp_path, publish):
    names = ["a.h5", "s1/outs/a.h5", "s2/a.h5", "s2/outs/a.h5", "s10/outs/a.h5", "s11/b.h5", ".git/a.h5"]
    top = publish(touch(tmp_path / "t", *names))
    for pattern, expected in {
        "s*/outs/a.h5": [1, 3, 4],
        "**/a.h5": [0, 1, 2, 3, 4],
        "*/*.h5": [2, 5],
        "s[!2]/**/*.h5": [1],
        ".*/a.h5": [6],
    }.items():
        wanted = [f"{top}/{names[i]}" for i in expected]
        assert list(map(str, Location(top).glob(pattern))) == wanted
        assert list(map(str, Location(f"{top}/{pattern}").expand())) == wanted


def test_a_link_that_loops_repeats_no_file(tmp_path):
    touch(tmp_path, "a/x.h5")
    os.symlink(tmp_path, tmp_path / "a" / "up")
    assert Location(tmp_path).glob("**/*.h5") == [Location(tmp_path / "a/x.h5")]


def test_a_real_name_comes_before_a_pattern(tmp_path, publish):
    top = publish(write_rows(tmp_path / "t", "run[1]/a[1].h5ad", "run[1]/a1.h5ad", "run1/a1.h5ad"))
    assert_reads(cellpipes.open(f"{top}/run[1]/a[1].h5ad"), VALUES[:1])
    assert_reads(cellpipes.open(f"{top}/run[1]/*.h5ad"), VALUES[[1, 0]])


def test_brackets_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_rows(tmp_path / "run [1]", "a.h5ad", "what?*.h5ad"))
    assert_reads(cellpipes.open("*.h5ad"), VALUES[:2])
    assert_reads(cellpipes.open("what?*.h5ad"), VALUES[1:2])


def test_a_query_is_no_pattern_and_goes_with_each_match(tmp_path, web):
    top, query = web.url(write_rows(tmp_path / "t", "a.h5ad", "b.h5ad")), "?key=[a]*"
    assert_reads(cellpipes.open(f"{top}/a.h5ad{query}"), VALUES[:1])
    assert {path for path, _ in web.requests} == {f"/t/a.h5ad{query}"}
    assert_reads(cellpipes.open(f"{top}/*.h5ad{query}"), VALUES[:2])
    assert all(path.endswith(query) for path, _ in web.requests)


def test_no_match(tmp_path, publish):
    top = publish(touch(tmp_path / "t", "a.txt"))
    with pytest.raises(FileNotFoundError, match=rf"Nothing matches {top}/\*\.h5ad"):
        cellpipes.open([f"{top}/*.h5ad"])


PLATES = ["plate0/outs/a.h5ad", "plate1/outs/a.h5ad", "plate2/outs/a.h5ad"]
PATTERNS = ["plate*/*/*.h5ad", "plate[0-9]/outs/*.h5ad", "plate[0-9]/outs/a.h5ad", "**/*.h5ad", "*/outs"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("status", [400, 401, 403, 500])
def test_a_web_folder_that_fails(tmp_path, web, pattern, status):
    top = web.url(touch(tmp_path / "t", *PLATES))
    web.intercept = lambda request: (status,) if request.path.startswith("/t/plate1/") else None
    with pytest.raises(OSError, match=f"plate1.* answered {status}"):
        cellpipes.open(f"{top}/{pattern}")


@pytest.mark.parametrize("pattern", ["plate*/*/*.h5ad", "**/*.h5ad"])
@pytest.mark.parametrize("answer", [(404,), (200, {}, b"Sorry"), (302, {"Location": "/login/"})])
def test_a_listed_web_folder_that_gives_no_listing(tmp_path, web, pattern, answer):
    top = web.url(touch(tmp_path / "t", *PLATES))
    touch(tmp_path, "login/index.html")
    web.intercept = lambda request: answer if request.path == "/t/plate1/" else None
    with pytest.raises(OSError, match="plate1 gives no listing"):
        cellpipes.open(f"{top}/{pattern}")


def test_a_server_that_forbids_its_folders_still_serves_stores(tmp_path, web):
    path = write_zarr(tmp_path / "a[1].zarr", VALUES)
    web.intercept = lambda request: (403,) if os.path.isdir(request.translate_path(request.path)) else None
    assert_reads(cellpipes.open(f"{web.url(tmp_path)}/{path.name}"), VALUES)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_local_folder_that_is_unreadable(tmp_path, monkeypatch, pattern):
    """Modes would not stop root, so the system's refusal is simulated."""

    def refusing(call, pattern):
        def refuse(path, **options):
            if fnmatchcase(str(path), pattern):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return call(path, **options)

        return refuse

    touch(tmp_path, *PLATES)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing(os.scandir, "*/plate1*"))
        patch.setattr(os, "stat", refusing(os.stat, "*/plate1/*"))
        with pytest.raises(PermissionError, match="plate1"):
            cellpipes.open(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("link", ["plate3", "plate4/outs"])
def test_a_link_to_a_folder_that_is_gone(tmp_path, pattern, link):
    touch(tmp_path, *PLATES, "plate4/notes.txt")
    os.symlink(tmp_path / ".unmounted", tmp_path / link)
    with pytest.raises(OSError, match=f"{link} is a broken link"):
        cellpipes.open(f"{tmp_path}/{pattern}")


@pytest.mark.parametrize("folder", ["run.2", "sample.A", "run.zarr", "pbmc.rep1"])
def test_a_broken_link_is_taken_for_a_file_only_by_its_extension(tmp_path, folder):
    touch(tmp_path, "run.1/a.h5ad")
    os.symlink(tmp_path / ".unmounted", tmp_path / "reads.bam")
    assert Location(tmp_path).glob("*/*.h5ad") == [Location(tmp_path / "run.1/a.h5ad")]
    os.symlink(tmp_path / ".unmounted", tmp_path / folder)
    with pytest.raises(OSError, match=f"{folder} is a broken link"):
        Location(tmp_path).glob("*/*.h5ad")


@pytest.mark.slow
def test_folders_of_a_bucket_that_are_empty_or_forbidden(tmp_path, s3, monkeypatch):
    from moto.s3.exceptions import S3ClientError
    from moto.s3.responses import S3Response

    top = s3.upload(touch(tmp_path / "t", *PLATES))
    s3.client.put_object(Bucket="cells", Key=f"{top.removeprefix('s3://cells/')}/plate3/")
    assert list(map(str, Location(top).glob("plate*/*/*.h5ad"))) == [f"{top}/{name}" for name in PLATES]

    def list_objects(self):
        if "plate1/" in self.querystring.get("prefix", [""])[0]:
            raise S3ClientError("AccessDenied", "Access Denied")
        return allowed(self)

    allowed = S3Response.list_objects_v2
    monkeypatch.setattr(S3Response, "list_objects_v2", list_objects)
    with pytest.raises(PermissionError, match="plate1 is denied"):
        cellpipes.open(f"{top}/plate*/*/*.h5ad")


def test_a_modality_takes_one_match(tmp_path):
    write_rows(tmp_path, "a1.h5ad", "b1.h5ad", "b2.h5ad")
    batch = cellpipes.open({"rna": tmp_path / "a*"}).fetch(np.array([0]))
    np.testing.assert_array_equal(batch["rna"].to_dense(), VALUES[:1])
    with pytest.raises(ValueError, match=r"matches 2 files.*a dict for each"):
        cellpipes.open({"rna": tmp_path / "b*"})


def test_paths_with_a_protocol(tmp_path, publish):
    upath = pytest.importorskip("upath")
    top = upath.UPath(publish(write_rows(tmp_path / "t", "a.h5ad", "b.zarr")))
    assert_reads(cellpipes.open(top / "a.h5ad"), VALUES[:1])
    assert_reads(pickle.loads(pickle.dumps(cellpipes.open([top / "b.zarr", top / "*"]))), VALUES[[1, 0, 1]])
    assert_reads(cellpipes.open(upath.UPath(tmp_path / "t/a.h5ad", protocol="file")), VALUES[:1])
