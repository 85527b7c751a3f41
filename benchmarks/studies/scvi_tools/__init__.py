"""cellpipes.scvi beside scvi-tools on its own loader. Only a study that runs imports scvi-tools."""

import logging
import warnings
from pathlib import Path

from benchmarks.datasets import Datasets
from benchmarks.scale import FULL, Scale
from benchmarks.work import Work

MODELS = ("SCVI", "SCANVI", "PEAKVI", "A query onto SCANVI")
ELBOS = (*(f"{name}: held-out ELBO" for name in MODELS[:3]), "A query onto SCANVI: ELBO")
# Before training, on scvi-tools' loader, and on cellpipes.
SIDES = ("before", "own", "cellpipes")
PUBLIC_DATA = Path(__file__).resolve().parents[4] / "shared" / "data"


def speed(data: Datasets, scale: Scale) -> dict[str, float]:
    """Cells per second in training: ours from an h5ad, and scvi-tools' own from memory."""
    from benchmarks.studies.scvi_tools import epochs

    _be_quiet()
    work = Work("narrow.h5ad")
    data.prepare(work)
    return epochs.compare(data.folder / work.dataset, MODELS, scale.max_repeats)


def quality(data: Datasets, scale: Scale) -> dict[str, float]:
    """What each model learns from public data, or nothing where that is absent."""
    from benchmarks.studies.scvi_tools import learning

    _be_quiet()
    rna, atac = (PUBLIC_DATA / f"multiome_bmmc_{name}_csc.h5ad" for name in ("rna", "atac"))
    if not rna.exists():
        return {}
    seeds, epochs = (3, 40) if scale.name == FULL.name else (1, 2)
    return learning.compare(rna, atac, seeds, epochs)


def _be_quiet() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
