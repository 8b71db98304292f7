"""Exact binomial and gamma draws, for counts as large as the dtype can hold.

JAX's binomial and Poisson draws have the wrong variance at large means, because of cancellation.
They also redraw a whole array until its last entry is accepted. The draws here work with the
distance from the mode, and each parallel lane moves on to its next entry as soon as one is
accepted.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxoff.runtime import Array, ArrayLike, anywhere, lookup
from jaxoff.runtime.tuning import tuning
from jaxoff.sampling import bits
from jaxoff.sampling.bits import Word

_SMALL_MEAN = 10  # Transformed rejection is valid from here up.


def whole_dtype() -> np.dtype:
    """Return the widest integer dtype that JAX has enabled."""
    return jax.dtypes.canonicalize_dtype(int)


def real_dtype() -> np.dtype:
    """Return the widest float dtype that JAX has enabled."""
    return jax.dtypes.canonicalize_dtype(float)


def count_limit() -> int:
    """Return the number of steps that one dataset must stay below."""
    return 2**53 if whole_dtype() == np.int64 else 2**31 - 2**24


def poisson_trials() -> float:
    """Return a number of trials at which the binomial law is Poisson's to within rounding.

    Their total variation distance is at most the probability of success (Barbour and Hall,
    1984), which for any mean below `count_limit()` is far below eps.
    """
    return float(np.finfo(real_dtype()).eps) ** -3


def binomial(
    streams: Word, trials: Float[Array, "W D"], chance: Float[Array, "W D"], size: ArrayLike
) -> Int[Array, "W D"]:
    """Draw `size` rows from D streams, for chances up to 1/2. Later rows must have mean 0."""
    large = trials * chance >= _SMALL_MEAN

    def invert() -> Array:
        uniform = bits.uniform(bits.substreams(bits.split(streams, 0), len(trials)), trials.dtype)
        return _invert(uniform, jnp.where(large, 0, trials), chance)

    needed = anywhere(~large & (trials * chance > 0))
    few = jax.lax.cond(needed, invert, lambda: jnp.zeros(trials.shape, whole_dtype()))
    size = jnp.where(large.any(), size, 0)
    many = _until_accepted(bits.split(streams, 1), _btrs, (trials, chance), size, whole_dtype())
    return jnp.where(large, many, few)


def gamma(streams: Word, shape: Float[Array, "W D"], size: ArrayLike) -> Float[Array, "W D"]:
    """Draw the first `size` rows from D streams, for shapes of 0 or at least 1. The rest are 0."""
    draws = _until_accepted(streams, _marsaglia_tsang, (jnp.maximum(shape, 1),), size, shape.dtype)
    return jnp.where(shape > 0, draws, 0)


def _until_accepted(
    streams: Word,
    attempt: Callable[..., tuple[Array, Array]],
    parameters: Sequence[Array],
    size: ArrayLike,
    dtype: np.dtype,
) -> Array:
    """Repeat `attempt(u, v, *parameters) -> (draw, accepted)` for each entry of `size` rows."""
    (width, batch), real = parameters[0].shape, parameters[0].dtype
    rows, spare, end = -(-width // tuning().entries_per_lane), width * batch, size * batch
    lanes = jnp.arange(rows * batch, dtype=jnp.int32)

    def inputs(entry: Array, state: Word) -> tuple[Word, tuple[Array, ...]]:
        uniforms = (bits.uniform(bits.output(bits.advance(state, k)), real) for k in (1, 2))
        gathered = (lookup(x.ravel(), jnp.minimum(entry, spare - 1)) for x in parameters)
        return bits.advance(state, 2), (*uniforms, *gathered)

    # The inputs are part of the carry, which keeps gathers out of the vectorised arithmetic.
    def turn(carry: tuple) -> tuple:
        draws, entry, state, arguments = carry
        draw, accepted = attempt(*arguments)
        draw = jnp.where(accepted, draw, -1).astype(dtype)
        # Finished lanes write nowhere: on a GPU, writes to one spare place queue up for seconds.
        place = jnp.where(entry < end, entry, spare + lanes)
        draws = draws.at[place].set(draw, mode="drop", unique_indices=True)
        entry = jnp.where(draw >= 0, entry + len(lanes), entry)
        return draws, entry, *inputs(entry, state)

    start = (
        jnp.zeros(spare, dtype),
        lanes,
        *inputs(lanes, bits.substreams(streams, rows).flat()),
    )
    draws = jax.lax.while_loop(lambda carry: anywhere(carry[1] < end), turn, start)[0]
    return draws.reshape(width, batch)


def _invert(uniform: Float[Array, "*N"], trials: Array, chance: Array) -> Int[Array, "*N"]:
    """Draw by inversion: count the k with P(X > k) above `uniform`.

    Working with the upper tail keeps the probability of rare successes accurate.
    """
    log_none, odds = trials * jnp.log1p(-chance), chance / (1 - chance)

    def term(carry: tuple) -> tuple:
        k, draw, mass, tail = carry
        draw, k = draw + (uniform < tail), k + 1
        mass *= (trials - (k - 1)) * odds * (1 / k)
        ratio = (trials - k) * odds * (1 / (k + 1))
        # A geometric bound on the remaining mass keeps rounding error from being taken for a tail.
        tail = jnp.minimum(tail - mass, jnp.where(ratio < 0.5, 2 * mass * ratio, 1))
        return k, draw, mass, tail

    zeros = jnp.zeros(trials.shape, whole_dtype())
    start = jnp.zeros((), trials.dtype), zeros, jnp.exp(log_none), -jnp.expm1(log_none)
    return jax.lax.while_loop(
        lambda carry: anywhere(uniform < carry[3]), lambda c: term(term(term(c))), start
    )[1]


def _btrs(u: Array, v: Array, trials: Array, chance: Array) -> tuple[Array, Array]:
    """Make one attempt of Hörmann's (1993) transformed rejection. Small means always pass."""
    mean, rest = trials * chance, 1 - chance
    spread = jnp.sqrt(mean * rest)
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * chance
    edge, mode = 0.5 - jnp.abs(u - 0.5), jnp.floor(mean + chance)
    shift = jnp.floor((2 * a / edge + b) * (u - 0.5) + (mean - mode + 0.5))
    height = v * (2.83 + 5.1 / b) * spread / (a / (edge * edge) + b)

    below, above = mode + 1, trials - mode + 1
    tilt = jnp.log1p((mean - mode + (2 * chance - 1)) / (below * rest))
    log_ratio = shift * tilt - _log_rise(below, shift) - _log_rise(above, -shift)
    inside = (shift >= -mode) & (shift <= trials - mode)
    accepted = inside & (jnp.log(height) <= log_ratio)
    draw = mode.astype(whole_dtype()) + jnp.where(accepted, shift, 0).astype(whole_dtype())
    return jnp.maximum(draw, 0), accepted | ~(mean >= _SMALL_MEAN)


def _log_rise(z: Array, d: Array) -> Array:
    """Return log(Gamma(z + d) / Gamma(z)) - d log z, without cancellation, for z above 10."""
    t = d / z
    log = jnp.log1p(t)
    series = d * t * _polynomial([(-1) ** j / (j * (j - 1)) for j in range(2, 10)], t)
    main = jnp.where(jnp.abs(t) < 0.03, series, (z + d) * log - d)
    return main - log / 2 + _stirling_error(z + d, 8) - _stirling_error(z, 0)


def _stirling_error(z: Array, tabulated: int) -> Array:
    """Return log Gamma(z) minus Stirling's approximation of it, for whole z."""
    inverse = 1 / z
    terms = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]
    error = inverse * _polynomial(terms, inverse * inverse)
    for k in range(1, tabulated):
        exact = math.lgamma(k) - (k - 0.5) * math.log(k) + k - math.log(2 * math.pi) / 2
        error = jnp.where(z == k, exact, error)
    return error


def _marsaglia_tsang(u: Array, v: Array, shape: Array) -> tuple[Array, Array]:
    """Make one attempt of Marsaglia and Tsang's (2000) method for gamma draws.

    The acceptance test is written in terms of the small number w, which avoids cancellation.
    """
    d = shape - 1 / 3
    w = math.sqrt(2) * jax.lax.erf_inv(2 * u - 1) * jax.lax.rsqrt(9 * d)
    series = w**4 * _polynomial([(-1) ** (j + 1) / j for j in range(4, 12)], w)
    tail = jnp.where(jnp.abs(w) < 0.03, series, jnp.log1p(w) - w + w**2 / 2 - w**3 / 3)
    accepted = (w > -1) & (jnp.log(v) < 3 * d * tail)
    return d + d * w * (3 + w * (3 + w)), accepted


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total
