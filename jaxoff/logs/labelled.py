"""Converts arrays over a log's (state, action) indices back into its labels."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from jaxoff.logs.labels import Label
from jaxoff.logs.parts import parse
from jaxoff.logs.tables.table import folded

Slots: TypeAlias = Int[np.ndarray, "_S _K"] | None
OTHERS = "(other actions)"


def action_label(actions: Sequence[Label], slots: Slots, state: int, action: int) -> Label:
    """Return the label of a pair's action, in a log whose states may have their own `slots`."""
    index = action if slots is None else slots[state, action]
    return actions[index] if index >= 0 else OTHERS


def labelled_policy(
    states: Sequence[Label],
    actions: Sequence[Label],
    policy: Float[np.ndarray, "S A"],
    slots: Slots = None,
) -> dict[Label, dict[Label, float]]:
    """Return `{state: {action: probability}}`, without the zeros."""
    rows: dict[Label, dict[Label, float]] = {}
    for state, action in np.argwhere(policy > 0).tolist():
        label = action_label(actions, slots, state, action)
        rows.setdefault(states[state], {})[label] = float(policy[state, action])
    return rows


def policy_rows(
    policy: Mapping[Label, Mapping[Label, float]],
    columns: Mapping[str, Sequence[str]],
    discount: float,
) -> list[dict[str, Any]]:
    """Return a policy as records, with the log's own `columns` for labels of several parts."""

    def cells(role: str, label: Label) -> dict[str, Any]:
        # A heading must not start a spreadsheet formula; columns are matched without punctuation.
        names = [x.lstrip("=+-@ \t\r") for x in columns.get(role, ())]
        if len(names) > 1:
            return dict(zip(names, label, strict=True))
        built = role == "state" and names and parse(names[0]).column != names[0]
        return {names[0] if built else role: label}

    # A part of a label may itself be a discount, as on a price, and the reader finds it by name.
    taken = {folded(name) for names in columns.values() if len(names) > 1 for name in names}
    heading = "discount"
    while folded(heading) in taken:
        heading += "_factor"
    return [
        {**cells("state", state), **cells("action", action), "probability": p, heading: discount}
        for state, row in policy.items()
        for action, p in row.items()
    ]


def largest_pairs(
    states: Sequence[Label],
    actions: Sequence[Label],
    x: Float[np.ndarray, "S A"],
    slots: Slots = None,
) -> Iterator[tuple[tuple[Label, Label], tuple[int, int], float]]:
    """Yield the labels, indices and entries of the ten pairs with the largest positive entries."""
    positive = np.flatnonzero(x > 0)
    for pair in positive[np.argsort(-x.ravel()[positive], kind="stable")[:10]]:
        state, action = divmod(int(pair), x.shape[1])
        labels = states[state], action_label(actions, slots, state, action)
        yield labels, (state, action), float(x[state, action])
