"""Intervals that hold a policy's value at any sample size."""

from jaxoff.certificates.api import betting, difference, intersection, joint, pairwise

__all__ = ["betting", "difference", "intersection", "joint", "pairwise"]
