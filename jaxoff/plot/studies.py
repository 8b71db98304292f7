"""Plots of a study."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float, Real

from jaxoff import Study
from jaxoff.plot import canvas
from jaxoff.plot.canvas import Axes
from jaxoff.runtime import ArrayLike

_MARKERS, _DASHES = "os^Dv<>", ("--", "-.", ":", (0, (6, 2, 1, 2, 1, 2)))
_BINS, _TAIL = 40, 0.005


def errors(
    study: Study,
    bounds: Mapping[str, ArrayLike] | None = None,
    *,
    confidence: float | None = 0.95,
    axis: Axes | None = None,
) -> Axes:
    """Draw each estimator's error against the number of episodes, on logarithmic axes.

    Failed datasets are left out, and a cross marks each point that had some.

    Args:
        study: What `jo.study` returned.
        bounds: Curves to draw beside the errors, by name, with one number for each of
            `study.num_episodes`.
        confidence: Draw the absolute error that this share of the datasets stays within. None
            draws the root mean squared error.
        axis: Where to draw. By default, in a new figure.

    >>> uniform = np.full((5, 2), 0.5)
    >>> result = jo.study(jax.random.key(0), jo.envs.chain(), uniform, [1] * 5, num_datasets=256)
    >>> jo.plot.errors(result, {"a bound": [0.5]}).get_ylabel()
    'error at 95% confidence'
    """
    canvas.expect("study", study, Study, "what jo.study returns")
    order = np.argsort(np.ravel(study.num_episodes), kind="stable")
    sizes = np.ravel(study.num_episodes)[order].astype(float)
    curves = {name: x[order] for name, x in _read_bounds(bounds, len(sizes)).items()}
    heights, ylabel = _heights(study, confidence)
    heights, failed = heights[order], _table(study, study.num_failed)[order]
    axis, names = canvas.open_axis(axis), _curve_names(study)
    for name, y, marker in zip(names, heights.T, itertools.cycle(_MARKERS)):
        _curve(axis, sizes, y, name, marker=marker, markersize=4)
    for (name, y), dashes in zip(curves.items(), itertools.cycle(_DASHES)):
        _curve(axis, sizes, y, name, linestyle=dashes, marker="_" if len(y) == 1 else "")
    if failed.any():
        label = f"failed datasets left out (up to {failed.max():,} of {study.num_datasets:,})"
        at = np.nonzero(failed)
        axis.plot(sizes[at[0]], _drawable(heights[at]), "kx", markersize=9, label=label)
    axis.update_datalim([(size, 1) for size in sizes], updatey=False)
    axis.set_xscale("log")
    if any(np.isfinite(np.asarray(line.get_ydata())).any() for line in axis.lines):
        axis.set_yscale("log")
    return canvas.finish(axis, "episodes", ylabel)


def performance(study: Study, level: float | None = None, *, axis: Axes | None = None) -> Axes:
    """Draw the mean performance of each method's chosen policy, against the number of episodes.

    On its scale the behavior is worth 0 and the optimum 1. With a `level` such as 0.01, it draws
    the mean over that worst share of the datasets. Bars span two standard errors on each side.

    >>> problem = jax.random.key(0), jo.envs.chain(), np.full((5, 2), 0.5), [1] * 5
    >>> result = jo.study(*problem, num_datasets=256, estimator=jo.methods.optimal())
    >>> jo.plot.performance(result, 0.01).get_ylabel()
    '1% CVaR of the performance'
    """
    canvas.expect("study", study, Study, "what jo.study returns")
    if level is None:
        summaries, label = (study.performance, study.performance_stderr), "mean performance"
    else:
        summaries = study.cvar(level), study.cvar_stderr(level)
        label = f"{100 * level:g}% CVaR of the performance"
    order = np.argsort(np.ravel(study.num_episodes), kind="stable")
    sizes, axis = np.ravel(study.num_episodes)[order], canvas.open_axis(axis)
    heights, stderrs = (_table(study, x)[order].T for x in summaries)
    for name, y, stderr, marker in zip(
        _curve_names(study), heights, stderrs, itertools.cycle(_MARKERS)
    ):
        if np.isfinite(y).any():
            style: dict[str, Any] = {"marker": marker, "markersize": 4, "label": canvas.text(name)}
            axis.errorbar(sizes, y, np.nan_to_num(2 * stderr), **style)
    axis.axhline(0, color="k", linestyle="--", linewidth=1, label="behavior")
    axis.set_xscale("log")
    return canvas.finish(axis, "episodes", label)


def spread(study: Study, *, axis: Axes | None = None) -> Axes:
    """Draw a histogram of the estimates for each episode count and estimator, beside the truth.

    Under each are its median and its middle 90%. The outer 0.5% at each end is not binned, so that
    a few wild estimates do not flatten the rest. A row's label counts its failed datasets.

    >>> uniform = np.full((5, 2), 0.5)
    >>> result = jo.study(jax.random.key(0), jo.envs.chain(), uniform, [1] * 5, num_datasets=256)
    >>> jo.plot.spread(result).get_xlabel()
    'estimated value, over 256 datasets'
    """
    canvas.expect("study", study, Study, "what jo.study returns")
    estimates = study.estimates.reshape(-1, study.num_datasets)
    axis = canvas.open_rows(axis, _row_labels(study), inches=0.5)
    for row, x in enumerate(estimates):
        _histogram(axis, x[np.isfinite(x)], row, f"C{row % np.size(study.estimator)}")
    low, median, high = (np.ravel(study.quantile(level)) for level in (0.05, 0.5, 0.95))
    y = np.arange(len(estimates)) + 0.35
    axis.hlines(y, low, high, color="k", linewidth=1.5, label="middle 90%")
    axis.plot(median, y, "ko", markersize=4, label="median")
    truth = study.truth if np.ndim(study.truth) == 0 else np.nan
    if np.isfinite(truth):
        axis.axvline(truth, color="k", linestyle="--", linewidth=1, label="true value")
    truths = np.ma.masked_invalid(study.truths.reshape(estimates.shape))
    if (other := np.ma.filled((truths != truth).any(axis=1), False)).any():
        label = "mean of what it estimates"
        axis.plot(truths.mean(axis=1)[other], y[other], "kd", fillstyle="none", label=label)
    return canvas.finish_rows(axis, f"estimated value, over {study.num_datasets:,} datasets")


def _table(study: Study, summary: ArrayLike) -> Real[np.ndarray, "N E"]:
    """Give a summary a row for each episode count, and a column for each case and estimator."""
    cases = np.reshape(summary, (-1, np.size(study.num_episodes), np.size(study.estimator)))
    return np.hstack(list(cases))


def _cases(study: Study) -> list[list[str]]:
    """Return the words that name each behavior and discount of a sweep."""
    behaviors = [[x] for x in study.behaviors or ()] or [[]]
    discounts = [[f"\N{GREEK SMALL LETTER GAMMA} = {x:.10g}"] for x in study.discounts or ()] or [
        []
    ]
    return [x + y for x, y in itertools.product(behaviors, discounts)]


def _curve_names(study: Study) -> list[str]:
    names = np.ravel(study.estimator).tolist()
    return [", ".join([name, *case]) for case in _cases(study) for name in names]


def _heights(study: Study, confidence: float | None) -> tuple[Float[np.ndarray, "N E"], str]:
    if confidence is None:
        return _table(study, study.rmse), "root mean squared error"
    if not 0 < confidence <= 1:
        raise ValueError(f"confidence is {confidence}; expected a share such as 0.95, or None")
    label = f"error at {100 * confidence:g}% confidence"
    return _table(study, study.error_quantile(confidence)), label


def _read_bounds(bounds: Mapping[str, ArrayLike] | None, size: int) -> dict[str, np.ndarray]:
    canvas.expect("bounds", bounds, Mapping | None, "a dictionary from names to curves")
    curves = {name: np.ravel(np.asarray(x, float)) for name, x in (bounds or {}).items()}
    for name, x in curves.items():
        if len(x) != size:
            raise ValueError(
                f"the bound {name!r} has {len(x)} numbers; expected {size}, one for each of the "
                "study's episode counts"
            )
    return curves


def _drawable(y: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(y) & (y > 0), y, np.nan)


def _curve(axis: Axes, x: np.ndarray, y: np.ndarray, name: str, **style: Any) -> None:
    """Draw a curve, and say in its label what a logarithmic axis cannot show."""
    gaps = {"zero": y <= 0, "infinite": y == np.inf, "no value": np.isnan(y)}
    notes = ", ".join(f"{kind} at {at.sum()}" for kind, at in gaps.items() if at.any())
    label = canvas.text(name) + (f" ({notes} of {len(y)} sizes)" if notes else "")
    axis.plot(x, _drawable(y), label=label, **style)


def _row_labels(study: Study) -> list[str]:
    sizes, names = np.ravel(study.num_episodes).tolist(), np.ravel(study.estimator)
    settings = itertools.product(_cases(study), sizes, names)
    labels = []
    for (case, size, name), failed in zip(settings, np.ravel(study.num_failed), strict=True):
        heading = canvas.text(", ".join([name] * (len(names) > 1) + case))
        count = _episodes(size) + (f", {failed:,} failed" if failed else "")
        labels.append(f"{heading}\n{count}" if heading else count)
    return labels


def _episodes(size: int) -> str:
    power = len(str(size)) - 1
    huge = power >= 6 and size == 10**power
    return f"$10^{{{power}}}$ episodes" if huge else canvas.counted(size, "episode")


def _histogram(axis: Axes, x: np.ndarray, row: int, color: str) -> None:
    if not len(x):
        return
    low, high = np.quantile(x, _TAIL, method="lower"), np.quantile(x, 1 - _TAIL, method="higher")
    edges, base = np.linspace(low, high, _BINS + 1), row + 0.25
    counts, _ = np.histogram(x, edges)
    # The outline keeps a histogram in sight when it is narrower than a pixel.
    tops = base - 0.7 * counts / counts.max()
    axis.stairs(tops, edges, baseline=base, fill=True, facecolor=(color, 0.6), edgecolor=color,
                linewidth=0.6)  # fmt: skip
