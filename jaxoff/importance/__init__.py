"""Importance sampling: `weigh` the episodes once, then pass the result to any estimator."""

from jaxoff.importance.doubly_robust_estimator import doubly_robust
from jaxoff.importance.estimators import (
    Estimate,
    marginalized,
    per_decision,
    self_normalized,
    vanilla,
)
from jaxoff.importance.normalized import magic, weighted_doubly_robust, weighted_per_decision
from jaxoff.importance.theory import Mismatch, growth_rate, log_required_episodes, mismatch
from jaxoff.importance.weights import Weights, weigh

__all__ = [
    "Estimate",
    "Mismatch",
    "Weights",
    "doubly_robust",
    "growth_rate",
    "log_required_episodes",
    "magic",
    "marginalized",
    "mismatch",
    "per_decision",
    "self_normalized",
    "vanilla",
    "weigh",
    "weighted_doubly_robust",
    "weighted_per_decision",
]
