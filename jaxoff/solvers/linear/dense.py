"""Dense LU solves that are safe to batch.

On a CPU, JAX hands a batch of matrices to its thread pool and blocks until they are done. When
as many such calls run at once as there are cores, they wait for each other for ever. So there
a batch is worked through one matrix at a time, which is no slower beyond about 20 states.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jaxtyping import Float, Int

from jaxoff.runtime import Array, anywhere, lookup, promoting, scatter


class Factors(NamedTuple):
    """The LU factors of a matrix's transpose, with its rows in the order `permutation`."""

    lu: Float[Array, "S S"]
    permutation: Int[Array, " S"]


def factorise(build: Callable[..., Float[Array, "S S"]], *parts: Any) -> Factors:
    """Factorise the matrix `build(*parts)`. On a CPU, each of a batch is built while in cache."""

    @promoting
    def lu(parts: Any) -> tuple[Float[Array, "S S"], Int[Array, " S"]]:
        # LAPACK reads columns, so the transpose needs no copy.
        factors, pivots, _ = jax.lax.linalg.lu(build(*parts).T)
        return factors.T, pivots

    factors, pivots = jax.lax.platform_dependent(parts, cpu=sequential_vmap(lu), default=lu)
    # A chain's system is diagonally dominant, so only rounding ever makes LAPACK swap rows.
    order = jnp.arange(len(factors), dtype=pivots.dtype)
    swap = functools.partial(jax.lax.linalg.lu_pivots_to_permutation, pivots, len(factors))
    return Factors(factors, jax.lax.cond(anywhere(pivots != order), swap, lambda: order))


def solve(factors: Factors, rhs: Float[Array, " S"]) -> Float[Array, " S"]:
    """Solve matrix @ x = rhs."""
    x = jax.lax.platform_dependent(factors.lu, rhs[None], cpu=_forward_in_turn, default=_forward)
    return scatter(jnp.zeros_like(rhs), factors.permutation, x[0], "set")


def solve_transposed(factors: Factors, rhs: Float[Array, " S"]) -> Float[Array, " S"]:
    """Solve x @ matrix = rhs."""
    rows = lookup(rhs, factors.permutation)[None]
    return jax.lax.platform_dependent(factors.lu, rows, cpu=_backward_in_turn, default=_backward)[0]


def _substitute(lu: Array, rows: Array, *, lower: bool, transposed: bool) -> Array:
    return jax.lax.linalg.triangular_solve(
        lu.T, rows.T, left_side=True, lower=lower, unit_diagonal=lower, transpose_a=transposed
    ).T


def _forward(lu: Float[Array, "S S"], rows: Float[Array, "M S"]) -> Float[Array, "M S"]:
    half = _substitute(lu, rows, lower=False, transposed=True)
    return _substitute(lu, half, lower=True, transposed=True)


def _backward(lu: Float[Array, "S S"], rows: Float[Array, "M S"]) -> Float[Array, "M S"]:
    half = _substitute(lu, rows, lower=True, transposed=False)
    return _substitute(lu, half, lower=False, transposed=False)


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` loop over a batch of matrices, or solve all at once if they share one matrix."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: list[bool], lu: Array, rows: Array) -> tuple[Array, bool]:
        if not batched[0]:
            return wrapped(lu, rows.reshape(-1, len(lu))).reshape(rows.shape), True
        rows = rows if batched[1] else jnp.broadcast_to(rows, (size, *rows.shape))
        return jax.lax.map(lambda one: wrapped(*one), (lu, rows)), True

    return wrapped


_forward_in_turn = _in_turn(_forward)
_backward_in_turn = _in_turn(_backward)
