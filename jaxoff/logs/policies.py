"""Reads policies in a log's labels."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.logs import entries as written
from jaxoff.logs import rules
from jaxoff.logs.entries import ROUNDING, Entries, check_spelling
from jaxoff.logs.labels import ABSENT, Coded, Label
from jaxoff.logs.log import Log, check_pairs
from jaxoff.logs.parts import parse
from jaxoff.logs.states import UNKNOWN, bin_names
from jaxoff.logs.tables.sources import is_table, open_table

# A policy that waits for the log to have all its states.
Pending = Callable[[Log], Entries]


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """A policy in a log's indices, as a list of the pairs that it uses.

    Attributes:
        state: Each pair's state.
        action: Its action.
        probability: Its probability. Those of a state sum to `share`.
        shape: The numbers of states and of actions.
        num_pairs: The pairs to which it gave mass as supplied, which no log can change.
        share: The share of decisions that it makes. The others are made as logged.
        follows: Whether it was meant to act as logged wherever it says nothing.
    """

    state: Int[np.ndarray, " E"]
    action: Int[np.ndarray, " E"]
    probability: Float[np.ndarray, " E"]
    shape: tuple[int, int]
    num_pairs: int
    share: float = 1.0
    follows: bool = False

    @functools.cached_property
    def probabilities(self) -> Float[np.ndarray, "S A"]:
        """Each action's probability; all 0 in a state that the policy omits."""
        check_pairs(*self.shape)
        table = np.zeros(self.shape)
        table[self.state, self.action] = self.probability
        return table

    @property
    def omitted(self) -> Bool[np.ndarray, " S"]:
        """The states of which the policy says nothing."""
        return np.bincount(self.state, minlength=self.shape[0]) == 0


def read_policies(
    log: Log, policies: Iterable[Any], *, decimal: str | None = None, encoding: str | None = None
) -> tuple[Log, list[Policy]]:
    """Return the log, extended by every label that the policies name, and the policies in it.

    Args:
        log: The log.
        policies: Each is `{state: action}`; `{state: {action: probability}}`; a table or file
            with the columns `action`, optionally `probability`, and all, some or none of the
            state's; a function from `{column: array}` to actions or `{action: probabilities}`;
            what `always`, `shift` or `per_row` returns; None, for the logged behavior; or, where
            the labels are the integers from 0, [S] actions or [S, A] probabilities.
        decimal: As in `read`.
        encoding: As in `read`.

    >>> table = dict(episode=[1, 2], state=["a", "b"], action=["x", "x"], reward=[0, 1])
    >>> log, [policy] = jo.logs.read_policies(jo.logs.read(table, ends="terminated"), [{"a": "y"}])
    >>> log.actions, policy.probabilities.tolist(), policy.omitted.tolist()
    (('x', 'y'), [[0.0, 1.0], [0.0, 0.0]], [False, True])
    """
    if is_table(policies) or isinstance(policies, Mapping | np.ndarray) or callable(policies):
        raise TypeError("expected a list of policies; put a single one in brackets")
    policies = [rules.shift(None, 0) if x is None else x for x in policies]
    shares = [x.share if isinstance(x, rules.Shift) else None for x in policies]
    inner = [x.policy if isinstance(x, rules.Shift) else x for x in policies]
    log, found = resolved(log, [_entries(log, x, decimal, encoding) for x in inner])
    return log, [placed(log, x, share) for x, share in zip(found, shares, strict=True)]


def resolved(log: Log, supplied: list[Entries | Pending]) -> tuple[Log, list[Entries]]:
    """Extend the log by the labels of the policies, and apply rules once it has every state."""
    found = {i: x for i, x in enumerate(supplied) if isinstance(x, Entries)}
    for entries in found.values():
        log = _extended(log, entries)
    for i, pending in enumerate(supplied):
        if not isinstance(pending, Entries):
            found[i] = pending(log)
            _check_some_logged(log, found[i])
            log = _extended(log, found[i])
    return log, [found[i] for i in range(len(supplied))]


def _entries(log: Log, policy: Any, decimal: str | None, encoding: str | None) -> Entries | Pending:
    if policy is None:
        nothing = Coded(np.zeros(0, np.int32), [])
        return Entries("", nothing, nothing, np.zeros(0))
    check_actions(log)
    if isinstance(policy, Mapping) or (hasattr(policy, "iloc") and policy.ndim == 1):
        return written.from_mapping(policy.items())  # A pandas Series is labelled by its index.
    if is_table(policy):
        return from_source(log, policy, "the policy", decimal, encoding)
    if isinstance(policy, rules.PerRow):
        return lambda final: rules.from_rows(final, policy)
    if callable(policy):
        return lambda final: rules.from_rule(final, policy)
    if hasattr(policy, "policy"):
        raise TypeError(f"a result is no policy, got {type(policy).__name__}; pass its .policy")
    return written.from_array(log, checks.numeric("policy", policy))


def from_source(
    log: Log, source: Any, kind: str, decimal: str | None, encoding: str | None
) -> Entries | Pending:
    """Read a table of "the policy", or of the "allowed" actions."""
    with open_table(source, kind, written.headings(log), decimal, encoding) as table:
        entries, parts = written.from_table(table, log, listing=kind == "allowed")
    return entries if parts is None else lambda final: written.spread(final, entries, parts)


def check_actions(log: Log) -> None:
    """Refuse a question about actions if the log has none."""
    if log.columns.get("action") == []:
        raise ValueError(
            "the log has no column 'action', so only the logged behavior can be evaluated. Give "
            "its own name with columns={'action': ...} (--columns action=...)"
        )


def _extended(log: Log, entries: Entries) -> Log:
    if entries.name and not len(entries.probability):
        raise ValueError(f"{entries.name} is empty")
    sides = ("state", log.states, entries.state), ("action", log.actions, entries.action)
    for kind, known, (_, labels) in sides:
        if labels is known or known == (ABSENT,) != log.states:
            continue
        check_form(log, entries.name, kind, labels)
        check_spelling(entries.name, kind, known, labels)
    return log.extended(entries.state.labels, entries.action.labels)


def check_form(log: Log, name: str, kind: str, labels: Sequence[Label]) -> None:
    """Refuse a "state" or an "action" with other parts than the log's, or with other bins."""
    known = log.states if kind == "state" else log.actions
    widths = {len(x) if isinstance(x, tuple) else 0 for x in known}
    for label in labels:
        if (len(label) if isinstance(label, tuple) else 0) not in widths:
            raise ValueError(
                f"{name} has the {kind} {label!r}, but the log's are like {known[0]!r}"
            )
    headings = log.columns.get("state", ()) if kind == "state" else ()
    for i, heading in enumerate(headings):
        if (part := parse(heading)).edges:
            given = {x[i] if len(headings) > 1 else x for x in labels}
            for other in given.difference(bin_names(part), [ABSENT, UNKNOWN]):
                raise ValueError(
                    f"{name} has {part.name}={other!r}, which is none of the bins of {heading}. "
                    "Read the log with the edges that it was made for"
                )


def _check_some_logged(log: Log, entries: Entries) -> None:
    """A rule that returns True for "treat" would otherwise be judged as an untried action."""
    labels = entries.action.labels
    if labels and log.actions != (ABSENT,) and (log.find_actions(labels) < 0).all():
        raise ValueError(
            f"{entries.name} takes only actions that the log never shows, such as {labels[0]!r}; "
            f"the log's include {', '.join(map(repr, log.actions[:10]))}"
        )


def placed(log: Log, entries: Entries, share: float | None = None) -> Policy:
    """Check entries, and put them in the indices of a log that has their labels."""
    name, p, shape = entries.name, entries.probability, (len(log.states), len(log.actions))
    state = log.find_states(entries.state.labels)[entries.state.codes]
    action = log.find_actions(entries.action.labels)[entries.action.codes]
    if (bad := ~(np.isfinite(p) & (p >= 0))).any():
        at = bad.argmax()
        raise ValueError(
            f"{name} gives action {log.actions[action[at]]!r} in state {log.states[state[at]]!r} "
            f"the probability {p[at]}"
        )
    total = np.bincount(state, p, shape[0])
    if (bad := (total > 0) & (abs(total - 1) > 1.0001 * ROUNDING)).any():
        raise ValueError(
            f"{name}: the probabilities in state {log.states[bad.argmax()]!r} sum to "
            f"{total[bad.argmax()]:.6g}, not 1"
        )
    used, follows, share = (
        (p > 0) & (share != 0),
        share is not None,
        1.0 if share is None else share,
    )
    pairs, index = np.unique(
        state[used].astype(np.int64) * shape[1] + action[used], return_inverse=True
    )
    state, action = np.divmod(pairs, shape[1])
    probability = share * np.bincount(index, p[used]) / total[state]
    return Policy(state, action, probability, shape, int(used.sum()), share, follows)
