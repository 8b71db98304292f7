"""Draws results with matplotlib. Each function takes an optional axis, and returns it."""

from jaxoff.plot.pairs import coverage, sensitivity, sensitivity_grid
from jaxoff.plot.reports import curve, intervals
from jaxoff.plot.studies import errors, performance, spread

__all__ = [
    "coverage",
    "curve",
    "errors",
    "intervals",
    "performance",
    "sensitivity",
    "sensitivity_grid",
    "spread",
]
