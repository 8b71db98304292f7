"""How likely an episode is to use a pair, and to use it again."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.arrays import Array, ArrayLike, promoting, pytree
from jaxoff.data.mdp import MDP
from jaxoff.data.policy import as_probabilities
from jaxoff.solvers.backup import expectation, on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.linear import resolvent
from jaxoff.solvers.quantity import evaluated, from_start

_DIRECT_STATES = 4096  # S solves repay a factorisation for as long as it fits in memory.
_BLOCK_CELLS = 2**24


@pytree
class Visits:
    """Karabag and Topcu's description of a pair's use: x = rho / (1 - lambda).

    Attributes:
        occupancy: x, the expected number of uses in an episode.
        visit_probability: rho, the probability of at least one use.
        return_probability: lambda, the probability that one use is followed by another.
    """

    occupancy: Float[Array, "S A"]
    visit_probability: Float[Array, "S A"]
    return_probability: Float[Array, "S A"]


@promoting
def visits(mdp: MDP, policy: ArrayLike) -> Visits:
    """Return each pair's occupancy, visit probability and return probability.

    With G the inverse of I - discount x P, a use of (s, a) is followed on average by
    u = discount x policy(a | s) x E[G(s', s) | s, a] more, so lambda = u / (1 + u) and
    rho = x / (1 + u). This costs one solve per state.

    >>> result = jo.visits(jo.envs.figure_one(0.25), [0, 0])
    >>> print(f"{result.visit_probability[0, 0]:.2f} {result.return_probability[0, 0]:.2f}")
    1.00 0.75
    """
    return evaluated(_visits, mdp, policy, None)


def _visits(mdp: MDP, policy: Array, horizon: None) -> tuple[Visits, Array]:
    mdp, size = on_device(mdp), mdp.num_states
    chain, dtype = induce(mdp, policy), mdp.probability.dtype
    inverse = resolvent(chain, direct=size <= _DIRECT_STATES)
    block = size if size <= _DIRECT_STATES else max(1, _BLOCK_CELLS // chain.flow.size)
    states = jnp.arange(size)

    @jax.checkpoint
    def add_block(total: Array, first: Array) -> tuple[Array, None]:
        # Row i is the column of G for state first + i.
        columns = jax.vmap(lambda s: inverse.apply((states == s).astype(dtype)))(
            first + jnp.arange(block)
        )
        place = jnp.clip(states - first, 0, block - 1)[:, None]
        at_cells = columns[mdp.layout.per_cell(place), mdp.layout.next_state]
        returns = expectation(
            mdp, at_cells, lambda laws: jnp.dot(columns, laws.T, precision="highest")[place[:, 0]]
        )
        return jnp.where((states >= first)[:, None], returns, total), None

    returns, _ = jax.lax.scan(add_block, jnp.zeros_like(mdp.pair_reward), states[::block])
    weight = as_probabilities(policy, mdp.num_actions, dtype) * mdp.available
    later = mdp.discount * weight * returns
    uses = inverse.apply_transposed(mdp.initial)[:, None] * weight
    again = jnp.where(inverse.trusted[:, None], later / (1 + later), jnp.nan)
    solved = from_start(mdp, inverse.trusted) & jnp.isfinite(uses + later).all()
    return Visits(uses, uses / (1 + later), again), solved
