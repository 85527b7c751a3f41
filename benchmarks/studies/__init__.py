"""Every study, in the order of the manual's tables."""

from functools import partial

from benchmarks.cases import CASES
from benchmarks.race import race
from benchmarks.studies import (
    atlas,
    beyond_memory,
    count_tables,
    fragments,
    latency,
    launches,
    many_files,
    mapping,
    parallel,
    parquet,
    remote,
    remote_list,
    screens,
    scvi_tools,
    summaries,
    ten_million,
    whole_job,
    writing,
)
from benchmarks.study import Study
from benchmarks.work import Case


def _as_study(case: Case) -> Study:
    return Study(
        case.name,
        case.title,
        f"The speed is the median of {case.repeats} repeats. {case.note}".strip(),
        partial(race, case),
        lambda data: [data.path(contender.work.dataset) for contender in case.contenders],
    )


STUDIES = [
    *map(_as_study, CASES),
    ten_million.STUDY,
    beyond_memory.STUDY,
    *screens.STUDIES,
    parquet.STUDY,
    summaries.STUDY,
    whole_job.STUDY,
    writing.STUDY,
    count_tables.STUDY,
    fragments.STUDY,
    parallel.STUDY,
    *latency.STUDIES,
    launches.STUDY,
    atlas.STUDY,
    many_files.STUDY,
    mapping.STUDY,
    remote.STUDY,
    remote_list.STUDY,
    scvi_tools.STUDY,
]
