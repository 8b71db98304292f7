"""A report's warnings, in plain words."""

from collections.abc import Iterator

import numpy as np

from jaxoff.importance.doubly_robust_estimator import FAILURE
from jaxoff.importance.estimators import OVERFLOW
from jaxoff.intervals.analysis import Analysis
from jaxoff.intervals.fit import Fit, pair_variances, sample_sizes, stepwise_variance
from jaxoff.intervals.problem import Problem
from jaxoff.logs.log import Log
from jaxoff.verdicts.verdict import FEWEST_EPISODES, UNJUDGED
from jaxoff.workflows.shared.assessment import Assessment, Judged
from jaxoff.workflows.shared.diagnostics import p_value
from jaxoff.workflows.shared.result import number

_GUESSES = {
    "pooled": "guesses from the state's other actions",
    "self_loop": "takes it to stay in its state",
    "terminate": "takes it to end the episode",
}
_FINDINGS = {
    "step": "outcomes depend on the step",
    "previous_state": "outcomes depend on the previous state or action",
    "step_gap": "the estimate moves when the step is added to the state",
    "history_gap": "the estimate moves when the step and the one before are added to the state",
    "weighted_gap": "the doubly robust estimate differs from it",
    "probability_gap": "outcomes depend on the logging probability",
}
_BASES = {
    "doubly_robust": "doubly robust, and rest on the logging probabilities",
    "step": "those of a model with the step in its state",
    "history": "those of a model with the step and the previous state and action in its state. "
    "They still assume that the logger saw nothing else",
}
SCALELESS = (
    "Every reward in the log is 0, so nothing tells how large a rare one could be, and the "
    "interval is unbounded. State reward_range (--reward-range)."
)
_NEGLIGIBLE = 1e-3
_MANY_CHOICES, _FEW_STEPS, _FEW_CLUSTERS = 5, 10, 10


def on_unseen(problem: Problem, fit: Fit, chance: float) -> Iterator[str]:
    """Say what the policy does that the log never shows."""
    if chance > 0 and not fit.plausible.scaleless:
        low, high = (number(x, np.ptp(fit.plausible.returns) / 10) for x in fit.plausible.returns)
        stated = np.isfinite(problem.settings.return_range).all()
        source = "the stated range" if stated else "about the range of returns in the log"
        avoided = chance * float(fit.rare.avoided(fit.unseen.sum(), 0))
        verdict = "The log cannot judge this policy. " if avoided >= UNJUDGED else ""
        explained = "The interval lets such a pair"
        if avoided < chance:
            explained = (
                f"Chance explains about {1 - avoided / chance:.0%} of that, which is taken to turn "
                "out as the pairs seen once or twice did. The rest, with its error, may"
            )
        yield (
            f"{verdict}With probability {chance:.3g} it meets a pair whose outcome the log never "
            f"shows. The value {_GUESSES[problem.settings.unseen]}. {explained} be worth anything "
            f"from {low} to {high}, {source}."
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
    problem = analysis.problem
    if fit.plausible.scaleless and not np.isfinite(problem.settings.return_range).all():
        yield SCALELESS
    variances = pair_variances(problem, fit.point, fit.noise)
    thin = (variances * (sample_sizes(problem) < _FEW_STEPS)).sum()
    if thin > 0.5 * stepwise_variance(problem, fit.point, fit.noise):
        yield f"Most of the variance comes from pairs with fewer than {_FEW_STEPS} steps."
    yield from on_clusters(int(analysis.num_clusters), analysis.clustered)


def on_clusters(clusters: int, clustered: bool) -> Iterator[str]:
    """Say if there are too few clusters, or else episodes, to show how they differ."""
    if clusters < _FEW_CLUSTERS:
        kind = "cluster" if clustered else "episode"
        yield (
            f"The log has only {clusters} {kind}{'s' * (clusters > 1)}, so the interval can show "
            f"little of how {kind}s, and their starts, differ."
        )


def on_choice(log: Log, problem: Problem, fit: Fit) -> Iterator[str]:
    """A policy that wins every contest in the log was probably picked from it.

    One that takes the same action everywhere made no such choices.
    """
    seen, q = problem.steps.visits > 0, fit.values.actions
    best, worst = np.where(seen, q, -np.inf).max(axis=1), np.where(seen, q, np.inf).min(axis=1)
    slack = 1e-9 * abs(q).max()
    contested = fit.reached.any(axis=1) & (best > worst + slack)
    policy, states = fit.target.policy(problem.counts), np.flatnonzero(contested)
    wins, taken = (policy * q).sum(axis=1) >= best - slack, policy[states].argmax(axis=1)
    taken = taken if log.slots is None else log.slots[states, taken]
    if len(states) >= _MANY_CHOICES and wins[states].all() and np.ptp(taken):
        yield (
            "The policy takes the action that looks best in this log wherever it goes. If it was "
            "chosen on this log, the value is too high and no interval here holds: evaluate it on "
            "episodes that were held out."
        )


def on_verdict(assessment: Judged, basis: str) -> str | None:
    """Say why the headline is not simply the model's, if it is not."""
    tests = assessment.verdict.tests
    if basis == "model" and not tests.drifts:
        return None
    if basis == "model":
        return (
            "The logged behavior did not earn what its frequencies do in the model "
            f"({_p(tests.drift)}), so the logger changed with time or between episodes. Its value "
            "and the gain are measured from its observed return, and their intervals hold both."
        )
    name = max(tests.scores, key=lambda x: tests.sizes[x].max())
    found = f"{_FINDINGS[name]} ({_p(tests.sizes[name].max())})"
    if basis == "none":
        unlogged = assessment.log.episodes.behavior_probability is None
        return (
            f"No verdict: the log refutes the model, since {found}, and no sounder estimate can "
            "follow the policy. Add to the state what it leaves out"
            f"{', or give the logging probabilities' * unlogged}. If a time limit ended episodes, "
            "mark them as truncated. If they were cut off early, ask about a shorter horizon."
        )
    return f"The log refutes the model, since {found}. The figures are therefore {_BASES[basis]}."


def _p(score: float) -> str:
    return f"p = {p:.1g}" if (p := p_value(score)) > 1e-15 else "p < 1e-15"


def on_weights(assessment: Judged, name: str) -> Iterator[str]:
    """Say why importance-weighted estimates are missing, or how far to trust them."""
    if assessment.log.episodes.behavior_probability is None:
        return
    opinions, index = assessment.verdict.opinions, assessment.names.index(name)
    if "per_decision" not in opinions:
        yield "Importance sampling is left out: it describes the logged starts only."
        return
    for kind, cause in ("per_decision", OVERFLOW), ("doubly_robust", FAILURE):
        if not np.isfinite(opinions[kind][index].value):
            yield f"The {kind.replace('_', ' ')} estimate is left out: {cause}."
    own = opinions["per_decision"][index]
    if own.size < FEWEST_EPISODES:
        yield (
            f"The importance weights leave an effective {own.size:.1f} episodes, so the weighted "
            "estimates and their standard errors may be far off."
        )
    if own.beyond > _NEGLIGIBLE:
        yield (
            "The per-decision estimate counts nothing after an episode is cut off, or after an "
            "action that the log lacks. The policy meets these with a discounted chance of about "
            f"{min(own.beyond, 1):.1%}, which its interval allows for."
        )


def on_log(assessment: Judged) -> Iterator[str]:
    """Say what of the log could not be used."""
    log = assessment.log
    if not assessment.behavior_ends:
        yield "The logged behavior never ends in the fitted model, so there is no gain to report."
    for reason, rows in log.unused.items():
        yield f"Not used: {rows:,} {reason}."
    if joined := int((log.episodes.initial_state < 0).sum()):
        yield f"{joined:,} episodes were joined after their start, so only their steps are used."
