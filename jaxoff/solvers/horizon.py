"""Finite horizons: the recursion over their steps, and the range that a return can have."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxoff.runtime import Array, ArrayLike, namespace
from jaxoff.solvers.chain import Chain, pull

T = TypeVar("T")


def recur(
    step: Callable[[T, Int[Array, ""]], tuple[T, Any]],
    start: T,
    horizon: int,
    steps: ArrayLike = None,
) -> tuple[T, Any]:
    """Apply `step(carry, steps done)` `horizon` times; return the last carry and all outputs.

    As in `jax.lax.scan`, `step` returns a new carry and an output. Differentiation stores only each
    step's carry and recomputes the rest, so its memory grows with the states and not the cells.
    A traced number of `steps` leaves the remaining turns idle; `step` must then have no output.
    """

    def turn(carry: T, done: Int[Array, ""]) -> tuple[T, Any]:
        if steps is None:
            return step(carry, done)
        return jax.lax.cond(done < steps, step, lambda x, _: (x, None), carry, done)

    return jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), start, jnp.arange(horizon))


def values_within(
    chain: Chain, horizon: int, onward: ArrayLike = 0, steps: ArrayLike = None
) -> tuple[Float[Array, " S"], Float[Array, " S"]]:
    """Return the values of `horizon` steps, and of one step fewer.

    Each state also pays `onward` at every step but the last. `steps` is that of `recur`.
    """

    def back_up(carry: tuple[Array, Array], done: Array) -> tuple[tuple[Array, Array], None]:
        reward = chain.reward + jnp.where(done > 0, onward, 0)
        return (reward + chain.discount * pull(chain, carry[0]), carry[0]), None

    nothing = jnp.zeros_like(chain.reward)
    return recur(back_up, (nothing, nothing), horizon, steps)[0]


def range_of_returns(
    rewards: Float[Array, " 2"],
    discount: Float[Array, ""],
    horizon: int | None = None,
    *,
    round_outwards: bool = True,
) -> Float[Array, " 2"]:
    """Return the (low, high) of a discounted return, given the (low, high) of each reward.

    An episode has at least one step, and may end after any step. So a negative low or a positive
    high is multiplied by the sum of discount ** t over the steps that count, and any other end
    stays as it is. The ends may be infinite, and the inputs may be concrete or traced.

    With `round_outwards`, that sum is rounded up, so that a proof may rely on it.
    """
    xp = namespace(rewards, discount)
    steps = xp.where(discount == 0, 1, _discounted_steps(discount, horizon, round_outwards))
    grows = np.array([-1, 1], rewards.dtype) * rewards > 0
    return rewards * xp.where(grows, steps, 1)


def _discounted_steps(
    discount: Float[Array, ""], horizon: int | None, round_up: bool
) -> Float[Array, ""]:
    """Return the sum of discount ** t over the steps that count."""
    xp, eps = namespace(discount), np.finfo(discount.dtype).eps
    slack = eps if round_up else 0
    loss = 1 - discount * (1 + slack)
    safe = xp.where(loss > 0, xp.minimum(loss, 1 - eps), 0.5)
    if horizon is None:
        return xp.where(loss > 0, (1 + 4 * slack) / safe, np.inf)
    total = -xp.expm1(horizon * xp.log1p(-safe)) * (1 + 8 * slack) / safe
    return xp.where(loss > 0, total, horizon)
