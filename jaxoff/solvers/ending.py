"""Keeps control at discount 1 among the policies that end."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data.arrays import Array, anywhere
from jaxoff.data.mdp import MDP
from jaxoff.solvers.backup import ending_probability, next_values
from jaxoff.solvers.chain import induce
from jaxoff.solvers.reach import can_end

_FEW_ACTIONS = 16


def ending_policy(mdp: MDP) -> tuple[Int[Array, " S"], Bool[Array, "S A"]]:
    """Return a policy that surely ends wherever one can, and the actions that keep this possible.

    States are attached backwards from the exits. Actions that risk a state left over are then
    banned, and the search repeats until nothing more is banned.
    """
    free = best_action(mdp.available), mdp.available
    return jax.lax.cond(anywhere(mdp.discount >= 1), lambda: _ending(mdp), lambda: free)


def _ending(mdp: MDP) -> tuple[Int[Array, " S"], Bool[Array, "S A"]]:
    dtype, exits = mdp.probability.dtype, ending_probability(mdp)

    def attach(allowed: Array) -> tuple[Array, Array]:
        def grow(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            policy, attached, _ = carry
            progress = jnp.where(allowed, exits + next_values(mdp, attached.astype(dtype)), 0)
            new = ~attached & (progress.max(axis=1) > 0)
            return jnp.where(new, best_action(progress), policy), attached | new, new.any()

        start = best_action(mdp.available), mdp.terminal, jnp.array(True)
        return jax.lax.while_loop(lambda carry: carry[2], grow, start)[:2]

    def ban(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        policy, attached = attach(carry[1])
        safe = attached[:, None] & (next_values(mdp, (~attached).astype(dtype)) == 0)
        return policy, carry[1] & safe, (carry[1] & ~safe).any()

    start = best_action(mdp.available), mdp.available, mdp.discount >= 1
    return jax.lax.while_loop(lambda carry: carry[2], ban, start)[:2]


def best_action(scores: Array, favoured: Int[Array, " S"] | int = 0) -> Int[Array, " S"]:
    """Return an action with the highest score.

    Of a few actions that tie, it is the last up to `favoured`, and otherwise the first.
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

    Rounding can make a tie look like a gain and close a loop. Such gains are the smallest, so
    the bar is raised among the trapped states until they are free.
    """

    def choose(bar: Array) -> Array:
        return jnp.where(gain > bar, greedy, policy)

    def raise_bar(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        bar = carry[0]
        guilty = ~can_end(induce(mdp, choose(bar))) & (gain > bar)
        least = jnp.where(guilty, gain, jnp.inf).min()
        return jnp.where(guilty, 2 * least, bar), guilty.any()

    start = jnp.full_like(gain, noise), mdp.discount >= 1
    return choose(jax.lax.while_loop(lambda carry: carry[1], raise_bar, start)[0])
