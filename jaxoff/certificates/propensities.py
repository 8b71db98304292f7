"""Makes logged probabilities safe to divide by, and tests them against the logged actions.

Everything here only lowers the importance weights or drops the bet, so it may read all the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array, divide, kernel, lookup, scatter
from jaxoff.data.episodes import Episodes, pairs

_DECIMALS = 6
_NOISE = 2.0**-22  # This covers float32, and rounding at any further decimal.
_OFTEN = 10
_STAKES = 0.5 / 2.5 ** np.arange(8)
_FALSE_ALARMS = 1e-3


@kernel()
def ceilings(episodes: Episodes) -> Float[Array, " T"]:
    """Return the most that the chance of each action can have been, among the episodes kept.

    A number that is no probability is passed on, for `weigh` to refuse.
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

    best = jax.lax.map(log_wealth, _STAKES.astype(most.dtype)).max()
    return best > float(np.log(2 * len(_STAKES) / _FALSE_ALARMS))


def _logged(episodes: Episodes) -> tuple[Float[Array, " T"], Float[Array, " T"]]:
    """Return the logged probabilities, and how far each may lie from the true one."""
    assert episodes.behavior_probability is not None
    logged = jnp.where(episodes.mask, episodes.behavior_probability, 1)
    return logged, 0 * logged if episodes.exact_probabilities else rounding(logged)


def rounding(logged: Float[Array, " T"]) -> Float[Array, " T"]:
    """Return half a unit of each number's last digit, and what a narrow float may have lost.

    Each is read on its own, since significant digits and joined files mix numbers of decimals.
    But beside a number with two significant digits, 0.5 stands for 0.50.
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
    """Raise each first action's probability to its share of those that its state shows.

    That undoes a filter that removed whole arms. Where a state's data is thin, arms are missing by
    chance and this would cost much, so it is done only where the arms shown look complete.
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
