"""The betting certificate: a bet on each episode's importance-weighted return."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.certificates.atoms import completed
from jaxoff.certificates.propensities import ceilings
from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data.arrays import Array, as_array, lookup, namespace
from jaxoff.data.bisection import bisect
from jaxoff.data.episodes import Episodes
from jaxoff.importance.weights import Weights, weigh

_STAKES = 2.5 ** np.arange(-3, 5)  # Multiples of the best stake if the deviation equals the mean.
_MOST_STAKE, _BISECTIONS = 0.95, 22


def weighed(episodes: Episodes, question: Question, discount_stops: bool) -> Weights:
    """Weigh episodes for a policy that may lack mass, which goes to an action never taken.

    Without `discount_stops`, a stop counts as a cut, which is safe whatever discount made it.
    """
    if episodes.behavior_probability is not None and episodes.capacity:
        episodes = dataclasses.replace(episodes, behavior_probability=ceilings(episodes))
    available, stopped = episodes.available, episodes.stopped & bool(discount_stops)
    live = available.any(axis=1, keepdims=True)
    wider = namespace(available).concatenate([available, live], axis=1)
    return weigh(
        dataclasses.replace(episodes, available=wider, stopped=stopped),
        completed(question.policy),
        question.discount,
        discount_stops=discount_stops,
        horizon=question.horizon,
    )


def betting_gaps(weights: Weights, question: Question, risk: Array) -> Float[Array, " 2"]:
    """Bound the value's distance from each limit from below, with this risk in all."""

    def one_side(sign: Array, floor: Array) -> Array:
        gaps = episode_gaps(weights, sign * weights.episodes.reward / question.span, floor)
        return least_mean(gaps, weights.started, risk / 2)

    gaps = jax.vmap(one_side)(SIGNS, question.floors)
    return jnp.where(weights.discount >= 0, gaps, jnp.nan)


def episode_gaps(weights: Weights, reward: Float[Array, " T"], floor: Array) -> Float[Array, " N"]:
    """Return a number for each episode that is at least 0, with a mean of at most the true gap.

    Each step raises the return that is guaranteed so far, or leaves it. The rises are weighed one
    by one. None is negative, so those that a cut or the logger hides only lower the mean.
    """
    episodes, discount, eps = weights.episodes, weights.discount, jnp.finfo(reward.dtype).eps
    rise = reward - (1 - discount) * floor - 16 * eps * (abs(reward) + abs(floor))

    def advance(owed: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        rise, first = step
        owed = jnp.where(first, 0, owed)
        later = (owed - rise) * (1 + 4 * eps) / jnp.maximum(discount, eps)
        return jnp.clip(later, 0, 1), rise - owed

    net = jax.lax.scan(advance, 0 * floor, (rise, weights.step == 0))[1]
    going_on = jnp.maximum(net, 0)
    ending = jnp.maximum(net - discount * floor, 0) - going_on
    # A stop hides a termination, so those that show must stand for the others.
    shows = episodes.terminated / jnp.maximum(discount if weights.discount_stops else 1.0, eps)
    last = weights.step + 1 == (weights.horizon or -1)
    gaps = weights.total(_safe_weights(weights) * (going_on + jnp.where(last, 1, shows) * ending))
    over = ~lookup(episodes.available.any(axis=1), jnp.maximum(episodes.initial_state, 0))
    return jnp.where(over, -floor, gaps)


def _safe_weights(weights: Weights) -> Float[Array, " T"]:
    """Return the weights, rounded down and capped so that no sum overflows."""
    episodes, info = weights.episodes, jnp.finfo(weights.decay.dtype)
    logs = abs(weights.log_ratio) - 2 * jnp.log(as_array(episodes.behavior_probability))
    largest = jnp.where(episodes.mask & jnp.isfinite(logs), logs, 0).max()
    error = (weights.step + 1) * (jnp.log2(weights.step + 1) + 4) * (largest + 2) * info.eps
    return jnp.exp(jnp.minimum(weights.log_weight - error, 30)).astype(info.dtype)


def least_mean(x: Float[Array, " N"], counted: Bool[Array, " N"], risk: Array) -> Float[Array, ""]:
    """Bound from below a number in [0, 1] that is at least the mean of draws that are at least 0.

    A mean m is ruled out if the average over some stakes b of the product of 1 + b (x / m - 1)
    reaches 1 / risk. That wealth falls as m grows, and bisection keeps the end that is ruled out.
    """
    price, eps = -jnp.log(risk), jnp.finfo(x.dtype).eps
    stakes = jnp.minimum(jnp.sqrt(2 * price / len(x)) * _STAKES.astype(x.dtype), _MOST_STAKE)

    def plausible(mean: Array) -> Array:
        gains = jnp.log1p(stakes[:, None] * jnp.where(counted, x / mean - 1, 0)[None])
        wealth = (gains - (len(x) / 2 + 32) * eps * abs(gains)).sum(axis=1)
        ruled_out = jax.nn.logsumexp(wealth) >= (price + np.log(len(_STAKES))) * (1 + 16 * eps)
        return ~ruled_out

    return bisect(plausible, jnp.zeros((), x.dtype), jnp.ones((), x.dtype), _BISECTIONS)[0]
