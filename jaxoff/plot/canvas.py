"""What the plots share: an axis, a legend, and labels that stay text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from jaxoff.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
else:
    Axes = Any

MAX_ROWS = 100
# Whatever the user's style, no label goes through TeX, and an escaped dollar sign is a dollar sign.
AS_TEXT: dict[str, Any] = {"usetex": False, "parse_math": True}
_LONGEST_LABEL, _LEGEND_INCHES = 36, 0.42


def expect(name: str, x: object, kind: Any, wanted: str) -> None:
    """Refuse an argument of the wrong type."""
    if not isinstance(x, kind):
        raise TypeError(f"{name} has the type {type(x).__name__}; expected {wanted}")


def text(label: object, longest: int = _LONGEST_LABEL) -> str:
    """Escape a label so that matplotlib shows it literally, and shorten it if it is long."""
    shown = str(label)
    if not (shown.isprintable() and shown.strip()):
        shown = repr(shown)
    if len(shown) > longest:
        tail = longest // 3
        shown = f"{shown[: longest - tail - 1]}…{shown[-tail:]}"
    # A legend drops a label that starts with an underscore.
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def counted(number: Any, noun: str) -> str:
    """Return "1 pair" or "2,000 pairs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def open_axis(axis: Axes | None, width: float = 6.0, height: float = 4.0) -> Axes:
    """Return the axis, or that of a new figure."""
    if axis is None:
        pyplot = require_extra("matplotlib.pyplot", "plot")
        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    expect("axis", axis, require_extra("matplotlib.axes", "plot").Axes, "one matplotlib axis")
    return axis


def open_rows(axis: Axes | None, labels: Sequence[str], inches: float, legend: bool = True) -> Axes:
    """Return an axis with these rows at y = 0, 1, ... from the top, and room for a legend below."""
    if len(labels) > MAX_ROWS:
        raise ValueError(f"this plot would have {len(labels):,} rows, and the limit is {MAX_ROWS}")
    letters = max((len(line) for label in labels for line in label.splitlines()), default=0)
    height = 1.0 + _LEGEND_INCHES * legend + inches * max(len(labels), 2)
    axis = open_axis(axis, 4.8 + 0.08 * max(letters, 15), height)
    share = min(_LEGEND_INCHES * legend * axis.figure.dpi / axis.bbox.height, 0.4)
    axis.set_yticks(range(len(labels)), labels, **AS_TEXT)
    axis.set_ylim((len(labels) + 0.2) / (1 - share) - 0.6, -0.6)
    axis.tick_params(axis="y", length=0)
    axis.grid(False, axis="y")
    return axis


def finish(axis: Axes, xlabel: str, ylabel: str | None = None, **legend: Any) -> Axes:
    """Label the axes, and add a legend if anything has a label."""
    axis.set_xlabel(xlabel, **AS_TEXT)
    if ylabel is not None:
        axis.set_ylabel(ylabel, **AS_TEXT)
    axis.grid(True, axis="x" if ylabel is None else "both", alpha=0.25)
    axis.set_axisbelow(True)
    for side in (axis.xaxis, axis.yaxis):
        _plain_ticks(side)
    if axis.get_legend_handles_labels()[0]:
        for entry in axis.legend(fontsize="small", **legend).get_texts():
            entry.set(**AS_TEXT)
    return axis


def _plain_ticks(side: Any) -> None:
    """Over a short logarithmic range, write 30 and 50 where matplotlib crowds in powers of ten."""
    low, high = sorted(side.get_view_interval())
    if side.get_scale() == "log" and 1e-3 < low < high < min(30 * low, 1e6):
        ticker = require_extra("matplotlib.ticker", "plot")
        side.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5)))
        side.set_major_formatter("{x:,g}")
        side.set_minor_formatter(ticker.NullFormatter())


def finish_rows(axis: Axes, xlabel: str) -> Axes:
    """Finish an axis from `open_rows`."""
    columns = 3 if len(axis.get_legend_handles_labels()[0]) <= 3 else 2
    return finish(axis, xlabel, loc="lower center", ncols=columns, edgecolor="none", framealpha=1)
