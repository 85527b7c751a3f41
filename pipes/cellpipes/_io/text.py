"""Text files as editors, spreadsheets, R and pandas save them."""

import re

from cellpipes._io.location import Location

# Tried in turn, after any byte order mark. Detectors that go by statistics misread a lone Greek letter.
_ENCODINGS = ["utf-8", "cp1252"]
# How R, pandas and Excel write a missing number. "None" is not among them: it is a usual dose or treatment.
MISSING_NUMBERS = ["NA", "NaN", "nan", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null"]
# Between semicolons, where the comma is often the decimal mark, this may be a whole number.
THOUSANDS = r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}"
# The first separator outside quotes counts: later titles may hold another, as "size, µm" does in a TSV file.
LINE_OF_FIELDS = re.compile(r'^(?:"[^"\n]*"|[^,;\t\n])*+(?P<separator>[,;\t]).*', re.MULTILINE)


def read_text(location: Location) -> str:
    """Return the text of a plain or gzipped file, however an editor or a spreadsheet encoded it."""
    from bs4 import UnicodeDammit  # Here, so that `import cellpipes` does not wait for it.

    with location.open_decompressed() as file:
        decoded = UnicodeDammit(file.read(), user_encodings=_ENCODINGS)
    return (decoded.unicode_markup or "").rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
