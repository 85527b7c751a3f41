"""Benchmarks of cellpipes beside its peers. Run `python -m benchmarks --help` from the repository root."""

import cellpipes.simulate  # noqa: F401  # It makes mudata importable beside anndata 0.14.
