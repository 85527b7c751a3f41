"""How large the data is and how long each measurement lasts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    """The defaults are the full run, in the shape of a 10x Multiome PBMC sample."""

    name: str = "full"
    cells: int = 20_000
    genes: int = 36_601
    genes_per_cell: int = 2_000
    peaks: int = 108_377
    peaks_per_cell: int = 7_000
    narrow_genes: int = 2_000
    collection_files: int = 100
    objects: int = 2_560
    atlas_cells: int = 10_000_000
    epochs: int = 200
    sample_seconds: float = 0.4
    max_repeats: int = 5


FULL = Scale()
QUICK = Scale(
    "quick",
    cells=2_000,
    collection_files=10,
    objects=256,
    atlas_cells=200_000,
    epochs=20,
    sample_seconds=0.05,
    max_repeats=1,
)
