"""Simulated single-cell data, for examples, tests and benchmarks."""

from cellpipes.simulate._arc import arc
from cellpipes.simulate._counts import multiome, screen
from cellpipes.simulate._tahoe import tahoe

__all__ = ["arc", "multiome", "screen", "tahoe"]
