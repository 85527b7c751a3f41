"""`cellpipes repack`: write any sources as one uncompressed CSR h5ad or h5mu, which loads fastest."""

import argparse

from cellpipes._cli import output
from cellpipes._cli.arguments import parse_sources
from cellpipes._repack.repack import repack
from cellpipes._runtime.progress import progress_bar


def run(options: argparse.Namespace) -> None:
    sources = parse_sources(options.sources)
    with progress_bar(desc="opening", unit=" rows", unit_scale=True) as bar:
        summary = repack(
            sources,
            options.destination,
            bar,
            matrices=options.matrix or (),
            join=options.join,
            var_names=options.var_names,
            missing_chunks=options.missing_chunks,
            overwrite=options.overwrite,
        )
    lines = [
        f"Wrote {options.destination}: {summary.cells:,} cells, {output.size(summary.size)}.",
        f"Kept: {', '.join([*summary.written, 'obs', 'var'])}.",
        f"Left out: {', '.join(dict.fromkeys(summary.left_out)) or 'nothing'}.",
        *summary.notes,
    ]
    print("\n".join(map(output.plain, lines)))
