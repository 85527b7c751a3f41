"""Run the benchmarks, and save their rows in benchmarks/results.json."""

import argparse
import datetime
import re
import sys
import time
from functools import partial
from pathlib import Path

import cellpipes
from benchmarks import against, results, tables, targets
from benchmarks.cases import HEADLINE
from benchmarks.datasets import Datasets
from benchmarks.processes import RemoteError, describe_machine, in_fresh_process, silence_advice
from benchmarks.scale import FULL, QUICK
from benchmarks.studies import STUDIES
from benchmarks.study import Study


def main() -> int:
    names = ", ".join(study.name for study in STUDIES)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=f"Studies: {names}.")
    add = parser.add_argument
    add("--only", default="", metavar="PATTERN", help="a regular expression to find in the studies' names")
    add("--against", type=Path, metavar="CHECKOUT", help="compare cellpipes with another checkout instead")
    add("--generate", action="store_true", help="write the data, and measure nothing")
    add("--quick", action="store_true", help="try the code on small data, and save nothing")
    add("--data", type=Path, default=Path(__file__).with_name("data"), help="the folder for the data")
    options = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the benchmarks need Linux, for its memory accounting and page cache control")
    if options.against and not (options.against / "pipes" / "cellpipes").is_dir():
        parser.error(f"{options.against} has no pipes/cellpipes; name the root of a checkout")
    offered = HEADLINE if options.against else STUDIES
    if not (chosen := [each for each in offered if re.search(options.only, each.name)]):
        parser.error(f"{options.only!r} matches none of {', '.join(each.name for each in offered)}")

    silence_advice()
    scale = QUICK if options.quick else FULL
    data = Datasets(options.data.resolve() / scale.name, scale)
    if options.against:
        print(against.compare(chosen, data, options.against))
        return 0
    for study in chosen:
        study.generate(data)
    return 0 if options.generate else _run(chosen, data)


def _run(studies: list[Study], data: Datasets) -> int:
    """Save each study's rows as it ends. One that fails keeps its old rows, and does not stop the others."""
    found, failed, machine, began = {}, [], describe_machine(), time.perf_counter()
    print(f"Measuring {Path(cellpipes.__file__).parent}, on {machine}.")
    for study in studies:
        print(f"\n## {study.name} (at {time.perf_counter() - began:.0f} s)", flush=True)
        try:
            rows = in_fresh_process(partial(study.run, data))
        except RemoteError as error:
            rows = [results.Row(study.name, error=str(error))]
            print(error, file=sys.stderr)
        print(tables.of_rows(rows), flush=True)
        table = results.Table(study.title, study.method, machine, datetime.date.today().isoformat(), rows)
        own_targets = [target for target in targets.TARGETS if target.study == study.name]
        if any(row.error for row in rows) or any(t.value({study.name: table}) is None for t in own_targets):
            failed.append(study.name)
            continue
        found[study.name] = table
        if data.scale == FULL:
            saved = results.load(results.RESULTS) | found
            results.save({s.name: saved[s.name] for s in STUDIES if s.name in saved}, results.RESULTS)
    print(f"\n{targets.scorecard(found)}\n\nThis took {time.perf_counter() - began:.0f} s.")
    if failed:
        print(f"These failed or lack a target's row, so were not saved: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
