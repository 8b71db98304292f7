"""Robust value iteration (Nilim and El Ghaoui, 2005), in which every iterate is a valid bound."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.checks import as_probabilities, read_probabilities
from jaxoff.robust.sets import Memory, UncertaintySet
from jaxoff.runtime import Array, ArrayLike, concrete, kernel, promoting, pytree
from jaxoff.solvers.bellman import best_action
from jaxoff.solvers.horizon import recur
from jaxoff.solvers.linear import krylov
from jaxoff.solvers.steps import changes_by_step, read_steps

Side = Literal["lower", "upper"]
_SIGNS = {"lower": 1, "upper": -1}
_LOOSEST_DEFAULT = 0.05  # No default tolerance is a larger share of the values than this.


@pytree
class Bound:
    """A bound that holds in every model of a set, rounding included, converged or not.

    Attributes:
        value: The bound from the start distribution.
        values: The bound from each state.
        policy: From `solve`, an action for each state, or with a horizon for each step and state.
        error_bound: The most by which any of `values` is looser than the exact extreme. It is
            infinite at discount 1 without a horizon, where nothing contracts.
        converged: Whether `error_bound` is within the tolerance, or where it is infinite,
            whether the last backup moved no value by more than that.
        iterations: The number of backups.
    """

    value: Float[Array, ""]
    values: Float[Array, " S"]
    policy: Int[Array, "*steps S"] | None
    error_bound: Float[Array, ""]
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]


@promoting
def evaluate(
    models: UncertaintySet,
    policy: ArrayLike,
    *,
    side: Side = "lower",
    horizon: int | None = None,
    tolerance: ArrayLike = None,
    max_iterations: ArrayLike = 100_000,
) -> Bound:
    """Bound a policy's value over a set of models, from below or from above.

    The iteration starts at the end of the set's range of values and only moves inwards, so
    stopping early widens the bound. With a horizon, the model may change at every step, and
    so may the policy. The bound has a first derivative wherever the extreme model is unique.

    `tolerance` is the largest acceptable `error_bound`; by default, what the dtype can vouch for.

    >>> ball = jo.robust.l1_ball(jo.envs.chain(), 0.1)
    >>> bound = jo.robust.evaluate(ball, [1] * 5)
    >>> print(f"{bound.value:.2f} {bound.converged}")
    6.29 True
    """
    _check_set(models)
    policy, available, dtype = checks.numeric("policy", policy), models.available, np.dtype(float)
    if changes_by_step(policy, available.shape, checks.limit("horizon", horizon)):
        policy, valid = read_steps(policy, available, dtype)
    else:
        policy, valid = read_probabilities(policy, available, dtype)
        policy = policy if horizon is None else policy[None]
    return _checked(models, policy, valid, side, horizon, tolerance, max_iterations)


@promoting
def solve(
    models: UncertaintySet,
    *,
    side: Side = "lower",
    horizon: int | None = None,
    tolerance: ArrayLike = None,
    max_iterations: ArrayLike = 100_000,
) -> Bound:
    """Find the policy whose worst case is best, or with `side="upper"`, whose best case is.

    The lower bound holds for the returned policy in every model of the set (at discount 1, in
    which it ends). The upper bound holds for every policy. The options are those of `evaluate`.

    >>> jo.robust.solve(jo.robust.l1_ball(jo.envs.chain(3), 0.1)).policy.tolist()
    [1, 1, 1]
    """
    _check_set(models)
    return _checked(models, None, np.True_, side, horizon, tolerance, max_iterations)


def _check_set(models: object) -> None:
    if not isinstance(models, UncertaintySet):
        raise TypeError(f"expected a set of models such as an l1_ball, got {type(models).__name__}")


def _checked(
    models: UncertaintySet,
    policy: Array | None,
    valid: Array,
    side: Side,
    horizon: int | None,
    tolerance: ArrayLike,
    limit: ArrayLike,
) -> Bound:
    checks.one_of("side", side, *_SIGNS)
    horizon = checks.limit("horizon", horizon)
    if tolerance is not None:
        tolerance = checks.numeric("tolerance", tolerance, ())
        checks.require(tolerance > 0, "tolerance is {value}; expected more than 0", tolerance)
    if concrete(limit):
        limit = min(checks.whole_number("max_iterations", limit, 1), 2**31 - 1)
    bound = _bound(models, policy, valid, tolerance, limit, _SIGNS[side], horizon)
    if concrete(bound) and np.isnan(bound.value):
        if np.isnan(models.discount):
            raise ValueError("this set was built from invalid traced data; build it outside jit")
        raise ValueError(
            f"these models' values have no known {side} limit; pass a horizon, or give the set a "
            "value_range"
        )
    return bound


@kernel("sign", "horizon")
def _bound(
    models: UncertaintySet,
    policy: Array | None,
    valid: Array,
    tolerance: Array | None,
    limit: Array,
    sign: int,
    horizon: int | None,
) -> Bound:
    dtype = models.discount.dtype
    models, policy, tolerance = jax.tree.map(
        lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, (models, policy, tolerance)
    )
    models = jax.lax.optimization_barrier(models)
    if horizon is None:
        end = _iterate(*jax.lax.stop_gradient((models, policy, tolerance)), limit, sign)
        end = end._replace(values=_fixed_point(sign, models, policy, end.values, end.memory))
    else:
        end = _unroll(models, policy, tolerance, sign, horizon)
    margin = _margin(jax.lax.stop_gradient(models), jax.lax.stop_gradient(end.values))
    value = models.from_start(end.values, sign) - sign * margin
    valid &= jnp.isfinite(value) & (models.discount >= 0)
    flag = jnp.where(valid, 1, jnp.nan).astype(dtype)
    chosen = end.policy if policy is None else None
    error = jnp.where(valid, end.error, jnp.inf)
    return Bound(value * flag, end.values * flag, chosen, error, valid & end.converged, end.count)


class _State(NamedTuple):
    values: Array
    policy: Array
    memory: Memory
    error: Array
    converged: Array
    moving: Array
    count: Array


def _step(
    models: UncertaintySet, policy: Array | None, values: Array, memory: Memory, sign: int
) -> tuple[Float[Array, " S"], Int[Array, " S"] | Int[Array, ""], Memory]:
    """Back up once, under the policy or the best action."""
    q, memory = models.backup(values, memory, sign)
    if policy is not None:
        return jnp.where(policy > 0, policy * q, 0).sum(axis=1), jnp.int32(0), memory
    q = jnp.where(models.available, q, -jnp.inf)
    return jnp.where(models.available.any(axis=1), q.max(axis=1), 0), best_action(q), memory


def _confined(models: UncertaintySet, values: Array, limits: tuple[Array, Array]) -> Array:
    inside = jnp.where(
        values < limits[0], limits[0], jnp.where(values > limits[1], limits[1], values)
    )
    return jnp.where(models.available.any(axis=1), inside, 0)


def _margin(models: UncertaintySet, values: Array) -> Float[Array, ""]:
    """Bound the rounding error of one step."""
    size, eps = jnp.abs(values).max(), jnp.finfo(values.dtype).eps
    return models.rounding(size) + (models.available.shape[1] / 2 + 2) * eps * size


def _iterate(
    models: UncertaintySet, policy: Array | None, tolerance: Array | None, limit: Array, sign: int
) -> _State:
    limits, discount = models.limits(None), models.discount
    eps, contracts = jnp.finfo(discount.dtype).eps, discount < 1
    length = 1 / jnp.where(contracts, 1 - discount, 1)
    # MacQueen (1966): a backup's smallest gain over the states recurs, discounted, in all later
    # ones.
    recurring = discount * length * jnp.maximum(1 - 4 * eps * length, 0)
    recurring = jnp.where(models.leaks() | ~contracts, 0, recurring)
    first = _confined(models, jnp.full(len(models.available), limits[sign < 0]), limits)

    def advance(old: _State) -> _State:
        backed, greedy, memory = _step(models, policy, old.values, old.memory, sign)
        size = jnp.maximum(jnp.abs(old.values).max(), jnp.abs(backed).max())
        margin = _margin(models, size)
        safe = _confined(models, backed - sign * margin, limits)
        gain = sign * (safe - old.values)
        extra = recurring * jnp.maximum(gain.min(), 0)
        improved = gain + extra > 0
        values = jnp.where(improved, safe + sign * extra, old.values)
        # Only an action that raised a lower bound is known to attain it. Switching on a tie could
        # create a cycle that never ends.
        chosen = greedy
        if policy is None and sign > 0:
            chosen = jnp.where(improved | (old.values == first), greedy, old.policy)
        floor, most = 2 * margin * length, jnp.maximum(gain.max(), 0)
        error = jnp.where(contracts, discount * length * most - extra + floor, jnp.inf)
        goal = jnp.minimum(4 * floor, _LOOSEST_DEFAULT * size) if tolerance is None else tolerance
        converged = jnp.where(contracts, error, most) <= jnp.maximum(goal, 4 * floor * (size == 0))
        return _State(values, chosen, memory, error, converged, improved.any(), old.count + 1)

    chosen = jnp.zeros(first.shape if policy is None else (), jnp.int32)
    memory, unknown = models.first_memory(sign), jnp.full_like(discount, jnp.inf)
    start = _State(first, chosen, memory, unknown, False, jnp.isfinite(first).all(), jnp.int32(0))
    return jax.lax.while_loop(lambda s: s.moving & ~s.converged & (s.count < limit), advance, start)


def _unroll(
    models: UncertaintySet, policy: Array | None, tolerance: Array | None, sign: int, horizon: int
) -> _State:
    fixed = jax.lax.stop_gradient(models)
    limits = fixed.limits(horizon)

    def acting(step: Array) -> Array | None:
        if policy is None:
            return None
        now = policy[step % len(policy)]  # A fixed policy comes as a single step's.
        return as_probabilities(now, models.available.shape[1], zeros.dtype) * models.available

    def advance(carry: tuple[Array, Memory, Array], done: Array) -> tuple[tuple, Array]:
        values, memory, error = carry
        backed, greedy, memory = _step(models, acting(horizon - 1 - done), values, memory, sign)
        margin = _margin(fixed, jax.lax.stop_gradient(jnp.maximum(abs(values), abs(backed))))
        values = _confined(models, backed - sign * margin, limits)
        return (values, memory, fixed.discount * error + 2 * margin), greedy

    zeros = jnp.zeros(len(models.available), models.discount.dtype)
    start = zeros, models.first_memory(sign), jnp.zeros_like(fixed.discount)
    (values, memory, error), greedy = recur(advance, start, horizon)
    chosen = greedy[::-1]  # The first backup is that of the last step.
    converged = jnp.isfinite(error) if tolerance is None else error <= tolerance
    return _State(values, chosen, memory, error, converged, False, jnp.int32(horizon))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fixed_point(
    sign: int, models: UncertaintySet, policy: Array | None, values: Array, memory: Memory
) -> Array:
    """Return `values`, with the derivative that they have as a fixed point of the backup."""
    return values


@_fixed_point.defjvp
@promoting
def _fixed_point_jvp(sign: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    models, policy, values, memory = primals

    def operator(models: UncertaintySet, policy: Array | None, values: Array) -> Array:
        limits = jax.lax.stop_gradient(models).limits(None)
        return _confined(models, _step(models, policy, values, memory, sign)[0], limits)

    values = _fixed_point(sign, *primals)
    _, direct = jax.jvp(lambda m, p: operator(m, p, values), (models, policy), tangents[:2])
    _, through_values = jax.linearize(lambda v: operator(models, policy, v), values)
    forward = functools.partial(krylov.solve, norm=krylov.max_norm)
    backward = functools.partial(krylov.solve, norm=krylov.sum_norm)
    return values, jax.lax.custom_linear_solve(
        lambda v: v - through_values(v), direct, forward, backward
    )
