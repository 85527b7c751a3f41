"""Every command's options. Showing help imports no command, nor what a command needs."""

import argparse
import json
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, TypeVar

import cellpipes

N = TypeVar("N", int, float)

_SOURCES = "files to stack, or NAME=PATH to pair them"


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="files to stack, or NAME=PATH to pair (default: simulated data)",
    )
    parser.add_argument("--label", metavar="COLUMN", help="the obs column to colour by (default: a guess)")
    _add_matrix(parser)
    parser.add_argument("--steps", type=_at_least(2), default=200, help="training steps (default: 200)")
    parser.add_argument("--workers", type=_at_least(0), default=2, help="worker processes (default: 2)")
    parser.add_argument(
        "--output", default="embedding.png", metavar="PATH", help="the picture (default: embedding.png)"
    )


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--qc", action="store_true", help="read the counts, and print figures on the cells")
    parser.add_argument("--plot", metavar="PATH", help="save the plots of --qc as a png, pdf, svg or jpg")


def _cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=_SOURCES)
    parser.add_argument("folder", metavar="FOLDER", help="the cache folder, which is made if it is missing")
    _add_matrix(parser)
    _add_feature_matching(parser)


def _repack(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help=_SOURCES)
    parser.add_argument("destination", metavar="DST", help="the .h5ad or .h5mu to write")
    parser.add_argument(
        "--matrix",
        action="append",
        metavar="[AS=]NAME",
        help="keep only this matrix, such as layers/counts; X=layers/counts also moves it; can be repeated",
    )
    _add_feature_matching(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it exists")


def _bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=_SOURCES)
    parser.add_argument(
        "--label", metavar="COLUMN", help="the obs column to judge shuffling by (default: place in the file)"
    )
    _add_matrix(parser)
    parser.add_argument("--batch-size", type=_at_least(2), default=256, metavar="N", help="default: 256")
    parser.add_argument(
        "--seconds", type=_at_least(0.01), default=2.0, help="measuring time for each setting (default: 2)"
    )


class Command(NamedTuple):
    # The module of this package that has its `run(options)`.
    module: str
    add_options: Callable[[argparse.ArgumentParser], None]
    summary: str


COMMANDS = {
    "demo": Command(
        "demo.command", _demo, "Train a small autoencoder through the pipeline, and draw the embedding."
    ),
    "inspect": Command("inspect", _inspect, "Show what is in a file, and print a pipeline that loads it."),
    "cache": Command("cache", _cache, "Build a cache folder ahead of a job, for `.cache(FOLDER)` to find."),
    "repack": Command(
        "repack", _repack, "Write any sources as one uncompressed CSR h5ad or h5mu, which loads fastest."
    ),
    "bench": Command(
        "bench.command",
        _bench,
        "Measure speed, memory and shuffle quality on your data and machine, and recommend a setting.",
    ),
}


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations would break when a later flag begins the same way.
    parser = argparse.ArgumentParser("cellpipes", description=cellpipes.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cellpipes {cellpipes.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, add_options, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_options(command)
        command.add_argument(
            "--missing-chunks",
            choices=("error", "fill"),
            default="error",
            help="refuse a chunk that may have been lost, or read it as the fill value (default: error)",
        )
        command.add_argument(
            "--storage-options",
            type=_json_object,
            metavar="JSON",
            help="""fsspec's options for URLs, such as '{"anon": true}'""",
        )
    return parser


def _add_matrix(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--matrix",
        action="append",
        metavar="NAME",
        help="a matrix such as layers/counts or rna/layers/counts; can be repeated (default: each X)",
    )


def _add_feature_matching(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--join", choices=("inner", "outer"), help="keep the features that all files have, or that any has"
    )
    parser.add_argument("--var-names", metavar="COLUMN", help="name and match features by this var column")


def _json_object(text: str) -> dict[str, object]:
    # For a ValueError, argparse would print the text, and any secret in it.
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("""must be a JSON object, in quotes: '{"anon": true}'""")


def _at_least(least: N) -> Callable[[str], N]:
    """Return an argparse type for numbers like `least`."""

    def number(text: str) -> N:
        value = type(least)(text)
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return value

    return number
