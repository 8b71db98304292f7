"""The columns that have no role, on a sample of the rows."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator

import numpy as np
from jaxtyping import Bool, Int

from jaxoff.logs.ordering import CLOCK_FROM
from jaxoff.logs.rows import RawRows
from jaxoff.logs.tables.column import Column, ranks
from jaxoff.logs.tables.table import Table
from jaxoff.runtime import run_heads, run_starts
from jaxoff.runtime.distinct import distinct

_MOST_CELLS, _MOST_ROWS, _FEWEST_ROWS = 2**20, 2**15, 2**11
_FEWEST_RUNS, _MOST_COLUMNS = 20, 64
_KEY = re.compile(r"id$|user|time|date", re.IGNORECASE)
_YEARS = 10**14  # Microseconds. A time that is nearer to 1970 is a duration or a time of day.


@dataclasses.dataclass(frozen=True)
class Spare:
    """A column without a role, and the ordered rows of the log on which it is examined.

    Attributes:
        groups: Each row's value as a number, in the values' order if they have one; -1 if missing.
        readings: Its values as numbers or times, in each way that they can be read.
        timed: Whether they are written as dates, times or durations.
        dated: Whether they are dates, or as large as Unix times.
    """

    column: Column
    rows: RawRows
    groups: Int[np.ndarray, " T"]
    readings: list[np.ma.MaskedArray]
    timed: bool
    dated: bool

    @property
    def name(self) -> str:
        return self.column.name

    @functools.cached_property
    def constant(self) -> bool:
        """Whether each episode has one value."""
        return not (run_starts(self.groups) & ~self.rows.first).any()

    def refuse(self, bad: Bool[np.ndarray, " T"], problem: str, otherwise: str) -> None:
        """Raise at the first bad row. `otherwise` says when to ignore the column."""
        option = f"columns={{'ignore': {self.name!r}}} (--columns ignore=...)"
        message = f"{problem}. If {otherwise}, pass {option}"
        raise self.column.table.error(
            [self.column.index], int(self.rows.places[bad].min()), message
        )


def spares(table: Table, used: Collection[int], rows: RawRows, *, varying: bool) -> Iterator[Spare]:
    """Yield the other columns on the source's first rows, or if those tell little, on a spread.

    Those that change within episodes are left out unless the `varying` ones are wanted.
    """
    import duckdb

    others = [i for i in range(len(table.header)) if i not in used]
    if len(others) > _MOST_COLUMNS:  # Keys and clocks stand at a table's edges, or are named so.
        edges = {*others[: _MOST_COLUMNS // 2], *others[-_MOST_COLUMNS // 2 :]}
        others = [i for i in others if i in edges or _KEY.search(table.header[i])]
    if not others:
        return
    size = int(np.clip(_MOST_CELLS // len(others), _FEWEST_ROWS, _MOST_ROWS))
    whole, moved = len(rows) <= size, rows.origin is not None
    head = (
        rows
        if whole
        else rows.taken(np.flatnonzero(rows.places < size) if moved else np.arange(size))
    )

    @functools.cache
    def spread() -> RawRows:
        stride = -(-len(rows) // size) | 1
        return rows.taken(np.flatnonzero(rows.episode.codes % stride == 0)[: 2 * size])

    for index in others:
        # Nothing is needed from these columns, so one that cannot be read is no error.
        with contextlib.suppress(duckdb.Error, ValueError, TypeError, NotImplementedError):
            column, sample = Column(table, index, size), head
            groups = column.groups()
            if not varying and (run_starts(groups[head.places]) & ~head.first).any():
                continue
            # Where episodes run side by side, the first rows hold only scraps of them.
            if not whole and ((moved and varying) or run_starts(groups).sum() < _FEWEST_RUNS):
                column = Column(table, index)
                if not column.varies():
                    continue
                sample, groups = spread(), column.groups()
            yield _examined(column, sample, groups)


def _examined(column: Column, rows: RawRows, groups: Int[np.ndarray, " U"]) -> Spare:
    places, readings, least = rows.places, column.times(), _YEARS * 1000 ** ("_NS" in column.kind)
    timed = bool(readings)
    if not timed and column.holds_numbers():
        least = 100 * CLOCK_FROM
        with contextlib.suppress(ValueError):  # The decimal mark may be ambiguous.
            readings = [column.quantities()]
    readings, groups = [x[places] for x in readings], groups[places]
    if not readings or readings[0].count() < max(0.9 * (groups >= 0).sum(), 1):
        return Spare(column, rows, ranks(np.ma.masked_less(groups, 0)), [], False, False)
    dated = bool(np.median(abs(readings[0].compressed())) >= least)
    return Spare(column, rows, ranks(readings[0]), readings, timed, dated)


def together(*keys: Int[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
    """Number the distinct combinations of some keys, each of which is at least -1."""
    codes = np.zeros(len(keys[0]), np.int32)
    for key in keys:
        codes = distinct(codes * np.int64(int(key.max(initial=0)) + 2) + key + 1)[1]
    return codes


def num_distinct(*keys: Int[np.ndarray, " T"]) -> int:
    """Count the distinct combinations of some keys."""
    return int(together(*keys).max(initial=-1)) + 1


def paths(rows: RawRows, *more: Int[np.ndarray, " T"]) -> Int[np.ndarray, " N"]:
    """Number the distinct episodes, by a hash of their states, their actions and `more`."""
    step = np.arange(len(rows)) - run_heads(rows.first)
    codes = together(step, rows.state.codes, rows.action.codes, *more)
    words = np.random.default_rng(0).integers(2**63, size=codes.max() + 1, dtype=np.uint64)
    return distinct(np.add.reduceat(words[codes], np.flatnonzero(rows.first)))[1]


def z_score(terms: np.ndarray) -> float:
    """Return a sum of independent terms in standard deviations, if their mean were 0."""
    return float(terms.sum() / (np.sqrt((terms.astype(float) ** 2).sum()) or 1))
