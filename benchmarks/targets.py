"""The targets, each computed from the figures of one run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from benchmarks import cases
from benchmarks.cases import (
    ANNBATCH,
    CELLSTREAM,
    OURS,
    OURS_BASE,
    OURS_FOLDER,
    OURS_WORKERS,
    SCDATASET,
    SCIPY,
    SCVI,
)
from benchmarks.studies import scvi_tools

Results = dict[str, Any]
TIMES = "{:.2f}\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Target:
    text: str
    compute: Callable[[Results], float]
    bound: float
    form: str = TIMES
    at_most: bool = False

    def value(self, results: Results) -> float | None:
        """None where the run left out a part that it needs, or that part failed."""
        try:
            return self.compute(results)
        except KeyError:
            return None

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound


_TITLES = {case.name: case.title for case in cases.CASES}


def _ratio(case: str, bound: float, *others: str, subject: str = OURS, text: str = "") -> Target:
    def compute(results: Results) -> float:
        entries = results["races"][case]
        return entries[subject]["speed"] / max(entries[other]["speed"] for other in others)

    text = text or f"against {' and '.join(others)}"
    return Target(f"{_TITLES[case]}: {text}", compute, bound)


def _entropy(label: str, text: str) -> Target:
    text = f"Label entropy of the default shuffle on a sorted gzip h5ad, {text}"
    return Target(text, lambda results: results["races"]["tenfold-gzip"][label]["entropy"], 0.98, "{:.1%}")


def _bytes_per_added_cell(results: Results) -> float:
    entries = results["races"]["tenfold-sparse"]
    return (entries[OURS]["peak_bytes"] - entries[OURS_BASE]["peak_bytes"]) / (9 * results["scale"]["cells"])


def _ceiling(text: str, study: str, figure: str, bound: float, form: str, unit: float = 1) -> Target:
    return Target(text, lambda results: results["studies"][study][figure] / unit, bound, form, at_most=True)


def _flat(workers: int) -> Target:
    def compute(results: Results) -> float:
        figures = results["studies"]["memory-epochs"]
        return figures[f"late_{workers}"] / figures[f"early_{workers}"]

    return Target(f"Memory late against early in 200 epochs, {workers} workers", compute, 1.1, at_most=True)


_DENSE = ("rna-memory", "multiome-memory", "rna-h5ad", "multiome-h5mu", "rna-gzip")
_COPIES = {
    "data_fork": "data in memory, under fork",
    "data_spawn": "data in memory, under spawn",
    "window": "the shuffle window of a gzip h5ad",
}

_STAGES_WITH_TABLES = (
    "normalize with totals",
    "scale",
    "tfidf",
    "tfidf as Signac",
    "clr by cell",
    "clr by feature",
)
_STAGES = [
    *(
        f"{name}, {form}"
        for name in ("normalize", "log1p", "binarize", "select")
        for form in ("sparse", "dense")
    ),
    *("densify, sparse", "tokenize, sparse", "downsample, sparse", "downsample, dense"),
    *("batch_sets, sparse", "pair, sparse", "neighbors, sparse"),
]

# Each use of the atlas, with its bound in bytes.
ATLAS_USES = {
    "uniform": ("uniform shuffle", 40),
    "blocks": ("shuffle in blocks", 40),
    "ranks": ("on each of 2 ranks", 40),
    "pairing": ("paired with a modality in another order", 80),
    "split": ("only opened and split, by about 19,000 groups and as many strata", None),
}


def _quotient(text: str, study: str, above: str, below: str, bound: float) -> Target:
    def compute(results: Results) -> float:
        return results["studies"][study][above] / results["studies"][study][below]

    return Target(text, compute, bound, at_most=True)


def _summary(call: str, other: str, text: str, bound: float) -> Target:
    def compute(results: Results) -> float:
        seconds = results["studies"]["statistics-speed"]
        return seconds[other] / seconds[call]

    return Target(f"RNA h5ad → `{call}`: against {text} in memory", compute, bound)


def _summary_growth(call: str) -> Target:
    def compute(results: Results) -> float:
        peaks = results["studies"]["statistics-memory"]
        return (peaks[f"{call}_tenfold"] - peaks[call]) / (9 * results["scale"]["cells"])

    return Target(
        f"Ten times the cells: memory of `{call}` for each added cell", compute, 200, "{:.0f} B", True
    )


def _stage(name: str) -> Target:
    text = f"One stage against scipy or numpy, in CPU time: {name}"
    return Target(text, lambda results: results["studies"]["each-stage"][name], 1)


TOKEN_CHAINS = {
    "geneformer_v1": "Geneformer's V1 input",
    "geneformer_v2": "Geneformer's V2 input",
    "geneformer_masked": "Geneformer's V2 input, masked",
    "scgpt": "scGPT's input, binned and masked",
}
TOKEN_STAGES = (
    *(
        f"tokenize {how}"
        for how in ("with a vocabulary", "with shared tokens", "in feature order, with values")
    ),
    *(
        "bin, sparse",
        "bin of fractions",
        "bin, dense",
        "mask_tokens",
        "mask_tokens as BERT",
        "mask_tokens of values",
    ),
)


def _gain(text: str, study: str, above: str, below: str, bound: float) -> Target:
    return replace(_quotient(text, study, above, below, bound), at_most=False)


TOKEN_TARGETS = [
    *(
        _gain(f"RNA h5ad → {text}: against numpy in memory", "token-chains", name, f"numpy_{name}", 2.5)
        for name, text in TOKEN_CHAINS.items()
    ),
    _quotient("The time of scGPT's input against 2,048 rank tokens", "token-chains", "ranks", "scgpt", 2),
    _quotient("The CPU time of `bin` against `tokenize`", "each-stage-tokens", "bin, sparse", "tokenize", 2),
    *(
        _gain(f"One stage against numpy, in CPU time: {name}", "each-stage-tokens", f"numpy {name}", name, 1)
        for name in TOKEN_STAGES
    ),
]


def _scvi_speed(model: str) -> Target:
    def compute(results: Results) -> float:
        speeds = results["studies"]["scvi-speed"]
        return speeds[f"{model}, cellpipes"] / speeds[f"{model}, own"]

    return Target(f"{model}: training from an h5ad, against scvi-tools' loader in memory", compute, 1)


def _scvi_gain(measure: str) -> Target:
    text = f"{measure}, gain from training, against that on scvi-tools' loader"
    return Target(text, lambda results: results["studies"]["scvi-quality"][f"{measure}; gain"], 0.95)


def _plate_entropy(size: str) -> Target:
    text = f"Label entropy of the default shuffle on parquet with one plate a file, {size} row groups"
    return Target(text, lambda results: results["studies"]["parquet"][f"{size}_entropy"], 0.98, "{:.1%}")


PARQUET_TARGETS = [
    _gain(
        "Tahoe-style parquet, default shuffle → sparse: against pyarrow reading in order",
        "parquet",
        "small_speed",
        "small_pyarrow_speed",
        0.6,
    ),
    *map(_plate_entropy, ("small", "large")),
]

PAIRED_OUTPUTS = ("sparse", "dense", "prepared")
# cell-load has no stages, so its users store the prepared genes in obsm.
SCREEN_MATRICES = {"All genes": "X", "2,000 genes in obsm": "obsm/X_hvg"}
OUR_SCREEN_WAYS = ("cellpipes", "cellpipes, cached")
CELL_LOAD_WAYS = ("cell-load", "cell-load, consecutive")


def _against_cell_load(matrix: str, ours: str) -> Target:
    def compute(results: Results) -> float:
        speeds = results["studies"]["cell-load"]
        return speeds[f"{matrix}: {ours}"] / max(speeds[f"{matrix}: {way}"] for way in CELL_LOAD_WAYS)

    return Target(f"{matrix}, in sets with controls: {ours}, against cell-load at its best", compute, 20)


PARTNER_TARGETS = [
    *(
        _gain(
            f"A control each, cached → {to}: against none", "controls", f"{to}, paired", f"{to}, alone", 0.4
        )
        for to in PAIRED_OUTPUTS
    ),
    *(_against_cell_load(matrix, ours) for matrix in SCREEN_MATRICES for ours in OUR_SCREEN_WAYS),
]

TARGETS = [
    _ratio(
        "prepared", 2.5, CELLSTREAM, subject=OURS_FOLDER, text="from gzip's cache folder, against cellstream"
    ),
    _ratio("prepared", 1.3, CELLSTREAM, text="uncached, against cellstream"),
    _ratio(
        "cached-sparse",
        2,
        CELLSTREAM,
        subject=OURS_FOLDER,
        text="from gzip's cache folder, against cellstream",
    ),
    _ratio("cached-narrow", 1.2, SCIPY, text="against scipy on that narrow matrix in memory"),
    _ratio("tokens", 2.5, SCIPY, text="against a numpy loop of `argsort` in memory"),
    *TOKEN_TARGETS,
    *PARQUET_TARGETS,
    *PARTNER_TARGETS,
    _ceiling("A cache's bytes for each non-zero", "cache-building", "bytes_per_value", 2.1, "{:.2f}"),
    _quotient(
        "Building it from gzip, in epochs of that file",
        "cache-building",
        "build_seconds",
        "epoch_seconds",
        1.5,
    ),
    _quotient(
        "A tiny batch through six stages, in CPU time, against scipy's slice",
        "python-cost",
        "seconds",
        "scipy_seconds",
        3,
    ),
    *map(_stage, _STAGES),
    *(_stage(f"{name}, {form}") for name in _STAGES_WITH_TABLES for form in ("sparse", "dense")),
    *(_summary(call, "scanpy_qc", "scanpy's `calculate_qc_metrics`", 1.5) for call in ("qc", "statistics")),
    *(_summary(call, f"scipy_{call}", "scipy", 1) for call in ("qc", "statistics")),
    *map(_summary_growth, ("qc", "statistics", "highly_variable")),
    _ratio("rna-memory", 2.8, SCVI, SCIPY, text="against the faster of scvi-tools and scipy"),
    _ratio("rna-memory", 2, SCIPY),
    _ratio("multiome-memory", 2.7, SCIPY),
    _ratio("multiome-memory", 30, cases.PER_CELL),
    _ratio("multiome-memory", 30, cases.PER_CELL_SPARSE),
    _ratio("rna-h5ad", 5, SCDATASET),
    _ratio("rna-h5ad", 1.5, SCIPY),
    _ratio("rna-h5ad-sparse", 3.5, ANNBATCH, text="against annbatch at its best, on its converted store"),
    _ratio("multiome-h5mu", 2, SCIPY),
    _ratio("rna-gzip", 4, SCDATASET),
    _ratio("rna-annbatch-store", 1.2, ANNBATCH),
    *(_ratio(case, 0.6, OURS, subject=OURS_WORKERS, text="2 workers against 0") for case in _DENSE),
    _entropy(OURS_BASE, "20,000 cells"),
    _entropy(OURS, "200,000 cells"),
    *(
        _ratio(case, 0.8, OURS_BASE, text="against a tenth of them")
        for case in ("tenfold-cached", "tenfold", "tenfold-sparse", "tenfold-gzip")
    ),
    Target("Ten times the cells: memory for each added cell", _bytes_per_added_cell, 200, "{:.0f} B", True),
    _ceiling("From opening the h5mu to its first batch", "first-batch", "seconds", 1, "{:.2f} s"),
    *(
        _ceiling(
            f"Time waiting with a 20 ms step, {n} workers, {how}", "waiting", f"{key}_{n}", 0.05, "{:.1%}"
        )
        for n in (0, 2)
        for key, how in (("measured", "by the loop's clock"), ("reported", "by `stats()`"))
    ),
    _ratio("objects", 20, cases.DATALOADER, subject=cases.ATTACHED, text="`.attach` against DataLoader"),
    _ratio("objects", 3, cases.DATALOADER, subject=cases.RETURNED, text="returned, against DataLoader"),
    *(
        _quotient(
            f"Opening a remote h5ad of ten times the size: {unit}",
            "remote-h5ad",
            f"large_open_{unit}",
            f"small_open_{unit}",
            1.5,
        )
        for unit in ("requests", "seconds")
    ),
    *map(_scvi_speed, scvi_tools.MODELS),
    *map(_scvi_gain, scvi_tools.ELBOS),
    *(
        _ceiling(
            f"CPU time to open 1,000 {form} h5ad files",
            "many-files-opening",
            f"{form}_cellpipes",
            3,
            "{:.1f} s",
        )
        for form in ("plain", "gzip")
    ),
    _quotient(
        "Three times the CSC files: peak memory", "many-files-streaming", "long_bytes", "short_bytes", 1.25
    ),
    _gain(
        "Many CSC files: against scipy, a file at a time",
        "many-files-streaming",
        "long_speed",
        "scipy_speed",
        1,
    ),
    _flat(0),
    _flat(2),
    *(
        _ceiling(f"Copies for each added worker of {what}", "memory-workers", figure, 0.1, "{:.2f}")
        for figure, what in _COPIES.items()
    ),
    *(
        _ceiling(
            f"An atlas, {text}: peak memory for each cell", "atlas-memory", f"{use}_bytes", bound, "{:.0f} B"
        )
        for use, (text, bound) in ATLAS_USES.items()
        if bound
    ),
]
