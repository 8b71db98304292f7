"""The importance weights of episodes, kept as logarithms."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities
from jaxoff.data.episodes import Episodes, check_episodes, pairs
from jaxoff.runtime import (
    Array,
    ArrayLike,
    anywhere,
    cast,
    divide,
    kernel,
    lookup,
    namespace,
    promoting,
    pytree,
)

# Stops at the right rate reach this log likelihood ratio less than once in a million logs.
_REFUTING = 16


@pytree
class Weights:
    """Episodes with their importance weights for a target policy. Build it with `weigh`.

    An episode whose beginning is missing from the log says nothing about the value from the start,
    so only the episodes marked `started` count.

    Attributes:
        episodes: The data.
        target: The policy to evaluate.
        discount: The discount of the value. NaN if traced inputs were invalid.
        step: Each step's place in its episode. Padding gets 0.
        log_ratio: ln(target / behavior) at each step: -inf where the target would not act so.
        log_weight: The sum of its episode's log ratios so far, within the horizon.
        decay: What a step's reward is multiplied by: discount ** step, or 1 if the discount
            stopped the episodes. It is 0 for padding and beyond the horizon.
        discount_stops: Whether the discount stopped the episodes.
        horizon: The number of steps that count, if limited.
    """

    episodes: Episodes
    target: Float[Array, "S A"]
    discount: Float[Array, ""]
    step: Int[Array, " T"]
    log_ratio: Float[Array, " T"]
    log_weight: Float[Array, " T"]
    decay: Float[Array, " T"]
    discount_stops: bool = jax.tree.static()
    horizon: int | None = jax.tree.static()

    @property
    def started(self) -> Bool[Array, " N"]:
        """Which episodes were seen from their start."""
        return self.episodes.initial_state >= 0

    @property
    def episode_log_weight(self) -> Float[Array, " N"]:
        """The log likelihood ratio of each whole episode; -inf for one that does not count."""
        return jnp.where(self.started, at_ends(self.log_weight, self.episodes.boundaries), -jnp.inf)

    @property
    def effective_size(self) -> Float[Array, ""]:
        """(sum w)^2 / sum w^2 over the episodes' weights, or 0 if they are all 0."""
        weight = relative(self.episode_log_weight)
        return divide(weight.sum() ** 2, (weight**2).sum())

    @property
    @promoting
    def mean_weight(self) -> Float[Array, ""]:
        """The episodes' mean weight. Its expectation is 1 if the behavior covers the target."""
        return jnp.exp(self.episode_log_weight).sum() / self.started.sum()

    @property
    @promoting
    def cut_off(self) -> Float[Array, ""]:
        """The target's estimated discounted chance of being cut off before the horizon.

        Trajectory estimators see nothing after a cut, so they miss this much of a later value.
        """
        early = self.episodes.truncated & (self.step + 1 < (self.horizon or np.inf))
        onward = jnp.where(early, self.decay * self.onward_discount, 0)
        lost = at_ends(onward, self.episodes.boundaries) * jnp.exp(self.episode_log_weight)
        return lost.sum() / self.started.sum()

    @property
    def onward_discount(self) -> Float[Array, ""]:
        """The discount for an observed next state: 1 if the discount stopped the episodes."""
        return jnp.where(self.discount_stops, 1, self.discount)

    def total(self, x: Float[Array, " T"]) -> Float[Array, " N"]:
        """Return each episode's discounted sum of `x` within the horizon."""
        return at_ends(running_sum(self.decay * x, self.step), self.episodes.boundaries)


@promoting
def weigh(
    episodes: Episodes,
    target: ArrayLike,
    discount: ArrayLike,
    *,
    discount_stops: bool,
    behavior: ArrayLike = None,
    horizon: int | None = None,
) -> Weights:
    """Compute each step's log weight, the sum of ln(target / behavior) over its episode so far.

    Args:
        episodes: The data.
        target: The policy to evaluate: [S, A] probabilities or [S] actions.
        discount: From 0 to 1.
        discount_stops: True if the discount really stopped these episodes, as in
            `sample_episodes`, so that a return is a plain sum. False for a real log, whose
            rewards are to be discounted.
        behavior: The logging policy, instead of `episodes.behavior_probability`. Only with it can
            a target that does what the behavior never does be refused.
        horizon: Count only this many steps of each episode.

    >>> episodes = jo.sample_episodes(jax.random.key(0), jo.envs.figure_one(1.0), [0, 0], 5)
    >>> jo.importance.weigh(episodes, [0, 0], 1.0, discount_stops=True).log_weight.tolist()
    [0.0, 0.0, 0.0, 0.0, 0.0]
    """
    valid, dtype = _weighable(episodes, discount_stops), episodes.reward.dtype
    target, target_valid = read_probabilities(target, episodes.available, dtype, "target")
    horizon = checks.limit("horizon", horizon)
    if discount_stops:
        valid &= _stopped_at_rate(episodes, checks.discount_factor(discount, valid))
    if behavior is None:
        logged, logged_valid = _logged_probability(episodes)
    else:
        behavior, logged_valid = read_probabilities(behavior, episodes.available, dtype, "behavior")
        logged = lookup(behavior.ravel(), pairs(episodes))
    message = "step {0} has a behavior probability of {value}; expected above 0 and at most 1"
    valid &= checks.require(((logged > 0) & (logged <= 1)) | ~episodes.mask, message, logged)
    discount = checks.discount_factor(discount, valid & target_valid & logged_valid)
    weights, covered = weigh_checked(
        episodes, target, behavior, logged, discount, bool(discount_stops), horizon
    )
    message = "the target takes action {1} in state {0}, which the behavior never does"
    checks.require(covered, message)
    return weights


def _weighable(episodes: Episodes, discount_stops: bool) -> Bool[Array, ""]:
    valid = check_episodes(episodes)
    if not episodes.capacity:
        raise ValueError("these episodes have no steps")
    valid &= checks.require((episodes.initial_state >= 0).any(), "no episode shows its start")
    message = "the discount stopped an episode at step {0}; pass discount_stops=True"
    return valid & checks.require(~episodes.stopped | bool(discount_stops), message)


def _stopped_at_rate(episodes: Episodes, discount: Array) -> Bool[Array, ""]:
    """Check that the share of stopped steps is consistent with 1 - discount."""
    xp, discount = namespace(episodes, discount), checks.without_tangent(discount)
    stops = cast((episodes.stopped & episodes.mask).sum(), np.float64)
    steps = xp.maximum(cast(episodes.boundaries[-1], np.float64), 1)
    # This is the log of the likelihood ratio of the observed rate to the discount's.
    evidence = sum(
        count * xp.log(xp.maximum(count, 1) / steps / xp.maximum(chance, 1e-30))
        for count, chance in ((stops, 1 - discount), (steps - stops, discount))
    )
    rounding = 4 * np.finfo(stops.dtype).eps * steps
    message = (
        "{value:.3g} of the steps were stopped, which is not 1 - discount. discount_stops=True "
        "is for episodes that this very discount stopped; for a real log, pass False"
    )
    return checks.require(~(evidence > _REFUTING + rounding), message, stops / steps)


def _logged_probability(episodes: Episodes) -> tuple[Float[Array, " T"], Bool[Array, ""]]:
    if episodes.behavior_probability is None:
        raise ValueError("these episodes have no behavior_probability; pass the behavior policy")
    return episodes.behavior_probability, np.True_


@kernel("discount_stops", "horizon")
def weigh_checked(
    episodes: Episodes,
    target: Array,
    behavior: Array | None,
    logged: Array,
    discount: Array,
    discount_stops: bool,
    horizon: int | None,
) -> tuple[Weights, Bool[Array, "S A"]]:
    """Weigh checked inputs. Also tell which of the target's pairs the `behavior` covers."""
    mask, dtype = episodes.mask, episodes.reward.dtype
    step, discount = jnp.where(mask, episodes.step, 0), discount.astype(dtype)
    counted = mask & (step < (horizon or np.inf))
    chosen = jnp.where(mask, lookup(target.ravel(), pairs(episodes)), 1)
    ratio = log_ratio(chosen, jnp.where(mask, logged, 1).astype(dtype))
    log_weight = running_sum(jnp.where(counted, ratio, 0), step)
    decay = jnp.where(counted, jnp.where(discount_stops, 1, discount) ** step, 0)
    covered = jnp.ones(target.shape, bool)
    if behavior is not None:
        arrived = counted & ((step == 0) | (jnp.roll(log_weight, 1) > -jnp.inf))
        reached = jnp.zeros(len(target), bool).at[episodes.state].max(arrived)
        covered = (behavior > 0) | (target == 0) | ~reached[:, None]
    discount = jnp.where(covered.all(), discount, jnp.nan)
    weights = Weights(
        episodes, target, discount, step, ratio, log_weight, decay, discount_stops, horizon
    )
    return weights, covered


def read_initial(weights: Weights, initial: ArrayLike) -> tuple[Weights, Float[Array, " S"] | None]:
    """Check a known start distribution. If it is traced and invalid, flag the weights."""
    if initial is None:
        return weights, None
    initial, valid = checks.start_law(initial, len(weights.target), weights.decay.dtype)
    discount = jnp.where(valid, weights.discount, jnp.nan)
    return dataclasses.replace(weights, discount=discount), initial


def log_ratio(target: Float[Array, "..."], behavior: Float[Array, "..."]) -> Float[Array, "..."]:
    """Return ln(target / behavior), or -inf with a gradient of 0 where the target is 0."""
    top, bottom = (jnp.log(jnp.where(x > 0, x, 1)) for x in (target, behavior))
    return jnp.where(target > 0, top - bottom, -jnp.inf)


def relative(log_weight: Float[Array, " N"]) -> Float[Array, " N"]:
    """Return the weights divided by the largest, so that they neither overflow nor all vanish."""
    top = jax.lax.stop_gradient(log_weight.max())
    return jnp.exp(log_weight - jnp.where(top > -jnp.inf, top, 0))


def running_sum(x: Float[Array, " T"], step: Int[Array, " T"]) -> Float[Array, " T"]:
    """Return cumulative sums that restart at each episode, where `step` is 0.

    Differences of one long cumulative sum would pass each episode's rounding error, and any
    infinity, on to all later episodes. Here no number leaves its episode. The sums are pairwise,
    and take one pass for each doubling of the longest episode.
    """

    def double(level: Array, total: Array) -> Array:
        offset = 1 << level

        def add() -> Array:
            return total + jnp.where(step >= offset, jnp.roll(total, offset), 0)

        return jax.lax.cond(anywhere(step >= offset), add, lambda: total)

    return jax.lax.fori_loop(0, (len(x) - 1).bit_length(), double, x)


def at_ends(x: Float[Array, " T"], boundaries: Int[Array, " N+1"]) -> Float[Array, " N"]:
    """Return each episode's last entry, or 0 if it has no step."""
    last = lookup(x, jnp.maximum(boundaries[1:] - 1, 0))
    return jnp.where(boundaries[1:] > boundaries[:-1], last, 0)
