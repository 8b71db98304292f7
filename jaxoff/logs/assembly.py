"""Puts rows in order, checks that they form episodes, and makes a log of them."""

import dataclasses
from collections.abc import Callable
from typing import Literal, Self, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.logs.clocks import skipped
from jaxoff.logs.labels import Coded, Label, renumbered, unite
from jaxoff.logs.log import Log, all_available
from jaxoff.runtime import run_starts, stable_order
from jaxoff.runtime.distinct import distinct

Ends: TypeAlias = Literal["terminated", "truncated"] | None
_CLOCK_FROM = 10**7  # Whole numbers this large are times, such as 20240131 or Unix seconds.
_CLOCK_HINT = "if the column is a clock, pass it as columns={'time': ...} (--columns time=...)"


@dataclasses.dataclass(frozen=True)
class RawRows:
    """A source's columns before they are sorted into episodes, with one entry for each row.

    Attributes:
        error: Makes the error for a role, a row of the source, and a message.
        counted: Whether `step` holds whole numbers that should rise by 1.
        spaced: Whether `step` holds times that, if they keep to a period, should skip none.
        joined: Marks the first rows of episodes whose beginning is missing from the log.
        origin: Each row's place in the source, once rows have been moved.
    """

    error: Callable[[str, int, str], ValueError]
    episode: Coded
    state: Coded
    action: Coded
    reward: Float[np.ndarray, " T"]
    next_state: Coded | None = None
    terminated: Bool[np.ndarray, " T"] | None = None
    truncated: Bool[np.ndarray, " T"] | None = None
    behavior_probability: Float[np.ndarray, " T"] | None = None
    cluster: Coded | None = None
    step: Shaped[np.ndarray, " T"] | None = None
    counted: bool = False
    spaced: bool = False
    joined: Bool[np.ndarray, " T"] | None = None
    origin: Int[np.ndarray, " T"] | None = None

    def taken(self, index: Int[np.ndarray, " U"]) -> Self:
        """Return these rows, in this order."""
        moved: dict = {"origin": index}
        for name, x in vars(self).items():
            if isinstance(x, Coded | np.ndarray):
                moved[name] = x._replace(codes=x.codes[index]) if isinstance(x, Coded) else x[index]
        return dataclasses.replace(self, **moved)

    def refuse(self, bad: Bool[np.ndarray, " T"], role: str, problem: Callable[[int], str]) -> None:
        """Raise at the first bad row, naming its episode."""
        if bad.any():
            at = int(bad.argmax())
            row = at if self.origin is None else int(self.origin[at])
            raise self.error(role, row, f"{problem(at)} (episode {_label(self.episode, at)!r})")


def _label(column: Coded, row: int) -> Label:
    return column.labels[column.codes[row]]


def assemble(rows: RawRows, ends: Ends = None) -> Log:
    """Make a log of rows, taking an episode without a flag to have ended as `ends` says."""
    checks.one_of("ends", ends, "terminated", "truncated", None)
    rows, first = _in_order(rows)
    if ordered := rows.step is not None:
        rows = dataclasses.replace(rows, joined=_check_steps(rows, first), step=None)
    rows, first, padding = _without_padding(rows, first, ordered)
    boundaries = np.append(np.flatnonzero(first), len(first)).astype(np.int32)
    heads, last = boundaries[:-1], np.roll(first, -1)

    _check_discrete(rows)
    states, state, next_state = _successors(rows, last)
    actions, _, action = unite((), rows.action.labels)
    joined = np.False_ if rows.joined is None else rows.joined[heads]
    episodes = Episodes(
        state=state,
        action=renumbered(rows.action.codes, action),
        reward=rows.reward,
        next_state=next_state,
        terminated=_terminations(rows, last, ends),
        stopped=np.zeros(len(state), bool),
        boundaries=boundaries,
        initial_state=np.where(joined, -1, state[heads]),
        available=all_available(len(states), len(actions)),
        overflow=np.False_,
        valid=np.True_,
        behavior_probability=_probabilities(rows),
        cluster=_clusters(rows, first),
    )
    unused = {"rows after their episode's termination": padding} if padding else {}
    return Log(episodes, states, actions, unused)


def _check_discrete(rows: RawRows) -> None:
    """Refuse fractional labels that hardly ever repeat, from which a table learns nothing."""
    for role, (codes, labels) in {"state": rows.state, "action": rows.action}.items():
        if len(labels) > max(100, 0.9 * len(codes)):
            example = labels[len(labels) // 3]
            parts = example if isinstance(example, tuple) else [example]
            if any(isinstance(x, float) for x in parts):
                problem = f"nearly every {role} is another measurement, such as {example!r}"
                raise rows.error(role, 0, problem + "; bin them first")


def _in_order(rows: RawRows) -> tuple[RawRows, Bool[np.ndarray, " T"]]:
    """Sort the rows by episode and step if necessary, and mark each episode's first row."""
    first, step = run_starts(rows.episode.codes), rows.step
    grouped = np.count_nonzero(first) == len(rows.episode.labels)
    if grouped and (step is None or (first[1:] | (step[1:] > step[:-1])).all()):
        return rows, first
    keys = rows.episode.codes
    if step is not None:
        moments, rank = distinct(step)
        keys = keys.astype(np.int64) * len(moments) + rank
    rows = rows.taken(stable_order(keys))
    return rows, run_starts(rows.episode.codes)


def _check_steps(rows: RawRows, first: Bool[np.ndarray, " T"]) -> Bool[np.ndarray, " T"] | None:
    """Refuse repeats and gaps; mark episodes whose first steps the log does not have."""
    step = rows.step
    assert step is not None
    rows.refuse(~first & ~run_starts(step), "step", lambda _: "this step is repeated")
    if rows.spaced:
        problem = "the steps keep to a period, but one is skipped before this row. Restore the "
        problem += f"missing rows or, {_CLOCK_HINT}"
        rows.refuse(skipped(step, first), "step", lambda _: problem)
    begins = step[first]
    lowest = begins.min()
    if not rows.counted or lowest >= _CLOCK_FROM:
        return None
    rows.refuse(
        np.append(False, np.diff(step) != 1) & ~first,
        "step",
        lambda at: f"there is a gap between steps {step[at - 1]} and {step[at]}; {_CLOCK_HINT}",
    )
    late = first & (step != lowest)
    punctual = len(begins) - np.count_nonzero(late)
    from_start = lowest in (0, 1) and 2 * punctual >= len(begins)
    if from_start or not late.any():
        return late
    # No two episodes share a number if one counter runs through them all.
    if (np.sort(begins)[1:] <= np.sort(step[np.roll(first, -1)])[:-1]).any():
        origin = lowest if lowest in (0, 1) else "0 or 1"
        problem = f"most episodes lack step {origin}, so the log may not show how they start; "
        rows.refuse(late, "step", lambda _: problem + _CLOCK_HINT)
    return None


def _without_padding(
    rows: RawRows, first: Bool[np.ndarray, " T"], ordered: bool
) -> tuple[RawRows, Bool[np.ndarray, " U"], int]:
    """Drop the rows that pad an episode after its termination, and count them."""
    padding = 0
    if rows.terminated is not None and (rows.terminated[:-1] & ~first[1:]).any():
        before = rows.terminated.cumsum() - rows.terminated
        after = before > np.maximum.accumulate(np.where(first, before, 0))
        problem = "a reward follows the episode's termination; does the id stand for several"
        problem += "?" if ordered else ", or do the rows need a step column to order them?"
        rows.refuse(after & (rows.reward != 0), "reward", lambda _: problem)
        rows, first, padding = rows.taken(np.flatnonzero(~after)), first[~after], int(after.sum())
    if rows.truncated is not None:
        problem = "the episode is cut off here, but has later rows"
        rows.refuse(rows.truncated[:-1] & ~first[1:], "truncated", lambda _: problem)
    return rows, first, padding


def _terminations(
    rows: RawRows, last: Bool[np.ndarray, " T"], ends: Ends
) -> Bool[np.ndarray, " T"]:
    unflagged = last if rows.truncated is None else last & ~rows.truncated
    if rows.terminated is None and ends is None:
        problem = (
            "the log does not say whether this episode was over, or only cut off. Pass "
            "ends='terminated' (--ends terminated) if nothing could be earned after such last "
            "rows, ends='truncated' if the process went on, or name the column that says so, "
            "with columns={'terminated': ...} (--columns terminated=...)"
        )
        rows.refuse(unflagged, "episode", lambda _: problem)
    terminated = np.zeros(len(last), bool) if rows.terminated is None else rows.terminated
    return terminated | unflagged if ends == "terminated" else terminated


def _successors(
    rows: RawRows, last: Bool[np.ndarray, " T"]
) -> tuple[tuple[Label, ...], Int[np.ndarray, " T"], Int[np.ndarray, " T"]]:
    """Return the states' labels, and each row's state and next state."""
    shown = rows.next_state
    states, own, theirs = unite(rows.state.labels, () if shown is None else shown.labels)
    state = renumbered(rows.state.codes, own)
    if shown is None:
        next_state = np.roll(state, -1)
        next_state[last] = -1
        return states, state, next_state
    next_state = renumbered(shown.codes, theirs)

    def problem(at: int) -> str:
        found = "the value is missing" if next_state[at] < 0 else f"it is {_label(shown, at)!r}"
        return f"{found}, but the next row's state is {_label(rows.state, at + 1)!r}"

    rows.refuse((next_state[:-1] != state[1:]) & ~last[:-1], "next_state", problem)
    return states, state, next_state


def _probabilities(rows: RawRows) -> Float[np.ndarray, " T"] | None:
    p = rows.behavior_probability
    if p is not None:
        problem = "cannot be the probability of an action that was taken"
        bad = ~((p > 0) & (p <= 1 + 1e-6))
        rows.refuse(bad, "behavior_probability", lambda at: f"{p[at]} {problem}")
    return p


def _clusters(rows: RawRows, first: Bool[np.ndarray, " T"]) -> Int[np.ndarray, " N"] | None:
    if rows.cluster is None:
        return None
    problem = "the cluster changes within an episode; if episode ids restart in each cluster, pass "
    problem += "both columns as the episode"
    rows.refuse(run_starts(rows.cluster.codes) & ~first, "cluster", lambda _: problem)
    return rows.cluster.codes[first]
