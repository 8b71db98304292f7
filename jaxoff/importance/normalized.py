"""Estimators that divide each step's weights by their sum over the episodes.

An episode that has ended keeps its last weight and earns nothing, as if it were absorbed. Leaving
it out of the later sums would make the estimates inconsistent.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.episodes import cluster_of
from jaxoff.data.mdp import MDP
from jaxoff.importance.doubly_robust_estimator import predictions, with_model
from jaxoff.importance.estimators import OVERFLOW, Estimate, checked, linearised
from jaxoff.importance.simplex import least_quadratic
from jaxoff.importance.weights import Weights
from jaxoff.runtime import Array, ArrayLike, divide, kernel, lookup, promoting, scatter
from jaxoff.sampling.bits import check_key

LENGTHS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_TAIL = 0.05  # MAGIC measures bias from a 90% interval.
_CACHED = 2**16  # Resamples are taken together up to this many steps in all.


class _Shares:
    """The weights of each of L steps, relative to the largest at that step."""

    def __init__(self, weights: Weights) -> None:
        episodes, size = weights.episodes, min(weights.episodes.capacity, weights.horizon or np.inf)
        self.episode = jnp.minimum(episodes.episode, episodes.num_episodes - 1)
        counted = episodes.mask & (weights.step < size) & lookup(weights.started, self.episode)
        self.step, self.size = jnp.where(counted, weights.step, 0), int(size)
        self.end = jnp.minimum(episodes.lengths, size)
        running = jnp.where(counted, weights.log_weight, -jnp.inf)
        ended = jnp.where(self.end < size, weights.episode_log_weight, -jnp.inf)
        # One scale serves the ended episodes, since a weight rises k-fold with a chance of 1 / k.
        top = jax.lax.stop_gradient(_finite(ended.max()))
        self.ended = jnp.exp(ended - top)
        self.all_ended = jax.lax.stop_gradient(self._ended_by_step(self.ended))
        log_ended = jnp.log(self.all_ended) + top
        scale = _finite(scatter(log_ended, self.step, jax.lax.stop_gradient(running), "max"))
        self.running = jnp.exp(running - lookup(scale, self.step))
        self.ended_scale = jnp.exp(log_ended - scale)

    def _ended_by_step(self, x: Float[Array, " N"]) -> Float[Array, " L"]:
        return scatter(jnp.zeros(self.size + 1, x.dtype), self.end, x)[:-1].cumsum()

    def by_step(self, times: Float[Array, " N"], x: ArrayLike) -> Float[Array, " L"]:
        """Sum the weighted `x` at each step, counting each episode so many `times`."""
        terms = lookup(times, self.episode) * self.running * x
        return scatter(jnp.zeros_like(self.ended_scale), self.step, terms)

    def totals(self, times: Float[Array, " N"]) -> Float[Array, " L"]:
        """Sum the weights at each step, with those of the episodes that have ended."""
        ended = divide(self._ended_by_step(times * self.ended), self.all_ended)
        return self.by_step(times, 1) + self.ended_scale * ended

    def means(self, times: Float[Array, " N"], x: Float[Array, " T"]) -> Float[Array, " L"]:
        """Return the weighted mean of `x` at each step, or 0 where no episode has weight."""
        return divide(self.by_step(times, x), self.totals(times))


def _finite(log_weight: Array) -> Array:
    return jnp.where(log_weight > -jnp.inf, log_weight, 0)


@promoting
def weighted_per_decision(weights: Weights) -> Estimate:
    """Return sum_t discount^t (sum_i w_it r_it / sum_i w_it). Biased, and consistent.

    This is the consistent weighted per-decision estimator of Thomas (2015).

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.weighted_per_decision(weights).value)
    1.0
    """
    return checked(_weighted_per_decision, OVERFLOW, weights)


@kernel()
def _weighted_per_decision(weights: Weights) -> Estimate:
    shares, rewards = _Shares(weights), weights.decay * weights.episodes.reward
    return linearised(weights, lambda times: shares.means(times, rewards).sum())


@promoting
def weighted_doubly_robust(
    weights: Weights,
    model: MDP | None = None,
    *,
    num_folds: int = 1,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
) -> Estimate:
    """Return `doubly_robust` with each step's weights divided by their sum. Biased, and consistent.

    This is WDR (Thomas and Brunskill, 2016). The arguments are those of `doubly_robust`, but with
    one fold, as by default and in the paper, the model is fitted to all the episodes.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.weighted_doubly_robust(weights).value)
    1.0
    """
    num_folds = checks.whole_number("num_folds", num_folds, 1)
    compute = functools.partial(_weighted_doubly_robust, num_folds=num_folds)
    return with_model(compute, weights, model, reward, initial)


@kernel("num_folds")
def _weighted_doubly_robust(
    weights: Weights, initial: Array | None, model: MDP | None, reward: Array | None, num_folds: int
) -> Estimate:
    predicted = _predictions(weights, initial, model, reward, num_folds)
    return linearised(weights, _corrected(weights, _Shares(weights), *predicted, 1))


def _predictions(weights: Weights, *model: ArrayLike) -> tuple[Array, Array]:
    """Return each start's value and each step's discounted error, or 0 where they do not count."""
    start, errors = predictions(weights, *model)
    counted = (weights.log_weight > -jnp.inf) & (weights.decay > 0)
    counted &= jnp.append(weights.started, False)[weights.episodes.episode]
    return jnp.where(weights.started, start, 0), jnp.where(counted, weights.decay * errors, 0)


def _corrected(
    weights: Weights, shares: _Shares, start: Array, errors: Array, trust: ArrayLike
) -> Callable[[Float[Array, " N"]], Float[Array, ""]]:
    """Return the model's value plus `trust` times each step's mean error, for `linearised`."""

    def statistic(times: Float[Array, " N"]) -> Float[Array, ""]:
        value = divide((times * start).sum(), (times * weights.started).sum())
        return value + (trust * shares.means(times, errors)).sum()

    return statistic


@promoting
def magic(
    key: PRNGKeyArray,
    weights: Weights,
    model: MDP | None = None,
    *,
    lengths: Sequence[int] = LENGTHS,
    num_resamples: int = 200,
    num_folds: int = 1,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
) -> Estimate:
    """Blend the model's value with WDR's corrections, so that the estimated squared error is least.

    This is MAGIC (Thomas and Brunskill, 2016). Its candidates g correct only the first few steps,
    or all of them as WDR does. Their covariance C comes from the episodes' terms, and their bias b
    is their distance from a 90% percentile-bootstrap interval on WDR. The blend x . g minimises
    x . (C + b b') x over distributions x. The standard error and any gradient hold x fixed.

    Args:
        key: A JAX random key, for the bootstrap.
        weights: The weighed episodes.
        model: As in `weighted_doubly_robust`, like `num_folds`, `reward` and `initial`.
        lengths: How many steps each candidate besides WDR corrects. 0 is the model's own value.
        num_resamples: The size of the bootstrap.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> weights = jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True)
    >>> float(jo.importance.magic(jax.random.key(1), weights).value)
    1.0
    """
    check_key(key)
    compute = functools.partial(
        _magic,
        key,
        num_folds=checks.whole_number("num_folds", num_folds, 1),
        lengths=tuple(sorted({checks.whole_number("lengths", x, 0) for x in lengths})),
        num_resamples=checks.whole_number("num_resamples", num_resamples, 2),
    )
    return with_model(compute, weights, model, reward, initial)


@kernel("num_folds", "lengths", "num_resamples")
def _magic(
    key: PRNGKeyArray,
    weights: Weights,
    initial: Array | None,
    model: MDP | None,
    reward: Array | None,
    num_folds: int,
    lengths: tuple[int, ...],
    num_resamples: int,
) -> Estimate:
    predicted, shares = _predictions(weights, initial, model, reward, num_folds), _Shares(weights)
    ends = np.array([*(x for x in lengths if x < shares.size), shares.size])
    first_to_correct = np.searchsorted(ends, np.arange(shares.size), side="right")

    terms = _candidates(weights, shares, *predicted, first_to_correct, len(ends))
    statistic = _corrected(weights, shares, *predicted, 1)
    resampled = _resampled(key, weights, statistic, num_resamples)
    blend = _blend(
        *jax.lax.stop_gradient((terms, resampled)), cluster_of(weights.episodes).max() + 1
    )
    trust = lookup(blend[::-1].cumsum()[::-1], first_to_correct)
    return linearised(weights, _corrected(weights, shares, *predicted, trust))


def _candidates(
    weights: Weights, shares: _Shares, start: Array, errors: Array, first: np.ndarray, size: int
) -> Float[Array, "N J"]:
    """Return each cluster's part of each candidate. Those from `first[t]` on correct step t."""
    cluster, totals = cluster_of(weights.episodes), shares.totals(jnp.ones_like(start))
    parts = divide(shares.running * errors, lookup(totals, shares.step))
    place = lookup(cluster, shares.episode) * size + lookup(first, shares.step)
    terms = scatter(jnp.zeros(len(start) * size, start.dtype), place, parts)
    terms = scatter(terms, cluster * size, start / weights.started.sum())
    return terms.reshape(-1, size).cumsum(axis=1)


def _resampled(
    key: PRNGKeyArray, weights: Weights, statistic: Callable[[Array], Array], size: int
) -> Float[Array, " B"]:
    """Compute a statistic of how often each episode counts, on resamples of the clusters."""
    cluster = cluster_of(weights.episodes)
    groups, nothing = cluster.max() + 1, jnp.zeros(len(cluster), weights.decay.dtype)

    def one(key: PRNGKeyArray) -> Array:
        drawn = jax.random.randint(key, cluster.shape, 0, groups, np.int32)
        return statistic(lookup(scatter(nothing, drawn, jnp.arange(len(drawn)) < groups), cluster))

    together = max(_CACHED // weights.episodes.capacity, 1)
    together = max(x for x in range(1, min(together, size) + 1) if size % x == 0)
    return jax.lax.map(one, jax.random.split(key, size), batch_size=together)


def _blend(terms: Float[Array, "N J"], resampled: Float[Array, " B"], groups: Array) -> Array:
    """Return the distribution over the candidates whose estimated squared error is least."""
    values, (low, high) = (
        terms.sum(axis=0),
        jnp.quantile(resampled, np.array([_TAIL, 1 - _TAIL], terms.dtype)),
    )
    bias = jnp.abs(values - jnp.clip(values, low, high))
    centred = jnp.where(jnp.arange(len(terms))[:, None] < groups, terms - values[None] / groups, 0)
    covariance = jnp.matmul(centred.T, centred, precision="highest")
    return least_quadratic(divide(covariance * groups, groups - 1) + jnp.outer(bias, bias))
