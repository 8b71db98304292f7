"""Checks a fitted model against the log that it came from."""

import math

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import Index, select
from jaxoff.data.episodes import Episodes, cluster_of, cut_off
from jaxoff.intervals.analysis import step_discount
from jaxoff.intervals.influence import Values
from jaxoff.intervals.problem import Problem
from jaxoff.runtime import divide
from jaxoff.workflows.shared.assessment import LOGGED, Assessment
from jaxoff.workflows.shared.report import Calibration

MAX_TESTED_STEPS = 2**17
_FEWEST_UNITS, _STRETCH, _PRIOR_STEPS = 20, 8, 4


def calibration(assessment: Assessment) -> Calibration | None:
    """Compare the logged behavior's fitted value with the returns of the episodes seen to start."""
    episodes, analysis = assessment.log.episodes, assessment.analysis
    problem, fitted = analysis.problem, assessment.fit(LOGGED).values
    started, lengths = episodes.initial_state >= 0, episodes.lengths
    if not (started.any() and assessment.behavior_ends):
        return None
    cut = cut_off(episodes) & (lengths < (problem.settings.horizon or np.inf))
    last = episodes.boundaries[1:] - 1
    weight = step_discount(problem) ** lengths[cut]
    completed = analysis.returns.copy()
    completed[cut] += weight * _next_values(episodes, last[cut], problem, fitted)
    completed = completed[started]
    sums = np.bincount(cluster_of(episodes)[started], completed - completed.mean())
    variance = (sums**2).sum() * divide(len(sums), len(sums) - 1) / len(completed) ** 2
    # The fit keeps the values of one stage only, so it cannot finish an episode within a horizon.
    usable = problem.settings.horizon is None or not cut[started].any()
    return Calibration(
        fitted=float(fitted.states[episodes.initial_state[started]].mean()),
        observed=float(analysis.returns[started].mean()),
        completed=float(completed.mean()) if usable else None,
        stderr=math.sqrt(variance) if len(sums) > 1 else None,
        cut_share=float(cut[started].mean()),
    )


def _next_values(episodes: Episodes, steps: Index, problem: Problem, fitted: Values) -> np.ndarray:
    """Return v(s') after these steps, or its mean given what each shows."""
    pair = episodes.state[steps], episodes.action[steps]
    going_on = 1 - divide(problem.steps.ended[pair], problem.steps.decided[pair])
    mean = divide(fitted.onward[pair], problem.settings.discount)
    hidden = np.where(episodes.stopped[steps], mean, divide(mean, going_on))
    next_state = episodes.next_state[steps]
    values = np.where(next_state >= 0, fitted.later[next_state], hidden)
    return np.where(episodes.terminated[steps], 0, values)


def dependence(episodes: Episodes, problem: Problem, fitted: Values) -> dict[str, float | None]:
    """Test whether r + discount * v(s') depends on the step, or on the previous state.

    Returns p-values, or None where the log is too small. A long log is thinned evenly.
    """
    stride = -(-episodes.capacity // MAX_TESTED_STEPS)
    chosen = np.arange(0, episodes.num_episodes, stride)
    part, _ = select(episodes, chosen, MAX_TESTED_STEPS)
    later = _next_values(part, slice(None), problem, fitted)
    outcome, step = part.reward + problem.settings.discount * later, part.step
    pair = part.state.astype(np.int64) * part.num_actions + part.action
    unit = cluster_of(part)[part.episode]
    if unit.max(initial=0) + 1 < _FEWEST_UNITS:
        unit = np.arange(len(step)) // _STRETCH
    contexts = {
        "step": (4 * np.log2(step + 1)).astype(np.int64),
        "previous_state": np.where(step > 0, np.roll(part.state, 1) + 1, 0),
    }
    if unit.max(initial=0) + 1 < _FEWEST_UNITS:
        return dict.fromkeys(contexts)
    # An order that is fixed but irregular, so that a log that alternates is still split fairly.
    tested = (unit * 0.6180339887498949) % 1 < 0.5
    pair = np.unique(pair, return_inverse=True)[1]
    residual = _centred(outcome, 2 * pair + tested)
    residual[abs(residual) < 1e-10 * abs(outcome).max()] = 0
    return {name: _p_value(residual, pair, x, unit, tested) for name, x in contexts.items()}


def _p_value(
    residual: Float[np.ndarray, " T"],
    pair: Int[np.ndarray, " T"],
    context: Int[np.ndarray, " T"],
    unit: Int[np.ndarray, " T"],
    tested: Bool[np.ndarray, " T"],
) -> float:
    """Learn to predict residuals from the context on half of the log, and test on the other.

    Unlike a chi-squared test, this keeps its level with sparse cells and unequal variances.
    """
    learnt, group = ~tested, np.unique(pair * (context.max() + 1) + context, return_inverse=True)[1]
    prediction = np.zeros(len(residual))
    for key in (context, group):  # The mean for a pair and context shrinks to the context's.
        total, count = np.bincount(key, residual * learnt)[key], np.bincount(key, learnt)[key]
        prediction = (total + _PRIOR_STEPS * prediction) / (count + _PRIOR_STEPS)
    centred = _centred(prediction[tested], pair[tested])
    centred[abs(centred) < 1e-10 * abs(residual).max()] = 0
    terms = centred * residual[tested]
    variance = max((terms**2).sum(), (np.bincount(unit[tested], terms) ** 2).sum())
    return math.erfc(terms.sum() / math.sqrt(2 * variance)) / 2 if variance > 0 else 1.0


def _centred(x: Float[np.ndarray, " T"], group: Int[np.ndarray, " T"]) -> Float[np.ndarray, " T"]:
    return x - divide(np.bincount(group, x), np.bincount(group))[group]
