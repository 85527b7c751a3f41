import gzip
import io

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import cellpipes
from tests.formats.files import (
    assert_reads,
    counts,
    write_hdf5,
    write_mtx,
)

VALUES = counts()
TEXT = "%%MatrixMarket matrix coordinate integer general\n% é\n3 2 3\n1 1 5\n3 2 70\n3 2 1\n"


def from_bytes(folder, content, shape=(2, 3)):
    return cellpipes.open(write_mtx(folder, content, shape))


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
    assert_reads(from_bytes(tmp_path, pack(text.encode())), np.array([[5, 0, 0], [0, 0, 71]]))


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
    scipy.io.mmwrite(tmp_path / "matrix.mtx", values, **options)
    expected = sp.coo_array(scipy.io.mmread(tmp_path / "matrix.mtx")).toarray().T
    source = write_mtx(tmp_path, (tmp_path / "matrix.mtx").read_bytes(), expected.shape)
    if options.get("symmetry") == "skew-symmetric":  # Unlike a symmetric one, it differs from its transpose.
        with pytest.raises(ValueError, match="is square"):
            cellpipes.open(source)
        source = cellpipes.formats.MatrixMarket(tmp_path / "matrix.mtx", rows="features")
    assert_reads(cellpipes.open(source), expected)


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
    with pytest.raises(ValueError, match=f"{tmp_path}/matrix.mtx .*{message}"):
        from_bytes(tmp_path, content)


@pytest.mark.parametrize("encoding", ["csc", "mtx"])
def test_past_the_limit(tmp_path, monkeypatch, encoding):
    if encoding == "csc":
        path = write_hdf5(tmp_path / "my file", VALUES, "csc")
    else:
        text = io.BytesIO()
        scipy.io.mmwrite(text, sp.coo_array(VALUES.T))
        path = write_mtx(tmp_path, text.getvalue(), VALUES.shape)
    assert_reads(cellpipes.open(path), VALUES)
    monkeypatch.setenv("CELLPIPES_CONVERT_LIMIT", "1000")
    with pytest.raises(ValueError, match=f"cellpipes repack '?{tmp_path}.* DST"):
        cellpipes.open(path)
