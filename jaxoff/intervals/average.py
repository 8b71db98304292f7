"""An interval for the average reward, from as little as one long path.

In a Markov process the steps' influences are martingale differences, so their squares add up to the
variance however strongly the steps depend on each other.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.counts import Counts, as_floats, frequencies
from jaxoff.data.episodes import Episodes, pairs
from jaxoff.data.tally import count_cells
from jaxoff.estimators.model import estimate
from jaxoff.estimators.moments import sample_variances
from jaxoff.intervals import corrections
from jaxoff.intervals.analysis import Interval
from jaxoff.intervals.api import flagged
from jaxoff.intervals.corrections import OUTWARD
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    concrete,
    divide,
    fetched,
    kernel,
    lookup,
    namespace,
    promoting,
    pytree,
)
from jaxoff.solvers.average import long_run, solved_long_run
from jaxoff.solvers.backup import lookahead


@promoting
def average_reward(
    episodes: Episodes,
    policy: ArrayLike,
    *,
    confidence: float = 0.95,
    reward_range: ArrayLike = None,
    capacity: int | None = None,
) -> Interval:
    """Estimate a policy's long-run reward per step, with an approximate interval.

    The estimate is `jo.average_reward` of `jo.estimate`, and the interval is the delta method's,
    widened for outcomes and pairs that the data does not show. The process must be Markov, and the
    paths long enough to visit the states that the policy lives in. `unseen_probability` is the
    policy's long-run share of steps at unseen pairs.

    Args:
        episodes: One or more paths, none of which terminates.
        policy: [S, A] probabilities, [S] actions, or "logged" for the behavior in the data.
        confidence: The level, which cannot be traced.
        reward_range: A (low, high) known to hold every reward; by default, that of the data.
        capacity: Room for this many different outcomes; see `jo.count`.

    >>> states = np.random.default_rng(0).integers(2, size=10_000)
    >>> table = dict(episode=0 * states, state=states, action=0 * states, reward=states)
    >>> path = jo.logs.read(table, ends="truncated").episodes
    >>> result = jo.intervals.average_reward(path, "logged")
    >>> print(f"{result.value:.1f} {result.upper - result.lower:.2f}")
    0.5 0.02
    """
    confidence, episodes = checks.confidence_level(confidence), fetched(episodes)
    counts, cell = count_cells(episodes, capacity)
    counts, valid = as_floats(counts), counts.valid
    valid &= checks.require(episodes.mask.any(), "these episodes have no steps")
    message = "step {0} terminates; an average reward is that of a process which goes on"
    valid &= checks.require(~(episodes.terminated & episodes.mask), message)
    if isinstance(policy, str):
        checks.one_of("policy", policy, "logged")
        policy = None
    else:
        policy, proper = checks.read_probabilities(policy, episodes.available, counts.starts.dtype)
        valid &= proper
    rewards, inside = _reward_range(episodes, reward_range)
    fit = fetched(_fit(counts, policy))
    if concrete(fit) and not fit.solved:  # The plain solve raises, and says why.
        long_run(
            estimate(counts, 1, initial=_start(counts)),
            frequencies(counts) if policy is None else policy,
        )
    interval = _interval(fit, _influences(episodes, cell, fit), counts.visits, rewards, confidence)
    return flagged(interval, valid & inside & fit.solved)


def _reward_range(episodes: Episodes, given: ArrayLike) -> tuple[Float[Array, " 2"], Array]:
    xp, rewards = namespace(episodes, given), episodes.reward
    seen = xp.stack([x * xp.where(episodes.mask, x * rewards, -np.inf).max() for x in (-1, 1)])
    if given is None:
        return corrections.opened(seen, OUTWARD * np.inf), np.True_
    given, valid = checks.number_range("reward_range", given)
    inside = OUTWARD * (given.astype(seen.dtype) - seen) >= 0
    return given, valid & checks.require(
        inside, "a reward of {value} is outside reward_range", seen
    )


@pytree
class _Fit:
    """The estimated long run.

    Attributes:
        value: The average reward.
        slopes: Its derivatives by each bin's count, and by its sum of rewards. The bins are the
            cells, then each pair's stopped steps, and then its censored ones.
        uses: Each pair's long-run share of the steps.
        q: Each pair's mean of reward + bias(next state).
        bias: The least and the greatest bias of a state in the data.
        noise: The typical variance of reward + bias(next state) within a pair.
        solved: Whether all this can be trusted.
    """

    value: Float[Array, ""]
    slopes: Float[Array, "2 B"]
    uses: Float[Array, "S A"]
    q: Float[Array, "S A"]
    bias: Float[Array, " 2"]
    noise: Float[Array, ""]
    solved: Bool[Array, ""]


def _start(counts: Counts) -> Float[Array, " S"]:
    """Return where the paths start, or if they do not show it, where they spend their time."""
    law = namespace(counts).where(counts.starts.any(), counts.starts, counts.visits.sum(axis=1))
    return divide(law, law.sum())


@kernel()
def _fit(counts: Counts, policy: Array | None) -> _Fit:
    def gain(tallies: dict) -> tuple[Array, tuple]:
        changed = dataclasses.replace(counts, **tallies)
        model = estimate(changed, 1, initial=_start(counts))
        acting = frequencies(changed) if policy is None else policy
        run, solved = solved_long_run(model, acting)
        uses, solved = run.stationary[:, None] * acting, solved & (model.discount >= 0)
        return (model.initial * run.gain).sum(), (
            uses,
            run.bias,
            lookahead(model, run.bias),
            solved,
        )

    tallies = {name: getattr(counts, name) for name in ("cells", "stopped", "censored")}
    (value, (uses, bias, q, solved)), slopes = jax.value_and_grad(gain, has_aux=True)(tallies)
    by_bin = [jnp.stack([slopes[x].count.ravel(), slopes[x].sum.ravel()]) for x in tallies]
    seen, steps = counts.visits.any(axis=1), counts.outcomes
    ends = jnp.stack([jnp.where(seen, bias, jnp.inf).min(), jnp.where(seen, bias, -jnp.inf).max()])
    squares = steps * sample_variances(counts, jnp.ones_like(value), bias, known_reward=False)
    noise = divide(squares.sum(), jnp.maximum(steps - 1, 0).sum())
    return _Fit(value, jnp.hstack(by_bin), uses, q, ends, noise, solved)


def _influences(episodes: Episodes, cell: Array, fit: _Fit) -> tuple[Float[Array, " T"], Array]:
    """Return how far each step moves the estimate, and its pair."""
    xp, pair, num_pairs = namespace(episodes, cell, fit), pairs(episodes), fit.uses.size
    num_cells = fit.slopes.shape[1] - 2 * num_pairs
    bins = xp.where(cell < num_cells, cell, num_cells + pair + num_pairs * ~episodes.stopped)
    by_count, by_sum = (lookup(x, bins) for x in fit.slopes)
    return xp.where(episodes.mask, by_count + by_sum * episodes.reward, 0), pair


def _interval(
    fit: _Fit, influences: tuple[Array, Array], visits: Array, rewards: Array, confidence: float
) -> Interval:
    xp = namespace(fit, influences, visits, rewards)
    terms = influences[0] * lookup(xp.sqrt(corrections.bessel(visits)).ravel(), influences[1])
    stderr = xp.sqrt((terms**2).sum() + fit.noise * (fit.uses**2 * (visits < 2)).sum())
    parts = divide(terms, stderr)
    freedom = corrections.degrees_of_freedom(parts, cast(xp.minimum(visits.sum(), 2**30), np.int32))
    quantile = corrections.student_quantile(confidence, freedom)
    margin = stderr * (quantile + corrections.skewness(parts, confidence))

    # How far the estimate would move if all of a pair's steps had the worst or the best outcome.
    gaps = OUTWARD[:, None, None] * ((rewards + fit.bias)[:, None, None] - fit.q[None])
    effects = fit.uses[None] * xp.maximum(gaps, 0)
    missed = (effects * corrections.missable(visits, confidence)[None]).max(axis=(1, 2))
    margin = xp.maximum(margin, corrections.typical_miss(missed, margin))
    unseen = (effects * (visits == 0)[None]).sum(axis=(1, 2))
    narrow, ends = (xp.clip(fit.value + OUTWARD * x, *rewards) for x in (margin, margin + unseen))
    share = (fit.uses * (visits == 0)).sum()
    return Interval(fit.value, stderr, ends[0], ends[1], share, abs(ends - narrow).sum())
