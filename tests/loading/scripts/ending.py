"""Takes a few batches, prints its workers' ids, and then ends as HOW says."""

import signal
import sys
import time

import cellpipes
from tests.loading.processes import children

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    HOW, METHOD, PATH = sys.argv[1:]
    pipe = cellpipes.open(PATH).shuffle(0).batch(32)
    first = next(iter(pipe))["index"]
    stuck = pipe.map(lambda batch: batch if batch["index"].equal(first) else time.sleep(1000))
    loaders = [
        pipe.densify().loader(),
        pipe.loader(1, start_method=METHOD),
        stuck.loader(1, start_method=METHOD),
    ]
    running = [iter(loader) for loader in loaders]
    for batches in running:
        for _ in batches:
            break
    print(*children(), flush=True)
    if HOW == "wait":
        next(running[-1])
