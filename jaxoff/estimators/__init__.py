"""Transition estimators: interchangeable functions from `(counts, discount)` to `Rows`.

`first_sample_counts` and `fixed_sample_counts` instead choose the samples that an estimator sees.
"""

from jaxoff.estimators.thinning import first_sample_counts, fixed_sample_counts
from jaxoff.estimators.transitions import (
    Estimator,
    Rows,
    deterministic_favored,
    dirichlet,
    minimax,
    projected,
    sample_mean,
)

__all__ = [
    "Estimator",
    "Rows",
    "deterministic_favored",
    "dirichlet",
    "first_sample_counts",
    "fixed_sample_counts",
    "minimax",
    "projected",
    "sample_mean",
]
