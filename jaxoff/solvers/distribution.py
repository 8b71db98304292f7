"""The distribution of a policy's return, by dynamic programming on a grid of returns.

Each state keeps its return's distribution function at the edges between N evenly spaced *atoms*. A
backup reads the successors' functions at (edge - reward) / discount, by linear interpolation. That
spreads each atom over its bin and rounds the new return to an atom, so it moves no return by more
than the spacing. It is a variant of categorical dynamic programming (Bellemare, Dabney and Rowland,
2023).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import Array, ArrayLike, cast, concrete, divide, kernel, promoting, pytree
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import Chain, induce, pull
from jaxoff.solvers.checked import evaluated, from_start, solved_values, start_value
from jaxoff.solvers.histograms import (
    Grid,
    Moves,
    backup,
    extremes,
    point_mass,
    policy_moves,
    reweighted,
)
from jaxoff.solvers.horizon import recur
from jaxoff.solvers.reachability import reachable
from jaxoff.solvers.steps import changes_by_step, read_steps, state_values

MAX_STEPS, MAX_ENTRIES = 2**17, 2**28
_TAIL = 1e-9  # Backups stop once an episode is this unlikely to last longer.
_WORK, _ATOMS = 2**20, (512, 8192)  # The default grid gives a backup about this many terms.


@pytree
class ReturnDistribution:
    """The distribution of the discounted return, on a grid.

    Attributes:
        atoms: The returns of the grid, in order.
        probability: The probability of each.
        mean: The exact mean, which is `jo.value`.
        error_bound: The most by which the grid moves any return, and so any quantile or CVaR. It
            leaves out the rounding of probabilities, and episodes so long that together they have
            a probability below 1e-9.
    """

    atoms: Float[Array, " N"]
    probability: Float[Array, " N"]
    mean: Float[Array, ""]
    error_bound: Float[Array, ""]

    @promoting
    def quantile(self, level: ArrayLike) -> Float[Array, "..."]:
        """Return the least z with P(return <= z) >= `level`, for one level or an array of them."""
        return _quantile(self.atoms, self.probability, checks.number("level", level, 0, 1))

    @promoting
    def cvar(self, level: ArrayLike) -> Float[Array, "..."]:
        """Return the mean of the lowest returns that together have probability `level`."""
        return _cvar(self.atoms, self.probability, checks.number("level", level, 0, 1, "(]"))


@kernel()
def _quantile(atoms: Array, probability: Array, level: Array) -> Array:
    def one(atoms: Array, probability: Array, level: Array) -> Array:
        # A level that an atom meets exactly must not be missed for rounding.
        below, slack = probability.cumsum(), 1 - 16 * jnp.finfo(atoms.dtype).eps
        return atoms[jnp.argmax((below >= level * below[-1] * slack) & (below > 0))] + 0 * level

    return jnp.vectorize(one, signature="(n),(n),()->()")(
        atoms, probability, level.astype(atoms.dtype)
    )


@kernel()
def _cvar(atoms: Array, probability: Array, level: Array) -> Array:
    def one(atoms: Array, probability: Array, level: Array) -> Array:
        # Rockafellar and Uryasev's formula, which is stationary in the quantile.
        edge = jax.lax.stop_gradient(_quantile(atoms, probability, level))
        return edge - (probability * jnp.maximum(edge - atoms, 0)).sum() / level

    return jnp.vectorize(one, signature="(n),(n),()->()")(
        atoms, probability, level.astype(atoms.dtype)
    )


@promoting
def return_distribution(
    mdp: MDP, policy: ArrayLike, *, horizon: int | None = None, num_atoms: int | None = None
) -> ReturnDistribution:
    """Return the distribution of the sum of discount ** t x reward, from the start distribution.

    The error bound is about the grid's spacing times the number of steps that count. At discount 1,
    rewards with a few decimals lie on the grid if it is fine enough, and the result is then exact.

    Args:
        mdp: The model. Each outcome pays its own reward; an estimate pays its pairs' means.
        policy: [S, A] probabilities or [S] actions, or with a horizon, those of each step.
        horizon: Count only this many steps.
        num_atoms: The size of the grid; by default from 8,192 on small models to 512 on large ones.

    >>> returns = jo.return_distribution(jo.envs.figure_one(0.5), [0, 0])
    >>> print(f"{returns.mean:.1f} {returns.quantile(0.9):.1f} {returns.cvar(0.75):.3f}")
    2.0 4.0 1.333
    """
    check_model(mdp)
    horizon = checks.limit("horizon", horizon)
    policy, by_step, valid = _read_policy(mdp, policy, horizon)
    if num_atoms is None:
        num_atoms = int(np.clip(2 ** (_WORK // mdp.probability.size).bit_length(), *_ATOMS))
    num_atoms, moves = checks.whole_number("num_atoms", num_atoms, 4), policy_moves(mdp, policy)
    if len(moves.state) * num_atoms > MAX_ENTRIES:
        raise ValueError(
            f"{len(moves.state):,} rows of outcomes times {num_atoms:,} atoms exceed the limit of "
            f"{MAX_ENTRIES:,}; pass a smaller num_atoms"
        )
    result = _distribution(mdp, policy, by_step, moves, valid, horizon, num_atoms)
    if concrete(result, mdp, policy) and np.isnan(result.mean):
        evaluated(start_value, mdp, policy, horizon)
        raise ValueError(f"more than {MAX_STEPS:,} steps of an episode count; pass a horizon")
    return result


def _read_policy(
    mdp: MDP, policy: ArrayLike, horizon: int | None
) -> tuple[Float[Array, "S A"], Array | None, Bool[Array, ""]]:
    """Return a fixed policy, or one with every action of a changing one and then that one too."""
    policy, available, dtype = (
        checks.numeric("policy", policy),
        mdp.available,
        mdp.probability.dtype,
    )
    if not changes_by_step(policy, available.shape, horizon):
        policy, valid = checks.read_probabilities(policy, available, dtype)
        return policy, None, valid
    policy, valid = read_steps(policy, available, dtype)
    if concrete(policy):
        taken = policy > 0 if policy.ndim == 3 else np.eye(mdp.num_actions, dtype=bool)[policy]
        available = available & taken.any(axis=0)
    return cast(checks.uniform(available), dtype), policy, valid


@kernel("horizon", "num_atoms")
def _distribution(
    mdp: MDP,
    policy: Array,
    by_step: Array | None,
    moves: Moves,
    valid: Array,
    horizon: int | None,
    num_atoms: int,
) -> ReturnDistribution:
    mdp = on_device(mdp)
    chain = induce(mdp, policy)
    values, trusted = solved_values(chain, horizon)
    if by_step is not None:
        values = state_values(mdp, None, by_step)[0]
        trusted = jnp.isfinite(values)
    valid &= from_start(mdp, trusted) & (mdp.discount >= 0)
    plan = _plan(
        *jax.lax.stop_gradient((chain, moves, mdp.initial, values)), valid, horizon, num_atoms
    )
    step = backup(moves, mdp.discount, plan.grid, num_atoms)
    below = point_mass(plan.start / plan.grid.spacing, plan.grid, num_atoms)

    def back_up(below: Array, done: Array) -> tuple[Array, None]:
        if by_step is None:
            return step(below), None
        now = checks.as_probabilities(by_step[-1 - done], mdp.num_actions, below.dtype)
        acting = reweighted(moves, jnp.where(policy > 0, divide(now, policy), 1))
        return backup(acting, mdp.discount, plan.grid, num_atoms)(below), None

    below = recur(back_up, below, horizon)[0] if horizon else _fixed_point(step, below, plan.steps)
    probability = jnp.diff(jnp.dot(mdp.initial, below, precision="highest"), prepend=0)
    probability -= jax.lax.stop_gradient(jnp.minimum(probability, 0))
    atoms = (plan.grid.first + jnp.arange(num_atoms)) * plan.grid.spacing
    atoms, mean = jnp.clip(atoms, plan.low, plan.high), (mdp.initial * values).sum()
    mark = jnp.where(plan.valid, 1, jnp.nan)
    return ReturnDistribution(*(x * mark for x in (atoms, probability, mean, plan.error)))


class _Plan(NamedTuple):
    """How many backups to make, from which returns and on which grid, and the error of that."""

    steps: Array
    start: Float[Array, " S"]
    grid: Grid
    low: Array
    high: Array
    error: Array
    valid: Bool[Array, ""]


def _plan(
    chain: Chain,
    moves: Moves,
    initial: Array,
    values: Array,
    valid: Array,
    horizon: int | None,
    num_atoms: int,
) -> _Plan:
    discount, live = chain.discount, reachable(chain, initial)
    steps, forgotten, start = jnp.int32(horizon or 0), jnp.array(False), jnp.zeros_like(values)
    if horizon is None:
        steps, forgotten = _steps(chain, initial, valid, num_atoms)
        valid &= steps <= MAX_STEPS
        steps, start = steps * valid, jnp.where(discount < 1, values, 0)
    (low, high), (least, most) = extremes(moves, discount, start, live, steps)
    grid = Grid.over(least, most, num_atoms, moves, live, discount)
    shrunk = discount**steps
    length = jnp.where(discount < 1, (1 - shrunk) / (1 - discount), steps)
    # The last steps are replaced by their mean. They vary as the whole return does, but discounted.
    spread = jnp.where(live, jnp.maximum(high - start, start - low), 0).max()
    cut = jnp.where(forgotten, shrunk * spread / (1 - shrunk), 0)
    low, high = (
        jnp.where(initial > 0, low, jnp.inf).min(),
        jnp.where(initial > 0, high, -jnp.inf).max(),
    )
    rounding = 4 * jnp.finfo(values.dtype).eps * jnp.maximum(-least, most) * (length + 1)
    moved = jnp.where(grid.exact, 0, jnp.minimum(grid.spacing * (length + shrunk), high - low))
    return _Plan(steps, start, grid, low, high, moved + cut + rounding, valid)


def _steps(chain: Chain, initial: Array, valid: Array, num_atoms: int) -> tuple[Array, Array]:
    """Count the steps until episodes have ended or the discount hides the rest; tell if it does."""
    hidden = jnp.minimum(1 / (16 * num_atoms * (1 - chain.discount)), 1 / 256)

    def going(carry: tuple[Array, Array]) -> Array:
        alive, count = carry
        counts = (chain.discount**count > hidden) & ((initial * alive).sum() > _TAIL)
        return valid & counts & (count <= MAX_STEPS)

    start = jnp.ones_like(initial), jnp.int32(0)
    steps = jax.lax.while_loop(going, lambda c: (pull(chain, c[0]), c[1] + 1), start)[1]
    return steps, chain.discount**steps <= hidden


def _fixed_point(step: Callable, start: Float[Array, "S N"], count: Array) -> Float[Array, "S N"]:
    """Apply `step` `count` times, and differentiate the result as its fixed point."""

    def repeat(function: Callable, first: Array) -> Array:
        return jax.lax.fori_loop(0, count, lambda _, x: function(x), first)

    def neumann(system: Callable, rhs: Array) -> Array:
        return repeat(lambda x: x + rhs - system(x), rhs)

    def tangent(system: Callable, rhs: Array) -> Array:
        return jax.lax.custom_linear_solve(system, rhs, neumann, neumann)

    return jax.lax.custom_root(lambda x: x - step(x), start, lambda _, x: repeat(step, x), tangent)
