"""Entropy-regularised control: v = temperature x logsumexp(q / temperature).

Soft policy iteration is Newton's method for this equation, and improves every value in every round
(Geist, Scherrer and Pietquin, 2019).
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.checks import as_probabilities
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, anywhere, promoting
from jaxoff.solvers.backup import lookahead, row_maxima, row_sums, stored
from jaxoff.solvers.bellman import Bellman
from jaxoff.solvers.chain import induce
from jaxoff.solvers.linear.resolvent import is_short, resolvent

_SWEEPS_PER_DIGIT = 16
SETTLED = 1.5  # Where the values have no limit, each round lengthens episodes by a factor of e.


def _soft_maximum(
    q: Float[Array, "S A"], allowed: Bool[Array, "S A"], temperature: Float[Array, ""]
) -> tuple[Float[Array, " S"], Float[Array, "S A"]]:
    """Return each state's soft value and softmax policy. Both are 0 if it allows no action."""
    live = allowed.any(axis=1, keepdims=True)
    best = row_maxima(jnp.where(allowed, jax.lax.stop_gradient(q), -jnp.inf))[:, None]
    best = jnp.where(live, best, 0)
    weight = jnp.where(allowed, jnp.exp(jnp.where(allowed, q - best, 0) / temperature), 0)
    total = jnp.where(live, row_sums(lambda k: weight[:, k], weight.shape), 1)
    return (best + temperature * jnp.log(total))[:, 0], weight / total


def backup(
    mdp: MDP, allowed: Bool[Array, "S A"], values: Float[Array, " S"], temperature: Float[Array, ""]
) -> tuple[Float[Array, " S"], Float[Array, "S A"]]:
    """Return the soft values of one more step, and the policy that attains them."""
    return _soft_maximum(stored(functools.partial(lookahead, mdp), values), allowed, temperature)


class Iterate(NamedTuple):
    """Values, their soft backup, and at discount 1 the episode lengths (infinite if unsettled)."""

    values: Float[Array, " S"]
    backup: Float[Array, " S"]
    lengths: Float[Array, " S"]


def rounding(bellman: Bellman, values: Array, temperature: Array) -> Float[Array, ""]:
    """Bound the rounding error of one soft backup."""
    actions, eps = bellman.allowed.shape[1], jnp.finfo(values.dtype).eps
    return bellman.rounding * bellman.scale(values) + (actions + 4) * eps * temperature


def _is_enough(
    bellman: Bellman, now: Iterate, temperature: Array, tolerance: Array | None
) -> Bool[Array, ""]:
    """Tell whether the residual meets the tolerance, or has reached rounding level."""
    discount = bellman.mdp.discount
    centre, rest = bellman.centre(now.backup - now.values)
    size = jnp.abs(now.backup).max() + jnp.abs(centre) / jnp.where(discount < 1, 1 - discount, 1)
    floor = rounding(bellman, size, temperature)
    goal = 0 if tolerance is None else 0.9 * (tolerance * (1 - discount) - floor)
    return ~(rest > jnp.maximum(goal, floor))


def sweeps(
    bellman: Bellman, temperature: Array, tolerance: Array | None, budget: float
) -> tuple[Iterate, Bool[Array, ""]]:
    """Run value iteration below discount 1; also tell whether that was enough.

    It may take `budget` backups, and more for each digit of accuracy that it gains.
    """

    def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
        old, count = carry
        return Iterate(
            old.backup, backup(bellman.mdp, bellman.allowed, old.backup, temperature)[0], zeros
        ), count + 1

    def going(carry: tuple[Iterate, Array]) -> Array:
        now, count = carry
        rest = bellman.centre(now.backup - now.values)[1]
        digits = jnp.clip(jnp.log10((bellman.reward_scale + temperature) / rest), 0, 16)
        unfinished = ~_is_enough(bellman, now, temperature, tolerance)
        return discounted & unfinished & (count < budget + _SWEEPS_PER_DIGIT * digits)

    zeros, discounted = jnp.zeros_like(bellman.mdp.initial), bellman.mdp.discount < 1
    first = _soft_maximum(bellman.mdp.reward, bellman.allowed, temperature)[0]
    end = jax.lax.while_loop(going, advance, (Iterate(zeros, first, zeros), jnp.int32(0)))[0]
    return end, discounted & _is_enough(bellman, end, temperature, tolerance)


def newton(
    bellman: Bellman, start: Iterate, temperature: Array, tolerance: Array | None, needed: Array
) -> Iterate:
    """Run soft policy iteration if `needed`. At discount 1, it starts from a policy that ends."""
    mdp, live = bellman.mdp, bellman.allowed.any(axis=1)
    counted = live & (mdp.discount >= 1)

    def advance(carry: tuple) -> tuple:
        old, policy, _, count, _ = carry
        inverse = resolvent(induce(mdp, policy))
        change, lengths = jax.vmap(inverse.apply)(jnp.stack([old.backup - old.values, counted]))
        backed, policy = backup(bellman.mdp, bellman.allowed, old.values + change, temperature)
        new = Iterate(old.values + change, backed, lengths)
        failed = (counted & ~(inverse.ends & is_short(lengths))).any()
        growing = (counted & (lengths > SETTLED * old.lengths)).any()
        going = growing | ~_is_enough(bellman, new, temperature, tolerance)
        going &= ~failed & (count < 10 * mdp.num_states + 200)
        return new, policy, failed | growing, count + 1, going

    def run() -> Iterate:
        ending = as_probabilities(bellman.first, mdp.num_actions, start.values.dtype)
        ending *= bellman.allowed
        backed, policy = backup(bellman.mdp, bellman.allowed, start.values, temperature)
        backed = jnp.where(mdp.discount < 1, backed, (ending * mdp.reward).sum(axis=1))
        policy = jnp.where(mdp.discount < 1, policy, ending)
        carry = start._replace(backup=backed), policy, jnp.array(False), 0, needed
        end, _, unsettled, _, _ = jax.lax.while_loop(lambda c: c[4], advance, carry)
        return end._replace(lengths=jnp.where(unsettled, jnp.inf, end.lengths))

    return jax.lax.cond(anywhere(needed), run, lambda: start)


@jax.custom_jvp
def fixed_point(mdp: MDP, temperature: Array, allowed: Array, values: Array) -> Array:
    """Return `values`, with the derivatives that they have as the soft backup's fixed point."""
    return values


@fixed_point.defjvp
@promoting
def _fixed_point_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # The policy is computed from the differentiable values, which makes higher derivatives right.
    (mdp, temperature, allowed, _), values = primals, fixed_point(*primals)

    def step(mdp: MDP, temperature: Array) -> tuple[Array, Array]:
        return backup(mdp, allowed, values, temperature)

    _, direct, policy = jax.jvp(step, (mdp, temperature), tangents[:2], has_aux=True)
    chain = induce(mdp, policy)
    chain = dataclasses.replace(chain, may_end=chain.may_end | ~allowed.any(axis=1))
    return values, resolvent(chain).apply(direct)
