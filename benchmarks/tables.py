"""A run's results as Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import cases
from benchmarks.cases import CASES, LIMIT, OURS, OURS_FOLDER, OURS_MEMORY
from benchmarks.generate import CONVERTED
from benchmarks.targets import (
    CELL_LOAD_WAYS,
    SCREEN_MATRICES,
    TARGETS,
    TIMES,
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
    speeds = results["studies"].get("cell-load", {})
    for peer in CELL_LOAD_WAYS:
        shared_matrices = [matrix for matrix in SCREEN_MATRICES if f"{matrix}: {peer}" in speeds]
        if ratios := [speeds[f"{each}: {OURS}"] / speeds[f"{each}: {peer}"] for each in shared_matrices]:
            rows.append([peer, str(len(ratios)), _range(ratios), "not measured", "not measured"])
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
