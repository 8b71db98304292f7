"""Builds each row's state from a table's columns."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxoff.logs.labels import ABSENT, Coded, combine, encode, without
from jaxoff.logs.parts import Part, short
from jaxoff.logs.roles import Found, read_labels
from jaxoff.logs.rows import RawRows
from jaxoff.logs.tables.column import BLANKS, Column
from jaxoff.logs.tables.table import Table
from jaxoff.runtime import run_heads

UNKNOWN = "(unknown)"  # An earlier value from before the log joined the episode.


class Values(NamedTuple):
    """One part of each row's state and of its next state, with the numbers behind its bins."""

    part: Part
    now: Coded
    following: Coded | None = None
    measured: Float[np.ndarray, " T"] | None = None


@dataclasses.dataclass(frozen=True)
class States:
    """The parts of the state, for each row of the source."""

    values: Sequence[Values]
    size: int

    @classmethod
    def read(cls, table: Table, found: Found, size: int) -> Self:
        """Read what needs no order. A part that remembers gets its column's present value."""
        values, columns = [], iter(found.columns.get("next_state", ()))
        for part in found.parts:
            if part.column is None:
                values.append(Values(part, constant(size)))
                continue
            own = read_part(Column(table, table.require(part.column)), part)
            if not part.remembers and (index := next(columns, None)) is not None:
                following = read_part(Column(table, index), own.part, "next_state").now
                # R's or SQL's word for a missing value is one, unless a step starts there.
                blanks = BLANKS.intersection(following.labels).difference(own.now.labels)
                own = own._replace(following=without(following, blanks) if blanks else following)
            values.append(own)
        return cls(values, size)

    @property
    def remembers(self) -> bool:
        """Whether any part depends on earlier rows."""
        return any(x.part.remembers for x in self.values)

    @property
    def headings(self) -> list[str]:
        """The parts' descriptions, with the edges that quantiles turned out to have."""
        return [str(x.part) for x in self.values]

    def measured(self, rows: RawRows) -> dict[str, Float[np.ndarray, " U"]]:
        """Return these rows' numbers behind each binned part."""
        return {x.part.name: x.measured[rows.places] for x in self.values if x.measured is not None}

    def joined(self, *, memory: bool) -> dict[str, Coded | None]:
        """Return the state and the next state, with or without the parts that remember."""
        values = [x for x in self.values if memory or not x.part.remembers]
        following = [x.following for x in values if x.following is not None]
        state = combine([x.now for x in values]) if values else constant(self.size)
        shown = following and len(following) == len(values)
        return {"state": state, "next_state": combine(following) if shown else None}

    def remembering(self, rows: RawRows) -> tuple[Self, RawRows]:
        """Fill in the parts that remember, from rows that are in order."""
        if not self.remembers:
            return self, rows
        places, within = rows.places, np.arange(len(rows)) - run_heads(rows.first)
        if rows.joined is not None and rows.step is None:
            problem = "the rows are single transitions, which show no step number or earlier value"
            rows.refuse(rows.joined, "state", problem)
        number = within if rows.step is None else rows.step.astype(np.int64)

        def in_source(x: np.ndarray) -> Int[np.ndarray, " T"]:
            result = np.zeros(self.size, np.int64)
            result[places] = x
            return result

        def earlier(lag: int) -> Int[np.ndarray, " T"]:
            return in_source(np.where(within >= lag, np.roll(places, lag), -1 - (number >= lag)))

        def filled(x: Values) -> Values:
            if x.part.column is None:
                return _numbered(x.part, in_source(number))
            return _recalled(x, earlier(x.part.lag), earlier(x.part.lag - 1)) if x.part.lag else x

        states = dataclasses.replace(self, values=list(map(filled, self.values)))
        columns = states.joined(memory=True).items()
        moved = {role: x and Coded(x.codes[places], x.labels) for role, x in columns}
        return states, rows.changed(**moved)


def constant(size: int) -> Coded:
    """Return the labels of a role that has no column."""
    return Coded(np.zeros(size, np.int32), [ABSENT])


def read_part(column: Column, part: Part, role: str = "state") -> Values:
    """Read a column as labels, or into its part's bins."""
    if part.edges or part.quantiles:
        return _in_bins(part, column.numbers(complete=False))
    return Values(part, read_labels(column, role))


def _in_bins(part: Part, values: Float[np.ndarray, " T"]) -> Values:
    blank = np.isnan(values)
    if part.quantiles:
        levels = np.arange(1, part.quantiles) / part.quantiles
        known = values[~blank] if not blank.all() else np.zeros(1)
        edges = np.unique(np.quantile(known, levels, method="higher"))
        part = part._replace(edges=tuple(edges.tolist()), quantiles=0)
    names = bin_names(part)
    codes, bins = encode(np.ma.masked_array(np.searchsorted(part.edges, values, "right"), blank))
    return Values(part, Coded(codes, [names[x] for x in bins]), measured=values)


def bin_names(part: Part) -> list[str]:
    """Return the labels of a part's bins."""
    ends = itertools.pairwise(map(short, (-np.inf, *part.edges, np.inf)))
    return [f"[{low}, {high})" for low, high in ends]


def inside(bin_label: str) -> float:
    """Return a number in a bin, or NaN for what is no bin."""
    if not bin_label.startswith("["):
        return np.nan
    low, high = map(float, bin_label[1:-1].split(","))
    return low if low > -np.inf else float(np.nextafter(high, low))


def _numbered(part: Part, number: Int[np.ndarray, " T"]) -> Values:
    now, following = (np.minimum(x, part.cap or x) for x in (number, number + 1))
    if not (part.edges or part.quantiles):
        return Values(part, encode(now), encode(following))
    own = _in_bins(part, now.astype(float))
    return own._replace(following=_in_bins(own.part, following.astype(float)).now)


def _recalled(x: Values, source: Int[np.ndarray, " T"], onward: Int[np.ndarray, " T"]) -> Values:
    """Take values from the rows `source`, where -1 is before the start and -2 before the log."""
    size = len(x.now.labels)
    codes, labels = np.append(x.now.codes, [size, size + 1]), [*x.now.labels, UNKNOWN, ABSENT]

    def at(rows: np.ndarray) -> Coded:
        found, used = encode(np.ma.masked_less(codes[rows], 0))
        return Coded(found, [labels[i] for i in used])

    measured = None if x.measured is None else np.append(x.measured, [np.nan] * 2)[source]
    return Values(x.part, at(source), at(onward), measured)
