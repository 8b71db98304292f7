"""Importance-sampling estimates to set beside the model's, where the log allows them."""

import math
from collections.abc import Iterator

from jaxoff import importance
from jaxoff.data.arrays import Array, kernel
from jaxoff.data.episodes import Episodes
from jaxoff.data.settings import workflow_settings
from jaxoff.importance.double import doubly_robust_on
from jaxoff.intervals.problem import Problem
from jaxoff.workflows.evaluate.report import Weighted
from jaxoff.workflows.shared.padding import grown, padded_episodes

_FEW_EPISODES, _NEGLIGIBLE = 30, 1e-3


def weighted_estimates(
    episodes: Episodes, cell: Array, problem: Problem, policy: Array
) -> tuple[dict[str, Weighted], list[str]]:
    """Return the per-decision and doubly robust estimates, and notes on how far to trust them."""
    if episodes.behavior_probability is None or not (episodes.initial_state >= 0).any():
        return {}, []
    model, estimates, notes = problem.model, {}, []
    reward = model.pair_reward if problem.known_reward else None
    if problem.known_initial:
        return {}, ["Importance sampling is left out: it describes the logged starts only."]
    with workflow_settings():
        weights = importance.weigh(
            padded_episodes(episodes, model.available),
            policy,
            model.discount,
            discount_stops=bool(episodes.stopped.any()),
            horizon=problem.horizon,
        )
        cells = model.layout, grown(cell, weights.episodes.capacity, model.probability.size)
        runs = {
            "per_decision": lambda: importance.per_decision(weights),
            "doubly_robust": lambda: doubly_robust_on(weights, cells, reward),
        }
        for name, run in runs.items():
            try:
                found = run()
            except ValueError as error:
                notes.append(f"The {name.replace('_', ' ')} estimate is left out: {error}.")
                continue
            stderr = float(found.stderr)
            estimates[name] = Weighted(float(found.value), None if math.isnan(stderr) else stderr)
        return estimates, [*notes, *_cautions(*map(float, _summary(weights)))]


def _cautions(size: float, cut_off: float) -> Iterator[str]:
    if size < _FEW_EPISODES:
        yield (
            f"The importance weights leave an effective {size:.1f} episodes, so the weighted "
            "estimates and their standard errors may be far off."
        )
    if cut_off > _NEGLIGIBLE:
        yield (
            "The per-decision estimate counts nothing after an episode is cut off, which the "
            f"policy meets with a discounted chance of about {min(cut_off, 1):.1%}."
        )


@kernel()
def _summary(weights: importance.Weights) -> tuple[Array, Array]:
    return weights.effective_size, weights.cut_off
