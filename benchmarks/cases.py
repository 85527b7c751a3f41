"""The races: what is read, who takes part, and which settings each peer may choose from."""

from dataclasses import replace

from benchmarks.work import Case, Contender, Setting, Work

OURS = "cellpipes"
OURS_WORKERS = "cellpipes, 2 workers"
OURS_BASE = "cellpipes, a tenth of the cells"
OURS_FOLDER = "cellpipes, gzip h5ad cached in a folder"
OURS_MEMORY = "cellpipes, gzip h5ad cached in memory"
CELLSTREAM = "cellstream"
SCIPY = "scipy, in memory"
SCVI = "scvi-tools"
SCDATASET = "scDataset"
ANNBATCH = "annbatch"
PER_CELL = "per-cell Dataset"
PER_CELL_SPARSE = "per-cell Dataset, stacked sparse"
LIMIT = "zeroing the output"
ATTACHED = "cellpipes, attached"
RETURNED = "cellpipes, returned"
DATALOADER = "torch DataLoader"


def ours(work: Work, label: str = OURS, **setting: object) -> Contender:
    return Contender(label, "cellpipes", work, (setting,))


def _both(work: Work) -> tuple[Contender, Contender]:
    return ours(work), ours(work, OURS_WORKERS, workers=2)


def _scipy(work: Work) -> Contender:
    return Contender(SCIPY, "scipy", replace(work, in_memory=True))


def _limit(work: Work) -> Contender:
    return Contender(LIMIT, "zeroing", work)


def _per_cell(work: Work, label: str, densify: str) -> Contender:
    return Contender(label, "per_cell", work, tuple({"workers": n, "densify": densify} for n in (0, 2)))


def _with_workers(work: Work, **common: object) -> tuple[Setting, ...]:
    """One process, or two workers. Dense batches are made in the workers or in the loop."""
    settings = (common, {**common, "workers": 2}, {**common, "workers": 2, "densify": "loop"})
    return settings if work.output == "dense" else settings[:2]


def _scvi(work: Work) -> Contender:
    return Contender(SCVI, "scvi", work, _with_workers(work))


def _scdataset(work: Work, *, wide: bool = False) -> Contender:
    more = ({"fetch": 1024}, {"fetch": 1024, "workers": 2, "densify": "loop"}, {"fetch": 16384})
    return Contender(SCDATASET, "scdataset", work, _with_workers(work, fetch=4096) + (more if wide else ()))


def _annbatch(work: Work, *chunks: int, label: str = ANNBATCH, wide: bool = False) -> Contender:
    """On its converted store, unless the data is in memory or in zarr already."""
    if not work.in_memory and not work.dataset.endswith(".zarr"):
        work = replace(work, dataset=f"{work.dataset.partition('.')[0]}.annbatch.zarr")
    plans: list[Setting] = [{"preload": 4096}]
    if wide:
        plans += [{"preload": 1024}, {"preload": 16384}, {"preload": 2048, "workers": 2}]
    return Contender(label, "annbatch", work, tuple({"chunk": c, **plan} for c in chunks for plan in plans))


def _cellstream(work: Work) -> Contender:
    work = replace(work, dataset="rna.cellstream.shad", cache=None)
    return Contender(CELLSTREAM, "cellstream", work, ({"threads": 2}, {"threads": 3}))


def _cached(work: Work) -> tuple[Contender, Contender]:
    gzip = replace(work, dataset="rna.gzip.h5ad")
    return ours(replace(gzip, cache="folder"), OURS_FOLDER), ours(replace(gzip, cache="memory"), OURS_MEMORY)


def _prepared_and_cached() -> list[Case]:
    prepared, sparse, tokens = (
        Work("rna.h5ad", output=output) for output in ("prepared", "sparse", "tokens")
    )
    narrow = Work("rna.h5ad", output="narrow")
    gzip = replace(prepared, dataset="rna.gzip.h5ad", block=32)
    others = ours(gzip, "cellpipes, gzip h5ad, block=32"), _cellstream(prepared), _scipy(prepared)
    return [
        Case("prepared", "RNA h5ad → prepared", (*_cached(prepared), *_both(prepared), *others)),
        Case("cached-sparse", "RNA → sparse", (*_cached(sparse), _cellstream(sparse))),
        Case(
            "cached-narrow",
            "`.select().cache()` of 2,000 genes → dense",
            (ours(replace(narrow, cache="memory")), _scipy(narrow)),
        ),
        Case("tokens", "RNA h5ad → 2,048 rank tokens", (ours(tokens), _cached(tokens)[1], _scipy(tokens))),
    ]


def _headline() -> list[Case]:
    rna = Work("rna.h5ad")
    held = replace(rna, in_memory=True)
    sparse = replace(rna, output="sparse")
    multiome = Work("multiome.h5mu")
    both_held = replace(multiome, in_memory=True)
    gzip = Work("rna.gzip.h5ad", block=32)
    store = Work("rna.annbatch.zarr", output="sparse", block=32)
    cases = [
        *_prepared_and_cached(),
        Case(
            "rna-memory",
            "RNA in memory → dense",
            (*_both(held), _scvi(held), _annbatch(held, 1), _scipy(held), _limit(held)),
        ),
        Case(
            "multiome-memory",
            "Multiome in memory → dense",
            (
                *_both(both_held),
                _scipy(both_held),
                _per_cell(both_held, PER_CELL, "cell"),
                _per_cell(both_held, PER_CELL_SPARSE, "batch"),
                _limit(both_held),
            ),
        ),
        Case(
            "rna-h5ad",
            "RNA h5ad, block=1 → dense",
            (*_both(rna), _scdataset(rna, wide=True), _scvi(rna), _annbatch(rna, 512), _scipy(rna)),
        ),
        Case(
            "rna-h5ad-sparse",
            "RNA h5ad, block=1 → sparse",
            (
                *_both(sparse),
                _annbatch(sparse, 128, 1024, wide=True),
                _annbatch(sparse, 1, label="annbatch, single rows"),
                _scdataset(sparse),
            ),
        ),
        Case("multiome-h5mu", "Multiome h5mu, block=1 → dense", (*_both(multiome), _scipy(multiome))),
        Case(
            "rna-gzip",
            "RNA gzip h5ad, block=32 → dense",
            (*_both(gzip), ours(gzip, "cellpipes, window=4096", window=4096), _scdataset(gzip, wide=True)),
        ),
        Case(
            "rna-annbatch-store",
            "annbatch's store, block=32 → sparse",
            (
                *_both(store),
                ours(store, "cellpipes, window=4096", window=4096),
                _annbatch(store, 32, wide=True),
            ),
        ),
    ]
    return [replace(case, repeats=5) for case in cases]


def _variations() -> list[Case]:
    rna = Work("rna.h5ad")
    cases = []
    for size in (64, 4096):
        work = replace(rna, batch_size=size)
        title = f"RNA h5ad, block=1, batches of {size:,} → dense"
        cases.append(Case(f"batch-{size}", title, (ours(work), _scdataset(work), _scipy(work), _limit(work))))
    for name, label in (("blosc", "Blosc"), ("zstd", "zstd")):
        work = Work(f"rna.{name}.h5ad", block=32)
        cases.append(
            Case(f"rna-{name}", f"RNA {label} h5ad, block=32 → dense", (ours(work), _scdataset(work)))
        )

    zarr = Work("rna.zarr", output="sparse", block=32)
    narrow = Work("narrow.h5ad")
    files = Work("collection")
    blocks = replace(rna, output="sparse", block=32)
    cold = (
        ours(blocks),
        ours(replace(blocks, block=1), "cellpipes, block=1"),
        ours(replace(blocks, block=1, cache="folder"), "cellpipes, cache folder, block=1"),
        _scdataset(blocks),
        _annbatch(blocks, 32, 512),
    )
    return [
        *cases,
        Case("rna-zarr", "RNA in anndata's zarr, block=32 → sparse", (ours(zarr), _annbatch(zarr, 32))),
        Case(
            "narrow",
            "2,000 genes, h5ad, block=1 → dense",
            (*_both(narrow), _scdataset(narrow), _annbatch(narrow, 512), _scipy(narrow)),
        ),
        Case(
            "collection",
            "10,000 cells in 100 h5ad files, block=1 → dense",
            (ours(files), _scdataset(files), _annbatch(files, 512)),
        ),
        Case("cold", "Cold cache: opening and one epoch, RNA h5ad, block=32 → sparse", cold, cold=True),
    ]


def _tenfold() -> list[Case]:
    def with_base(work: Work) -> tuple[Contender, Contender]:
        return ours(work), ours(replace(work, dataset=work.dataset.replace("tenfold", "rna")), OURS_BASE)

    dense = Work("tenfold.h5ad")
    sparse = replace(dense, output="sparse")
    gzip = Work("tenfold.gzip.h5ad", block="auto")
    cached = Work("tenfold.gzip.h5ad", output="prepared", cache="folder")
    cold = ours(cached), ours(replace(cached, block=32), "cellpipes, block=32")
    return [
        Case("tenfold-cached", "Ten times the cells, cache folder → prepared", with_base(cached)),
        Case(
            "tenfold-cold",
            "Cold cache: one epoch of ten times the cells, cache folder → prepared",
            cold,
            cold=True,
        ),
        Case("tenfold", "Ten times the cells, h5ad, block=1 → dense", with_base(dense)),
        Case(
            "tenfold-sparse",
            "Ten times the cells, h5ad, block=1 → sparse",
            (*with_base(sparse), _annbatch(sparse, 128, 1024)),
        ),
        Case("tenfold-gzip", "Ten times the cells, gzip h5ad, default shuffle → dense", with_base(gzip)),
    ]


def _objects() -> Case:
    work = Work("objects", in_memory=True, output="objects")
    ways = {ATTACHED: "attached", RETURNED: "returned", DATALOADER: "DataLoader"}
    contenders = (Contender(label, "objects", work, ({"way": ways[label], "workers": 2},)) for label in ways)
    return Case("objects", "Python objects of 400 KB, through 2 workers", tuple(contenders))


HEADLINE = _headline()
CASES = [*HEADLINE, *_variations(), *_tenfold(), _objects()]
