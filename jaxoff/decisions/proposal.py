"""The default's proposal: a cautious policy, whose caution is chosen by cross-validation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.counts import Counts, Tally, added, as_floats, check_counts
from jaxoff.decisions.evidence import Evidence, evaluated, measure, normalised
from jaxoff.decisions.iteration import Choice, iterate
from jaxoff.estimators.model import estimate
from jaxoff.runtime import Array, ArrayLike, concrete, divide, kernel, promoting, pytree

CAUTIONS = 6.0, 2.0, 1.0  # A tie goes to the first.
_BOTH = 2
FEWEST_STEPS = 3
_SLACK = 1e-5
_RARELY = 1e-4  # A chance per step of lacking data that is too small to matter.


@pytree
class Proposal:
    """A policy that is yet to be scored on other data.

    Attributes:
        policy: The probabilities, with a row of zeros in the states that are left as logged.
        caution: The caution that was chosen. NaN if traced inputs were invalid.
        scores: The cross-validated gain, less half a standard error, at the cautions 6, 2 and 1.
    """

    policy: Float[Array, "S A"]
    caution: Float[Array, ""]
    scores: Float[Array, " C"]


@promoting
def propose(
    first: Counts,
    second: Counts,
    discount: ArrayLike,
    reward: ArrayLike = None,
    initial: ArrayLike = None,
    *,
    allowed: ArrayLike = None,
) -> Proposal:
    """Propose a better policy from two independent sets of counts in the same layout.

    Let b be the logged frequencies, n the counts, and sigma(s) the noise in r + discount * v(s').
    The policy maximises its value in the estimated model, less these charges for each step in a
    state where it departs from b:

        caution * sigma / sqrt(n(s)) * sum((pi - b) ** 2 / b) / 2    for the departure,
        sum((pi - b) * the pair's standard error)                    for moving to thinner data,
        sum(pi * 2 ** -n(s, a)) * (v(s) - the worst outcome)         for pairs too rare to score.

    There it takes only actions with 3 steps or more, and it turns greedy as data grows. Each
    caution is fitted to one set and scored on the other, both ways round, and the best is fitted
    to both. That is no guarantee: `jo.improve` tests the result on held-out episodes.

    Args:
        first: Half of the data.
        second: The other half.
        discount: From 0 to 1.
        reward: The [S, A] mean rewards, if known.
        initial: The [S] start probabilities or the start state, if known.
        allowed: [S, A] booleans. Where no allowed action was logged, they get equal shares.

    >>> mdp, uniform = jo.envs.chain(2), np.full((2, 2), 0.5)
    >>> halves = [jo.sample_counts(jax.random.key(i), mdp, uniform, 100) for i in range(2)]
    >>> jo.decisions.propose(*halves, discount=0.9).policy.tolist()
    [[0.0, 1.0], [0.0, 1.0]]
    """
    valid, layout = _check_alike(first, second), first.layout
    available, dtype = layout.available, first.cells.sum.dtype
    allowed = available if allowed is None else checks.mask("allowed", allowed, available.shape)
    some = (allowed & available).any(axis=1) | ~available.any(axis=1)
    valid &= checks.require(some, "allowed leaves state {0} without an action")
    if reward is not None:
        reward = checks.numeric("reward", reward, available.shape)
        valid &= checks.finite("reward", reward)
    if initial is not None:
        initial, start_valid = checks.start_law(initial, first.num_states, dtype)
        valid &= start_valid
    discount = checks.discount_factor(discount, valid)
    folds = as_floats(first), as_floats(second)
    return _propose(*folds, discount, reward, initial, allowed & available)


def _check_alike(first: Counts, second: Counts) -> Bool[Array, ""]:
    valid = check_counts(first) & check_counts(second)
    message = "the two sets of counts have different layouts; count both at full capacity"
    for ours, theirs in zip(*map(jax.tree.leaves, (first.layout, second.layout)), strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(message)
        same = np.array_equal(ours, theirs) if concrete(ours, theirs) else (ours == theirs).all()
        valid &= checks.require(same, message)
    return valid


@kernel()
def _propose(
    first: Counts,
    second: Counts,
    discount: Array,
    reward: Array | None,
    initial: Array | None,
    allowed: Array,
) -> Proposal:
    evidence = _evidence(first, second, discount, reward, initial, allowed)
    cautions = jnp.array(CAUTIONS, evidence.value.dtype)

    # One loop runs the trials and then the final fit, so that the search is compiled once.
    def run(scores: Array, job: Int[Array, " 2"]) -> tuple[Array, tuple[Array, Array]]:
        final = job[0] == _BOTH
        own, other = (jax.tree.map(lambda x, i=i: x[i], evidence) for i in (job[0], 1 - job[0] % 2))
        caution = cautions[jnp.where(final, scores.argmax(), job[1])]
        policy = cautious(own, caution).policy
        policy = jnp.where(left_out(own, policy)[:, None], 0, policy)
        score = jnp.where(final, 0, _cross_score(other, policy) / 2)
        return scores.at[job[1]].add(score), (policy, caution)

    jobs = [(fold, index) for fold in range(2) for index in range(len(CAUTIONS))] + [(_BOTH, 0)]
    scores, (policy, caution) = jax.lax.scan(run, 0 * cautions, np.array(jobs, np.int32))
    flag = jnp.where(discount >= 0, 1, jnp.nan).astype(cautions.dtype)
    return Proposal(flag * policy[-1], flag * caution[-1], flag * scores)


def _evidence(
    first: Counts,
    second: Counts,
    discount: Array,
    reward: Array | None,
    initial: Array | None,
    allowed: Array,
) -> Evidence:
    """Stack the evidence of the first set, of the second, and of both."""
    if initial is None:
        starts = first.starts + second.starts
        starts = jnp.where(starts.any(), starts, allowed.any(axis=1))
        initial = divide(starts, starts.sum())

    def stacked(a: Tally, b: Tally) -> Tally:
        return jax.tree.map(lambda *x: jnp.stack(x), a, b, added(a, b))

    def one(tallies: dict[str, Any]) -> Evidence:
        counts = dataclasses.replace(first, **tallies)
        model = estimate(counts, discount, reward, initial)
        return measure(counts, model, allowed, reward is not None)

    names = "cells", "stopped", "censored"
    return jax.lax.map(one, {x: stacked(getattr(first, x), getattr(second, x)) for x in names})


def _cross_score(other: Evidence, policy: Float[Array, "S A"]) -> Float[Array, ""]:
    """Return a policy's gain in a model that it was not fitted to, less half its rough error."""
    # A pair seen once may loop by accident, and at discount 1 would leave the policy no value.
    # The mass set aside is summed, since a rounding error in 1 - kept would be a way out of loops.
    kept = jnp.where(other.steps >= FEWEST_STEPS, policy, 0)
    aside = (policy - kept).sum(axis=1, keepdims=True) + ~policy.any(axis=1, keepdims=True)
    policy = kept + aside * other.logged
    value, _, occupancy = evaluated(other.model, policy)
    errors = (occupancy - other.occupancy) * other.error
    score = value - other.value - jnp.sqrt((errors**2).sum()) / 2
    return jnp.where(jnp.isfinite(score), score, -jnp.inf)


def cautious(evidence: Evidence, caution: Float[Array, ""]) -> Choice:
    """Maximise the value less the charges that `propose` describes."""
    behavior, steps, noise = evidence.behavior, evidence.steps, evidence.noise
    stiffness = caution * noise / jnp.sqrt(jnp.maximum(steps.sum(axis=1, keepdims=True), 1))
    usable = behavior * (steps >= FEWEST_STEPS)
    price = evidence.error - (behavior * evidence.error).sum(axis=1, keepdims=True)
    price += evidence.stake * evidence.missing

    def respond(q: Float[Array, "S A"]) -> tuple[Array, Array]:
        policy = tilted(usable, q - price, stiffness)
        distance = divide((policy - behavior) ** 2, behavior)
        # A charge below 0 would pay the policy for going round in circles.
        charge = jnp.maximum((policy * price + stiffness / 2 * distance).sum(axis=1), 0)
        better = (((policy - behavior) * q).sum(axis=1) > charge) & usable.any(axis=1)
        return jnp.where(better[:, None], policy, behavior), jnp.where(better, charge, 0)

    return iterate(evidence.model, behavior, respond, _SLACK)


def left_out(evidence: Evidence, policy: Float[Array, "S A"]) -> Bool[Array, " S"]:
    """Mark the unchanged states in which the frequencies are a poor copy of the behavior."""
    thin = (evidence.behavior * evidence.missing).sum(axis=1) > _RARELY
    return (policy == evidence.behavior).all(axis=1) & thin & ~evidence.restricted


def tilted(
    behavior: Float[Array, "S A"], scores: Float[Array, "S A"], stiffness: Float[Array, "S 1"]
) -> Float[Array, "S A"]:
    """Maximise sum(pi * scores) - stiffness / 2 * sum((pi - b) ** 2 / b) in each state.

    The solution is proportional to b * max(scores - level, 0). Each set of top actions suggests
    a level, and the highest is the true one. Without stiffness, the top actions share the mass.
    An action with b = 0 gets none, and b need not sum to 1.
    """
    taken = behavior > 0
    scores = jnp.where(taken, scores - jnp.where(taken, scores, -jnp.inf).max(1, keepdims=True), 0)
    order = jnp.argsort(-scores, axis=1)
    mass, total = (
        jnp.take_along_axis(x, order, axis=1).cumsum(axis=1) for x in (behavior, behavior * scores)
    )
    level = jnp.where(mass > 0, divide(total - stiffness, mass), -jnp.inf).max(1, keepdims=True)
    weight = jnp.where(taken, behavior * jnp.maximum(scores - level, 0), 0)
    weight = jnp.where(weight.any(axis=1, keepdims=True), weight, behavior * (scores == 0))
    return normalised(weight)
