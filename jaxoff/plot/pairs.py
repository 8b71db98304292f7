"""Plots of a number for each (state, action) pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxoff import Counts, Report, logs
from jaxoff.data import checks
from jaxoff.data.counts import check_counts
from jaxoff.derivatives.gradient import Sensitivity
from jaxoff.extras import require_extra
from jaxoff.plot import canvas
from jaxoff.plot.canvas import Axes
from jaxoff.runtime import ArrayLike

_DECADES, _MANY_POINTS, _WIDEST_NUMBERED = 6, 1000, 10
_IMPORTANCE = "importance: occupancy \N{MULTIPLICATION SIGN} spread of outcomes"


def coverage(
    data: Report | logs.Log | Counts, occupancy: ArrayLike = None, *, axis: Axes | None = None
) -> Axes:
    """Draw each pair's logged steps against the target policy's occupancy of it.

    Pairs towards the bottom right are those that the target needs and the log lacks, and the three
    worst are named. Pairs that the target never uses are left out, and those under a millionth of
    the largest occupancy are drawn at the left edge.

    Args:
        data: What `jo.evaluate` returned. With `occupancy`, also a log or one dataset's counts.
        occupancy: [S, A], from `jo.occupancy`. By default, the report's.
        axis: Where to draw. By default, in a new figure.

    >>> log = jo.logs.read(dict(episode=[0], state=[0], action=[0], reward=[1]), ends="terminated")
    >>> jo.plot.coverage(log, [[1.0]]).get_legend().get_texts()[0].get_text()
    '1 logged pair: 100% of use'
    """
    if occupancy is None:
        canvas.expect("data", data, Report, "a report, or a Log or Counts with an occupancy")
    visits, labels = _visits(data)
    occupancy = data.occupancy if isinstance(data, Report) and occupancy is None else occupancy
    weights = _finite("occupancy", checks.numeric("occupancy", occupancy, visits.shape))
    checks.require(weights.max() > 0, "the occupancy is 0 everywhere")
    pairs, floor = np.argwhere(weights > 0), weights.max() / 10**_DECADES
    x, y = weights[weights > 0], visits[weights > 0]
    axis = canvas.open_axis(axis)
    axis.set_xscale("log")
    axis.set_yscale("symlog", linthresh=1, linscale=0.5)
    _scatter(axis, x, y, floor)
    line = np.geomspace(max(x.min(), floor), x.max(), 200)
    steps = line * visits.sum() / x.sum()
    axis.plot(line[steps >= 1], steps[steps >= 1], "k--", linewidth=1, label="in proportion")
    worst = np.argsort(-x / np.maximum(y, 0.5), kind="stable")
    for i, marker in zip(worst, "osD", strict=False):
        name = _pair(*pairs[i], *labels)
        axis.plot(max(x[i], floor), y[i], "k" + marker, fillstyle="none", markersize=9, label=name)
    # Headroom for the legend.
    axis.set_ylim(-0.4, 3 * max(y.max(), steps[-1], 5) ** 1.3)
    faint = f" ({(x < floor).sum():,} smaller ones at the left edge)" if x.min() < floor else ""
    legend = {"loc": "upper left", "ncols": 2, "columnspacing": 1, "handletextpad": 0.4}
    return canvas.finish(axis, "target's occupancy" + faint, "steps in the log", **legend)


def sensitivity(
    result: Sensitivity,
    *,
    limit: int = 12,
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
    axis: Axes | None = None,
) -> Axes:
    """Draw the pairs whose outcomes matter most to a value, with their shares of the total.

    Args:
        result: What `jo.sensitivity` returned.
        limit: The most pairs to draw. The axis's label counts the others.
        states: The label of each state, such as `log.states`.
        actions: The label of each action.
        axis: Where to draw. By default, in a new figure.

    >>> axis = jo.plot.sensitivity(jo.sensitivity(jo.envs.figure_one(0.5), [0, 0]))
    >>> axis.get_yticklabels()[0].get_text()
    'state 0, action 0'
    """
    importance = _importance(result)
    _check_labels("states", states, importance.shape[0])
    _check_labels("actions", actions, importance.shape[1])
    pairs, limit = np.argwhere(importance > 0), checks.whole_number("limit", limit, 1)
    order = np.argsort(-importance[importance > 0], kind="stable")
    sizes, total = importance[importance > 0][order], importance.sum()
    names = [_pair(s, a, states, actions) for s, a in pairs[order[:limit]]]
    axis = canvas.open_rows(axis, names, inches=0.25, legend=False)
    bars = axis.barh(range(len(names)), sizes[:limit], height=0.7)
    shares = [f"{x / total:.1%}" for x in sizes[:limit]]
    axis.bar_label(bars, shares, padding=3, fontsize="small", **canvas.AS_TEXT)
    axis.set_xlim(0, 1.15 * importance.max() or 1)
    rest = "" if names else "\nno pair's outcomes move the value"
    if len(others := sizes[limit:]):
        number = canvas.counted(len(others), "pair")
        rest = f"\nnot shown: {number}, with {others.sum() / total:.1%} of the total"
    return canvas.finish(axis, _IMPORTANCE + rest)


def sensitivity_grid(
    result: Sensitivity, shape: tuple[int, int], *, axis: Axes | None = None
) -> Axes:
    """Draw each state's share of the importance, over all actions. Terminal states are grey.

    Args:
        result: What `jo.sensitivity` returned.
        shape: The rows and columns. State `row * columns + column` is drawn at that place, as in
            `jo.envs.gridworld` and FrozenLake.
        axis: Where to draw. By default, in a new figure.

    >>> axis = jo.plot.sensitivity_grid(jo.sensitivity(jo.envs.figure_one(0.5), [0, 0]), (1, 2))
    >>> [label.get_text() for label in axis.texts]
    ['100', 'end']
    """
    importance = _importance(result).sum(axis=1)
    if np.shape(shape) != (2,) or min(shape) < 1 or np.prod(shape) != len(importance):
        raise ValueError(f"shape is {shape}; expected rows and columns of {len(importance)} states")
    shares = 100 * importance / (importance.sum() or 1)
    cells = np.ma.masked_array(shares, result.transition.mdp.terminal).reshape(shape)
    axis, top = canvas.open_axis(axis), shares.max() or 1
    colors = require_extra("matplotlib", "plot").colormaps["Blues"].with_extremes(bad="0.6")
    image = axis.imshow(cells, cmap=colors, vmin=0, vmax=top)
    bar = axis.figure.colorbar(image, cax=axis.inset_axes((1.04, 0, 0.05, 1)))
    bar.set_label("share of the importance, in percent", **canvas.AS_TEXT)
    if max(shape) <= _WIDEST_NUMBERED:
        style = {"ha": "center", "va": "center", "fontsize": "small", **canvas.AS_TEXT}
        for (row, column), x in np.ndenumerate(cells.filled(np.nan)):
            label = "end" if np.isnan(x) else f"{x:.0f}"
            axis.text(column, row, label, color="w" if x > 0.6 * top else "k", **style)
    axis.locator_params(integer=True, min_n_ticks=1)
    canvas.finish(axis, "column", "row").grid(False)
    return axis


def _visits(data: Report | logs.Log | Counts) -> tuple[Float[np.ndarray, "S A"], tuple[Any, ...]]:
    """Return each pair's steps, and the labels of the states and actions if there are any."""
    canvas.expect("data", data, Report | logs.Log | Counts, "a report, a Log or Counts")
    if isinstance(data, Counts):
        check_counts(data)
        return np.asarray(data.visits, float), ()
    if isinstance(data, Report) and data.features:
        raise ValueError("a report on features has no table of pairs; read its `unseen` instead")
    visits = data.visits if isinstance(data, Report) else data.counts.visits
    return np.asarray(visits, float), (data.states, data.actions)


def _importance(result: Sensitivity) -> Float[np.ndarray, "S A"]:
    canvas.expect("result", result, Sensitivity, "what jo.sensitivity returns")
    if np.ndim(result.value):
        raise ValueError("result is a batch; expected the sensitivity of one value")
    return _finite("the sensitivity", result.importance)


def _finite(name: str, x: ArrayLike) -> np.ndarray:
    if not np.isfinite(x := np.asarray(x, float)).all():
        raise ValueError(f"{name} is not finite; its model could not be solved for this policy")
    return x


def _check_labels(name: str, labels: Sequence[Any] | None, size: int) -> None:
    if labels is not None and len(labels) != size:
        raise ValueError(f"{name} has {len(labels):,} labels, and the model has {size:,}")


def _pair(state: int, action: int, states: Any = None, actions: Any = None) -> str:
    def named(role: str, index: int, labels: Any) -> str:
        label = index if labels is None else labels[index]
        return f"{role} {label}" if isinstance(label, int | np.integer) else canvas.text(label, 24)

    return f"{named('state', state, states)}, {named('action', action, actions)}"


def _scatter(axis: Axes, x: np.ndarray, y: np.ndarray, floor: float) -> None:
    many = len(x) > _MANY_POINTS
    for name, chosen, marker, color in [
        ("logged", y > 0, "o", "C0"),
        ("unseen", y == 0, "x", "C3"),
    ]:
        if number := chosen.sum():
            share = f"{100 * x[chosen].sum() / x.sum():.3g}% of use"
            axis.plot(
                x[chosen].clip(floor), y[chosen], marker, color=color, rasterized=many,
                markersize=2.5 if many else 5, alpha=0.4 if many else 0.8,
                label=f"{canvas.counted(number, name + ' pair')}: {share}",
            )  # fmt: skip
