"""Finite horizons: the one recursion over their steps."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxoff.runtime import Array, ArrayLike
from jaxoff.solvers.chain import Chain, pull

T = TypeVar("T")


def recur(
    step: Callable[[T, Int[Array, ""]], tuple[T, Any]], start: T, horizon: int
) -> tuple[T, Any]:
    """Apply `step(carry, steps done)` once for each step, and stack its second results.

    A derivative keeps each step's carry and computes the rest again, so its memory follows the
    states and not the cells.
    """
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, jnp.arange(horizon))


def values_within(
    chain: Chain, horizon: int, onward: ArrayLike = 0
) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """Return the values of `horizon` steps, and of one step fewer.

    Each state also pays `onward` at every step but the last.
    """

    def back_up(carry: tuple[Array, Array], done: Array) -> tuple[tuple[Array, Array], None]:
        reward = chain.reward + jnp.where(done > 0, onward, 0)
        return (reward + chain.discount * pull(chain, carry[0]), carry[0]), None

    nothing = jnp.zeros_like(chain.reward)
    return recur(back_up, (nothing, nothing), horizon)[0]
