"""Which states of a chain lead to which, and from which an episode ends."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.arrays import Array, ArrayLike, anywhere
from jaxoff.solvers.chain import Chain, pull, push


def closure(
    chain: Chain,
    marked: Bool[Array, " S"],
    move: Callable[[Chain, Array], Array],
    moves: ArrayLike = None,
) -> Bool[Array, " S"]:
    """Mark every state that `pull` or `push`, up to `moves` times, connects to a marked one."""
    chain, limit = jax.lax.stop_gradient(chain), len(marked) if moves is None else moves

    def grow(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        marked, count, _ = carry
        grown = marked | ((move(chain, marked.astype(chain.flow.dtype)) > 0) & (count < limit))
        return grown, count + 1, anywhere(grown != marked)

    start = marked, 0, anywhere(marked.any() & ~marked.all())
    return jax.lax.while_loop(lambda carry: carry[2], grow, start)[0]


def can_end(chain: Chain) -> Bool[Array, " S"]:
    """Mark the states from which an episode has some chance of ending."""
    return closure(chain, chain.may_end | ~(chain.discount >= 1), pull)


def surely_ends(chain: Chain) -> Bool[Array, " S"]:
    """Mark the states from which an episode ends with probability 1."""
    return ~closure(chain, ~can_end(chain), pull)


def reachable(
    chain: Chain, initial: Float[Array, " S"], moves: int | None = None
) -> Bool[Array, " S"]:
    """Mark the states that an episode has some chance of visiting, within `moves` if given."""
    limit = len(initial) if moves is None else moves
    return closure(chain, initial > 0, push, jnp.where(chain.discount > 0, limit, 0))
