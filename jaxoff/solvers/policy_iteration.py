"""Policy iteration, and its modified form (Puterman and Shin, 1978) for large models."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, anywhere
from jaxoff.solvers.bellman import Bellman, approaching, best_action, chosen, improved
from jaxoff.solvers.chain import Chain, induce, pull, push
from jaxoff.solvers.linear.resolvent import is_direct, is_short, resolvent
from jaxoff.solvers.reachability import distances

_COST_RATIO = 16
# A gain below this share of the step cost is ignored until that cost has been lowered.
_NEGLIGIBLE = 2**-10
_LOOKAHEAD = 32  # On a large model, this many backups cost less than one evaluation.
_PLAIN_ROUNDS = 2  # This many ordinary rounds run before the first leap; see `_accelerated`.
_FAR = 32  # No leap is tried if every state is within this many moves of a changed action.
_BURSTS, _SWEEPS = 8, 4  # Each backup is followed by bursts of evaluation sweeps.
_ROUNDS_PER_DIGIT = 4


class IterationState(NamedTuple):
    """The state of policy iteration between two rounds.

    At discount 1, a tiny gain can lead to a policy whose episodes are too long to evaluate
    accurately. So each step is charged a `cost`. Whenever no improvement remains, the cost is
    lowered, until it reaches rounding level.
    """

    policy: Array
    values: Array
    lengths: Array  # Expected episode lengths at discount 1, and 0 below it.
    cost: Array
    record: Array  # The highest value, net of the step cost, that each state has had.
    radius: Array  # How many moves from a change the next leap may reach.
    count: Array
    going: Array


def initial_state(bellman: Bellman, values: Float[Array, " S"]) -> IterationState:
    """Return the state before the first round, starting from these values."""
    cost = jnp.where(bellman.mdp.discount < 1, 0, bellman.reward_scale / _COST_RATIO**2)
    return IterationState(
        policy=bellman.first,
        values=values,
        lengths=0 * values,
        cost=cost,
        record=values - jnp.inf,
        radius=jnp.int32(len(values)),
        count=jnp.int32(0),
        going=jnp.array(False),
    )


def policy_iteration(
    bellman: Bellman, values: Float[Array, " S"], needed: Bool[Array, ""]
) -> IterationState:
    """Iterate from the policy that is greedy for `values`, if that is `needed`."""
    idle = initial_state(bellman, values)

    def run() -> IterationState:
        greedy = best_action(bellman.backup(values))
        policy = jnp.where(bellman.mdp.discount < 1, greedy, bellman.first)
        start = idle._replace(policy=policy, going=needed)
        return jax.lax.while_loop(lambda s: s.going, lambda s: _improve(bellman, s), start)

    return jax.lax.cond(anywhere(needed), run, lambda: idle)


def _improve(bellman: Bellman, old: IterationState) -> IterationState:
    """Evaluate the policy exactly, and improve it unless nothing more can be gained."""
    mdp = bellman.mdp
    chain = induce(mdp, old.policy)
    values, lengths, trusted = _evaluated(bellman, chain)
    eps = jnp.finfo(values.dtype).eps
    noise = 2 * eps * jnp.abs(values).max()

    def attempt(cost: Array) -> tuple[Array, Array]:
        q = bellman.backup(values - cost * lengths)
        gain = q.max(axis=1) - chosen(q, old.policy)
        return improved(mdp, old.policy, best_action(q), gain, noise + _NEGLIGIBLE * cost), cost

    def cheaper(cost: Array) -> Array:
        return jnp.where(cost > _COST_RATIO * eps * bellman.scale(values), cost / _COST_RATIO, cost)

    # If no value rose, the last switches came from rounding error and could cycle for ever.
    rising = (values - old.cost * lengths > old.record + noise).any()
    policy, cost = jax.lax.while_loop(
        lambda c: (c[0] == old.policy).all() & (cheaper(c[1]) < c[1]),
        lambda c: attempt(cheaper(c[1])),
        attempt(jnp.where(rising, old.cost, cheaper(old.cost))),
    )
    going = (rising | (cost < old.cost)) & (policy != old.policy).any()
    going &= old.count < 10 * mdp.num_states + 200
    radius = old.radius
    if not is_direct(mdp.num_states, chain.flow.size):
        charged, bar = values - cost * lengths, noise + _NEGLIGIBLE * cost
        policy, radius = _accelerated(bellman, old, policy, going, charged, cost, bar)
    return IterationState(
        policy=jnp.where(going, policy, old.policy),
        values=values,
        lengths=jnp.where(trusted.all(), lengths, jnp.inf),
        cost=cost,
        record=jnp.maximum(old.record, values - cost * lengths),
        radius=radius,
        count=old.count + 1,
        going=going,
    )


def _evaluated(
    bellman: Bellman, chain: Chain, *, slow: bool = False
) -> tuple[Float[Array, " S"], Float[Array, " S"], Bool[Array, " S"]]:
    """Return a policy's values, its episode lengths at discount 1, and where both are reliable."""
    inverse, live = resolvent(chain, slow=slow), bellman.allowed.any(axis=1)
    counted = live & (chain.discount >= 1)
    values, lengths = jax.vmap(inverse.apply)(jnp.stack([chain.reward * live, counted]))
    return values, lengths, ~counted | (inverse.ends & is_short(lengths))


def _accelerated(
    bellman: Bellman,
    old: IterationState,
    greedy: Int[Array, " S"],
    going: Bool[Array, ""],
    values: Float[Array, " S"],
    cost: Float[Array, ""],
    noise: Float[Array, ""],
) -> tuple[Int[Array, " S"], Int[Array, ""]]:
    """Improve further on the `greedy` policy, and also return the radius of the next leap.

    One round of policy iteration propagates a reward by one move, so a line of S states would take
    S rounds. A *leap* avoids that: it evaluates a trial policy in which all states within a radius
    head for the states whose action just changed. Some ordinary backups then follow.
    """
    mdp, live = bellman.mdp, bellman.allowed.any(axis=1)
    changed = going & (old.count >= _PLAIN_ROUNDS) & (greedy != old.policy)
    distance = distances(induce(mdp, bellman.allowed.astype(values.dtype)), changed)
    due = ((distance > _FAR) & (distance < mdp.num_states)).any()

    def leap() -> tuple[Array, Array]:
        trial = _towards_changes(bellman, old, greedy, distance)
        trial_values, lengths, trusted = _evaluated(bellman, induce(mdp, trial), slow=True)
        wins = due & trusted & (trial_values - cost * lengths > values + noise)
        reached = jnp.where(wins & (trial != greedy), distance, 0).max()
        radius = jnp.where(reached > 0, 4 * jnp.minimum(reached, 2**28), old.radius // 4)
        radius = jnp.where(due, jnp.where(radius > 0, radius, mdp.num_states), old.radius)
        return jnp.where(wins, trial_values - cost * lengths, values), radius

    def back_up(_: int, values: Array) -> Array:
        return jnp.maximum(values, bellman.backup(values).max(axis=1) - cost * live)

    # The larger of two policies' values can only rise in a backup, so the policy that is greedy
    # for the result is worth at least as much as both.
    values, radius = jax.lax.cond(anywhere(due), leap, lambda: (values, old.radius))
    q = bellman.backup(jax.lax.fori_loop(0, _LOOKAHEAD * anywhere(going), back_up, values))
    return improved(mdp, greedy, best_action(q), q.max(axis=1) - chosen(q, greedy), noise), radius


def _towards_changes(
    bellman: Bellman, old: IterationState, greedy: Int[Array, " S"], distance: Int[Array, " S"]
) -> Int[Array, " S"]:
    """Return the `greedy` policy, except that states near a changed action head for it."""
    mdp = bellman.mdp
    progress = jnp.where(bellman.allowed, approaching(mdp, distance), 0)
    heads = (distance <= old.radius) & (progress.max(axis=1) > chosen(progress, greedy))
    heads &= ~_downstream(induce(mdp, old.policy), induce(mdp, greedy), distance == 0)
    return jnp.where(heads, best_action(progress), greedy)


def _downstream(before: Chain, after: Chain, changed: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """Mark the states that the changed actions lead to more often, which is where they gain."""
    mass = changed.astype(before.flow.dtype)
    shift = resolvent(before, slow=True).apply_transposed(push(after, mass) - push(before, mass))
    return shift > jnp.finfo(mass.dtype).eps ** 0.5 * jnp.abs(shift).max()


def modified_policy_iteration(
    bellman: Bellman, tolerance: Array | None
) -> tuple[Float[Array, " S"], Float[Array, "S A"], Bool[Array, ""]]:
    """Return values, their backup, and whether they meet the tolerance.

    It does nothing at discount 1. It is allowed as many rounds as its sweeps need to cross a square
    grid with this many states, and more for each digit of accuracy that it gains. Models with
    longer paths are better left to `policy_iteration`.
    """
    mdp = bellman.mdp
    rounds = 16 + mdp.num_states**0.5 / 16

    def advance(carry: tuple) -> tuple:
        values, q, _, count, _ = carry
        policy = _greedy(q, count)
        best = chosen(q, policy)
        centre, rest = bellman.centre(best - values)
        scale = bellman.scale(best) + jnp.abs(centre) / (1 - mdp.discount)
        goal = 0 if tolerance is None else tolerance * (1 - mdp.discount) - bellman.rounding * scale
        goal = jnp.maximum(0.9 * goal, 4 * jnp.finfo(best.dtype).eps * scale)

        def onward() -> tuple[Array, Array]:
            swept = _sweeps(bellman, policy, best, jnp.maximum(rest / 30, goal / 2))
            return swept, bellman.backup(swept)

        values, q = jax.lax.cond(rest <= goal, lambda: (values, q), onward)
        return values, q, rest <= goal, count + 1, jnp.log10(bellman.reward_scale / rest)

    def going(carry: tuple) -> Array:
        allowed = rounds + _ROUNDS_PER_DIGIT * jnp.clip(carry[4], 0, 16)
        return (mdp.discount < 1) & ~carry[2] & (carry[3].astype(allowed.dtype) < allowed)

    first = jnp.where(bellman.allowed, mdp.reward, bellman.barred[:, None])
    start = jnp.zeros_like(mdp.initial), first, jnp.array(False), jnp.uint32(0), 0 * mdp.discount
    return jax.lax.while_loop(going, advance, start)[:3]


def _greedy(q: Float[Array, "S A"], count: Array) -> Int[Array, " S"]:
    """Return a greedy policy that breaks ties differently in each state and round.

    In states that no reward has propagated to yet, all actions tie. If they all took the same
    action, sweeps would propagate rewards in one direction only.
    """
    states, actions = q.shape
    mixed = (jnp.arange(states, dtype=jnp.uint32) + count * 7919) * np.uint32(0x9E3779B1)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
    return best_action(q, ((mixed >> 16) * actions >> 16).astype(jnp.int32))


def _sweeps(bellman: Bellman, policy: Array, values: Array, goal: Array) -> Float[Array, " S"]:
    """Evaluate a policy roughly: until a sweep changes less than `goal`, or the bursts run out."""
    chain = induce(bellman.mdp, policy)

    def sweep(_: int, values: Array) -> Array:
        return chain.reward + chain.discount * pull(chain, values)

    def burst(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        before = jax.lax.fori_loop(1, _SWEEPS * (1 + carry[2] // 2), sweep, carry[0])
        after = sweep(0, before)
        return after, bellman.centre(after - before)[1], carry[2] + 1

    start = values, jnp.full_like(goal, jnp.inf), 0
    return jax.lax.while_loop(lambda c: (c[1] > goal) & (c[2] < _BURSTS), burst, start)[0]
