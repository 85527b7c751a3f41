"""From the command line to a command, and from its errors to one message."""

import argparse
import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from cellpipes._cli.parser import COMMANDS, make_parser
from cellpipes._io.options import using_storage_options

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
        print(f"warning: {message}", file=sys.stderr)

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
    text = "\n".join([text or type(error).__name__, *notes])
    for option, (keyword, flag) in _FLAGS.items():
        if option in options:
            text = re.sub(keyword, flag, text)  # type: ignore[call-overload]
    return text
