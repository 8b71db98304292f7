"""Reachability in a chain: which states lead to which, and from which an episode can end."""

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, ArrayLike, anywhere
from jaxoff.runtime.tuning import tuning
from jaxoff.solvers import host
from jaxoff.solvers.chain import Chain, highest_next, pull, push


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


def anchors(chain: Chain) -> Int[Array, " S"]:
    """Pick one state of each recurrent class as its *anchor*, and give each state one it can reach.

    A state from which the episode can end may get -1 instead. The highest state that can be reached
    never rises along a path, so its least value over all paths is taken in a recurrent class, and
    belongs to that class.
    """
    chain, size = jax.lax.stop_gradient(chain), len(chain.reward)
    rounds = size if size <= host.DEVICE_STATES else tuning().sparse_patience

    def highest(labels: Int[Array, " S"], needed: Array) -> tuple[Array, Array]:
        def spread(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            new = highest_next(chain, carry[0])
            return new, (new != carry[0]).any(), carry[2] + 1

        start = labels, needed, jnp.int32(0)
        return jax.lax.while_loop(lambda c: anywhere(c[1]) & (c[2] < rounds), spread, start)[:2]

    top, rising = highest(jnp.arange(size, dtype=jnp.int32), jnp.array(True))
    top = jnp.where(chain.may_end, -1, top)
    negated, falling = highest(-top, ~rising & (top != top[0]).any())
    if rounds >= size:
        return -negated
    return jnp.where(rising | falling, host.anchors(chain, rising | falling), -negated)
