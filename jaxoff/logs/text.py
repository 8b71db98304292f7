"""Finds where the table starts in a delimited text file, and how it writes numbers."""

import csv
import dataclasses
import gzip
import io
import itertools
import json
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100

# A number with the decimal mark {0}, whose thousands may be set apart by {1}, a space or a tick.
# A currency sign may stand on either side.
_NUMBER = (
    r"(\p{{Sc}}\p{{Zs}}?[-+\x{{2212}}]?|[-+\x{{2212}}]?\p{{Sc}}?)"
    r"(([0-9]+|[1-9][0-9]{{0,2}}([{1}'\x{{2019}}\p{{Zs}}][0-9]{{3}})+)([{0}][0-9]*)?"
    r"|[{0}][0-9]+)([eE][-+]?[0-9]+)?\p{{Zs}}?[%\p{{Sc}}]?"
)
NUMBER_PATTERNS = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}


def folded(name: object) -> str:
    """Return a column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


@dataclasses.dataclass(frozen=True)
class Body:
    """A file's rows as plain UTF-8, each on its old line, with nothing above them.

    A last row, one cell too long, is added. A quote that is never closed swallows it, and would
    otherwise drop the rest of the file in silence.
    """

    path: Path
    separator: str
    header: list[str]

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line and the cells of each row that is not empty."""
        with self.path.open(encoding="utf-8", newline="") as file:
            reader, line = csv.reader(file, delimiter=self.separator, skipinitialspace=True), 1
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells
                line = reader.line_num + 1

    def line(self, row: int) -> int | None:
        """Return the line on which a row starts."""
        try:
            return next(itertools.islice(self.records(), row, None))[0]
        except (csv.Error, StopIteration):
            return None


def copy_body(path: Path, copy: Path, wanted: Collection[str], encoding: str | None) -> Body:
    """Copy what follows the header, which is the first line to name the most wanted columns."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw, copy.open("w", encoding="utf-8", newline="") as out:
            file = io.TextIOWrapper(raw, encoding or json.detect_encoding(raw.peek(4)[:4]))
            lines = list(itertools.islice(file, _HEADER_WITHIN))
            at, separator, header = _find_header(lines, set(map(folded, wanted)))
            out.writelines(["\n" * (at + 1), *lines[at + 1 :]])
            shutil.copyfileobj(file, out)
            out.write(f"\n{separator * len(header)}end\n")
    except UnicodeError as error:
        raise ValueError(
            f"{path} is neither Parquet nor {encoding or 'UTF-8'} text ({error}); save it as CSV "
            "in UTF-8, or name its encoding, as in encoding='cp1252' (--encoding cp1252)"
        ) from None
    except (LookupError, EOFError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    return Body(copy, separator, header)


def _find_header(lines: list[str], wanted: set[str]) -> tuple[int, str, list[str]]:
    candidates = [
        (at, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for at, line in enumerate(lines)
        for separator in _SEPARATORS
        if line.strip()
    ]

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, int]:
        _, separator, cells = candidate
        # Words in a title line must not outrank the header. A header that matches no wanted column
        # is still shown in the error.
        found = len(wanted.intersection(map(folded, cells)))
        several = separator != " " and len(cells) > 1
        full = several and not found and 2 * sum(map(bool, cells)) > len(cells)
        return found, len(cells) if full else several

    at, separator, cells = max(candidates, key=fit, default=(0, ",", []))
    return at, separator, [cell.strip() for cell in cells]
