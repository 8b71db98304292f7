"""Finds a better policy from a real log, and tests it on episodes that it was not fitted to."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.certificates.contradictions import episodes_in_range
from jaxoff.certificates.question import ask
from jaxoff.data.arrays import divide
from jaxoff.data.tally import recount
from jaxoff.decisions import holdout, propose
from jaxoff.logs import known
from jaxoff.logs.allowed import read_allowed
from jaxoff.logs.assembly import Ends
from jaxoff.logs.log import Log
from jaxoff.logs.reading import read
from jaxoff.workflows.evaluate import findings
from jaxoff.workflows.evaluate.assessment import LOGGED, Assessment, assess
from jaxoff.workflows.evaluate.certify import Certificate, certify, one_path
from jaxoff.workflows.evaluate.driver import Range, name_step, read_settings
from jaxoff.workflows.improve.result import Change, Improvement
from jaxoff.workflows.improve.splitting import split
from jaxoff.workflows.shared.blocks import select
from jaxoff.workflows.shared.padding import grown, padded_counts

NAME = "policy"
_DEPENDENT = (
    "No certified interval: the held-out episodes may depend on those that the policy was fitted "
    "to, as with a logger that adapts or pieces of one long path."
)


def improve(
    log: Any,
    discount: float = 0.95,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    allowed: Any = None,
    initial: Any = None,
    independent: bool = True,
    seed: int = 0,
    columns: Mapping[str, str | Sequence[str] | None] | None = None,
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
        discount: From 0 to 1.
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
    settings = read_settings(discount, confidence, None, reward_range, return_range, seed)
    starts = {} if initial is None else known.read_starts(initial)
    log = read(log, columns=columns, ends=ends, decimal=decimal, encoding=encoding)
    _check_ranges(log, settings)
    halves = split(log.episodes, settings["seed"])
    log, mask = read_allowed(
        log.extended(starts), {} if allowed is None else allowed, decimal=decimal, encoding=encoding
    )
    settings["initial"] = known.place_starts(log, starts) if starts else None
    found = advise(log, *halves, mask, **settings)
    certificate = Certificate(None, (_DEPENDENT,), {})
    if independent and not one_path(log.episodes, independent):
        data, pairs = (found.held.episodes, found.held.counts), int(np.count_nonzero(found.policy))
        certificate = certify(*data, found.policy, num_pairs=max(pairs, 1), **settings)
    return Improvement(
        recommended=found.recommended,
        policy=_labelled(log, found.policy),
        report=findings.reports(found.held, found.assessment, {NAME: certificate})[NAME],
        changes=_changes(log, found),
        caution=found.caution,
        num_fitted=log.episodes.num_episodes - found.held.episodes.num_episodes,
        held_out=found.held,
    )


class Advice(NamedTuple):
    """A proposal in a log's indices, the steps that it was fitted to, and its held-out test."""

    policy: Float[np.ndarray, "S A"]
    caution: float
    visits: Int[np.ndarray, "S A"]
    held: Log
    assessment: Assessment

    @property
    def recommended(self) -> bool:
        """Whether a gain is shown."""
        if not self.assessment.behavior_ends:
            return False
        value = self.assessment.fits[NAME].point.value
        return bool(holdout.shows_gain(self.assessment.interval(NAME, LOGGED), value))


def advise(
    log: Log,
    role: Int[np.ndarray, " N"],
    place: Int[np.ndarray, " N"],
    allowed: Bool[np.ndarray, "S A"],
    *,
    discount: float,
    initial: Float[np.ndarray, " S"] | None = None,
    **settings: Any,
) -> Advice:
    """Fit and test a proposal, given what `split` returns. `settings` are those of `assess`."""
    order = np.argsort(place, kind="stable")
    scored, fitted = np.split(order, [np.count_nonzero(role == holdout.HELD_OUT)])
    fitting, held, fold = _subset(log, fitted, place), _subset(log, scored, place), role[fitted]
    counts, cell = padded_counts(fitting.counts)
    data, size = (fitting.episodes, counts.layout, cell[fitting.cell]), counts.num_states
    first, second = (recount(*data, fold == i) for i in range(2))
    start = None if initial is None else grown(initial, size)
    with jax.enable_x64():
        proposal = propose(first, second, discount, None, start, allowed=grown(allowed, size))
    policy = np.asarray(proposal.policy)[: len(log.states)]

    settings |= {"follow_logged": True, "initial": initial}
    try:
        assessment = assess(held, {NAME: policy}, discount, **settings)
    except ValueError:
        # At discount 1 the held-out model may trap the proposal. Any other error comes again.
        policy = 0 * policy
        assessment = assess(held, {NAME: policy}, discount, **settings)
    return Advice(policy, float(proposal.caution), fitting.counts.visits, held, assessment)


def _subset(log: Log, order: Int[np.ndarray, " M"], place: Int[np.ndarray, " N"]) -> Log:
    """Return a log of these episodes, with its clusters numbered by their places."""
    episodes, _ = select(log.episodes, order)
    if episodes.cluster is not None:
        episodes = dataclasses.replace(episodes, cluster=place[order] - place[order[0]])
    return dataclasses.replace(log, episodes=episodes)


def _check_ranges(log: Log, settings: Mapping[str, Any]) -> None:
    """Refuse data outside a stated range in either half, before any work."""
    ranges = settings["reward_range"], settings["return_range"]
    if ranges[0] is not None or ranges[1] is not None:
        available, discount = log.episodes.available, settings["discount"]
        # Rewards are checked even if they bound no return.
        horizon = 1 if ranges[1] is None and discount == 1 else None
        rest = *ranges, settings["confidence"], horizon
        question = ask(available, np.dtype(float), np.zeros(available.shape), discount, *rest)
        episodes_in_range(log.episodes, question, functools.partial(name_step, log))


def _labelled(log: Log, policy: Float[np.ndarray, "S A"]) -> dict[Any, dict[Any, float]]:
    rows: dict[Any, dict[Any, float]] = {}
    for state, action in np.argwhere(policy > 0).tolist():
        rows.setdefault(log.states[state], {})[log.actions[action]] = float(policy[state, action])
    return rows


def _changes(log: Log, found: Advice) -> tuple[Change, ...]:
    steps = found.visits.sum(axis=1, keepdims=True)
    logged = divide(found.visits, steps)
    more = np.where(found.policy > logged + 1e-9, steps * (found.policy - logged), 0)
    return tuple(
        Change(*labels, float(logged[pair]), float(found.policy[pair]))
        for labels, pair, _ in findings.largest_pairs(log, more)
    )
