"""The races: what is read, who takes part, and which settings each peer may choose from."""

from dataclasses import replace

from benchmarks.results import OURS
from benchmarks.work import Case, Contender, Setting, Work


def ours(work: Work, label: str = "", **setting: object) -> Contender:
    return Contender(f"{OURS}, {label}" if label else OURS, "cellpipes", work, (setting,))


def _cached(work: Work) -> tuple[Contender, Contender]:
    gzip = replace(work, dataset="rna.gzip.h5ad")
    return (
        ours(replace(gzip, cache="folder"), "gzip h5ad cached in a folder"),
        ours(replace(gzip, cache="memory"), "gzip h5ad cached in memory"),
    )


def _scipy(work: Work, label: str = "in memory", **setting: object) -> Contender:
    return Contender(f"scipy, {label}", "scipy", replace(work, in_memory=True), (setting,))


def _with_workers(**common: object) -> tuple[Setting, ...]:
    """One process, or two workers. Dense batches are made in the workers or in the loop."""
    return common, {**common, "workers": 2}, {**common, "workers": 2, "densify": "loop"}


def _scvi(work: Work) -> Contender:
    return Contender("scvi-tools", "scvi", work, _with_workers())


def _scdataset(work: Work) -> Contender:
    more = {"fetch": 1024}, {"fetch": 1024, "workers": 2, "densify": "loop"}, {"fetch": 16384}
    return Contender("scDataset", "scdataset", work, _with_workers(fetch=4096) + more)


def _annbatch(work: Work, *chunks: int, wide: bool = False) -> Contender:
    work = replace(work, dataset=work.dataset.replace(".h5ad", ".annbatch.zarr"))
    plans: list[Setting] = [{"preload": 4096}]
    if wide:
        plans += [{"preload": 1024}, {"preload": 16384}, {"preload": 2048, "workers": 2}]
    settings = tuple({"chunk": chunk, **plan} for chunk in chunks for plan in plans)
    return Contender("annbatch", "annbatch", work, settings)


def _cellstream(work: Work) -> Contender:
    store = "multiome.cellstream.stores" if work.dataset == "multiome.h5mu" else "rna.cellstream.shad"
    work = replace(work, dataset=store)
    return Contender("cellstream", "cellstream", work, ({"threads": 2}, {"threads": 3}))


def _objects(label: str, way: str) -> Contender:
    work = Work("objects", in_memory=True, output="objects")
    return Contender(label, "objects", work, ({"way": way, "workers": 2},))


_DENSE = Work("rna.h5ad")
_PREPARED = Work("rna.h5ad", output="prepared")
_SPARSE = Work("rna.h5ad", output="sparse")
_BLOCKS = replace(_SPARSE, block=32)
_TOKENS = Work("rna.h5ad", output="tokens")
_GZIP = Work("rna.gzip.h5ad", block=32)
_HELD = Work("rna.h5ad", in_memory=True)
_MULTIOME = Work("multiome.h5mu")
_BOTH_PREPARED = replace(_MULTIOME, output="prepared")
_NARROW = Work("narrow.h5ad")
_TENFOLD = Work("tenfold.gzip.h5ad", output="prepared", cache="folder")

# `--against` runs cellpipes in these.
HEADLINE = [
    Case(
        "prepared",
        "RNA h5ad → prepared",
        (*_cached(_PREPARED), ours(_PREPARED), _cellstream(_PREPARED), _scipy(_PREPARED)),
    ),
    Case(
        "prepared-narrow",
        "`Batches.cache()` → prepared",
        (
            ours(replace(_PREPARED, cache="narrow"), "narrow cache"),
            ours(replace(_PREPARED, cache="narrow"), "narrow cache and `.map`", mapped=True),
            _cellstream(_PREPARED),
            _scipy(_PREPARED, "prepared beforehand", beforehand=True),
        ),
        note="cellpipes keeps the 2,000 genes and each cell's total in memory. Its `.map` comes last and "
        "does nothing. scipy only slices and densifies the finished sparse matrix.",
    ),
    Case(
        "prepared-multiome",
        "`Batches.cache()` → prepared multiome",
        (
            ours(replace(_BOTH_PREPARED, cache="narrow"), "narrow cache"),
            _cellstream(_BOTH_PREPARED),
            _scipy(_BOTH_PREPARED, "prepared beforehand", beforehand=True),
        ),
        note="RNA is prepared as above, and ATAC is binarised, narrowed to 20,000 peaks and dense. "
        "cellstream reads one store for each.",
    ),
    Case("cached-sparse", "RNA cache → sparse", (*_cached(_SPARSE), _cellstream(_SPARSE))),
    Case(
        "h5ad-sparse",
        "RNA h5ad, block=1 → sparse",
        (ours(_SPARSE), _annbatch(_SPARSE, 128, 1024, wide=True)),
    ),
    Case(
        "h5ad-dense",
        "RNA h5ad, block=1 → dense",
        (ours(_DENSE), _scdataset(_DENSE), _scvi(_DENSE), _annbatch(_DENSE, 512), _scipy(_DENSE)),
    ),
    Case("gzip", "RNA gzip h5ad, block=32 → dense", (ours(_GZIP), _scdataset(_GZIP))),
    Case(
        "in-memory",
        "RNA in memory → dense",
        (ours(_HELD), ours(_HELD, "2 workers", workers=2), _scvi(_HELD), _scipy(_HELD)),
    ),
    Case("multiome", "Multiome h5mu, block=1 → dense", (ours(_MULTIOME), _scipy(_MULTIOME))),
    Case(
        "tokens",
        "RNA h5ad → 2,048 rank tokens",
        (ours(_TOKENS), _scipy(_TOKENS)),
        note="The tokens are each cell's highest genes, by count divided by a scale for each gene.",
    ),
]
CASES = [
    *HEADLINE,
    Case(
        "narrow-h5ad",
        "2,000 genes, h5ad, block=1 → dense",
        (ours(_NARROW), _annbatch(_NARROW, 512), _scipy(_NARROW)),
        repeats=3,
    ),
    Case(
        "cold",
        "Cold cache: opening and one epoch, RNA h5ad, block=32 → sparse",
        (
            ours(_BLOCKS),
            Contender("scDataset", "scdataset", _BLOCKS, _with_workers(fetch=4096)[:2]),
            _annbatch(_BLOCKS, 32, 512),
        ),
        repeats=3,
        cold=True,
        note="The files are evicted with `posix_fadvise`. A virtual machine's host may still hold them.",
    ),
    Case(
        "tenfold-cached",
        "Ten times the cells, cache folder → prepared",
        (ours(_TENFOLD), ours(replace(_TENFOLD, dataset="rna.gzip.h5ad"), "a tenth of the cells")),
        repeats=3,
    ),
    Case(
        "tenfold-cold",
        "Cold cache: one epoch of ten times the cells, cache folder → prepared",
        (ours(_TENFOLD), ours(replace(_TENFOLD, block=32), "block=32")),
        repeats=3,
        cold=True,
    ),
    Case(
        "tenfold-gzip",
        "Ten times the cells, gzip h5ad, default shuffle → dense",
        (ours(Work("tenfold.gzip.h5ad", block="auto")),),
        repeats=3,
        note="The file is sorted by cell type, so the entropy shows how well the default shuffle mixes it.",
    ),
    Case(
        "objects",
        "Python objects of 400 KB, through 2 workers",
        (
            _objects("cellpipes, attached", "attached"),
            _objects("cellpipes, returned", "returned"),
            _objects("torch DataLoader", "DataLoader"),
        ),
        repeats=3,
    ),
]
