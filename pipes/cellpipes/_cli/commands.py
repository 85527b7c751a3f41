"""The command line: each command's options, the two commands that only write, and errors as one message."""

import argparse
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
from typing import NoReturn, TypeVar

import cellpipes
from cellpipes._cli import bench, demo, inspect, output
from cellpipes._cli.sources import Sources, parse_sources
from cellpipes._io.urls import using_storage_options
from cellpipes._runtime.machine import format_bytes
from cellpipes._runtime.progress import progress_bar

N = TypeVar("N", int, float)
_AddArgument = Callable[..., object]

_MATRIX_HELP = "a matrix such as layers/counts or rna/layers/counts; can be repeated (default: each X)"
# The options that go to `cellpipes.open` as they are.
_OPENING = ("matrices", "join", "var_names", "duplicates", "peaks", "fragments", "missing_chunks")
# The library's errors name its keywords. By the option that stands for each: the keyword, and the flag.
_FLAGS = {
    "join": (r'join="(\w+)"', r"--join \1"),
    "var_names": (r'var_names=(?:"(\w+)")?', lambda found: f"--var-names {found[1] or 'COLUMN'}"),
    "duplicates": (r'duplicates="(\w+)"', r"--duplicates \1"),
    "peaks": (r'peaks=(?!\.)(?:"(\w+)"|regions)?', lambda found: f"--peaks {found[1] or 'BED'}"),
    "fragments": ("fragments=True", "--fragments"),
    "missing_chunks": (r'missing_chunks="(\w+)"', r"--missing-chunks \1"),
    "matrices": (r"matrices=(?!\{)", "--matrix"),
    "storage_options": (
        r'storage_options=(\{"\w+": [^}]+\})?',
        lambda found: "--storage-options" + (f" '{found[1].replace('True', 'true')}'" if found[1] else ""),
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _make_parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help(sys.stderr)
        return 2
    try:
        with _as_a_command(), using_storage_options(options.storage_options):
            data = parse_sources(options.files)
            given = {name: getattr(options, name, None) for name in _OPENING}
            options.run(Sources(data, {}).using(**given), options)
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


def _cache(sources: Sources, options: argparse.Namespace) -> None:
    # With FOLDER forgotten, the last source would be taken for it, and a zarr store is a folder too.
    folder, marks = options.folder, ("zarr.json", ".zgroup", "matrix.mtx", "matrix.mtx.gz")
    if os.path.isfile(folder) or any(os.path.exists(os.path.join(folder, mark)) for mark in marks):
        raise ValueError(f"{folder} holds data. The last argument must be the folder for the cache.")
    cells = sources.open().cache(folder)
    print(output.plain(f"Cached {', '.join(cells.var)} of {len(cells):,} cells in {folder}. To use it:"))
    print("\n" + sources.script(f".cache({output.literal(folder)}).shuffle(seed=0).batch(256).densify()"))


def _repack(sources: Sources, options: argparse.Namespace) -> None:
    from cellpipes._repack.repack import repack  # It imports anndata, which is slow.

    with progress_bar(desc="opening", unit=" rows", unit_scale=True) as bar:
        summary = repack(sources.data, options.path, bar, overwrite=options.overwrite, **sources.options)
    lines = [
        f"Wrote {options.path}: {summary.cells:,} cells, {format_bytes(summary.size)}.",
        f"Kept: {', '.join([*summary.written, 'obs', 'var'])}.",
        f"Left out: {', '.join(dict.fromkeys(summary.left_out)) or 'nothing'}.",
        *summary.notes,
    ]
    print("\n".join(map(output.plain, lines)))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(output.message(message))  # It quotes arguments, which may be signed URLs.


def _make_parser() -> argparse.ArgumentParser:
    # Abbreviations would break when a later flag begins the same way.
    parser = _Parser("cellpipes", description=cellpipes.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"cellpipes {cellpipes.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    files = "files to stack, or NAME=PATH to pair them"

    def command(name: str, run: Callable[[Sources, argparse.Namespace], None], summary: str) -> _AddArgument:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(run=run)
        return subparser.add_argument

    add = command("demo", demo.run, "Train a small autoencoder through the pipeline, and draw the embedding.")
    add("files", nargs="*", metavar="FILE", help=f"{files} (default: simulated data)")
    add("--label", metavar="COLUMN", help="the obs column to colour by (default: a guess)")
    _add_opening(add)
    add("--steps", type=_at_least(2), default=200, help="training steps (default: 200)")
    add("--workers", type=_at_least(0), default=2, help="worker processes (default: 2)")
    add("--output", default="embedding.png", metavar="PATH", help="the picture (default: embedding.png)")

    add = command("inspect", inspect.run, "Show what is in files, and print a pipeline that loads them.")
    add("files", nargs="+", metavar="FILE", help="paths or URLs; for several, it also shows what they share")
    add("--json", action="store_true", help="print JSON")
    add("--qc", action="store_true", help="read the counts, and print figures on the cells")
    add("--plot", metavar="PATH", help="save the plots of --qc as a png, pdf, svg or jpg")

    add = command("cache", _cache, "Build a cache folder ahead of a job, for `.cache(FOLDER)` to find.")
    add("files", nargs="+", metavar="FILE", help=files)
    add("folder", metavar="FOLDER", help="the cache folder, which is made if it is missing")
    _add_opening(add)

    summary = "Write any sources as one uncompressed CSR h5ad or h5mu, which loads fastest."
    kept = "keep only this matrix, such as layers/counts; X=layers/counts also moves it; can be repeated"
    add = command("repack", _repack, summary)
    add("files", nargs="+", metavar="SRC", help=files)
    add("path", metavar="DST", help="the .h5ad or .h5mu to write")
    _add_opening(add, "[AS=]NAME", kept)
    add("--overwrite", action="store_true", help="replace DST if it exists")

    summary = "Measure speed, memory and shuffle quality on your data and machine, and recommend a setting."
    add = command("bench", bench.run, summary)
    add("files", nargs="+", metavar="FILE", help=files)
    add("--label", metavar="COLUMN", help="the obs column to judge shuffling by (default: place in the file)")
    _add_opening(add)
    add("--batch-size", type=_at_least(2), default=256, metavar="N", help="default: 256")
    add("--seconds", type=_at_least(0.01), default=2.0, help="measuring time for each setting (default: 2)")

    missing = "refuse a chunk that may have been lost, or read it as the fill value (default: error)"
    storage = """fsspec's options for URLs, such as '{"anon": true}'"""
    for each in commands.choices.values():
        each.add_argument("--missing-chunks", choices=("error", "fill"), help=missing)
        each.add_argument("--storage-options", type=_json_object, metavar="JSON", help=storage)
    return parser


def _add_opening(add: _AddArgument, matrix_form: str = "NAME", matrix_help: str = _MATRIX_HELP) -> None:
    add("--matrix", dest="matrices", action="append", metavar=matrix_form, help=matrix_help)
    add("--join", choices=("inner", "outer"), help="keep the features that all files have, or that any has")
    add("--var-names", metavar="COLUMN", help="name and match features by this var column")
    add("--duplicates", choices=("error", "sum"), help="sum adds up a file's features of one name")
    add("--peaks", metavar="merge|exact|BED", help="map each file's peaks onto the merged ones, or these")
    add("--fragments", action="store_true", default=None, help="count Cell Ranger's fragments anew")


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
