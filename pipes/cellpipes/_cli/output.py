"""Text, tables, sizes and code, as the commands print them. Names from the data are never trusted."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence

from cellpipes._io.urls import hide_signatures, options_in_force, shown
from cellpipes._runtime.progress import plain

__all__ = ["literal", "message", "pipeline_code", "plain", "shell_command", "size", "table"]

# Longer calls get a line for each argument.
_LINE = 100


def message(text: str) -> str:
    """Return an error or a warning as plain text, less the secrets of any URL that it quotes."""
    return plain(hide_signatures(text))


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Lay out columns, each aligned as its character says: `<` or `>`."""
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def size(n_bytes: float) -> str:
    unit, scale = ("GB", 1e9) if n_bytes >= 1e9 else ("MB", 1e6)
    return f"{n_bytes / scale:,.1f} {unit}"


def pipeline_code(data: object, options: Mapping[str, object], stages: str, workers: int = 0) -> str:
    """Return a script that opens `data` with the options that are not empty, and prints a batch's shapes."""
    arguments = [literal(_without_secrets(data))]
    given = {name: value for name, value in options.items() if (name, value) != ("missing_chunks", "error")}
    arguments += [f"{name}={literal(value)}" for name, value in given.items() if value]
    if storage_options := options_in_force():
        arguments.append(f"storage_options={storage_options!r}")  # With its secrets hidden.
    opening = f"cells = cellpipes.open({', '.join(arguments)})"
    if len(opening) > _LINE:
        opening = "".join(["cells = cellpipes.open(\n", *(f"    {each},\n" for each in arguments), ")"])
    return (
        f"import cellpipes\n\n{opening}\npipe = cells{stages}\n"
        f"with pipe.loader({f'workers={workers}' if workers else ''}) as loader:\n"
        "    for batch in loader:\n"
        "        print({key: tuple(value.shape) for key, value in batch.items()})\n"
        "        break\n"
    )


def _without_secrets(data: object) -> object:
    if isinstance(data, dict):
        return {name: _without_secrets(each) for name, each in data.items()}
    return [_without_secrets(each) for each in data] if isinstance(data, list) else shown(str(data))


def literal(value: object) -> str:
    # Strings, lists and dicts are spelled alike in JSON and Python, and JSON has the usual double quotes.
    return plain(json.dumps(value, ensure_ascii=False))


def shell_command(words: Sequence[str]) -> str:
    """Quote words for a shell, on one line. A word that is not printable is spelled byte by byte."""

    def quoted(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"

    return " ".join(map(quoted, words))
