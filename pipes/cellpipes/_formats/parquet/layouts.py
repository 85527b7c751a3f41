"""Which columns hold the cells' lists, and which table names the features: by atlas, or as a user says."""

import json
from collections.abc import Mapping, Sequence, Set
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from cellpipes._formats.contract import Modality
from cellpipes._formats.parquet import Parquet
from cellpipes._formats.parquet.files import ParquetFile, ParquetTable, entry_type
from cellpipes._formats.parquet.matrix import ListMatrix, Lists, Part, Vocabulary
from cellpipes._io.location import Location, is_location
from cellpipes._io.many import for_each_file

_GENES = "gene_metadata.parquet"


class _Layout(NamedTuple):
    title: str
    features: str
    values: str
    barcode: str
    marker: int | None
    # Columns of the table of genes. Orion's symbols repeat, so its genes are named by their IDs.
    token: str
    gene_name: str


_LAYOUTS = (
    _Layout("Tahoe-100M", "genes", "expressions", "BARCODE_SUB_LIB_ID", 1, "token_id", "gene_symbol"),
    _Layout("Orion", "gene_token_id", "gene_expression", "cell_barcode", None, "gene_token_id", "ensembl_id"),
)


def open_known(source: Location, locations: Sequence[Location]) -> Modality | None:
    """Open files by their first one's columns. Return None for a folder whose tables are not of cells."""
    first, others = _first_with_rows(locations)
    names = first.schema.names
    for layout in _LAYOUTS:
        if layout.features in names and layout.values in names:
            vocabulary = _find_genes(locations[0], layout)
            lists = Lists(layout.features, layout.values, vocabulary, layout.marker, are_counts=True)
            return _open(first, others, lists, layout.barcode if layout.barcode in names else None)
    lists_there = [each.name for each in first.schema if entry_type(each.type) is not None]
    # scTab keeps its genes above the folders of its training, validation and test files.
    if lists_there == ["X"] and (genes := locations[0].parent.parent / "var.parquet").is_file():
        return open_described(Parquet(source, values="X", var=genes), locations)
    if len(lists_there) >= 2:
        raise ValueError(
            f"{first.name} is parquet, but not in the layout of Tahoe-100M or Orion. Its lists are "
            f"{lists_there}: open cellpipes.formats.Parquet(files, features=..., values=..., var=...)."
        )
    if lists_there:
        raise ValueError(
            f"{first.name} is parquet with one list, {lists_there[0]!r}. If that holds every feature's "
            f"value, open cellpipes.formats.Parquet(files, values={lists_there[0]!r}, var=...). To add its "
            "other columns to cells that are open, use .join()."
        )
    if source != locations[0]:
        return None
    raise ValueError(
        f"{first.name} is a parquet table with no list of features and list of values for each cell. "
        f"Its columns are {names}. To add them to cells that are open, use .join()."
    )


def open_described(source: Parquet, locations: Sequence[Location]) -> Modality:
    (first, others), var, name = _first_with_rows(locations), source.var, "var"
    if source.features == source.values:
        raise ValueError(f"features= and values= must be two columns, but both are {source.values!r}.")
    if is_location(var):
        file = ParquetFile(Location(var))
        var, name = file.read_all().to_pandas(), file.name
    is_text = any(
        field.name == source.features and entry_type(field.type) == pa.large_string()
        for field in first.schema
    )
    table = _as_table(var)
    if source.features is not None:
        vocabulary = _describe_features(table, source.features, source.token, name, is_text=is_text)
    elif source.token is None and source.marker is None:
        vocabulary = Vocabulary(_with_names(table), pd.RangeIndex(len(table)), name)
    else:
        raise ValueError("token= and marker= describe the lists of features, so name those with features=.")
    lists = Lists(source.features, source.values, vocabulary, source.marker)
    return _open(first, others, lists, source.barcode)


def _first_with_rows(locations: Sequence[Location]) -> tuple[ParquetFile, Sequence[Location]]:
    """Return that file and those after it. pandas gives no types to the columns of one with no rows."""
    for number, location in enumerate(locations):
        if (file := ParquetFile(location)).group_rows.any():
            return file, locations[number + 1 :]
    return ParquetFile(locations[0]), []


def _open(first: ParquetFile, others: Sequence[Location], lists: Lists, barcode: str | None) -> Modality:
    def open_other(location: Location) -> Part | None:
        file = ParquetFile(location)
        if file.schema.equals(first.schema):
            file.schema = first.schema  # Thousands of copies would all go to each spawned worker.
        return Part.of(file, lists) if file.group_rows.any() else None

    parts = [Part.of(first, lists)]
    parts += filter(None, for_each_file(open_other, others, map(str, others), "opening"))
    files, matrix = [part.file for part in parts], ListMatrix(parts, lists)
    barcode = barcode or _stored_index(files)
    # A checkpoint knows data by its barcodes and features. This adds what those would not tell apart.
    marks: list[object] = []
    if sum(entry_type(field.type) is not None for field in first.schema) > len(lists.columns):
        marks += [lists.features, lists.values]
    if barcode is None:
        marks += [(int(part.file.group_rows.sum()), int(part.n_values.sum())) for part in parts]
    matrix.revision = json.dumps(marks) if marks else None
    return Modality(ParquetTable(files, barcode), lists.vocabulary.var, {"X": matrix})


def _stored_index(files: Sequence[ParquetFile]) -> str | None:
    """Return the column of the index that pandas wrote. It writes none for numbers that form a range."""
    stored = (files[0].schema.pandas_metadata or {}).get("index_columns", [])
    if len(stored) != 1 or stored[0] not in files[0].schema.names:
        return None
    is_numbers = pa.types.is_integer(files[0].schema.field(stored[0]).type)
    return (
        None if is_numbers and any(stored[0] not in file.schema.names for file in files) else str(stored[0])
    )


def _find_genes(cells: Location, layout: _Layout) -> Vocabulary:
    folder = cells.parent
    places = [folder / "metadata" / _GENES, folder / _GENES, folder.parent / "metadata" / _GENES]
    for location in places[::-1] if folder.basename == "data" else places:
        if location.is_file():
            file = location.file()
            return _read_genes(location, file.version or file, layout)
    marker = "" if layout.marker is None else f", marker={layout.marker}"
    usual = places[2 if folder.basename == "data" else 0]
    raise FileNotFoundError(
        f"{cells} is in the layout of {layout.title}, whose tokens need the atlas's metadata/{_GENES}. "
        f"Put it at {usual}, or open cellpipes.formats.Parquet(files, "
        f"features={layout.features!r}, values={layout.values!r}, var=its path, token={layout.token!r}, "
        f"barcode={layout.barcode!r}{marker})."
    )


@lru_cache(maxsize=2)
def _read_genes(location: Location, version: object, layout: _Layout) -> Vocabulary:
    """Read one version of the table of genes. A list of an atlas's files asks for it thousands of times."""
    table = ParquetFile(location).read_all().to_pandas(ignore_metadata=True)
    table = table.loc[:, ~table.columns.str.startswith("__index_")]
    for column in (layout.token, layout.gene_name):
        if column not in table:
            raise ValueError(
                f"{location} lacks the column {column!r} that it has in {layout.title}: it has "
                f"{list(table)}. For another layout, open cellpipes.formats.Parquet(...)."
            )
    return Vocabulary(_with_names(table, layout.gene_name), pd.Index(table[layout.token]), location.name)


def _as_table(var: Any) -> pd.DataFrame:
    """Return `var=` as a table. Refuse what would be read in an order that is not that of its tokens."""
    if isinstance(var, pd.DataFrame):
        return var
    if isinstance(var, Mapping | Set) or (
        isinstance(var, pd.Series) and var.index.dtype.kind not in "iu" and var.dtype.kind in "iuf"
    ):
        raise TypeError(
            f"var= takes names in the order of their numbers, which this {type(var).__name__} lacks. For "
            'names with tokens, pass var=pd.DataFrame({"token": tokens}, index=names) and token="token".'
        )
    names = pd.Index([str(each) for each in var], dtype=object)
    index = var.index if isinstance(var, pd.Series) else pd.RangeIndex(len(names))
    if index.dtype.kind in "iu" and not index.equals(pd.RangeIndex(len(names))):
        return pd.DataFrame({"name": names}, index=index)  # It may hold the tokens, as a table's may.
    return pd.DataFrame(index=names)


def _describe_features(
    table: pd.DataFrame, features: str, token: str | None, name: str, *, is_text: bool
) -> Vocabulary:
    """Return the vocabulary of a user's table. `is_text` says whether cells list text, or else numbers."""
    index, table = table.index, table.rename(columns=str)
    numbers = {str(key): pd.Index(values) for key, values in table.items()}
    if index.dtype.kind in "iu":
        numbers.setdefault(str(index.name or "index"), index)
    if token is None and features in numbers and is_text != (numbers[features].dtype.kind in "iuf"):
        token = features
    if token is None and is_text:
        named = _with_names(table)
        return Vocabulary(named, named.index, name)
    if token is not None and token == index.name:
        numbers.setdefault(token, index)
    if token is not None and token not in numbers:
        raise KeyError(f"{name} has no column {token!r} for token=. It has {list(numbers)}.")
    positions = pd.RangeIndex(len(table))
    for key, values in numbers.items() if token is None else ():
        may_be_meant = values is index or ("token" in key.lower() and values.dtype.kind in "iuf")
        if may_be_meant and not np.array_equal(values, positions):
            raise ValueError(
                f"The numbers in {features!r} may be row numbers of {name}, or its {key!r}. Pass "
                f"token={key!r} for the latter. For row numbers, give a var without it."
            )
    return Vocabulary(_with_names(table), positions if token is None else numbers[token], name)


def _with_names(table: pd.DataFrame, column: str | None = None) -> pd.DataFrame:
    """Index a table by a column: by default its first of text, unless it has names already."""
    if column is None and table.index.dtype.kind in "iu":
        texts = (key for key, values in table.items() if pd.api.types.is_string_dtype(values))
        column = next(texts, None)
    return table if column is None else table.set_axis(pd.Index(table[column]).rename(None))
