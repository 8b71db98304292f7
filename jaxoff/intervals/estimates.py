"""The approximate intervals, from episodes to their ends."""

from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities
from jaxoff.data.episodes import Episodes
from jaxoff.data.tally import count_cells
from jaxoff.intervals.assembly import Interval, assemble, percentiles, sandwich
from jaxoff.intervals.clusters import Weights, locate, scores
from jaxoff.intervals.fits import fit
from jaxoff.intervals.problem import Problem, pose
from jaxoff.intervals.ranges import episode_returns, step_discount
from jaxoff.intervals.resampling import prepare, resample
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

    A step moves the estimate by x / n * (r + discount * v(s') - q), for x the occupancy of its
    pair, n the pair's count and q its value; a start moves it by (v(s) - value) / N. The variance
    is the larger of the sums of squares by cluster and by step. The interval also allows for an
    outcome that a pair's samples missed, and for whatever unseen pairs may be worth. Its coverage
    is approximate, not proved. Where the model cannot be solved, concrete inputs raise an error
    and traced ones give NaN.

    Args:
        episodes: The data. Episodes are independent, unless they share a `cluster`.
        policy: [S, A] probabilities or [S] actions.
        discount: From 0 to 1.
        confidence: The level, which cannot be traced.
        baseline: Another policy, or "logged" for the behavior in the data. The result is then
            the paired difference, `policy` minus `baseline`.
        capacity: Room for this many different outcomes; see `jo.count`.
        **known: `horizon`, `reward`, `initial`, `reward_range` and `return_range`, with arrays
            for the rewards and the start as in `jo.estimate`.

    >>> table = dict(episode=range(4), state=[0] * 4, action=[0] * 4, reward=[0, 0, 0, 4])
    >>> episodes = jo.logs.read(table, ends="terminated").episodes
    >>> result = jo.intervals.delta_method(episodes, [0], discount=1)
    >>> print(f"{result.value:.2f} {result.stderr:.2f}")
    1.00 1.00
    """
    return _interval(episodes, policy, discount, confidence, baseline, capacity, known, None)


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
    return _interval(episodes, policy, discount, confidence, baseline, capacity, known, draws)


def _interval(
    episodes: Episodes,
    policy: ArrayLike,
    discount: ArrayLike,
    confidence: float,
    baseline: ArrayLike,
    capacity: int | None,
    known: dict[str, Any],
    draws: tuple[PRNGKeyArray, np.ndarray] | None,
) -> Interval:
    confidence, episodes = checks.confidence_level(confidence), fetched(episodes)
    counts, cell = count_cells(episodes, capacity)
    problem = pose(counts, discount, **known)
    returns = episode_returns(
        episodes, step_discount(counts, problem.model.discount), problem.horizon
    )
    seen = namespace(returns).stack([returns.min(), returns.max()])
    given = {"policy": policy} | ({} if baseline is None else {"baseline": baseline})
    policies, logged, valid = zip(*(_read(problem, *x) for x in given.items()), strict=True)
    fits = [fit(problem, *x, seen) for x in zip(policies, logged, strict=True)]
    for each in fits:
        if concrete(each) and np.isnan(each.point.value):
            value(problem.model, each.policy, horizon=problem.horizon)  # It says why.

    first, other = fits[0], None if baseline is None else fits[1]
    point = first.point if other is None else first.point - other.point
    steps, xp = locate(episodes, cell, problem), namespace(fits, draws)
    summed = scores(steps, Weights.of(problem, [point.terms]))
    settings = summed.sums[0], summed, episodes.cluster is not None, confidence
    if draws is None:
        spread = sandwich(problem, point.terms, *settings)
    else:
        values = fetched(resample(*draws, prepare(problem, steps, fits)))
        errors = values[:, 0] - values[:, 1:].sum(axis=1) - point.value
        spread = percentiles(problem, point.terms, errors, *settings)
    interval = assemble(problem, first, other, spread, confidence)
    ok = xp.stack(valid).all() & xp.isfinite(point.value)
    return jax.tree.map(lambda x: xp.where(ok, x, np.nan).astype(problem.dtype), interval)


def _read(problem: Problem, name: str, policy: ArrayLike) -> tuple[Array, Array, Array]:
    """Return probabilities, the states that follow the logged behavior, and a flag."""
    available = problem.model.available
    if isinstance(policy, str):
        if policy != "logged":
            raise ValueError(f'{name} is {policy!r}; expected an array, or "logged"')
        return problem.behavior, np.ones(len(available), bool), np.True_
    probabilities, valid = read_probabilities(policy, available, problem.dtype, name)
    return fetched(probabilities), np.zeros(len(available), bool), valid
