"""Control over what `vmap` does with a loop, where its own rule would be slow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.data.arrays import promoting


def mapped(function: Callable[..., Any], batched: Sequence[Any]) -> Callable[..., Any]:
    """Return `vmap` over the leaves of the arguments that are flagged in `batched`."""
    return jax.vmap(function, jax.tree.map(lambda flag: 0 if flag else None, tuple(batched)))


def when_batched(alone: Callable[..., Any], together: Callable[..., Any]) -> Callable[..., Any]:
    """Return `alone`, for which `vmap` over the first argument uses its equivalent `together`."""
    wrapped = jax.custom_batching.custom_vmap(alone)

    @wrapped.def_vmap
    @promoting
    def rule(size: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        result = mapped(together if any(jax.tree.leaves(batched[0])) else alone, batched)(*args)
        return result, jax.tree.map(lambda _: True, result)

    return wrapped


def batch_last(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Turn `function(shared, items)`, written for a batch on the last axis, into one for one item.

    `vmap` then lengthens that axis. Its own rule would put the batch first, where a CPU can
    neither vectorise over it nor gather without transposing. Items must not affect each other.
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
