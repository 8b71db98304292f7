"""A policy in three models: with unseen pairs pooled, at their worst, and at their best."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.mdp import MDP
from jaxoff.intervals.influence import Influence, influence, typical_noise
from jaxoff.intervals.loops import accidents, release
from jaxoff.intervals.problem import Problem
from jaxoff.intervals.ranges import Ranges, ranges
from jaxoff.intervals.slopes import Solved, linearise
from jaxoff.runtime import Array, concrete, fetched, namespace, pytree


@pytree
class Linear:
    """An estimate, and the first-order terms of its error."""

    value: Float[Array, ""]
    terms: Influence

    def __sub__(self, other: "Linear") -> "Linear":
        return Linear(self.value - other.value, self.terms - other.terms)


@pytree
class Fit:
    """All that intervals need to know of one policy.

    Attributes:
        policy: The policy.
        logged: The states in which it is the logged behavior, and so an estimate itself.
        solved: Its values in the pooled model.
        ranges: What the log may have missed.
        point: The estimate in the pooled model.
        low: The estimate if every unseen pair is worth the least that it can be.
        high: The same for the most.
        unseen: The probability that each pair is the first unseen one that an episode meets.
        reached: The occupancy of the steps that come before any unseen pair, and of that pair.
        released: The pairs that count as unseen because the log shows no way out of their loop.
    """

    policy: Float[Array, "S A"]
    logged: Bool[Array, " S"]
    solved: Solved
    ranges: Ranges
    point: Linear
    low: Linear
    high: Linear
    unseen: Float[Array, "S A"]
    reached: Float[Array, "S A"]
    released: Bool[Array, "S A"]


def fit(
    problem: Problem,
    policy: Float[Array, "S A"],
    logged: Bool[Array, " S"],
    returns: Float[Array, " 2"],
) -> Fit:
    """Evaluate a checked policy, which in `logged` states is the logged behavior.

    `returns` holds the lowest and highest return of an episode. A failed solve gives NaN.
    """
    xp = namespace(problem, policy, logged, returns)
    policy = xp.where(logged[:, None], problem.behavior, policy).astype(problem.dtype)
    problem, solved, released = _solved(problem, policy)
    possible = ranges(problem, solved, returns)
    noise = typical_noise(problem, solved, (possible.extreme[1] - possible.extreme[0]).max())

    def linear(each: Solved) -> Linear:
        return Linear(
            each.value, influence(problem, _without(problem, each, released), logged, noise)
        )

    def end(worth: Array, side: Array) -> tuple[Linear, Array, Array]:
        filled = _filled(problem, policy, worth, side)
        return linear(filled), _unseen_uses(problem, filled), filled.slopes.occupancy

    low = high = point = linear(solved)
    unseen, reached = _unseen_uses(problem, solved), solved.slopes.occupancy
    sides = np.array([-1, 1], problem.dtype)
    if xp is not np:
        both = jax.lax.map(lambda x: end(*x), (possible.worth, sides))
        low, unseen, reached = jax.tree.map(lambda x: x[0], both)
        high = jax.tree.map(lambda x: x[1], both[0])
    elif unseen.any() and np.isfinite(solved.value):
        (low, unseen, reached), (high, _, _) = map(end, possible.worth, sides)
    return Fit(policy, logged, solved, possible, point, low, high, unseen, reached, released)


def _solved(problem: Problem, policy: Array) -> tuple[Problem, Solved, Bool[Array, "S A"]]:
    """Solve the pooled model, without the loops that it has by accident."""

    def solve(model: MDP) -> Solved:
        return fetched(linearise(model, policy, 0 * policy, problem.horizon))

    discount = problem.model.discount
    safe = problem.horizon is not None or (concrete(discount) and discount < 1)
    if safe or concrete(problem, policy):
        solved = solve(problem.model)
        if safe or np.isfinite(solved.value):
            return problem, solved, np.zeros(policy.shape, bool)
    released = accidents(problem, policy)
    model = release(problem.model, problem.counts, released)
    return dataclasses.replace(problem, model=model), solve(model), released


def _without(problem: Problem, solved: Solved, released: Array) -> Solved:
    """The outcomes that released pairs showed are not used, and so have no influence."""
    slopes, kept = solved.slopes, ~released
    outcome = slopes.outcome * problem.counts.layout.per_cell(kept)
    slopes = dataclasses.replace(slopes, outcome=outcome, onward=slopes.onward * kept)
    return dataclasses.replace(solved, slopes=slopes)


def _missing(problem: Problem) -> tuple[Float[Array, "S A"], Bool[Array, "S A"]]:
    """Return the mass of each pair whose successor is unknown, and if its reward is unknown too."""
    model = problem.model
    assert model.pooled is not None
    assert model.background is not None
    mass = model.pooled.going_on + model.pooled.ending + model.background.weight.sum(axis=-1)
    return mass, (problem.counts.visits == 0) & model.available & (not problem.known_reward)


def _unseen_uses(problem: Problem, solved: Solved) -> Float[Array, "S A"]:
    mass, blank = _missing(problem)
    onward = mass * solved.slopes.continuing * (problem.model.discount > 0)
    return namespace(problem, solved).where(blank, solved.slopes.occupancy, onward)


def _filled(problem: Problem, policy: Array, worth: Array, side: Array) -> Solved:
    """End episodes where the log runs out, and pay `worth` for what would have followed.

    The model keeps its structure, so that the solver is compiled once.
    """
    model, counts, xp = problem.model, problem.counts, namespace(problem, policy, worth)
    mass, blank = _missing(problem)
    assert model.pooled is not None
    assert model.background is not None
    may_end = counts.censored.count == 0
    onward = xp.where(may_end & (side * worth < 0), 0, worth)
    cut = dataclasses.replace(
        model,
        pair_reward=xp.where(blank, worth, model.pair_reward),
        pooled=dataclasses.replace(model.pooled, going_on=0 * mass, ending=mass),
        background=dataclasses.replace(model.background, weight=0 * model.background.weight),
    )
    bonus = xp.where(blank, 0, model.discount * mass * onward)
    return fetched(linearise(cut, policy, bonus, problem.horizon))
