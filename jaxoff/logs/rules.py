"""Policies that are stated by a rule, and not state by state."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxoff.data import checks
from jaxoff.logs.entries import ROUNDING, Entries, check_size
from jaxoff.logs.labels import Coded, Label, combine, encode, from_list, to_array, without
from jaxoff.logs.log import Log, Origin
from jaxoff.logs.states import inside
from jaxoff.logs.tables.column import Column


@dataclasses.dataclass(frozen=True)
class Always:
    """What `always` returns."""

    action: Any

    def __call__(self, rows: Any) -> Any:
        return self.action


@dataclasses.dataclass(frozen=True, eq=False)
class Shift:
    """What `shift` returns."""

    policy: Any
    share: float


@dataclasses.dataclass(frozen=True, eq=False)
class PerRow:
    """What `per_row` returns."""

    probability: Any
    action: Any


def always(action: Any) -> Always:
    """Return the policy that takes one action, or `{action: probability}`, in every state.

    >>> log = dict(state=["a", "b"], action=["mail", "call"], reward=[0, 1])
    >>> log = jo.logs.read(log, ends="terminated")
    >>> jo.logs.read_policies(log, [jo.logs.always("call")])[1][0].probabilities.tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    return Always(action)


def shift(policy: Any, share: float) -> Shift:
    """Return the policy that acts as logged, but leaves a `share` of its decisions to `policy`.

    Each step is drawn on its own. The logged part is an estimate, and intervals allow for that.

    >>> jo.logs.shift(jo.logs.always("call"), 0.2).share
    0.2
    """
    share = float(checks.scalar("share", share, 0, 1))
    return (
        Shift(policy.policy, share * policy.share)
        if isinstance(policy, Shift)
        else Shift(policy, share)
    )


def per_row(probability: Any = None, *, action: Any = None) -> PerRow:
    """Return a policy that is given for each row of the log's source, by columns or by arrays.

    All rows of one state must agree, since a model of states cannot tell them apart.

    Args:
        probability: `{action: its probability}`, or the probability of each row's logged action.
            With the latter, the actions that a state never shows share what is left.
        action: The action that the policy takes, instead.

    >>> table = dict(state=["a", "a"], action=["x", "y"], reward=[0, 1], p=[0.25, 0.75])
    >>> log = jo.logs.read(table, ends="terminated")
    >>> jo.logs.read_policies(log, [jo.logs.per_row("p")])[1][0].probabilities.tolist()
    [[0.25, 0.75]]
    """
    if (probability is None) == (action is None):
        raise TypeError("per_row takes either probability or action")
    return PerRow(probability, action)


class Rows(dict):
    """What a user's function gets: an array for each part of the state."""

    def __missing__(self, name: str) -> Any:
        raise ValueError(
            f"the function asks for {name!r}, but gets only {', '.join(map(repr, self))}. To let "
            "it see another column, add that to the state, with columns={'state': [...]}"
        )


def parts_of(log: Log, role: str, labels: Sequence[Label]) -> Rows:
    """Return an array for each part of these states or actions. A bin gives a number inside it."""
    names = log.names(role) or [role]
    parts = zip(*labels, strict=True) if len(names) > 1 else [labels]
    binned = () if log.origin is None or role != "state" else log.origin.measured
    return Rows({
        name: np.array(list(map(inside, x))) if name in binned else to_array(x)
        for name, x in zip(names, parts, strict=True)
    })  # fmt: skip


def from_rule(log: Log, rule: Callable[[Rows], Any]) -> Entries:
    """Ask a function for its choice in each state, and with bins in each logged step too."""
    state = np.flatnonzero(log.live)
    rows = parts_of(log, "state", [log.states[s] for s in state])
    if log.origin is not None and log.origin.measured and not isinstance(rule, Always):
        stepless = np.flatnonzero(~np.isin(state, log.episodes.state))
        asked = np.append(state.searchsorted(log.episodes.state), stepless)
        state, rows = state[asked], Rows({name: x[asked] for name, x in rows.items()})
        for name, x in log.origin.measured.items():
            rows[name][: len(x)] = x
    advice = "Put the edges of the bins where the policy's thresholds are"
    choice = read_choice(rule(rows), len(state))
    if isinstance(choice, Coded):
        return _from_actions(log, state, choice, advice)
    return _from_shares(log, state, choice, advice)


def from_rows(log: Log, policy: PerRow) -> Entries:
    """Read what each row says, and require one answer for each state."""
    state, choice = log.episodes.state, read_per_row(log, policy)
    advice = "Add what the policy depends on to the state"
    if isinstance(choice, Coded):
        checks.require(choice.codes >= 0, "the policy's action is missing in step {at} of the log")
        return _from_actions(log, state, choice, advice)
    if isinstance(choice, dict):
        return _from_shares(log, state, choice, advice)
    return _from_logged(log, choice, advice)


def read_choice(choice: Any, size: int) -> Coded | dict[Label, np.ndarray]:
    """Read what a policy's function returned: actions, or each action's probabilities."""
    if choice is None:
        raise ValueError("the policy's function returned None; expected actions")
    if isinstance(choice, Mapping):
        return {a: _numbers(f"the probability of {a!r}", p, size) for a, p in choice.items()}
    return read_actions(choice, size)


def read_per_row(log: Log, policy: PerRow) -> Coded | dict[Label, np.ndarray] | np.ndarray:
    """Return for each step its action, each action's probability, or that of the logged one."""
    origin = log.origin or Origin(log.episodes.capacity)
    steps = slice(None) if origin.rows is None else origin.rows
    if policy.action is not None:
        [(codes, labels)] = _per_row(origin, {"the action": policy.action}, labels=True)
        return Coded(codes[steps], labels)
    several = isinstance(policy.probability, Mapping)
    given = policy.probability if several else {"the logged action": policy.probability}
    named = {f"the probability of {action}": x for action, x in given.items()}
    shares = [x[steps] for x in _per_row(origin, named, labels=False)]
    return dict(zip(given, shares, strict=True)) if several else shares[0]


def _per_row(origin: Origin, given: Mapping[str, Any], *, labels: bool) -> list[Any]:
    """Return each of these arrays or columns, with an entry for each row of the source."""
    found = {}
    if names := {key: x for key, x in given.items() if isinstance(x, str)}:
        if origin.open is None:
            raise ValueError("this log was not read from a table of steps; give per_row arrays")
        with origin.open() as table:
            columns = {key: Column(table, table.require(x)) for key, x in names.items()}
            if any(x.size() != origin.size for x in columns.values()):
                raise ValueError(f"{table.name} has changed since it was read")
            read = Column.labels if labels else Column.numbers
            found = {key: read(x, complete=False) for key, x in columns.items()}
    for key in given.keys() - found.keys():
        x = given[key]
        found[key] = read_actions(x, origin.size) if labels else _numbers(key, x, origin.size)
    return [found[key] for key in given]


def _numbers(name: str, x: Any, size: int) -> Float[np.ndarray, " E"]:
    return np.broadcast_to(np.asarray(checks.numeric(name, x, (), (size,)), np.float64), size)


def read_actions(choice: Any, size: int) -> Coded:
    """Read one action, an array of them, or for actions of several columns a tuple of either."""
    if isinstance(choice, tuple):
        return combine([read_actions(part, size) for part in choice])
    values = np.fromiter(choice, object) if isinstance(choice, list) else np.asarray(choice)
    if values.shape not in ((), (size,)):
        raise ValueError(
            f"the policy gives an array of shape {values.shape}; expected one action, or one for "
            f"each of {size:,} rows. For probabilities, give {{action: probabilities}}"
        )
    if values.dtype != object:
        codes, labels = encode(values.ravel())
    else:
        codes, labels = without(from_list(x if x == x else None for x in values.ravel()), [None])
    return Coded(np.broadcast_to(codes, size), labels)


def _agreed(
    log: Log, key: Int[np.ndarray, " E"], state: Int[np.ndarray, " E"], x: np.ndarray, advice: str
) -> Int[np.ndarray, " K"]:
    """Return one entry for each key, having checked that its other entries are the same."""
    _, first, index = np.unique(key, return_index=True, return_inverse=True)
    differs = ~np.isclose(x, x[first][index], rtol=0, atol=ROUNDING, equal_nan=True)
    if differs.any():
        raise ValueError(
            f"the policy chooses differently in two rows of the state "
            f"{log.states[state[differs.argmax()]]!r}, which the model cannot tell apart. {advice}"
        )
    return first


def _from_actions(log: Log, state: Int[np.ndarray, " E"], action: Coded, advice: str) -> Entries:
    rows = _agreed(log, state, state, action.codes, advice)
    rows = rows[action.codes[rows] >= 0]
    chosen = Coded(action.codes[rows], action.labels)
    return Entries("the policy", Coded(state[rows], log.states), chosen, np.ones(len(rows)))


def _from_shares(
    log: Log, state: Int[np.ndarray, " E"], shares: Mapping[Label, np.ndarray], advice: str
) -> Entries:
    check_size("the policy", len(np.unique(state)) * sum(bool(p.any()) for p in shares.values()))
    table = np.array([p[_agreed(log, state, state, p, advice)] for p in shares.values()], ndmin=2)
    (action, row), actions = np.nonzero(table), from_list(shares)
    coded = Coded(np.unique(state)[row], log.states), Coded(actions.codes[action], actions.labels)
    return Entries("the policy", *coded, table[action, row])


def _from_logged(log: Log, probability: Float[np.ndarray, " T"], advice: str) -> Entries:
    """A model has one guess for all the actions that a state never shows, so they share alike."""
    x, size = log.episodes, len(log.actions)
    rows = _agreed(log, x.state.astype(np.int64) * size + x.action, x.state, probability, advice)
    state, action, p = x.state[rows], x.action[rows], probability[rows]
    shown = np.bincount(state, minlength=len(log.states))
    left = 1 - np.bincount(state, p, len(log.states))
    short = np.flatnonzero((left > ROUNDING) & log.live & (shown < size))
    check_size("the policy", len(short) * size)
    unshown = np.ones((len(short), size), bool)
    within = np.isin(state, short)
    unshown[short.searchsorted(state[within]), action[within]] = False
    row, other = np.nonzero(unshown)
    coded = (
        Coded(np.append(state, short[row]), log.states),
        Coded(np.append(action, other), log.actions),
    )
    return Entries(
        "the policy", *coded, np.append(p, left[short[row]] / (size - shown[short[row]]))
    )
