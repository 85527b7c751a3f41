"""`Batches.statistics`: a table of features, or of groups and features."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterDataPipe

from cellpipes._datapipes.known_batches import schema_of
from cellpipes._errors import listing
from cellpipes._feeds.selection import Selection
from cellpipes._imports import pd
from cellpipes._statistics.cells import Groups
from cellpipes._statistics.moments import find_moments
from cellpipes._statistics.passes import Pass, pass_over
from cellpipes._types import Array


def feature_statistics(pipe: IterDataPipe[Any], key: str, by: str | Sequence[str] | None) -> pd.DataFrame:
    schema_of(pipe).require_matrix(key, "statistics")
    over = pass_over(pipe, key)
    groups = None if by is None else Groups(over, by)
    moments = find_moments(over, groups, "statistics")
    matrix, width = over.schema.matrices.get(key), moments.mean.shape[1]
    if matrix is not None and matrix.width == width:
        names = matrix.var().index
    else:
        names = pd.RangeIndex(width)
        _warn_of_unmeasured(over)
    if matrix is None:
        _warn_of_unknown_matrix(over)
    if not moments.is_finite:
        spoiled = names[np.isnan(moments.total).any(axis=0)]
        warnings.warn(
            f"{key!r} has NaN or infinite values in {listing(spoiled, 3)}, so their mean, var and total are "
            "NaN. Leave those cells out with .subset(), or replace the values in a .map().",
            stacklevel=3,
        )
    columns = {"mean": moments.mean, "var": moments.var, "n_cells": moments.n_nonzero, "total": moments.total}
    index = names if groups is None else _by_group_and_feature(groups.labels, names)
    # With thousands of groups the table takes gigabytes, so it is not copied.
    return pd.DataFrame({name: values.reshape(-1) for name, values in columns.items()}, index, copy=False)


def _warn_of_unmeasured(over: Pass) -> None:
    sources = [selection.schema.matrices.get(over.key) for selection in over.selections]
    tables = [
        matrix.measured().patterns for matrix in (over.schema.matrices.get(over.key), *sources) if matrix
    ]
    if any((table.any(axis=1) != table.all(axis=1)).any() for table in tables):
        warnings.warn(
            f"Some files lack features of {over.key!r}, but a .map() or a third-party stage hides which "
            "feature is which, so those count as zeros. Choose features with .select() instead.",
            stacklevel=4,
        )


def _warn_of_unknown_matrix(over: Pass) -> None:
    """Warn where the sources suggest that adding up this matrix's columns is wrong."""
    sources = [each.schema.matrices[over.key] for each in over.selections if over.key in each.schema.matrices]
    if any(not matrix.var().index.equals(sources[0].var().index) for matrix in sources[1:]):
        warnings.warn(
            f"The pipe's sources differ in the features of {over.key!r} or in their order, and columns are "
            "added up by position. To match them by name, open the files in one call, as a list.",
            stacklevel=4,
        )
    masks = [mask for each in over.selections for mask in _presence(each)]
    if not sources and not all(mask.all() for mask in masks):
        warnings.warn(
            f"Some cells lack a modality, but a .map() or a third-party stage made {over.key!r}, so all "
            "cells count. Keep the matrix under its own key, or .subset() the cells that have it.",
            stacklevel=4,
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
