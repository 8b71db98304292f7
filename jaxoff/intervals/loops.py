"""Loops that an estimated model has by accident, and that at discount 1 leave it no value.

A pair seen once, in a step that stayed put, never ends in the model. The log then says nothing of
what follows the loop, just as for an unseen pair, and the pair is treated as one.
"""

import dataclasses

from jaxtyping import Bool, Float

from jaxoff.data.counts import Counts
from jaxoff.data.mdp import MDP
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import Array, divide, fetched, kernel, namespace
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.reachability import can_end, reachable

# A run of steps without an end that is rarer than this, at the log's own rate, is no accident.
_PLAUSIBLE = 1e-3


def accidents(problem: Problem, policy: Float[Array, "S A"]) -> Bool[Array, "S A"]:
    """Mark the pairs that trap the policy only for want of data.

    They are the unseen pairs in a trap, and those seen too seldom to expect an end. A trap that
    earns rewards, or that catches every episode, is taken at its word. One that the policy does
    not reach is marked too, since released pairs may lead anywhere.
    """
    model, visits = problem.model, problem.counts.visits
    trapped, reached = fetched(_trapped_and_reached(model, policy))
    used = trapped[:, None] & (policy > 0)
    thin = (1 - _ending_rate(problem.counts)) ** visits > _PLAUSIBLE
    idle = ~(used & reached[:, None] & (visits > 0) & (model.pair_reward != 0)).any()
    partial = (~trapped & (model.initial > 0)).any()
    return used & ((visits == 0) | (thin & idle & partial) | ~reached[:, None])


@kernel()
def _trapped_and_reached(model: MDP, policy: Array) -> tuple[Bool[Array, " S"], Bool[Array, " S"]]:
    model = on_device(model)
    chain = induce(model, policy)
    return ~can_end(chain), reachable(chain, model.initial)


def release(model: MDP, counts: Counts, pairs: Bool[Array, "S A"]) -> MDP:
    """Give these pairs the whole dataset's row, as the pooled rule does to a state without data."""
    assert model.pooled is not None
    assert model.background is not None
    xp, kept, rate = namespace(model, counts, pairs), ~pairs, _ending_rate(counts)
    pooled, shared = model.pooled, model.background
    weight = xp.where(pairs[..., None], xp.where(shared.terminated, rate, 1 - rate), shared.weight)
    return dataclasses.replace(
        model,
        probability=model.probability * model.layout.per_cell(kept),
        pooled=dataclasses.replace(
            pooled, going_on=pooled.going_on * kept, ending=pooled.ending * kept
        ),
        background=dataclasses.replace(shared, weight=weight),
    )


def _ending_rate(counts: Counts) -> Float[Array, ""]:
    steps = counts.cells.count.sum() + counts.censored.count.sum()
    return divide((counts.cells.count * counts.layout.terminated).sum(), steps)
