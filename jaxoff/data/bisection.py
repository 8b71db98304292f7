"""Bisection with a fixed number of turns, for many roots at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array


def bisect(
    above: Callable[[Float[Array, "..."]], Bool[Array, "..."]],
    low: Float[Array, "..."],
    high: Float[Array, "..."],
    turns: int,
    *,
    geometric: bool = False,
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """Narrow each (low, high) to where `above` turns true, halving its length or its logarithm's.

    An end that has moved is on its own side of the turn, so either can serve as a safe bound.
    """

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = jnp.sqrt(low) * jnp.sqrt(high) if geometric else (low + high) / 2
        past = above(middle)
        return jnp.where(past, low, middle), jnp.where(past, middle, high)

    return jax.lax.fori_loop(0, turns, halve, (low, high))
