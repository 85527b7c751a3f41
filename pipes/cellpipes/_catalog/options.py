"""The options of `open`, checked and in one form."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from cellpipes._catalog.encoding import check_unknown
from cellpipes._formats.contract import OpenOptions
from cellpipes._imports import pd

Names = str | Iterable[str] | Mapping[str, str]
Source = str | Mapping[str, Iterable[Hashable]]


@dataclass(frozen=True)
class ObsOptions:
    """What the catalog needs to answer for obs columns."""

    # Batch key to column.
    obs: dict[str, str]
    source: str | None
    categories: dict[str, Iterable[Hashable]]
    unknown: str
    # The user's label for each list item. By default they are labelled with their paths.
    source_labels: list[Hashable] | None = None

    @property
    def column_keys(self) -> list[str]:
        return [*self.obs, *([] if self.source is None else [self.source])]


def obs_options(obs: Names | None, source: Source | None, categories: object, unknown: str) -> ObsOptions:
    check_unknown(unknown)
    source_labels: list[Hashable] | None = None
    if isinstance(source, Mapping) and len(source) == 1:
        ((source, given),) = source.items()
        source_labels = [given] if isinstance(given, str) else list(given)
    if source is not None and not isinstance(source, str):
        raise TypeError(f'source= names the column to add, as in source="file", and cannot be {source!r}.')
    if categories is not None and not isinstance(categories, Mapping):
        raise TypeError('categories= maps columns to labels, as in categories={"cell_type": ["B", "T"]}.')
    for name, value in (categories or {}).items():
        if isinstance(value, pd.DataFrame):  # Iterating it would give its column names.
            raise TypeError(
                f"categories= takes a list of labels for {name!r}, not a DataFrame. Pass one column."
            )
    # Copied, since the catalog is pickled and outlives the call. Sets, dicts and strings are refused later.
    labels = {
        name: value
        if isinstance(value, str | set | frozenset | Mapping) or not isinstance(value, Iterable)
        else list(value)
        for name, value in (categories or {}).items()
    }
    return ObsOptions(by_key(() if obs is None else obs, "obs"), source, labels, unknown, source_labels)


def open_options(missing_chunks: object) -> OpenOptions:
    """Return what the formats are to know of the arguments of `open`."""
    if missing_chunks not in ("error", "fill"):
        raise ValueError(f'missing_chunks= must be "error" or "fill", not {missing_chunks!r}.')
    return OpenOptions(fills_gaps=missing_chunks == "fill")


def by_key(names: Names, option: str) -> dict[str, str]:
    """Key a name, or each of a list, as it is spelled."""
    if isinstance(names, pd.DataFrame):  # Iterating it would give its column names.
        raise TypeError(f"{option}= takes names of what the data holds, not a DataFrame. {_remedy(option)}")
    if isinstance(names, Mapping):
        pairs = list(names.items())
    elif isinstance(names, str) or not isinstance(names, Iterable):
        pairs = [(names, names)]
    else:
        pairs = [(name, name) for name in (sorted(names) if isinstance(names, set | frozenset) else names)]
    if not all(isinstance(key, str) and isinstance(name, str) for key, name in pairs):
        raise TypeError(
            f"{option}= takes a name, a list of names or a dict from batch key to name: {names!r}. "
            + _remedy(option)
        )
    return {str(key): str(name) for key, name in pairs}


def _remedy(option: str) -> str:
    if option == "obs":
        return "To add columns of your own, write cells.join(table) or cells.assign(name=values)."
    return "To add a matrix of your own, put it in an AnnData, and open that."


def check_keys(options: ObsOptions, matrices: Iterable[str], *, masks: bool) -> None:
    """Refuse two things under one batch key."""
    claims = [("index", "the cells' row numbers")]
    for key in matrices:
        claims.append((key, "a matrix"))
        if masks:
            claims.append((f"{key}_present", f"the presence mask of {key!r}"))
    claims += [(key, "an obs column") for key in options.obs]
    if options.source is not None:
        claims.append((options.source, "source="))
    taken: dict[str, str] = {}
    for key, what in claims:
        if key in taken:
            raise ValueError(
                f"Batch keys collide: {key!r} would be both {taken[key]} and {what}. Rename one, as in "
                'obs={"new_key": "column"} or matrices={"new_key": "X"}.'
            )
        taken[key] = what


def var_column_of_each(var_names: object, n_datasets: int) -> list[str | None]:
    """Return for each dataset the var column that names its features, or None for the index."""
    if var_names is None or isinstance(var_names, str):
        return [var_names] * n_datasets
    columns = (
        list(var_names) if isinstance(var_names, Iterable) and not isinstance(var_names, Mapping) else []
    )
    if len(columns) != n_datasets or not all(column is None or isinstance(column, str) for column in columns):
        raise ValueError(
            f"var_names= takes the name of a var column, or one for each of the {n_datasets} items with None "
            "for the index. To choose features, use .select."
        )
    return columns
