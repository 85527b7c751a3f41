"""Random fragments and regions, and a plain count of the one in the other."""

import gzip

import numpy as np
import pandas as pd

from cellpipes.simulate._arc import write_bgzip

CELLS = ["CCG-1", "AAC-1", "TTA-1", "GGT-1"]


def random_fragments(n=400, seed=0):
    """They lie so close together that many start or end at a region's edge. The last cell has none."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, 300, n)
    return pd.DataFrame(
        {
            "chrom": rng.choice(["chr1", "chr2", "chrM", "GL000009.2"], n),
            "start": starts,
            "end": starts + rng.integers(1, 40, n),
            "barcode": rng.choice([*CELLS[:-1], "ACG-1", "NA"], n),
            "reads": rng.integers(1, 9, n),
            "strand": rng.choice(["+", "-"], n),
        }
    )


def random_regions(n=40, seed=0):
    """They overlap and nest, in no order, and some are on a chromosome with no fragments."""
    rng = np.random.default_rng(seed + 100)
    starts = rng.integers(0, 300, n)
    columns = {"chrom": rng.choice(["chr2", "chr1", "chrM", "chrY"], n), "start": starts}
    return pd.DataFrame(
        {**columns, "end": starts + rng.choice([1, 5, 20, 200], n)}, [f"r{i}" for i in range(n)]
    )


def as_text(fragments):
    return fragments.to_csv(sep="\t", header=False, index=False).encode()


def write(path, text):
    """The name decides the compression."""
    if path.suffix == ".bgz":
        write_bgzip(path, [text[at : at + 1000] for at in range(0, len(text), 1000)])
    else:
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def read_fragments(path):
    names = ["chrom", "start", "end", "barcode", "reads"]
    return pd.read_csv(path, sep="\t", comment="#", names=names)


def added(fragments, regions, count="cut_sites"):
    """Return what each fragment adds to each region."""
    chrom, start, end = (fragments[column].to_numpy()[:, None] for column in ("chrom", "start", "end"))
    left, right = regions["start"].to_numpy(), regions["end"].to_numpy()

    def inside(place):
        return (left <= place) & (place < right)

    ways = {
        "cut_sites": inside(start).astype(int) + inside(end),
        "fragment": (start < right) & (end > left),
        "paired-insertion": inside(start) | inside(end - 1),
    }
    return ways[count] * (chrom == regions["chrom"].to_numpy())


def counted(fragments, regions, barcodes, count="cut_sites"):
    is_own = np.asarray(barcodes, object)[:, None] == fragments["barcode"].to_numpy()
    return is_own.astype(float) @ added(fragments, regions, count)
