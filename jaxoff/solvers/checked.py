"""Computes quantities of a policy, such as its value, without passing off a failure as a number.

With concrete inputs, a failure raises an error that says why. With traced ones it gives NaN.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxoff.data import checks
from jaxoff.data.checks import read_policy, read_probabilities
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import Array, ArrayLike, concrete, kernel
from jaxoff.runtime.batching import tiled
from jaxoff.solvers import steps
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import Chain, induce
from jaxoff.solvers.horizon import values_within
from jaxoff.solvers.host import DEVICE_STATES
from jaxoff.solvers.linear.resolvent import MAX_ROUNDING, batch_tile, resolvent
from jaxoff.solvers.reachability import can_end, reachable

# A function of a model and further arguments. It returns a result, and whether that result can be
# trusted for every start state.
Quantity = Callable[..., tuple[Any, Bool[Array, ""]]]
INVALID_MODEL = "this model was built from invalid traced data; build it outside jit to see why"


def evaluated(
    quantity: Quantity, mdp: MDP, policy: ArrayLike, horizon: int | None, name: str = "policy"
) -> Any:
    """Check the inputs, and compute `quantity(mdp, policy, horizon)`."""
    check_model(mdp)
    policy, valid = read_policy(policy, mdp.available, mdp.probability.dtype, name)
    horizon = checks.limit("horizon", horizon)
    result, solved = flagged(quantity, mdp, valid, (policy,), horizon)
    if concrete(solved, mdp, policy) and not solved:
        raise ValueError(_failure(mdp, policy, horizon, name))
    return result


def evaluated_by_step(
    fixed: Quantity,
    changing: Quantity,
    models: steps.Models,
    policy: ArrayLike,
    horizon: int | None,
) -> Any:
    """Do what `evaluated` does, or if the model or the policy changes by step, use `changing`."""
    first, stack, horizon = steps.read_models(models, horizon)
    policy, pairs = checks.numeric("policy", policy), first.available.shape
    if stack is None and not steps.changes_by_step(policy, pairs, horizon):
        return evaluated(fixed, first, policy, horizon)
    assert horizon is not None
    policy, available = steps.for_each_step(policy, pairs, horizon), (stack or first).available
    policy, valid = steps.read_steps(policy, available, first.probability.dtype)
    result, solved = flagged(changing, first, valid, (stack, policy))
    if concrete(solved, models, policy) and not solved:
        raise ValueError(_failure(first, policy, horizon, "policy"))
    return result


def computed(
    quantity: Quantity,
    mdp: MDP,
    policies: Mapping[str, ArrayLike],
    *rest: Any,
    valid: ArrayLike = np.True_,
    cause: str = "some state's episodes never end, or overflow this float width",
) -> Any:
    """Check the policies, and run `quantity(mdp, *policies, *rest)` on them as probabilities.

    If that fails, the error says why the last policy has no value. If it does have a value, the
    error's message is `cause`.
    """
    check_model(mdp)
    dtype = mdp.probability.dtype
    arguments: list[Array] = []
    for name, policy in policies.items():
        probabilities, policy_valid = read_probabilities(policy, mdp.available, dtype, name)
        arguments, valid = [*arguments, probabilities], valid & policy_valid
    result, solved = flagged(quantity, mdp, valid, (*arguments, *rest))
    if concrete(solved, mdp, arguments) and not solved:
        evaluated(start_value, mdp, policy, None, name)
        raise ValueError(cause)
    return result


def flagged(
    quantity: Quantity, mdp: MDP, valid: Array, arguments: tuple, *static: object
) -> tuple[Any, Bool[Array, ""]]:
    """Compute a quantity of checked arguments. Where it fails, it and its gradient are NaN."""
    cells, compute = mdp.probability.size, _compiled(quantity, static)
    return tiled(compute, cells, batch_tile(mdp.num_states, cells), mdp, valid, arguments)


@functools.lru_cache(maxsize=256)
def _compiled(quantity: Quantity, static: tuple) -> Quantity:
    @kernel()
    def compute(mdp: MDP, valid: Array, arguments: tuple) -> tuple[Any, Bool[Array, ""]]:
        mdp = on_device(mdp)
        result, solved = quantity(mdp, *arguments, *static)
        solved &= valid & (mdp.discount >= 0)
        mark = jnp.where(solved, 1, jnp.nan)
        return jax.tree.map(lambda x: x * mark.astype(x.dtype), result), solved

    return compute


def solved_values(chain: Chain, horizon: int | None) -> tuple[Array, Bool[Array, " S"]]:
    """Return the state values, and which can be trusted. The rest are finite but meaningless."""
    if horizon is None:
        inverse = resolvent(chain, once=True)
        values, trusted = inverse.apply(chain.reward), inverse.trusted
    else:
        values, trusted = values_within(chain, horizon)[0], jnp.ones(len(chain.reward), bool)
    trusted &= jnp.isfinite(values)
    return jnp.where(jnp.isfinite(values), values, 0), trusted


def from_start(mdp: MDP, trusted: Bool[Array, " S"]) -> Bool[Array, ""]:
    """Tell whether `trusted` holds in every state in which an episode can start."""
    return (trusted | (mdp.initial == 0)).all()


def start_value(mdp: MDP, policy: Array, horizon: int | None) -> tuple[Array, Array]:
    """Return the value from the start distribution, and whether it can be trusted."""
    values, trusted = solved_values(induce(mdp, policy), horizon)
    return (mdp.initial * values).sum(), from_start(mdp, trusted)


@kernel()
def traps(mdp: MDP, policy: Array) -> Bool[Array, " S"]:
    """Mark the states that a checked policy can reach, and from which it cannot end."""
    mdp = on_device(mdp)
    chain = induce(mdp, policy)
    return reachable(chain, mdp.initial) & ~can_end(chain)


@kernel()
def _lengths(mdp: MDP, policy: Array) -> tuple[Array, Bool[Array, ""]]:
    """Return each state's expected discounted episode length, and if the starts can be trusted."""
    mdp = on_device(mdp)
    inverse = resolvent(induce(mdp, policy))
    return inverse.apply(jnp.ones_like(mdp.initial)), from_start(mdp, inverse.trusted)


def _failure(mdp: MDP, policy: Array, horizon: int | None, name: str) -> str:
    """Find out why a policy has no value."""
    if np.isnan(mdp.discount):
        return INVALID_MODEL
    dtype = jax.dtypes.canonicalize_dtype(mdp.probability.dtype)
    advice = "" if dtype == np.float64 else "; enable x64 and use a float64 model"
    overflow = f"the {name}'s returns are too large for {dtype}{advice}"
    if horizon is not None:
        return overflow
    if (trapped := np.flatnonzero(traps(mdp, policy))).size:
        if mdp.discount < 1:
            return f"the discount {mdp.discount} rounds to 1 in {dtype}{advice}"
        return (
            f"at discount 1 the {name} never ends once it reaches state {trapped[0]}; use a "
            "discount below 1, or limit the number of steps"
        )
    lengths, short = _lengths(mdp, policy)
    if mdp.num_states > DEVICE_STATES and np.isnan(lengths).all():
        return f"the {name}'s chain mixes too slowly to iterate, and its factors exceed the memory"
    if short:
        return overflow
    return (
        f"the {name}'s episodes are too long for {dtype}: beyond "
        f"{MAX_ROUNDING / np.finfo(dtype).eps:.1e} expected steps, rounding could change the value "
        f"by {MAX_ROUNDING:.0%}{advice}"
    )
