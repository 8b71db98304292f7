"""Modified policy iteration (Puterman and Shin, 1978), for large models below discount 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.arrays import Array
from jaxoff.solvers.bellman import Bellman, chosen
from jaxoff.solvers.chain import induce, pull
from jaxoff.solvers.ending import best_action

_BURSTS, _SWEEPS = 8, 4  # Each backup is followed by sweeps, in bursts.
_ROUNDS_PER_DIGIT = 4


def approach(
    bellman: Bellman, tolerance: Array | None
) -> tuple[Float[Array, " S"], Float[Array, "S A"], Bool[Array, ""]]:
    """Return values, their backup, and whether it meets the tolerance. It idles at discount 1.

    It has the rounds that sweeps need to cross a square grid of as many states, and more for each
    digit that it gains. A longer model is better left to policy iteration.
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
    """Break ties differently from state to state and from round to round.

    Where no reward has been felt yet, all actions tie. If every state took the same one, sweeps
    would carry news of a reward in one direction only.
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
