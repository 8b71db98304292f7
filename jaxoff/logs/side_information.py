"""Reads what a user knows besides the log: rewards, the start, and the allowed actions."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.logs import narrowing
from jaxoff.logs.labelled import action_label
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.policies import Policy, check_form, from_source, placed, read_policies, resolved
from jaxoff.logs.reading import read_log
from jaxoff.logs.rules import Rows, parts_of
from jaxoff.logs.tables.sources import is_table


class Inputs(NamedTuple):
    """A log, with the policies, rewards and start distribution converted to its indices."""

    log: Log
    policies: list[Policy]
    behavior: Policy | None
    reward: Float[np.ndarray, "S A"] | None
    initial: Float[np.ndarray, " S"] | None


def read_inputs(
    source: Any,
    policies: Sequence[Any],
    reward: Any,
    initial: Any,
    behavior: Any = None,
    narrow: bool = False,
    **reading: Any,
) -> Inputs:
    """Read a log together with its policies, rewards and start, since each may add labels.

    `reading` holds the options of `read`. With `narrow`, a large log's states number their own
    actions.
    """
    starts, text = read_starts(initial), {x: reading.get(x) for x in ("decimal", "encoding")}
    log = read_log(source, ["state", *["reward"] * (reward is None)], **reading)
    supplied = [*policies, *[behavior] * (behavior is not None)]
    log, targets = read_policies(with_starts(log, starts), supplied, **text)
    if narrow:  # A given reward belongs to a single action.
        log, targets = narrowing.narrowed(log, targets, merge=reward is None)
    else:
        narrowing.check_size(log, targets)
    logger = None if behavior is None else targets.pop()
    if reward is not None:
        log, reward = _with_rewards(log, reward, targets)
    return Inputs(log, targets, logger, reward, place_starts(log, starts))


def read_starts(initial: Any) -> dict[Label, float]:
    """Read a state, `{state: probability}`, or probabilities of the states 0, 1, and so on."""
    if initial is None:
        return {}
    if isinstance(initial, Mapping):
        labels, law = list(initial), list(initial.values())
    elif isinstance(initial, tuple) or np.ndim(initial) == 0:
        labels, law = [initial], [1.0]
    else:
        labels, law = list(range(len(initial))), initial
    checked = checks.numeric("initial", law, (len(labels),))
    checked, _ = checks.distributions("initial", checked, np.dtype(np.float64))
    return {label: p for label, p in zip(labels, checked.tolist(), strict=True) if p > 0}


def with_starts(log: Log, starts: Mapping[Label, float]) -> Log:
    """Return the log with the states that `read_starts` found."""
    check_form(log, "initial", "state", list(starts))
    return log.extended(starts) if starts else log


def place_starts(log: Log, starts: Mapping[Label, float]) -> Float[np.ndarray, " S"] | None:
    """Return the start distribution, if any, in the indices of a log that has all its states."""
    if starts:
        return np.bincount(log.find_states(starts), list(starts.values()), len(log.states))
    if log.episodes.initial_state.max() < 0:
        raise ValueError(
            "no episode of the log shows its start, as in a table of single transitions whose next "
            "state is not always the next row's. Say where episodes start, as in "
            f"initial={log.states[log.episodes.state[0]]!r} (--initial); or if a column holds "
            "episode ids, name it with columns={'episode': ...}"
        )
    return None


def _with_rewards(
    log: Log, reward: Any, policies: Sequence[Policy]
) -> tuple[Log, Float[np.ndarray, "S A"]]:
    """Return the log with each step paying its pair's given reward, and the table of them."""
    episodes = log.episodes
    table = _computed(log, reward) if callable(reward) else _table(log, reward)
    needed = np.zeros(table.shape, bool)
    needed[episodes.state, episodes.action] = True
    live = np.asarray(needed.any(axis=1))
    live[episodes.next_state[~episodes.terminated & (episodes.next_state >= 0)]] = True
    for policy in policies:
        needed[policy.state, policy.action] |= live[policy.state]
    if (lacking := np.argwhere(needed & np.isnan(table))).size:
        state, action = log.states[lacking[0, 0]], action_label(log.actions, log.slots, *lacking[0])
        raise ValueError(f"reward has no entry for action {action!r} in state {state!r}")
    # Only the pooled estimate of unseen pairs can reach these entries.
    table[np.isnan(table)] = table[needed].mean()
    episodes = dataclasses.replace(episodes, reward=table[episodes.state, episodes.action])
    return dataclasses.replace(log, episodes=episodes), table


def _computed(log: Log, reward: Callable[[Rows], Any]) -> Float[np.ndarray, "S A"]:
    """Ask a function of the state's and the action's columns for each pair's reward."""
    if log.origin is not None and log.origin.measured:
        raise ValueError(
            "reward cannot be a function of a binned state; to compute it from each row's own "
            "values, pass the function as columns={'reward': ...}"
        )
    live, table = np.flatnonzero(log.live), np.full(log.episodes.available.shape, np.nan)
    state, slot = np.indices((len(live), table.shape[1])).reshape(2, -1)
    action = slot if log.slots is None else log.slots[live[state], slot]
    states = parts_of(log, "state", [log.states[s] for s in live])
    rows = Rows({name: x[state] for name, x in states.items()})
    rows.update({name: x[action] for name, x in parts_of(log, "action", log.actions).items()})
    given = checks.numeric("reward", reward(rows), (), state.shape)
    checks.finite("reward", given)
    table[live[state], slot] = given
    return table


def _table(log: Log, reward: Any) -> Float[np.ndarray, "S A"]:
    """Read `{state: {action: reward}}`, or an array where labels are the integers from 0."""
    if isinstance(reward, Mapping) and all(isinstance(x, Mapping) for x in reward.values()):
        state = np.repeat(log.find_states(reward), [len(row) for row in reward.values()])
        action = log.find_actions(label for row in reward.values() for label in row)
        given = checks.numeric("reward", [x for row in reward.values() for x in row.values()])
    elif not isinstance(reward, Mapping) and np.ndim(reward) == 2:
        given = checks.numeric("reward", reward)
        rows, columns = log.find_states(range(len(given))), log.find_actions(range(given.shape[1]))
        state, action = (x.ravel() for x in np.meshgrid(rows, columns, indexing="ij"))
    else:
        raise ValueError(
            "reward must be {state: {action: reward}}, an [S, A] array or a function; to name the "
            "log's reward column, pass columns={'reward': ...}"
        )
    checks.finite("reward", given)
    action = narrowing.find_slots(log, state, action)
    table, known = np.full(log.episodes.available.shape, np.nan), (state >= 0) & (action >= 0)
    table[state[known], action[known]] = given.ravel()[known]
    return table


def list_allowed(
    log: Log, allowed: Any, *, decimal: str | None = None, encoding: str | None = None
) -> tuple[Log, Policy]:
    """Return the log, extended by the labels named, and equal shares of the allowed actions.

    `allowed` is None, `{state: [action, ...]}`, or a table or file with a row for each allowed
    pair. A state that is left out allows anything.
    """
    if is_table(allowed):
        log, [entries] = resolved(log, [from_source(log, allowed, "allowed", decimal, encoding)])
        return log, placed(log, entries)
    if not isinstance(allowed := {} if allowed is None else allowed, Mapping):
        raise TypeError(
            "allowed must be {state: [action, ...]}, or a table with the columns state and action"
        )
    for state, actions in allowed.items():
        if not isinstance(actions, list | set | frozenset | range | np.ndarray) or not len(actions):
            raise ValueError(
                f"allowed gives state {state!r} {actions!r}; expected a list of actions"
            )
    distinct = {state: dict.fromkeys(actions) for state, actions in allowed.items()}
    shares = {state: dict.fromkeys(x, 1 / len(x)) for state, x in distinct.items()}
    log, [listed] = read_policies(log, [shares or None])
    return log, listed


def allowed_mask(log: Log, listed: Policy) -> Bool[np.ndarray, "S A"]:
    """Mark the allowed pairs, given what `list_allowed` returns."""
    return ((listed.probabilities > 0) | listed.omitted[:, None]) & log.episodes.available
