"""Values and occupancies of a policy.

Each function takes a policy as [S, A] probabilities or [S] actions, and an optional `horizon`,
the number of steps that count. A result that cannot be computed is never a number: concrete
inputs raise an error that says why, and traced ones give NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.arrays import Array, ArrayLike, concrete, kernel
from jaxoff.data.mdp import MDP, check_model
from jaxoff.data.policy import as_probabilities, read_policy
from jaxoff.data.tiles import tiled
from jaxoff.solvers.chain import (
    Chain,
    can_end,
    induce,
    lookahead,
    next_values,
    on_device,
    pull,
    push,
    reachable,
)
from jaxoff.solvers.linear import batch_tile, resolvent

# Takes a model, a checked policy and a horizon to a result, and whether it holds from the start.
Quantity = Callable[[MDP, Array, Any], tuple[Any, Bool[Array, ""]]]


def value(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, ""]:
    """Return the expected discounted return from the start distribution.

    >>> print(f"{jo.value(jo.envs.figure_one(0.25), [0, 0]):.3f}")
    4.000
    """
    return evaluated(start_value, mdp, policy, horizon)


def state_values(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, " S"]:
    """Solve v = r + discount x P v.

    At discount 1, a state that the start cannot reach and that may never end is NaN.

    >>> jo.state_values(jo.envs.figure_one(0.5), [0, 0], horizon=2).tolist()
    [1.5, 0.0]
    """
    return evaluated(_state_values, mdp, policy, horizon)


def action_values(
    mdp: MDP, policy: ArrayLike, *, horizon: int | None = None
) -> Float[Array, "S A"]:
    """Return q(s, a), the value of taking a in s and following the policy afterwards.

    An unavailable action gets 0, so that `(policy * q).sum(1)` is the state's value.

    >>> jo.action_values(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated(_action_values, mdp, policy, horizon)


def occupancy(mdp: MDP, policy: ArrayLike, *, horizon: int | None = None) -> Float[Array, "S A"]:
    """Return x(s, a), the expected discounted number of times that a is taken in s.

    It is not normalised: it sums to the mean episode length, and `(x * mdp.reward).sum()` is
    the value.

    >>> jo.occupancy(jo.envs.figure_one(0.5), [0, 0]).tolist()
    [[2.0], [0.0]]
    """
    return evaluated(_occupancy, mdp, policy, horizon)


def evaluated(
    quantity: Quantity, mdp: MDP, policy: ArrayLike, horizon: int | None, name: str = "policy"
) -> Any:
    """Check the inputs, compute a quantity, and raise if it is concrete and failed."""
    check_model(mdp)
    policy, valid = read_policy(policy, mdp.available, mdp.probability.dtype, name)
    if horizon is not None:
        horizon = checks.whole_number("horizon", horizon, 1)
    result, solved = flagged(quantity, mdp, policy, valid, horizon)
    if concrete(solved, mdp, policy) and not solved:
        raise ValueError(_failure(mdp, policy, horizon, name))
    return result


def flagged(
    quantity: Quantity, mdp: MDP, policy: Array, valid: Array, horizon: int | None
) -> tuple[Any, Bool[Array, ""]]:
    """Compute a quantity for a checked policy: NaN, gradient included, where it fails."""
    cells, compute = mdp.probability.size, _flagging(quantity, horizon)
    return tiled(compute, cells, batch_tile(mdp.num_states, cells), mdp, policy, valid)


@functools.lru_cache(maxsize=256)
def _flagging(quantity: Quantity, horizon: int | None) -> Callable[..., tuple[Any, Array]]:
    @kernel()
    def compute(mdp: MDP, policy: Array, valid: Array) -> tuple[Any, Bool[Array, ""]]:
        mdp = on_device(mdp)
        result, solved = quantity(mdp, policy, horizon)
        solved &= valid & (mdp.discount >= 0)
        mark = jnp.where(solved, 1, jnp.nan)
        return jax.tree.map(lambda x: x * mark.astype(x.dtype), result), solved

    return compute


def solved_values(chain: Chain, horizon: int | None) -> tuple[Array, Bool[Array, " S"]]:
    """Return the values and which of them can be trusted. The others are finite, and no more."""
    if horizon is None:
        inverse = resolvent(chain, once=True)
        values, trusted = inverse.apply(chain.reward), inverse.trusted
    else:
        values, trusted = jnp.zeros_like(chain.reward), jnp.ones(len(chain.reward), bool)
        values = jax.lax.fori_loop(
            0, horizon, lambda _, v: chain.reward + chain.discount * pull(chain, v), values
        )
    trusted &= jnp.isfinite(values)
    return jnp.where(jnp.isfinite(values), values, 0), trusted


def from_start(mdp: MDP, trusted: Bool[Array, " S"]) -> Bool[Array, ""]:
    """Tell whether every possible start is trusted."""
    return (trusted | (mdp.initial == 0)).all()


def start_value(mdp: MDP, policy: Array, horizon: int | None) -> tuple[Array, Array]:
    """The `Quantity` behind `value`."""
    values, trusted = solved_values(induce(mdp, policy), horizon)
    return (mdp.initial * values).sum(), from_start(mdp, trusted)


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


@kernel()
def traps(mdp: MDP, policy: Array) -> Bool[Array, " S"]:
    """Mark the states that a checked policy can reach, and from which it cannot end."""
    mdp = on_device(mdp)
    chain = induce(mdp, policy)
    return reachable(chain, mdp.initial) & ~can_end(chain)


def _failure(mdp: MDP, policy: Array, horizon: int | None, name: str) -> str:
    if np.isnan(mdp.discount):
        return "this model was built from invalid traced data; build it outside jit to see why"
    trapped = np.flatnonzero(traps(mdp, policy))
    if horizon is None and trapped.size:
        return (
            f"at discount 1 the {name} never ends once it reaches state {trapped[0]}; use a "
            "discount below 1, or limit the number of steps"
        )
    dtype = jax.dtypes.canonicalize_dtype(mdp.probability.dtype)
    advice = "" if dtype == np.float64 else "; enable x64 and use a float64 model"
    return f"the {name}'s episodes are too long, or its returns too large, for {dtype}{advice}"
