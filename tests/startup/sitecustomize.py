"""Runs at the start of each Python that a test launches, since conftest.py puts this folder on PYTHONPATH."""

import gc

# At the default of 700 objects, the cycle collector takes a third of the time of importing torch and anndata.
gc.set_threshold(200_000)
