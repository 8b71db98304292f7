"""Values and occupancies of a policy.

Each function takes a policy as [S, A] probabilities or [S] actions, and an optional `horizon`,
the number of steps that count. A result that cannot be computed is never a number: concrete
inputs raise an error that says why, and traced ones give NaN.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.arrays import Array, ArrayLike, promoting
from jaxoff.data.mdp import MDP
from jaxoff.data.policy import as_probabilities
from jaxoff.solvers.backup import lookahead, next_values
from jaxoff.solvers.chain import induce, push
from jaxoff.solvers.linear import resolvent
from jaxoff.solvers.quantity import evaluated, from_start, solved_values, start_value


@promoting
def value(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, ""]:
    """Return the expected discounted return from the start distribution.

    >>> print(f"{jo.value(jo.envs.figure_one(0.25), [0, 0]):.3f}")
    4.000
    """
    return evaluated(start_value, mdp, policy, horizon)


@promoting
def state_values(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, " S"]:
    """Solve v = r + discount x P v.

    At discount 1, a state that the start cannot reach and that may never end is NaN.

    >>> jo.state_values(jo.envs.figure_one(0.5), [0, 0], horizon=2).tolist()
    [1.5, 0.0]
    """
    return evaluated(_state_values, mdp, policy, horizon)


@promoting
def action_values(
    mdp: MDP, policy: ArrayLike, *, horizon: int | None = None
) -> Float[Array, "S A"]:
    """Return q(s, a), the value of taking a in s and following the policy afterwards.

    An unavailable action gets 0, so that `(policy * q).sum(1)` is the state's value.

    >>> jo.action_values(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated(_action_values, mdp, policy, horizon)


@promoting
def occupancy(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, "S A"]:
    """Return x(s, a), the expected discounted number of times that a is taken in s.

    It is not normalised: it sums to the mean episode length, and `(x * mdp.reward).sum()` is
    the value.

    >>> jo.occupancy(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated(_occupancy, mdp, policy, horizon)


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
        states = jax.lax.fori_loop(
            1, horizon, lambda _, x: mdp.initial + chain.discount * push(chain, x), mdp.initial
        )
        solved = jnp.array(True)
    # Rounding can leave a tiny occupancy below 0; removing that must not touch the gradient.
    states -= jax.lax.stop_gradient(jnp.minimum(states, 0))
    weight = as_probabilities(policy, mdp.num_actions, states.dtype) * mdp.available
    return states[:, None] * weight, solved & jnp.isfinite(states).all()
