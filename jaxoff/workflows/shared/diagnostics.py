"""The checks on a model that a report shows."""

import math

import numpy as np

from jaxoff.data.episodes import cluster_of, cut_off
from jaxoff.runtime import divide
from jaxoff.verdicts.verdict import DEPENDENCE
from jaxoff.workflows.shared.assessment import LOGGED, Assessment
from jaxoff.workflows.shared.figures import Calibration


def calibration(assessment: Assessment) -> Calibration | None:
    """Compare the logged behavior's fitted value with the returns of the episodes seen to start."""
    episodes, analysis = assessment.log.episodes, assessment.analysis
    settings, started = analysis.problem.settings, episodes.initial_state >= 0
    if not (started.any() and assessment.behavior_ends):
        return None
    cut = (cut_off(episodes) & (episodes.lengths < (settings.horizon or np.inf)))[started]
    returns = analysis.returns[started]
    sums = np.bincount(cluster_of(episodes)[started], returns - returns.mean()) / len(returns)
    completed, variance = float(returns.mean()), (sums**2).sum() * divide(len(sums), len(sums) - 1)
    if cut.any():
        observed = assessment.verdict.opinions["step"][-1]
        completed, variance = float(observed.value), (observed.sums**2).sum()
    as_logged = settings.initial is None and settings.reward is None
    return Calibration(
        fitted=float(assessment.fit(LOGGED).values.states[episodes.initial_state[started]].mean()),
        observed=float(returns.mean()),
        completed=completed if as_logged or not cut.any() else None,
        stderr=math.sqrt(variance) if len(sums) > 1 else None,
        cut_share=float(cut.mean()),
    )


def dependence(assessment: Assessment, name: str) -> dict[str, float | None]:
    """Return the p-values of the tests for dependence on the past; None if the log is small."""
    # The logged behavior has a report only as the one policy that was asked about.
    tests, index = assessment.verdict.tests, 0 if name == LOGGED else assessment.names.index(name)
    above = {x: math.erfc(tests.scores[x][index] / math.sqrt(2)) / 2 for x in DEPENDENCE}
    return {x: p if tests.possible else None for x, p in above.items()}


def p_value(score: float) -> float:
    """Return the chance that a standard normal is further from 0."""
    return math.erfc(abs(score) / math.sqrt(2))
