"""The project's own targets, and the scorecard that compares the results with them."""

from dataclasses import dataclass

from benchmarks.results import OURS, Results
from benchmarks.tables import COLUMNS, markdown, times


@dataclass(frozen=True)
class Target:
    """A bound on one row's figure or, with `against`, on its ratio to the highest figure of those rows."""

    study: str
    label: str
    bound: float
    against: tuple[str, ...] = ()
    field: str = "speed"
    at_most: bool = False

    def value(self, results: Results) -> float | None:
        """Return None if a row that it needs has failed or was not measured."""
        if self.study not in results:
            return None
        own, *others = (results[self.study].figure(each, self.field) for each in (self.label, *self.against))
        return None if own is None or None in others else own / max(others, default=1)

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


_FOLDER = "cellpipes, gzip h5ad cached in a folder"
_SCIPY = "scipy, in memory"
_READING = "Reading the sparse batches in order"

TARGETS = [
    Target("prepared", _FOLDER, 2.5, ("cellstream",)),
    Target("prepared", OURS, 1.3, ("cellstream",)),
    Target("prepared-narrow", "cellpipes, narrow cache", 15, ("cellstream",)),
    Target("prepared-narrow", "cellpipes, narrow cache", 1.5, ("scipy, prepared beforehand",)),
    Target("prepared-narrow", "cellpipes, narrow cache and `.map`", 0.8, ("cellpipes, narrow cache",)),
    Target("prepared-multiome", "cellpipes, narrow cache", 11, ("cellstream",)),
    Target("ten-million", OURS, 0.8, ("cellpipes, 20,000 cells",)),
    Target("cached-sparse", _FOLDER, 2.2, ("cellstream",)),
    Target("h5ad-sparse", OURS, 3.5, ("annbatch",)),
    Target("h5ad-dense", OURS, 5, ("scDataset",)),
    Target("gzip", OURS, 4, ("scDataset",)),
    Target("in-memory", OURS, 2.8, ("scvi-tools", _SCIPY)),
    Target("in-memory", "cellpipes, 2 workers", 0.6, (OURS,)),
    Target("multiome", OURS, 2, (_SCIPY,)),
    Target("tokens", OURS, 2.5, (_SCIPY,)),
    Target("tenfold-cached", OURS, 0.8, ("cellpipes, a tenth of the cells",)),
    Target("beyond-memory", "The default shuffle", 0.7, ("In stored order",)),
    Target("beyond-memory", "The default shuffle", 0.98, field="entropy"),
    Target("tenfold-gzip", OURS, 0.98, field="entropy"),
    Target("screen-all-genes", OURS, 20, ("cell-load",)),
    Target("screen-obsm", OURS, 20, ("cell-load",)),
    Target("parquet", OURS, 0.6, ("pyarrow, in order",)),
    Target("statistics", "`qc`", 1.5, ("scanpy's `calculate_qc_metrics`",)),
    Target("statistics", "`statistics`", 0.55, (_READING,)),
    Target("statistics", "`highly_variable`", 0.3, (_READING,)),
    Target("statistics", "`statistics` of 1,000 groups", 1.5, ("scanpy's `aggregate` of 1,000 groups",)),
    Target(
        "statistics",
        "`statistics` of 1,000 groups, five times the cells",
        1.5,
        ("scanpy's `aggregate` of 1,000 groups, five times the cells",),
    ),
    *(
        Target("mapping", f"{title}: cellpipes", 1.5, (f"{title}: scipy, all cells at once",))
        for title in ("Gene ids to symbols", "Merged peaks", "Gene activity", "Tiles of 500 bases")
    ),
    Target("writing", "`write`", 0.5, ("anndata's `write_h5ad`",)),
    Target("writing", "`write`, ten times the cells", 1.5, ("`write`",), field="memory", at_most=True),
    Target("count-tables", OURS, 1, ("pandas",)),
    Target("count-tables", OURS, 0.5, ("pandas",), field="memory", at_most=True),
    Target("fragments", OURS, 5, ("SnapATAC2",)),
    Target("fragments", f"{OURS}, ten times the fragments", 1.25, (OURS,), field="memory", at_most=True),
    Target("parallel", "`statistics`, 2 ranks", 1.7, ("`statistics`, one rank alone",)),
    Target("parallel", "`statistics`, 2 Dask workers", 1.7, ("`statistics`, one Dask worker alone",)),
    Target("whole-job", OURS, 4, ("scanpy, in memory",)),
    Target("whole-job", OURS, 6, ("scanpy, on Dask",)),
    Target("scvi-tools", "SCVI, on cellpipes", 1, ("SCVI, on its own loader",)),
    Target("scvi-tools", "PEAKVI, on cellpipes", 1, ("PEAKVI, on its own loader",)),
    Target(
        "compiling",
        "Compiling, which is the difference",
        0.5,
        ("Compiling, in an earlier release",),
        "seconds",
        at_most=True,
    ),
    Target("waiting", "cellpipes, 2 workers", 0.05, field="wait_share", at_most=True),
    Target("many-files", "cellpipes, gzip files", 3, field="seconds", at_most=True),
    Target("remote-list", "To open", 60, field="seconds", at_most=True),
    Target("remote", "967 MB, to the first batch", 200, field="requests", at_most=True),
    Target("atlas", "Shuffled", 40, field="bytes_per_cell", at_most=True),
    Target("launches", "Dense", 1 / 3, ("Dense, launched for each batch",), "microseconds", at_most=True),
    Target(
        "launches", "Prepared", 1 / 3, ("Prepared, launched for each batch",), "microseconds", at_most=True
    ),
    Target(
        "launches",
        "Added by `.map`",
        0.2,
        ("Added by `.map`, launched for each batch",),
        "microseconds",
        at_most=True,
    ),
    Target("gpu/256", "`.cache()` → dense", 2e6),
    Target("gpu/256", '`.cache(device="cuda")` → prepared', 6e6),
    Target("gpu/256", '`.cache(device="cuda")` → dense', 0.9, field="training_share"),
]


def scorecard(results: Results) -> str:
    rows = []
    for target in TARGETS:
        heading, form = COLUMNS[target.field]
        measure = f"{target.label}: {heading.lower()}"
        if target.against:
            measure, form = f"{target.label} ÷ {' or '.join(target.against)}", times
        bound = f"{'≤' if target.at_most else '≥'} {form(target.bound)}"
        if (value := target.value(results)) is None:
            found, verdict = "", "not measured"
        else:
            found, verdict = form(value), "met" if target.is_met(value) else "**missed**"
        rows.append([f"`{target.study}`", measure, found, bound, verdict])
    return markdown(["Study", "Measure", "Found", "Target", ""], rows)
