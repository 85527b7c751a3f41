"""The studies' figures as Markdown tables. A study that was not run gives no text."""

# The README's rows: the text, the case, and which of its cellpipes entries.
from benchmarks.tables import markdown, rounded
from benchmarks.targets import (
    ATLAS_USES,
    CELL_LOAD_WAYS,
    OUR_SCREEN_WAYS,
    PAIRED_OUTPUTS,
    SCREEN_MATRICES,
    TOKEN_CHAINS,
    Results,
)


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
