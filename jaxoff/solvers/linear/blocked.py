"""Block elimination, which does a batch of mid-sized systems in half of LAPACK's time on a CPU.

Nearly all its work is matrix products. Diagonal dominance passes to each Schur complement, so
nothing is pivoted. Blocks are inverted, which keeps a solution's accuracy but not a tiny residual.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.runtime import Array
from jaxoff.solvers.linear import small

TILE = 4  # Enough systems to fill the vector lanes, and few enough for the cache.
_GRAIN, _BLOCKS = 16, 4
_times = functools.partial(jnp.matmul, precision="highest")


def solve(matrix: Float[Array, "S S"], rhs: Float[Array, " S"]) -> Float[Array, " S"]:
    """Solve matrix @ x = rhs."""
    size, spare = len(rhs), -len(rhs) % _GRAIN
    if spare:
        ones = (jnp.arange(size + spare) >= size).astype(matrix.dtype)
        matrix, rhs = jnp.pad(matrix, (0, spare)) + jnp.diag(ones), jnp.pad(rhs, (0, spare))
    return _eliminate(matrix, rhs, _GRAIN * -(-size // (_GRAIN * _BLOCKS)))[:size]


def _eliminate(matrix: Array, rhs: Array, width: int) -> Array:
    inverse = _inverse(matrix[:width, :width])
    head = _times(inverse, rhs[:width])
    if len(rhs) <= width:
        return head
    into, out = matrix[width:, :width], _times(inverse, matrix[:width, width:])
    rest = matrix[width:, width:] - _times(into, out)
    tail = _eliminate(rest, rhs[width:] - _times(into, head), width)
    return jnp.concatenate([head - _times(out, tail), tail])


def _inverse(matrix: Float[Array, "W W"]) -> Float[Array, "W W"]:
    """Invert by Gauss-Jordan elimination in place, taking `_GRAIN` pivots at a time."""
    if len(matrix) == _GRAIN:
        return small.inverse(matrix)

    def eliminate(index: Array, matrix: Array) -> Array:
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=index * _GRAIN)
        rows, columns = (cut(matrix, slice_size=_GRAIN, axis=axis) for axis in (0, 1))
        unit = jax.nn.one_hot(index * _GRAIN + jnp.arange(_GRAIN), len(matrix), dtype=matrix.dtype)
        pivots = small.inverse(cut(rows, slice_size=_GRAIN, axis=1))
        return matrix - _times(columns - unit.T, _times(pivots, rows + unit))

    return jax.lax.fori_loop(0, len(matrix) // _GRAIN, eliminate, matrix)
