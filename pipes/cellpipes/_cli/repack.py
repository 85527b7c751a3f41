"""Write any sources as one uncompressed CSR h5ad or h5mu, which loads fastest."""

import argparse

from cellpipes._cli import output
from cellpipes._cli.arguments import parse_sources
from cellpipes._repack.repack import repack


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SRC", help="files to stack, or NAME=PATH to pair them")
    parser.add_argument("destination", metavar="DST", help="the .h5ad or .h5mu to write")
    parser.add_argument(
        "--matrix",
        action="append",
        metavar="[AS=]NAME",
        help="keep only this matrix, such as layers/counts; X=layers/counts also moves it; can be repeated",
    )
    parser.add_argument(
        "--join", choices=("inner", "outer"), help="keep the features that all sources have, or that any has"
    )
    parser.add_argument("--var-names", metavar="COLUMN", help="name and match features by this var column")
    parser.add_argument("--overwrite", action="store_true", help="replace DST if it exists")


def run(options: argparse.Namespace) -> None:
    sources = parse_sources(options.sources)
    with output.progress_bar(desc="opening", unit=" rows", unit_scale=True) as bar:
        summary = repack(
            sources,
            options.destination,
            bar,
            matrices=options.matrix or (),
            join=options.join,
            var_names=options.var_names,
            overwrite=options.overwrite,
        )
    print(f"Wrote {options.destination}: {summary.cells:,} cells, {output.size(summary.size)}.")
    print(f"Kept: {', '.join([*summary.written, 'obs', 'var'])}.")
    print(f"Left out: {', '.join(dict.fromkeys(summary.left_out)) or 'nothing'}.")
    for note in summary.notes:
        print(note)
