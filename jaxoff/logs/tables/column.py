"""Reads one column as labels, flags, numbers or times.

Queries call every column `x`, so no name, path or label is ever part of one.
"""

import decimal
import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from jaxoff.logs import labels
from jaxoff.logs.labels import Coded, Label
from jaxoff.logs.tables.table import Table
from jaxoff.runtime.distinct import distinct, take

BLANKS = frozenset({"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "None", "null", "NULL", "\\N"})
_INTEGERS = {u + size + "INT" for u in ("", "U") for size in ("TINY", "SMALL", "BIG")}
_INTEGERS |= {"INTEGER", "UINTEGER"}
_FLOATS = {"FLOAT", "DOUBLE"}
# A number with the decimal mark {0}, whose thousands may be set apart by {1}, a space or a tick.
_NUMBER = (
    r"[-+]?(([0-9]+|[1-9][0-9]{{0,2}}([{1}'\x{{2019}}\p{{Zs}}][0-9]{{3}})+)([{0}][0-9]*)?"
    r"|[{0}][0-9]+)([eE][-+]?[0-9]+)?\p{{Zs}}?%?"
)
_NUMBERS = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_PLAIN_DATES = ("%Y/%m", "%m/%Y", "%b %Y", "%d %b %Y", "%d/%b/%y", "%d/%b/%Y", "%b %d, %Y")
_DATES = ("%d/%m/%y", "%d/%m/%Y", *_PLAIN_DATES), ("%m/%d/%y", "%m/%d/%Y")
_names = itertools.count()


class Column:
    """A table's column, or its first `limit` rows. A value that cannot be read raises."""

    def __init__(self, table: Table, index: int, limit: int | None = None) -> None:
        self.table, self.index, self.name = table, index, table.header[index]
        query, kind, self._objects = table.select(index, limit)
        if kind.startswith(("ENUM", "JSON")):
            text = "x ->> '$'" if kind == "JSON" else "x::VARCHAR"
            query, kind = f"SELECT {text} AS x FROM ({query})", "VARCHAR"
        self.kind, self._values = kind, f"({query})"

    def _rows(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        return self.table.connection.execute(query, parameters).fetchall()

    def _fetch(self, expression: str, *parameters: object) -> np.ndarray:
        query = f"SELECT {expression} AS y FROM {self._values}"
        return self.table.connection.sql(query, params=parameters).fetchnumpy()["y"]

    def _first(self, expression: str, *parameters: object) -> Any:
        """Evaluate an expression on the first value that is not missing."""
        found = f"FROM {self._values} WHERE x NOTNULL AND x::VARCHAR NOT IN ('', 'NA') LIMIT 1"
        rows = self._rows(f"SELECT {expression} FROM ({found})", *parameters)
        return rows[0][0] if rows else None

    def _any(self, condition: str) -> bool:
        return bool(self._rows(f"SELECT 1 FROM {self._values} WHERE {condition} LIMIT 1"))

    def size(self) -> int:
        """Return the number of rows."""
        return self._rows(f"SELECT count(*) FROM {self._values}")[0][0]

    def varies(self) -> bool:
        """Tell whether it has more than one value."""
        return self._any(f"x IS DISTINCT FROM (SELECT x FROM {self._values} LIMIT 1)")

    def holds_numbers(self) -> bool:
        """Tell whether the column is numeric, or is untyped and starts with a number."""
        if self.kind != "VARCHAR":
            return self._objects is None and self.kind.startswith((*_INTEGERS, *_FLOATS, "DECIMAL"))
        either = "|".join(_NUMBERS.values())
        return self.index in self.table.untyped and bool(
            self._first("regexp_full_match(x, $1)", either)
        )

    def refuse(self, bad: Bool[np.ndarray, " T"], message: str = "is missing") -> None:
        """Raise at the first bad row, showing its value."""
        if bad.any():
            row = int(bad.argmax())
            shown = "x::VARCHAR" if self.kind.startswith("TIME") else "x"
            (value,) = self._rows(f"SELECT {shown} FROM {self._values} LIMIT 1 OFFSET {row}")[0]
            absent = value is None or value != value or value == ""
            problem = "the value is missing" if absent else f"{value!r} {message}"
            raise self.table.error([self.index], row, problem)

    def groups(self) -> Int[np.ndarray, " T"]:
        """Number the distinct values in no special order, with -1 for a missing one."""
        return ranks(self._fetch("if(x ISNULL, NULL, hash(x))"))

    def labels(self, *, complete: bool = True) -> Coded:
        """Read labels, as they were typed."""
        if self._objects is not None:
            coded = Coded(np.ma.filled(self._fetch("x::INTEGER"), -1), self._objects)
        elif self.kind in _INTEGERS:
            coded = labels.encode(self._integers())
        elif self.kind in _FLOATS or self.kind == "BOOLEAN":
            values = self._fetch("x")
            if self.kind in _FLOATS:
                message = "is too large for a float to keep ids apart; store integers or text"
                self.refuse(labels.beyond_precision(np.ma.filled(values, 0)), message)
            coded = labels.encode(values)
        else:
            coded = self._text_labels()
        if complete and coded.codes.min() < 0:
            self.refuse(coded.codes < 0)
        return coded

    def _integers(self) -> np.ndarray:
        low, high = self._rows(f"SELECT min(x), max(x) FROM {self._values}")[0]
        # Allocating memory takes most of the time. Two spare bits keep differences from
        # overflowing.
        bits = max(-(low or 0), high or 0).bit_length() + 2
        kind = "::INT1" if bits <= 8 else "::INT2" if bits <= 16 else "::INT4" * (bits <= 32)
        return self._fetch(f"x{kind}")

    def _text_labels(self) -> Coded:
        # An enum turns text into codes inside DuckDB, which makes no Python object for each row.
        kind, enum, text = self.kind, f"labels{next(_names)}", "nullif(x::VARCHAR, '')"
        found = f"SELECT DISTINCT y FROM (SELECT {text} AS y FROM {self._values}) WHERE y NOTNULL"
        self.table.connection.execute(f"CREATE TYPE {enum} AS ENUM ({found} ORDER BY y)")
        texts = self._rows(f"SELECT enum_range(NULL::{enum})")[0][0]
        codes = self._fetch(f"coalesce(enum_code({text}::{enum})::INTEGER, -1)")
        if kind.endswith("]") or kind.startswith(("STRUCT", "TUPLE")):
            values = dict(self._rows(f"SELECT DISTINCT {text}, x FROM {self._values}"))
            exact = np.float32 if kind.startswith("FLOAT[") else lambda x: x
            return Coded(codes, [labels.plain(exact(values[x])) for x in texts])
        if kind.startswith("DECIMAL"):
            return Coded(codes, [labels.plain(decimal.Decimal(x)) for x in texts])
        typed = kind == "VARCHAR" and self.index not in self.table.untyped
        return Coded(codes, texts if typed else labels.from_text(texts))

    def flags(self) -> Shaped[np.ndarray, " T"]:
        """Read booleans. If any is missing, they come as integers, with -1 for those."""
        if self.kind == "BOOLEAN":
            values = self._fetch("x")
            return np.ma.filled(values.astype(np.int8), -1) if np.ma.is_masked(values) else values
        codes, words = self.labels(complete=False)
        values = take(np.array([*map(self._meaning, words[:100]), *[2] * len(words[100:]), -1],
                               np.int8), codes)  # fmt: skip
        self.refuse(values > 1, "is neither true nor false; write true or false, or 1 or 0")
        return values if values.min() < 0 else values.view(bool)

    def _meaning(self, word: Label) -> int:
        if word in BLANKS:
            return -1
        text = str(word).strip().removesuffix(".0").removesuffix(",0")
        return self._rows("SELECT coalesce(TRY_CAST($1 AS BOOLEAN)::INT1, 2)", text)[0][0]

    def numbers(self, *, complete: bool = True) -> Float[np.ndarray, " T"]:
        """Read finite numbers. Unless they must be `complete`, a missing one is NaN."""
        values = self._floats()
        if not np.isfinite(values).all():
            bad = ~np.isfinite(values)
            if not complete:
                bad &= ~self._fetch("coalesce(x::VARCHAR, '') IN $1", ["", *BLANKS])
            message = "is not a finite number; write plain numbers, without units or currency signs"
            self.refuse(bad, message)
        return values

    def _floats(self) -> Float[np.ndarray, " T"]:
        """Read numbers with the decimal mark that suits the whole column, and NaN for the rest."""
        if self._objects is not None:
            self.refuse(self.labels().codes >= 0, "stands for a list, not for a number")
        mark, text = self.table.decimal, self.kind == "VARCHAR"
        if not text or (mark is None and self.table.commas):
            values = self._fetch("TRY_CAST(x AS DOUBLE)")
            if not text or np.ma.count(values) == len(values) or not self._has_marks():
                return np.ma.filled(values, np.nan)
        readings = [self._with_mark(x) for x in mark or ".,"]
        best, *rest = sorted(readings, key=lambda values: np.isnan(values).sum())
        if rest and np.array_equal(np.isnan(best), np.isnan(rest[0])):
            message = (
                "is ambiguous, as its mark may set off decimals or thousands; "
                "name the decimal mark with decimal='.' or decimal=',' (--decimal)"
            )
            self.refuse((best != rest[0]) & ~np.isnan(best), message)
        return best

    def _has_marks(self) -> bool:
        return self._any("TRY_CAST(x AS DOUBLE) ISNULL AND regexp_matches(x, '[0-9]')")

    def _with_mark(self, mark: str) -> Float[np.ndarray, " T"]:
        text = "replace(trim(x), chr(8722), '-')"
        number = f"TRY_CAST(replace(regexp_replace({text}, $2, '', 'g'), ',', '.') AS DOUBLE)"
        scaled = f"{number} / if(ends_with({text}, '%'), 100, 1)"
        query = f"if(regexp_full_match({text}, $1), {scaled}, NULL)"
        return np.ma.filled(self._fetch(query, _NUMBERS[mark], f"[^-0-9eE{mark}]"), np.nan)

    def times(self) -> list[np.ma.MaskedArray]:
        """Read dates or times as integers: once, twice if day and month can swap, or not at all."""
        if self.kind.startswith(("DATE", "TIME", "INTERVAL")):
            return [
                np.ma.asarray(self._fetch("epoch_ns(x)" if "_NS" in self.kind else "epoch_us(x)"))
            ]
        if self.kind != "VARCHAR" or not self._first(
            "regexp_matches(x, '[0-9][-/.: ].*[0-9]{2}|^[A-Za-z]+ [0-9]')"
        ):
            return []
        # DuckDB reads 31-01-24 as the year 31, so it is trusted only where the year comes first.
        iso = r"if(regexp_matches(x, '^[0-9]{4}[-/][0-9]'), TRY_CAST(x AS TIMESTAMPTZ), NULL)"
        nanoseconds = r"rpad(regexp_extract(x, ':[0-9]{2}\.[0-9]{6}([0-9]{1,3})', 1), 3, '0')::INT"
        fine = self._first(r"regexp_matches(x, '\.[0-9]{7}')")
        queries = [f"epoch_us({iso})" + (f" * 1000 + {nanoseconds}" if fine else "")]
        queries.append("epoch_us(if(regexp_matches(x, '^[0-9]+:'), TRY_CAST(x AS INTERVAL), NULL))")
        slashed = r"regexp_replace(regexp_replace(x, '^(\w+)[-.]', '\1/'), '^(\w+/\w+)[-.]', '\1/')"
        for dates in _DATES:
            formats = [date + clock for date in dates for clock in _CLOCKS]
            queries.append(f"epoch_us(try_strptime({slashed}, {formats}))")
        readings = [np.ma.asarray(self._fetch(x)) for x in queries if self._first(x) is not None]
        return [x for x in readings if x.count() == max(y.count() for y in readings)]

    def quantities(self) -> np.ma.MaskedArray:
        """Read numbers, with whole ones exact, and mask whatever is no number."""
        if self.kind in _INTEGERS and self._objects is None:
            return np.ma.asarray(self._integers())
        if self.kind == "VARCHAR" and not self._any("NOT regexp_full_match(x, '-?[0-9]+')"):
            return np.ma.asarray(self._fetch("TRY_CAST(x AS BIGINT)"))
        return np.ma.masked_invalid(self._floats())

    def moments(self) -> tuple[Shaped[np.ndarray, " T"], bool]:
        """Read numbers or times that order the rows, and tell whether they are whole numbers."""
        times = self.times()
        values = times[0] if times else self.quantities()
        if np.ma.is_masked(values):
            message = "is neither a number nor a time written as 2024-01-31 18:30:00"
            self.refuse(np.ma.getmaskarray(values), message)
        if len(times) == 2:
            first, second = (distinct(x.data)[1] for x in times)
            message = "is ambiguous, as the day or the month may come first; write 2024-01-31"
            self.refuse(first != second, message)
        whole = not times and (values.dtype.kind != "f" or bool((values.data % 1 == 0).all()))
        return values.data, whole


def ranks(values: Shaped[np.ndarray, " T"]) -> Int[np.ndarray, " T"]:
    """Number the distinct values in their order, with -1 for a masked one."""
    known, codes = ~np.ma.getmaskarray(values), np.full(len(values), -1, np.int32)
    codes[known] = distinct(np.ma.getdata(values)[known])[1]
    return codes
