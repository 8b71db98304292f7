"""The betting certificate: a bet on each episode's importance-weighted return.

This module also guards against logged probabilities that are rounded or false. The guards only
lower the importance weights or drop the bet, so they may read all the data.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.certificates.outcomes import completed
from jaxoff.certificates.question import SIGNS, Question
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.importance.weights import Weights, weigh
from jaxoff.runtime import Array, as_array, bisect, divide, kernel, lookup, namespace, scatter

_STAKES = 2.5 ** np.arange(-3, 5)  # Multiples of the best stake if the deviation equals the mean.
_MOST_STAKE, _BISECTIONS = 0.95, 22
_DECIMALS = 6
_NOISE = 2.0**-22  # This covers float32, and rounding at any further decimal.
_OFTEN = 10
_TEST_STAKES = 0.5 / 2.5 ** np.arange(8)
_FALSE_ALARMS = 1e-3


def weighed(episodes: Episodes, question: Question, discount_stops: bool) -> Weights:
    """Weigh the episodes, giving the policy's unassigned probability to an action never taken.

    Without `discount_stops`, a stopped episode counts as cut off, which is valid whatever discount
    stopped it.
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
    """Return a non-negative number for each episode, whose mean is at most the true gap.

    The gap is the value's distance from `floor`. Each step raises the return that is guaranteed so
    far, or leaves it unchanged, and each rise gets its own step's importance weight. No rise is
    negative, so missing some, after a cut or an action the logger never takes, only lowers the
    mean.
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
    # A discount stop hides whether its step terminated, so observed terminations are weighted up.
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
    """Bound a number in [0, 1] from below, given non-negative draws whose mean is at most it.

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


@kernel()
def ceilings(episodes: Episodes) -> Float[Array, " T"]:
    """Bound from above the probability of each logged action, given that its episode was kept.

    A number that is not a probability is returned unchanged, so that `weigh` refuses it.
    """
    logged, slack = _logged(episodes)
    most = jnp.minimum(logged + slack, 1)
    most = _among_shown(episodes, jnp.maximum(logged - slack, 0), most)
    return jnp.where((logged > 0) & (logged <= 1), most, logged)


@kernel()
def refuted(episodes: Episodes, policy: Float[Array, "S A"]) -> Bool[Array, ""]:
    """Tell whether actions are in the log more often than their probabilities allow.

    For a fixed policy u, u(action | state) / probability has a mean of at most 1 at each step.
    This bets against that for the target, and in each state for each action.
    """
    most, mask, pair = jnp.minimum(sum(_logged(episodes)), 1), episodes.mask, pairs(episodes)
    policy, size = policy.astype(most.dtype), policy.size

    def per_pair(x: Float[Array, " T"]) -> Float[Array, "S A"]:
        return scatter(jnp.zeros(size, x.dtype), pair, jnp.where(mask, x, 0)).reshape(policy.shape)

    taken, ratio = per_pair(jnp.ones_like(most)), lookup(policy.ravel(), pair) / most
    others = taken.sum(axis=1, keepdims=True) - taken

    def log_wealth(stake: Array) -> Array:
        of_pairs = per_pair(jnp.log1p(stake * (1 / most - 1))) + others * jnp.log1p(-stake)
        of_target = jnp.where(mask, jnp.log1p(stake * (ratio - 1)), 0).sum()
        return jnp.maximum(of_pairs.max() - float(np.log(size)), of_target)

    best = jax.lax.map(log_wealth, _TEST_STAKES.astype(most.dtype)).max()
    return best > float(np.log(2 * len(_TEST_STAKES) / _FALSE_ALARMS))


def _logged(episodes: Episodes) -> tuple[Float[Array, " T"], Float[Array, " T"]]:
    """Return the logged probabilities, and how far each may lie from the true one."""
    assert episodes.behavior_probability is not None
    logged = jnp.where(episodes.mask, episodes.behavior_probability, 1)
    return logged, 0 * logged if episodes.exact_probabilities else rounding(logged)


def rounding(logged: Float[Array, " T"]) -> Float[Array, " T"]:
    """Bound each number's rounding error: half its last digit, plus what a narrow float loses.

    Each number is judged on its own, since significant digits and joined files mix numbers of
    decimals. But if any number has two significant digits, 0.5 is taken to mean 0.50.
    """
    half_width = jax.lax.reduce_precision(logged, 8, 10) == logged  # It fits float16 or bfloat16.
    noise = _NOISE + jnp.where(half_width, logged * 2.0**-8, 0)
    slack, one_digit = jnp.zeros_like(logged), logged < 10.0**-_DECIMALS
    for decimals in range(_DECIMALS, 0, -1):
        digits = jnp.round(logged * 10.0**decimals)
        fits = abs(logged - digits / 10.0**decimals) <= noise
        slack = jnp.where(fits, 0.5 / 10.0**decimals, slack)
        one_digit |= fits & (digits <= 10)
    return noise + jnp.where(one_digit.all(), slack, jnp.minimum(slack, 0.005))


def _among_shown(
    episodes: Episodes, least: Float[Array, " T"], most: Float[Array, " T"]
) -> Float[Array, " T"]:
    """Renormalise each first action's probability over the actions logged in its state.

    This corrects for a filter that removed every episode of some action. In a state with little
    data, actions are missing by chance and renormalising would widen the interval much, so it is
    done only where the logged actions look complete.
    """
    begun = (episodes.lengths > 0) & (episodes.initial_state >= 0)
    head = jnp.where(begun, episodes.boundaries[:-1], 0)
    pair, shape = pairs(episodes), episodes.available.shape
    index = jnp.where(begun, lookup(pair, head), episodes.available.size)

    def table(x: Array, fill: float, reduction: str) -> Float[Array, "S A"]:
        base = jnp.full(episodes.available.size + 1, fill, most.dtype)
        return getattr(base.at[index], reduction)(x)[:-1].reshape(shape)

    taken = table(1, 0, "add")
    low, high = table(lookup(least, head), 1, "min"), table(lookup(least, head), 0, "max")
    fixed = ((taken == 0) | (low == high)).all(axis=1)
    often = ((taken == 0) | (taken >= _OFTEN)).all(axis=1)
    every = ((taken > 0) | (taken.sum(axis=0, keepdims=True) == 0)).all(axis=1)
    others = lookup((high.sum(axis=1, keepdims=True) - high).ravel(), pair)
    state = pair // episodes.num_actions
    applies = lookup(fixed & (often | every), state) & (episodes.step == 0)
    return jnp.where(applies, jnp.maximum(most, divide(most, most + others)), most)
