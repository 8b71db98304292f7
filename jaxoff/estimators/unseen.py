"""The rules for a pair without data.

Each completes a model in which pairs still lack some mass: `unknown`, of which nothing is known,
and `going_on`, from censored steps, which is known not to terminate.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Float

from jaxoff.data.counts import Counts
from jaxoff.data.mdp import MDP, Background, Pooled
from jaxoff.estimators.pooling import TABLE, PairSteps, arrival_law, ending_rate
from jaxoff.runtime import Array, divide, scatter

Unseen = Literal["pooled", "self_loop", "terminate"]
Rule = Callable[[MDP, Counts, Float[Array, "S A"], Float[Array, "S A"]], MDP]


def pooled(mdp: MDP, counts: Counts, unknown: Array, going_on: Array) -> MDP:
    """Use the state's row over all actions, or failing that the whole dataset's row.

    A dataset that shows no successor at all leaves every state equally likely.
    """
    layout, count, steps = counts.layout, counts.cells.count, PairSteps.of(counts)
    state_continued, state_ended = TABLE.per_state(steps.continued), TABLE.per_state(steps.ended)
    ends = ending_rate(steps, TABLE)
    ending, going_on = unknown * ends, going_on + unknown * (1 - ends)

    totals = jnp.where(
        layout.terminated, layout.per_cell(state_ended), layout.per_cell(state_continued)
    )
    local = Pooled(
        divide(count, totals), going_on * (state_continued > 0), ending * (state_ended > 0)
    )
    index = layout.next_state + counts.num_states * layout.terminated
    arrivals = scatter(jnp.zeros(2 * counts.num_states, count.dtype), index, count).reshape(2, -1)
    weight = jnp.stack([going_on - local.going_on, ending - local.ending], axis=-1)
    laws = arrival_law(arrivals.T).T
    mdp = with_background(mdp, Background(laws, jnp.array([False, True]), weight))
    return dataclasses.replace(mdp, pooled=local)


def self_loop(mdp: MDP, counts: Counts, unknown: Array, going_on: Array) -> MDP:
    """Stay in the state, as in the paper."""
    return _staying(mdp, unknown + going_on, terminated=False)


def terminate(mdp: MDP, counts: Counts, unknown: Array, going_on: Array) -> MDP:
    """End the episode, so that nothing is earned beyond what the data shows."""
    return _staying(mdp, unknown + going_on, terminated=True)


def _staying(mdp: MDP, mass: Float[Array, "S A"], *, terminated: bool) -> MDP:
    # A new column, because one that depended on the data would make batches gather separately.
    layout, state = mdp.layout, mdp.layout.pair[:, None] // mdp.num_actions
    column = jnp.pad(mass.ravel(), (0, len(layout.spill)))[:, None]
    layout = dataclasses.replace(
        layout,
        next_state=jnp.hstack([layout.next_state, state]),
        terminated=jnp.hstack([layout.terminated, jnp.full(state.shape, terminated)]),
    )
    return dataclasses.replace(
        mdp, layout=layout, probability=jnp.hstack([mdp.probability, column])
    )


def with_background(mdp: MDP, new: Background) -> MDP:
    """Add background laws to those that a model has."""
    old = mdp.background
    if old is not None:
        new = Background(
            jnp.concatenate([old.probability, new.probability]),
            jnp.concatenate([old.terminated, new.terminated]),
            jnp.concatenate([old.weight, new.weight], axis=-1),
        )
    return dataclasses.replace(mdp, background=new)


RULES: dict[str, Rule] = {"pooled": pooled, "self_loop": self_loop, "terminate": terminate}
