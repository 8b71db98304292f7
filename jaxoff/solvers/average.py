"""The long-run average reward of a policy, for chains with any number of classes and any period.

With B the system of `linear/anchored.py`, and E the map that gives each state its anchor's entry,
the Cesaro limit of the powers of P is inverse(B) E inverse(B).
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.checks import read_policy
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import Array, ArrayLike, anywhere, concrete, promoting, pytree
from jaxoff.solvers.chain import Chain, induce
from jaxoff.solvers.checked import INVALID_MODEL, Quantity, flagged
from jaxoff.solvers.linear.anchored import Anchored, anchored, at_anchor, to_anchor
from jaxoff.solvers.linear.resolvent import MAX_ROUNDING
from jaxoff.solvers.reachability import anchors


@pytree
class LongRun:
    """What a policy does in the long run, without a discount.

    Attributes:
        gain: The average reward per step from each state.
        bias: The expected total by which each state's rewards exceed the gain. It solves
            gain + bias = r + P bias, and has mean 0 under the stationary law of each class.
        stationary: The long-run share of steps in each state, from the start distribution. It sums
            to the probability that the episode never terminates.
    """

    gain: Float[Array, " S"]
    bias: Float[Array, " S"]
    stationary: Float[Array, " S"]


@promoting
def average_reward(mdp: MDP, policy: ArrayLike) -> Float[Array, ""]:
    """Return the long-run reward per step from the start distribution. The discount is ignored.

    The chain may be periodic, and may have several recurrent classes. An episode that terminates
    earns nothing afterwards, so its average is 0. Derivatives hold for any change that does not
    open a way from one recurrent class to another, or to termination.

    >>> swing = jo.MDP.from_dense([[[0, 1]], [[1, 0]]], [[1], [0]], discount=1)
    >>> print(jo.average_reward(swing, [0, 0]))
    0.5
    """
    return _checked(_average_reward, mdp, policy)


@promoting
def long_run(mdp: MDP, policy: ArrayLike) -> LongRun:
    """Return a policy's gain, bias and stationary law, under the terms of `average_reward`.

    >>> swing = jo.MDP.from_dense([[[0, 1]], [[1, 0]]], [[1], [0]], discount=1)
    >>> jo.long_run(swing, [0, 0]).bias.tolist()
    [0.25, -0.25]
    """
    return _checked(solved_long_run, mdp, policy)


def _checked(quantity: Quantity, mdp: MDP, policy: ArrayLike) -> Any:
    check_model(mdp)
    policy, valid = read_policy(policy, mdp.available, mdp.probability.dtype)
    result, solved = flagged(quantity, mdp, valid, (policy,))
    if concrete(solved, mdp, policy) and not solved:
        dtype = jax.dtypes.canonicalize_dtype(mdp.probability.dtype)
        advice = "" if dtype == np.float64 else "; enable x64 and use a float64 model"
        slow = f"the policy's chain mixes too slowly, or its rewards are too large, for {dtype}"
        raise ValueError(INVALID_MODEL if np.isnan(mdp.discount) else slow + advice)
    return result


def _prepared(mdp: MDP, policy: Array) -> tuple[Chain, Int[Array, " S"], Anchored]:
    chain = induce(dataclasses.replace(mdp, discount=jnp.ones_like(mdp.discount)), policy)
    anchor = anchors(chain)
    return chain, anchor, anchored(chain, anchor)


def _has_several(anchor: Int[Array, " S"]) -> Bool[Array, ""]:
    """Tell whether episodes can settle in several ways, so that the gain may differ by state."""
    return anywhere(anchor != anchor[0])


def _spread(inverse: Anchored, anchor: Array, by_class: Array) -> Float[Array, " S"]:
    """Average a number for each class, given at its anchor, by where each state ends up."""
    own = at_anchor(anchor, by_class)
    return jax.lax.cond(_has_several(anchor), inverse.apply, lambda x: x, own)


def _average_reward(mdp: MDP, policy: Array) -> tuple[Array, Array]:
    chain, anchor, inverse = _prepared(mdp, policy)
    solved = inverse.apply(chain.reward)
    # A class's gain is wrong by at most the residual (Odoni, 1969), which is the rounding of x.
    error = jnp.abs(solved) * jnp.finfo(solved.dtype).eps
    accurate = (error <= MAX_ROUNDING * jnp.abs(chain.reward).max()).all()
    several = (anchor != anchor[0]).any()
    accurate &= jax.lax.cond(anywhere(several), inverse.is_accurate, lambda: True) | ~several
    gain = (mdp.initial * _spread(inverse, anchor, solved)).sum()
    return gain, (accurate | (anchor < 0).all()) & jnp.isfinite(gain)


def solved_long_run(mdp: MDP, policy: Array) -> tuple[LongRun, Bool[Array, ""]]:
    """Return the long run of a checked policy, and whether it can be trusted."""
    chain, anchor, inverse = _prepared(mdp, policy)
    law = inverse.apply_transposed((anchor == jnp.arange(len(anchor))).astype(chain.flow.dtype))
    # Rounding can leave a tiny share below 0; removing that must not touch the gradient.
    law -= jax.lax.stop_gradient(jnp.minimum(law, 0))
    gain = _spread(inverse, anchor, to_anchor(anchor, law * chain.reward))
    relative = inverse.apply(chain.reward - gain)
    bias = relative - _spread(inverse, anchor, to_anchor(anchor, law * relative))
    start = jax.lax.cond(_has_several(anchor), inverse.apply_transposed, lambda x: x, mdp.initial)
    law *= at_anchor(anchor, to_anchor(anchor, start))
    return LongRun(gain, bias, law), inverse.is_accurate() & jnp.isfinite(gain + bias + law).all()
