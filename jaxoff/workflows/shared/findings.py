"""Turns a fitted policy into a report: its figures in the log's labels, with checks and notes."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from jaxoff import importance
from jaxoff.data.blocks import grown, padded_episodes
from jaxoff.estimators.transitions import name_of
from jaxoff.importance.doubly_robust_estimator import doubly_robust_on
from jaxoff.intervals.analysis import Interval
from jaxoff.intervals.fit import Fit, pair_variances, stepwise_variance
from jaxoff.intervals.problem import Problem
from jaxoff.logs.labelled import largest_pairs
from jaxoff.logs.log import Log
from jaxoff.runtime import Array, Job, kernel, workflow_settings
from jaxoff.workflows.shared import diagnostics, notes
from jaxoff.workflows.shared.assessment import LOGGED, Assessment
from jaxoff.workflows.shared.certify import Certificate
from jaxoff.workflows.shared.report import Quantity, Report, UnseenPair, VarianceSource, Weighted

_FEW_EPISODES, _NEGLIGIBLE = 30, 1e-3


def as_quantity(found: Interval) -> Quantity:
    """Return an interval as plain numbers."""
    ends = float(found.lower), float(found.upper)
    return Quantity(float(found.value), float(found.stderr), ends)


def reports(assessment: Assessment, certificates: Mapping[str, Certificate]) -> dict[str, Report]:
    """Return the report of each policy, given what `certify` made of it."""
    log, analysis = assessment.log, assessment.analysis
    problem, episodes = analysis.problem, log.episodes
    # These run in compiled code, which leaves the interpreter to the rest of the reports.
    opinions = {
        name: Job(functools.partial(weighted_estimates, assessment, name)) for name in certificates
    }
    behavior = as_quantity(assessment.interval(LOGGED)) if assessment.behavior_ends else None
    calibration = diagnostics.calibration(assessment)

    def report(name: str, certificate: Certificate) -> Report:
        fit, found = assessment.fit(name), assessment.interval(name)
        dependence = diagnostics.dependence(episodes, problem, fit.values)
        gain = None if behavior is None else as_quantity(assessment.interval(name, LOGGED))
        weighted, cautions = opinions[name].result()
        remarks = (
            *notes.on_unseen(problem, fit, float(found.unseen_probability)),
            *notes.on_interval(analysis, fit),
            *notes.on_choice(problem, fit),
            *notes.on_model(calibration, dependence),
            *cautions,
            *notes.on_log(assessment),
            *certificate.notes,
        )
        return Report(
            **vars(as_quantity(found)),
            certified=certificate.interval,
            unseen_probability=float(found.unseen_probability),
            unseen=tuple(
                UnseenPair(*labels, x)
                for labels, _, x in largest_pairs(log.states, log.actions, fit.unseen)
            ),
            behavior=behavior,
            gain=gain,
            importance=weighted,
            calibration=calibration,
            dependence=dependence,
            variance_sources=_variance_sources(log, problem, fit),
            notes=remarks,
            confidence=assessment.confidence,
            discount=float(problem.settings.discount),
            horizon=problem.settings.horizon,
            estimator=name_of(problem.settings.estimator),
            unseen_rule=problem.settings.unseen,
            bootstrap=0 if analysis.resamples is None else analysis.resamples.shape[1],
            num_episodes=episodes.num_episodes,
            num_steps=episodes.capacity,
            num_clusters=int(analysis.clusters.num_clusters) if analysis.clustered else None,
            unused=dict(log.unused),
            states=log.states,
            actions=log.actions,
            occupancy=np.asarray(fit.point.occupancy)[: len(log.states)],
            visits=np.asarray(problem.steps.visits)[: len(log.states)].astype(np.int64),
        )

    return {name: report(name, certificate) for name, certificate in certificates.items()}


def _variance_sources(log: Log, problem: Problem, fit: Fit) -> tuple[VarianceSource, ...]:
    total, visits = float(stepwise_variance(problem, fit.point, fit.noise)), problem.steps.visits
    return tuple(
        VarianceSource(*labels, int(visits[pair]), variance / total)
        for labels, pair, variance in largest_pairs(
            log.states, log.actions, pair_variances(problem, fit.point, fit.noise)
        )
        if variance > 1e-9 * total
    )


def weighted_estimates(assessment: Assessment, name: str) -> tuple[dict[str, Weighted], list[str]]:
    """Return the per-decision and doubly robust estimates, and notes on how far to trust them."""
    (episodes, _, cell), problem = assessment.data, assessment.analysis.problem
    if episodes.behavior_probability is None or not (episodes.initial_state >= 0).any():
        return {}, []
    layout, settings, estimates, notes = problem.layout, problem.settings, {}, []
    if settings.initial is not None:
        return {}, ["Importance sampling is left out: it describes the logged starts only."]
    with workflow_settings():
        weights = importance.weigh(
            padded_episodes(episodes, layout.available),
            assessment.fit(name).target.policy(problem.counts),
            settings.discount,
            discount_stops=bool(episodes.stopped.any()),
            horizon=problem.settings.horizon,
        )
        cells = layout, grown(cell, weights.episodes.capacity, layout.next_state.size)
        runs = {
            "per_decision": lambda: importance.per_decision(weights),
            "doubly_robust": lambda: doubly_robust_on(weights, cells, settings.reward),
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
