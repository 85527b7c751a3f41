"""Text, tables, code and pictures, as the commands put them out. Names from the data are never trusted."""

import json
import os
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from cellpipes._io.urls import hide_signatures
from cellpipes._runtime.progress import plain

__all__ = ["LINE", "literal", "message", "names", "picture_path", "plain", "shell_command", "table"]

LINE = 100
_PICTURES = (".png", ".pdf", ".svg", ".jpg", ".jpeg")


def message(text: str) -> str:
    """Return an error or a warning as plain text, less the secrets of any URL that it quotes."""
    return plain(hide_signatures(text))


def table(heading: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Lay out columns, each aligned as its character says: `<` or `>`. With no rows, there is no text."""
    rows = [[plain(cell) for cell in row] for row in (heading, *rows)] if rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def names(title: str, listed: Iterable[str]) -> str:
    """Return the names after their title, in as many lines as they need."""
    return textwrap.fill(f"{title}: {plain(', '.join(listed)) or 'none'}", LINE, subsequent_indent="  ")


def literal(value: object) -> str:
    if isinstance(value, list) and None in value:
        return f"[{', '.join('None' if each is None else literal(each) for each in value)}]"
    # Strings, lists and dicts are spelled alike in JSON and Python, and JSON has the usual double quotes.
    return plain(json.dumps(value, ensure_ascii=False))


def shell_command(words: Sequence[str]) -> str:
    """Quote words for a shell, on one line. A word that is not printable is spelled byte by byte."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"

    return " ".join(map(quoted, words))


def picture_path(text: str, flag: str) -> Path:
    """Return where to save a picture. It is checked before the work that the picture shows."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in _PICTURES or path.is_dir():
        raise ValueError(f"{flag} must name a file that ends in one of {', '.join(_PICTURES)}, not {text}.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise OSError(f"Cannot write {text}: {path.parent.absolute()} is not a writable folder.")
    return path
