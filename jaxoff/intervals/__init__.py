"""Approximate confidence intervals for the model-based estimate, as `jit` and `vmap` kernels."""

from jaxoff.intervals.analysis import Interval
from jaxoff.intervals.api import bootstrap, delta_method
from jaxoff.intervals.average import average_reward

__all__ = ["Interval", "average_reward", "bootstrap", "delta_method"]
