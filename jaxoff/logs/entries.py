"""Lists the states, actions and probabilities of a policy that is written out."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxoff.data import checks
from jaxoff.logs.labels import Coded, Label, combine, encode, from_list, loosely, match, plain
from jaxoff.logs.log import Log
from jaxoff.logs.parts import parse
from jaxoff.logs.tables.column import Column
from jaxoff.logs.tables.sources import check_rows
from jaxoff.logs.tables.table import Table, folded

ROUNDING = 1e-3  # Typed probabilities such as three times 0.3333 must be accepted.
MAX_ENTRIES = 10_000_000
_NO_STATE = re.compile(r"|probability|discount(factor)*")


class Entries(NamedTuple):
    """A policy's entries in its own labels, and what errors call it."""

    name: str
    state: Coded
    action: Coded
    probability: Float[np.ndarray, " E"]


def from_mapping(items: Iterable[tuple[Label, Any]]) -> Entries:
    """Read `{state: action}` or `{state: {action: probability}}`."""
    states, actions, probabilities = [], [], []
    for state, choice in items:
        for action, p in choice.items() if hasattr(choice, "keys") else [(choice, 1.0)]:
            if action is None or plain(action) != plain(action):
                raise ValueError(f"the policy's action in state {state!r} is missing")
            if isinstance(action, list | np.ndarray) and np.asarray(action).dtype.kind == "f":
                raise ValueError(
                    f"the policy gives state {state!r} a list; write {{action: probability}}, or "
                    "a tuple for an action of several columns"
                )
            if isinstance(p, str) or np.ndim(p) or not hasattr(p, "__float__"):
                raise ValueError(f"the policy's probability in state {state!r} is {p!r}")
            states.append(state)
            actions.append(action)
            probabilities.append(float(p))
    return Entries("the policy", from_list(states), from_list(actions), np.array(probabilities))


def headings(log: Log) -> list[str]:
    """Return the names by which the header of a policy for this log is recognised."""
    own = (name for names in log.columns.values() for name in names)
    return ["state", "action", "probability", *own, *log.names("state")]


def from_table(
    table: Table, log: Log, *, listing: bool = False
) -> tuple[Entries, list[int] | None]:
    """Read a table, and say which parts of the state it has, unless it has all.

    A `listing` of allowed actions has no probabilities, and gives equal shares.
    """
    action = _action_columns(table, log)
    state, parts = _state_columns(table, log, action)
    check_rows(table, action[0])
    actions = _labels(table, action, log.actions)
    states = Coded(0 * actions.codes, [()])
    if state:
        states = _labels(table, state, log.states)
    column = None if listing else table.find("probability")
    keys, probability = states.codes.astype(np.int64), np.ones(len(states.codes))
    problem = "the state is repeated; for several actions, add the column 'probability'"
    if column is not None or listing:
        keys, problem = (
            keys * len(actions.labels) + actions.codes,
            "this state and action are repeated",
        )
    repeated = np.ones(len(keys), bool)
    repeated[np.unique(keys, return_index=True)[1]] = False
    if listing:
        probability = ~repeated / np.bincount(states.codes, ~repeated)[states.codes]
    elif repeated.any():
        raise table.error(state, int(repeated.argmax()), problem)
    elif column is not None:
        probability = (values := Column(table, column)).numbers()
        values.refuse((probability < 0) | (probability > 1 + ROUNDING), "is no probability")
    return Entries(table.name, states, actions, probability), parts


def _action_columns(table: Table, log: Log) -> list[int]:
    own = list(log.columns.get("action", ()))
    for names in [own, ["action"]] if len(own) > 1 else [["action"], own]:
        places = [place for name in names if (place := table.find(name)) is not None]
        if names and len(places) == len(names):
            return places
    raise ValueError(
        f"{table.lacks(*dict.fromkeys(['action', *own]))}. A policy has the columns state, action "
        "and optionally probability"
    )


def _state_columns(table: Table, log: Log, action: list[int]) -> tuple[list[int], list[int] | None]:
    """Find the state under its usual name, or its parts under the names that the log has."""
    own, whole = log.columns.get("state", ()), table.find("state")
    places = {}
    for part, names in enumerate(zip(own, log.names("state"), strict=True)):
        if found := [x for x in map(table.find, names) if x is not None and x not in action]:
            places[part] = found[0]
    if whole is not None and (len(own) < 2 or not places):
        return [whole], None
    if places and len(places) == len(own):
        return list(places.values()), None
    # A misnamed column must not turn the policy into one that ignores it.
    for column in state_headings(table, [*action, *places.values()]):
        if parse(column).column != column:
            headings = state_headings(table, action)
            raise ValueError(
                f"{table.name} was made for another state than the log's, {list(own)}. Read the "
                f"log with columns={{'state': {headings}}} (--columns 'state={','.join(headings)}')"
            )
        lacking = [name for part, name in enumerate(own) if part not in places] or ["state"]
        raise ValueError(
            f"{table.lacks(*lacking)}. If {column!r} is a part of the state, give it the log's "
            "name; otherwise remove it, and the policy holds whatever the missing parts are"
        )
    return list(places.values()), list(places)


def state_headings(table: Table, taken: Sequence[int]) -> list[str]:
    """Return the columns of a policy that could describe the state."""
    # A saved policy's own discount comes last, after the probability.
    last = table.find("probability") or 0
    return [
        name for i, name in enumerate(table.header)
        if i not in taken and folded(name) and (i < last or not _NO_STATE.fullmatch(folded(name)))
    ]  # fmt: skip


def _labels(table: Table, columns: Sequence[int], known: Sequence[Label]) -> Coded:
    """Read labels, removing the apostrophe that stops a spreadsheet reading one as a formula."""
    logged = {x for label in known for x in (label if isinstance(label, tuple) else [label])}

    def bare(x: Label) -> Label:
        guarded = isinstance(x, str) and x.startswith(("'=", "'+", "'-", "'@"))
        return x[1:] if guarded and x not in logged else x

    parts = [Column(table, i).labels() for i in columns]
    untyped = [i in table.untyped for i in columns]
    return combine([
        Coded(x.codes, list(map(bare, x.labels))) if text else x
        for x, text in zip(parts, untyped, strict=True)
    ])  # fmt: skip


def spread(log: Log, entries: Entries, parts: Sequence[int]) -> Entries:
    """Give each state of the log the entries that match it in these parts."""
    live = [log.states[s] for s in np.flatnonzero(log.live)]
    keys = from_list([x[parts[0]] if len(parts) == 1 else tuple(x[i] for i in parts) for x in live])
    check_spelling(entries.name, "state", keys.labels, entries.state.labels)
    key = match(entries.state.labels, keys.labels)[keys.codes]
    if (key < 0).all():
        raise ValueError(
            f"{entries.name} matches no state: it has {entries.state.labels[0]!r}, where the log "
            f"has {keys.labels[0]!r}"
        )
    sizes = np.append(np.bincount(entries.state.codes), 0)
    check_size(entries.name, int(sizes[key].sum()))
    state = np.arange(len(live)).repeat(sizes[key])
    within = np.arange(len(state)) - (sizes[key].cumsum() - sizes[key])[state]
    rows = np.argsort(entries.state.codes, kind="stable")[
        (sizes.cumsum() - sizes)[key][state] + within
    ]
    actions = Coded(entries.action.codes[rows], entries.action.labels)
    return Entries(entries.name, Coded(state, live), actions, entries.probability[rows])


def check_size(name: str, size: int) -> None:
    """Refuse a policy that would be too large to write out."""
    if size > MAX_ENTRIES:
        raise ValueError(
            f"{name} gives a probability to {size:,} pairs, and the limit is {MAX_ENTRIES:,}"
        )


def from_array(log: Log, policy: np.ndarray) -> Entries:
    """Read [S] actions or [S, A] probabilities."""
    if policy.ndim not in (1, 2):
        raise ValueError(f"policy has shape {policy.shape}; expected [S] or [S, A]")
    _check_indices(log, policy)
    states = range(len(policy))
    if policy.ndim == 1:
        actions = checks.integers("policy", policy)
        checks.require(actions >= 0, "policy[{at}] is {value}; expected an action from 0", actions)
        every = Coded(np.arange(len(policy)), states)
        return Entries("the policy", every, encode(actions), np.ones(len(policy)))
    state, action = np.nonzero(policy)
    coded = Coded(state, states), Coded(action, range(policy.shape[1]))
    return Entries("the policy", *coded, policy[state, action].astype(np.float64))


def _check_indices(log: Log, policy: np.ndarray) -> None:
    """Require an entry of the array for every action, and for every state that shows a step."""
    for axis, (kind, labels) in enumerate([("state", log.states), ("action", log.actions)]):
        size = policy.shape[axis] if axis < policy.ndim else np.inf
        text = (str(int(x) if isinstance(x, bool) else x) for x in labels)
        outside = np.array(
            [not (x.isdecimal() and x == str(int(x)) and int(x) < size) for x in text]
        )
        if outside.any() and kind == "state":
            outside &= np.bincount(log.episodes.state, minlength=len(labels)) > 0
        if outside.any():
            raise ValueError(
                f"the policy, an array of shape {policy.shape}, has no place for the log's {kind} "
                f"{labels[outside.argmax()]!r}. An array serves where labels are the integers "
                "from 0; otherwise pass a dict, a table or a function, or for an array over the "
                "log's rows, jo.logs.per_row"
            )


def check_spelling(name: str, kind: str, known: Sequence[Label], labels: Sequence[Label]) -> None:
    """Refuse a likely typo, which would otherwise count as an untried action or omitted state."""
    new = [x for x, at in zip(labels, match(known, labels), strict=True) if at < 0]
    # A policy that names both spellings of a state means two states.
    rivals = set(known).difference(labels if kind == "state" else ()) if new else ()
    words = {loosely(x): x for x in rivals if isinstance(x, str)}
    for label in new:
        if len(word := loosely(label)) > 2 and word in words:
            raise ValueError(
                f"{name} has the {kind} {label!r} where the log has {words[word]!r}; "
                "write them alike, or tell them apart by more than case and spacing"
            )
