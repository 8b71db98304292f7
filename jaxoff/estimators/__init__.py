"""Transition estimators: interchangeable functions from `(counts, discount)` to `Rows`.

`first_sample_counts` and `fixed_sample_counts` instead choose the samples that an estimator sees.
"""

from jaxoff.estimators.projection import projected
from jaxoff.estimators.pseudocounts import deterministic_favored, dirichlet, minimax
from jaxoff.estimators.rows import Estimator, Rows, sample_mean
from jaxoff.estimators.thinning import first_sample_counts, fixed_sample_counts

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
