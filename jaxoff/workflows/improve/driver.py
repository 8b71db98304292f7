"""Finds a better policy from a real log, and tests it on episodes that it was not fitted to."""

from typing import Any

import numpy as np

from jaxoff.logs import side_information
from jaxoff.logs.assembly import Ends
from jaxoff.logs.labelled import labelled_policy, largest_pairs
from jaxoff.logs.log import Log
from jaxoff.logs.reading import Columns, read
from jaxoff.logs.side_information import read_allowed
from jaxoff.runtime import divide
from jaxoff.workflows.improve.advice import NAME, Advice, advise
from jaxoff.workflows.improve.result import Change, Improvement
from jaxoff.workflows.improve.splitting import split
from jaxoff.workflows.shared import findings
from jaxoff.workflows.shared.certify import Certificate, certify, check_ranges, one_path
from jaxoff.workflows.shared.settings import Range, read_settings, settled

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
    settings = read_settings(discount, confidence, None, reward_range, return_range, seed)
    starts = side_information.read_starts(initial)
    log = read(log, columns=columns, ends=ends, decimal=decimal, encoding=encoding)
    settings["discount"] = settled(settings["discount"], log.episodes)
    check_ranges(log.episodes, settings["discount"], reward_range, return_range, log.name_step)
    halves = split(log.episodes, settings["seed"])
    log, mask = read_allowed(
        log.extended(starts), {} if allowed is None else allowed, decimal=decimal, encoding=encoding
    )
    settings["initial"] = side_information.place_starts(log, starts)
    found = advise(log, *halves, mask, **settings)
    certificate = Certificate(None, (_DEPENDENT,), {})
    if independent and not one_path(log.episodes, independent):
        data, pairs = (found.held.episodes, found.held.counts), int(np.count_nonzero(found.policy))
        certificate = certify(*data, found.policy, num_pairs=max(pairs, 1), **settings)
    return Improvement(
        recommended=found.recommended,
        policy=labelled_policy(log.states, log.actions, found.policy),
        report=findings.reports(found.held, found.assessment, {NAME: certificate})[NAME],
        changes=_changes(log, found),
        caution=found.caution,
        num_fitted=log.episodes.num_episodes - found.held.episodes.num_episodes,
        held_out=found.held,
        discount=settings["discount"],
    )


def _changes(log: Log, found: Advice) -> tuple[Change, ...]:
    steps = found.visits.sum(axis=1, keepdims=True)
    logged = divide(found.visits, steps)
    more = np.where(found.policy > logged + 1e-9, steps * (found.policy - logged), 0)
    return tuple(
        Change(*labels, float(logged[pair]), float(found.policy[pair]))
        for labels, pair, _ in largest_pairs(log.states, log.actions, more)
    )
