"""Reads PATH with workers, where /dev/shm is too small for one window."""

import sys

import cellpipes
from tests.loading.data import right_epoch, wide_counts

if __name__ == "__main__":
    DATA = wide_counts()
    pipe = cellpipes.open(sys.argv[1]).shuffle(0).batch(64).densify().map(lambda batch: batch)
    with pipe.loader(workers=2) as loader:
        assert right_epoch(list(loader), DATA) != right_epoch(loader, DATA)
    print("done")
