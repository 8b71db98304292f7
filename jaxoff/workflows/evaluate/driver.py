"""Evaluates policies from a real log."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.estimators.unseen import Unseen
from jaxoff.intervals.problem import Settings
from jaxoff.logs.log import Log
from jaxoff.logs.policies import Policy
from jaxoff.logs.roles import Columns
from jaxoff.logs.rows import Ends, Missing
from jaxoff.verdicts.verdict import Question
from jaxoff.workflows.evaluate.result import Comparison
from jaxoff.workflows.shared import findings, linear, notes
from jaxoff.workflows.shared.assessment import LOGGED, Judged, assess
from jaxoff.workflows.shared.certify import Certificate, certify, check_order, check_ranges
from jaxoff.workflows.shared.figures import Quantity
from jaxoff.workflows.shared.options import Options, Range
from jaxoff.workflows.shared.report import Report

_AS_LOGGED = "No certified interval: the logged behavior is itself an estimate."


def evaluate(
    log: Any,
    policy: Any = None,
    discount: float | None = None,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    features: Any = None,
    horizon: int | None = None,
    reward: Any = None,
    initial: Any = None,
    follow_logged: bool = False,
    estimator: Estimator = sample_mean,
    unseen: Unseen = "pooled",
    confounding: float | None = None,
    curve: int = 0,
    independent: bool = True,
    in_order: bool = False,
    bootstrap: int = 0,
    seed: int = 0,
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
) -> Report:
    """Estimate a policy's expected discounted return from logged episodes, with its uncertainty.

    It fits a model, solves it in float64, and raises if that fails. A table's interval is that
    of `jo.intervals.delta_method`. It assumes that the state holds all that matters, and all that
    the logged actions were chosen by. If the log refutes that, the report answers from an estimate
    that assumes less, or gives no verdict; `Report.verdict` then says why.

    Args:
        log: A file, a folder, a table, or what an adapter returns; see `jo.logs.read`.
        policy: `{state: action}`; `{state: {action: probability}}`; a table or file with the
            columns `state`, `action` and optionally `probability`; a function from
            `{column: array}` to actions; or another form that `jo.logs.read_policies` takes.
            Without one, the report is of the logged behavior.
        discount: From 0 to 1, where 1 gives the plain total. It may be left out only if every
            episode is a single terminated step. That is a one-step problem, with discount 0.
        confidence: The level of each interval.
        reward_range: The lowest and highest reward that a step can pay. With a discount below 1
            or a horizon, it brings the certified interval.
        return_range: The lowest and highest discounted return from any step on, and with a
            horizon over any number of steps up to it. It brings the certified interval too.
        features: Columns of numbers or categories, which may have missing values, for a linear
            model in place of the table. `state` is then optional. A function gets them too.
        horizon: Count only this many steps towards the value.
        reward: Mean rewards to use instead of the log's: `{state: {action: reward}}`, an array, or
            a function of the state's and the action's columns.
        initial: A start to use instead of the log's: a state, `{state: probability}`, or an array.
        follow_logged: Act as the log does in states that the policy omits, instead of raising.
        estimator: A function from `jo.estimators`, or your own, as in `jo.estimate`.
        unseen: The rule that gives pairs without data their value, as in `jo.estimate`.
        confounding: Also bound the value and the gain if a hidden cause, drawn afresh at each
            step, changes the odds of the logged action by up to this factor.
        curve: Also give the value at this many horizons up to `horizon`. True means 20.
        independent: For the certificate: False if the logger adapted, if outcomes decided when
            logging stopped, or for pieces of one long path, which need `initial` too.
        in_order: For the certificate: the rows are in time order, and episodes do not overlap. It
            then holds wherever `independent=False` would, and on a large log is narrower.
        bootstrap: Resample the episodes or clusters this many times, instead of the delta method.
        seed: For the bootstrap and the certificate.
        columns: The log's own column names, by role.
        ends: "terminated" or "truncated", for episodes whose last row has no flag.
        missing: "cut" cuts an episode off at its first missing value or gap, instead of raising.
        decimal: The decimal mark of a text file, if it is ambiguous.
        encoding: A text file's encoding, if it is not UTF-8.

    >>> log = dict(episode=range(200), state=["new"] * 200, action=["mail", "call"] * 100)
    >>> log["reward"] = [0, 1, 1, 1, 0, 0, 0, 1] * 25
    >>> report = jo.evaluate(log, {"new": "call"}, ends="terminated")
    >>> print(f"{report.value:.2f} {report.stderr:.3f} {report.gain.value:.2f}")
    0.75 0.044 0.25
    """
    if isinstance(policy, list) and any(
        isinstance(x, Mapping | str) or callable(x) for x in policy
    ):
        raise TypeError(
            "evaluate takes one policy; for several, use jo.compare(log, {name: policy})"
        )
    options = Options(
        discount, confidence, reward_range, return_range,
        features=features, horizon=horizon, reward=reward, initial=initial,
        follow_logged=follow_logged,
        estimator=estimator, unseen=unseen, confounding=confounding, curve=curve,
        independent=independent, in_order=in_order, bootstrap=bootstrap, seed=seed,
        columns=columns, ends=ends, missing=missing, decimal=decimal, encoding=encoding,
    )  # fmt: skip
    [report] = _evaluated(log, {"policy": policy}, options, alone=policy is None)[0].values()
    return report


def compare(
    log: Any,
    policies: Mapping[str, Any],
    discount: float | None = None,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    baseline: str = LOGGED,
    **options: Any,
) -> Comparison:
    """Evaluate several named policies on one log, and their paired differences.

    The errors that two estimates share cancel in their difference, whose interval is therefore
    often much narrower than either's own. `baseline` names one of the policies, or is "logged"
    for the logged behavior. The other options are those of `evaluate`. Each interval and each
    certificate holds on its own, and not for whichever policy turns out to look best.

    >>> log = dict(episode=range(200), state=["new"] * 200, action=["mail", "call"] * 100)
    >>> log["reward"] = [0, 1, 1, 1, 0, 0, 0, 1] * 25
    >>> policies = {"mail": {"new": "mail"}, "call": {"new": "call"}}
    >>> jo.compare(log, policies, ends="terminated").difference("call", "mail").value
    0.5
    """
    if not (isinstance(policies, Mapping) and policies and all(type(x) is str for x in policies)):
        raise TypeError("policies must be a dictionary from names to policies, and not empty")
    if baseline not in (*policies, LOGGED):
        raise ValueError(f"baseline is {baseline!r}; expected one of {[*policies, LOGGED]}")
    known = {field.name for field in dataclasses.fields(Options) if field.name != "narrow"}
    if unknown := set(options) - known:
        raise TypeError(f"compare has no option {unknown.pop()!r}")
    given = Options(discount, confidence, reward_range, return_range, **options)
    reports, assessment, certified = _evaluated(log, policies, given, baseline=baseline)

    def difference(name: str, other: str) -> Quantity:
        return Quantity.of(assessment.interval(name, other))

    others = [x for x in policies if x != baseline]
    if baseline == LOGGED and not assessment.behavior_ends:
        others = []
    gains = {name: assessment.question(name, baseline) for name in others}
    return Comparison(
        reports=reports,
        baseline=baseline,
        differences={name: Quantity.of(x.answer()) for name, x in gains.items()},
        weighted_differences={name: _weighted(x) for name, x in gains.items()},
        certified=certified,
        confounded={
            k: ends for k, x in gains.items() if (ends := findings.confounded(assessment, x))
        },
        difference=difference,
        discount=next(iter(reports.values())).discount,
    )


def _weighted(gain: Question) -> dict[str, Quantity]:
    found = findings.weighted(gain, None, findings.WEIGHTED)
    return {
        k: Quantity(x.value, x.stderr, x.interval)
        for k, x in found.items()
        if x.stderr is not None and x.interval
    }


def _evaluated(
    source: Any,
    supplied: Mapping[str, Any],
    options: Options,
    *,
    alone: bool = False,
    baseline: str | None = None,
) -> tuple[dict[str, Report], Judged, dict[str, tuple[float, float]]]:
    """Report on each policy, or with `alone` on the logged behavior, which must be the only one.

    The last result is the certified differences from a baseline.
    """
    options = options.checked()
    if (log := options.with_features(source)) is not None:
        judged = linear.assess(log, {} if alone else supplied, options)
        return {x: linear.report(judged, x) for x in ([LOGGED] if alone else supplied)}, judged, {}
    inputs, settings = options.read(source, list(supplied.values()))
    log, policies = inputs.log, dict(zip(supplied, inputs.policies, strict=True))
    if options.in_order:
        check_order(log)
    tables = {name: policy.probabilities for name, policy in policies.items()}
    following = [name for name, policy in policies.items() if policy.follows]
    assessment = assess(log, tables, settings, options, following=following)
    certificates = {
        LOGGED if alone else name: _certified(log, policy, settings, options)
        for name, policy in policies.items()
    }
    reports = findings.reports(assessment, certificates)
    for name, report in reports.items():  # Only a user's policy can have a misspelled label.
        slips = notes.on_labels(assessment, assessment.fit(name))
        reports[name] = dataclasses.replace(report, notes=(*slips, *report.notes))
    proved = {name: x for name, x in policies.items() if baseline and reports[name].certified}
    less, differences = proved.get(baseline or LOGGED, LOGGED), {}
    for name in [x for x in proved if x != baseline and baseline in (*proved, LOGGED)]:
        found = _certified(log, proved[name], settings, options, less)
        reports[name] = dataclasses.replace(reports[name], notes=reports[name].notes + found.notes)
        if found.interval:
            differences[name] = found.interval
    return reports, assessment, differences


def _certified(
    log: Log, policy: Policy, settings: Settings, options: Options, less: Policy | str | None = None
) -> Certificate:
    if policy.share == 0:
        check_ranges(log.episodes, settings, log.name_step)
        asked = settings.reward_range is not None or settings.return_range is not None
        return Certificate(None, (_AS_LOGGED,) * asked, {})
    other = less if isinstance(less, Policy) else None
    return certify(
        log.episodes, log.counts, policy.probabilities, settings,
        num_pairs=max(policy.num_pairs, (other or policy).num_pairs),
        baseline=other.probabilities if other else less, confidence=options.confidence,
        independent=options.independent, in_order=options.in_order, seed=options.seed,
        place=log.name_step,
    )  # fmt: skip
