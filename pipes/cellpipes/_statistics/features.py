"""`Batches.statistics`: a table of features, or of groups and features."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._errors import listing, warn
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._stages.schema import MatrixSchema
from cellpipes._stages.transforms import MatrixStage
from cellpipes._statistics.cells import Groups
from cellpipes._statistics.moments import find_moments
from cellpipes._statistics.passes import Pass, pass_over
from cellpipes._torch import external
from cellpipes._torch.known_batches import schema_of
from cellpipes._torch.nodes import StageNode
from cellpipes._types import Array


def feature_statistics(pipe: IterDataPipe[Any], key: str, by: str | Sequence[str] | None) -> pd.DataFrame:
    schema_of(pipe).require_matrix(key, "statistics")
    if (matrix := schema_of(pipe).matrices.get(key)) is None:
        _require_like_columns(list(_last_known(pipe, key)), key)
    over = pass_over(pipe, key)
    groups = None if by is None else Groups(over, by)
    moments = find_moments(over, groups, "statistics")
    width = moments.mean.shape[1]
    if matrix is None:
        _warn_of_absent_cells(over)
    elif matrix.width != width:
        _require_like_columns([matrix], key)
    names = matrix.var().index if matrix is not None and matrix.width == width else pd.RangeIndex(width)
    if not moments.is_finite:
        spoiled = names[np.isnan(moments.total).any(axis=0)]
        warn(
            f"{key!r} has NaN or infinite values in {listing(spoiled, 3)}, so their mean, var and total are "
            "NaN. Leave those cells out with .subset(), or replace the values in a .map()."
        )
    columns = {"mean": moments.mean, "var": moments.var, "n_cells": moments.n_nonzero, "total": moments.total}
    index = names if groups is None else _by_group_and_feature(groups.labels, names)
    # With thousands of groups the table takes gigabytes, so it is not copied.
    return pd.DataFrame({name: values.reshape(-1) for name, values in columns.items()}, index, copy=False)


def _last_known(pipe: Any, key: str) -> Iterator[MatrixSchema]:
    """Yield the matrix as each branch of the pipe last knew it."""
    if isinstance(pipe, IterDataPipe) and (matrix := schema_of(pipe).matrices.get(key)) is not None:
        yield matrix
        return
    stage = pipe._stage.value if isinstance(pipe, StageNode) else None
    earlier_key = stage.key if isinstance(stage, MatrixStage) and stage.out == key else key
    for source in external.sources(pipe):
        yield from _last_known(source, earlier_key)


def _require_like_columns(known: Sequence[MatrixSchema], key: str) -> None:
    """Refuse to add up a matrix's columns by position where what was known of it shows that to be wrong."""
    if any(not matrix.var().index.equals(known[0].var().index) for matrix in known[1:]):
        raise ValueError(
            f"The pipes that are combined here differ in the features of {key!r} or in their order, so a "
            "column is not one feature. Open the files in one call, as a list, or give each pipe the same "
            f".select({key!r}, names) before you combine them."
        )
    if any(matrix.has_gaps() for matrix in known):
        raise ValueError(
            f"Some cells did not measure all features of {key!r}, and a .map() or a third-party stage hides "
            "which zeros are real. Take the statistics before that stage, and choose features with .select()."
        )


def _warn_of_absent_cells(over: Pass) -> None:
    is_new = not any(over.key in each.schema.matrices for each in over.selections)
    if is_new and not all(mask.all() for each in over.selections for mask in _presence(each)):
        warn(
            f"Some cells lack a modality, but a .map() or a third-party stage made {over.key!r}, so all "
            "cells count. Keep the matrix under its own key, or .subset() the cells that have it."
        )


def _presence(selection: Selection) -> list[Array]:
    return [selection.pick(mask) for mask in selection.catalog.present.values()] if selection.catalog else []


def _by_group_and_feature(labels: pd.DataFrame, features: pd.Index) -> pd.MultiIndex:
    outer = pd.MultiIndex.from_frame(labels)
    codes, distinct = features.factorize()
    codes = codes.astype(np.min_scalar_type(-1 - len(distinct)))
    return pd.MultiIndex(
        levels=[*outer.levels, distinct],
        codes=[*(np.repeat(own, len(features)) for own in outer.codes), np.tile(codes, len(labels))],
        names=[*outer.names, features.name or "feature"],
        verify_integrity=False,
    )
