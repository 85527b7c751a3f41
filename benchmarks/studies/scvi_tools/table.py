"""The comparison in the manual's page on scvi-tools."""

from benchmarks.studies.scvi_tools import MODELS, SIDES
from benchmarks.tables import markdown, rounded
from benchmarks.targets import TIMES, Results


def sections(results: Results) -> list[str]:
    quality, speed = (results["studies"].get(f"scvi-{part}", {}) for part in ("quality", "speed"))
    tables = [_quality(quality), _speed(speed)]
    return [*tables, f"Measured on {results['machine']}."]


def _quality(figures: dict[str, float]) -> str:
    def spread(key: str) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(*(figures[f"{key} {f}"] for f in ("mean", "min", "max")))

    measures = [key.partition(";")[0] for key in figures if key.endswith("; own mean")]
    rows = [[measure, *(spread(f"{measure}; {side}") for side in SIDES)] for measure in measures]
    header = ["Mean (range) over the seeds", "Before training", "On its own loader", "On cellpipes"]
    return markdown(header, rows) if rows else "This run did not measure what the models learn."


def _speed(figures: dict[str, float]) -> str:
    rows = []
    for name in MODELS:
        if f"{name}, own" in figures:
            theirs, ours = figures[f"{name}, own"], figures[f"{name}, cellpipes"]
            rows.append([name, rounded(theirs), rounded(ours), TIMES.format(ours / theirs)])
    header = ["Cells/s in training", "Its own loader, from memory", "cellpipes, from an h5ad", "Ratio"]
    return markdown(header, rows) if rows else "This run did not measure the speed of training."
