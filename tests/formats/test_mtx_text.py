"""Matrix Market text and name lists that a fast or a guessing reader would get wrong."""

import numpy as np
import pytest

import cellpipes
from tests.formats.files import assert_reads, write_mtx


def open_text(folder, field, last_line):
    """Open one cell with two features, of which the first is 5."""
    text = f"%%MatrixMarket matrix coordinate {field} general\n2 1 2\n1 1 5\n{last_line}"
    return cellpipes.open(write_mtx(folder, text.encode(), (1, 2)))


@pytest.mark.parametrize(
    ("field", "last_line", "value"),
    [
        ("integer", "2 1 7e+01\n", 70),
        ("integer", "2 1 -7\n", -7),
        ("integer", "2 1 7 ", 7),
        ("integer", f"2 1 {2**53 + 1}\n", 2**53 + 1),
        ("integer", "% comment\n2 1 7\n", 7),
        ("real", "2 1.0 7\n", 7),
        ("real", "2e+00 1 +7\n", 7),
        ("real", "2 1 -1.25e-01\n", -0.125),
        ("double", "2 1 0.5\n", 0.5),
    ],
)
def test_numbers_however_they_are_spelled(tmp_path, field, last_line, value):
    assert_reads(open_text(tmp_path, field, last_line), np.array([[5, value]]))


@pytest.mark.parametrize("field", ["integer", "real"])
@pytest.mark.parametrize(
    "last_line",
    [
        "2 1 3,5\n",
        "2 1 3x\n",
        "2 1 3e\n",
        "2 1 3-5\n",
        "2 1.5\n",
        "2  1\n",
        "2 1 \n",
        "2 1 3\0\0\n",
        "2 1 3\n1",
    ],
)
def test_a_damaged_line_is_refused(tmp_path, field, last_line):
    with pytest.raises(ValueError, match=r"matrix\.mtx is truncated or corrupt: an entry cannot be read"):
        open_text(tmp_path, field, last_line)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *(("IFN-\N{GREEK SMALL LETTER GAMMA}", each) for each in ("utf-8", "utf-8-sig", "utf-16")),
        *(("Müller\N{EN DASH}1", each) for each in ("utf-8", "cp1252")),
    ],
)
def test_a_lone_name_that_is_not_ascii(tmp_path, name, encoding):
    open_text(tmp_path, "integer", "2 1 7\n")
    (tmp_path / "barcodes.tsv").write_text(f"{name}\n", encoding)
    assert list(cellpipes.open(tmp_path).obs.index) == [name]
