"""A run's results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import cases
from benchmarks.cases import CASES, LIMIT, OURS, OURS_FOLDER, OURS_MEMORY
from benchmarks.generate import CONVERTED
from benchmarks.targets import (
    ATLAS_USES,
    CELL_LOAD_WAYS,
    OUR_SCREEN_WAYS,
    PAIRED_OUTPUTS,
    SCREEN_MATRICES,
    TARGETS,
    TIMES,
    TOKEN_CHAINS,
    Results,
)

# The README's rows: the text, the case, and which of its cellpipes entries.
_HEADLINES = [
    ("**Prepared** (normalised, logged, 2,000 genes, dense), from a cache folder", "prepared", OURS_FOLDER),
    ("Prepared, from a cache in memory", "prepared", OURS_MEMORY),
    ("Prepared, straight from an h5ad", "prepared", OURS),
    ("Sparse, from a cache folder", "cached-sparse", OURS_FOLDER),
    ("Dense, all genes, straight from an h5ad", "rna-h5ad", OURS),
]
_SUMMARISED_PEERS = (cases.CELLSTREAM, cases.ANNBATCH, cases.SCDATASET, cases.SCVI, cases.SCIPY)


def headline_table(results: Results) -> str:
    """Return cellpipes beside the fastest peer. A read from disk is compared only with reads from disk."""
    works = {(case.name, each.label): each.work for case in CASES for each in case.contenders}
    rows = []
    for text, case, ours in _HEADLINES:
        entries = _measured(results, case)
        speeds = {
            label: entry["speed"]
            for label, entry in _peers(entries).items()
            if ours == OURS_MEMORY or not works[case, label].in_memory
        }
        if ours in entries and speeds:
            peer = max(speeds, key=speeds.__getitem__)
            name = f"{peer}, after converting" if works[case, peer].dataset in CONVERTED else peer
            rows.append([text, rounded(entries[ours]["speed"]), f"{rounded(speeds[peer])} ({name})"])
    return markdown(["Work", "cellpipes", "Fastest other loader measured"], rows)


def peers_table(results: Results) -> str:
    """Return the range of cellpipes's figures over each peer's, in all the cases that both ran."""
    races = [_measured(results, case.name) for case in CASES]
    rows = []
    for peer in _SUMMARISED_PEERS:
        if shared := [entries for entries in races if OURS in entries and peer in entries]:
            ranges = [
                _range([entries[OURS][figure] / entries[peer][figure] for entries in shared])
                for figure in ("speed", "peak_bytes", "first_batch_seconds")
            ]
            rows.append([peer, str(len(shared)), *ranges])
    return markdown(["cellpipes against", "Cases", "Speed", "Memory", "Time to the first batch"], rows)


def targets_table(results: Results) -> str:
    rows = []
    for target in TARGETS:
        if (value := target.value(results)) is not None:
            bound = f"{'≤' if target.at_most else '≥'} {target.form.format(target.bound)}"
            verdict = "met" if target.is_met(value) else "**missed**"
            rows.append([target.text, target.form.format(value), bound, verdict])
    left_out = len(TARGETS) - len(rows)
    table = markdown(["Measure", "Found", "Target", ""], rows)
    return f"{table}\n\nThis run did not measure {left_out} other targets." if left_out else table


def race_table(entries: dict[str, Any]) -> str:
    cold = any("disk_bytes" in entry for entry in entries.values())
    header = ["Loader", "Setting", "Cells/s", "Range", "First batch", "Memory", "Entropy"]
    header += ["Read from disk"] if cold else []
    rows = []
    for label, entry in entries.items():
        if "error" in entry:
            rows.append([label, "**failed**", *[""] * (len(header) - 2)])
            continue
        row = [
            label,
            ", ".join(f"{key}={value}" for key, value in entry["setting"].items()),
            rounded(entry["speed"]),
            f"{rounded(min(entry['speeds']))} to {rounded(max(entry['speeds']))}",
            f"{entry['first_batch_seconds']:.2f} s",
            f"{entry['peak_bytes'] / 1e6:,.0f} MB",
            "" if entry["entropy"] is None else f"{entry['entropy']:.1%}",
        ]
        rows.append(row + ([f"{entry['disk_bytes'] / 1e6:,.0f} MB"] if cold else []))
    return markdown(header, rows)


def peer_wins(results: Results) -> str:
    """Each case in which a peer is faster than cellpipes without workers, or needs under half its memory."""
    lines = []
    for case in CASES:
        entries = _measured(results, case.name)
        if OURS not in entries:
            continue
        ours, wins = entries[OURS], []
        peers = _peers(entries)
        if faster := [k for k, entry in peers.items() if entry["speed"] > ours["speed"]]:
            wins.append(f"faster: {'; '.join(faster)}")
        if leaner := [k for k, entry in peers.items() if entry["peak_bytes"] < ours["peak_bytes"] / 2]:
            wins.append(f"under half the memory: {'; '.join(leaner)}")
        if sooner := [
            k for k, e in peers.items() if e["first_batch_seconds"] < ours["first_batch_seconds"] / 2
        ]:
            wins.append(f"first batch in under half the time: {'; '.join(sooner)}")
        if wins:
            lines.append(f"- {case.title}. " + " ".join(f"{win[0].upper()}{win[1:]}." for win in wins))
    return "\n".join(lines) or "No peer was ahead in this run."


def conversion_table(results: Results) -> str:
    rows = [
        [store.split(".")[1], f"`{CONVERTED[store]}`", f"{seconds:.1f} s"]
        for store, seconds in results["conversion"].items()
    ]
    return markdown(["Peer", "Source", "Time to convert"], rows)


def costs_table(results: Results) -> str:
    """The figures behind the ratios of two studies, or nothing if neither ran."""
    figures = [
        ("Building a cache folder from the gzip h5ad", "cache-building", "build_seconds", 1, "{:.2f} s"),
        ("One sparse epoch of that file", "cache-building", "epoch_seconds", 1, "{:.2f} s"),
        ("Memory while opening and building", "cache-building", "peak_bytes", 1e6, "{:,.0f} MB"),
        ("The same, with ten times the cells", "cache-building", "peak_bytes_tenfold", 1e6, "{:,.0f} MB"),
        ("CPU time for a tiny batch through six stages", "python-cost", "seconds", 1e-6, "{:.0f} µs"),
        ("CPU time for scipy's `X[rows].toarray()` of it", "python-cost", "scipy_seconds", 1e-6, "{:.0f} µs"),
    ]
    rows = [
        [text, form.format(results["studies"][study][figure] / unit)]
        for text, study, figure, unit, form in figures
        if figure in results["studies"].get(study, {})
    ]
    return markdown(["Measure", "Found"], rows) if rows else ""


def statistics_table(results: Results) -> str:
    """Return the speed and memory of the calls that summarise a matrix, or nothing if they were not run."""
    seconds, peaks = (results["studies"].get(f"statistics-{part}", {}) for part in ("speed", "memory"))
    calls = [
        ("`qc`", "qc", "scanpy_qc"),
        ("`statistics`", "statistics", "scanpy_qc"),
        ("`statistics` of 1,000 groups", "pseudobulk", "scanpy_pseudobulk"),
        ("`highly_variable`", "highly_variable", "scanpy_highly_variable"),
    ]
    rows = [
        [
            text,
            *(
                rounded(results["scale"]["cells"] / seconds[way]) if way in seconds else ""
                for way in (call, scanpy, f"scipy_{call}")
            ),
            *(f"{peaks[key] / 1e6:,.0f} MB" if key in peaks else "" for key in (call, f"{call}_tenfold")),
        ]
        for text, call, scanpy in calls
        if call in seconds or call in peaks
    ]
    header = ["Call", "Cells/s, from the h5ad", "scanpy, in memory", "scipy, in memory", "Memory"]
    return markdown([*header, "At ten times the cells"], rows) if rows else ""


def tokens_table(results: Results) -> str:
    """Return the speed of each model's chain of stages, or nothing if they were not run."""
    speeds = results["studies"].get("token-chains", {})
    rows = [
        [text, rounded(speeds[name]), rounded(speeds[f"numpy_{name}"])]
        for name, text in {"ranks": "2,048 rank tokens", **TOKEN_CHAINS}.items()
        if name in speeds
    ]
    return markdown(["Batches", "Cells/s, from the h5ad", "numpy, in memory"], rows) if rows else ""


def opening_table(results: Results) -> str:
    """Return the CPU time of each way to open many files, or nothing if they were not run."""
    seconds = results["studies"].get("many-files-opening", {})
    ways = {
        "cellpipes": "`cellpipes.open`",
        "cellpipes_obs": "The same, with one obs column",
        "h5py": "h5py, reading only shapes and gene names (scaled from 50 files)",
        "anndata": '`anndata.read_h5ad(backed="r")` (scaled from 50 files)',
    }
    rows = [
        [text, *(f"{seconds[f'{form}_{way}']:.1f} s" for form in ("plain", "gzip"))]
        for way, text in ways.items()
        if f"plain_{way}" in seconds
    ]
    return (
        markdown(["CPU time, for simulated files in the page cache", "Plain", "gzip"], rows) if rows else ""
    )


def streaming_table(results: Results) -> str:
    """Return the speed and memory at each length of a list of CSC files, or nothing if they were not run."""
    figures = results["studies"].get("many-files-streaming", {})
    if "scipy_speed" not in figures:
        return ""
    rows = [
        [
            f"cellpipes, {figures[f'{name}_files']:,} files",
            rounded(figures[f"{name}_speed"]),
            f"{figures[f'{name}_bytes'] / 1e6:,.0f} MB",
        ]
        for name in ("short", "long")
    ]
    rows.append(["anndata and scipy, a file at a time and unmixed", rounded(figures["scipy_speed"]), ""])
    return markdown(["Simulated gzip files, with opening", "Cells/s", "Peak memory"], rows)


def remote_table(results: Results) -> str:
    """Return the requests and time that each size of remote file took, or nothing if they were not run."""
    figures = results["studies"].get("remote-h5ad", {})
    rows = [
        [
            f"{figures[f'{size}_bytes'] / 1e6:,.0f} MB",
            *(
                f"{figures[f'{size}_{step}_requests']:,} requests, {figures[f'{size}_{step}_seconds']:.1f} s"
                for step in ("open", "first", "epoch")
            ),
        ]
        for size in ("small", "large")
        if f"{size}_bytes" in figures
    ]
    return markdown(["File", "To open", "To the first batch", "To the epoch's end"], rows) if rows else ""


def parquet_table(results: Results) -> str:
    """Return the default shuffle beside pyarrow in order, or nothing if they were not run."""
    found = results["studies"].get("parquet", {})
    rows = [
        [
            f"{found[f'{size}_rows']:,} cells, {how}",
            *(rounded(found[f"{size}_{figure}"]) for figure in ("speed", "pyarrow_speed")),
            f"{found[f'{size}_entropy']:.1%}",
        ]
        for size, how in (("small", "read whole"), ("large", "read in parts"))
        if f"{size}_speed" in found
    ]
    header = ["Row groups", "Cells/s, shuffled, to sparse", "pyarrow, in order", "Entropy of the plates"]
    return markdown(header, rows) if rows else ""


def controls_table(results: Results) -> str:
    """Return the speed of a cached pipe without and with controls, or nothing if it was not run."""
    speeds = results["studies"].get("controls", {})
    rows = [
        [output.capitalize(), *(rounded(speeds[f"{output}, {way}"]) for way in ("alone", "paired"))]
        for output in PAIRED_OUTPUTS
        if f"{output}, alone" in speeds
    ]
    return markdown(["From a cache in memory", "Cells/s", "With a control each"], rows) if rows else ""


def cell_load_table(results: Results) -> str:
    """Return the speed of sets with controls by each loader, or nothing if they were not run."""
    speeds, ways = results["studies"].get("cell-load", {}), (*OUR_SCREEN_WAYS, *CELL_LOAD_WAYS)
    rows = [
        [matrix, *(rounded(speeds[f"{matrix}: {way}"]) for way in ways)]
        for matrix in SCREEN_MATRICES
        if f"{matrix}: {ways[0]}" in speeds
    ]
    return markdown(["Cells/s in sets, with a control each, dense", *ways], rows) if rows else ""


def atlas_table(results: Results) -> str:
    """Return what each use of the atlas took and would take at 100 million cells, or nothing if not run."""
    figures = results["studies"].get("atlas-memory", {})
    rows = [
        [
            f"{results['scale']['atlas_cells']:,} cells, {text}",
            f"{figures[f'{use}_seconds']:.1f} s",
            f"{figures[f'{use}_bytes']:.0f} B",
            f"{figures[f'{use}_before'] / 1e6:,.0f} MB",
            f"{8 * (figures[f'{use}_before'] + 1e8 * figures[f'{use}_bytes']) / 1e9:.0f} GB",
        ]
        for use, (text, _) in ATLAS_USES.items()
        if f"{use}_bytes" in figures
    ]
    header = ["Use", "Time", "Peak for each cell", "Process before", "100 million on 8 ranks, extrapolated"]
    return markdown(header, rows) if rows else ""


def _measured(results: Results, case: str) -> dict[str, Any]:
    """Return the case's entries by label, without those that failed."""
    return {label: entry for label, entry in results["races"].get(case, {}).items() if "speed" in entry}


def _peers(entries: dict[str, Any]) -> dict[str, Any]:
    return {label: entry for label, entry in entries.items() if not label.startswith(OURS) and label != LIMIT}


def _range(ratios: Sequence[float]) -> str:
    low, high = TIMES.format(min(ratios)), TIMES.format(max(ratios))
    return low if low == high else f"{low} to {high}"


def rounded(speed: float) -> str:
    return f"{float(f'{speed:.3g}'):,.0f}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
