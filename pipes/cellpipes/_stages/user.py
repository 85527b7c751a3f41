"""The stages that bring in users' functions and objects."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import name_of, require_result, user_code
from cellpipes._stages.schema import DescribedStage, RandomStage, Schema, require_mapping, value_at
from cellpipes._values.containers import Attached, with_items


class MapStage(RandomStage):
    name = "map"
    calls_user_code = True
    # The matrices whose order of features is checked, as `_torch/feature_order.py` does.
    checked_keys: tuple[str, ...] = ()

    def __init__(self, function: Callable[..., Any], takes_generator: bool) -> None:
        if not callable(function):
            raise TypeError(f".map() takes a function, not {type(function).__name__}.")
        self.function, self.takes_generator = function, takes_generator

    def __repr__(self) -> str:
        return f"map({name_of(self.function)})"

    def schema_after(self, schema: Schema) -> Schema:
        return replace(schema, is_complete=False)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        seed = derive_seed("map", self.ordinal, *info.key)
        generator = (np.random.default_rng(seed),) if self.takes_generator else ()
        with user_code(seed):
            result = self.function(batch, *generator)
        return require_result(result, self.function, "map function")


class AttachStage(DescribedStage):
    name = "attach"
    main_process_only = calls_user_code = is_cellwise = True

    def __init__(self, schema: Schema, key: str, objects: Any, n_rows: int | None) -> None:
        schema.require_free(key, self.name)
        is_list = hasattr(objects, "__len__") and not isinstance(objects, Mapping)
        if is_list and n_rows not in (None, len(objects)):
            raise ValueError(
                f".attach() got {len(objects)} objects, but the source has {n_rows} rows. "
                "It needs one for each, since subsets and splits keep their cells' row numbers."
            )
        self.key, self.objects = key, objects
        # A map may have dropped or reordered cells, so where there is an index, it decides.
        self.by_index = schema.has_index

    def __repr__(self) -> str:
        return f"attach({self.key!r})"

    def schema_after(self, schema: Schema) -> Schema:
        return schema.with_keys(self.key)

    def __call__(self, batch: Any, info: BatchInfo, resources: Resources) -> Any:
        require_mapping(batch, self.name)
        rows = value_at(batch, "index", self.name) if self.by_index or info.rows is None else info.rows
        objects = getattr(self.objects, "iloc", self.objects)
        numbers = rows.tolist() if hasattr(rows, "tolist") else rows
        return with_items(batch, {self.key: Attached(objects[number] for number in numbers)})
