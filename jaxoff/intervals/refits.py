"""A policy's value in the models of B reweighted logs at once.

It applies the rules of `estimators/pooling.py` to sums over pairs, so that no resample has to build
a table of cells.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.estimators.pooling import Grouping, PairSteps, arrival_law, ending_rate, mean_reward
from jaxoff.intervals.support import Sums, Support, stored
from jaxoff.runtime import Array, anywhere, divide, lookup, pytree, scatter
from jaxoff.solvers.chain import Chain
from jaxoff.solvers.linear import dense, krylov
from jaxoff.solvers.linear.resolvent import MAX_ROUNDING, eliminated, patience

# An iterative solve stops at this share of the residual that the point estimate's values leave.
TOLERANCE = 1e-8
MAX_DIRECT = 128
# Takes R clusters to their [R, B] weights.
Weight = Callable[[Array], Array]


@pytree
class Listed:
    """A policy on the listed pairs, and what its point estimate found.

    Attributes:
        policy: Its probabilities.
        logged: The pairs whose probability is their logged frequency instead.
        loops: The pairs in an accidental loop.
        after_loop: The value that follows them instead.
        values: The value of each state.
        occupancy: The expected discounted visits to each state.
    """

    policy: Float[Array, " P"]
    logged: Bool[Array, " P"]
    loops: Bool[Array, " P"]
    after_loop: Float[Array, ""]
    values: Float[Array, " S"]
    occupancy: Float[Array, " S"]


class Models(NamedTuple):
    """The estimates that all policies share.

    Attributes:
        reward: Each pair's mean reward.
        frequency: Its share of its state's steps.
        own: The probability that a unit of weight on one of its continuing steps stands for.
        pooled: The same in its state's law of successors.
        borrowed: The mass that it takes from that law, or failing that from the dataset's.
        dead_end: The states that show no successor.
        arrivals: The dataset's law of successors, if any policy needs it.
    """

    reward: Float[Array, " P #B"]
    frequency: Float[Array, "P B"]
    own: Float[Array, "P B"]
    pooled: Float[Array, "P B"]
    borrowed: Float[Array, "P B"]
    dead_end: Bool[Array, "S B"]
    arrivals: Float[Array, "S B"] | None


class Chains(NamedTuple):
    """B chains as in `solvers.chain`, with the discount taken into `flow` and `jump`."""

    links: Sums
    flow: Float[Array, "K R B"]
    jump: Float[Array, "S B"]
    background: Float[Array, "S B"] | None
    reward: Float[Array, "S B"]


def refit(support: Support, weight: Weight, reward: Float[Array, " P"]) -> Models:
    """Estimate a model for each column of weights. `reward` is used where rewards are known."""
    per_state = functools.partial(_per_state, support)
    grouping = Grouping(per_state, functools.partial(lookup, index=support.states))
    steps = PairSteps(*jnp.split(support.steps.total(weight), 4))
    visits, decided, growth = steps.visits, steps.decided, steps.growth
    shown, mean = per_state(steps.continued * growth), reward[:, None]
    if support.rewards is not None:
        paid = support.rewards.total(lambda cluster, r: weight(cluster) * r[:, None])
        mean = mean_reward(paid, visits, grouping)
    return Models(
        reward=mean,
        frequency=divide(visits, grouping.per_pair(per_state(visits))),
        own=divide(growth, decided),
        pooled=growth * grouping.per_pair(divide(1, shown)),
        borrowed=jnp.where(decided > 0, steps.undirected, 1 - ending_rate(steps, grouping)),
        dead_end=shown == 0,
        arrivals=support.arrivals and arrival_law(_weighted(support.arrivals, weight, growth)),
    )


def _per_state(support: Support, x: Float[Array, "P B"]) -> Float[Array, "S B"]:
    return scatter(jnp.zeros((support.links.size, x.shape[1]), x.dtype), support.states, x)


def _weighted(sums: Sums, weight: Weight, factor: Float[Array, "P B"]) -> Array:
    factor = stored(factor)
    return sums.total(lambda cluster, pair: weight(cluster) * lookup(factor, pair))


def induce(
    support: Support, weight: Weight, models: Models, target: Listed, discount: Array
) -> Chains:
    """Return the chains that a policy makes of the models."""
    policy = jnp.where(target.logged[:, None], models.frequency, target.policy[:, None])
    kept = jnp.where(target.loops[:, None], 0, policy)
    paid = policy * models.reward + (policy - kept) * discount * target.after_loop
    borrowed, reward = _per_state(support, kept * models.borrowed), _per_state(support, paid)
    factor = kept * models.own + lookup(borrowed, support.states) * models.pooled
    flow = _weighted(support.flows, weight, discount * factor)
    flow = flow.reshape(*support.links.columns[0].shape, -1)
    jump = discount * borrowed * models.dead_end
    return Chains(support.links, flow, jump, models.arrivals, reward)


def start_values(
    chains: Chains, initial: Float[Array, " S #B"], target: Listed, horizon: int | None
) -> Float[Array, " B"]:
    """Return the value of each chain, or NaN where it cannot be solved."""
    if horizon is not None:
        values = jax.lax.fori_loop(
            0, horizon, lambda _, v: chains.reward + _pull(chains, v), 0 * chains.reward
        )
        return (initial * values).sum(axis=0)
    # States that the policy does not reach may be traps, and keep the point estimate's values.
    reached = target.occupancy[:, None] > 0

    def residual(values: Array) -> Float[Array, "S B"]:
        return jnp.where(reached, chains.reward + _pull(chains, values) - values, 0)

    values = jnp.broadcast_to(target.values[:, None], chains.reward.shape)
    solve = _factorised if len(reached) <= MAX_DIRECT else _iterated
    values += solve(chains, reached, residual(values))
    # What is left moves the value by occupancy x residual, and the occupancy is nearly known.
    value = (initial * values + target.occupancy[:, None] * residual(values)).sum(axis=0)
    # A weight can make an exit so rare that the system is singular but for rounding.
    largest, pay = (jnp.abs(x).max(axis=0) for x in (values * reached, chains.reward))
    return jnp.where(largest * jnp.finfo(value.dtype).eps <= MAX_ROUNDING * pay, value, jnp.nan)


def _pull(chains: Chains, values: Float[Array, "S B"]) -> Float[Array, "S B"]:
    along = chains.links.total(lambda to, flow: flow * lookup(values, to), chains.flow)
    if chains.background is None:
        return along
    return along + chains.jump * (chains.background * values).sum(axis=0, keepdims=True)


def _factorised(chains: Chains, reached: Bool[Array, "S 1"], rhs: Array) -> Float[Array, "S B"]:
    index = chains.links.group[None] * len(rhs) + chains.links.columns[0]

    def solve(flow: Array, jump: Array, background: Array, rhs: Array) -> Float[Array, " S"]:
        return dense.solve(dense.factorise(_system, index, reached, flow, jump, background), rhs)

    return jax.vmap(solve, -1, -1)(chains.flow, chains.jump, chains.background, rhs)


def _system(
    index: Array, reached: Array, flow: Array, jump: Array, background: Array | None
) -> Float[Array, "S S"]:
    moves = scatter(jnp.zeros(len(jump) ** 2, flow.dtype), index, flow).reshape(len(jump), -1)
    if background is not None:
        moves += jump[:, None] * background[None]
    return jnp.eye(len(jump), dtype=flow.dtype) - reached * moves


def _iterated(chains: Chains, reached: Bool[Array, "S 1"], rhs: Array) -> Float[Array, "S B"]:
    """Solve all chains as one system. They are so alike that they share their search's steps."""

    def system(flat: Array) -> Array:
        values = flat.reshape(rhs.shape)
        return (values - jnp.where(reached, _pull(chains, values), 0)).ravel()

    links = chains.links
    staying = links.total(lambda to, flow: flow * (to == links.group)[:, None], chains.flow)
    diagonal = jnp.maximum(1 - reached * staying, jnp.finfo(rhs.dtype).eps).ravel()
    solve = functools.partial(krylov.solve, norm=krylov.max_norm, tolerance=TOLERANCE)
    found = solve(system, rhs.ravel(), diagonal=diagonal, budget=patience(len(rhs)))

    def rescue(flow: Array, jump: Array, law: Array | None, rhs: Array, found: Array) -> Array:
        # A chain has a leading row for each state. Here those are empty, and every link spills.
        to, flow = (jnp.pad(x.T, ((len(rhs), 0), (0, 0))) for x in (links.columns[0], flow))
        law, one = 0 * jump if law is None else law, jnp.ones((), rhs.dtype)
        chain = Chain(to, flow, links.group, jump[:, None], law[None], rhs, reached[:, 0], one)
        return eliminated(chain, reached[:, 0].astype(rhs.dtype), rhs, found)

    found = found.reshape(rhs.shape)
    parts = chains.flow, chains.jump, chains.background, rhs, found
    stalled = anywhere(jnp.isnan(found))
    return jax.lax.cond(stalled, lambda: jax.vmap(rescue, -1, -1)(*parts), lambda: found)
