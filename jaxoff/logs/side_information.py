"""Reads what a user knows besides the log: rewards, the start, and the allowed actions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.policies import Policy, read_policies, role_columns, role_labels
from jaxoff.logs.reading import read
from jaxoff.logs.sources import is_table, open_table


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
    **reading: Any,
) -> Inputs:
    """Read a log together with its policies, rewards and start, since each may add labels.

    `reading` holds the options of `read`.
    """
    starts = read_starts(initial)
    log, text = read(source, **reading), {x: reading.get(x) for x in ("decimal", "encoding")}
    supplied = [*policies, *[behavior] * (behavior is not None)]
    log, targets = read_policies(log.extended(starts) if starts else log, supplied, **text)
    logger = None if behavior is None else targets.pop()
    if reward is not None:
        log, reward = _with_rewards(log, reward, [x.probabilities for x in targets])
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


def place_starts(log: Log, starts: Mapping[Label, float]) -> Float[np.ndarray, " S"] | None:
    """Return the start distribution, if any, in the indices of a log that has all its states."""
    if not starts:
        return None
    return np.bincount(log.find_states(starts), list(starts.values()), len(log.states))


def _with_rewards(
    log: Log, reward: Any, policies: Sequence[Float[np.ndarray, "S A"]]
) -> tuple[Log, Float[np.ndarray, "S A"]]:
    """Return the log with each step paying its pair's given reward, and the table of them.

    `reward` is `{state: {action: reward}}`, or an array where labels are the integers from 0.
    """
    table, episodes = _table(log, reward), log.episodes
    needed = np.zeros(table.shape, bool)
    needed[episodes.state, episodes.action] = True
    live = np.asarray(needed.any(axis=1))
    live[episodes.next_state[~episodes.terminated & (episodes.next_state >= 0)]] = True
    needed |= live[:, None] & (sum(policies) > 0)
    if (lacking := np.argwhere(needed & np.isnan(table))).size:
        state, action = log.states[lacking[0, 0]], log.actions[lacking[0, 1]]
        raise ValueError(f"reward has no entry for action {action!r} in state {state!r}")
    # Only the pooled estimate of unseen pairs can reach these entries.
    table[np.isnan(table)] = table[needed].mean()
    episodes = dataclasses.replace(episodes, reward=table[episodes.state, episodes.action])
    return dataclasses.replace(log, episodes=episodes), table


def _table(log: Log, reward: Any) -> Float[np.ndarray, "S A"]:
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
            "reward must be {state: {action: reward}} or an [S, A] array; to name the log's "
            "reward column, pass columns={'reward': ...}"
        )
    checks.finite("reward", given)
    table, known = np.full(log.episodes.available.shape, np.nan), (state >= 0) & (action >= 0)
    table[state[known], action[known]] = given.ravel()[known]
    return table


def read_allowed(
    log: Log, allowed: Any, *, decimal: str | None = None, encoding: str | None = None
) -> tuple[Log, Bool[np.ndarray, "S A"]]:
    """Return the log, extended by the labels named, and the mask. Other states allow anything.

    `allowed` is `{state: [action, ...]}`, or a table or file with a row for each allowed pair.
    """
    if is_table(allowed):
        allowed = _from_table(log, allowed, decimal, encoding)
    if not isinstance(allowed, Mapping):
        raise TypeError(
            "allowed must be {state: [action, ...]}, or a table with the columns state and action"
        )
    for state, actions in allowed.items():
        if not isinstance(actions, list | set | frozenset | range | np.ndarray) or not len(actions):
            raise ValueError(
                f"allowed gives state {state!r} {actions!r}; expected a list of actions"
            )
    if not allowed:
        return log, log.episodes.available
    distinct = {state: dict.fromkeys(actions) for state, actions in allowed.items()}
    shares = {state: dict.fromkeys(x, 1 / len(x)) for state, x in distinct.items()}
    log, [listed] = read_policies(log, [shares])
    return log, ((listed.probabilities > 0) | listed.omitted[:, None]) & log.episodes.available


def _from_table(
    log: Log, source: Any, decimal: str | None, encoding: str | None
) -> dict[Label, list[Label]]:
    wanted = ["state", "action", *(name for names in log.columns.values() for name in names)]
    with open_table(source, "allowed", wanted, decimal, encoding) as table:
        if table.is_empty():
            raise ValueError(f"{table.name} has no rows")
        states, actions = (
            role_labels(table, role_columns(table, role, log.columns.get(role, ())), labels)
            for role, labels in (("state", log.states), ("action", log.actions))
        )
    allowed: dict[Label, list[Label]] = {}
    for state, action in zip(states.codes.tolist(), actions.codes.tolist(), strict=True):
        allowed.setdefault(states.labels[state], []).append(actions.labels[action])
    return allowed
