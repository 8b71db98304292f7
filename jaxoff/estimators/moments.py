"""The variance of r + discount * v(s') within each pair: in a model, and in a dataset."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.counts import Counts, Tally
from jaxoff.data.layout import Layout, successor_values
from jaxoff.data.mdp import MDP
from jaxoff.runtime import Array, ArrayLike, divide, namespace
from jaxoff.solvers.backup import ending_probability, next_values


def cell_returns(
    mdp: MDP, values: Float[Array, " S"], reward_share: ArrayLike = 1
) -> Float[Array, "R K"]:
    """Return what each cell pays beyond its pair's reward, plus its successor's value."""
    later = successor_values(mdp.layout, values)
    return later if mdp.cell_reward is None else later + reward_share * mdp.cell_reward


def outcome_variance(
    mdp: MDP, values: Float[Array, " S"], reward_share: ArrayLike = 1
) -> Float[Array, "S A"]:
    """Return the variance of reward_share x reward + values(s') over each pair's outcomes."""
    layout, returns = mdp.layout, cell_returns(mdp, values, reward_share)
    others = []
    if mdp.pooled is not None or mdp.background is not None:
        shared = dataclasses.replace(mdp, probability=0 * mdp.probability)
        mass = next_values(shared, jnp.ones_like(values)) + ending_probability(shared)
        first, second = (divide(next_values(shared, x), mass) for x in (values, values**2))
        others.append(_Group(mass, first, jnp.maximum(second - first**2, 0)))
    return _variance(layout, _Group(mdp.probability, returns, 0 * returns), others)


def informative_steps(counts: Counts, discount: Array) -> Float[Array, "S A"]:
    """Count each pair's steps that show r + discount * v(s'). At discount 0, all of them do."""
    return namespace(counts, discount).where(discount > 0, counts.outcomes, counts.visits)


def sample_variances(
    counts: Counts, discount: Array, values: Float[Array, " S"], *, known_reward: bool
) -> Float[Array, "S A"]:
    """Return the variance of r + discount * v(s') over those steps. Known rewards add none."""

    def group(tally: Tally, counted: ArrayLike, later: ArrayLike) -> _Group:
        paid = 0 if known_reward else 1
        return _Group(tally.count * counted, paid * tally.mean + later, paid * tally.variance)

    cells = group(counts.cells, 1, discount * successor_values(counts.layout, values))
    hidden = [group(x, discount == 0, 0) for x in (counts.stopped, counts.censored)]
    return _variance(counts.layout, cells, hidden)


class _Group(NamedTuple):
    """The weight, mean and variance of some of a pair's outcomes."""

    weight: Array
    mean: Array
    variance: Array


def _variance(layout: Layout, cells: _Group, others: list[_Group]) -> Float[Array, "S A"]:
    """Combine a group for each cell with `others` for each pair, by the law of total variance."""

    def total(term: Callable[[_Group, Callable], Array]) -> Float[Array, "S A"]:
        own = layout.per_pair(cells.weight * term(cells, layout.per_cell))
        return own + sum(x.weight * term(x, lambda y: y) for x in others)

    weight = total(lambda x, _: 1)
    mean = divide(total(lambda x, _: x.mean), weight)
    return divide(total(lambda x, placed: x.variance + (x.mean - placed(mean)) ** 2), weight)
