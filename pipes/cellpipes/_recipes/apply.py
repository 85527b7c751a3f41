"""Give other cells the features and label codes of a recipe, and then its stages.

Each matrix first gets the features that the recipe's source had, in their order. So a cell gets the same
values from any file, whatever else that file holds.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from cellpipes._errors import check_choice, listing, warn
from cellpipes._imports import pd
from cellpipes._narrow.needs import Node, trace
from cellpipes._partners.reading import owners
from cellpipes._recipes.format import Recipe, malformed, plain_names, read_recipe
from cellpipes._recipes.labels import note_applied, with_codes
from cellpipes._recipes.save import cells_feed, unmeasured_in
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import Columns
from cellpipes._statistics.components import Components
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import flatten, pipe_over, schema_of
from cellpipes._types import Array

P = TypeVar("P", bound=IterDataPipe[Any])

_OTHER_NAMES = "open(var_names=...) picks other names, and open(peaks=...) counts other peaks"


def apply_recipe(
    pipe: IterDataPipe[Any],
    stored: object,
    missing: str,
    unknown: str,
    wrap: Callable[[IterDataPipe[Any]], P],
) -> P:
    """Return the pipe with the recipe's stages. `wrap` gives a datapipe the methods that add them."""
    check_choice("missing", missing, "error", "zero")
    check_choice("unknown", unknown, "error", "missing")
    recipe, feed, schema = read_recipe(stored), cells_feed(pipe, "apply"), schema_of(pipe)
    if not schema.is_complete:
        raise TypeError(".apply() matches features and labels by name, so it comes before any .map().")
    recipe = _without_absent(recipe, list(schema.matrices))
    feed = feed.over(with_codes(feed.selection, recipe, drops_unknown=unknown == "missing"))
    made: Any = wrap(pipe_over(feed, flatten(pipe)[1]))

    matches = {key: _Match(key, schema.matrices[key], wanted) for key, wanted in recipe.features.items()}
    for key, match in matches.items():
        made = made if match.is_same else made.select(key, Columns(match.sources, match.wanted))
    n_earlier = len(flatten(made)[1])
    for number, (name, arguments) in enumerate(recipe.stages, 1):
        try:
            made = _add_stage(made, name, dict(arguments))
        except (KeyError, TypeError, ValueError) as error:
            error.add_note(f"In stage {number} of the recipe, {name}.")
            raise
    cells_of = {prefix: cells for cells, prefix in owners(feed.selection)}
    for key, uses in trace(matches, flatten(made)[1][n_earlier:]).items():
        matrix = schema.matrices[key]
        gaps = unmeasured_in(cells_of[matrix.origin.prefix], key, matrix)
        try:
            matches[key].check(uses, missing, gaps, recipe.unmeasured.get(key, gaps[:0]))
        except KeyError as error:
            if key not in _transformed(recipe) and len(matches) > 1:
                error.add_note(f"If the model does not use {key!r}, leave it out with open(matrices=[...]).")
            raise
    note_applied(feed.selection)
    return made  # type: ignore[no-any-return]


def _transformed(recipe: Recipe) -> set[str]:
    """Return the keys that the stages work on. A `densify` with no keys is saved with all that there were."""
    return {arguments["key"] for name, arguments in recipe.stages if name != "densify"}


def _without_absent(recipe: Recipe, keys: list[str]) -> Recipe:
    """Leave out the matrices that the cells lack, if no stage works on them and another remains."""
    absent = [key for key in recipe.features if key not in keys]
    needed = [key for key in absent if key in _transformed(recipe)]
    if needed := needed or (absent if len(absent) == len(recipe.features) else []):
        element = "'X'" if keys == ["X"] else "..."
        raise KeyError(
            f"The recipe needs the matrix {needed[0]!r}, and these cells have {keys}. Give one that key, as "
            f"in open(data, matrices={{{needed[0]!r}: {element}}}). If it holds controls or neighbours, call "
            ".pair() or .neighbors() before .apply()."
        )
    stages = []
    for name, arguments in recipe.stages:
        if name != "densify":
            stages.append((name, arguments))
        elif dense := [key for key in arguments["keys"] if key not in absent]:
            stages.append((name, arguments | {"keys": dense}))
    features = {key: names for key, names in recipe.features.items() if key in keys}
    return recipe._replace(features=features, stages=stages)


class _Match:
    """The column of a matrix for each feature of a recipe, or -1. Repeats of a name are paired in order."""

    def __init__(self, key: str, matrix: MatrixSchema, wanted: pd.Index | int) -> None:
        self._key, self._own = key, plain_names(matrix.var().index)
        if isinstance(wanted, int):
            if wanted != matrix.width:
                raise ValueError(
                    f"The recipe has {wanted:,} features of {key!r}, which have no names to be matched by, "
                    f"and these cells have {matrix.width:,}."
                )
            wanted = self._own
        self.wanted, self.is_same = wanted, wanted.equals(self._own)
        if self.is_same:
            self.sources = np.arange(len(wanted))
        else:
            self.sources = _numbered(self._own).get_indexer(_numbered(wanted)).astype(np.int64)

    def check(self, uses: Node, missing: str, gaps: Array, recipes_gaps: Array) -> None:
        """Refuse what the stages would miss or confuse. A feature that they never look at may be absent.

        The gaps are columns that some cells did not measure. A model has met those of the recipe.
        """
        if self.is_same and not len(gaps):
            return
        kept, used = (self._as_mask(uses.needed(for_sums=for_sums)) for for_sums in (False, True))
        if not self.is_same:
            self._require_distinct(kept, used)
        is_new_gap = used & np.isin(self.sources, gaps) & ~np.isin(np.arange(len(used)), recipes_gaps)
        if not (is_lacking := is_new_gap | (used & (self.sources < 0))).any():
            return
        n_lacking, n_used, n_kept = (int(mask.sum()) for mask in (is_lacking, used, is_lacking & kept))
        lack = (
            f"{self._key!r} lacks {n_lacking:,} of the {n_used:,} features that the recipe uses "
            f"({n_lacking / n_used:.1%}), such as {listing(self.wanted[is_lacking], 3)}."
        )
        if is_new_gap.any():
            lack += (
                f" It lists {is_new_gap.sum():,} of them, but some cells did not measure those, as after an "
                "outer join, or with peaks= and no fragments=True."
            )
        elif 2 * n_lacking > n_used:  # A few peaks of another sample may be equal by chance.
            lack += f" Its own are named like {listing(self._own, 3)}; {_OTHER_NAMES}."
        if n_lacking == n_used and not is_new_gap.any():
            raise KeyError(lack)
        if kept.sum() < n_used:
            lack += (
                f" Of the {kept.sum():,} that reach the batches it lacks {n_kept:,} "
                f"({n_kept / kept.sum():.1%}), and the others count only towards totals."
            )
        if missing == "error":
            raise KeyError(f'{lack} Pass missing="zero" to fill them with zeros.')
        warn(f"{lack} They are filled with zeros.")

    def _as_mask(self, columns: Array | None) -> Array:
        mask = np.zeros(len(self.wanted), bool)
        mask[slice(None) if columns is None else columns] = True
        return mask

    def _require_distinct(self, kept: Array, used: Array) -> None:
        """A name may repeat only where all its columns go into the same sums, and so in any order."""
        wanted, own = self.wanted, self._own
        is_repeated = wanted.duplicated(keep=False) | wanted.isin(own[own.duplicated()])
        surplus = own[_numbered(wanted).get_indexer(_numbered(own)) < 0]
        is_unclear = kept | wanted.isin(wanted[~used]) | wanted.isin(surplus)
        if len(unclear := wanted[is_repeated & is_unclear & used]):
            raise ValueError(
                f"The feature name {unclear[0]!r} occurs more than once in {self._key!r} or in the recipe, "
                "so they cannot be matched. Open both with var_names= set to a column of unique ids."
            )


def _numbered(names: pd.Index) -> pd.MultiIndex:
    """Pair each name with the number of times that it has come before."""
    codes = pd.Series(names.factorize()[0])
    return pd.MultiIndex.from_arrays([names.astype(object), codes.groupby(codes).cumcount()])


def _add_stage(pipe: Any, name: str, arguments: dict[str, Any]) -> Any:
    """Call the stage's method, with the arguments that are stored by column put back under their names."""
    if name == "densify":
        return pipe.densify(*arguments["keys"], dtype=arguments["dtype"])
    if arguments["key"] not in pipe.var:
        raise malformed(f"it has no matrix {arguments['key']!r}")
    names = schema_of(pipe).matrices[arguments["key"]].var().index
    if name == "select":
        arguments["features"] = _checked_columns(arguments.pop("columns"), arguments.pop("names"), len(names))
    for entry, table in arguments.items():
        if isinstance(table, np.ndarray) and len(table) != len(names):
            raise malformed(f"{entry!r} has {len(table):,} entries for {len(names):,} features")
    if name == "project":
        return pipe.project(arguments["key"], _components(arguments, names), out=arguments["out"])
    columns = {column: arguments.pop(column) for column in ("mean", "var") if column in arguments}
    if columns.get("mean") is not None:
        arguments["statistics"] = pd.DataFrame(columns, names)
    if (tokens := arguments.get("vocabulary")) is not None:
        arguments["vocabulary"] = pd.Series(tokens, names)[(tokens >= 0) & ~names.duplicated()]
    return getattr(pipe, name)(**arguments)


def _components(arguments: Mapping[str, Any], features: pd.Index) -> Components:
    loadings, names = arguments["loadings"], arguments["names"]
    if loadings.shape[1] != len(names):
        raise malformed(f"it has {len(names)} names for {loadings.shape[1]} components")
    unknown = pd.Series(np.nan, names)  # Scores do not depend on the variances.
    return Components(
        pd.DataFrame(loadings, features, names), pd.Series(arguments["mean"], features), unknown, unknown
    )


def _checked_columns(sources: Array, names: pd.Index | None, width: int) -> Columns:
    found = sources[sources != -1]
    are_valid = len(found) and 0 <= found.min() <= found.max() < width and len(set(found)) == len(found)
    if not are_valid or (len(found) if names is None else len(names)) != len(sources):
        raise malformed(f"its columns are not distinct ones of {width:,}, or do not fit its names")
    return Columns(sources, names)
