"""Damage copies of a file at random, and read each to the end: `python -m tests.catalog.damage PATH N`."""

import faulthandler
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import cellpipes

SECONDS_FOR_ONE = 60


def damage(file, rng):
    content = bytearray(file.read_bytes())
    # Aim at bytes that say something: most of a small HDF5 file is padding.
    at = int(rng.choice(np.flatnonzero(np.frombuffer(content, np.uint8))))
    match rng.integers(8):
        case 0:
            del content[at:]
        case 1:
            content[at : at + 64] = bytes(len(content[at : at + 64]))
        case 2:
            content[at : at + 8] = b"\xff" * len(content[at : at + 8])
        case 3:
            content[at : at + 32] = rng.bytes(len(content[at : at + 32]))
        case _:
            content[at] ^= 1 << int(rng.integers(8))
    file.write_bytes(content)


def read_everything(path):
    cells = cellpipes.open(path)
    assert len(cells.obs) == len(cells)
    widths = {key: len(var) for key, var in cells.var.items()}
    rows = []
    for batch in cells.batch(16).densify():
        shapes = {key: tuple(value.shape) for key, value in batch.items() if value.ndim == 2}
        assert shapes == {key: (len(batch["index"]), width) for key, width in widths.items()}
        rows += batch["index"].tolist()
    assert rows == list(range(len(cells)))


def main(original, seeds):
    warnings.simplefilter("ignore")
    read_everything(original)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        copy = original.with_name(f"damaged-{seed}")
        (shutil.copytree if original.is_dir() else shutil.copyfile)(original, copy)
        files = sorted(file for file in copy.rglob("*") if file.is_file()) or [copy]
        damage(files[rng.integers(len(files))], rng)
        print(seed, end=" ", flush=True)
        faulthandler.dump_traceback_later(SECONDS_FOR_ONE, exit=True)
        try:
            read_everything(copy)
            print("read")
        except Exception as error:
            message = "".join(traceback.format_exception_only(error))
            print("refused" if copy.name in message else f"unnamed {message!r}")
        faulthandler.cancel_dump_traceback_later()
        (shutil.rmtree if copy.is_dir() else Path.unlink)(copy)


if __name__ == "__main__":
    faulthandler.enable()
    main(Path(sys.argv[1]), range(*map(int, sys.argv[2:])))
