"""Checks the table's order of rows against the columns that could be clocks.

A countdown and a step counter that was exported newest first hold the same numbers. So a falling
column is judged by the log too: episodes tend to start alike, and to be paid at their ends.
"""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from jaxoff.logs.audit.spare import Spare, num_distinct, z_score
from jaxoff.logs.rows import RawRows

_EVIDENCE, _SURE = 10, 3
# Names only break a tie, where neither the column's contents nor the log's decide.
_CLOCK = re.compile(r"date|datetime|timestamp|timestep|time|day|week|month", re.IGNORECASE)
_COUNTDOWN = re.compile(r"left|remain|countdown|to.?go|until", re.IGNORECASE)


def check_order(spares: Sequence[Spare]) -> None:
    """Refuse rows that some clock shows to be reversed or shuffled."""
    clocks = [(x, *_course(x)) for x in spares if x.readings and not x.constant]
    rising = [x for x, back, on in clocks if not back.any() and on.any()]
    if any(x.dated and not _is_id(x) for x in rising):
        return
    counted = any(_ends_at_one(x, x.rows.first) and not _COUNTDOWN.search(x.name) for x in rising)
    for spare, back, on in clocks:
        if back.any() and (spare.dated or not counted) and _contradicts(spare, back, on):
            spare.refuse(
                back,
                "it is earlier than its episode's row before. To order the rows by this column, "
                f"pass columns={{'time': {spare.name!r}}} (--columns time=...)",
                "the table's order is right",
            )


def _course(spare: Spare) -> tuple[Bool[np.ndarray, " T"], Bool[np.ndarray, " T"]]:
    """Mark the rows at which a column falls and rises, in its most orderly reading."""
    inside = ~spare.rows.first
    changes = [
        tuple(
            inside & np.ma.filled(moved, False) for moved in (x < np.roll(x, 1), x > np.roll(x, 1))
        )
        for x in spare.readings
    ]
    back, on = min(changes, key=lambda moves: moves[0].sum())
    return back, on


def _is_id(spare: Spare) -> bool:
    """An export may number its rows as it writes them, in which case they confirm nothing."""
    return not spare.timed and bool((np.diff(spare.readings[0]) == 1).all())


def _contradicts(spare: Spare, back: Bool[np.ndarray, " T"], on: Bool[np.ndarray, " T"]) -> bool:
    rows, scrambled = spare.rows, 4 * back.sum() >= on.sum() > 0
    if spare.dated and not scrambled:
        return bool(spare.timed or back.sum() + on.sum() >= _EVIDENCE)
    if back.sum() < _EVIDENCE / (1 + spare.timed) or (on.any() and not scrambled):
        return False
    way, named = direction(rows), bool(_CLOCK.fullmatch(spare.name))
    if scrambled:
        dates = spare.dated and (spare.timed or _is_tight(spare))
        return way <= 0 and (dates or named or _is_unbroken(spare))
    if _COUNTDOWN.search(spare.name) or 2 * back.sum() < (~rows.first).sum():
        return named
    in_file = spare.groups[np.argsort(rows.places)]
    throughout = bool((np.diff(in_file) < 0).all())
    return way < 0 or (way == 0 and (named or throughout or _ends_at_one(spare, rows.last)))


def _ends_at_one(spare: Spare, where: Bool[np.ndarray, " T"]) -> bool:
    """Tell whether most of these rows hold a counter's first number."""
    return any(np.ma.filled(spare.readings[0][where] == x, False).mean() > 0.9 for x in (0, 1))


def _is_tight(spare: Spare) -> bool:
    """Tell whether an episode's values lie close together, as times do and random ids do not."""
    steps = abs(np.diff(spare.groups))[~spare.rows.first[1:]]
    return bool(steps.mean() < spare.groups.max() / 6)


def _is_unbroken(spare: Spare) -> bool:
    """Tell whether sorting would turn each episode's values into a stretch of a counter."""
    rows, rank = spare.rows, spare.groups
    if num_distinct(rows.episode.codes, rank) < len(rows):
        return False
    heads = np.flatnonzero(rows.first)
    lengths = np.diff(heads, append=len(rows))
    span = np.maximum.reduceat(rank, heads) - np.minimum.reduceat(rank, heads) + 1
    return bool((span == lengths)[lengths > 1].mean() > 0.9)


def direction(rows: RawRows) -> int:
    """Return 1 if the episodes seem to run forwards, -1 if backwards, and 0 if it is unclear."""
    first, last = rows.first & ~rows.last, rows.last & ~rows.first

    def alike(where: Bool[np.ndarray, " T"]) -> np.ndarray:
        state = rows.state.codes[where] + 1
        return np.bincount(state)[state]

    values, counts = np.unique(rows.reward, return_counts=True)
    unusual = ~np.isclose(rows.reward, values[counts.argmax()], rtol=0, atol=0, equal_nan=True)
    ended = rows.flag("terminated") | rows.flag("truncated") | (rows.action.codes < 0)
    # Each pair of episodes counts twice in how alike they are.
    scores = [z_score(alike(first) - alike(last)) / np.sqrt(2)]
    scores += [z_score(x[last].astype(int) - x[first]) for x in (unusual, ended)]
    return int(max(scores) > _SURE) - int(min(scores) < -_SURE)
