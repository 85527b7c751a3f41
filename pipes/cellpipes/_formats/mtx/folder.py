"""Matrix Market folders, as Cell Ranger, STARsolo, kallisto, alevin-fry, Parse and GEO leave them."""

from fnmatch import fnmatchcase

from cellpipes._errors import listing
from cellpipes._formats.dataset import Dataset, Modality
from cellpipes._formats.mtx.arguments import MatrixMarket
from cellpipes._formats.mtx.file_names import Companions, Words, matrix_name, without_gzipped_twins
from cellpipes._formats.mtx.sample import Lists, read_sample
from cellpipes._formats.tenx import split_by_type
from cellpipes._io.location import Location

_FORMAT = "10x mtx"


def read(source: Location | MatrixMarket, name: str) -> Dataset | None:
    """Return the dataset for a folder or for one matrix file, or None if `source` is neither."""
    if isinstance(source, MatrixMarket):
        return _read_as_told(source)
    if not source.is_dir():
        return _dataset(name, {"X": source}, _find_lists(source)) if matrix_name(source.basename) else None
    layers = _find_layers(source)
    if not layers:  # alevin-fry's own loaders take the folder above the matrix.
        return read(source / "alevin", name) if (source / "alevin").is_dir() else None
    lists = {layer: _find_lists(file) for layer, file in layers.items()}
    if len(set(lists.values())) > 1:  # kallisto's spliced and unspliced matrices each list their own cells.
        modalities: dict[str, Modality] = {
            layer or "rna": read_sample(file.name, {"X": file}, lists[layer])
            for layer, file in layers.items()
        }
        return Dataset(name, modalities, format=_FORMAT)
    main = layers.get("") or layers.get("spliced") or (len(layers) == 1 and next(iter(layers.values())))
    files = {"X": main} if main else {}
    files |= {f"layers/{layer}": file for layer, file in layers.items() if layer}
    return _dataset(name, files, next(iter(lists.values())))


def _dataset(name: str, files: dict[str, Location], lists: Lists, rows: str | None = None) -> Dataset:
    return Dataset(name, split_by_type(read_sample(name, files, lists, rows)), format=_FORMAT)


def _read_as_told(told: MatrixMarket) -> Dataset:
    matrix = Location(told.matrix)
    if not matrix.is_file():
        if matrix.is_dir():
            raise IsADirectoryError(f"MatrixMarket takes the matrix's file, but {matrix.name} is a folder.")
        raise matrix.not_found()
    beside = Companions(matrix)
    lists = Lists(
        beside.find("barcodes") if told.barcodes is None else Location(told.barcodes),
        beside.find("features") if told.features is None else Location(told.features),
    )
    return _dataset(matrix.name, {"X": matrix}, lists, told.rows)


def _find_lists(matrix: Location) -> Lists:
    beside = Companions(matrix)
    return Lists(beside.find("barcodes"), beside.find("features"))


def _find_layers(folder: Location) -> dict[str, Location]:
    """Return the matrices of the folder's one sample by layer, with "" for the main one."""
    listed = [file.basename for file in folder.children()]
    names = {basename: name for basename in without_gzipped_twins(listed) if (name := matrix_name(basename))}
    # Browsers add .txt to a matrix's name. Beside a matrix without it, such a file is a note or a copy.
    names = {
        basename: name for basename, name in names.items() if ".mtx.txt" not in basename.lower()
    } or names
    samples = {name.sample for name in names.values()}
    layers = {name.layer: folder / basename for basename, name in names.items()}
    if len(layers) < len(names) or len(samples) > 1:
        raise ValueError(
            f"{folder.name} holds several matrices: {listing(names, 10)}. Open one of these files, or stack "
            f"them with a list{_glob_advice(folder, listed, samples)}."
        )
    return layers


def _glob_advice(folder: Location, basenames: list[str], samples: set[Words]) -> str:
    """Name a pattern only if it takes each sample once: a gzipped twin or a layer would repeat its cells."""
    for pattern in ("*.mtx*", "*.mtx.gz", "*.mtx"):
        matches = [matrix_name(each) for each in basenames if fnmatchcase(each, pattern) and each[0] != "."]
        if len(matches) == len(samples) and {name.sample for name in matches if name} == samples:
            return f" or a glob, such as {folder.name.rstrip('/') + '/' + pattern!r}"
    return ""
