"""Shows a result in a terminal or a notebook, and exports it. A user's text stays text."""

import abc
import csv
import dataclasses
import html
import io
import json
import math
import os
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxoff.workflows.shared.files import write_whole

_WIDTH = 100
_FORMULA_STARTS = ("=", "+", "-", "@")
_LONGEST_LABEL = 40


class Section(NamedTuple):
    """A heading over a table, or over sentences."""

    heading: str
    table: Sequence[Mapping[str, str]] = ()
    lines: Sequence[str] = ()


class Result(abc.ABC):
    """A dataclass that prints and exports itself."""

    @abc.abstractmethod
    def sections(self) -> list[Section]:
        """Return what to show."""

    @abc.abstractmethod
    def rows(self) -> list[dict[str, Any]]:
        """Return the figures as records."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, with None for an infinite end of an interval."""
        return json_data(self)

    def to_json(self) -> str:
        """Return `to_dict` as text."""
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `rows`. Text that a spreadsheet would run as a formula gets a leading quote."""
        write_whole(path, self._csv())

    def _csv(self) -> bytes:
        rows, text = self.rows(), io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({key: _inert(x) for key, x in row.items()} for row in rows)
        return text.getvalue().encode(errors="backslashreplace")

    def __repr__(self) -> str:
        return "\n\n".join(map(_text, self.sections()))

    def _repr_html_(self) -> str:
        # The classes keep a notebook from reading the text between two dollar signs as TeX.
        body = "".join(map(_html, self.sections()))
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _text(section: Section) -> str:
    table = [textwrap.indent(text_table(section.table), "  ")] if section.table else []
    lines = (
        textwrap.fill(x, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
        for x in section.lines
    )
    return "\n".join([textwrap.fill(section.heading, _WIDTH), *table, *lines])


def _html(section: Section) -> str:
    def tagged(tag: str, texts: Any) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    page = f"<p>{tagged('b', [section.heading])}</p>"
    if section.table:
        rows = [tagged("th", section.table[0]), *(tagged("td", x.values()) for x in section.table)]
        page += "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
    return page + (f"<ul>{tagged('li', section.lines)}</ul>" if section.lines else "")


def json_data(x: Any) -> Any:
    """Return a result's fields as Python data, with None where JSON has no number."""
    if isinstance(x, np.ndarray | np.number | np.bool_):
        return (np.where(np.isfinite(x), x, np.array(None)) if x.dtype.kind == "f" else x).tolist()
    if dataclasses.is_dataclass(x):
        return {f.name: json_data(getattr(x, f.name)) for f in dataclasses.fields(x) if f.repr}
    if isinstance(x, Mapping):
        return {str(key): json_data(value) for key, value in x.items()}
    if isinstance(x, tuple | list):
        return list(map(json_data, x))
    if isinstance(x, float):
        return x if math.isfinite(x) else None
    return x if x is None or isinstance(x, int | str) else str(x)


def _inert(x: Any) -> Any:
    risky = isinstance(x, str) and (x.lstrip().startswith(_FORMULA_STARTS) or x[:1] in ("\t", "\r"))
    return "'" + x if risky else x


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Align records under their keys."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def quoted(label: Any) -> str:
    """Show a label briefly, with control characters spelled out."""
    text = str(label)
    text = text if text.isprintable() and text == text.strip() != "" else repr(text)
    longest = _LONGEST_LABEL * (2 if isinstance(label, tuple) else 1)
    return text if len(text) <= longest else text[: longest - 3] + "..."


def discounting(discount: float) -> str:
    """Name a discount in a heading."""
    return f"Discount {discount:.12g}" if discount else "A one-step problem (discount 0)"


def number(x: float, error: float | None) -> str:
    """Show a number down to the second digit of its standard error."""
    if not (error and math.isfinite(x)) or x == 0:
        return f"{x:.4g}"
    places = 1 - math.floor(math.log10(error))
    if abs(x) < 1e9 and places <= 8:
        return f"{x:z.{max(places, 0)}f}"
    return f"{x:.{min(max(math.floor(math.log10(abs(x))) + 1 + places, 1), 10)}g}"


def span(interval: tuple[float, float], error: float | None) -> str:
    """Show an interval likewise."""
    return f"[{number(interval[0], error)}, {number(interval[1], error)}]"
