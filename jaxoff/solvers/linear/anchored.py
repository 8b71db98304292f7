"""Solves x - P x + x[anchor] = b, the undiscounted counterpart of a chain's Bellman system.

I - P is singular, with one eigenvalue of 0 for each recurrent class. The added term moves these to
1 and leaves the others alone. So the system is regular for every chain, periodic or not, and its
conditioning depends on how fast the chain mixes, and not on how rarely an anchor is visited.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, lookup, scatter
from jaxoff.solvers import host
from jaxoff.solvers.chain import Chain, matrix, pull, push
from jaxoff.solvers.linear import dense, krylov
from jaxoff.solvers.linear.resolvent import MAX_ROUNDING, is_direct, patience


class Anchored(NamedTuple):
    """The inverse of the system.

    Attributes:
        apply: Solves it.
        apply_transposed: Solves its transpose.
        is_accurate: Tells whether the inverse is small enough for the dtype. It costs a solve.
    """

    apply: Callable[[Array], Array]
    apply_transposed: Callable[[Array], Array]
    is_accurate: Callable[[], Bool[Array, ""]]


def at_anchor(anchor: Int[Array, " S"], x: Float[Array, " S"]) -> Float[Array, " S"]:
    """Give each state its anchor's entry, or 0 if it has none."""
    return jnp.where(anchor >= 0, lookup(x, jnp.maximum(anchor, 0)), 0)


def to_anchor(anchor: Int[Array, " S"], mass: Float[Array, " S"]) -> Float[Array, " S"]:
    """Move each state's mass to its anchor: the transpose of `at_anchor`."""
    # A running sum of a whole large class would lose digits, so the first class is summed apart.
    first = anchor.max()
    rest = jnp.where((anchor >= 0) & (anchor != first), mass, 0)
    total = jnp.where(jnp.arange(len(mass)) == first, jnp.where(anchor == first, mass, 0).sum(), 0)
    return scatter(total, jnp.maximum(anchor, 0), rest)


def anchored(chain: Chain, anchor: Int[Array, " S"]) -> Anchored:
    """Prepare to solve with a chain, whose discount is ignored."""
    size, fixed = len(anchor), jax.lax.stop_gradient(chain)
    direct = size <= host.DEVICE_STATES or is_direct(size, chain.flow.size)
    forward, backward = (_factorised if direct else _iterative)(fixed, anchor)

    def system(x: Array) -> Array:
        return x - pull(chain, x) + at_anchor(anchor, x)

    def transposed(mass: Array) -> Array:
        return jax.linear_transpose(system, mass)(mass)[0]

    def is_accurate() -> Bool[Array, ""]:
        # Any slow part of the chain magnifies a right-hand side that is positive and irregular.
        probe = (jnp.arange(1, size + 1, dtype=chain.flow.dtype) * 0.6180339887498949) % 1
        probe += jnp.linspace(0, 1, size, dtype=probe.dtype)
        found = forward(None, probe, tolerance=1e-4)
        return (jnp.abs(found) * jnp.finfo(probe.dtype).eps <= MAX_ROUNDING).all()

    return Anchored(
        lambda rhs: jax.lax.custom_linear_solve(system, rhs, forward, backward),
        lambda rhs: jax.lax.custom_linear_solve(transposed, rhs, backward, forward),
        is_accurate,
    )


def _factorised(chain: Chain, anchor: Int[Array, " S"]) -> tuple[Callable, Callable]:
    def build(chain: Chain, anchor: Array) -> Float[Array, "S S"]:
        tied = anchor[:, None] == jnp.arange(len(anchor))[None]
        return matrix(chain, lambda p: jnp.eye(len(p), dtype=p.dtype) - p + tied)

    factors = dense.factorise(build, chain, anchor)
    return (
        lambda _, rhs, tolerance=0: dense.solve(factors, rhs),
        lambda _, rhs: dense.solve_transposed(factors, rhs),
    )


def _iterative(chain: Chain, anchor: Int[Array, " S"]) -> tuple[Callable, Callable]:
    def solver(system: Callable, norm: Callable, transposed: bool) -> Callable:
        def solve(_: object, rhs: Array, tolerance: float = 0) -> Array:
            budget, ones = patience(len(rhs)), jnp.ones_like(rhs)
            found = krylov.solve(system, rhs, norm=norm, tolerance=tolerance, budget=budget)
            needed = jnp.isnan(found).any() & jnp.isfinite(rhs).all()
            solved = host.solve(chain, ones, rhs, needed, transposed=transposed, anchor=anchor)
            return jnp.where(needed, solved, found)

        return solve

    return (
        solver(lambda x: x - pull(chain, x) + at_anchor(anchor, x), krylov.max_norm, False),
        solver(lambda x: x - push(chain, x) + to_anchor(anchor, x), krylov.sum_norm, True),
    )
