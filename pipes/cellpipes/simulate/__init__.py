"""Simulated single-cell data, for examples, tests and benchmarks."""

from cellpipes.simulate._counts import multiome, screen
from cellpipes.simulate._tahoe import tahoe

__all__ = ["multiome", "screen", "tahoe"]
