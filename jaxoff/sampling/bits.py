"""SplitMix64 (Steele, Lea and Flood, 2014), which costs a fraction of JAX's own generators.

Words are pairs of uint32, so that the stream needs no x64; with it, the same bits come sooner.
"""

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray, UInt, UInt32, UInt64

from jaxoff.runtime import Array, ArrayLike, kernel, namespace


class Word(NamedTuple):
    """64 bits: a stream's state, or one output."""

    high: UInt32[Array, "..."]
    low: UInt32[Array, "..."]

    def flat(self) -> "Word":
        return Word(self.high.ravel(), self.low.ravel())


Packed: TypeAlias = Word | UInt64[Array, "..."]


def word(number: int) -> Word:
    """Return a Python integer as a word."""
    return Word(np.uint32(number >> 32), np.uint32(number & 0xFFFFFFFF))


_THREEFRY = "threefry2x32"
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)


def _has_wide_words() -> bool:
    return jax.dtypes.canonicalize_dtype(np.uint64) == np.uint64


def _add(a: Word, b: Word) -> Word:
    low = a.low + b.low
    return Word(a.high + b.high + (low < b.low).astype(jnp.uint32), low)


def _high_product(a: Array, b: Array) -> UInt32[Array, "..."]:
    # `lax.mulhi` does this, but in JAX 0.10 it fails to compile for several devices.
    if _has_wide_words():
        return (jnp.uint64(a) * jnp.uint64(b) >> 32).astype(jnp.uint32)
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16)


def _multiply(a: Word, b: Word) -> Word:
    return Word(_high_product(a.low, b.low) + a.high * b.low + a.low * b.high, a.low * b.low)


def _xorshift(a: Word, shift: int) -> Word:
    return Word(a.high ^ (a.high >> shift), a.low ^ ((a.low >> shift) | (a.high << (32 - shift))))


def packed(words: Word) -> Packed:
    """Join the two halves into a uint64 if x64 is on, which saves a gather for each lookup."""
    if not _has_wide_words():
        return words
    return words.high.astype(np.uint64) << np.uint64(32) | words.low.astype(np.uint64)


def halves(words: Packed) -> tuple[UInt[Array, "..."], UInt[Array, "..."]]:
    """Return the high and the low 32 bits, in the width that the words came in."""
    return words if isinstance(words, Word) else (words >> 32, words & 0xFFFFFFFF)


def below(a: Packed, b: Packed, ignored: UInt32[Array, ""]) -> Bool[Array, "..."]:
    """Tell where a < b, without comparing the low bits that are set in `ignored`."""
    if isinstance(a, Word):
        return (a.high < b.high) | ((a.high == b.high) & (a.low | ignored < b.low))
    return a | ignored.astype(a.dtype) < b


def from_fraction(x: Float[Array, "..."]) -> Word:
    """Return the leading 64 bits of numbers in [0, 1)."""
    high = namespace(x).floor(x * 2.0**32)
    return Word(high.astype(np.uint32), ((x * 2.0**32 - high) * 2.0**32).astype(np.uint32))


def advance(state: Word, outputs: int = 1) -> Word:
    """Advance a stream's state by this many outputs."""
    return _add(state, word(outputs * _GAMMA % 2**64))


def output(state: Word) -> Word:
    """Return the random bits that belong to a state."""
    if _has_wide_words():
        wide: Array = packed(jax.tree.map(jnp.asarray, state))
        for shift, factor in _ROUNDS:
            wide = (wide ^ wide >> shift) * np.uint64(factor)
        return Word(jnp.uint32(wide >> 32), jnp.uint32(wide))
    for shift, factor in _ROUNDS:
        state = _multiply(_xorshift(state, shift), word(factor))
    return state


def split(state: Word, index: ArrayLike) -> Word:
    """Return a stream's outputs at these positions, from 0. Each can seed a new stream."""
    steps = jnp.asarray(index).astype(jnp.uint32) + 1
    return output(_add(state, _multiply(Word(jnp.zeros_like(steps), steps), word(_GAMMA))))


def substreams(state: Word, count: int) -> Word:
    """Return a stream's first `count` outputs, on a new leading axis."""
    index = jnp.arange(count).reshape(-1, *[1] * state.low.ndim)
    return split(Word(state.high[None], state.low[None]), index)


def check_key(key: PRNGKeyArray) -> None:
    """Raise unless `key` is one JAX key, typed or raw."""
    dtype = getattr(key, "dtype", float)
    typed = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not typed and (dtype != np.uint32 or key.ndim == 0):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}")
    if key.ndim > (0 if typed else 1):
        raise ValueError(f"expected one key, got an array of shape {key.shape}; batch with vmap")


def seed(key: PRNGKeyArray, stage: ArrayLike = 0) -> Word:
    """Start a stream from a JAX key of any kind. Different stages are independent."""
    data, state = jax.random.key_data(key), Word(jnp.uint32(0), jnp.uint32(stage))
    for index in range(0, len(data), 2):
        state = output(_add(advance(state), Word(data[index], data[min(index + 1, len(data) - 1)])))
    return state


@kernel()
def dataset_keys(key: PRNGKeyArray, datasets: UInt32[Array, " D"]) -> Array:
    """Return `fold_in(key, i)` for each dataset number i."""
    # Under `vmap`, an "rbg" generator draws the whole batch from its first key.
    fold = functools.partial(jax.random.fold_in, key)
    return jax.vmap(fold)(datasets) if _is_threefry(key) else jax.lax.map(fold, datasets)


def side_key(key: PRNGKeyArray, use: int) -> PRNGKeyArray:
    """Return a key independent of `key`'s dataset, of a kind whose draws ignore the batch."""
    if not _is_threefry(key):
        words = jnp.stack(seed(key, stage=np.uint32(2**32 - 1)))
        key = jax.random.wrap_key_data(words, impl=_THREEFRY)
    return jax.random.fold_in(key, use)


def _is_threefry(key: PRNGKeyArray) -> bool:
    return jax.random.key_impl(key) == _THREEFRY


def uniform(bits: Word, dtype: np.dtype) -> Float[Array, "..."]:
    """Return a uniform number in (0, 1]. It resolves 2**-64 near 0, so rare events stay exact."""
    return bits.high.astype(dtype) * 2.0**-32 + (bits.low.astype(dtype) + 0.5) * 2.0**-64


def scaled(bits: Packed, size: UInt[Array, "..."]) -> tuple[UInt[Array, "..."], Packed]:
    """Return a uniform integer below `size`, and the bits of the fraction left over."""
    high, low = halves(bits)
    if not isinstance(bits, Word):
        return (high * size + (low * size >> 32)) >> 32, bits * size
    fraction = _multiply(bits, Word(np.uint32(0), size))
    return _high_product(high, size) + (fraction.high < high * size).astype(jnp.uint32), fraction
