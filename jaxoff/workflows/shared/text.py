"""Shows tables, labels and numbers as plain text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_LONGEST_LABEL = 40


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Align records under their keys."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def quoted(label: Any) -> str:
    """Show a label briefly, with control characters spelled out."""
    text = str(label)
    text = text if text.isprintable() and text == text.strip() != "" else repr(text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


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
