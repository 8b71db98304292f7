"""Finds a better policy from a real log, and tests it on episodes that it was not fitted to."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.digests import fingerprint
from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.decisions.advice import Advice, advise, held_out
from jaxoff.decisions.proposal import Search
from jaxoff.intervals.analysis import analyse
from jaxoff.intervals.problem import Settings
from jaxoff.logs import narrowing, side_information
from jaxoff.logs.labelled import largest_pairs
from jaxoff.logs.log import Log
from jaxoff.logs.policies import check_actions
from jaxoff.logs.reading import read
from jaxoff.logs.roles import Columns
from jaxoff.logs.rows import Ends, Missing
from jaxoff.runtime import divide, workflow_settings
from jaxoff.verdicts.verdict import judge
from jaxoff.workflows.improve.result import Change, Improvement
from jaxoff.workflows.improve.rule import improved
from jaxoff.workflows.shared import findings
from jaxoff.workflows.shared.assessment import (
    LOGGED,
    Assessment,
    check,
    discount_stops,
    has_value,
    tallied,
)
from jaxoff.workflows.shared.certify import (
    Certificate,
    certify,
    check_ranges,
    one_path,
    single_transitions,
)
from jaxoff.workflows.shared.options import Options, Range, settled
from jaxoff.workflows.shared.report import Report

NAME = "policy"
_DEPENDENT = (
    "No certified interval: the held-out episodes may depend on those that the policy was fitted "
    "to, as with a logger that adapts or pieces of one long path."
)
_TRAPPED = (
    "The held-out episodes are too few to show how the policy ends. So this report is of the whole "
    "log, less the optimism that cross-validation measured, and has no certified interval."
)


def improve(
    log: Any,
    discount: float | None = None,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    features: Any = None,
    depth: int = 3,
    horizon: int | None = None,
    deterministic: bool = False,
    confounding: float | None = None,
    allowed: Any = None,
    initial: Any = None,
    independent: bool = True,
    seed: int = 0,
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
) -> Improvement:
    """Propose a policy from a log, and recommend it if cross-validation shows a gain.

    The proposal is that of `jo.decisions.propose`, fitted to four fifths of the episodes or
    clusters. The report is that of `jo.evaluate` on the rest, but its gain is cross-validated on
    the whole log. The policy is recommended if that gain's whole interval lies above 0, so one
    that is no better passes with a chance of about (1 - confidence) / 2. If the log refutes the
    model, the doubly robust estimate or the model with the step in its state must show the gain.

    Args:
        log: A file, a folder, a table, or what an adapter returns; see `jo.logs.read`.
        discount: From 0 to 1, where 1 gives the plain total. It may be left out only if every
            episode is a single terminated step. That is a one-step problem, with discount 0.
        confidence: The level of each interval.
        reward_range: Bounds on a step's reward, as in `jo.evaluate`, for a certified interval.
        return_range: Bounds on the discounted return from any step on, likewise.
        features: As in `jo.evaluate`. The policy is then a `jo.logs.Rule`: a tree on these columns,
            grown on half of the episodes and tested on the other half.
        depth: The most conditions in one case of that rule.
        horizon: Count only this many steps. The policy is still the same at every step.
        deterministic: Propose one action for each state that the log shows.
        confounding: Recommend only a gain that survives this much, as in `jo.evaluate`.
        allowed: `{state: [action, ...]}`, or a table or file of states and actions. In those
            states the policy takes only these, and one that was never logged only for want of any.
        initial: A start to use instead of the log's: a state, `{state: probability}`, or an array.
        independent: False if the logger adapted to earlier episodes. There is then no certificate.
        seed: Draws the splits. Trying several and keeping the best voids the test.
        columns: The log's own column names, by role.
        ends: "terminated" or "truncated", for episodes whose last row has no flag.
        missing: "cut" cuts an episode off at its first missing value or gap, instead of raising.
        decimal: The decimal mark of a text file, if it is ambiguous.
        encoding: A text file's encoding, if it is not UTF-8.

    >>> calls, luck = np.random.default_rng(0).random((2, 400)) < 0.5
    >>> log = dict(episode=np.arange(400) // 4, state=["new"] * 400, reward=1.0 * (calls | luck))
    >>> log["action"] = np.where(calls, "call", "mail")
    >>> better = jo.improve(log, discount=0.5, ends="truncated")
    >>> better.policy, better.recommended
    ({'new': {'call': 1.0}}, True)
    """
    options = Options(
        discount, confidence, reward_range, return_range,
        features=features, horizon=horizon, confounding=confounding, independent=independent,
        seed=seed, columns=columns, ends=ends, missing=missing, decimal=decimal, encoding=encoding,
    ).checked()  # fmt: skip
    starts = side_information.read_starts(initial)
    log = read(log, features=features, **options.reading)
    check_actions(log)
    if features is not None or log.features is not None:
        if allowed is not None:
            raise ValueError("allowed is for a table of states; leave it out, or bin the features")
        options, place = (
            dataclasses.replace(options, initial=initial),
            shuffled(log.episodes, options.seed),
        )
        return improved(log, place, options, depth, deterministic=bool(deterministic))
    settings = options.settings(settled(options.discount, log.episodes), None, None)
    check_ranges(log.episodes, settings, log.name_step)
    place = shuffled(log.episodes, options.seed)
    held = held_out(place)
    log, listed = side_information.list_allowed(
        side_information.with_starts(log, starts), allowed, decimal=decimal, encoding=encoding
    )
    log, [listed] = narrowing.narrowed(log, [listed], merge=not deterministic)
    settings = dataclasses.replace(settings, initial=side_information.place_starts(log, starts))
    search = Search(side_information.allowed_mask(log, listed), deterministic=bool(deterministic))
    advice, whole = advised(log, place, settings, options, search)
    policy, scoring = advice.target.probabilities[: len(log.states)], _subset(log, held, place)
    report = _report(whole, scoring, settings)
    gain = report.certified and _certified(scoring, policy, settings, options, LOGGED).interval
    return Improvement(
        recommended=bool(advice.recommended) and (report.confounded_gain or (1,))[0] > 0,
        policy=narrowing.unmerged(policy, log),
        report=report,
        changes=_changes(log, policy),
        caution=float(search.caution) * (not deterministic),
        num_fitted=int((~held).sum()),
        held_out=scoring.whole or scoring,
        discount=settings.discount,
        certified_gain=gain,
    )


def shuffled(episodes: Episodes, seed: int) -> Int[np.ndarray, " N"]:
    """Return the place of each episode's cluster in a shuffle, which follows the log's content."""
    unit, (order, digest) = cluster_of(episodes), fingerprint(episodes)
    place = np.empty(len(order), np.int32)
    place[order] = np.random.default_rng([seed, *digest.tolist()]).permutation(len(order))
    return place[unit]


def advised(
    log: Log, place: Int[np.ndarray, " N"], settings: Settings, options: Options, search: Search
) -> tuple[Advice, Assessment]:
    """Return the advice, and its assessment on the whole log."""
    with workflow_settings():
        data = tallied(log, settings)
        advice = advise(
            data, place, settings, options.confidence, search, discount_stops=discount_stops(log)
        )
        check(log, [NAME], advice.verdict.analysis, following=[NAME])
    return advice, Assessment(log, data, (NAME, LOGGED), advice.verdict, options)


def _report(whole: Assessment, held: Log, settings: Settings) -> Report:
    """Report on the held-out episodes, with the whole log's checks on the model and its gain."""
    options, targets = whole.options, [x.target for x in whole.analysis.fits]
    with workflow_settings():
        data = tallied(held, settings)
        analysis = analyse(data, targets, settings)
        if not all(map(has_value, analysis.fits)):
            return findings.reports(whole, {NAME: Certificate(None, (_TRAPPED,), {})})[NAME]
        verdict = judge(
            data, analysis, discount_stops=discount_stops(whole.log), tests=whole.verdict.tests
        )
    certificate, policy = (
        Certificate(None, (_DEPENDENT,), {}),
        targets[0].probabilities[: len(held.states)],
    )
    episodes = whole.log.episodes
    if options.independent and not (one_path(episodes, True) or single_transitions(episodes)):
        certificate = _certified(held, policy, settings, options)
    tested = Assessment(held, data, whole.names, verdict, options)
    return findings.reports(tested, {NAME: certificate}, gains=whole)[NAME]


def _certified(
    held: Log, policy: np.ndarray, settings: Settings, options: Options, baseline: str | None = None
) -> Certificate:
    return certify(
        held.episodes, held.counts, policy, settings, confidence=options.confidence,
        num_pairs=max(int(np.count_nonzero(policy)), 1), baseline=baseline, seed=options.seed,
    )  # fmt: skip


def _subset(log: Log, chosen: Bool[np.ndarray, " N"], place: Int[np.ndarray, " N"]) -> Log:
    """Return a log of some episodes in the order of their places, which number its clusters."""
    order = np.flatnonzero(chosen)[np.argsort(place[chosen], kind="stable")]
    log = log.selected(order)
    if log.episodes.cluster is None:
        return log

    def numbered(x: Log) -> Log:
        episodes = dataclasses.replace(x.episodes, cluster=place[order])
        return dataclasses.replace(x, episodes=episodes, whole=x.whole and numbered(x.whole))

    return numbered(log)


def _changes(log: Log, policy: Float[np.ndarray, "S A"]) -> tuple[Change, ...]:
    steps = log.counts.visits.sum(axis=1, keepdims=True)
    logged = divide(log.counts.visits, steps)
    more = np.where(policy > logged + 1e-9, steps * (policy - logged), 0)
    return tuple(
        Change(*labels, float(logged[pair]), float(policy[pair]))
        for labels, pair, _ in largest_pairs(log.states, log.actions, more, log.slots)
    )
