"""Finds where the table starts in delimited text, and loads the rows below."""

import bisect
import csv
import dataclasses
import glob
import gzip
import io
import itertools
import json
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxoff.logs.tables.table import Table, folded, from_source

_SEPARATORS = ",;\t| "
HEADER_WITHIN, _LONGEST_HEADER, _LONGEST_LINE = 100, 100_000, 2**24
# Trimming by a set of characters is slow, so only cells with a tab pay for it. DuckDB takes a quote
# that follows several spaces for part of the cell.
_TRIMMED = r"""nullif(CASE
    WHEN contains({0}, chr(9)) THEN trim({0}, e' \t')
    WHEN prefix({0}, '  ') AND trim({0}) LIKE '"%"' THEN replace(trim({0})[2:-2], '""', '"')
    ELSE trim({0}) END, '')"""


class Header(NamedTuple):
    """The line that names the columns, and how many of the wanted ones it names."""

    line: int
    separator: str
    names: list[str]
    matches: int


@dataclasses.dataclass(frozen=True)
class Body:
    """A file's rows as plain UTF-8, each on its old line, with nothing above them.

    A last row, one cell too long, is added. A quote that is never closed swallows it, and would
    otherwise drop the rest of the file in silence.
    """

    name: str
    path: Path
    header: Header

    def _lines(self) -> Iterator[int]:
        with self.path.open(encoding="utf-8", newline="") as file:
            reader = csv.reader(file, delimiter=self.header.separator, skipinitialspace=True)
            line = 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line
                line = reader.line_num + 1

    def line(self, row: int) -> int | None:
        """Return the line on which a row starts."""
        try:
            return next(itertools.islice(self._lines(), row, None))
        except (csv.Error, StopIteration):
            return None


def copy_body(
    name: str, path: Path, copy: Path, wanted: Collection[str], encoding: str | None
) -> Body:
    """Copy what follows the header."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw, copy.open("w", encoding="utf-8", newline="") as out:
            file = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)[:4]))
            lines = list(itertools.islice(file, HEADER_WITHIN))
            header = find_header(lines, wanted)
            out.writelines(["\n" * (header.line + 1), *lines[header.line + 1 :]])
            shutil.copyfileobj(file, out)
            out.write(f"\n{header.separator * len(header.names)}end\n")
    except UnicodeError as error:
        raise ValueError(
            f"{name} is neither Parquet nor {encoding or 'UTF-8'} text ({error}); save it as CSV "
            "in UTF-8, or name its encoding, as in encoding='cp1252' (--encoding cp1252)"
        ) from None
    except (LookupError, EOFError, csv.Error) as error:
        raise ValueError(f"{name} cannot be read: {error}") from None
    if not header.names:
        raise ValueError(f"{name} is empty")
    return Body(name, copy, header)


def find_header(lines: Sequence[str], wanted: Collection[str]) -> Header:
    """Return the first line to name the most wanted columns."""
    keys, candidates = set(map(folded, wanted)), []
    for (at, line), separator in itertools.product(enumerate(lines), _SEPARATORS):
        if line.strip():
            # numpy.savetxt writes its header as a comment.
            text = line[:_LONGEST_HEADER].removeprefix("# " if separator == " " else "")
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            candidates.append(Header(at, separator, names, len(keys & set(map(folded, names)))))

    def fit(header: Header) -> tuple[int, int]:
        # Words in a title line must not outrank the header. A header that matches no wanted column
        # is still shown in the error.
        size, found = len(header.names), header.matches
        several = header.separator != " " and size > 1
        full = several and not found and 2 * sum(map(bool, header.names)) > size
        return found, size if full else several

    return max(candidates, key=fit, default=Header(0, ",", [], 0))


def load_text(
    connection: Any, name: str, bodies: Sequence[Body], constants: Sequence[Mapping[str, str]]
) -> Table:
    """Load files with the same columns end to end, adding each one's `constants` as columns."""
    header, ends = bodies[0].header, [0]
    more = [key for key in constants[0] if folded(key) not in map(folded, header.names)]
    width = len(header.names) + len(more)
    connection.execute(f"CREATE TABLE source ({', '.join(f'c{i} TEXT' for i in range(width + 1))})")
    for body, values in zip(bodies, constants, strict=True):
        order = _matched(body, bodies[0])
        ends.append(_append(connection, body, order, [values.get(x) for x in more], ends[-1]))

    def place(row: int) -> str:
        part = bisect.bisect_right(ends, row) - 1
        line, file = bodies[part].line(row - ends[part]), f"{bodies[part].name}, "
        where = f"row {row - ends[part] + 1}" + (f" (line {line})" if line else "")
        return file * (len(bodies) > 1) + where

    return from_source(
        connection, name, header=[*header.names, *more], place=place,
        untyped=range(width), commas=header.separator == ",",
    )  # fmt: skip


def _matched(body: Body, first: Body) -> list[int]:
    """Return where a file has each of the first file's columns."""
    ours, theirs = (list(map(folded, x.header.names)) for x in (body, first))
    if sorted(ours) != sorted(theirs):
        raise ValueError(
            f"{body.name} has the columns {body.header.names}, but {first.name} has "
            f"{first.header.names}; name only the log's files, with a pattern such as log-*.csv"
        )
    return list(range(len(ours))) if ours == theirs else [ours.index(x) for x in theirs]


def _append(connection: Any, body: Body, order: list[int], more: list[Any], start: int) -> int:
    """Add a file's rows to the `start` rows that are loaded, and return the new number."""
    # One more column shows a row with too many cells, as an unquoted decimal comma makes.
    cells = [_TRIMMED.format(f"c{i}") for i in (*order, len(order))]
    selected = [*cells[:-1], *(f"$more[{i + 1}]" for i in range(len(more))), cells[-1]]
    types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(len(cells)))
    longest = min(body.path.stat().st_size + 2**12, _LONGEST_LINE)
    given = {"path": glob.escape(str(body.path)), "separator": body.header.separator}
    (added,) = connection.execute(
        f"""INSERT INTO source SELECT {", ".join(selected)} FROM read_csv(
            $path, delim = $separator, columns = {{{types}}}, quote = '"', escape = '"',
            header = false, auto_detect = false, null_padding = true, parallel = false,
            max_line_size = {longest}, buffer_size = {2 * longest},
            hive_partitioning = false
        ) WHERE coalesce({", ".join(cells)}) IS NOT NULL""",
        given | ({"more": more} if more else {}),
    ).fetchone()
    spare = f"c{len(selected) - 1} NOTNULL"
    query = f"SELECT max(rowid) - min(rowid) FILTER ({spare}) FROM source"
    (from_end,) = connection.execute(query).fetchone()
    if from_end is None:
        line = body.line(max(added - 1, 0))
        raise ValueError(f"{body.name}, line {line}: a quote is never closed")
    if from_end:
        line = body.line(added - 1 - from_end)
        raise ValueError(f"{body.name}, line {line}: there are more cells than in the header")
    connection.execute(f"DELETE FROM source WHERE {spare}")
    return start + added - 1
