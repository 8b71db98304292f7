"""Optimal control."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Real

from jaxoff.data import checks
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, anywhere, concrete, kernel, promoting, pytree
from jaxoff.solvers import soft
from jaxoff.solvers.backup import on_device, stored
from jaxoff.solvers.bellman import Bellman, best_action, chosen, prepared
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import from_start, solved_values
from jaxoff.solvers.horizon import recur
from jaxoff.solvers.linear.resolvent import is_direct
from jaxoff.solvers.policy_iteration import (
    IterationState,
    initial_state,
    modified_policy_iteration,
    policy_iteration,
)
from jaxoff.solvers.steps import Models, at, read_models

_LOOSEST_DEFAULT = 0.05  # No default tolerance is a larger share of the values than this.


@pytree
class Solution:
    """An optimal policy, and how far to trust it.

    Attributes:
        policy: An action for each state, or with a temperature [S, A] probabilities; 0 in a
            terminal state. With a horizon, there is a leading axis for the step.
        values: The optimal values, from the first step. NaN where there is no bound, or no policy
            ends.
        error_bound: The most by which any value is wrong, rounding included. The policy is
            worth at most twice this less than the optimum.
        converged: Whether the bound is within the tolerance.
    """

    policy: Real[Array, "..."]
    values: Float[Array, " S"]
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]


@promoting
def solve(
    mdp: Models,
    *,
    horizon: int | None = None,
    temperature: ArrayLike = None,
    tolerance: ArrayLike = None,
) -> Solution:
    """Find an optimal policy, by policy iteration or, on large models, its modified form.

    Below discount 1, the bound is MacQueen's (1966) from the Bellman residual. At discount 1 the
    optimum is over the policies that end, and ties go to the shorter episodes. The search runs
    until only gains within rounding remain, and the bound is what is left per step times the
    policy's longest expected episode; a rival that gains less than rounding per step, over far
    longer episodes, cannot be seen. If reward can be gathered for ever, or a start cannot end,
    the result is flagged. The values have derivatives of every order wherever the optimal policy
    is unique.

    Args:
        mdp: The model, or a list with one for each step.
        horizon: Count only this many steps, and solve by backward induction.
        temperature: Also pay this much for each nat of the policy's entropy at each step. Then
            v = temperature x logsumexp(q / temperature), and the policy, softmax(q / temperature),
            has derivatives too.
        tolerance: The largest acceptable error in a value. The default is what the dtype can
            vouch for; float32 rarely can for 1e-6.

    >>> solution = jo.solve(jo.envs.chain(3))
    >>> solution.policy.tolist(), bool(solution.converged)
    ([1, 1, 1], True)
    """
    mdp, stack, horizon = read_models(mdp, horizon)
    if tolerance is not None:
        tolerance = checks.numeric("tolerance", tolerance, ())
        checks.require(tolerance > 0, "tolerance is {value}; expected more than 0", tolerance)
    if temperature is not None:
        temperature = checks.scalar("temperature", temperature, 0, jnp.inf, "()")
    if horizon is not None:
        return _induct(mdp, stack, temperature, tolerance, horizon)
    run = functools.partial(_solve, mdp, tolerance)
    if temperature is not None:
        run = functools.partial(_solve_soft, mdp, temperature, tolerance)
    if _is_large(mdp) and concrete(mdp, temperature, tolerance) and mdp.discount < 1:
        # Sweeps alone solve most large models, which spares compiling policy iteration.
        solution = run(thorough=False)
        if concrete(solution) and solution.converged:
            return solution
    return run(thorough=True)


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
    policy = jnp.where(discounted, best_action(q), end.policy)
    values = jnp.where(bounded & solvable, values, jnp.nan)
    return Solution(policy, values, bound, _is_within(bound, tolerance, floor, scale))


def _is_within(bound: Array, tolerance: Array | None, floor: Array, scale: Array) -> Array:
    """Compare a bound with the tolerance, which by default follows the rounding error `floor`."""
    if tolerance is None:
        tolerance = jnp.minimum(16 * floor, _LOOSEST_DEFAULT * scale)
    return jnp.isfinite(bound) & (bound <= tolerance)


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


@kernel("thorough")
def _solve_soft(
    model: MDP, temperature: Array, tolerance: Array | None, *, thorough: bool
) -> Solution:
    model = on_device(model)
    temperature = temperature.astype(model.discount.dtype)
    mdp, fixed, tolerance = jax.lax.stop_gradient((model, temperature, tolerance))
    bellman = prepared(mdp, ending=thorough)
    # An exact evaluation of a large model costs about as much as sweeps that cross a square grid.
    budget = 8 * mdp.num_states**0.5 if _is_large(mdp) else 0
    end, enough = soft.sweeps(bellman, fixed, tolerance, budget)
    if thorough:
        end = soft.newton(bellman, end, fixed, tolerance, ~enough & (mdp.discount >= 0))
    centre, rest = bellman.centre(end.backup - end.values)
    length = jnp.where(mdp.discount < 1, 1 / (1 - mdp.discount), soft.SETTLED * end.lengths.max())
    values = end.backup + jnp.where(mdp.discount < 1, mdp.discount * length * centre, 0)
    floor = soft.rounding(bellman, values, fixed) * length
    solvable = bellman.allowed.any(axis=1) | mdp.terminal
    bounded = from_start(mdp, solvable) & jnp.isfinite(values + rest + floor).all()
    bound = jnp.where(bounded, rest * length + floor, jnp.inf)

    values = soft.fixed_point(model, temperature, bellman.allowed, values)
    policy = soft.backup(model, bellman.allowed, values, temperature)[1]
    policy = jnp.where(solvable[:, None], policy, checks.uniform(mdp.available))
    converged = _is_within(bound, tolerance, floor, bellman.scale(values) + fixed)
    mark = jnp.where(bounded, 1, jnp.nan)
    return Solution(policy * mark, jnp.where(solvable, values * mark, jnp.nan), bound, converged)


@kernel("horizon")
def _induct(
    first: MDP, stack: MDP | None, temperature: Array | None, tolerance: Array | None, horizon: int
) -> Solution:
    """Solve a finite horizon backwards from its last step."""
    first, prepare = on_device(first), functools.partial(prepared, ending=False)
    stages = prepare(first) if stack is None else jax.vmap(prepare)(on_device(stack))

    def back_up(carry: tuple[Array, Array, Array], done: Array) -> tuple[tuple, Array]:
        later, error, scale = carry
        bellman = stages if stack is None else at(stages, horizon - 1 - done)
        if temperature is None:
            policy = best_action(q := stored(bellman.backup, later))
            values, added = chosen(q, policy), bellman.rounding * bellman.scale(later)
        else:
            heat = temperature.astype(later.dtype)
            values, policy = soft.backup(bellman.mdp, bellman.allowed, later, heat)
            added = soft.rounding(bellman, later, heat)
        sizes = bellman.mdp.discount * error + added, jnp.maximum(scale, bellman.scale(values))
        return (values, *jax.lax.stop_gradient(sizes)), policy

    zero = jnp.zeros_like(first.discount)
    (values, error, scale), policy = recur(back_up, (0 * first.initial, zero, zero), horizon)
    bounded = jnp.isfinite(values + error).all() & (first.discount >= 0)
    bound, mark = jnp.where(bounded, error, jnp.inf), jnp.where(bounded, 1, jnp.nan)
    return Solution(policy[::-1], values * mark, bound, _is_within(bound, tolerance, error, scale))
