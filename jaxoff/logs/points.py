"""Gives every step of a log with features a state of its own, with inputs and policies there."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxoff.data.episodes import Episodes
from jaxoff.logs import rules
from jaxoff.logs.conditions import Rule
from jaxoff.logs.entries import ROUNDING, Entries
from jaxoff.logs.features import Feature, FeatureRows, read_names
from jaxoff.logs.labels import ABSENT, Coded, from_list
from jaxoff.logs.log import Log, all_available
from jaxoff.logs.policies import check_actions, read_policies, resolved
from jaxoff.runtime import divide

MAX_LEVELS = 500
_USUAL = 4  # Beyond this many typical deviations, an input grows only as the logarithm.
_SAMPLE = 2**16


class Points(NamedTuple):
    """A log in which a state is a row of features.

    Attributes:
        log: The log.
        episodes: Its steps. Step t has state t, and the states after those close episodes.
        columns: The features of each state, and the parts of the log's own state.
        labels: The log's own state, for each.
    """

    log: Log
    episodes: Episodes
    columns: Mapping[str, Feature]
    labels: Int[np.ndarray, " S"]


def points(log: Log, features: Any, *, closing: bool = True) -> Points:
    """Use the log's features. Parts of its state are categories, unless `features` names them.

    Without `closing`, what followed an episode's last step counts as unknown.
    """
    x, own = log.episodes, log.features
    if x.stopped.any() or not x.lengths.all():
        raise ValueError(
            "features are for real logs, but the discount stopped these episodes or some have no "
            "step; sample them at discount 1, with a step_limit"
        )
    last = x.boundaries[1:] - 1
    shown = (x.next_state[last] >= 0) | (len(log.states) == 1 and own is not None)
    closed = np.flatnonzero(shown & ~x.terminated[last] & closing & (own is None or own.closed))
    state, following = (
        np.arange(x.capacity, dtype=np.int32),
        np.arange(1, x.capacity + 1, dtype=np.int32),
    )
    following[last], following[last[closed]] = -1, x.capacity + np.arange(len(closed))
    labels = np.append(x.state, np.maximum(x.next_state[last[closed]], 0))
    rows = np.append(state, x.capacity + closed) if len(closed) else slice(x.capacity)
    columns = {name: y.at(rows) for name, y in (own.columns if own else {}).items()}
    episodes = dataclasses.replace(
        x, state=state, next_state=following, available=all_available(len(labels), x.num_actions),
        initial_state=np.where(x.initial_state >= 0, x.boundaries[:-1], -1),
    )  # fmt: skip
    return Points(log, episodes, _chosen(log, columns, labels, features), labels)


def _chosen(
    log: Log, columns: dict[str, Feature], labels: Int[np.ndarray, " S"], features: Any
) -> dict[str, Feature]:
    parts = {} if log.states == (ABSENT,) else dict(rules.parts_of(log, "state", log.states))
    if len(parts) == 1 and (matrix := next(iter(parts.values()))).ndim == 2:
        parts = {f"state_{i}": y for i, y in enumerate(matrix.T)}
    names = [*columns, *parts] if features is True else read_names(features) or list(columns)
    if unknown := [x for x in names if x not in columns and x not in parts]:
        raise ValueError(
            f"the log has no feature {unknown[0]!r}; it was read with "
            f"{', '.join(map(repr, [*columns, *parts])) or 'none'}"
        )

    def feature(name: str, x: np.ndarray) -> Feature:
        numeric = name in names and x.dtype.kind in "iuf"
        found = (
            Feature(x.astype(np.float64)) if numeric else Feature(*rules.read_actions(x, len(x)))
        )
        return found.at(labels)

    return {k: feature(k, x) for k, x in parts.items()} | {
        k: columns[k] for k in names if k in columns
    }


def needs_rows(policy: Any) -> bool:
    """Tell whether a policy is known only in the rows that take a step."""
    return isinstance(policy.policy if isinstance(policy, rules.Shift) else policy, rules.PerRow)


class Choice(NamedTuple):
    """A policy's probabilities, and whether it is meant to act as logged where they fall short."""

    probabilities: Float[np.ndarray, "S A"]
    follows: bool


def read_choices(
    found: Points, policies: Sequence[Any], **text: str | None
) -> tuple[Points, list[Choice]]:
    """Return each policy's choice in each state, with the log extended by the actions they name."""
    log, read = found.log, []
    for policy in policies:
        inner, share = (
            (policy.policy, policy.share) if isinstance(policy, rules.Shift) else (policy, None)
        )
        if isinstance(inner, str | os.PathLike) and os.fspath(inner).lower().endswith(".json"):
            inner = Rule.load(inner)
        shares = _shares(found, inner, text)
        if shares:
            nowhere = Coded(np.zeros(len(shares), np.int32), log.states)
            named = Entries("the policy", nowhere, from_list(shares), np.ones(len(shares)))
            log = resolved(log, [lambda _, named=named: named])[0]  # type: ignore[misc]
        read.append((shares, share, inner is None or share is not None or isinstance(inner, Rule)))
    choices = []
    for shares, share, follows in read:
        table = np.zeros((len(found.labels), len(log.actions)))
        for action, p in zip(log.find_actions(shares), shares.values(), strict=True):
            table[:, action] += p
        choices.append(Choice(_checked(found, table) * (1 if share is None else share), follows))
    available = all_available(len(found.labels), len(log.actions))
    episodes = dataclasses.replace(found.episodes, action=log.episodes.action, available=available)
    return found._replace(log=log, episodes=episodes), choices


def _shares(found: Points, policy: Any, text: Mapping[str, Any]) -> Mapping[Any, Any]:
    """Return `{action: its probability in each state}`."""
    log, size = found.log, len(found.labels)
    if policy is None:
        return {}
    check_actions(log)
    if isinstance(policy, rules.PerRow):
        return _of_rows(log, policy)
    if not callable(policy):
        wider, [own] = read_policies(log, [policy], **text)
        table = own.probabilities[wider.find_states(log.states)]
        return {a: p[found.labels] for a, p in zip(wider.actions, table.T, strict=True) if p.any()}
    choice = policy(FeatureRows(found.columns))
    if getattr(choice, "shape", ()) == (size, len(log.actions)):
        choice = dict(zip(log.actions, np.asarray(choice).T, strict=True))
    choice = rules.read_choice(choice, size)
    return _taking(choice) if isinstance(choice, Coded) else choice


def _taking(actions: Coded) -> dict[Any, np.ndarray]:
    if len(actions.labels) > MAX_LEVELS:
        raise ValueError(
            f"the policy gives {len(actions.labels):,} different actions, such as "
            f"{actions.labels[1]!r}. For probabilities, give {{action: probabilities}}"
        )
    return {a: actions.codes == i for i, a in enumerate(actions.labels)}


def _of_rows(log: Log, policy: rules.PerRow) -> dict[Any, np.ndarray]:
    choice = rules.read_per_row(log, policy)
    if isinstance(choice, Coded):
        return _taking(choice)
    if isinstance(choice, dict):
        return choice
    if len(log.actions) != 2:
        raise ValueError(
            f"with features and {len(log.actions)} actions, the logged action's probability does "
            "not tell the others'; give per_row({action: its probability})"
        )
    return {
        a: np.where(log.episodes.action == i, choice, 1 - choice) for i, a in enumerate(log.actions)
    }


def _checked(found: Points, table: Float[np.ndarray, "S A"]) -> Float[np.ndarray, "S A"]:
    """Rescale rounded probabilities. A row of zeros says nothing."""
    total = table.sum(axis=1, keepdims=True)
    lawful = (table >= 0).all(axis=1) & ((total == 0) | (abs(total - 1) <= 1.0001 * ROUNDING))[:, 0]
    if not lawful.all():
        row = int(lawful.argmin())
        raise ValueError(
            f"the policy's probabilities are {table[row].tolist()} where {name_state(found, row)}; "
            "expected numbers from 0 that sum to 1"
        )
    return divide(table, total)


def name_state(found: Points, state: int) -> str:
    """Describe a state for an error message."""
    row = FeatureRows({name: x.at([state]) for name, x in list(found.columns.items())[:6]})
    return ", ".join(f"{name}={x.tolist()[0]!r}" for name, x in row.items())


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """Takes states to standardised numbers. A category has a column for each of its levels."""

    numbers: Float[np.ndarray, "S F"]
    categories: Sequence[tuple[Int[np.ndarray, " S"], Float[np.ndarray, "L _L"]]]

    @classmethod
    def of(cls, columns: Mapping[str, Feature], policies: Sequence[np.ndarray]) -> "Inputs":
        """Use the policies' probabilities too, since values and weights jump where they do."""
        numbers, categories = [], []
        for name, feature in columns.items():
            if feature.levels is None:
                numbers += [feature.values, feature.missing]
                continue
            if len(feature.levels) > MAX_LEVELS:
                raise ValueError(
                    f"{name!r} has {len(feature.levels):,} different values, and the limit for a "
                    f"category is {MAX_LEVELS}; give it as numbers, group them, or leave it out"
                )
            shares = np.bincount(feature.values + 1) / len(feature.values)
            coding = 2 * (np.eye(len(shares)) - shares[None])[:, (shares > 0) & (shares < 1)]
            categories.append((feature.values + 1, coding.astype(np.float32)))
        for table in policies:  # Of two probabilities that sum to 1, one says it all.
            numbers += list(
                table.T[int(table.shape[1] == 2 and np.ptp(table.sum(axis=1)) < 1e-9) :]
            )
        varying = [y for x in numbers if (y := _standardised(x)) is not None]
        size = len(next(iter(columns.values())).values)
        return cls(np.stack(varying or [np.zeros(size, np.float32)], axis=1), categories)

    def __call__(self, states: Int[np.ndarray, " B"]) -> Float[np.ndarray, "B _F"]:
        return np.hstack(
            [self.numbers[states], *(x[codes[states]] for codes, x in self.categories)]
        )


def _standardised(x: np.ndarray) -> Float[np.ndarray, " S"] | None:
    """Centre and scale a column so that outliers cannot flatten the rest. Gaps get its median."""
    known = x[~np.isnan(x)] if x.dtype.kind == "f" and np.isnan(x.min()) else x
    if not len(known) or (low := float(known.min())) == (high := float(known.max())):
        return None
    first, centre, third = np.quantile(
        known[:: len(known) // _SAMPLE + 1].astype(float), [0.25, 0.5, 0.75]
    )
    z = np.nan_to_num((x - centre) / ((third - first) / 1.35 or (high - low) / 2))
    far = np.flatnonzero(abs(z) > _USUAL)
    z[far] = np.sign(z[far]) * _USUAL * (1 + np.log(abs(z[far]) / _USUAL))
    return ((z - z.mean()) / z.std()).astype(np.float32)
