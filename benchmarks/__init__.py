"""Benchmarks of cellpipes beside its peers. Run `python -m benchmarks --help` from the repository root."""

import hdf5plugin  # noqa: F401  # Lets every contender read the Blosc and zstd files.

import cellpipes.simulate  # noqa: F401  # It makes mudata importable beside anndata 0.14.
