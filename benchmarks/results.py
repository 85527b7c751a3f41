"""What a study returns, and the JSON files that keep it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS = Path(__file__).with_name("results.json")
GPU_RESULTS = Path(__file__).with_name("results-gpu.json")
# The label of cellpipes with its defaults. The labels of its other rows in a race start with it.
OURS = "cellpipes"


@dataclass(frozen=True)
class Row:
    """The figures of one loader or call. Those that were not measured are None."""

    label: str
    setting: str | None = None
    speed: float | None = None  # Cells a second.
    speed_range: tuple[float, float] | None = None
    seconds: float | None = None
    microseconds: float | None = None  # Of CPU time, for a batch.
    operations: float | None = None  # Of torch, for a batch.
    requests: int | None = None
    first_batch: float | None = None  # Seconds.
    memory: float | None = None  # Bytes at the peak.
    bytes_per_cell: float | None = None
    entropy: float | None = None  # Of the labels in a batch, as a share of that of uniform draws.
    wait_share: float | None = None
    training_share: float | None = None  # A model's speed, as a share of its speed on one reused batch.
    error: str | None = None


@dataclass(frozen=True)
class Table:
    """The rows of one study, with how, where and when they were measured."""

    title: str
    method: str
    machine: str  # The hardware, then a semicolon and the versions.
    date: str
    rows: list[Row]

    def figure(self, label: str, field: str = "speed") -> float | None:
        return next((getattr(row, field) for row in self.rows if row.label == label), None)


# By the study's name.
Results = Mapping[str, Table]


def load(path: Path) -> dict[str, Table]:
    """Read a results file. One that does not exist yet has no tables."""
    stored = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return {name: Table(**table | {"rows": list(map(_row, table["rows"]))}) for name, table in stored.items()}


def save(results: Results, path: Path) -> None:
    stored = {name: asdict(table, dict_factory=_without_none) for name, table in results.items()}
    path.write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _row(stored: dict) -> Row:
    return Row(**{key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()})


def _without_none(items: Iterable[tuple[str, object]]) -> dict[str, object]:
    return {key: value for key, value in items if value is not None}
