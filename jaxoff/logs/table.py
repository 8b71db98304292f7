"""Takes checked NumPy columns out of a DuckDB table.

Queries refer to a column by its position, so no name, path or label is ever part of one.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Shaped

from jaxoff.logs import labels
from jaxoff.logs.labels import Coded
from jaxoff.logs.text import NUMBER_PATTERNS, Body, folded
from jaxoff.runtime.distinct import distinct, take

_INTEGERS = {u + size + "INT" for u in ("", "U") for size in ("TINY", "SMALL", "BIG")}
_INTEGERS |= {"INTEGER", "UINTEGER"}
_FLOATS = {"FLOAT", "DOUBLE"}
# Spreadsheets write booleans in their user's language.
_TRUE = "true t yes y 1 1.0 1,0 wahr vrai verdadero vero waar verdadeiro"
_FALSE = "false f no n 0 0.0 0,0 falsch faux falso onwaar"
_FLAGS = dict.fromkeys(_TRUE.split(), 1) | dict.fromkeys(_FALSE.split(), 0)
_ISO_TIME = r"^[0-9]{4}[-/][0-9]"
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATES = (
    ("%d/%m/%y", "%d/%m/%Y", "%d.%m.%y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%y"),
    ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y", "%b %d, %Y", "%m/%Y", "%b %Y", "%B %Y"),
)
_enums = itertools.count()


@dataclasses.dataclass(frozen=True)
class Table:
    """An open source. Its methods take a column's position, and raise on a bad value."""

    connection: Any
    name: str
    header: Sequence[str]
    body: Body | None
    decimal: str | None

    def find(self, name: str) -> int | None:
        """Return the position of a column: the one with this name, or else one spelled alike."""
        found = [i for i, column in enumerate(self.header) if column == name]
        found = found or [i for i, x in enumerate(self.header) if folded(x) == folded(name) != ""]
        if len(found) > 1:
            raise ValueError(f"{self.name} has {len(found)} columns that could be {name!r}")
        return found[0] if found else None

    def place(self, row: int) -> str:
        """Describe a row's position for an error message, in the terms that suit its source."""
        if self.body is None:
            return f"row {row} (counting from 0)"
        line = self.body.line(row)
        return f"row {row + 1}" + (f" (line {line})" if line else "")

    def error(self, columns: Sequence[int], row: int, message: str) -> ValueError:
        """Return an error that names the source, the columns and the row."""
        names = ", ".join(repr(self.header[column]) for column in columns)
        return ValueError(f"{self.name}, column {names}, {self.place(row)}: {message}")

    def refuse(self, bad: Bool[np.ndarray, " T"], column: int, message: str) -> None:
        """Raise at the first bad row, showing its value."""
        if bad.any():
            row = int(bad.argmax())
            (value,) = self._rows(f"SELECT #{column + 1} FROM source LIMIT 1 OFFSET {row}")[0]
            absent = value is None or value != value or value == ""
            problem = "the value is missing" if absent else f"{value!r} {message}"
            raise self.error([column], row, problem)

    @functools.cached_property
    def _types(self) -> list[str]:
        return list(map(str, self.connection.sql("FROM source").types))

    def _rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self.connection.execute(query, parameters).fetchall()

    def _fetch(self, expression: str, *parameters: object) -> np.ndarray:
        query = f"SELECT {expression} AS x FROM source"
        return self.connection.sql(query, params=parameters).fetchnumpy()["x"]

    def is_empty(self) -> bool:
        """Tell whether there are no rows."""
        return not self._rows("SELECT 1 FROM source LIMIT 1")

    def labels(self, column: int, *, complete: bool = True) -> Coded:
        """Read labels, as they were typed."""
        kind = self._types[column]
        if kind in _INTEGERS:
            coded = labels.encode(self._integers(column))
        elif kind in _FLOATS or kind == "BOOLEAN":
            values = self._fetch(f"#{column + 1}")
            if kind in _FLOATS:
                message = "is too large for a float to keep ids apart; store integers or text"
                self.refuse(labels.beyond_precision(np.ma.filled(values, 0)), column, message)
            coded = labels.encode(values)
        else:
            coded = self._text_labels(column)
        if complete and coded.codes.min() < 0:
            self.refuse(coded.codes < 0, column, "is missing")
        return coded

    def _integers(self, column: int) -> np.ndarray:
        low, high = self._rows(f"SELECT min(#{column + 1}), max(#{column + 1}) FROM source")[0]
        # Allocating memory takes most of the time. Two spare bits keep differences from
        # overflowing.
        bits = max(-(low or 0), high or 0).bit_length() + 2
        kind = "::INT1" if bits <= 8 else "::INT2" if bits <= 16 else "::INT4" * (bits <= 32)
        return self._fetch(f"#{column + 1}{kind}")

    def _text_labels(self, column: int) -> Coded:
        # An enum turns text into codes inside DuckDB, which makes no Python object for each row.
        kind, enum = self._types[column], f"labels{next(_enums)}"
        text = f"nullif(#{column + 1}::VARCHAR, '')"
        found = f"SELECT DISTINCT x FROM (SELECT {text} AS x FROM source) WHERE x NOTNULL"
        self.connection.execute(f"CREATE TYPE {enum} AS ENUM ({found} ORDER BY x)")
        texts = self._rows(f"SELECT enum_range(NULL::{enum})")[0][0]
        codes = self._fetch(f"coalesce(enum_code({text}::{enum})::INTEGER, -1)")
        if kind.endswith("]") or kind.startswith(("STRUCT", "TUPLE")):
            values = dict(self._rows(f"SELECT DISTINCT {text}, #{column + 1} FROM source"))
            return Coded(codes, [labels.plain(values[x]) for x in texts])
        return Coded(
            codes, texts if kind == "VARCHAR" and not self.body else labels.from_text(texts)
        )

    def flags(self, column: int) -> Bool[np.ndarray, " T"]:
        """Read booleans, also from 0 and 1 or from words."""
        if self._types[column] == "BOOLEAN":
            values = self._fetch(f"#{column + 1}")
            self.refuse(np.ma.getmaskarray(values), column, "is missing")
            return np.ma.getdata(values)
        codes, words = self.labels(column)
        meaning = np.array([_FLAGS.get(str(word).strip().lower(), -1) for word in words], np.int8)
        values = take(meaning, codes)
        self.refuse(values < 0, column, "is neither true nor false")
        return values.view(bool)

    def numbers(self, column: int) -> Float[np.ndarray, " T"]:
        """Read finite numbers."""
        if self._types[column] == "VARCHAR":
            values = self._parsed(column)
        else:
            values = self._fetch(f"TRY_CAST(#{column + 1} AS DOUBLE)")
        values = np.ma.filled(values, np.nan)
        self.refuse(~np.isfinite(values), column, "is not a finite number")
        return values

    def _parsed(self, column: int) -> Float[np.ndarray, " T"]:
        """Read text with the decimal mark that suits the whole column."""
        commas = self.body is None or self.body.separator == ","
        if self.decimal is None and commas:
            values = self._fetch(f"TRY_CAST(#{column + 1} AS DOUBLE)")
            if not np.ma.is_masked(values):
                return values
        self._check_currency(column)
        readings = [self._with_mark(column, mark) for mark in self.decimal or ".,"]
        best = min(readings, key=lambda values: np.isnan(values).sum())
        if len(readings) == 2 and not np.isnan(readings).any():
            message = (
                "is ambiguous, as its mark may set off decimals or thousands; "
                "name the decimal mark with decimal='.' or decimal=',' (--decimal)"
            )
            self.refuse(readings[0] != readings[1], column, message)
        return best

    def _check_currency(self, column: int) -> None:
        sign = rf"unicode(regexp_extract(#{column + 1}, '\p{{Sc}}'))"
        signs = np.ma.filled(self._fetch(sign), -1)
        other = (signs > 0) & (signs != signs[np.argmax(signs > 0)])
        self.refuse(other, column, "is in another currency than the rows above")

    def _with_mark(self, column: int, mark: str) -> Float[np.ndarray, " T"]:
        # Accountants write a negative number as (5) or 5-.
        text = rf"regexp_replace(trim(#{column + 1}), '^\((.*)\)$|^(.*)-$', '-\1\2')"
        digits = f"regexp_replace(replace({text}, chr(8722), '-'), $2, '', 'g')"
        number = f"TRY_CAST(replace({digits}, ',', '.') AS DOUBLE)"
        scaled = f"{number} / if(ends_with({text}, '%'), 100, 1)"
        query = f"if(regexp_full_match({text}, $1), {scaled}, NULL)"
        return np.ma.filled(self._fetch(query, NUMBER_PATTERNS[mark], f"[^-0-9eE{mark}]"), np.nan)

    def moments(self, column: int) -> tuple[Shaped[np.ndarray, " T"], bool]:
        """Read numbers or times that order the rows, and tell whether they are whole numbers."""
        kind, x = self._types[column], f"#{column + 1}"
        if kind == "VARCHAR" and self._any(f"regexp_matches({x}, $1)", _ISO_TIME):
            time = f"coalesce(TRY_CAST({x} AS TIMESTAMPTZ), try_strptime({x}, '%Y-%m'))"
            query = f"if(regexp_matches({x}, $1), epoch_us({time}), NULL)"
            values, whole = self._fetch(query, _ISO_TIME), False
        elif kind == "VARCHAR" and (dates := self._dates(column)) is not None:
            values, whole = dates, False
        elif kind.startswith(("DATE", "TIME", "INTERVAL")):
            values = self._fetch(f"epoch_ns({x})" if "_NS" in kind else f"epoch_us({x})")
            whole = False
        elif kind in _INTEGERS:
            values, whole = self._integers(column), True
        elif kind == "VARCHAR" and not self._any(f"NOT regexp_full_match({x}, '-?[0-9]+')"):
            values, whole = self._fetch(f"TRY_CAST({x} AS BIGINT)"), True
        else:
            values = self._parsed(column) if kind == "VARCHAR" else self._fetch(f"{x}::DOUBLE")
            values = np.ma.masked_invalid(values)
            whole = bool((np.ma.filled(values, 0) % 1 == 0).all())
        message = "is neither a number nor a time written as 2024-01-31 18:30:00"
        self.refuse(np.ma.getmaskarray(values), column, message)
        return np.ma.getdata(values), whole

    def _dates(self, column: int) -> np.ndarray | None:
        """Read dates that start with the day or the month, if the first row is one."""
        queries = []
        for dates in _DATES:
            formats = [date + clock for date in dates for clock in _CLOCKS]
            query = f"epoch_us(try_strptime(#{column + 1}, {formats}))"
            if self._rows(f"SELECT {query} FROM source LIMIT 1")[0][0] is not None:
                queries.append(query)
        readings = sorted(map(self._fetch, queries), key=np.ma.count_masked)
        if len(readings) == 2 and not np.ma.is_masked(readings[1]):
            ranks = [distinct(np.ma.getdata(values))[1] for values in readings]
            message = "is ambiguous, as the day or the month may come first; write 2024-01-31"
            self.refuse(ranks[0] != ranks[1], column, message)
        return readings[0] if readings else None

    def _any(self, condition: str, *parameters: object) -> bool:
        return bool(self._rows(f"SELECT 1 FROM source WHERE {condition} LIMIT 1", *parameters))
