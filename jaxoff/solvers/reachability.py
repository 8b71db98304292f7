"""Reachability in a chain: which states lead to which, and from which an episode can end."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, ArrayLike, anywhere
from jaxoff.runtime.tuning import tuning
from jaxoff.solvers import host
from jaxoff.solvers.chain import Chain, pull, push


def distances(
    chain: Chain, marked: Bool[Array, " S"], *, forward: bool = False, moves: ArrayLike = None
) -> Int[Array, " S"]:
    """Count the fewest moves from each state to a marked one, or `forward` from a marked one.

    The result is S where there is no path, or none of at most `moves` moves.
    """
    chain, size, move = jax.lax.stop_gradient(chain), len(marked), push if forward else pull
    moves = size if moves is None else moves
    rounds = size if size <= host.DEVICE_STATES else tuning().sparse_patience

    def grow(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        found, count, _ = carry
        new = (move(chain, (found < size).astype(chain.flow.dtype)) > 0) & (found == size)
        new &= count < moves
        return jnp.where(new, count + 1, found), count + 1, new.any()

    def going(carry: tuple[Array, Array, Array]) -> Array:
        return anywhere(carry[2]) & (carry[1] < rounds)

    start = jnp.where(marked, jnp.int32(0), size), jnp.int32(0), marked.any() & ~marked.all()
    found, _, unfinished = jax.lax.while_loop(going, grow, start)
    if rounds >= size:
        return found
    searched = host.distances(chain, marked, unfinished, forward=forward)
    return jnp.where(unfinished & (searched <= moves), searched, found)


def leads_to(chain: Chain, marked: Bool[Array, " S"]) -> Bool[Array, " S"]:
    """Mark the states from which an episode has some chance of visiting a marked one."""
    return distances(chain, marked) < len(marked)


def can_end(chain: Chain) -> Bool[Array, " S"]:
    """Mark the states from which an episode has some chance of ending."""
    return leads_to(chain, chain.may_end | ~(chain.discount >= 1))


def surely_ends(chain: Chain) -> Bool[Array, " S"]:
    """Mark the states from which an episode ends with probability 1."""
    return ~leads_to(chain, ~can_end(chain))


def reachable(
    chain: Chain, initial: Float[Array, " S"], moves: int | None = None
) -> Bool[Array, " S"]:
    """Mark the states that an episode has some chance of visiting, within `moves` if given."""
    limit = jnp.where(chain.discount > 0, len(initial) if moves is None else moves, 0)
    return distances(chain, initial > 0, forward=True, moves=limit) < len(initial)
