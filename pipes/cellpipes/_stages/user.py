"""The stages that bring in users' functions and objects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellpipes._engine.stage import BatchInfo
from cellpipes._plan.seeds import derive_seed
from cellpipes._runtime.resources import Resources
from cellpipes._runtime.seeding import name_of, require_result, user_code
from cellpipes._stages.schema import DescribedStage, Schema, require_mapping, value_at
from cellpipes._values.containers import Attached, with_items


@dataclass(frozen=True, eq=False, repr=False)
class MapStage(DescribedStage):
    function: Callable[..., Any]
    takes_generator: bool
    # Its place among the pipe's maps, so that each has its own random numbers.
    ordinal: int

    name = "map"

    @property
    def calls_user_code(self) -> bool:
        return True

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


@dataclass(frozen=True, eq=False, repr=False)
class AttachStage(DescribedStage):
    key: str
    objects: Any
    # A map may have dropped or reordered cells, so where there is an index, it decides.
    by_index: bool

    name = "attach"
    main_process_only = True

    @property
    def calls_user_code(self) -> bool:
        return True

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
