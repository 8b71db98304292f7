"""Values and occupancies of a policy.

Each function takes a policy as [S, A] probabilities or [S] actions, and an optional `horizon`,
the number of steps that count. With a horizon H, the policy may be [H, S, A] or [H, S], and the
model a list of H models. A result that cannot be computed is never a number: concrete inputs raise
an error that says why, and traced ones give NaN.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.checks import as_probabilities
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, promoting, pytree
from jaxoff.solvers import steps
from jaxoff.solvers.backup import expectation, lookahead, next_values, on_device
from jaxoff.solvers.chain import induce, push
from jaxoff.solvers.checked import (
    evaluated,
    evaluated_by_step,
    from_start,
    solved_values,
    start_value,
)
from jaxoff.solvers.horizon import recur
from jaxoff.solvers.linear.resolvent import resolvent
from jaxoff.solvers.steps import Models

_DIRECT_STATES = 4096  # S solves repay a factorisation for as long as it fits in memory.
_BLOCK_CELLS = 2**24


@promoting
def value(mdp: Models, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, ""]:
    """Return the expected discounted return from the start distribution.

    With a `horizon` H, the policy may change with the step, as [H, S] actions or [H, S, A]
    probabilities. So may the model, as a list of H models.

    >>> print(f"{jo.value(jo.envs.figure_one(0.25), [0, 0]):.3f}")
    4.000
    """
    return evaluated_by_step(start_value, steps.start_value, mdp, policy, horizon)


@promoting
def state_values(
    mdp: Models, policy: ArrayLike, *, horizon: int | None = None
) -> Float[Array, " S"]:
    """Solve v = r + discount x P v.

    At discount 1, a state that the start cannot reach and that may never end is NaN.

    >>> jo.state_values(jo.envs.figure_one(0.5), [0, 0], horizon=2).tolist()
    [1.5, 0.0]
    """
    return evaluated_by_step(_state_values, steps.state_values, mdp, policy, horizon)


@promoting
def action_values(
    mdp: Models, policy: ArrayLike, *, horizon: int | None = None
) -> Float[Array, "S A"]:
    """Return q(s, a), the value of taking a in s and following the policy afterwards.

    An unavailable action gets 0, so that `(policy * q).sum(1)` is the state's value.

    >>> jo.action_values(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated_by_step(_action_values, steps.action_values, mdp, policy, horizon)


@promoting
def occupancy(mdp: Models, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, "S A"]:
    """Return x(s, a), the expected discounted number of times that a is taken in s.

    It is not normalised: it sums to the mean episode length, and `(x * mdp.reward).sum()` is
    the value.

    >>> jo.occupancy(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated_by_step(_occupancy, steps.occupancy, mdp, policy, horizon)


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


def _state_values(mdp: MDP, policy: Array, horizon: int | None) -> tuple[Array, Array]:
    values, trusted = solved_values(induce(mdp, policy), horizon)
    return jnp.where(trusted, values, jnp.nan), from_start(mdp, trusted)


def _action_values(mdp: MDP, policy: Array, horizon: int | None) -> tuple[Array, Array]:
    values, trusted = solved_values(induce(mdp, policy), None if horizon is None else horizon - 1)
    tainted = next_values(mdp, (~trusted).astype(values.dtype)) > 0
    q = jnp.where(tainted, jnp.nan, lookahead(mdp, values))
    return jnp.where(mdp.available, q, 0), from_start(mdp, trusted)


def _occupancy(mdp: MDP, policy: Array, horizon: int | None) -> tuple[Array, Array]:
    chain = induce(mdp, policy)
    if horizon is None:
        inverse = resolvent(chain, once=True)
        states, solved = inverse.apply_transposed(mdp.initial), from_start(mdp, inverse.trusted)
    else:

        def one_more_step(states: Array, _: Array) -> tuple[Array, None]:
            return mdp.initial + chain.discount * push(chain, states), None

        states, solved = recur(one_more_step, mdp.initial, horizon - 1)[0], jnp.array(True)
    # Rounding can leave a tiny occupancy below 0; removing that must not touch the gradient.
    states -= jax.lax.stop_gradient(jnp.minimum(states, 0))
    weight = as_probabilities(policy, mdp.num_actions, states.dtype) * mdp.available
    return states[:, None] * weight, solved & jnp.isfinite(states).all()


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
