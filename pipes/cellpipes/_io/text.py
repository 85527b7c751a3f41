"""Text files as editors, spreadsheets, R and pandas save them."""

import json
import re
from contextlib import suppress

from cellpipes._io.location import Location

# How R, pandas and Excel write a missing number. "None" is not among them: it is a usual dose or treatment.
MISSING_NUMBERS = ["NA", "NaN", "nan", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null"]
# Between semicolons, where the comma is often the decimal mark, this may be a whole number.
THOUSANDS = r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}"
# The first separator outside quotes counts: later titles may hold another, as "size, µm" does in a TSV file.
LINE_OF_FIELDS = re.compile(r'^(?:"[^"\n]*"|[^,;\t\n])*+(?P<separator>[,;\t]).*', re.MULTILINE)


def read_text(location: Location) -> str:
    """Return the text of a plain or gzipped file, however an editor or a spreadsheet encoded it."""
    with location.open_decompressed() as file:
        content = file.read()
    # By the byte order mark, or else UTF-8. Detectors that go by statistics misread a lone Greek letter.
    unicode = json.detect_encoding(content)
    for encoding in (unicode, "cp1252") if unicode == "utf-8" else (unicode,):
        with suppress(UnicodeDecodeError):
            return content.decode(encoding).rstrip("\x1a")  # DOS ends a file with Ctrl-Z.
    raise ValueError(f"{location} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
