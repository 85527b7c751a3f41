"""Label codes under a recipe.

`apply` gives a pipe other codes than its cells have. Where the two disagree, the cells' labels would misread
the pipe's batches, so whichever comes second is refused: `apply`, or reading labels from the cells.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cellpipes._catalog.encoding import codes_agree, encode_column, unbox
from cellpipes._errors import listing
from cellpipes._feeds.selection import Selection, SelectionFeed
from cellpipes._imports import pd
from cellpipes._obs.results import decode
from cellpipes._partners.reading import alone, batch_categories, owners, partners_of, with_partners
from cellpipes._recipes.format import Recipe, plain_names
from cellpipes._torch.datapipes import IterDataPipe
from cellpipes._torch.nodes import feed_of


def with_codes(selection: Selection, recipe: Recipe, *, drops_unknown: bool) -> Selection:
    """Return the cells and their partners, with the recipe's code for each label."""
    own = _recoded(alone(selection), "", recipe, drops_unknown)
    for each in partners_of(selection):
        cells = _recoded(each.cells, f"{each.prefix}_", recipe, drops_unknown)
        recoded = {key: codes for key, codes in each.recoded.items() if key not in cells.saved_labels}
        own = with_partners(own, replace(each, cells=cells, recoded=recoded))
    return own


def _recoded(cells: Selection, prefix: str, recipe: Recipe, drops_unknown: bool) -> Selection:
    assert cells.catalog is not None
    drops_unknown |= cells.catalog.drops_unknown
    assigned, saved = dict(cells.assigned), dict(cells.saved_labels) | ({} if prefix else recipe.labels)
    for key in cells.columns:
        if prefix + key in recipe.numeric_columns and key in cells.categories:
            raise TypeError(
                f"The recipe has {prefix + key!r} as numbers, and these cells have it as labels, such as "
                f"{listing(cells.categories[key], 3)}. Convert it, and add it with .assign()."
            )
        # A partner's column has the codes of the cells' own, unless the recipe has some for it.
        if (labels := recipe.labels.get(prefix + key, recipe.labels.get(key))) is not None:
            series, saved[key] = cells.series(key).reset_index(drop=True), labels
            own = unbox(series).astype("category")
            own = own.cat.rename_categories(plain_names(own.cat.categories))
            assigned[key] = series, encode_column(own, prefix + key, labels, drops_unknown=drops_unknown)
    wide = cells.before_narrowing
    wide = None if wide is None else replace(wide, assigned=assigned, saved_labels=saved)
    return replace(cells, assigned=assigned, saved_labels=saved, before_narrowing=wide)


def note_applied(selection: Selection) -> None:
    """Note the recipe's labels for these cells and their partners, unless a user already holds others."""
    for cells, _ in owners(selection):
        assert cells.catalog is not None
        codings = cells.catalog.codings
        for key, shown in codings.shown:
            if key in cells.saved_labels:
                remedy = "Those of the cells were read before .apply(), so open the cells again and"
                _require_agreement(key, shown, cells.saved_labels[key], remedy)
        _note(codings.applied, cells.saved_labels)


def require_one_coding(cells: Selection, keys: Collection[str]) -> None:
    """Note that a user gets the labels of these keys, unless a recipe has given their codes other labels."""
    shown = {key: labels for key, labels in cells.categories.items() if key in keys}
    if cells.catalog is not None:
        for key, applied in cells.catalog.codings.applied:
            if key in shown:
                _require_agreement(key, shown[key], applied, "It was applied to these cells, so")
            elif key in keys:
                raise KeyError(
                    f"The codes of {key!r} come from a recipe, and not from these cells. Decode with the "
                    f"pipe that has it, as in pipe.labels({key!r}, codes)."
                )
        _note(cells.catalog.codings.shown, shown)


def _require_agreement(key: str, own: pd.Index, saved: pd.Index, remedy: str) -> None:
    if not codes_agree(plain_names(own), saved):
        raise ValueError(
            f"The codes of {key!r} stand for {listing(own, 3)} in these cells, and for {listing(saved, 3)} "
            f"in the recipe. {remedy} decode with the pipe that the codes belong to, as in "
            f"pipe.labels({key!r}, codes), or take the labels from recipe['labels'][{key!r}]."
        )


def _note(noted: list[tuple[str, pd.Index]], new: Mapping[str, pd.Index]) -> None:
    for key, labels in new.items():
        if not any(name == key and labels.equals(earlier) for name, earlier in noted):
            noted.append((key, labels))


def labels_of(pipe: IterDataPipe[Any], key: str, codes: Any) -> Any:
    if not isinstance(feed := feed_of(pipe), SelectionFeed):
        raise TypeError(".labels() cannot follow a third-party stage. Call it on the pipe before that.")
    return decode(batch_categories(feed.selection), key, codes)
