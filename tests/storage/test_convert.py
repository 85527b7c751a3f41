import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from cellpipes._storage import Location, convert, converting_on_disk, describe_mtx, read_mtx
from tests.storage.files import assert_reads, counts, open_matrix, write_hdf5

VALUES = counts()
TEXT = "%%MatrixMarket matrix coordinate integer general\n% é\n3 2 3\n1 1 5\n3 2 70\n3 2 1\n"


def from_bytes(folder, content, transpose=False):
    (folder / "m").write_bytes(content)
    return read_mtx(Location(folder / "m"), transpose=transpose)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        "\ufeff" + TEXT,
        TEXT + "\n \r\n\n",
        TEXT.strip(),
        TEXT.replace("70", "7e+01"),
        TEXT.replace(" ", " \t"),
    ],
)
def test_text_as_editors_save_it(tmp_path, text, pack):
    assert_reads(from_bytes(tmp_path, pack(text.encode()), True), np.array([[5, 0, 0], [0, 0, 71]]))


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (sp.coo_array(VALUES / np.float64(7)), {}),
        (sp.coo_array(VALUES), {"field": "pattern"}),
        (sp.coo_array(VALUES[:37] + VALUES[:37].T), {"symmetry": "symmetric"}),
        (sp.coo_array(VALUES[:37] - VALUES[:37].T), {"symmetry": "skew-symmetric"}),
        (sp.coo_array([[np.nan, np.inf, -np.inf]]), {}),
        (sp.coo_array((3, 4)), {}),
        (VALUES, {}),
    ],
)
def test_as_scipy_reads_it(tmp_path, values, options):
    scipy.io.mmwrite(tmp_path / "m.mtx", values, **options)
    expected = sp.coo_array(scipy.io.mmread(tmp_path / "m.mtx")).toarray()
    assert_reads(read_mtx(Location(tmp_path / "m.mtx"), transpose=False), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a Matrix Market"),
        (TEXT.replace("integer", "complex").encode(), "complex"),
        (TEXT[:-6].encode(), "truncated"),
        (TEXT[:-3].encode(), "truncated"),
        (TEXT[:-3].replace("integer", "real").encode(), "truncated"),
        (TEXT.replace("1 1 5", "1 1 5.5").encode(), "cannot be read"),
        (TEXT.replace("3 2 70", "3 2 7 0").encode(), "cannot be read"),
        (TEXT.replace("1 1 5", "0 1 5").encode(), "out of range"),
        (TEXT.replace("1 1 5", "1 3 5").encode(), "out of range"),
        (TEXT.replace("3 2 3", f"3 2 {10**15}").encode(), "absurd"),
        (TEXT.replace("3 2 3", f"{10**15} 2 3").encode(), "absurd"),
        ((TEXT + "1 1 1\n").encode(), "more than"),
        (gzip.compress(TEXT.encode())[:-12], "truncated"),
    ],
)
def test_bad_text(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"{tmp_path}/m .*{message}"):
        from_bytes(tmp_path, content)


def test_describe_mtx(tmp_path):
    (tmp_path / "m").write_bytes(gzip.compress(TEXT.encode()))
    found = describe_mtx(Location(tmp_path / "m"), transpose=True)
    assert (found.shape, found.compression, found.sample.tolist()) == ((2, 3), "gzip", [5, 70, 1])


@pytest.mark.parametrize("encoding", ["csc", "mtx"])
@pytest.mark.parametrize(("block", "band"), [(50, 1), (33, 100), (10**6, 10**6)])
def test_past_the_limit(tmp_path, monkeypatch, encoding, block, band):
    path = write_hdf5(tmp_path / "my file", VALUES, "csc")
    scipy.io.mmwrite(tmp_path / "m.mtx", sp.coo_array(VALUES))
    monkeypatch.setattr(convert, "BLOCK", block)
    monkeypatch.setattr(convert, "BAND", band)

    def load():
        return (
            open_matrix(path)
            if encoding == "csc"
            else read_mtx(Location(tmp_path / "m.mtx"), transpose=False)
        )

    assert_reads(load(), VALUES)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "1000")
    with pytest.raises(ValueError, match=f"cellpipes repack '?{tmp_path}.* DST"):
        load()
    with converting_on_disk(tmp_path):
        matrix = load()
        assert (matrix.encoding, matrix.layout.in_memory) == (encoding, False)
        assert_reads(matrix, VALUES)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.mtx", "my file"]
