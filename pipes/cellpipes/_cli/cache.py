"""`cellpipes cache`: build a cache folder ahead of a job, for `.cache(FOLDER)` to find."""

import argparse
import os

import cellpipes
from cellpipes._cli import output
from cellpipes._cli.arguments import parse_sources


def run(options: argparse.Namespace) -> None:
    # With FOLDER forgotten, the last source would be taken for it, and a zarr store is a folder too.
    marks = ("zarr.json", ".zgroup", "matrix.mtx", "matrix.mtx.gz")
    if os.path.isfile(options.folder) or any(
        os.path.exists(os.path.join(options.folder, mark)) for mark in marks
    ):
        raise ValueError(f"{options.folder} holds data. The last argument must be the folder for the cache.")
    sources = parse_sources(options.files)
    chosen = {"matrices": options.matrix, "join": options.join, "var_names": options.var_names}
    chosen["missing_chunks"] = options.missing_chunks
    cells = cellpipes.open(sources, **chosen).cache(options.folder)
    done = f"Cached {', '.join(cells.var)} of {len(cells):,} cells in {options.folder}."
    print(f"{output.plain(done)} To use it:\n")
    stages = f".cache({output.literal(options.folder)}).shuffle(seed=0).batch(256).densify()"
    print(output.pipeline_code(sources if len(sources) > 1 else sources[0], chosen, stages))
