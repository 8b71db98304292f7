"""Optimal control."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import Array, ArrayLike, anywhere, concrete, kernel, promoting, pytree
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.bellman import Bellman, best_action, chosen, prepared
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import from_start, solved_values
from jaxoff.solvers.linear.resolvent import is_direct
from jaxoff.solvers.policy_iteration import (
    IterationState,
    initial_state,
    modified_policy_iteration,
    policy_iteration,
)

_LOOSEST_DEFAULT = 0.05  # No default tolerance is a larger share of the values than this.


@pytree
class Solution:
    """An optimal policy, and how far to trust it.

    Attributes:
        policy: An action for each state; 0 in a terminal one.
        values: The optimal values. NaN where there is no bound, or no policy ends.
        error_bound: The most by which any value is wrong, rounding included. The policy is
            worth at most twice this less than the optimum.
        converged: Whether the bound is within the tolerance.
    """

    policy: Int[Array, " S"]
    values: Float[Array, " S"]
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]


@promoting
def solve(mdp: MDP, *, tolerance: ArrayLike = None) -> Solution:
    """Find an optimal policy, by policy iteration or, on large models, its modified form.

    Below discount 1, the bound is MacQueen's (1966) from the Bellman residual. At discount 1 the
    optimum is over the policies that end, and ties go to the shorter episodes. The search runs
    until only gains within rounding remain, and the bound is what is left per step times the
    policy's longest expected episode; a rival that gains less than rounding per step, over far
    longer episodes, cannot be seen. If reward can be gathered for ever, or a start cannot end,
    the result is flagged.

    `tolerance` is the largest acceptable error in a value. The default is what the dtype can
    vouch for; float32 rarely can for 1e-6. The values have derivatives of every order wherever
    the optimal policy is unique.

    >>> solution = jo.solve(jo.envs.chain(3))
    >>> solution.policy.tolist(), bool(solution.converged)
    ([1, 1, 1], True)
    """
    check_model(mdp)
    if tolerance is not None:
        tolerance = checks.numeric("tolerance", tolerance, ())
        checks.require(tolerance > 0, "tolerance is {value}; expected more than 0", tolerance)
    if _is_large(mdp) and concrete(mdp, tolerance) and mdp.discount < 1:
        # Sweeps alone solve most large models, which spares compiling policy iteration.
        solution = _solve(mdp, tolerance, thorough=False)
        if concrete(solution) and solution.converged:
            return solution
    return _solve(mdp, tolerance, thorough=True)


def _is_large(mdp: MDP) -> bool:
    return not is_direct(mdp.num_states, mdp.probability.size // mdp.num_actions)


@kernel("thorough")
def _solve(model: MDP, tolerance: Array | None, *, thorough: bool) -> Solution:
    model = on_device(model)
    mdp, tolerance = jax.lax.stop_gradient((model, tolerance))
    bellman, values = prepared(mdp, ending=thorough), jnp.zeros_like(mdp.initial)
    q, enough = jnp.zeros_like(mdp.pair_reward), jnp.array(False)
    if _is_large(mdp):
        values, q, enough = modified_policy_iteration(bellman, tolerance)
    end = initial_state(bellman, values)
    if thorough:
        end = policy_iteration(bellman, values, ~enough & (mdp.discount >= 0))
        charged = end.values - end.cost * end.lengths
        q = jax.lax.cond(anywhere(~enough), lambda: bellman.backup(charged), lambda: q)
    solution = _certify(bellman, end, q, tolerance)
    values = _envelope(model, solution.policy, solution.values)
    return Solution(solution.policy, values, solution.error_bound, solution.converged)


def _certify(
    bellman: Bellman, end: IterationState, backup: Float[Array, "S A"], tolerance: Array | None
) -> Solution:
    """Bound the error of the final values, given the backup of `values - cost * lengths`."""
    mdp, allowed = bellman.mdp, bellman.allowed
    discounted, charged = mdp.discount < 1, end.values - end.cost * end.lengths
    q = backup - end.cost * allowed.any(axis=1, keepdims=True)
    centre, rest = bellman.centre(q.max(axis=1) - charged)
    own = jnp.abs(chosen(q, end.policy) - charged).max()
    rest = jnp.where(discounted, rest, jnp.maximum(rest, own))
    # A computed length is itself off by a few percent at most.
    length = jnp.where(discounted, 1 / (1 - mdp.discount), 1.1 * end.lengths.max())
    values = jnp.where(discounted, q.max(axis=1) + mdp.discount * length * centre, end.values)
    scale = bellman.scale(jnp.maximum(jnp.abs(values), jnp.abs(charged)))
    floor = (bellman.rounding * scale + end.cost) * length
    # At discount 1, a remaining gain above the evaluation's error means that some cycle pays reward
    # for ever.
    solvable = allowed.any(axis=1) | mdp.terminal
    bounded = (discounted | (rest <= floor)) & jnp.isfinite(rest + floor)
    bounded &= from_start(mdp, solvable) & jnp.isfinite(values).all()
    bound = jnp.where(bounded, rest * length + floor, jnp.inf)
    if tolerance is None:
        tolerance = jnp.minimum(16 * floor, _LOOSEST_DEFAULT * scale)
    policy = jnp.where(discounted, best_action(q), end.policy)
    values = jnp.where(bounded & solvable, values, jnp.nan)
    return Solution(policy, values, bound, bounded & (bound <= tolerance))


@jax.custom_jvp
def _envelope(mdp: MDP, policy: Array, values: Array) -> Array:
    """Return `values`, with the derivative of the optimal policy's values (envelope theorem)."""
    return values


@_envelope.defjvp
@promoting
def _envelope_jvp(primals: tuple[MDP, Array, Array], tangents: tuple) -> tuple[Array, Array]:
    mdp, policy, values = primals
    _, tangent = jax.jvp(lambda m: solved_values(induce(m, policy), None)[0], (mdp,), tangents[:1])
    return _envelope(mdp, policy, values), tangent * jnp.where(jnp.isnan(values).all(), jnp.nan, 1)
