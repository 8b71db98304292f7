"""The gradient of a policy's value with respect to its model.

It has an entry for every (state, action, successor), but is stored in factors that take no more
memory than a sparse model.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.data.mdp import MDP, check_like, with_discount
from jaxoff.estimators.moments import outcome_variance
from jaxoff.runtime import (
    Array,
    ArrayLike,
    anywhere,
    divide,
    kernel,
    lookup,
    promoting,
    pytree,
    scatter,
)
from jaxoff.solvers.backup import lookahead, next_values, on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import computed, from_start, solved_values


@pytree
class TransitionGradient:
    """Derivatives with respect to every transition probability, those that are 0 included.

    A transition that the model has keeps its reward and its termination. Any other goes on and
    pays its pair's mean reward, so its entry is sum_j pairs[j, s, a] x successors[j, s'].
    Rewards are measured from their pair's mean. That shifts each row by a constant, which no
    change that keeps the row a distribution can see.

    Attributes:
        mdp: The model.
        pairs: The left factors.
        successors: The right factors.
        cells: The entries of the model's own cells, laid out like `mdp.probability`.
    """

    mdp: MDP
    pairs: Float[Array, "J S A"]
    successors: Float[Array, "J S"]
    cells: Float[Array, "R K"]

    def to_dense(self) -> Float[Array, "*batch S A S"]:
        """Write out every entry. Outcomes that share a successor grow in proportion."""
        if self.cells.ndim > 2:
            return jax.vmap(TransitionGradient.to_dense)(self)
        return _dense(self)

    def row(self, state: ArrayLike, action: ArrayLike) -> Float[Array, " S"]:
        """Return `to_dense()[state, action]`, without building the rest."""
        state, action = checks.integers("state", state, ()), checks.integers("action", action, ())
        valid = checks.in_range("state", state, self.mdp.num_states)
        valid &= checks.in_range("action", action, self.mdp.num_actions)
        return jnp.where(valid, _row(self, state, action), jnp.nan)


@pytree
class Sensitivity:
    """A policy's value V and its partial derivatives.

    At discount 1, a derivative that leads towards a state that may never end is NaN.

    Attributes:
        value: V.
        transition: dV/dT(s, a, s') = discount x occupancy(s, a) x values(s'), in factored form.
        reward: dV/dr(s, a), which is the occupancy.
        initial: dV/dinitial(s), which is the state's value.
        policy: dV/dpolicy(s, a), the state's occupancy times q(s, a).
        discount: dV/ddiscount.
    """

    value: Float[Array, ""]
    transition: TransitionGradient
    reward: Float[Array, "S A"]
    initial: Float[Array, " S"]
    policy: Float[Array, "S A"]
    discount: Float[Array, ""]

    @property
    def importance(self) -> Float[Array, "S A"]:
        """Occupancy x the standard deviation of reward + discount x value(s') at each pair.

        Estimating one pair from n outcomes moves V by about its importance / sqrt(n).
        """
        return _importance(self)

    def changes(self, other: MDP) -> Float[Array, "S A"]:
        """Return the first-order change in V from giving each pair its row and reward in `other`.

        Their sum predicts the error of an estimated model.
        """
        check_like("other", other, self.reward.shape)
        return _changes(self, other)

    def rows(self, limit: int = 10) -> list[dict[str, Any]]:
        """Return records of the most important pairs, as `pandas.DataFrame` reads.

        `share` is a pair's part of the total importance, and so of the samples that estimate V
        best. Pairs whose outcomes do not matter are left out.
        """
        importance, occupancy = np.asarray(self.importance), np.asarray(self.reward)
        order = np.argsort(-importance, axis=None, kind="stable")
        order = order[: min(checks.whole_number("limit", limit, 1), np.count_nonzero(importance))]
        total = importance.sum()
        return [
            {
                "state": int(state),
                "action": int(action),
                "occupancy": float(occupancy[state, action]),
                "importance": float(importance[state, action]),
                "share": float(importance[state, action] / total),
            }
            for state, action in zip(*np.unravel_index(order, importance.shape), strict=True)
        ]


@promoting
def sensitivity(mdp: MDP, policy: ArrayLike) -> Sensitivity:
    """Differentiate a policy's value, at the cost of one more solve.

    Memory follows the model's, though the result covers every possible transition.

    >>> result = jo.sensitivity(jo.envs.figure_one(0.5), [0, 0])
    >>> result.transition.row(0, 0).tolist(), result.rows()[0]["importance"]
    ([4.0, 0.0], 2.0)
    """
    value, factors, *rest = computed(_gradient, mdp, {"policy": policy})
    return Sensitivity(value, TransitionGradient(mdp, *factors), *rest)


def model_gradient(
    function: Callable[[MDP, Array], tuple[Array, Any]], mdp: MDP, policy: Array
) -> tuple[tuple[Array, Any], dict[str, Array]]:
    """Differentiate by a model's fields and the policy, with rewards measured from their mean."""

    def at(fields: dict[str, Array], policy: Array) -> tuple[Array, Any]:
        return function(dataclasses.replace(mdp, **fields), policy)

    fields = {x: getattr(mdp, x) for x in ("probability", "pair_reward", "initial", "discount")}
    result, (gradient, by_policy) = jax.value_and_grad(at, (0, 1), has_aux=True)(fields, policy)
    shift = gradient["pair_reward"] * (mdp.reward - mdp.pair_reward)
    cells = gradient["probability"] - mdp.layout.per_cell(shift)
    return result, gradient | {"probability": cells, "policy": by_policy}


def _gradient(mdp: MDP, policy: Array) -> tuple[tuple, Bool[Array, ""]]:
    def start_value(mdp: MDP, policy: Array) -> tuple[Array, Array]:
        values, trusted = solved_values(induce(mdp, policy), None)
        return (mdp.initial * values).sum(), trusted

    (value, trusted), by = model_gradient(start_value, mdp, policy)
    occupancy, values = by["pair_reward"], jnp.where(trusted, by["initial"], jnp.nan)

    def spoiled() -> tuple[Array, Array]:
        layout, used = mdp.layout, occupancy > 0
        trap = ~(lookup(trusted, layout.next_state) | layout.terminated) & layout.per_cell(used)
        risky = (next_values(mdp, (~trusted).astype(values.dtype)) > 0) & used.any(1, keepdims=True)
        return jnp.where(trap, jnp.nan, by["probability"]), jnp.where(risky, jnp.nan, by["policy"])

    sound = by["probability"], by["policy"]
    cells, by_policy = jax.lax.cond(anywhere(~trusted), spoiled, lambda: sound)
    factors = mdp.discount * occupancy[None], values[None], cells
    solved = from_start(mdp, trusted) & jnp.isfinite(occupancy).all()
    return (value, factors, occupancy, values, by_policy, by["discount"]), solved


@kernel()
def _importance(result: Sensitivity) -> Float[Array, "S A"]:
    mdp = on_device(result.transition.mdp)
    variance = outcome_variance(mdp, mdp.discount * jnp.nan_to_num(result.initial))
    deviation = jnp.sqrt(jnp.where(variance > 0, variance, 1)) * (variance > 0)
    return jnp.abs(result.reward) * deviation


@kernel()
def _changes(result: Sensitivity, other: MDP) -> Float[Array, "S A"]:
    mdp, values = on_device(result.transition.mdp), result.initial
    other = with_discount(other, mdp.discount)
    known, unknown = jnp.nan_to_num(values), jnp.isnan(values).astype(values.dtype)
    trapped = (next_values(other, unknown) > 0) & (result.reward > 0)
    change = result.reward * (lookahead(other, known) - lookahead(mdp, known))
    return jnp.where(trapped, jnp.nan, change)


@kernel()
def _dense(gradient: TransitionGradient) -> Float[Array, "S A S"]:
    layout, share = gradient.mdp.layout, gradient.mdp.probability.astype(gradient.cells.dtype)
    mass, own = layout.to_dense(share), layout.to_dense(_weighted(share, gradient.cells))
    outer = _weighted(gradient.pairs[..., None], gradient.successors[:, None, None]).sum(axis=0)
    return jnp.where(mass > 0, divide(own, mass), outer)


@kernel()
def _row(gradient: TransitionGradient, state: Array, action: Array) -> Float[Array, " S"]:
    mdp, zeros = gradient.mdp, jnp.zeros_like(gradient.successors[0])
    share = mdp.probability * (mdp.layout.cell_pair == state * mdp.num_actions + action)
    mass, own = (
        scatter(zeros, mdp.layout.next_state, x) for x in (share, _weighted(share, gradient.cells))
    )
    outer = _weighted(gradient.pairs[:, state, action, None], gradient.successors).sum(axis=0)
    return jnp.where(mass > 0, divide(own, mass), outer)


def _weighted(weight: Array, x: Array) -> Array:
    """Multiply with 0 x NaN = 0, so that a NaN value spoils only the entries that lead to it."""
    return weight * jnp.where((weight == 0) & jnp.isnan(x), 0, x)
