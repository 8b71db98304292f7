"""Brings ordered rows to one layout, in which each row is a whole step."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool

from jaxoff.logs.labels import Coded, renumbered, unite, without
from jaxoff.logs.ordering import RESTART_HINT
from jaxoff.logs.rows import CUT_HINT, Missing, RawRows, label, numbered
from jaxoff.logs.tables.column import BLANKS
from jaxoff.runtime import run_heads

MAX_COPIED_STEPS = 50_000_000
_FLAGS = "terminated", "truncated"
_TELLING = 10


def as_steps(rows: RawRows, missing: Missing) -> RawRows:
    """Return complete steps, whose states and next states share their sorted labels."""
    shown = rows.next_state
    states, own, theirs = unite(rows.state.labels, () if shown is None else shown.labels)
    state = Coded(renumbered(rows.state.codes, own), states)
    if shown is None:
        following = np.roll(state.codes, -1)
        following[rows.last] = -1
    else:
        following = renumbered(shown.codes, theirs)
    rows = rows.changed(state=state, next_state=Coded(following, states))
    rows = _with_outcomes(_without_padding(_without_closing_rows(rows)))
    rows = _complete(rows, missing, linked=shown is not None)
    flags = {x: rows.flag(x) for x in _FLAGS if getattr(rows, x) is not None}
    if "truncated" in flags:
        problem = "the episode is cut off here, but has later rows"
        rows.refuse(flags["truncated"] & ~rows.last, "truncated", problem)
    return rows.changed(**flags)


def _without_closing_rows(rows: RawRows) -> RawRows:
    """Fold a last row without an action, if most episodes have one, into the step before it."""
    action = rows.action
    if words := BLANKS.intersection(action.labels):  # As R writes it, unless "None" is an action.
        spelled = without(action, words)
        blank = spelled.codes < 0
        closes = "None" not in words and np.array_equal(blank, blank & rows.last & ~rows.first)
        if np.isnan(rows.reward[blank]).all() or (closes and 2 * blank.sum() > rows.last.sum()):
            action = spelled
    if action.codes.min() >= 0:
        return rows
    rows, first, last = rows.changed(action=action), rows.first, rows.last
    closing = last & (action.codes < 0)
    if 2 * (closing & ~first).sum() <= max(last.sum(), 2):
        return rows
    before = np.roll(closing & ~first, -1)
    flags = {
        role: np.where(before, np.maximum(x, np.roll(x, -1)), x)
        for role in _FLAGS
        if (x := getattr(rows, role)) is not None
    }
    rows = rows.changed(reward=_rewards_of_steps(rows, closing, before), **flags)
    reason = "rows without an action that are a whole episode"
    return rows.taken(np.flatnonzero(~closing | first)).without(
        (closing & first)[~closing | first], reason
    )


def _rewards_of_steps(
    rows: RawRows, closing: Bool[np.ndarray, " T"], before: Bool[np.ndarray, " T"]
) -> np.ndarray:
    """Move a reward that is written where its step arrives to the row where the step is taken."""
    reward, paid = rows.reward, np.nan_to_num(rows.reward) != 0
    if np.isnan(reward[rows.first]).all() and not np.isnan(reward[closing]).all():
        return np.where(rows.last, np.nan, np.roll(reward, -1))
    if not paid[closing].any():
        return reward
    problem = (
        "a row without an action has a reward, as have other rows, so it is unclear which step "
        "earned each. If a reward is written on the row after its step, leave it empty on each "
        "episode's first row; otherwise add this one to the row before"
    )
    rows.refuse(closing & paid & paid[~closing].any(), "reward", problem)
    return np.where(before, np.roll(reward, -1), reward)


def _without_padding(rows: RawRows) -> RawRows:
    """Drop the rows that pad an episode after its termination."""
    first, terminated = rows.first, rows.flag("terminated")
    if not (terminated[:-1] & ~first[1:]).any():
        return rows
    after = rows.since(np.roll(terminated, 1) & ~first)
    advice = f"{RESTART_HINT}; if the rows are out of order, they need a step column"
    paid = after & (np.nan_to_num(rows.reward) != 0)
    rows.refuse(paid, "reward", f"a reward follows the episode's termination. {advice}")
    leading = terminated & first & ~rows.last
    if leading.sum() >= _TELLING and not (terminated & ~first & ~after).any():
        moves = after & np.roll(after, 1) & (rows.state.codes != np.roll(rows.state.codes, 1))
        problem = "episodes end only on their first row, and then go on, as if the newest row came "
        rows.refuse(leading & moves.any(), "terminated", f"{problem}first. {advice}")
    return rows.without(after, "rows after their episode's termination")


def _with_outcomes(rows: RawRows) -> RawRows:
    """Read blank rewards as 0 if only last rows have any. A cut episode has no outcome yet."""
    if not np.isnan(rows.reward.min()):
        return rows
    blank, last = np.isnan(rows.reward), rows.last
    if (~last).sum() < 2 or not blank[~last].all():
        return rows
    unfinished = rows.flag("truncated") | (rows.terminated is not None)
    unpaid = ~last | (unfinished & ~rows.flag("terminated"))
    return rows.changed(reward=np.where(blank & unpaid, 0, rows.reward))


def _absences(rows: RawRows) -> Iterator[tuple[str, Bool[np.ndarray, " T"]]]:
    for role in ("state", "action", "reward", *_FLAGS, "behavior_probability"):
        if (x := getattr(rows, role)) is not None:
            values = x.codes if isinstance(x, Coded) else x
            if values.dtype.kind == "f" and np.isnan(values.min()):
                yield role, np.isnan(values)
            elif values.dtype.kind == "i" and values.min() < 0:
                yield role, values < 0


def _complete(rows: RawRows, missing: Missing, *, linked: bool) -> RawRows:
    """Refuse a missing value, or a next state that is not the next row's, or cut it off."""
    state, following = rows.state, rows.next_state
    assert following is not None
    faults = dict(_absences(rows))
    apart = np.zeros(len(rows), bool)
    if linked:
        apart[:-1] = (following.codes[:-1] != state.codes[1:]) & ~rows.first[1:]
    if missing == "cut" and (faults or apart.any()):
        return rows.cut(np.any([*faults.values(), np.roll(apart, 1)], axis=0))
    for role, bad in faults.items():
        rows.refuse(bad, role, f"the value is missing. {CUT_HINT}")

    def problem(at: int) -> str:
        found = (
            "the value is missing" if following.codes[at] < 0 else f"it is {label(following, at)!r}"
        )
        return (
            f"{found}, but the next row's state is {label(state, at + 1)!r}. If the rows are "
            "shuffled transitions, pass columns={'episode': None} (--columns episode=). "
            f"{RESTART_HINT}. {CUT_HINT}"
        )

    rows.refuse(apart, "next_state", problem)
    return rows


def with_copies(rows: RawRows) -> RawRows:
    """Write each episode out as often as its `count` says."""
    if (count := rows.count) is None:
        return rows
    advice = "if the column does not count identical episodes, pass columns={'count': None}"
    whole = (count >= 0) & (count % 1 == 0)
    rows.refuse(~whole, "count", lambda at: f"{count[at]} is no number of episodes; {advice}")
    problem = f"the count changes within an episode; {advice}"
    rows.refuse(count != count[run_heads(rows.first)], "count", problem)
    if count.sum() > MAX_COPIED_STEPS:
        problem = f"the counts make {count.sum():,.0f} steps, and the limit is {MAX_COPIED_STEPS:,}"
        raise rows.error("count", int(rows.places[count.argmax()]), problem)
    rows = rows.without(count == 0, "rows whose count is 0").changed(count=None)
    heads = np.flatnonzero(rows.first)
    times = count[count > 0][heads].astype(np.int64)
    lengths, heads = np.diff(heads, append=len(rows)).repeat(times), heads.repeat(times)
    step = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    return rows.taken(heads.repeat(lengths) + step).changed(episode=numbered(step == 0))
