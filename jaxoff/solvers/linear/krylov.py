"""An iterative solver for (I - M) x = b, where M never lengthens a vector in a given norm.

BiCGSTAB (van der Vorst, 1992) is fast on most chains, but can break down or wander, as on long
deterministic paths. The plain iteration x <- b + M x always converges, but slowly. They take
turns with a budget that doubles, and BiCGSTAB's work is kept only where it helped. A caller that
has an elimination to fall back on keeps the budget small.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.runtime import Array
from jaxoff.solvers.chain import ACCEPTABLE, ENOUGH

Operator = Callable[[Array], Array]
_FIRST_BUDGET, _LAST_BUDGET = 256, 2**20
_STEPS_PER_DIGIT = 16  # Each digit that BiCGSTAB gains adds this many steps to its budget.
# A residual of this share of the right-hand side can leave the solution as far off.
_LARGEST_RESIDUAL = 0.01


class _Turn(NamedTuple):
    solution: Array
    residual: Array
    budget: Array
    finished: Array


class _Step(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    rho: Array
    least: Array
    going: Array
    count: Array


def max_norm(x: Float[Array, " S"]) -> Float[Array, ""]:
    """Return the norm in which a transition matrix never lengthens a vector."""
    return jnp.abs(x).max()


def sum_norm(x: Float[Array, " S"]) -> Float[Array, ""]:
    """Return the norm in which a transposed transition matrix never lengthens a vector."""
    return jnp.abs(x).sum()


def solve(
    system: Operator,
    rhs: Float[Array, " S"],
    *,
    norm: Operator,
    diagonal: Float[Array, " S"] | float = 1,
    tolerance: float = 0,
    budget: int = _LAST_BUDGET,
) -> Float[Array, " S"]:
    """Solve `system(x) = rhs`, or return NaN.

    The residual's `norm` is brought to rounding level, or to `tolerance` times that
    of `rhs`. The system's `diagonal` preconditions it, and changes only the speed. It gives up
    after a turn of `budget` steps that makes too little progress.
    """
    scale = jnp.where(norm(rhs) > 0, norm(rhs), 1)
    rhs = rhs / scale

    def allowed(x: Array, roundings: int) -> Array:
        rounding = roundings * jnp.finfo(rhs.dtype).eps * (1 + norm(x))
        return jnp.maximum(jnp.minimum(rounding, _LARGEST_RESIDUAL), tolerance)

    def turn(old: _Turn) -> _Turn:
        x, settled = _bicgstab(system, diagonal, old, tolerance)
        residual = rhs - system(x)
        # On a CPU, `max` over a long axis passes over NaN, so a breakdown has to be looked for.
        better = jnp.isfinite(residual).all() & (norm(residual) < norm(old.residual))
        x, residual = jnp.where(better, x, old.solution), jnp.where(better, residual, old.residual)
        gained = norm(residual) < norm(old.residual) / 4
        # The rounding error of long rows can exceed `ENOUGH`, and more sweeps would not reduce it.
        again, settled = settled & gained, settled & (norm(residual) <= allowed(x, ACCEPTABLE))
        slow = ~gained & ~settled & (norm(residual) > allowed(x, ENOUGH)) & (old.budget < budget)

        def sweep(_: int, now: tuple[Array, Array]) -> tuple[Array, Array]:
            return now[0] + now[1], rhs - system(now[0] + now[1])

        if budget > _FIRST_BUDGET:
            sweeps = jnp.where(slow & ~old.finished, old.budget, 0)
            x, residual = jax.lax.fori_loop(0, sweeps, sweep, (x, residual))
        stalled = (settled & ~gained) | (norm(residual) > 0.999 * norm(old.residual))
        limit = jnp.where(stalled, allowed(x, ACCEPTABLE), allowed(x, ENOUGH))
        finished = ~(norm(residual) > limit) | (~again & (old.budget >= budget))
        return _Turn(x, residual, jnp.where(again, old.budget, 2 * old.budget), finished)

    first, idle = jnp.int32(min(budget, _FIRST_BUDGET)), ~(norm(rhs) > 0) | jnp.isnan(rhs).any()
    end = jax.lax.while_loop(lambda t: ~t.finished, turn, _Turn(0 * rhs, rhs, first, idle))
    converged = norm(end.residual) <= allowed(end.solution, ACCEPTABLE)
    return jnp.where(converged & jnp.isfinite(end.residual).all(), scale * end.solution, jnp.nan)


def _bicgstab(
    system: Operator, diagonal: Array, turn: _Turn, tolerance: float
) -> tuple[Array, Array]:
    """Run BiCGSTAB from a turn's solution; also tell if its tracked residual met the goal."""
    first, dtype = (turn.residual**2).sum(), turn.residual.dtype
    eps_squared = jnp.finfo(dtype).eps ** 2
    # The usual shadow vector is the first residual, but sparse residuals soon become orthogonal to
    # it.
    shadow = 0.5 + (jnp.arange(len(turn.residual), dtype=dtype) * 0.6180339887498949) % 1

    # Sums of squares are the cheapest norm. The turn checks the result in the right one.
    def goal(solution: Array) -> Array:
        rounding = jnp.minimum(eps_squared * (solution**2).sum(), first / 2**10)
        return jnp.maximum(rounding, tolerance**2)

    def step(old: _Step) -> _Step:
        along = old.direction / diagonal
        image = system(along)
        alpha = old.rho / (shadow * image).sum()
        half = old.residual - alpha * image
        across = half / diagonal
        turned = system(across)
        length = (turned * turned).sum()
        omega = (turned * half).sum() / jnp.where(length > 0, length, 1)
        solution, residual = old.solution + alpha * along + omega * across, half - omega * turned
        rho, error = (shadow * residual).sum(), (residual**2).sum()
        direction = residual + rho / old.rho * alpha / omega * (old.direction - omega * image)
        # Growth by 1 / eps leaves no correct digit to recover.
        going = (error > goal(solution)) & (error * eps_squared < first)
        least = jnp.minimum(old.least, error)
        earned = (_STEPS_PER_DIGIT / 2 * jnp.log10(first / least)).astype(old.count.dtype)
        going &= old.count - turn.budget < earned
        return _Step(solution, residual, direction, rho, least, going, old.count + 1)

    rho, going = (shadow * turn.residual).sum(), ~turn.finished
    start = _Step(turn.solution, turn.residual, turn.residual, rho, first, going, jnp.int32(0))
    end = jax.lax.while_loop(lambda now: now.going, step, start)
    return end.solution, (end.residual**2).sum() <= goal(end.solution)
