"""Plots of what `evaluate` and `compare` return."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxoff import Comparison, Improvement, Report
from jaxoff.plot import canvas
from jaxoff.plot.canvas import Axes

_BEHAVIOR = "logged behavior"


class _Row(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float]
    certified: tuple[float, float] | None = None
    color: str = "C0"


def intervals(
    result: Comparison | Improvement | Report | Mapping[str, Report],
    *,
    gain: bool = False,
    certified: bool = True,
    axis: Axes | None = None,
) -> Axes:
    """Draw each policy's value with its intervals, and under them the logged behavior's.

    An infinite end runs to the edge, and ends in an arrow.

    Args:
        result: What `jo.compare`, `jo.improve` or `jo.evaluate` returned, or reports by name.
        gain: Draw the paired gains over the baseline instead. Judge a difference by these: two
            intervals of values can overlap although the gain is sure.
        certified: Draw the certified intervals too, where the reports have them.
        axis: Where to draw. By default, in a new figure.

    >>> log = dict(episode=range(200), state=["new"] * 200, action=["mail", "call"] * 100)
    >>> log["reward"] = [0, 1, 1, 1, 0, 0, 0, 1] * 25
    >>> axis = jo.plot.intervals(jo.evaluate(log, {"new": "call"}, ends="terminated"))
    >>> [label.get_text() for label in axis.get_yticklabels()]
    ['policy', 'logged behavior']
    """
    reports = _read_reports(result)
    rows, xlabel = _gains(result, reports) if gain else (_values(reports), "value")
    level = f"{100 * next(iter(reports.values())).confidence:g}%"
    axis = canvas.open_rows(axis, [canvas.text(row.name) for row in rows], inches=0.35)
    values, colors = [row.value for row in rows], [row.color for row in rows]
    approximate = np.array([row.interval for row in rows])
    proved = np.array([(certified and row.certified) or (np.nan, np.nan) for row in rows])
    _frame(axis, np.concatenate([values, approximate.ravel(), proved.ravel(), [0] * gain]))
    axis.plot(values, range(len(rows)), "o", color="k", markerfacecolor="w", markersize=5,
              zorder=3, label="estimate")  # fmt: skip
    _spans(axis, approximate, colors, linewidth=4, label=f"{level} interval")
    if not np.isnan(proved).all():
        _spans(axis, proved, colors, linewidth=1, label=f"{level} certified")
    if gain:
        axis.axvline(0, color="k", linestyle="--", linewidth=1)
    return canvas.finish_rows(axis, xlabel)


def curve(result: Comparison | Report | Mapping[str, Report], *, axis: Axes | None = None) -> Axes:
    """Draw each policy's value by horizon with its band, and what the logged behavior earned.

    Each horizon's interval holds on its own. For survival, the last line is Kaplan and Meier's.

    Args:
        result: What `jo.evaluate` or `jo.compare` returned with `curve=True`, or reports by name.
        axis: Where to draw. By default, in a new figure.

    >>> log = dict(episode=range(8), state=[0] * 8, action=[0] * 8, reward=[0, 1] * 4)
    >>> report = jo.evaluate(log, {0: 0}, 1, horizon=2, curve=True, ends="terminated")
    >>> jo.plot.curve(report).lines[0].get_xdata().tolist()
    [1, 2]
    """
    reports = _read_reports(result)
    if not all(report.curve for report in reports.values()):
        raise ValueError("this result has no curve; evaluate with a horizon and curve=True")
    axis = canvas.open_axis(axis)
    for name, report in reports.items():
        steps, values, *ends = np.array(
            [(x.horizon, x.estimate.value, *x.estimate.interval) for x in report.curve]
        ).T
        [line] = axis.plot(steps.astype(int), values, marker=".", label=canvas.text(name))
        axis.fill_between(steps, *ends, color=line.get_color(), alpha=0.2, linewidth=0)
    # Reports from different logs have no one behavior to show.
    observed, *others = {tuple((x.horizon, x.observed) for x in y.curve) for y in reports.values()}
    if not others and observed[0][1] is not None:
        axis.plot(
            *zip(*observed, strict=True), "k--", linewidth=1, label=f"{_BEHAVIOR}, as observed"
        )
    return canvas.finish(axis, "horizon", "value")


def _read_reports(result: object) -> Mapping[str, Report]:
    if isinstance(result, Comparison):
        return result.reports
    result = result.report if isinstance(result, Improvement) else result
    reports: Any = result if isinstance(result, Mapping) and result else {"policy": result}
    for report in reports.values():
        canvas.expect("result", report, Report, "a comparison, a report, or reports by name")
    if len(levels := {report.confidence for report in reports.values()}) > 1:
        raise ValueError(f"the reports have different confidence levels: {sorted(levels)}")
    return reports


def _values(reports: Mapping[str, Report]) -> list[_Row]:
    rows = [_Row(name, x.value, x.interval, x.certified) for name, x in reports.items()]
    # Reports from different logs have no one behavior to show.
    behavior, *others = {x.behavior for x in reports.values()}
    if behavior is not None and not others:
        rows.append(_Row(_BEHAVIOR, behavior.value, behavior.interval, color="0.5"))
    return rows


def _gains(result: object, reports: Mapping[str, Report]) -> tuple[list[_Row], str]:
    gains, baseline = {k: x.gain for k, x in reports.items() if x.gain}, f"the {_BEHAVIOR}"
    if isinstance(result, Comparison) and result.baseline in reports:
        gains, baseline = dict(result.differences), canvas.text(result.baseline).lstrip()
    if not gains:
        raise ValueError("this result has no gain to draw")
    return [_Row(k, x.value, x.interval) for k, x in gains.items()], f"paired gain over {baseline}"


def _frame(axis: Axes, points: np.ndarray) -> None:
    finite = points[np.isfinite(points)]
    margin = (np.ptp(finite) or abs(finite[0]) or 1) * (0.15 if np.isinf(points).any() else 0.05)
    axis.set_xlim(finite.min() - margin, finite.max() + margin)


def _spans(axis: Axes, ends: np.ndarray, colors: list[str], **style: Any) -> None:
    left, right = axis.get_xlim()
    inset = 0.02 * (right - left)
    shown = ends.clip(left + inset, right - inset)
    axis.hlines(range(len(ends)), shown[:, 0], shown[:, 1], colors=colors, **style)
    for row, side in np.argwhere(np.isinf(ends)):
        size = 5 + style["linewidth"]
        axis.plot(shown[row, side], row, "<>"[side], color=colors[row], markersize=size)
