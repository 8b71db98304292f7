"""Reads the actions that a user allows in each state."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.policies import read_policies, role_columns, role_labels
from jaxoff.logs.sources import is_table, open_table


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
