"""The public interval kernels."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.blocks import Tallied
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import count_cells
from jaxoff.intervals.analysis import Analysis, Interval, analyse
from jaxoff.intervals.problem import Settings, Target
from jaxoff.intervals.resamples import resampler
from jaxoff.runtime import Array, ArrayLike, concrete, fetched, namespace, promoting
from jaxoff.solvers.evaluation import value


@promoting
def delta_method(
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    confidence: float = 0.95,
    baseline: ArrayLike = None,
    capacity: int | None = None,
    **known: Any,
) -> Interval:
    """Estimate a policy's value, with the approximate interval that `jo.evaluate` reports.

    Each step's influence is the gradient of the estimate by the counts. For the sample mean that is
    x / n * (r + discount * v(s') - q), where x is the occupancy of its pair, n the pair's count and
    q its value. The interval also allows for outcomes and pairs that the data does not show; see
    docs/intervals.md. Its coverage is approximate, not proved. Where the model cannot be solved,
    concrete inputs raise an error and traced ones give NaN.

    Args:
        episodes: The data. Episodes are independent, unless they share a `cluster`.
        policy: [S, A] probabilities or [S] actions.
        discount: From 0 to 1.
        confidence: The level, which cannot be traced.
        baseline: Another policy, or "logged" for the behavior in the data. The result is then
            the paired difference, `policy` minus `baseline`.
        capacity: Room for this many different outcomes; see `jo.count`.
        **known: `horizon`, `reward_range` and `return_range` as in `jo.evaluate`, and `reward`,
            `initial`, `estimator` and `unseen` as in `jo.estimate`.

    >>> table = dict(episode=range(4), state=[0] * 4, action=[0] * 4, reward=[0, 0, 0, 4])
    >>> episodes = jo.logs.read(table, ends="terminated").episodes
    >>> result = jo.intervals.delta_method(episodes, [0], discount=1)
    >>> print(f"{result.value:.2f} {result.stderr:.2f}")
    1.00 1.00
    """
    policies = {"policy": policy, "baseline": baseline}
    return _interval(episodes, policies, Settings(discount, **known), confidence, capacity, None)


@promoting
def bootstrap(
    key: PRNGKeyArray,
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    *,
    num_resamples: int = 1000,
    confidence: float = 0.95,
    baseline: ArrayLike = None,
    capacity: int | None = None,
    **known: Any,
) -> Interval:
    """Like `delta_method`, but measure the error between clusters by refitting the model.

    Each resample gives every episode or cluster an exponential weight. On an accelerator all are
    one batch, so memory grows with their number times the steps; `jo.evaluate` works in chunks.

    >>> table = dict(episode=range(4), state=[0] * 4, action=[0] * 4, reward=[0, 0, 0, 4])
    >>> episodes = jo.logs.read(table, ends="terminated").episodes
    >>> print(f"{jo.intervals.bootstrap(jax.random.key(0), episodes, [0], 1).stderr:.1f}")
    1.0
    """
    draws = key, np.arange(checks.whole_number("num_resamples", num_resamples, 2), dtype=np.uint32)
    policies = {"policy": policy, "baseline": baseline}
    return _interval(episodes, policies, Settings(discount, **known), confidence, capacity, draws)


def _interval(
    episodes: Episodes,
    given: dict[str, ArrayLike],
    settings: Settings,
    confidence: float,
    capacity: int | None,
    draws: tuple[PRNGKeyArray, np.ndarray] | None,
) -> Interval:
    confidence = checks.confidence_level(confidence)
    data, analysis, valid = analyse_arguments(episodes, given, settings, capacity)
    if draws is not None:
        resamples = fetched(resampler(data, analysis).run(*draws)).T
        analysis = dataclasses.replace(analysis, resamples=resamples)
    return flagged(analysis.interval(0, 1 if len(analysis.fits) > 1 else None, confidence), valid)


def analyse_arguments(
    episodes: Episodes, given: dict[str, ArrayLike], settings: Settings, capacity: int | None
) -> tuple[Tallied, Analysis, Bool[Array, ""]]:
    """Check and analyse a kernel's named policies, leaving out any that is None."""
    episodes = fetched(episodes)
    data = Tallied(episodes, *count_cells(episodes, capacity))
    read = [_read(episodes, name, policy) for name, policy in given.items() if policy is not None]
    targets, valid = zip(*read, strict=True)
    analysis = analyse(data, targets, settings)
    for fit in analysis.fits:
        if concrete(fit) and np.isnan(fit.point.value):  # The plain estimate raises, and says why.
            policy = fit.target.policy(data.counts)
            value(settings.model(data.counts), policy, horizon=settings.horizon)
    return data, analysis, namespace(valid).stack(valid).all()


def flagged(interval: Interval, valid: Bool[Array, ""]) -> Interval:
    """Make an interval NaN unless it has a value, from `valid` inputs."""
    xp, dtype = namespace(interval, valid), interval.value.dtype
    ok = valid & xp.isfinite(interval.value)
    return jax.tree.map(lambda x: xp.where(ok, x, np.nan).astype(dtype), interval)


def _read(episodes: Episodes, name: str, policy: ArrayLike) -> tuple[Target, Bool[Array, ""]]:
    available, dtype = episodes.available, checks.float_dtype(episodes.reward)
    if isinstance(policy, str):
        if policy != "logged":
            raise ValueError(f'{name} is {policy!r}; expected an array, or "logged"')
        return Target.following_log(np.zeros(available.shape, dtype)), np.True_
    probabilities, valid = checks.read_probabilities(policy, available, dtype, name)
    return Target(fetched(probabilities), np.zeros(len(available), bool)), valid
