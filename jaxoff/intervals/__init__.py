"""Approximate confidence intervals for the model-based estimate, as `jit` and `vmap` kernels."""

from jaxoff.intervals.analysis import Interval
from jaxoff.intervals.api import bootstrap, delta_method

__all__ = ["Interval", "bootstrap", "delta_method"]
