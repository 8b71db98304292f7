"""A policy's value in a model, and its derivatives with respect to what a log estimates."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxoff.data.layout import successor_values
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, kernel, pytree
from jaxoff.solvers.backup import next_values, on_device
from jaxoff.solvers.chain import induce, push
from jaxoff.solvers.checked import from_start
from jaxoff.solvers.linear.resolvent import resolvent


@pytree
class Slopes:
    """Derivatives of a value. With x the occupancy, each is a sum over the steps of an episode.

    Attributes:
        occupancy: x, the derivative with respect to each pair's reward.
        continuing: x without the horizon's last step, after which outcomes do not matter.
        outcome: discount * x * v(s'), the derivative with respect to each cell's probability.
        onward: The mean of `outcome` under each pair's row.
        choice: The derivative with respect to each probability of the policy.
    """

    occupancy: Float[Array, "S A"]
    continuing: Float[Array, "S A"]
    outcome: Float[Array, "R K"]
    onward: Float[Array, "S A"]
    choice: Float[Array, "S A"]


@pytree
class Solved:
    """A policy in one model.

    Attributes:
        value: From the start distribution. NaN if the solve failed.
        values: From each state.
        later: From each state, one step in. Without a horizon, the same as `values`.
        expected: discount * E[later(s') | s, a].
        slopes: The derivatives of `value`.
    """

    value: Float[Array, ""]
    values: Float[Array, " S"]
    later: Float[Array, " S"]
    expected: Float[Array, "S A"]
    slopes: Slopes


@kernel("horizon")
def linearise(
    mdp: MDP, policy: Float[Array, "S A"], bonus: Float[Array, "S A"], horizon: int | None
) -> Solved:
    """Solve for values and occupancies. Each step but the horizon's last also earns `bonus`."""
    mdp = on_device(mdp)
    policy, bonus = (x.astype(mdp.probability.dtype) for x in (policy, bonus))
    if horizon is None:
        values, slopes, solved = _stationary(mdp, policy, bonus)
        later = values
    else:
        values, later, slopes = _staged(mdp, policy, bonus, horizon)
        solved = jnp.array(True)
    value = (mdp.initial * values).sum()
    solved &= jnp.isfinite(value + slopes.occupancy.sum()) & (mdp.discount >= 0)
    expected = mdp.discount * next_values(mdp, later)
    return Solved(jnp.where(solved, value, jnp.nan), values, later, expected, slopes)


def _stationary(mdp: MDP, policy: Array, bonus: Array) -> tuple[Array, Slopes, Bool[Array, ""]]:
    chain = induce(dataclasses.replace(mdp, pair_reward=mdp.pair_reward + bonus), policy)
    inverse = resolvent(chain)
    values = jnp.where(inverse.trusted, inverse.apply(chain.reward), 0)
    states = inverse.apply_transposed(mdp.initial)
    # Rounding leaves a trace of occupancy on states that the policy cannot reach.
    states = jnp.where(states < 4 * jnp.finfo(states.dtype).eps * states.max(), 0, states)
    slopes = _stage(mdp, policy, bonus, states, values, jnp.array(True))
    return values, slopes, from_start(mdp, inverse.trusted)


def _staged(mdp: MDP, policy: Array, bonus: Array, horizon: int) -> tuple[Array, Array, Slopes]:
    chain, goes_on = induce(mdp, policy), jnp.arange(horizon) > 0

    def back(later: Array, more: Array) -> tuple[Array, Array]:
        return (policy * (mdp.reward + _onward(mdp, bonus, later, more))).sum(axis=1), later

    def forth(carry: tuple[Array, Slopes], stage: tuple[Array, Array]) -> tuple[tuple, None]:
        states, total = carry
        total = jax.tree.map(jnp.add, total, _stage(mdp, policy, bonus, states, *stage))
        return (mdp.discount * push(chain, states), total), None

    nothing = jnp.zeros_like(mdp.initial)
    values, laters = jax.lax.scan(back, nothing, goes_on)
    start = mdp.initial, _stage(mdp, policy, bonus, nothing, nothing, goes_on[0])
    (_, slopes), _ = jax.lax.scan(forth, start, (laters, goes_on), reverse=True)
    return values, laters[-1], slopes


def _onward(mdp: MDP, bonus: Array, later: Array, more: Array) -> Float[Array, "S A"]:
    return mdp.discount * next_values(mdp, later) + jnp.where(more, bonus, 0)


def _stage(
    mdp: MDP, policy: Array, bonus: Array, states: Array, later: Array, more: Array
) -> Slopes:
    layout, onward = mdp.layout, _onward(mdp, bonus, later, more)
    pairs = states[:, None] * policy
    at_cells = mdp.discount * successor_values(layout, later)
    return Slopes(
        occupancy=pairs,
        continuing=jnp.where(more, pairs, 0),
        outcome=layout.per_cell(pairs) * at_cells,
        onward=pairs * onward,
        choice=states[:, None] * (mdp.reward + onward),
    )
