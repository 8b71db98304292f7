"""What every importance-sampling estimator returns."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, pytree, scatter
from jaxoff.data.episodes import cluster_of
from jaxoff.importance.weights import Weights


@pytree
class Estimate:
    """An estimate and its spread. All NaN if it failed on traced inputs; concrete ones raise.

    Attributes:
        value: The estimate.
        stderr: Its standard error, by cluster if the episodes have clusters; NaN if there is only
            one. Heavy-tailed weights make it too small: see `Weights.effective_size`.
        terms: One number per episode. Their mean is `value`, and to first order the estimate
            varies as that mean does.
    """

    value: Float[Array, ""]
    stderr: Float[Array, ""]
    terms: Float[Array, " N"]


def linearised(weights: Weights, statistic: Callable[[Array], Array]) -> Estimate:
    """Evaluate a function of how much each episode counts, whose gradient is their influence."""
    size, cluster = weights.episodes.num_episodes, cluster_of(weights.episodes)
    value, influence = jax.value_and_grad(statistic)(jnp.ones(size, weights.decay.dtype))
    sums, groups = scatter(jnp.zeros_like(influence), cluster, influence), cluster.max() + 1
    stderr = jnp.sqrt((sums**2).sum() * groups / jnp.where(groups > 1, groups - 1, jnp.nan))
    ok = jnp.isfinite(value) & (weights.discount >= 0)
    fields = value, stderr.astype(value.dtype), value + size * influence
    return Estimate(*(jnp.where(ok, x, jnp.nan) for x in fields))


def average(weights: Weights, terms: Float[Array, " N"], weight: Array | float = 1) -> Estimate:
    """Return a weighted mean over the episodes that show their start."""
    terms, weight = jnp.where(weights.started, terms, 0), weight * weights.started
    return linearised(weights, lambda x: (x * weight * terms).sum() / (x * weight).sum())


def checked(compute: Callable[..., Estimate], cause: str, weights: Weights, *rest: Any) -> Estimate:
    """Run an estimator, and raise with its likely cause if it is concrete and failed."""
    if not isinstance(weights, Weights):
        raise TypeError(f"expected the result of jo.importance.weigh, got {type(weights).__name__}")
    estimate = compute(weights, *rest)
    checks.require(~jnp.isnan(estimate.value), cause)
    return estimate


OVERFLOW = "the weighted returns overflow; check the behavior probabilities, or use float64"
