"""An open table, whose columns are converted only when they are asked for."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jaxoff.logs.labels import Label


def folded(name: object) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


class Stored(NamedTuple):
    """A query for one column `x`, and its type. If there are `labels`, it holds their indices."""

    query: str
    kind: str
    labels: Sequence[Label] | None = None


def _counting_from_0(row: int) -> str:
    return f"row {row} (counting from 0)"


@dataclasses.dataclass(frozen=True)
class Table:
    """An open source.

    Attributes:
        connection: Its DuckDB connection.
        name: What errors call it.
        header: The columns' names.
        select: Takes a column's position, and a number of leading rows or None, to its values.
        place: Describes a row for an error message, in the terms that suit the source.
        untyped: The columns that were stored as text, whatever they hold.
        partitions: The columns whose values are the names of folders.
        commas: Whether commas separate its cells, so that its decimal mark is a point by default.
        decimal: The decimal mark, if the user stated one.
    """

    connection: Any
    name: str
    header: Sequence[str]
    select: Callable[[int, int | None], Stored]
    place: Callable[[int], str] = _counting_from_0
    untyped: Collection[int] = ()
    partitions: Collection[int] = ()
    commas: bool = True
    decimal: str | None = None

    def find(self, name: str) -> int | None:
        """Return the position of a column: the one with this name, or else one spelled alike."""
        found = [i for i, column in enumerate(self.header) if column == name]
        found = found or [i for i, x in enumerate(self.header) if folded(x) == folded(name) != ""]
        if len(found) > 1:
            raise ValueError(f"{self.name} has {len(found)} columns that could be {name!r}")
        return found[0] if found else None

    def require(self, name: str) -> int:
        """Return the position of a column that must be there."""
        if (column := self.find(name)) is None:
            raise ValueError(self.lacks(name))
        return column

    def lacks(self, *names: str) -> str:
        """Say that these columns are not there, and which are."""
        wanted, present = " or ".join(map(repr, names)), ", ".join(map(repr, self.header[:30]))
        return f"{self.name} has no column {wanted}; it has {present}"

    def error(self, columns: Sequence[int], row: int, message: str) -> ValueError:
        """Return an error that names the source, the columns and the row."""
        names = ", ".join(repr(self.header[column]) for column in columns)
        where = f", column {names}" if columns else ""
        return ValueError(f"{self.name}{where}, {self.place(row)}: {message}")


def from_source(connection: Any, name: str, **details: Any) -> Table:
    """Return what the connection has under the name `source`."""
    relation = connection.sql("FROM source")
    kinds = list(map(str, relation.types))

    def select(column: int, limit: int | None) -> Stored:
        query = f"SELECT #{column + 1} AS x FROM source"
        return Stored(query if limit is None else f"{query} LIMIT {limit}", kinds[column])

    return Table(connection, name, details.pop("header", relation.columns), select, **details)
