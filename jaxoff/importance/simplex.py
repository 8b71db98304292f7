"""Minimises a small quadratic form over distributions, in a fixed number of steps."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.runtime import Array, divide
from jaxoff.solvers.linear import small

_TURNS, _CENTRING, _MARGIN = 40, 0.2, 0.99


def least_quadratic(matrix: Float[Array, "J J"]) -> Float[Array, " J"]:
    """Return the distribution x with the least x' A x, for a positive semidefinite A.

    x is proportional to the y >= 0 that minimises y' A y / 2 - sum(y), which a primal-dual
    interior-point method finds. A ridge at the level of rounding shares the mass among ties.
    """
    tiny, unit = jnp.finfo(matrix.dtype).eps ** 0.75, jnp.eye(len(matrix), dtype=matrix.dtype)
    matrix = divide(matrix, jnp.diag(matrix).max()) + tiny**2 * unit
    scale = jax.lax.rsqrt(jnp.diag(matrix))
    matrix, scale = matrix * jnp.outer(scale, scale) + tiny * unit, scale / scale.max()

    def newton(_: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        y, slack = point
        pull = jnp.maximum(_CENTRING * (y * slack).mean(), tiny**2) / y
        steps = small.factorise(lambda: matrix + jnp.diag(slack / y))
        move = small.solve(steps, pull + scale - (matrix * y[None]).sum(axis=1))
        slack_move = pull - slack - slack / y * move
        shrinking = jnp.maximum(-move / y, -slack_move / slack).max()
        length = _MARGIN / jnp.maximum(shrinking, _MARGIN)
        return y + length * move, slack + length * slack_move

    y = scale * jax.lax.fori_loop(0, _TURNS, newton, (jnp.ones_like(scale),) * 2)[0]
    return y / y.sum()
