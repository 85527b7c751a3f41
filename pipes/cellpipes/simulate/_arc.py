"""A study of several samples, in the folders that Cell Ranger ARC writes."""

import os
import struct
from collections.abc import Iterable
from pathlib import Path

import deflate
import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.sparse import csr_matrix, hstack

from cellpipes._imports import LazyModule, h5py, require
from cellpipes._types import Array
from cellpipes.simulate import _counts

_pa, _csv = LazyModule("pyarrow"), LazyModule("pyarrow.csv")

_GENOME, _CHROMOSOMES = "GRCh38", np.array([f"chr{number}" for number in range(1, 6)], object)
# In bases: the distance between open sites, and the standard deviation of a fragment's place about its site.
_SPACING, _SPREAD = 5000, 120
# The share of the open sites that a sample calls as peaks, and the range of a peak's reach to either side.
_CALLED_SHARE, _REACH = 0.85, (250, 500)
# For each fragment at an open site: a cell's fragments elsewhere, and those of droplets with no cell.
_STRAY_RATIO, _EMPTY_RATIO = 0.4, 0.1
_EMPTY_DROPLETS_PER_CELL = 3
# The most text that bgzip puts in a block, and a block's header up to its size.
_BLOCK_BYTES, _BLOCK_HEADER = 0xFF00, bytes.fromhex("1f8b08040000000000ff060042430200")


def arc(
    folder: str | os.PathLike[str],
    n_cells: int = 1800,
    *,
    n_samples: int = 3,
    n_rna_only: int = 0,
    n_genes: int = 500,
    n_peaks: int = 1000,
    n_types: int = 6,
    genes_per_cell: float | None = None,
    peaks_per_cell: float | None = None,
    n_mito_genes: int = 0,
    low_quality: float = 0.0,
    seed: int = 0,
) -> Path:
    """Write simulated runs of Cell Ranger ARC, each with its own peaks. It needs the extra `fragments`.

    All samples have the same open sites. Each calls most of them as peaks, with edges of its own, so no two
    samples name a peak alike. A sample's peak counts are the cut sites of its fragments, as in a real run.

    Parameters
    ----------
    folder
        Gets ``sample_0/outs`` and so on, each with ``filtered_feature_bc_matrix.h5``, ``atac_peaks.bed`` and
        ``atac_fragments.tsv.gz``. It also gets ``cell_types.csv``, with the columns ``barcode`` and
        ``cell_type``. It must be new or empty.
    n_cells
        The cells of all samples together. No barcode is in two samples.
    n_samples, n_rna_only
        The number of samples with both modalities, and of further ones with only RNA and no fragments.
    n_peaks
        The number of open sites.
    n_genes, n_types, genes_per_cell, peaks_per_cell, n_mito_genes, low_quality
        As for `multiome`, whose donors are the samples here.
    seed
        The same arguments give the same files.

    Returns
    -------
    pathlib.Path
        The folder.

    Examples
    --------
    >>> import tempfile
    >>> from cellpipes.simulate import arc
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     print(sorted(path.name for path in arc(folder, 60, n_samples=2).iterdir()))
    ['cell_types.csv', 'sample_0', 'sample_1']
    """
    require("pyarrow.csv", "fragments", "Simulating fragments")
    _counts.check_sizes(n_cells=n_cells, n_samples=n_samples)
    _counts.check_sizes(least=0, n_rna_only=n_rna_only)
    if n_cells < n_samples + n_rna_only:
        raise ValueError(f"n_cells must be at least the {n_samples + n_rna_only} samples, not {n_cells}")
    root = Path(folder)
    if root.is_dir() and any(root.iterdir()):
        raise FileExistsError(f"{root} is not empty. Give a new folder.")
    data = _counts.multiome(
        n_cells,
        n_genes=n_genes,
        n_peaks=n_peaks,
        n_types=n_types,
        n_donors=n_samples + n_rna_only,
        genes_per_cell=genes_per_cell,
        peaks_per_cell=peaks_per_cell,
        n_mito_genes=n_mito_genes,
        low_quality=low_quality,
        seed=seed,
    )
    rng = np.random.default_rng(seed)
    barcodes = _draw_barcodes(n_cells * (1 + _EMPTY_DROPLETS_PER_CELL), rng).reshape(n_cells, -1)
    genes = pd.DataFrame({"name": data["rna"].var_names, "feature_type": "Gene Expression"})
    for sample in range(n_samples + n_rna_only):
        cells = np.flatnonzero(data.obs["donor"].cat.codes == sample)
        cells = cells[barcodes[cells, 0].argsort()]
        outs = root / f"sample_{sample}" / "outs"
        outs.mkdir(parents=True)
        counts, features = data["rna"].X[cells], genes
        if sample < n_samples:
            cut_sites, names = _write_atac(outs, data["atac"].X[cells], barcodes[cells].T.ravel(), rng)
            counts = hstack([counts, cut_sites], format="csr")
            features = pd.concat([genes, pd.DataFrame({"name": names, "feature_type": "Peaks"})])
        _write_matrix(outs / "filtered_feature_bc_matrix.h5", counts, barcodes[cells, 0], features)
    data.obs["cell_type"].set_axis(pd.Index(barcodes[:, 0], name="barcode")).to_csv(root / "cell_types.csv")
    return root


def _draw_barcodes(count: int, rng: Generator) -> Array:
    numbers = rng.choice(4**16, count, replace=False)
    letters = np.array(list("ACGT"))[(numbers[:, None] >> np.arange(0, 32, 2)) & 3]
    return np.char.add(letters.view("U16").ravel(), "-1").astype(object)


def _write_atac(
    outs: Path, at_sites: csr_matrix, barcodes: Array, rng: Generator
) -> tuple[csr_matrix, Array]:
    """Write the fragments and the peaks. Return the cells' cut sites in those peaks, and the peaks' names.

    `barcodes` has the cells first, and then the empty droplets. Places are on all chromosomes, end to end.
    """
    (n_cells, n_sites), entries = at_sites.shape, at_sites.tocoo()
    owners, sites = (each.repeat(entries.data.astype(np.int64)) for each in (entries.row, entries.col))
    middles = rng.normal((sites + 0.5) * _SPACING, _SPREAD).astype(np.int64)
    strays = rng.choice(owners, round(_STRAY_RATIO * len(owners)))
    empty = rng.integers(n_cells, len(barcodes), round(_EMPTY_RATIO * len(owners)))
    others = len(strays) + len(empty)
    # None lies so near the end of a site's stretch that it could cross to the next chromosome.
    anywhere = rng.integers(n_sites, size=others) * _SPACING + rng.integers(200, _SPACING - 200, others)
    owners, middles = np.concatenate([owners, strays, empty]), np.concatenate([middles, anywhere])
    halves = rng.integers(20, 200, len(middles))
    order = np.argsort(middles - halves, kind="stable")
    owners, starts, ends = owners[order], (middles - halves)[order], (middles + halves)[order]

    called = np.sort(rng.choice(n_sites, max(1, round(_CALLED_SHARE * n_sites)), replace=False))
    centres = called * _SPACING + _SPACING // 2
    lefts, rights = (centres + side * rng.integers(*_REACH, len(called)) for side in (-1, 1))
    cuts, cells = np.concatenate([starts, ends]), np.tile(owners, 2)
    peaks = lefts.searchsorted(cuts, side="right") - 1
    counted = (peaks >= 0) & (cuts < rights[peaks]) & (cells < n_cells)
    counts = csr_matrix((np.ones(counted.sum()), (cells[counted], peaks[counted])), (n_cells, len(called)))

    length = -(-n_sites // len(_CHROMOSOMES)) * _SPACING
    bed = pd.DataFrame(
        {"chrom": _CHROMOSOMES[lefts // length], "start": lefts % length, "end": rights % length}
    )
    bed.to_csv(outs / "atac_peaks.bed", sep="\t", header=False, index=False)
    columns = {
        "chrom": _pa.array(_CHROMOSOMES).take(starts // length),
        "start": starts % length,
        "end": ends % length,
        "barcode": _pa.array(barcodes).take(owners),
        "reads": rng.geometric(0.6, len(owners)),
    }
    text = _pa.BufferOutputStream()
    text.write(f"# description=simulated\n# reference_path=/references/{_GENOME}\n#\n".encode())
    options = _csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    _csv.write_csv(_pa.table(columns), text, options)
    write_bgzip(outs / "atac_fragments.tsv.gz", [text.getvalue()])
    return counts, np.array([f"{chrom}:{start}-{end}" for chrom, start, end in bed.to_numpy().tolist()])


def write_bgzip(path: Path, texts: Iterable[bytes]) -> None:
    """Compress as bgzip does: in many small gzip members, of which the last is empty."""

    def block(text: bytes | memoryview) -> bytes:
        body = deflate.deflate_compress(text, 1) if text else b"\3\0"
        size, ending = struct.pack("<H", len(body) + 25), struct.pack("<II", deflate.crc32(text), len(text))
        return b"".join([_BLOCK_HEADER, size, body, ending])

    with path.open("wb") as file:
        for text in (memoryview(each) for each in texts):
            file.writelines(block(text[at : at + _BLOCK_BYTES]) for at in range(0, len(text), _BLOCK_BYTES))
        file.write(block(b""))


def _write_matrix(path: Path, counts: csr_matrix, barcodes: Array, features: pd.DataFrame) -> None:
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group["shape"], group["barcodes"] = np.array(counts.shape[::-1], np.int32), barcodes.astype("S")
        for part, dtype in {"data": np.int32, "indices": np.int64, "indptr": np.int64}.items():
            group.create_dataset(
                part, data=getattr(counts, part), dtype=dtype, compression="gzip", shuffle=True
            )
        for key, column in features.assign(id=features["name"], genome=_GENOME).items():
            group[f"features/{key}"] = column.to_numpy(object).astype("S")
        group["features/_all_tag_keys"] = np.array([b"genome"])
