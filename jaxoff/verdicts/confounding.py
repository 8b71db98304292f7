"""Bounds a value when an unlogged cause moves both the logged action and its outcome.

The cause is drawn afresh at each step, and changes the odds of the logged action by a factor of at
most G. If b is the action's logged share, the true law of its outcomes then has a density between
b + (1 - b) / G and b + G (1 - b), relative to the logged law.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxoff import robust
from jaxoff.data.blocks import Tallied
from jaxoff.data.counts import Counts, frequencies
from jaxoff.data.episodes import Episodes, cluster_of, pairs
from jaxoff.data.layout import Layout, pack
from jaxoff.data.mdp import MDP
from jaxoff.data.tally import recount
from jaxoff.estimators.pooling import PairSteps
from jaxoff.intervals import corrections
from jaxoff.intervals.fit import Fit
from jaxoff.intervals.problem import Problem
from jaxoff.robust.interval_sets import IntervalSet
from jaxoff.robust.sets import Memory
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    divide,
    fetched,
    kernel,
    lookup,
    namespace,
    pytree,
    scatter,
)
from jaxoff.solvers.backup import lookahead
from jaxoff.verdicts.checks import with_known_rewards
from jaxoff.verdicts.opinion import Opinion

_FAR = 1e3  # The iteration starts from this many times the largest plausible return.
_TOLERANCE = 1e-7


@pytree
class Outcomes:
    """A log's different outcomes. Two that differ only in their reward are kept apart.

    Attributes:
        episodes: The log.
        cell: Each step's cell in the counts.
        layout: A cell for each outcome.
        outcome: Each step's cell in that, or one past the last if it shows none.
    """

    episodes: Episodes
    cell: Int[Array, " T"]
    layout: Layout
    outcome: Int[Array, " T"]


def outcomes(data: Tallied, problem: Problem) -> Outcomes:
    """Lay out a log's outcomes."""
    xp, episodes, cells = (
        namespace(data, problem),
        with_known_rewards(data.episodes, problem),
        problem.counts.cells,
    )
    layout, position = problem.layout, xp.arange(episodes.capacity, dtype=np.int32)
    shown = (data.cell < cells.count.size) & episodes.mask
    cell = xp.where(shown, data.cell, 0)
    first = scatter(
        xp.full(cells.count.size, len(cell), np.int32),
        cell,
        xp.where(shown, position, len(cell)),
        "min",
    )
    alike = lookup((cells.minimum == cells.maximum).ravel(), cell) & shown
    head = xp.where(alike, lookup(first, cell), position)
    pair = xp.where(shown & (head == position), pairs(episodes), layout.available.size)
    next_state, ends = (lookup(x.ravel(), cell) for x in (layout.next_state, layout.terminated))
    packing = pack(pair, next_state, ends, layout.available)
    return Outcomes(episodes, data.cell, packing.layout, lookup(packing.cell, head))


@pytree
class _Tilted(IntervalSet):
    """The fitted model, moved in each pair as far as reweighting its logged outcomes can.

    Attributes:
        model: The fitted model.
        extra: What each pair is moved by besides.
        fixed: The values of the pairs that are in an accidental loop, and NaN for others.
    """

    model: MDP
    extra: Float[Array, "S A"]
    fixed: Float[Array, "S A"]

    def backup(self, values: Float[Array, " S"], memory: Memory, sign: int) -> tuple[Array, Memory]:
        tilted, memory = super().backup(values, memory, sign)
        q = lookahead(self.model, values) + tilted - lookahead(self.mdp, values) + self.extra
        return jnp.where(jnp.isnan(self.fixed), q, self.model.reward + self.fixed), memory

    def limits(self, horizon: int | None) -> tuple[Float[Array, ""], Float[Array, ""]]:
        assert self.value_range is not None
        return self.value_range[0], self.value_range[1]


class Tilt(NamedTuple):
    """How to reweight outcomes against a policy.

    Attributes:
        strength: The factor G.
        sign: The factor on the rewards. The highest value is minus the lowest for the sign -1.
        extra: How much further each pair may be moved than its outcomes show.
    """

    strength: Float[Array, ""]
    sign: Float[Array, ""]
    extra: Float[Array, "S A"]


def extreme(found: Outcomes, problem: Problem, fit: Fit, strength: ArrayLike, side: int) -> Opinion:
    """Return a policy's lowest value for `side` -1, and its highest for 1. NaN if there is none."""
    strength, steps = cast(strength, problem.dtype), problem.steps
    excess = _unlogged_share(problem.counts, fit) * (strength - 1)
    extra = corrections.unsampled_tilt(excess, strength, fit.noise, steps.continued + steps.ended)
    return fetched(_extreme(found, problem, fit, Tilt(strength, cast(-side, problem.dtype), extra)))


def _unlogged_share(counts: Counts, fit: Fit) -> Float[Array, "S A"]:
    """Return 1 - b, for the uses that the policy chooses. What the logger does, the log shows."""
    return (1 - frequencies(counts)) * fit.target.own_share(counts)


@kernel()
def _extreme(found: Outcomes, problem: Problem, fit: Fit, tilt: Tilt) -> Opinion:
    episodes, (low, high) = found.episodes, fit.plausible.returns
    scale = jnp.maximum(jnp.maximum(-low, high), abs(fit.values.states).max())
    tolerance = jnp.maximum(_TOLERANCE * (high - low), jnp.finfo(scale.dtype).tiny)

    def lowest(weight: Float[Array, " N"]) -> Float[Array, ""]:
        models, policy = _tilted(found, problem, fit, weight, tilt, _FAR * scale)
        return robust.evaluate(
            models, policy, horizon=problem.settings.horizon, tolerance=tolerance
        ).value

    value, influence = jax.value_and_grad(lowest)(jnp.ones(episodes.num_episodes, problem.dtype))
    sums = scatter(jnp.zeros_like(influence), cluster_of(episodes), tilt.sign * influence)
    value = jnp.where(abs(value) <= _FAR * scale / 2, tilt.sign * value, jnp.nan)
    return Opinion(value, sums, 0 * scale, problem.counts.starts.sum())


def _tilted(
    found: Outcomes, problem: Problem, fit: Fit, weight: Array, tilt: Tilt, far: Array
) -> tuple[_Tilted, Float[Array, "S A"]]:
    """Return the models, with rewards times `sign`, and the policy, for weighted episodes."""
    episodes, layout, (strength, sign, extra) = found.episodes, found.layout, tilt
    counts = recount(episodes, problem.layout, found.cell, weight)
    model, steps = problem.settings.model(counts), PairSteps.of(counts)
    model = dataclasses.replace(model, pair_reward=sign * model.pair_reward)

    def placed(x: Float[Array, " T"], reduction: Literal["add", "set"]) -> Float[Array, "R K"]:
        nothing = jnp.zeros(layout.next_state.size + 1, x.dtype)
        return scatter(nothing, found.outcome, x, reduction)[:-1].reshape(layout.next_state.shape)

    count = placed(jnp.append(weight, 0)[episodes.episode], "add")
    count *= jnp.where(layout.terminated, 1, layout.per_cell(steps.growth))
    law = divide(count, layout.per_cell(layout.per_pair(count)))
    paid = sign * placed(episodes.reward, "set")
    logged = MDP(layout, law, 0 * model.pair_reward, paid, model.initial, model.discount)

    others = _unlogged_share(counts, fit)
    down, up = others * (1 - 1 / strength), others * (strength - 1)
    lower, slack = law * layout.per_cell(1 - down), law * layout.per_cell(down + up)
    fixed = jnp.where(fit.loops.pairs, sign * fit.values.onward, jnp.nan)
    ends = jnp.stack([-far, far])
    models = _Tilted(
        logged, ends, lower, slack, down * (layout.per_pair(law) > 0), model, -extra, fixed
    )
    return models, fit.target.policy(counts) * layout.available
