"""Replaces JAX's `vmap` rule where it is slow on a CPU.

`batch_last` keeps the batch on the last axis, where a CPU can vectorise over it. `tiled` and
`mapped_in_tiles` work through a large batch in *tiles*, slices that are small enough for the cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxoff.runtime.arrays import concrete, fresh
from jaxoff.runtime.kernels import kernel, on_cpu, promoting
from jaxoff.runtime.pool import in_parallel, num_cores

T = TypeVar("T")
_LARGE = 2**19  # A batch with fewer entries than this is not cut into tiles.


def mapped(function: Callable[..., Any], batched: Sequence[Any]) -> Callable[..., Any]:
    """Return `vmap` over the leaves of the arguments that are flagged in `batched`."""
    return jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))


def when_batched(alone: Callable[..., Any], together: Callable[..., Any]) -> Callable[..., Any]:
    """Return `alone`, but use the equivalent `together` when the first argument is batched."""
    wrapped = jax.custom_batching.custom_vmap(alone)

    @wrapped.def_vmap
    @promoting
    def rule(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        result = mapped(together if any(jax.tree.leaves(batched[0])) else alone, batched)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def batch_last(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Turn `function(shared, items)`, whose items lie on the last axis, into one for one item.

    Under `vmap`, the new function passes the whole batch along that last axis. JAX's own rule would
    put the batch first, where a CPU can neither vectorise over it nor gather without transposing.
    Items must not affect each other.
    """
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    @promoting
    def rule(size: int, batched: list[Any], shared: Any, items: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(batched[0])):
            result = mapped(function, batched)(shared, items)
        else:

            def joined(x: Any, flag: bool) -> Any:
                x = x if flag else jnp.broadcast_to(x, (size, *x.shape))
                return jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)

            result = wrapped(shared, jax.tree.map(joined, items, batched[1]))
            result = jax.tree.map(
                lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], size, x.shape[-1] // size), -2, 0),
                result,
            )
        return result, jax.tree.map(lambda _: True, result)

    @functools.wraps(function)
    def one(shared: Any, item: Any) -> Any:
        result = wrapped(shared, jax.tree.map(lambda x: jnp.asarray(x)[..., None], item))
        return jax.tree.map(lambda x: x[..., 0], result)

    return one


def tiled(function: Callable[..., T], entries: int, tile: int, *args: Any) -> T:
    """Call a jitted function so that, under `vmap`, a large batch runs `tile` items at a time.

    `entries` is roughly how many numbers one call works on.

    JAX's own `vmap` would stream the whole batch through memory once for each operation.
    Derivatives are those of the function, batched as usual.
    """
    # Among several devices the batch may be sharded, and a loop over it would gather it.
    if concrete(args) or not on_cpu() or jax.device_count() > 1:
        return function(*args)
    batching = jax.custom_batching.custom_vmap(function)
    batching.def_vmap(functools.partial(_batched, function, entries, tile))
    wrapped = jax.custom_jvp(lambda *args: batching(*args))
    wrapped.defjvp(functools.partial(_plain_jvp, function), symbolic_zeros=True)
    # This also makes every argument traced under `jit`, where threads could not be used.
    return wrapped(*jax.device_put(fresh(args)))


def mapped_in_tiles(function: Callable[..., T], tile: int, shared: Any, *batched: Any) -> T:
    """Map `function(shared, *item)` over a traced batch; on a CPU, a tile at a time."""
    args, size = (shared, *batched), len(jax.tree.leaves(batched)[0])
    flags = (False,) * len(jax.tree.leaves(shared)) + (True,) * len(jax.tree.leaves(batched))
    if not on_cpu() or tile >= max(size, 2):
        return _flagged_map(function, flags, args)
    return _in_tiles(function, flags, args, 0, size, tile)


def _batched(
    function: Callable[..., T], entries: int, tile: int, size: int, batched: list[Any], *args: Any
) -> tuple[T, Any]:
    flags = tuple(jax.tree.leaves(batched))
    if size * entries < _LARGE:
        result = _flagged_map(function, flags, args)
    elif concrete(args):
        result = _on_all_cores(function, flags, args, size, tile)
    else:
        result = _in_tiles(function, flags, args, 0, size, tile)
    return result, jax.tree.map(lambda _: True, result)


def _flagged_map(function: Callable[..., T], flags: tuple[bool, ...], args: tuple) -> T:
    return mapped(function, jax.tree.unflatten(jax.tree.structure(args), flags))(*args)


def _on_all_cores(
    function: Callable[..., T], flags: tuple[bool, ...], args: tuple, size: int, tile: int
) -> T:
    """Give each core's thread one share of the batch, since XLA runs a loop on one core."""
    count = -(-size // num_cores())
    firsts = [*range(0, size - count, count), size - count]

    def share(first: int) -> T:
        return jax.block_until_ready(_in_tiles(function, flags, args, first, count, tile))

    return _joined(in_parallel(share, firsts), size)


@kernel("size")
def _joined(shares: list[T], size: int) -> T:
    def join(*xs: Any) -> Any:  # The last two shares may overlap.
        return jnp.concatenate([*xs[:-1], xs[-1][len(xs) * len(xs[0]) - size :]])

    return jax.tree.map(join, *shares)


@kernel("function", "flags", "count", "tile")
def _in_tiles(
    function: Callable[..., T],
    flags: tuple[bool, ...],
    args: tuple,
    first: int,
    count: int,
    tile: int,
) -> T:
    (leaves, tree), tile = jax.tree.flatten(args), min(tile, count)

    def results(offset: Any) -> T:
        def cut(x: Any, flag: bool) -> Any:
            items = jax.lax.dynamic_slice_in_dim(x, first + offset, tile) if flag else x
            return items[0] if flag and tile == 1 else items

        items = jax.tree.unflatten(tree, map(cut, leaves, flags))
        if tile == 1:
            return jax.tree.map(lambda x: x[None], function(*items))
        return _flagged_map(function, flags, items)

    def fill(index: Any, done: T) -> T:
        offset = jnp.minimum(index * tile, count - tile)  # The last two tiles may overlap.
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
        return jax.tree.map(put, done, results(offset))

    shapes = jax.eval_shape(results, 0)
    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    return jax.lax.fori_loop(0, -(-count // tile), fill, empty)


def _plain_jvp(function: Callable[..., T], primals: tuple, tangents: tuple) -> tuple[T, T]:
    """Differentiate only by inputs that have a tangent, since 0 x an infinite slope is NaN."""
    (leaves, tree), slopes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = {i: x for i, x in enumerate(slopes) if not isinstance(x, SymbolicZero)}

    def call(moved: dict[int, Any]) -> T:
        return function(*jax.tree.unflatten(tree, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(call, ({i: leaves[i] for i in moving},), (moving,))
