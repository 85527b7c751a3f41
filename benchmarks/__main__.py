"""Generate the data, run the benchmarks, and save the figures as JSON."""

import argparse
import gc
import json
import re
import sys
import time
import warnings
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import machine, tables
from benchmarks.cases import CASES, OURS
from benchmarks.datasets import Datasets
from benchmarks.generate import CONVERTED, convert, generate
from benchmarks.processes import RemoteError, in_fresh_process
from benchmarks.race import race
from benchmarks.report import RESULTS
from benchmarks.scale import FULL, QUICK, Scale
from benchmarks.studies import (
    atlas,
    caching,
    latency,
    many_files,
    memory,
    parquet,
    partners,
    remote,
    screens,
    scvi_tools,
    stages,
    summaries,
    tokens,
)
from benchmarks.targets import Results
from benchmarks.work import Case

STUDIES = {
    "python-cost": stages.python_cost,
    "each-stage": stages.each_stage,
    "each-stage-tokens": tokens.each_stage,
    "token-chains": tokens.chains,
    "controls": partners.controls,
    "cell-load": screens.beside_cell_load,
    "cache-building": caching.building,
    "statistics-speed": summaries.speed,
    "statistics-memory": summaries.memory,
    "parquet": parquet.shuffled,
    "first-batch": latency.first_batch,
    "waiting": latency.waiting,
    "memory-epochs": memory.over_epochs,
    "memory-workers": memory.over_workers,
    "atlas-memory": atlas.memory,
    "many-files-opening": many_files.opening,
    "many-files-streaming": many_files.streaming,
    "remote-h5ad": remote.remote_h5ad,
    "scvi-quality": scvi_tools.quality,
    "scvi-speed": scvi_tools.speed,
}


def main() -> int:
    names = [case.name for case in CASES] + list(STUDIES)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"Benchmarks: {', '.join(names)}."
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression to find in names")
    parser.add_argument("--ours", action="store_true", help="leave out the peers and baselines")
    parser.add_argument("--quick", action="store_true", help="small data and one repeat, to try the code")
    parser.add_argument("--update", action="store_true", help="keep the other benchmarks in the output file")
    parser.add_argument("--data", type=Path, default=RESULTS.parent, help="the folder for the generated data")
    parser.add_argument(
        "--output", type=Path, help="default: results.json, or trial.json for a part, in --data"
    )
    options = parser.parse_args()
    if options.ours:
        names.remove("cell-load")
    chosen = [name for name in names if re.search(options.only, name)]
    if not chosen:
        parser.error(f"{options.only!r} matches none of {', '.join(names)}")
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for its memory accounting and page cache control")
    is_trial = options.quick or options.ours or (options.only and not options.update)
    output = options.output or options.data / ("trial.json" if is_trial else RESULTS.name)
    scale = QUICK if options.quick else FULL
    cases = {case.name: _ours_alone(case) if options.ours else case for case in CASES if case.name in chosen}

    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings(
        "ignore", "Sparse (CSR tensor support|invariant checks)|This DataLoader will create"
    )
    data = Datasets(options.data / scale.name)
    results: Results = {"races": {}, "studies": {}, "conversion": {}}
    if options.update and output.exists():
        results = json.loads(output.read_text())
    results |= {"machine": machine.describe(), "scale": asdict(scale)}
    results["conversion"] |= _set_up(list(cases.values()), data, scale)

    began = time.perf_counter()
    for name in chosen:
        print(f"\n## {name} (at {time.perf_counter() - began:.0f} s)", flush=True)
        if name in STUDIES:
            results["studies"][name] = _study(name, data, scale)
            print(results["studies"][name], flush=True)
        else:
            results["races"][name] = in_fresh_process(partial(race, cases[name], data, scale))
            print(tables.race_table(results["races"][name]), flush=True)
        output.write_text(json.dumps(results, indent=1))
    print(f"\n{tables.targets_table(results)}\n\nTook {time.perf_counter() - began:.0f} s. Saved {output}")

    entries = [entry for entries in results["races"].values() for entry in entries.values()]
    failures = sum("error" in entry for entry in [*entries, *results["studies"].values()])
    if failures:
        print(f"{failures} measurements failed; their errors are above.", file=sys.stderr)
    return 1 if failures else 0


def _ours_alone(case: Case) -> Case:
    return replace(case, contenders=tuple(each for each in case.contenders if each.label.startswith(OURS)))


def _set_up(cases: list[Case], data: Datasets, scale: Scale) -> dict[str, float]:
    """Import the loaders and write the data. Returns the conversion times of the stores needed."""
    contenders = [contender for case in cases for contender in case.contenders]
    for module in sorted({contender.module for contender in contenders}):
        try:
            import_module(f"benchmarks.contenders.{module}")
        except ModuleNotFoundError as error:
            sys.exit(f"{error}. Install benchmarks/requirements.txt, or pass --ours.")
    # All work is done in forks, so that each finds this process without threads and with an unused heap.
    in_fresh_process(lambda: generate(data.folder, scale))
    needs_stores = any(contender.work.dataset in CONVERTED for contender in contenders)
    conversion = in_fresh_process(lambda: convert(data.folder)) if needs_stores else {}
    # Otherwise a collection in a fork would walk, and so copy, every object of every imported library.
    gc.freeze()
    return conversion


def _study(name: str, data: Datasets, scale: Scale) -> dict[str, float] | dict[str, str]:
    try:
        return in_fresh_process(partial(STUDIES[name], data, scale))
    except RemoteError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    sys.exit(main())
