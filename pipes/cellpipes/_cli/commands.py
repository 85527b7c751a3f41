"""From the command line to a command, and from its errors to one message."""

import argparse
import importlib
import json
import math
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NamedTuple, NoReturn, TypeVar

import cellpipes
from cellpipes._cli import output
from cellpipes._io.urls import using_storage_options

# The library's errors name its keywords. By the option that stands for each: the keyword, and the flag.
_FLAGS = {
    "join": (r'join="(\w+)"', r"--join \1"),
    "var_names": (r'var_names=(?:"(\w+)")?', lambda found: f"--var-names {found[1] or 'COLUMN'}"),
    "missing_chunks": (r'missing_chunks="(\w+)"', r"--missing-chunks \1"),
    "matrix": (r"matrices=(?!\{)", "--matrix"),
    "storage_options": (
        r'storage_options=(\{"\w+": [^}]+\})?',
        lambda found: "--storage-options" + (f" '{found[1].replace('True', 'true')}'" if found[1] else ""),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = make_parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        with _as_a_command(), using_storage_options(options.storage_options):
            importlib.import_module(f"{__package__}.{COMMANDS[options.command].module}").run(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:  # A damaged file makes HDF5, zarr and the codecs raise errors of any type.
        if sys.flags.dev_mode:
            raise
        print(f"cellpipes {options.command}: error: {_explain(error, options)}", file=sys.stderr)
        return 1
    return 0


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Show warnings as plain lines, and clean up when a scheduler ends the job or the terminal closes."""
    owner = os.getpid()

    def stop(number: int, frame: FrameType | None) -> NoReturn:
        if os.getpid() != owner:  # A forked child has nothing of its own to clean up.
            os._exit(128 + number)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The shell and the system may each send one.
        raise SystemExit(128 + number)

    def show(message: Warning | str, *where: object, **more: object) -> None:
        print(f"warning: {output.message(str(message))}", file=sys.stderr)

    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal.signal(signal.SIGTERM, stop)
    if before[signal.SIGHUP] != signal.SIG_IGN:  # As it is under nohup.
        signal.signal(signal.SIGHUP, stop)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _explain(error: Exception, options: argparse.Namespace) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        text = f"{error.strerror}: {error.filename}"
    else:
        text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    # A note from a worker holds its traceback.
    notes = [note for note in getattr(error, "__notes__", ()) if "Traceback" not in note]
    text = "\n".join(map(output.message, [text or type(error).__name__, *notes]))
    for option, (keyword, flag) in _FLAGS.items():
        if option in options:
            text = re.sub(keyword, flag, text)  # type: ignore[call-overload]
    return text


# Every command's options. Showing help imports no command, nor what a command needs.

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
    "demo": Command("demo", _demo, "Train a small autoencoder through the pipeline, and draw the embedding."),
    "inspect": Command("inspect", _inspect, "Show what is in a file, and print a pipeline that loads it."),
    "cache": Command("cache", _cache, "Build a cache folder ahead of a job, for `.cache(FOLDER)` to find."),
    "repack": Command(
        "repack", _repack, "Write any sources as one uncompressed CSR h5ad or h5mu, which loads fastest."
    ),
    "bench": Command(
        "bench",
        _bench,
        "Measure speed, memory and shuffle quality on your data and machine, and recommend a setting.",
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(output.message(message))  # It quotes arguments, which may be signed URLs.


def make_parser() -> argparse.ArgumentParser:
    # Abbreviations would break when a later flag begins the same way.
    parser = _Parser("cellpipes", description=cellpipes.__doc__, allow_abbrev=False)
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
