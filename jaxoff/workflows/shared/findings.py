"""Turns a fitted policy into a report: its figures in the log's labels, with checks and notes."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxoff.estimators.transitions import name_of
from jaxoff.intervals.fit import Fit, pair_variances, stepwise_variance
from jaxoff.intervals.problem import Problem
from jaxoff.logs.labelled import largest_pairs
from jaxoff.logs.log import Log
from jaxoff.verdicts.verdict import BASES, NONE, Question
from jaxoff.workflows.shared import diagnostics, notes
from jaxoff.workflows.shared.assessment import LOGGED, Assessment, Judged
from jaxoff.workflows.shared.certify import Certificate
from jaxoff.workflows.shared.figures import (
    CurvePoint,
    Quantity,
    UnseenPair,
    VarianceSource,
    Weighted,
)
from jaxoff.workflows.shared.report import STRONGEST, PairTables, Report

WEIGHTED, REFITTED = ("per_decision", "doubly_robust"), ("step", "history")
_UNCERTIFIED = "No certified interval: it assumes the model, which the log refutes."


def reports(
    assessment: Assessment, certificates: Mapping[str, Certificate], gains: Assessment | None = None
) -> dict[str, Report]:
    """Return the report of each policy, given what `certify` made of it.

    The gain, and with it the verdict, may come from a cross-validated assessment of more data.
    """
    log, analysis, tests = assessment.log, assessment.analysis, assessment.verdict.tests
    problem = analysis.problem
    calibration, curves = diagnostics.calibration(assessment), _curves(assessment, certificates)

    def report(name: str, certificate: Certificate) -> Report:
        fit, fields = assessment.fit(name), headline(assessment, name, gains)
        if tests.refuted and certificate.interval is not None:
            certificate = Certificate(None, (_UNCERTIFIED,), {})
        remarks = (
            *notes.on_unseen(problem, fit, fields["unseen_probability"]),
            *notes.on_interval(analysis, fit),
            *notes.on_choice(log, problem, fit),
            *notes.on_weights(assessment, name),
            *notes.on_log(assessment),
            *certificate.notes,
        )
        return Report(
            **fields,
            certified=certificate.interval,
            unseen=tuple(
                UnseenPair(*labels, x)
                for labels, _, x in largest_pairs(log.states, log.actions, fit.unseen, log.slots)
            ),
            curve=curves[name],
            calibration=calibration,
            dependence=diagnostics.dependence(assessment, name),
            variance_sources=_variance_sources(log, problem, fit),
            notes=remarks,
            discount=float(problem.settings.discount),
            estimator=name_of(problem.settings.estimator),
            unseen_rule=problem.settings.unseen,
            bootstrap=0 if analysis.resamples is None else analysis.resamples.shape[1],
            states=log.states,
            pairs=PairTables(
                np.asarray(fit.point.occupancy)[: len(log.states)],
                np.asarray(problem.steps.visits)[: len(log.states)].astype(np.int64),
                log.slots,
            ),
        )

    return {name: report(name, certificate) for name, certificate in certificates.items()}


def headline(assessment: Judged, name: str, gains: Judged | None = None) -> dict[str, Any]:
    """Return the fields of a policy's report that are the same for any kind of model."""
    log, options, value = assessment.log, assessment.options, assessment.question(name)
    behavior = Quantity.of(assessment.interval(LOGGED)) if assessment.behavior_ends else None
    gain = None if behavior is None or name == LOGGED else assessment.question(name, LOGGED)
    tested = gains.question(name, LOGGED) if gains else gain
    basis = BASES[(tested if gains and tested else value).basis()]
    found, clusters = value.withheld() if basis == "none" else value.answer(), log.episodes.cluster
    return {
        **vars(Quantity.of(found)),
        **_of_gain(gains or assessment, tested, gain),
        "basis": basis,
        "verdict": notes.on_verdict(assessment, basis),
        "model": Quantity.of(value.model),
        "unseen_width": float(found.unseen_width),
        "unseen_probability": float(found.unseen_probability),
        "behavior": behavior,
        "importance": weighted(value, gain, WEIGHTED),
        "alternatives": weighted(value, gain, REFITTED if _has_history(assessment) else ()),
        "confounding": options.confounding,
        "confounded": confounded(assessment, value),
        "confidence": options.confidence,
        "horizon": options.horizon,
        "num_episodes": log.episodes.num_episodes,
        "num_steps": log.episodes.capacity,
        "num_clusters": None if clusters is None else int(assessment.verdict.analysis.num_clusters),
        "unused": dict(log.unused),
        "actions": log.actions,
    }


def _of_gain(assessment: Judged, gain: Question | None, own: Question | None) -> dict[str, Any]:
    """Return the fields that describe a `gain`, which the report's `own` data may bound above."""
    if gain is None or own is None:
        return dict.fromkeys(("gain", "confounded_gain", "erasing_confounding"))
    found = gain.answer()
    if own is not gain and gain.basis() != NONE:
        found = dataclasses.replace(
            found, upper=np.clip(own.answer().upper, found.value, found.upper)
        )
    ends = confounded(assessment, gain)
    erasing = None if ends is None else _erasing(assessment, gain)
    return {"gain": Quantity.of(found), "confounded_gain": ends, "erasing_confounding": erasing}


def confounded(assessment: Judged, question: Question) -> tuple[float, float] | None:
    """Return the interval of a value or a gain under the confounding that was asked about."""
    if (strength := assessment.options.confounding) is None:
        return None
    return assessment.confounded(question, strength, -1), assessment.confounded(
        question, strength, 1
    )


def _erasing(assessment: Judged, gain: Question) -> float:
    from scipy.optimize import brentq

    def lowest(log_strength: float) -> float:
        return max(
            assessment.confounded(gain, math.exp(log_strength), -1),
            -abs(float(gain.model.value)) - 1,
        )

    if gain.answer().lower <= 0 or lowest(0) <= 0:
        return 1.0
    low, high = 0.0, math.log(STRONGEST) / 16
    while lowest(high) > 0:  # Strong confounding is slow to solve, so the search starts weak.
        if high >= math.log(STRONGEST):
            return math.inf
        low, high = high, 2 * high
    return math.exp(brentq(lowest, low, high, xtol=1e-3))


def _has_history(assessment: Judged) -> bool:
    episodes = assessment.log.episodes
    return bool(
        assessment.verdict.tests.possible
        and (episodes.lengths[episodes.initial_state >= 0] > 1).any()
    )


def weighted(value: Question, gain: Question | None, names: tuple[str, ...]) -> dict[str, Weighted]:
    """Return those of the named estimates that the log allows, each with its `gain`."""
    found, several = {}, value.verdict.analysis.num_clusters > 1
    for name in names:
        if name in value.verdict.opinions and np.isfinite((own := value.opinion(name)).value):
            estimate = Quantity.of(value.alternative(name))
            paired = several and gain is not None and np.isfinite(gain.opinion(name).value)
            found[name] = Weighted(
                value=estimate.value,
                stderr=estimate.stderr if several else None,
                interval=estimate.interval if several else None,
                gain=Quantity.of(gain.alternative(name)) if gain and paired else None,
                effective_size=float(own.size),
                beyond=min(float(own.beyond), 1),
            )
    return found


def _curves(assessment: Assessment, names: Iterable[str]) -> dict[str, tuple[CurvePoint, ...]]:
    """Evaluate each policy again at evenly spaced horizons."""
    number, horizon = assessment.options.curve, assessment.analysis.problem.settings.horizon or 0
    curves: dict[str, tuple[CurvePoint, ...]] = dict.fromkeys(names, ())
    for steps in sorted({-(-horizon * (i + 1) // number) for i in range(number)}):
        shorter = assessment if steps == horizon else assessment.within(steps)
        check = diagnostics.calibration(shorter)
        for name in curves:
            estimate = Quantity.of(shorter.interval(name))
            curves[name] += (CurvePoint(steps, estimate, check.completed if check else None),)
    return curves


def _variance_sources(log: Log, problem: Problem, fit: Fit) -> tuple[VarianceSource, ...]:
    total, visits = float(stepwise_variance(problem, fit.point, fit.noise)), problem.steps.visits
    return tuple(
        VarianceSource(*labels, int(visits[pair]), variance / total)
        for labels, pair, variance in largest_pairs(
            log.states, log.actions, pair_variances(problem, fit.point, fit.noise), log.slots
        )
        if variance > 1e-9 * total
    )
