"""`cellpipes inspect`: show what is in a file, and print a pipeline that loads it."""

import argparse
import json
import sys
import textwrap
from dataclasses import asdict

from cellpipes._cli import output, qc
from cellpipes._cli.arguments import best_label, picture_path
from cellpipes._cli.contents import Report, inspect
from cellpipes._io.location import Location
from cellpipes._io.urls import masked, options_in_force

# Past this many features a dense batch of 256 would take over 2 GB.
_WIDEST_DENSE = 2_000_000
_KINDS = ("X", "layers", "raw", "obsm")
_WIDTH = 100


def run(options: argparse.Namespace) -> None:
    picture = None if options.plot is None else picture_path(options.plot, "--plot")
    report = inspect(options.file, options.missing_chunks)
    command, code = _suggest(report)
    wants_qc = options.qc or picture is not None
    main_matrices = _choose_matrices(report).values()
    results = qc.measure(options.file, report, main_matrices, for_plots=bool(picture)) if wants_qc else []
    if options.json:
        figures = {"qc": {result.name: qc.as_json(result) for result in results}} if wants_qc else {}
        print(json.dumps(asdict(report) | {"repack": command, "pipeline": code} | figures, indent=2))
    else:
        _print(report, results, command, code)
    if picture is not None:
        if not results:
            raise ValueError(f"{options.plot} was not saved, because no matrix could be read.")
        from cellpipes._cli.qc_plots import draw  # It imports matplotlib.

        draw(results, picture)
        print(f"Saved {output.plain(options.plot)}.", file=sys.stderr)


def _print(report: Report, results: list[qc.MatrixQC], command: str | None, code: str | None) -> None:
    sections = [_heading(report), _matrices(report), _labels(report), _other_columns(report)]
    sections += map(qc.as_text, results)
    sections.append("\n".join(f"Note: {output.message(note)}" for note in report.notes))
    if command:
        sections.append(f"This file is too large to convert in memory. Convert it once:\n\n{command}")
    sections.append(f"A pipeline to paste:\n\n{code}" if code else "There is no matrix that can be loaded.")
    print("\n\n".join(filter(None, sections)))


def _heading(report: Report) -> str:
    lines = [
        f"{report.path}: {report.format}" + ("" if report.cells is None else f", {report.cells:,} cells")
    ]
    lines += [f"  {name}: {cells:,} cells" for name, cells in report.modalities.items()]
    lines += [f"  in both {' and '.join(each.modalities)}: {each.cells:,}" for each in report.overlaps]
    return "\n".join(map(output.plain, lines))


def _matrices(report: Report) -> str:
    rows = [
        [name, *(f"{n:,}" for n in m.shape), m.dtype, m.layout, m.compression or "none", m.values]
        for name, m in report.matrices.items()
    ]
    heading = ["matrix", "cells", "features", "type", "layout", "compression", "values look like"]
    return output.table([heading, *rows], "<>><<<<") if rows else ""


def _labels(report: Report) -> str:
    rows = [
        [
            name,
            f"{column.classes:,}",
            ", ".join(text if len(text) <= 24 else f"{text[:21]}..." for text in column.examples),
        ]
        for name, column in report.obs.items()
        if column.kind == "labels"
    ]
    return (
        output.table([["label column", "classes", "such as"], *rows], "<><") if rows else "No label columns."
    )


def _other_columns(report: Report) -> str:
    names = ", ".join(name for name, column in report.obs.items() if column.kind != "labels")
    return names and textwrap.fill(f"Other columns: {output.plain(names)}", _WIDTH, subsequent_indent="  ")


def _suggest(report: Report) -> tuple[str | None, str | None]:
    """Return the command to run first, if one is needed, and the pipeline."""
    chosen = _choose_matrices(report)
    if not chosen or report.cells is None:
        return None, None
    path, command = report.path, None
    if any(report.matrices[name].needs_repack for name in chosen.values()):
        stem = Location(path).basename.partition(".")[0].lstrip("-") or "cells"
        source = f"./{path}" if path.startswith("-") else path  # Or it would be taken for a flag.
        path = f"{stem}_csr.{'h5mu' if report.modalities else 'h5ad'}"
        shown = masked(options_in_force())
        flags = ["--storage-options", json.dumps(shown)] if shown else []
        flags += ["--missing-chunks", "fill"] if report.missing_chunks == "fill" else []
        command = output.shell_command(["cellpipes", "repack", source, path, *flags])

    classes = {name: column.classes or 0 for name, column in report.obs.items()}
    label = best_label({name: n for name, n in classes.items() if name not in ("index", *chosen)})
    # A bare name serves as well where only one table has it.
    if label and report.modalities and label.partition(":")[0] in report.modalities:
        bare = label.partition(":")[2]
        holders = [name for name in report.obs if name == bare or name.endswith(f":{bare}")]
        if len(holders) == 1 and bare not in ("index", *chosen):
            label = bare
    is_default = chosen == ({key: f"{key}/X" for key in report.modalities} or {"X": "X"})
    dense = all(report.matrices[name].shape[1] <= _WIDEST_DENSE for name in chosen.values())
    stages = f".shuffle(seed=0).batch(256){'.densify()' if dense else ''}.pin()"
    opening = {"matrices": not is_default and chosen, "obs": label and [label]}
    return command, output.pipeline_code(path, {**opening, "missing_chunks": report.missing_chunks}, stages)


def _choose_matrices(report: Report) -> dict[str, str]:
    """Return each modality's X, unless only a layer holds counts, which most models want."""
    chosen = {}
    for key in report.modalities or [""]:
        prefix = key and f"{key}/"
        ranked = []
        for name, matrix in report.matrices.items():
            if name.startswith(prefix):
                kind = _KINDS.index(name.removeprefix(prefix).partition("/")[0])
                has_counts = matrix.values == "counts" or (kind == 0 and matrix.values == "binary")
                ranked.append((kind == _KINDS.index("obsm"), not has_counts, kind, "count" not in name, name))
        if ranked:
            chosen[key or "X"] = min(ranked)[-1]
    return chosen
