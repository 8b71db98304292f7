"""Importance-sampling estimators that need no model, and what every estimator returns.

They see only the logged steps. If episodes were cut off after L steps, they estimate the value
within L steps; `Weights.cut_off` tells how much that leaves out.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.data.episodes import cluster_of
from jaxoff.data.tally import find_cells, recount
from jaxoff.estimators.model import estimate
from jaxoff.importance.weights import Weights, read_initial, relative
from jaxoff.runtime import Array, ArrayLike, divide, kernel, promoting, pytree, scatter
from jaxoff.solvers.evaluation import value

OVERFLOW = "the weighted returns overflow; check the behavior probabilities, or use float64"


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
    """Evaluate a statistic of the episodes' weights at 1, with a delta-method standard error.

    The statistic's gradient is each episode's influence.
    """
    size, cluster = weights.episodes.num_episodes, cluster_of(weights.episodes)
    value, influence = jax.value_and_grad(statistic)(jnp.ones(size, weights.decay.dtype))
    sums, groups = scatter(jnp.zeros_like(influence), cluster, influence), cluster.max() + 1
    stderr = jnp.sqrt((sums**2).sum() * groups / jnp.where(groups > 1, groups - 1, jnp.nan))
    ok = jnp.isfinite(value) & (weights.discount >= 0)
    fields = value, stderr.astype(value.dtype), value + size * influence
    return Estimate(*(jnp.where(ok, x, jnp.nan) for x in fields))


def average(weights: Weights, terms: Float[Array, " N"], weight: Array | float = 1) -> Estimate:
    """Return a weighted mean over the episodes that were logged from their start."""
    terms, weight = jnp.where(weights.started, terms, 0), weight * weights.started
    return linearised(weights, lambda x: (x * weight * terms).sum() / (x * weight).sum())


def checked(compute: Callable[..., Estimate], cause: str, weights: Weights, *rest: Any) -> Estimate:
    """Run an estimator, and raise with its likely cause if it is concrete and failed."""
    if not isinstance(weights, Weights):
        raise TypeError(f"expected the result of jo.importance.weigh, got {type(weights).__name__}")
    estimate = compute(weights, *rest)
    checks.require(~jnp.isnan(estimate.value), cause)
    return estimate


@promoting
def vanilla(weights: Weights) -> Estimate:
    """Average each episode's return times its weight: Karabag and Topcu's estimator. Unbiased.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.vanilla(weights).value)
    1.0
    """
    return checked(_vanilla, OVERFLOW, weights)


@promoting
def per_decision(weights: Weights) -> Estimate:
    """Weigh each reward only by the ratios up to its own step. Unbiased.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.per_decision(weights).value)
    1.0
    """
    return checked(_per_decision, OVERFLOW, weights)


@promoting
def self_normalized(weights: Weights) -> Estimate:
    """Return sum w G / sum w over the episodes' returns G. Biased, but within their range.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.self_normalized(weights).value)
    1.0
    """
    return checked(_self_normalized, "every episode has an action the target never takes", weights)


@kernel()
def _vanilla(weights: Weights) -> Estimate:
    returns = weights.total(weights.episodes.reward)
    return average(weights, jnp.exp(weights.episode_log_weight) * returns)


@kernel()
def _per_decision(weights: Weights) -> Estimate:
    return average(weights, weights.total(jnp.exp(weights.log_weight) * weights.episodes.reward))


@kernel()
def _self_normalized(weights: Weights) -> Estimate:
    returns = weights.total(weights.episodes.reward)
    return average(weights, returns, relative(weights.episode_log_weight))


@promoting
def marginalized(weights: Weights, *, initial: ArrayLike = None) -> Estimate:
    """Weigh each reward by its own step's ratio and by the target's occupancy of its state.

    The occupancy solves the flow equation of the chain whose row s is the ratio-weighted mean of
    the transitions logged from s: a stationary, self-normalised form of Xie, Ma and Wang (2019).
    No product of ratios appears, and cut-off episodes lose nothing. It is biased and consistent,
    and differs from the model-based estimate by keeping the noise in how often each action was
    logged. A state without weight takes the whole dataset's row.

    Args:
        weights: The weighed episodes.
        initial: The [S] start probabilities or the start state, if known.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.marginalized(weights).value)
    1.0
    """
    cause = "the weighted transitions have no value: they never end, or the target took no step"
    return checked(lambda w: _marginalized(*read_initial(w, initial)), cause, weights)


@kernel()
def _marginalized(weights: Weights, initial: Array | None) -> Estimate:
    cells, ratio = find_cells(weights.episodes), jnp.exp(weights.log_ratio)

    def statistic(episode_weight: Array) -> Array:
        counts = recount(weights.episodes, *cells, episode_weight, ratio)
        total = counts.visits.sum(axis=1, keepdims=True)
        policy = jnp.where(total > 0, divide(counts.visits, total), weights.target)
        model = estimate(counts, weights.discount, initial=initial)
        return jnp.where(total.any(), value(model, policy, horizon=weights.horizon), jnp.nan)

    return linearised(weights, statistic)
