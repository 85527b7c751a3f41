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
    files: int = 1_000
    objects: int = 2_560
    atlas_cells: int = 10_000_000
    sample_seconds: float = 0.4
    max_repeats: int = 5


FULL = Scale()
QUICK = Scale(
    "quick",
    cells=2_000,
    genes=4_000,
    genes_per_cell=200,
    peaks=6_000,
    peaks_per_cell=300,
    narrow_genes=200,
    files=40,
    objects=256,
    atlas_cells=100_000,
    sample_seconds=0.02,
    max_repeats=1,
)
