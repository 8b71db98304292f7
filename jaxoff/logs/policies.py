"""Reads policies in a log's labels."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data import checks
from jaxoff.logs.labels import Coded, Label, combine, encode, loosely, match, plain, spelling
from jaxoff.logs.log import Log
from jaxoff.logs.sources import is_table, open_table
from jaxoff.logs.table import Table
from jaxoff.runtime import divide

_ROUNDING = 1e-3  # Typed probabilities such as three times 0.3333 must be accepted.


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A policy in a log's indices.

    Attributes:
        probabilities: Each action's probability; all 0 in a state that the policy omits.
        omitted: The states of which the policy says nothing.
        num_pairs: The pairs to which it gave mass as supplied, which no log can change.
    """

    probabilities: Float[np.ndarray, "S A"]
    omitted: Bool[np.ndarray, " S"]
    num_pairs: int


class _Entries(NamedTuple):
    name: str
    state: Coded
    action: Coded
    probability: Float[np.ndarray, " E"]


def read_policies(
    log: Log, policies: Iterable[Any], *, decimal: str | None = None, encoding: str | None = None
) -> tuple[Log, list[Policy]]:
    """Return the log, extended by every label that the policies name, and the policies in it.

    Args:
        log: The log.
        policies: Each is `{state: action}`; `{state: {action: probability}}`; a table or file
            with the columns `state`, `action` and optionally `probability`; or, where the labels
            are the integers from 0, [S] actions or [S, A] probabilities.
        decimal: As in `read`.
        encoding: As in `read`.

    >>> table = dict(episode=[1, 2], state=["a", "b"], action=["x", "x"], reward=[0, 1])
    >>> log, [policy] = jo.logs.read_policies(jo.logs.read(table, ends="terminated"), [{"a": "y"}])
    >>> log.actions, policy.probabilities.tolist(), policy.omitted.tolist()
    (('x', 'y'), [[0.0, 1.0], [0.0, 0.0]], [False, True])
    """
    if is_table(policies) or isinstance(policies, Mapping | np.ndarray):
        raise TypeError("expected a list of policies; put a single one in brackets")
    supplied = [_entries(log, policy, decimal, encoding) for policy in policies]
    for entries in supplied:
        _check_widths(log, entries)
        _check_spelling(log, entries)
        log = log.extended(entries.state.labels, entries.action.labels)
    return log, [_placed(log, entries) for entries in supplied]


def _entries(log: Log, policy: Any, decimal: str | None, encoding: str | None) -> _Entries:
    if isinstance(policy, Mapping):
        return _from_mapping(policy.items())
    if hasattr(policy, "iloc") and policy.ndim == 1:  # A pandas Series, labelled by its index.
        return _from_mapping(policy.items())
    if is_table(policy):
        wanted = ["state", "action", "probability", *(x for y in log.columns.values() for x in y)]
        with open_table(policy, "the policy", wanted, decimal, encoding) as table:
            return _from_table(table, log)
    if callable(policy) or hasattr(policy, "policy"):
        hint = "list its action in each state" if callable(policy) else "pass its .policy"
        raise TypeError(
            f"a policy is a dict, a table, a file or an array, got {type(policy).__name__}; {hint}"
        )
    return _from_array(log, checks.numeric("policy", policy))


def _from_mapping(items: Iterable[tuple[Label, Any]]) -> _Entries:
    states, actions, probabilities = [], [], []
    for state, choice in items:
        for action, p in choice.items() if isinstance(choice, Mapping) else [(choice, 1.0)]:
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
    return _Entries("the policy", _coded(states), _coded(actions), np.array(probabilities))


def _coded(labels: Sequence[Label]) -> Coded:
    labels = [plain(label) for label in labels]
    # In Python 1 == 1.0, so a dict that mixes them means one label.
    labels = [int(x) if isinstance(x, float) and x.is_integer() else x for x in labels]
    spelled = [spelling(label) for label in labels]
    first = dict(zip(spelled, labels, strict=True))
    position = {text: index for index, text in enumerate(first)}
    return Coded(np.array([position[text] for text in spelled], np.int32), list(first.values()))


def _from_table(table: Table, log: Log) -> _Entries:
    state, action = (
        role_columns(table, role, log.columns.get(role, ())) for role in ("state", "action")
    )
    if table.is_empty():
        raise ValueError(f"{table.name} has no rows")
    states, actions = role_labels(table, state, log.states), role_labels(table, action, log.actions)
    column, keys = table.find("probability"), states.codes.astype(np.int64)
    if column is None:
        probability = np.ones(len(keys))
        problem = "the state is repeated; for several actions, add the column 'probability'"
    else:
        probability, keys = table.numbers(column), keys * len(actions.labels) + actions.codes
        table.refuse((probability < 0) | (probability > 1 + _ROUNDING), column, "is no probability")
        problem = "this state and action are repeated"
    repeated = np.ones(len(keys), bool)
    repeated[np.unique(keys, return_index=True)[1]] = False
    if repeated.any():
        raise table.error(state, int(repeated.argmax()), problem)
    return _Entries(table.name, states, actions, probability)


def role_columns(table: Table, role: str, own: Sequence[str]) -> list[int]:
    """Find a role's columns under its usual name, or under the names that the log has for it."""
    for names in [own, [role]] if len(own) > 1 else [[role], own]:
        places = [place for name in names if (place := table.find(name)) is not None]
        if names and len(places) == len(names):
            return places
    other = f" (or {', '.join(map(repr, own))})" if own and list(own) != [role] else ""
    raise ValueError(
        f"{table.name} has no column {role!r}{other}; it has "
        f"{', '.join(map(repr, table.header[:30]))}. A policy has the columns state, action and "
        "optionally probability"
    )


def role_labels(table: Table, columns: Sequence[int], known: Sequence[Label]) -> Coded:
    """Read labels, removing the apostrophe that stops a spreadsheet reading one as a formula."""
    parts = [table.labels(column) for column in columns]
    if table.body is not None:
        logged = {x for label in known for x in (label if isinstance(label, tuple) else [label])}

        def bare(x: Label) -> Label:
            guarded = isinstance(x, str) and x.startswith(("'=", "'+", "'-", "'@"))
            return x[1:] if guarded and x not in logged else x

        parts = [Coded(codes, list(map(bare, labels))) for codes, labels in parts]
    return combine(parts)


def _from_array(log: Log, policy: np.ndarray) -> _Entries:
    if policy.ndim not in (1, 2):
        raise ValueError(f"policy has shape {policy.shape}; expected [S] or [S, A]")
    _check_indices(log, policy)
    states = range(len(policy))
    if policy.ndim == 1:
        actions = checks.integers("policy", policy)
        checks.require(actions >= 0, "policy[{at}] is {value}; expected an action from 0", actions)
        every = Coded(np.arange(len(policy)), states)
        return _Entries("the policy", every, encode(actions), np.ones(len(policy)))
    state, action = np.nonzero(policy)
    coded = Coded(state, states), Coded(action, range(policy.shape[1]))
    return _Entries("the policy", *coded, policy[state, action].astype(np.float64))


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
                "from 0; otherwise pass a dict or a table"
            )


def _check_widths(log: Log, entries: _Entries) -> None:
    if not len(entries.probability):
        raise ValueError(f"{entries.name} is empty")
    sides = ("state", log.states, entries.state), ("action", log.actions, entries.action)
    for kind, known, (_, labels) in sides:
        widths = {len(x) if isinstance(x, tuple) else 0 for x in known}
        for label in labels:
            if (len(label) if isinstance(label, tuple) else 0) not in widths:
                raise ValueError(
                    f"{entries.name} has the {kind} {label!r}, but the log's are like {known[0]!r}"
                )


def _check_spelling(log: Log, entries: _Entries) -> None:
    """Refuse a likely typo, which would otherwise count as an untried action or omitted state."""
    sides = ("action", log.actions, entries.action), ("state", log.states, entries.state)
    for kind, known, (_, labels) in sides:
        new = [x for x, at in zip(labels, match(known, labels), strict=True) if at < 0]
        # A policy that names both spellings of a state means two states.
        rivals = set(known).difference(labels if kind == "state" else ()) if new else ()
        words = {loosely(x): x for x in rivals if isinstance(x, str)}
        for label in new:
            if len(word := loosely(label)) > 2 and word in words:
                raise ValueError(
                    f"{entries.name} has the {kind} {label!r} where the log has {words[word]!r}; "
                    "write them alike, or tell them apart by more than case and spacing"
                )


def _placed(log: Log, entries: _Entries) -> Policy:
    name, p = entries.name, entries.probability
    state = log.find_states(entries.state.labels)[entries.state.codes]
    action = log.find_actions(entries.action.labels)[entries.action.codes]
    if (bad := ~(np.isfinite(p) & (p >= 0))).any():
        at = bad.argmax()
        raise ValueError(
            f"{name} gives action {log.actions[action[at]]!r} in state {log.states[state[at]]!r} "
            f"the probability {p[at]}"
        )
    table = np.zeros(log.episodes.available.shape)
    np.add.at(table, (state, action), p)
    total = table.sum(axis=1)
    if (bad := (total > 0) & (abs(total - 1) > 1.0001 * _ROUNDING)).any():
        raise ValueError(
            f"{name}: the probabilities in state {log.states[bad.argmax()]!r} sum to "
            f"{total[bad.argmax()]:.6g}, not 1"
        )
    return Policy(divide(table, total[:, None]), total == 0, int(np.count_nonzero(p)))
