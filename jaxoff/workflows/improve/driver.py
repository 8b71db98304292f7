"""Finds a better policy from a real log, and tests it on episodes that it was not fitted to."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.blocks import select
from jaxoff.data.digests import fingerprint
from jaxoff.data.episodes import Episodes, cluster_of
from jaxoff.decisions.advice import HELD_OUT, Advice, advise, roles
from jaxoff.intervals.problem import Settings
from jaxoff.logs import side_information
from jaxoff.logs.assembly import Ends
from jaxoff.logs.labelled import labelled_policy, largest_pairs
from jaxoff.logs.log import Log
from jaxoff.logs.reading import Columns, read
from jaxoff.runtime import divide, workflow_settings
from jaxoff.workflows.improve.result import Change, Improvement
from jaxoff.workflows.shared import findings
from jaxoff.workflows.shared.assessment import LOGGED, Assessment, tallied
from jaxoff.workflows.shared.certify import Certificate, certify, check_ranges, one_path
from jaxoff.workflows.shared.options import Options, Range, settled

NAME = "policy"
_DEPENDENT = (
    "No certified interval: the held-out episodes may depend on those that the policy was fitted "
    "to, as with a logger that adapts or pieces of one long path."
)


def improve(
    log: Any,
    discount: float | None = None,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    allowed: Any = None,
    initial: Any = None,
    independent: bool = True,
    seed: int = 0,
    columns: Columns | None = None,
    ends: Ends = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> Improvement:
    """Propose a policy from half of a log, and recommend it if the other half shows a gain.

    The proposal is that of `jo.decisions.propose`, and the report that of `jo.evaluate` on the
    held-out episodes or clusters. It is recommended if the whole interval of its gain over the
    logged behavior lies above 0, so a policy that is no better passes with a chance of about
    (1 - confidence) / 2 at most. It assumes what `jo.evaluate` does.

    Args:
        log: A CSV or Parquet file, a table, or what an adapter returns; see `jo.logs.read`.
        discount: From 0 to 1, where 1 gives the plain total. It may be left out only if every
            episode is a single terminated step. That is a one-step problem, with discount 0.
        confidence: The level of each interval.
        reward_range: Bounds on a step's reward, as in `jo.evaluate`, for a certified interval.
        return_range: Bounds on the discounted return from any step on, likewise.
        allowed: `{state: [action, ...]}`, or a table or file of states and actions. In those
            states the policy takes only these, and one that was never logged only for want of any.
        initial: A start to use instead of the log's: a state, `{state: probability}`, or an array.
        independent: False if the logger adapted to earlier episodes. There is then no certificate.
        seed: Draws the halves. Trying several and keeping the best voids the test.
        columns: The log's own column names, by role.
        ends: "terminated" or "truncated", for episodes whose last row has no flag.
        decimal: The decimal mark of a text file, if it is ambiguous.
        encoding: A text file's encoding, if it is not UTF-8.

    >>> log = dict(episode=np.arange(400) // 4, state=["new"] * 400, action=["mail", "call"] * 200)
    >>> log["reward"] = [0, 1, 1, 1, 0, 1, 0, 1] * 50
    >>> better = jo.improve(log, discount=0.5, ends="truncated")
    >>> better.policy, better.recommended
    ({'new': {'call': 1.0}}, True)
    """
    options = Options(discount, confidence, reward_range, return_range, seed=seed).checked()
    starts = side_information.read_starts(initial)
    log = read(log, columns=columns, ends=ends, decimal=decimal, encoding=encoding)
    settings = options.settings(settled(options.discount, log.episodes), None, None)
    check_ranges(log.episodes, settings, log.name_step)
    halves = split(log.episodes, options.seed)
    log, mask = side_information.read_allowed(
        log.extended(starts), {} if allowed is None else allowed, decimal=decimal, encoding=encoding
    )
    settings = dataclasses.replace(settings, initial=side_information.place_starts(log, starts))
    fitting, advice, tested = advised(log, *halves, mask, settings, options.confidence)
    held, policy = tested.log, advice.target.probabilities[: len(log.states)]
    certificate = Certificate(None, (_DEPENDENT,), {})
    if independent and not one_path(log.episodes, independent):
        certificate = certify(
            held.episodes, held.counts, policy, settings, confidence=options.confidence,
            num_pairs=max(int(np.count_nonzero(policy)), 1), seed=options.seed,
        )  # fmt: skip
    return Improvement(
        recommended=bool(advice.recommended),
        policy=labelled_policy(log.states, log.actions, policy),
        report=findings.reports(tested, {NAME: certificate})[NAME],
        changes=_changes(fitting, policy),
        caution=float(advice.caution),
        num_fitted=fitting.episodes.num_episodes,
        held_out=held,
        discount=settings.discount,
    )


def split(episodes: Episodes, seed: int) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Return each episode's role, and the place of its cluster in a shuffle.

    The shuffle follows the seed and the log's content.
    """
    unit, (order, digest) = cluster_of(episodes), fingerprint(episodes)
    place = np.empty(len(order), np.int32)
    place[order] = np.random.default_rng([seed, *digest.tolist()]).permutation(len(order))
    return roles(len(order))[place][unit], place[unit]


def advised(
    log: Log,
    role: Int[np.ndarray, " N"],
    place: Int[np.ndarray, " N"],
    allowed: Bool[np.ndarray, "S A"],
    settings: Settings,
    confidence: float,
) -> tuple[Log, Advice, Assessment]:
    """Halve a log as `split` says. Return the fitted half, the advice, and its held-out test."""
    order = np.argsort(place, kind="stable")
    scored, fitted = np.split(order, [np.count_nonzero(role == HELD_OUT)])
    fitting, held = _subset(log, fitted, place), _subset(log, scored, place)
    with workflow_settings():
        data = tallied(held, settings)
        advice = advise(
            tallied(fitting, settings), role[fitted], data, settings, confidence, allowed
        )
        tested = Assessment(held, data, (NAME, LOGGED), advice.analysis, confidence)
        tested.check(follow_logged=True)
    return fitting, advice, tested


def _subset(log: Log, order: Int[np.ndarray, " M"], place: Int[np.ndarray, " N"]) -> Log:
    """Return a log of these episodes, with its clusters numbered by their places."""
    episodes, _ = select(log.episodes, order)
    if episodes.cluster is not None:
        episodes = dataclasses.replace(episodes, cluster=place[order] - place[order[0]])
    return dataclasses.replace(log, episodes=episodes)


def _changes(fitting: Log, policy: Float[np.ndarray, "S A"]) -> tuple[Change, ...]:
    steps = fitting.counts.visits.sum(axis=1, keepdims=True)
    logged = divide(fitting.counts.visits, steps)
    more = np.where(policy > logged + 1e-9, steps * (policy - logged), 0)
    return tuple(
        Change(*labels, float(logged[pair]), float(policy[pair]))
        for labels, pair, _ in largest_pairs(fitting.states, fitting.actions, more)
    )
