"""A report's warnings, in plain words."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.fit import Fit, pair_variances, sample_sizes, stepwise_variance
from jaxoff.intervals.problem import Problem
from jaxoff.workflows.shared.assessment import Assessment
from jaxoff.workflows.shared.report import Calibration
from jaxoff.workflows.shared.result import number

_GUESSES = {
    "pooled": "guesses from the state's other actions",
    "self_loop": "takes it to stay in its state",
    "terminate": "takes it to end the episode",
}
_UNJUDGED, _SIGNIFICANT = 0.25, 1e-3
_MANY_CHOICES, _FEW_STEPS, _FEW_CLUSTERS = 5, 10, 10


def on_unseen(problem: Problem, fit: Fit, chance: float) -> Iterator[str]:
    """Say what the policy does that the log never shows."""
    if chance > 0 and not fit.plausible.scaleless:
        low, high = (number(x, np.ptp(fit.plausible.returns) / 10) for x in fit.plausible.returns)
        stated = np.isfinite(problem.settings.return_range).all()
        source = "the stated range" if stated else "about the range of returns in the log"
        verdict = "The log cannot judge this policy. " if chance >= _UNJUDGED else ""
        yield (
            f"{verdict}With probability {chance:.3g} it meets a pair whose outcome the log never "
            f"shows. The value {_GUESSES[problem.settings.unseen]}; the interval lets such a "
            f"pair be worth anything from {low} to {high}, {source}."
        )
    if loops := int((fit.loops.pairs & (fit.reached > 0) & (problem.steps.visits > 0)).sum()):
        yield (
            f"{loops:,} of the policy's pairs were seen too seldom to show a way out of a loop, "
            "and count as unseen."
        )


def on_labels(assessment: Assessment, fit: Fit) -> Iterator[str]:
    """A misspelled state is followed as logged, and so would pass without a sign."""
    log, problem = assessment.log, assessment.analysis.problem
    strange = np.flatnonzero(
        (~fit.target.logged & ~problem.steps.visits.any(axis=1))[: len(log.states)]
    )
    texts = [log.states[s] for s in strange if isinstance(log.states[s], str)]
    if texts and fit.reached[fit.target.logged].any():
        yield (
            f"The log has no step in {len(texts):,} of the policy's states, such as {texts[0]!r}. "
            "If that is misspelled, the state that was meant is followed as logged."
        )


def on_interval(analysis: Analysis, fit: Fit) -> Iterator[str]:
    """Say where the interval rests on little data."""
    problem, clusters = analysis.problem, int(analysis.clusters.num_clusters)
    if fit.plausible.scaleless and not np.isfinite(problem.settings.return_range).all():
        yield (
            "Every reward in the log is 0, so nothing tells how large a rare one could be, and the "
            "interval is unbounded. State reward_range (--reward-range)."
        )
    variances = pair_variances(problem, fit.point, fit.noise)
    thin = (variances * (sample_sizes(problem) < _FEW_STEPS)).sum()
    if thin > 0.5 * stepwise_variance(problem, fit.point, fit.noise):
        yield f"Most of the variance comes from pairs with fewer than {_FEW_STEPS} steps."
    if clusters < _FEW_CLUSTERS:
        kind = "cluster" if analysis.clustered else "episode"
        yield (
            f"The log has only {clusters} {kind}{'s' * (clusters > 1)}, so the interval can show "
            f"little of how {kind}s, and their starts, differ."
        )


def on_choice(problem: Problem, fit: Fit) -> Iterator[str]:
    """A policy that wins every contest in the log was probably picked from it."""
    seen, q = problem.steps.visits > 0, fit.values.actions
    best, worst = np.where(seen, q, -np.inf).max(axis=1), np.where(seen, q, np.inf).min(axis=1)
    slack = 1e-9 * abs(q).max()
    contested = fit.reached.any(axis=1) & (best > worst + slack)
    wins = (fit.target.policy(problem.counts) * q).sum(axis=1) >= best - slack
    if contested.sum() >= _MANY_CHOICES and wins[contested].all():
        yield (
            "The policy takes the action that looks best in this log wherever it goes. If it was "
            "chosen on this log, the value is too high and no interval here holds: evaluate it on "
            "episodes that were held out."
        )


def on_model(check: Calibration | None, dependence: Mapping[str, float | None]) -> Iterator[str]:
    """Say which checks on the model failed."""
    advice = {
        "step": "If a time limit ended episodes, mark them as truncated; if time matters, add it",
        "previous_state": "If the rows are in the right order, add what is remembered, or what "
        "sets episodes apart,",
    }
    for name, p in dependence.items():
        if p is not None and p < _SIGNIFICANT:
            yield (
                f"Outcomes depend on the {name.replace('_', ' ')} (p = {p:.1g}), which the model "
                f"ignores, so the value may be biased. {advice[name]} to the state."
            )
    if check is not None and check.completed is not None and check.stderr is not None:
        gap = abs(check.fitted - check.completed)
        if gap > 3 * check.stderr and not math.isclose(check.fitted, check.completed, abs_tol=1e-9):
            yield (
                f"The model values the logged behavior at {check.fitted:.4g}, but it earned "
                f"{check.completed:.4g}. The state may leave out something that matters, or the "
                "logging policy may have changed between episodes."
            )


def on_log(assessment: Assessment) -> Iterator[str]:
    """Say what of the log could not be used."""
    log = assessment.log
    if not assessment.behavior_ends:
        yield "The logged behavior never ends in the fitted model, so there is no gain to report."
    for reason, rows in log.unused.items():
        yield f"Not used: {rows:,} {reason}."
    if joined := int((log.episodes.initial_state < 0).sum()):
        yield f"{joined:,} episodes were joined after their start, so only their steps are used."
