"""Columns that describe each step by measurements or categories, and not by one label."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from jaxoff.logs.labels import Coded, Label, renumbered, to_array, unite, without
from jaxoff.logs.roles import read_labels
from jaxoff.logs.rows import RawRows
from jaxoff.logs.tables.column import BLANKS, Column, ranks
from jaxoff.logs.tables.table import Table

MATRIX = "features"  # Under this name, a rule gets all the numeric columns side by side.
_SAMPLE = 10_000
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Feature(NamedTuple):
    """Numbers, with NaN for a missing one; or indices into `levels`, with -1 for a missing one."""

    values: Shaped[np.ndarray, " P"]
    levels: Sequence[Label] | None = None

    def at(self, rows: Any) -> "Feature":
        """Return some of its rows."""
        return self._replace(values=self.values[rows])

    @property
    def missing(self) -> Bool[np.ndarray, " P"]:
        return np.isnan(self.values) if self.levels is None else self.values < 0


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """A log's features: a row for each of its T steps, and then one for each of its N episodes.

    Attributes:
        columns: Each feature, by name.
        closed: The episodes whose own row holds what followed their last step.
    """

    columns: Mapping[str, Feature]
    closed: Bool[np.ndarray, " N"]

    def selected(self, steps: Int[np.ndarray, " U"], episodes: Int[np.ndarray, " M"]) -> "Features":
        """Return the rows of these steps and episodes."""
        first = len(next(iter(self.columns.values())).values) - len(self.closed)
        rows = np.append(steps, first + episodes)
        return Features(
            {name: x.at(rows) for name, x in self.columns.items()}, self.closed[episodes]
        )


class FeatureRows(Mapping):
    """What a user's function gets: an array for each feature, made when it is asked for."""

    def __init__(self, columns: Mapping[str, Feature]) -> None:
        self.columns = columns

    def __getitem__(self, name: str) -> np.ndarray:
        if name == MATRIX and name not in self.columns:
            numeric = [x.values for x in self.columns.values() if x.levels is None]
            return np.stack(numeric, axis=1) if numeric else np.zeros((0, 0))
        if name not in self.columns:
            raise ValueError(
                f"the policy asks for {name!r}, but gets only {', '.join(map(repr, self))}. To let "
                "it see another column, add that to features (--features)"
            )
        values, levels = feature = self.columns[name]
        if levels is None:
            return values.copy()
        return to_array([*levels, None] if feature.missing.any() else levels)[values]

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def read_names(features: Any) -> list[str]:
    """Check the `features` option of a table."""
    names = [features] if isinstance(features, str) else features
    if names is None or names is False:
        return []
    if not hasattr(names, "__len__") or not len(names):
        raise TypeError(f"features must be a list of the table's columns, got {features!r}")
    return list(dict.fromkeys(map(str, names)))


def read_feature(column: Column) -> Feature:
    """Read numbers, or else categories. Text that is mostly numbers must be nothing else."""
    if column.kind == "VARCHAR" and column.index in column.table.untyped:
        sample = Column(column.table, column.index, _SAMPLE)
        words = without(sample.labels(complete=False), BLANKS).codes >= 0
        numeric = 2 * sample.quantities().count() > words.sum()
    else:
        numeric = column.holds_numbers()
    return Feature(column.numbers(complete=False)) if numeric else Feature(*_levels(column))


def _levels(column: Column) -> Coded:
    # "None" is as often a category, such as no medication, and then behaves like one anyway.
    codes, labels = without(read_labels(column, "state"), BLANKS - {"None"})
    levels, _, places = unite((), labels)
    return Coded(renumbered(codes, places), levels)


@dataclasses.dataclass(frozen=True)
class RawFeatures:
    """A table's features in each row, followed by its `next_` columns if it has them all."""

    columns: Mapping[str, Feature]
    size: int
    onward: bool

    @classmethod
    def read(cls, table: Table, names: Sequence[str], size: int) -> "RawFeatures":
        """Read the named columns. They keep the names by which they were asked for."""
        columns = {name: read_feature(Column(table, table.require(name))) for name in names}
        places = [table.find(f"next_{name}") for name in names]
        for name, place in zip(names, places, strict=True) if None not in places else ():
            assert place is not None
            columns[name] = _joined(columns[name], Column(table, place))
        return cls(columns, size, bool(names) and None not in places)

    def as_states(self, rows: RawRows) -> RawRows:
        """Stand in for the state, so that next columns show whether rows follow each other."""
        if not self.onward:
            return rows
        codes = row_codes([x.values for x in self.columns.values()])
        labels = range(codes.max() + 1)
        now, following = (Coded(x, labels) for x in np.split(codes, 2))
        return rows.changed(state=now, next_state=following)

    def restored(self, rows: RawRows, source: RawRows) -> RawRows:
        """Undo `as_states` on rows that are now in order, having checked that they are."""
        if not self.onward:
            return rows
        assert rows.next_state is not None
        rows.refuse(
            ~rows.last & (rows.next_state.codes != np.roll(rows.state.codes, -1)),
            "episode",
            "the next_ columns of the features differ from the next row. If the rows are shuffled "
            "transitions, pass columns={'episode': None} (--columns episode=)",
        )
        state, following = source.state, source.next_state
        following = state if following is None and len(state.labels) == 1 else following
        moved = (x and Coded(x.codes[rows.places], x.labels) for x in (state, following))
        return rows.changed(**dict(zip(("state", "next_state"), moved, strict=True)))

    def of_steps(self, ordered: RawRows, steps: RawRows) -> Features | None:
        """Return the features of `steps`. Among the `ordered` rows, one may follow a last step."""
        if not self.columns:
            return None
        last = steps.places[steps.last]
        after = np.full(self.size, -1)
        after[ordered.places] = np.where(ordered.last, -1, np.roll(ordered.places, -1))
        final = last + self.size if self.onward else after[last]
        rows = np.append(steps.places, np.where(final >= 0, final, last))
        columns = {name: x.at(rows) for name, x in self.columns.items()}
        blank = np.all([x.missing[len(steps) :] for x in columns.values()], axis=0)
        return Features(columns, (final >= 0) & ~blank)


def _joined(now: Feature, column: Column) -> Feature:
    if now.levels is None:
        return Feature(np.append(now.values, column.numbers(complete=False)))
    codes, labels = _levels(column)
    levels, own, theirs = unite(now.levels, labels)
    return Feature(np.append(renumbered(now.values, own), renumbered(codes, theirs)), levels)


def row_codes(columns: Sequence[Shaped[np.ndarray, " P"]]) -> Int[np.ndarray, " P"]:
    """Number the distinct rows of some columns of numbers, by a 64-bit hash."""
    total = np.zeros(len(columns[0]), np.uint64)
    for x in columns:
        # Adding 0 makes -0 into 0, and all kinds of NaN become one.
        bits = np.where(np.isnan(x), np.nan, x.astype(np.float64) + 0).view(np.uint64)
        total = (total ^ bits ^ (bits >> 32)) * _MIXER
        total ^= total >> 29
    return ranks(total.view(np.int64))
