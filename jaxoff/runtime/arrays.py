"""Array helpers that work on both concrete and traced data.

Data is *concrete* if Python can read its values, and *traced* inside `jit`, `vmap` or `grad`. The
same code builds layouts and sampling tables from either. It uses NumPy on concrete data, which
keeps float64 and compiles nothing, and JAX on traced data.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer, Shaped

# What a caller may pass for an array: lists and scalars too.
ArrayLike: TypeAlias = Any
Reduction: TypeAlias = Literal["add", "min", "max"]
if TYPE_CHECKING:
    Array: TypeAlias = Any
else:
    Array = jax.Array | np.ndarray

T = TypeVar("T")
_UFUNCS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}


@dataclass_transform(frozen_default=True, eq_default=False)
def pytree(cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass that JAX can transform."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def fresh(tree: T) -> T:
    """Replace 64-bit NumPy arrays by new views of them.

    While a compiled function holds an array, JAX remembers the width that it gave that object, and
    uses it again after x64 has been switched.
    """
    leaves, structure = jax.tree.flatten(tree)
    views = [x.view() if type(x) is np.ndarray and x.itemsize == 8 else x for x in leaves]
    return jax.tree.unflatten(structure, views)


def concrete(*trees: object) -> bool:
    """Tell whether every leaf has a value that Python can read."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: object) -> Any:
    """Return NumPy if every leaf is concrete, and `jax.numpy` otherwise."""
    return np if concrete(*trees) else jnp


def fetched(tree: T) -> T:
    """Convert concrete arrays to NumPy, so that later operations on them compile nothing."""
    return jax.tree.map(np.asarray, tree) if concrete(tree) else tree


def as_array(x: ArrayLike) -> Array:
    """Convert to an array. Concrete 64-bit data stays 64-bit, even with x64 off."""
    return fresh(namespace(x).asarray(x))


def cast(x: ArrayLike, dtype: Any) -> Array:
    """Convert to `dtype`, or for traced data to the nearest dtype that JAX has enabled."""
    if concrete(x):
        return np.asarray(x, dtype)
    return jnp.asarray(x, jax.dtypes.canonicalize_dtype(dtype))


def divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Divide by a non-negative number, treating a denominator of 0 as 1.

    So 0 / 0 is 0, and its gradient is finite.
    """
    return numerator / namespace(denominator).where(denominator > 0, denominator, 1)


def rounding(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return how far rounding may have moved `x`, if it lost the last quarter of its digits."""
    return np.finfo(x.dtype).eps ** 0.75 * abs(x)


def lookup(table: Shaped[Array, "N ..."], index: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """Return `table[index]` for indices known to be in range, without paying for the check."""
    if concrete(table, index):
        return np.asarray(table)[np.asarray(index)]
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter(
    base: Shaped[Array, "N ..."],
    index: Int[Array, "..."],
    values: ArrayLike,
    reduction: Reduction | Literal["set"] = "add",
) -> Shaped[Array, "N ..."]:
    """Return `base` with `values` combined into it at indices known to be in range."""
    if not concrete(base, index, values):
        base = jnp.asarray(base)
        update = getattr(base.at[index], reduction)
        values = jnp.asarray(values, base.dtype)
        return update(values, mode="promise_in_bounds", wrap_negative_indices=False)
    result = np.array(base)
    if reduction == "set":
        result[np.asarray(index)] = values
    else:
        _UFUNCS[reduction].at(result, np.asarray(index), np.asarray(values, result.dtype))
    return result


def possible(mask: Bool[Array, "..."]) -> Int[Array, " M"]:
    """Return the flat positions where `mask` is true, or every position if it is traced."""
    return np.flatnonzero(mask) if concrete(mask) else np.arange(mask.size)


def run_starts(*keys: Shaped[Array, " N"]) -> Bool[Array, " N"]:
    """Mark the first element of each run, a stretch of neighbours that agree in every key."""
    xp = namespace(keys)
    differs = functools.reduce(xp.logical_or, [key[1:] != key[:-1] for key in keys])
    return xp.concatenate([xp.ones(min(len(keys[0]), 1), bool), differs])


def run_heads(starts: Bool[Array, " N"]) -> Int[Array, " N"]:
    """Give each element the position at which its run starts."""
    position = namespace(starts).where(starts, np.arange(len(starts), dtype=np.int32), 0)
    return np.maximum.accumulate(position) if concrete(starts) else jax.lax.cummax(position)


def sort_order(
    keys: Sequence[Integer[Array, " N"] | Bool[Array, " N"]], sizes: Sequence[int]
) -> Int[Array, " N"]:
    """Return the indices that sort stably by the first key, then the second, and so on.

    The entries of key i must be below `sizes[i]`.
    """
    # One packed key sorts several times faster than `lexsort`.
    if not concrete(keys):
        return _traced_order(keys, sizes)
    packed = np.array(keys[0], np.int64)
    for key, size in zip(keys[1:], sizes[1:], strict=True):
        packed *= size
        packed += np.asarray(key)
    return stable_order(packed)


def _traced_order(keys: Sequence[Array], sizes: Sequence[int]) -> Int[Array, " N"]:
    whole, bits = jax.dtypes.canonicalize_dtype(int), len(keys[0]).bit_length()
    if math.prod(map(int, sizes)) << bits > np.iinfo(whole).max:
        return jnp.lexsort(keys[::-1])
    packed = jnp.zeros(len(keys[0]), whole)
    for key, size in zip(keys, sizes, strict=True):
        packed = packed * size + jnp.asarray(key, whole)
    return jnp.sort(packed << bits | jnp.arange(len(packed), dtype=whole)) & (1 << bits) - 1


def stable_order(keys: Integer[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
    """Return the order that sorts integers and keeps equal ones as they came."""
    if (keys[1:] >= keys[:-1]).all():
        return np.arange(len(keys))
    bits = len(keys).bit_length()
    if keys.min() < 0 or int(keys.max()).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    # Sorting values is several times faster than `argsort`, so each key carries its position.
    packed = keys.astype(np.int64)
    packed <<= bits
    packed |= np.arange(len(keys), dtype=np.int32)
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


@jax.custom_batching.custom_vmap
def anywhere(flags: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Tell whether any flag is set. Under `vmap`, the answer covers the whole batch.

    A loop or branch that depends on this answer stays a single loop or branch under `vmap`.
    Otherwise JAX would copy the loop's whole state at every iteration, or run both branches. Some
    members of the batch then get extra iterations, which must leave their results unchanged.
    """
    return jnp.any(flags)


@anywhere.def_vmap
def _anywhere_in_batch(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def bisect(
    above: Callable[[Float[Array, "..."]], Bool[Array, "..."]],
    low: Float[Array, "..."],
    high: Float[Array, "..."],
    turns: int,
    *,
    geometric: bool = False,
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Narrow each interval (low, high) around the point where `above` turns true.

    Each of the `turns` halves the interval, on a logarithmic scale if `geometric`. `above` is false
    at a low end that has moved and true at a high one, so either can serve as a safe bound.
    """

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = jnp.sqrt(low) * jnp.sqrt(high) if geometric else (low + high) / 2
        past = above(middle)
        return jnp.where(past, low, middle), jnp.where(past, middle, high)

    return jax.lax.fori_loop(0, turns, halve, (low, high))
