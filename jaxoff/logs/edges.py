"""Reads a model from a table with one row for each outcome."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from jaxoff.data.layout import MAX_CELLS
from jaxoff.data.mdp import MDP
from jaxoff.logs.labels import Label, match
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.sources import check_rows, check_source, open_table
from jaxoff.logs.tables.table import Table
from jaxoff.runtime import ArrayLike

# Each role's usual names. The second ones are those of CRAAM and MDPs.jl.
_NAMES = {
    "state": ("state", "idstatefrom"),
    "action": ("action", "idaction"),
    "next_state": ("next_state", "idstateto"),
    "probability": ("probability",),
    "reward": ("reward",),
    "terminated": ("terminated",),
}


def read_model(
    source: Any,
    discount: ArrayLike,
    initial: ArrayLike = 0,
    *,
    columns: Mapping[str, str] | None = None,
    states: Sequence[Label] | None = None,
    actions: Sequence[Label] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
) -> MDP:
    """Read a model from a table of edges, whose rows are the entries of `MDP.from_edges`.

    The columns are `state`, `action`, `next_state`, `probability`, `reward` and, optionally,
    `terminated`. The first three may also be `idstatefrom`, `idaction` and `idstateto`. Without
    `terminated`, an episode ends on entering a state that has no row.

    Args:
        source: A file, a data frame or a dict of columns, as `jo.logs.read` takes.
        discount: From 0 to 1.
        initial: [S] start probabilities, or the index of a state.
        columns: The table's own name for any of the six columns.
        states: The states' labels in order, unless the table holds indices from 0.
        actions: The same for the actions.
        decimal: The decimal mark, where a text file leaves it in doubt.
        encoding: A text file's encoding, if it is not UTF-8.

    >>> table = dict(state=["on", "on"], action=[0, 0], next_state=["on", "off"])
    >>> table |= dict(probability=[0.5, 0.5], reward=[1, 1])
    >>> print(jo.value(jo.read_model(table, 1, states=["on", "off"]), [0, 0]))
    2.0
    """
    check_source(source)
    if unknown := set(columns or {}) - set(_NAMES):
        raise ValueError(
            f"columns has the key {unknown.pop()!r}; the roles are {', '.join(_NAMES)}"
        )
    names = _NAMES | {role: (name,) for role, name in (columns or {}).items()}
    wanted = [name for group in names.values() for name in group]
    with open_table(source, "the table of edges", wanted, decimal, encoding) as table:
        found = _locate(table, names, optional="terminated" not in (columns or {}))
        state, next_state = (_indices(found[x], states, "states") for x in ("state", "next_state"))
        action = _indices(found["action"], actions, "actions")
        probability, reward = found["probability"].numbers(), found["reward"].numbers()
        found["probability"].refuse((probability < 0) | (probability > 1.001), "is no probability")
        ends = ~np.isin(next_state, state)
        if "terminated" in found:
            found["terminated"].refuse((flags := found["terminated"].flags()) < 0)
            message = "has no row of its own, but this row does not terminate"
            found["next_state"].refuse(ends & (flags == 0) & (probability > 0), message)
            ends = flags > 0
    sizes: Any = {"num_states": states, "num_actions": actions}
    sizes = {name: len(labels) for name, labels in sizes.items() if labels is not None}
    try:
        mdp = MDP.from_edges(
            state, action, next_state, probability, reward, discount, initial, ends, **sizes
        )
    except ValueError as error:
        raise ValueError(f"{table.name}: {error}") from None
    if len(absent := np.setdiff1d(np.flatnonzero(mdp.initial), np.append(state, next_state))):
        raise ValueError(
            f"episodes start in state {absent[0]}, which {table.name} lacks; pass initial"
        )
    return mdp


def _locate(table: Table, names: Mapping[str, Sequence[str]], optional: bool) -> dict[str, Column]:
    found = {}
    for role, group in names.items():
        places = [place for name in group if (place := table.find(name)) is not None]
        if places:
            found[role] = Column(table, places[0])
        elif role != "terminated" or not optional:
            raise ValueError(f"{table.lacks(*group)}. Give its name with columns={{{role!r}: ...}}")
    check_rows(table, found["state"].index)
    return found


def _indices(column: Column, known: Sequence[Label] | None, kind: str) -> Int[np.ndarray, " E"]:
    if known is not None:
        if (match(known, known) != np.arange(len(known))).any():
            raise ValueError(f"{kind} lists a label twice")
        codes, labels = column.labels()
        index = match(known, labels)[codes]
        column.refuse(index < 0, f"is not among the {kind}")
        return index
    message = f"is not an index from 0; list the labels in order with {kind}=[...]"
    if not column.holds_numbers():
        column.refuse(np.ones(1, bool), message)
    index = column.numbers()
    column.refuse((index < 0) | (index % 1 != 0) | (index > MAX_CELLS), message)
    return index.astype(np.int64)
