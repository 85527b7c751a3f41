"""Ends with loaders and iterators that are dropped only after our modules' globals have been cleared."""

import os
import sys

import cellpipes
from cellpipes._torch.dataloader2 import DataLoader2

if __name__ == "__main__":
    pipe = cellpipes.open(sys.argv[1]).shuffle(0).batch(32)
    closed, running, working = pipe.loader(), pipe.loader(), pipe.loader(1)
    stock = DataLoader2(pipe, reading_service=cellpipes.ReadingService())
    with closed:
        list(closed)
    iterators = [iter(each) for each in (running, working, stock, pipe, pipe.as_dataset())]
    for iterator in iterators:
        next(iterator)
    # Python clears the modules that something still refers to, the oldest last.
    os.kept = [closed, running, working, stock, iterators], list(sys.modules.values())
