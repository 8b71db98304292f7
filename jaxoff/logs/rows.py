"""A source's columns on their way to becoming episodes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.logs.labels import Coded, Label
from jaxoff.runtime import run_starts

Ends: TypeAlias = Literal["terminated", "truncated"] | None
Missing: TypeAlias = Literal["error", "cut"]
CUT_HINT = "To cut each such episode off there, pass missing='cut' (--missing cut)"
_CUT = "rows from a missing value or a gap to their episode's end"


@dataclasses.dataclass(frozen=True)
class RawRows:
    """Columns with one entry for each row. A missing number is NaN, and a missing flag is -1.

    Attributes:
        error: Makes the error for a role, a row of the source, and a message.
        count: How many identical episodes a row's episode stands for.
        counted: Whether `step` holds whole numbers that should rise by 1.
        spaced: Whether `step` holds times that, if they keep to a period, should skip none.
        joined: Marks the first rows of episodes whose beginning is missing from the log.
        origin: Each row's place in the source, once rows have been moved.
        unused: How many rows were left out, by reason.
        measurements: If states are numbered observations, each component's value in each of them.
    """

    error: Callable[[str, int, str], ValueError]
    episode: Coded
    state: Coded
    action: Coded
    reward: Float[np.ndarray, " T"]
    next_state: Coded | None = None
    terminated: Shaped[np.ndarray, " T"] | None = None
    truncated: Shaped[np.ndarray, " T"] | None = None
    behavior_probability: Float[np.ndarray, " T"] | None = None
    cluster: Coded | None = None
    count: Float[np.ndarray, " T"] | None = None
    step: Shaped[np.ndarray, " T"] | None = None
    counted: bool = False
    spaced: bool = False
    joined: Bool[np.ndarray, " T"] | None = None
    origin: Int[np.ndarray, " T"] | None = None
    unused: Mapping[str, int] = dataclasses.field(default_factory=dict)
    measurements: Mapping[str, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.reward)

    @functools.cached_property
    def first(self) -> Bool[np.ndarray, " T"]:
        """Marks each episode's first row, once the rows are in order."""
        return run_starts(self.episode.codes)

    @property
    def last(self) -> Bool[np.ndarray, " T"]:
        """Marks each episode's last row, likewise."""
        return np.roll(self.first, -1)

    @property
    def places(self) -> Int[np.ndarray, " T"]:
        """Each row's place in the source."""
        return np.arange(len(self)) if self.origin is None else self.origin

    def flag(self, role: str) -> Bool[np.ndarray, " T"]:
        """Mark the rows that are known to be "terminated", or "truncated"."""
        flags = getattr(self, role)
        if flags is None:
            return np.zeros(len(self), bool)
        return flags if flags.dtype == bool else flags > 0

    def changed(self, **changes: Any) -> Self:
        """Return the rows with other columns."""
        rows = dataclasses.replace(self, **changes)
        if "episode" not in changes and "first" in vars(self):
            vars(rows)["first"] = self.first
        return rows

    def taken(self, index: Int[np.ndarray, " U"]) -> Self:
        """Return these rows, in this order."""
        moved: dict = {"origin": index}
        for name, x in vars(self).items():
            if isinstance(x, Coded | np.ndarray) and name != "first":
                moved[name] = x._replace(codes=x.codes[index]) if isinstance(x, Coded) else x[index]
        return self.changed(**moved)

    def without(self, dropped: Bool[np.ndarray, " T"], reason: str) -> Self:
        """Leave rows out, and count them."""
        if not dropped.any():
            return self
        if dropped.all():
            raise self.error("episode", 0, f"nothing is left without the {reason}")
        unused = {**self.unused, reason: self.unused.get(reason, 0) + int(dropped.sum())}
        return self.taken(np.flatnonzero(~dropped)).changed(unused=unused)

    def since(self, marked: Bool[np.ndarray, " T"]) -> Bool[np.ndarray, " T"]:
        """Mark each episode's rows from its first marked one on."""
        total = marked.cumsum()
        return total > np.maximum.accumulate(np.where(self.first, total - marked, 0))

    def cut(self, bad: Bool[np.ndarray, " T"]) -> Self:
        """Cut each episode off before its first bad row."""
        dropped = self.since(bad)
        cut = np.roll(dropped & ~self.first, -1)
        flags = np.where(cut, True, False if self.truncated is None else self.truncated)
        return self.changed(truncated=flags).without(dropped, _CUT)

    def refuse(
        self, bad: Bool[np.ndarray, " T"], role: str, problem: str | Callable[[int], str]
    ) -> None:
        """Raise at the first bad row, naming its episode if it has a label."""
        if bad.any():
            at = int(bad.argmax())
            text = problem if isinstance(problem, str) else problem(at)
            if not isinstance(self.episode.labels, range):
                fault, stop, advice = text.partition(". ")
                text = f"{fault} (episode {label(self.episode, at)!r}){stop}{advice}"
            raise self.error(role, at if self.origin is None else int(self.origin[at]), text)


def label(column: Coded, row: int) -> Label:
    """Return a row's label."""
    return column.labels[column.codes[row]]


def numbered(first: Bool[np.ndarray, " T"]) -> Coded:
    """Return labels for episodes that lie end to end, given their first rows."""
    codes = first.cumsum(dtype=np.int32) - 1
    return Coded(codes, range(int(codes[-1]) + 1))
