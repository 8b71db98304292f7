"""Turns results into plain text and JSON data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def text_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Align records under their keys."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def finite_or_none(x: Any) -> Any:
    """Return a scalar or an array as Python data, with None where JSON has no number."""
    array = np.asarray(x)
    if array.dtype.kind == "f":
        array = np.where(np.isfinite(array), array, np.array(None))
    return array.tolist()
