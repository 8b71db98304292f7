"""Plans what data to collect next."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxoff.data import checks
from jaxoff.data.checks import uniform
from jaxoff.data.mdp import MDP, check_model
from jaxoff.logs import narrowing
from jaxoff.logs.labelled import Slots, labelled_policy, largest_pairs
from jaxoff.logs.roles import Columns
from jaxoff.logs.rows import Ends, Missing
from jaxoff.logs.rules import Shift
from jaxoff.planning.forecast import MAX_EPISODES
from jaxoff.planning.search import Candidate, Limits, read_limits, search
from jaxoff.planning.variance import INFEASIBLE
from jaxoff.runtime import fetched, workflow_settings
from jaxoff.workflows.plan.notes import notes
from jaxoff.workflows.plan.result import LackingPair, Option, Plan
from jaxoff.workflows.plan.sources import FEW_STEPS, Goal, Source, from_log, from_model
from jaxoff.workflows.shared.options import Options, Range

_TRUST_STEPS = 30


def plan(
    log: Any,
    policy: Any = None,
    discount: float | None = None,
    confidence: float = 0.95,
    reward_range: Range = None,
    return_range: Range = None,
    *,
    width: float,
    step_limit: int | None = None,
    exploration: float = 0,
    max_loss: float | None = None,
    behavior: Any = None,
    horizon: int | None = None,
    reward: Any = None,
    initial: Any = None,
    follow_logged: bool = False,
    columns: Columns | None = None,
    ends: Ends = None,
    missing: Missing = "error",
    decimal: str | None = None,
    encoding: str | None = None,
) -> Plan:
    """Find how many more episodes narrow `evaluate`'s interval to `width`, and how to log them.

    With m steps of a pair, it adds x^2 Var(r + discount x v(s')) / m to the variance, for x the
    target's occupancy. The forecast adds the starts, clusters, and `evaluate`'s allowances for
    unseen pairs and rare outcomes. Adam then moves the behavior, through its own occupancy, to
    need the fewest episodes. It takes every action that the target does, and needs no more than
    the target, if that meets `exploration`. From a pilot, all of this holds in the fitted model.

    The options not listed are those that will be passed to `evaluate`.

    Args:
        log: A pilot log, as in `evaluate`, whose data counts. Or an `MDP`, with no data in hand.
        policy: The target, as in `evaluate`, but not a `shift`; for a model, an array.
        discount: As in `evaluate`. A model has its own by default.
        width: The wanted length of the interval, from end to end.
        step_limit: New episodes run until they terminate or have this many steps. By default
            they are cut like the pilot's, and none outlasts its longest. For a model the default
            is the horizon, or where a thousandth of the target's discounted episodes is left.
        exploration: The least probability of every action.
        max_loss: The most discounted return that a new episode may earn less than the target's.
        behavior: The present logging policy, to compare with. A pilot's is estimated by default.

    >>> log = dict(episode=range(200), state=["new"] * 200, action=["mail", "call"] * 100)
    >>> log["reward"] = [0, 1, 1, 1, 0, 0, 0, 1] * 25
    >>> plan = jo.plan(log, {"new": "call"}, width=0.1, ends="terminated")
    >>> plan.behavior, round(plan.episodes, -2), round(plan.options["logged"].episodes, -2)
    ({'new': {'call': 1.0}}, 200, 400)
    """
    if isinstance(log, MDP):
        check_model(log)
        if policy is None or callable(policy) or missing != "error":
            raise TypeError("a model has no rows; give [S, A] probabilities or [S] actions alone")
        discount = float(log.discount) if discount is None else discount
    if any(isinstance(x, Shift) for x in (policy, behavior)):
        raise ValueError(
            "a shift acts partly as logged, which the planned logging would change; give the "
            "whole policy"
        )
    follow_logged = bool(follow_logged) or policy is None
    options = Options(
        discount, confidence, reward_range, return_range,
        horizon=horizon, reward=reward, initial=initial, follow_logged=follow_logged,
        columns=columns, ends=ends, missing=missing, decimal=decimal, encoding=encoding,
        narrow=not np.any(exploration),
    ).checked()  # fmt: skip
    width = float(checks.scalar("width", width, 0, math.inf, "()"))
    goal = Goal(width, checks.limit("step_limit", step_limit), options)
    with workflow_settings():
        start = from_model if isinstance(log, MDP) else from_log
        source = start(log, policy, behavior, goal)
        if _slots(source) is not None and behavior is None:
            # Its estimate would borrow from other states, whose slots hold other actions.
            source = dataclasses.replace(source, logged=None)
        return _planned(source, goal, _limits(source, exploration, max_loss))


def _slots(source: Source) -> Slots:
    return None if source.pilot is None else source.pilot.slots


def _limits(source: Source, exploration: float, max_loss: float | None) -> Limits:
    limits, pinned = read_limits(source.mdp, exploration, max_loss)[0], source.pinned[:, None]
    if (short := source.listed[:, None] & pinned & (source.target < limits.floor)).any():
        raise ValueError(
            f"the policy follows the log in state {source.states[short.any(axis=1).argmax()]!r}, "
            "so exploration there would change it; give the policy that state's actions"
        )
    free = ((source.samples >= FEW_STEPS) | (source.target > 0)) & ~pinned
    # A search would exploit the model's errors, so it keeps near the target where data is thin.
    doubt = (source.target * _TRUST_STEPS / (_TRUST_STEPS + source.samples)).sum(axis=1)
    floor, cover = np.where(pinned, source.target, limits.floor), np.maximum(limits.cover, doubt)
    return Limits(floor, free, cover, limits.max_loss)


def _searched(source: Source, limits: Limits) -> tuple[Candidate, dict[str, Option]]:
    """Return the best behavior, and what it and each of its rivals would need."""
    equal = uniform(source.mdp.available)
    others = [equal, equal if source.logged is None else source.logged]
    rivals = np.where(source.pinned[:, None], source.target, [source.target, *others])
    best, measured, found = fetched(
        search(source.mdp, source.forecast, source.lifetime, limits, rivals)
    )
    checks.require(found, INFEASIBLE)
    target, even, logged = (jax.tree.map(lambda x, i=i: x[i], measured) for i in range(3))
    present = {} if source.logged is None else {"logged": logged}
    candidates = {"planned": best, **present, "uniform": even, "target": target}
    if _slots(source) is not None:  # A state's slots are not all the actions.
        del candidates["uniform"]
    return best, {
        name: _option(source, x, target, searched=x is best) for name, x in candidates.items()
    }


def _planned(source: Source, goal: Goal, limits: Limits) -> Plan:
    best, options = _searched(source, limits)
    if (episodes := options["planned"].episodes) is None:
        raise ValueError(
            f"no number of episodes up to {MAX_EPISODES:.0e} gives width {goal.width:g}. Ask "
            f"for a wider interval or, if the policy needs more than {source.step_limit:,} steps "
            "to reach its pairs, raise step_limit (--step-limit)"
        )
    pilot, table = source.pilot, (best.behavior * source.listed[:, None])[: len(source.states)]
    return Plan(
        episodes=episodes,
        behavior=narrowing.unmerged(table, pilot)
        if pilot
        else labelled_policy(source.states, source.actions, table),
        options=options,
        lacking=_lacking(source, episodes * best.visits) if episodes else (),
        width=goal.width,
        present_width=source.present_width,
        notes=tuple(notes(source, goal, limits, best, options)),
        confidence=goal.options.confidence,
        discount=float(source.mdp.discount),
        step_limit=source.step_limit,
        num_episodes=source.num_episodes,
        table=best.behavior[: len(source.states)],
        slots=_slots(source),
        pilot=pilot and (pilot.whole or pilot),
    )


def _option(source: Source, candidate: Candidate, target: Candidate, *, searched: bool) -> Option:
    lost, fewer = float(target.earned - candidate.earned), target.occupancy - candidate.occupancy
    if searched:  # A gain counts only as far as luck does not explain it.
        lost = max(lost, min(lost - float((fewer * source.luck).sum()), 0))
    loss = lost, source.error(fewer)
    if source.present_width is not None and source.present_width <= source.forecast.wanted:
        return Option(0, 0, *loss)
    if not candidate.log_cost < math.log(MAX_EPISODES):
        return Option(None, None, *loss)
    episodes = max(math.ceil(math.exp(candidate.log_cost)), 1)
    return Option(episodes, round(episodes * float(candidate.visits.sum())), *loss)


def _lacking(source: Source, new: np.ndarray) -> tuple[LackingPair, ...]:
    shares, held = source.forecast.shares(), source.forecast.held
    return tuple(
        LackingPair(*labels, int(held[pair]), round(held[pair] + new[pair]), share)
        for labels, pair, share in largest_pairs(
            source.states, source.actions, shares, _slots(source)
        )
        if share > 1e-9
    )
