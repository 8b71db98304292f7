"""The Bellman optimality backup. At discount 1 it considers only policies that terminate."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, anywhere, lookup, pytree, scatter
from jaxoff.solvers.backup import ending_probability, expectation, lookahead, next_values
from jaxoff.solvers.chain import induce, row_states
from jaxoff.solvers.host import DEVICE_STATES
from jaxoff.solvers.reachability import can_end, distances, leads_to

_FEW_ACTIONS = 16


def ending_policy(mdp: MDP) -> tuple[Int[Array, " S"], Bool[Array, "S A"]]:
    """Return a policy that terminates surely wherever any can, and the actions that allow it.

    Each state heads for the nearest termination. Actions that may lead to a state from which
    termination is impossible are then banned, and the search repeats until nothing more is banned.
    """
    dtype, exits, size = mdp.probability.dtype, ending_probability(mdp), mdp.num_states

    def ban(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        allowed = carry[1]
        chain = induce(mdp, allowed.astype(dtype))
        distance = distances(chain, chain.may_end)
        stuck = distance == size
        policy = best_action(jnp.where(allowed, exits + approaching(mdp, distance), -1))
        if size > DEVICE_STATES:
            stuck |= jax.lax.cond(
                anywhere(stuck), lambda: _cannot_avoid(mdp, allowed, stuck), lambda: stuck
            )
        safe = ~stuck[:, None] & (next_values(mdp, stuck.astype(dtype)) == 0)
        policy = jnp.where(stuck, best_action(mdp.available), policy)
        return policy, allowed & safe, (allowed & ~safe).any()

    start = best_action(mdp.available), mdp.available, mdp.discount >= 1
    return jax.lax.while_loop(lambda carry: carry[2], ban, start)[:2]


def _cannot_avoid(
    mdp: MDP, allowed: Bool[Array, "S A"], stuck: Bool[Array, " S"]
) -> Bool[Array, " S"]:
    """Mark states from which every policy may reach a `stuck` state.

    This lets `ending_policy` ban a long line of states in one round. A state is marked if every
    path from it that keeps getting nearer to a stuck state meets only states in which every allowed
    action may get nearer too.
    """
    chain = induce(mdp, allowed.astype(mdp.probability.dtype))
    distance = distances(chain, stuck)
    forced = ((approaching(mdp, distance) > 0) | ~allowed).all(axis=1) & (distance < len(stuck))
    nearer = lookup(distance, chain.next_state) < lookup(distance, row_states(chain))
    downhill = dataclasses.replace(chain, flow=jnp.where(nearer, chain.flow, 0))
    return ~leads_to(downhill, ~forced & ~stuck)


def approaching(mdp: MDP, distance: Int[Array, " S"]) -> Float[Array, "S A"]:
    """Return each pair's probability of moving to a state whose `distance` (0 to S) is smaller."""
    layout, dtype = mdp.layout, mdp.probability.dtype
    nearer = lookup(distance, layout.next_state) < layout.per_cell(distance[:, None])

    def below(laws: Float[Array, "B S"]) -> Float[Array, "S B"]:
        mass = scatter(jnp.zeros((len(distance) + 2, len(laws)), dtype), distance + 1, laws.T)
        return lookup(mass.cumsum(axis=0), distance)

    return expectation(mdp, nearer.astype(dtype), below)


def best_action(scores: Array, favoured: Int[Array, " S"] | int = 0) -> Int[Array, " S"]:
    """Return an action with the highest score in each state.

    With few actions, a tie goes to the last tied action whose index is at most `favoured`. If there
    is none, or if there are many actions, it goes to the first.
    """
    if scores.shape[1] > _FEW_ACTIONS:
        return scores.argmax(axis=1).astype(jnp.int32)
    # XLA's own argmax takes several times as long as this.
    policy, best = jnp.zeros(len(scores), jnp.int32), scores[:, 0]
    for action in range(1, scores.shape[1]):
        score = scores[:, action]
        better = (score > best) | ((score == best) & (action <= favoured))
        policy, best = jnp.where(better, action, policy), jnp.maximum(best, score)
    return policy


def improved(
    mdp: MDP,
    policy: Int[Array, " S"],
    greedy: Int[Array, " S"],
    gain: Float[Array, " S"],
    noise: Float[Array, ""],
) -> Int[Array, " S"]:
    """Switch to the greedy action where it gains more than `noise` and the policy still ends.

    Rounding can make a tie look like a gain, and switching may then create a cycle that never
    terminates. Such gains are the smallest ones, so the threshold is raised in the trapped states
    until they can terminate again.
    """

    def choose(bar: Array) -> Array:
        return jnp.where(gain > bar, greedy, policy)

    def raise_bar(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        bar = carry[0]
        trapped = ~can_end(induce(mdp, choose(bar))) & (gain > bar)
        least = jnp.where(trapped, gain, jnp.inf).min()
        return jnp.where(trapped, 2 * least, bar), trapped.any()

    start = jnp.full_like(gain, noise), mdp.discount >= 1
    return choose(jax.lax.while_loop(lambda carry: carry[1], raise_bar, start)[0])


@pytree
class Bellman:
    """A model prepared for many backups.

    Attributes:
        mdp: The model, with each pair's mean reward worked out.
        allowed: The available actions; at discount 1, only those that keep ending possible.
        barred: The action value given to the other actions: -inf, or 0 if the state allows none.
        first: A policy to start from; at discount 1, one that ends wherever that is possible.
        leaks: False only if adding c to all values adds discount x c to every backup.
        reward_scale: The largest mean absolute reward.
        rounding: A backup's relative error: half an eps for each operation on its longest path.
    """

    mdp: MDP
    allowed: Bool[Array, "S A"]
    barred: Float[Array, " S"]
    first: Int[Array, " S"]
    leaks: Bool[Array, ""]
    reward_scale: Float[Array, ""]
    rounding: Float[Array, ""]

    def backup(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Return the action values that follow from these state values."""
        return jnp.where(self.allowed, lookahead(self.mdp, values), self.barred[:, None])

    def centre(self, change: Float[Array, " S"]) -> tuple[Array, Array]:
        """Split a change in the values into a constant shift and the size of the remainder.

        The shift recurs, discounted, in every later backup. It is 0 if the model `leaks`.
        """
        low, high = change.min(), change.max()
        centre = jnp.where(self.leaks, 0, (low + high) / 2)
        return centre, jnp.maximum(high - centre, centre - low)

    def scale(self, values: Array) -> Float[Array, ""]:
        """Bound the size of a backup's terms."""
        return jnp.abs(values).max() + self.reward_scale


def prepared(mdp: MDP, *, ending: bool) -> Bellman:
    """Precompute what every backup needs. Pass `ending` if the discount may be 1."""
    layout, dtype = mdp.layout, mdp.probability.dtype
    sizes = jnp.abs(mdp.pair_reward)
    if mdp.cell_reward is not None:
        sizes += layout.per_pair(mdp.probability * jnp.abs(mdp.cell_reward))
    rows = layout.per_pair(jnp.ones((len(mdp.probability), 1), dtype))
    terms = mdp.probability.shape[1] + 6 + (rows if mdp.pooled is None else rows.sum(1)).max()
    terms += 0 if mdp.background is None else mdp.num_states
    ends = jax.lax.cond(
        anywhere(layout.terminated) | (mdp.background is not None),
        lambda: (ending_probability(mdp) > 0).any(),
        lambda: False,
    )
    leaks = mdp.terminal.any() | ends | (mdp.discount >= 1)
    first, allowed = best_action(mdp.available), mdp.available
    if ending:
        free = first, allowed
        first, allowed = jax.lax.cond(
            anywhere(mdp.discount >= 1), lambda: ending_policy(mdp), lambda: free
        )
    plain = dataclasses.replace(mdp, pair_reward=mdp.reward, cell_reward=None)
    barred = jnp.where(allowed.any(axis=1), -jnp.inf, 0).astype(dtype)
    return Bellman(
        plain, allowed, barred, first, leaks, sizes.max(), terms * jnp.finfo(dtype).eps / 2
    )


def chosen(q: Float[Array, "S A"], policy: Int[Array, " S"]) -> Float[Array, " S"]:
    """Return each state's entry for the policy's action."""
    return lookup(q.ravel(), jnp.arange(len(q), dtype=jnp.int32) * q.shape[1] + policy)
