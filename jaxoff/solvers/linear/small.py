"""Gauss-Jordan elimination of small systems, vectorised over a batch.

LAPACK takes one matrix at a time, and at this size spends its time on the calls. A chain's system
is diagonally dominant by rows, which makes this backward stable without pivoting (Peters and
Wilkinson, 1975). The inverse is kept as a product of S steps: x <- x - step * x[k].
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.runtime import Array
from jaxoff.runtime.batching import batch_last

TILE = 48  # A CPU takes up to three times as long for each system of a batch below 40.


def factorise(build: Callable[..., Float[Array, "S S"]], *parts: Any) -> Float[Array, "S S"]:
    """Return the steps that invert the matrix `build(*parts)`."""
    return _eliminate((), build(*parts))[1]


def inverse(matrix: Float[Array, "S S"]) -> Float[Array, "S S"]:
    """Return the inverse, which takes the matrix's place as its columns are eliminated."""
    return _eliminate((), matrix)[0]


def solve(steps: Float[Array, "S S"], rhs: Float[Array, " S"]) -> Float[Array, " S"]:
    """Solve matrix @ x = rhs."""
    return _forward((), (steps, rhs))


def solve_transposed(steps: Float[Array, "S S"], rhs: Float[Array, " S"]) -> Float[Array, " S"]:
    """Solve x @ matrix = rhs."""
    return _backward((), (steps, rhs))


def _at(x: Array, k: Array, axis: int = 0) -> Array:
    return jax.lax.dynamic_index_in_dim(x, k, axis, False, allow_negative_indices=False)


def _unit(k: Array, size: int) -> Array:
    return (jnp.arange(size, dtype=k.dtype) == k)[:, None]


@batch_last
def _eliminate(_: tuple, matrix: Float[Array, "S S D"]) -> tuple[Array, Array]:
    size = len(matrix)

    def pivot(matrix: Array, k: Array) -> tuple[Array, Array]:
        row, unit = _at(matrix, k), _unit(k, size)
        return (_at(matrix, k, 1) - unit) * (1 / _at(row, k))[None], row + unit

    # The pivots are part of the carry, so that the update is in place and recomputes nothing.
    def eliminate(carry: tuple[Array, Array, Array], k: Array) -> tuple[tuple, Array]:
        matrix, step, row = carry
        matrix -= step[:, None] * row[None]
        return (matrix, *pivot(matrix, k + 1)), step

    order = jnp.arange(size, dtype=jnp.int32)
    (matrix, _, _), steps = jax.lax.scan(eliminate, (matrix, *pivot(matrix, order[0])), order)
    return matrix, steps


@batch_last
def _forward(_: tuple, items: tuple[Float[Array, "S S D"], Float[Array, "S D"]]) -> Array:
    def apply(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return x - inputs[1] * _at(x, inputs[0])[None], None

    steps, rhs = items
    return jax.lax.scan(apply, rhs, (jnp.arange(len(rhs), dtype=jnp.int32), steps))[0]


@batch_last
def _backward(_: tuple, items: tuple[Float[Array, "S S D"], Float[Array, "S D"]]) -> Array:
    def apply(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        return x - _unit(inputs[0], len(x)) * (inputs[1] * x).sum(axis=0)[None], None

    steps, rhs = items
    order = jnp.arange(len(rhs), dtype=jnp.int32)
    return jax.lax.scan(apply, rhs, (order, steps), reverse=True)[0]
