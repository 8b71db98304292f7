"""An estimate as a function of the counts, and by its gradient the influence of each step."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.counts import Counts, frequencies
from jaxoff.estimators.pooling import PairSteps
from jaxoff.intervals.problem import Problem, Settings, Target, joined
from jaxoff.runtime import (
    Array,
    concrete,
    divide,
    fetched,
    kernel,
    namespace,
    on_cpu,
    pytree,
    unoptimised,
)
from jaxoff.solvers.backup import next_values
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import from_start
from jaxoff.solvers.horizon import values_within
from jaxoff.solvers.linear.resolvent import MAX_ROUNDING, resolvent

_SMALL = 2**14  # Up to this many bins, compiling costs far more than running.


class Imputed(NamedTuple):
    """Values that stand in for what follows some pairs, in place of the estimated transitions.

    Attributes:
        pairs: The pairs.
        value: The value of the state that each leads to, if it goes on.
        whole: The pairs for which `value` is instead that of the whole step, reward included.
    """

    pairs: Bool[Array, "S A"]
    value: Float[Array, "S A"]
    whole: Bool[Array, "S A"]


@pytree
class Linear:
    """An estimate with the first-order terms of its error. Two of them can be subtracted.

    A step of pair p in bin b, with reward r, moves the estimate by
    `choice[p] + outcome[b] + reward[b] * (r - the bin's mean reward)`.

    Attributes:
        value: The estimate, or NaN if its model cannot be solved.
        outcome: The influence of a step's bin, which averages to 0 over its pair.
        reward: The influence of a unit of reward.
        choice: The influence of taking an action, which averages to 0 over its state.
        start: The influence of a start in each state.
        occupancy: The derivative by each pair's value, which is the policy's use of the pair.
    """

    value: Float[Array, ""]
    outcome: Float[Array, " B"]
    reward: Float[Array, " B"]
    choice: Float[Array, "S A"]
    start: Float[Array, " S"]
    occupancy: Float[Array, "S A"]

    def __sub__(self, other: "Linear") -> "Linear":
        return jax.tree.map(lambda x, y: x - y, self, other)


@pytree
class Values:
    """A policy's values in the estimated model.

    Attributes:
        states: The value of each state.
        later: The same one step into the episode, which differs only under a horizon.
        reward: Each pair's mean reward.
        onward: The discounted mean of `later` over each pair's outcomes.
    """

    states: Float[Array, " S"]
    later: Float[Array, " S"]
    reward: Float[Array, "S A"]
    onward: Float[Array, "S A"]

    @property
    def actions(self) -> Float[Array, "S A"]:
        """The value of each pair."""
        return self.reward + self.onward


def unknown_successor(steps: PairSteps) -> Float[Array, "S A"]:
    """Return the chance that an imputed pair goes on: 1, unless it shows how often it ends."""
    xp = namespace(steps)
    return xp.where((steps.continued > 0) | (steps.decided == 0), 1, steps.undirected)


def estimated(
    counts: Counts, settings: Settings, target: Target, imputed: Imputed, extra: Array | None = None
) -> tuple[Float[Array, ""], Values]:
    """Return `value(estimate(counts), policy)`, or NaN if the model cannot be solved.

    Each pair also pays `extra[0]`, and `extra[1]` at every step but a horizon's last. The
    derivatives by these, at 0, are occupancies. They show whether episodes are too long for the
    dtype, so with `extra` that check, which would cost a solve, is left to the caller.
    """
    model, policy = settings.model(counts), target.policy(counts) * counts.layout.available
    going_on = model.discount * unknown_successor(PairSteps.of(counts))
    first, second = (0, 0) if extra is None else extra
    now = jnp.where(imputed.whole, imputed.value, model.reward) + first
    after = jnp.where(imputed.pairs & ~imputed.whole, going_on * imputed.value, 0) + second
    now, after = ((policy * x).sum(axis=1) for x in (now, after))

    chain = induce(model, jnp.where(imputed.pairs, 0, policy))
    may_end = chain.may_end | (imputed.pairs & (policy > 0)).any(axis=1)
    chain = dataclasses.replace(chain, reward=now, may_end=may_end)
    if settings.horizon is None:
        inverse = resolvent(chain)
        states = inverse.apply(now + after)
        usable = (inverse.trusted if extra is None else inverse.ends) & jnp.isfinite(states)
        states = later = jnp.where(usable, states, 0)
        solved = from_start(model, usable)
    else:
        states, later = values_within(chain, settings.horizon, after, settings.steps)
        solved = jnp.array(True)
    onward = jnp.where(imputed.pairs, going_on * imputed.value, 0)
    onward += ~imputed.pairs * model.discount * next_values(model, later)
    failure = jnp.where(solved & (model.discount >= 0), 0, jnp.nan)
    return (model.initial * states).sum() + failure, Values(states, later, model.reward, onward)


def linearise(
    imputed: Imputed, problem: Problem, target: Target
) -> tuple[Linear, Values, Float[Array, "S A"]]:
    """Differentiate the estimate by the counts, whatever the estimator.

    It also returns the values, and the occupancy without a horizon's last step.
    """
    if not concrete(problem, target, imputed):
        return _optimised(problem, target, imputed)
    small = on_cpu() and problem.bins.count.size * (problem.settings.horizon or 1) <= _SMALL
    with jax.core.eval_context():
        return fetched(
            (_unoptimised if small else _optimised)(problem.shareable(), target, imputed)
        )


def _linearise(
    problem: Problem, target: Target, imputed: Imputed
) -> tuple[Linear, Values, Float[Array, "S A"]]:
    layout, bins = jax.lax.optimization_barrier(problem.layout), problem.bins
    counts = dataclasses.replace(problem.counts, layout=layout)

    def estimate(tallies: dict, extra: Array) -> tuple[Array, Values]:
        changed = dataclasses.replace(counts, **tallies)
        return estimated(changed, problem.settings, target, imputed, extra)

    tallies = {x: getattr(counts, x) for x in ("cells", "stopped", "censored", "starts")}
    nothing = jnp.zeros((2, *imputed.pairs.shape), problem.dtype)
    (value, values), (slopes, uses) = jax.value_and_grad(estimate, (0, 1), has_aux=True)(
        tallies, nothing
    )
    # One more step adds 1 to its bin's count, and its reward to the bin's sum.
    kinds = slopes["cells"], slopes["stopped"], slopes["censored"]
    by_bin = jax.tree.map(lambda *x: jnp.where(bins.count > 0, joined(*x), 0), *kinds)
    outcome = by_bin.count + by_bin.sum * bins.mean
    by_pair = divide(problem.per_pair(bins.count * outcome), problem.steps.visits)
    choice = by_pair - (frequencies(counts) * by_pair).sum(axis=1, keepdims=True)
    states, eps = uses[0].sum(axis=1, keepdims=True), jnp.finfo(value.dtype).eps
    short = jnp.abs(states).sum() * eps <= MAX_ROUNDING
    value = jnp.where(jnp.isfinite(value) & short, value, jnp.nan)
    # Rounding leaves a trace of occupancy on states that the policy cannot reach.
    uses = jnp.where(states < 4 * eps * states.max(), 0, uses)
    outcome -= problem.per_bin(by_pair)
    return Linear(value, outcome, by_bin.sum, choice, slopes["starts"], uses[0]), values, uses[1]


_optimised, _unoptimised = kernel()(_linearise), unoptimised(_linearise)
