"""Simulated single-cell data, for examples, tests and benchmarks."""

from cellpipes.simulate._multiome import multiome
from cellpipes.simulate._screen import screen
from cellpipes.simulate._tahoe import tahoe

__all__ = ["multiome", "screen", "tahoe"]
