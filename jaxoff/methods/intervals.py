"""Methods that give an interval, whose coverage and width a study measures."""

import functools
from typing import Any, Literal

import numpy as np

from jaxoff.certificates import parts
from jaxoff.certificates.question import ask, counts_in_range
from jaxoff.data import checks
from jaxoff.estimators.transitions import Estimator, sample_mean
from jaxoff.intervals import api
from jaxoff.methods.method import Dataset, Method, Outcome, model_based
from jaxoff.runtime import ArrayLike
from jaxoff.verdicts.api import answer, read_strength

Part = Literal["all", "pairwise", "betting"]
_Range = tuple[float, ...] | None


@functools.lru_cache(maxsize=64)
def approximate_interval(
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    bootstrap: int = 0,
    estimator: Estimator = sample_mean,
) -> Method:
    """Give each dataset the interval that `jo.evaluate` reports while its model stands.

    `jo.evaluate` estimates rewards and starts unless they are given; for the same, pass
    `estimate_reward=True` and `estimate_initial=True` to the study.
    Unseen pairs follow the study's rule.

    >>> jo.methods.approximate_interval(bootstrap=200).name
    'bootstrap'
    """
    confidence = checks.confidence_level(confidence)
    resamples = checks.whole_number("bootstrap", bootstrap, 2) if bootstrap else 0

    def run(data: Dataset) -> Outcome:
        assert data.episodes is not None
        interval = functools.partial(api.bootstrap, data.key, num_resamples=resamples)
        result = (interval if resamples else api.delta_method)(
            data.episodes,
            data.target,
            data.discount,
            confidence=confidence,
            estimator=estimator,
            **_known(data, reward_range, return_range),
        )
        return Outcome(result.value, (result.lower, result.upper))

    suffix = "" if estimator is sample_mean else "_" + model_based(estimator).name
    return Method(("bootstrap" if resamples else "delta_method") + suffix, run, needs_episodes=True)


@functools.lru_cache(maxsize=64)
def verdict(
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    confounding: float | None = None,
) -> Method:
    """Give each dataset the headline of `jo.evaluate`, after its checks on the model.

    With `confounding`, the interval is the report's `confounded` instead. The other options are
    those of `approximate_interval`.

    >>> jo.methods.verdict(confounding=1.5).name
    'verdict_confounding_1.5'
    """
    confidence = checks.confidence_level(confidence)
    suffix = "" if confounding is None else f"_confounding_{read_strength(confounding):g}"

    def run(data: Dataset) -> Outcome:
        assert data.episodes is not None
        found = answer(
            data.episodes, data.target, data.discount, discount_stops=data.discount_stops,
            confidence=confidence, confounding=confounding,
            **_known(data, reward_range, return_range),
        )  # fmt: skip
        ends = found.interval.lower, found.interval.upper
        return Outcome(
            found.interval.value, ends if found.confounded is None else tuple(found.confounded)
        )

    return Method("verdict" + suffix, run, needs_episodes=True)


def _known(data: Dataset, reward_range: _Range, return_range: _Range) -> dict[str, Any]:
    assert data.episodes is not None
    return {
        "capacity": min(data.counts.layout.next_state.size, data.episodes.capacity),
        "horizon": data.horizon,
        "reward": data.reward,
        "initial": data.initial,
        "reward_range": reward_range,
        "return_range": return_range,
        "unseen": data.unseen,
    }


def certified_interval(
    *,
    reward_range: ArrayLike = None,
    return_range: ArrayLike = None,
    confidence: float = 0.95,
    part: Part = "all",
    known_behavior: bool = True,
) -> Method:
    """Give the model-based estimate a certified interval; see `jo.certificates`.

    It never uses the true rewards. A dataset with a reward outside the stated range gets NaN.

    Args:
        reward_range: The (low, high) of any reward. It needs a discount below 1 or a horizon.
        return_range: The (low, high) of the discounted return from any step onward.
        confidence: The least chance that the interval holds the value.
        part: "all" is the intersection that `jo.evaluate` reports. "pairwise" reads only counts,
            so that it costs the same for any number of episodes.
        known_behavior: Whether "all" may use the behavior policy, for the betting part.

    >>> jo.methods.certified_interval(reward_range=(0, 1), part="pairwise").needs_episodes
    False
    """
    checks.one_of("part", part, "all", "pairwise", "betting")
    ranges = _frozen("reward_range", reward_range), _frozen("return_range", return_range)
    ask(np.ones((1, 1), bool), np.dtype(float), [0], 0, *ranges, confidence, None)
    return _method(*ranges, float(confidence), part, bool(known_behavior))


def _frozen(name: str, x: ArrayLike) -> _Range:
    return None if x is None else tuple(checks.number_range(name, x)[0].tolist())


@functools.lru_cache(maxsize=64)
def _method(rewards: _Range, returns: _Range, confidence: float, part: Part, bets: bool) -> Method:
    def run(data: Dataset) -> Outcome:
        counts, episodes = data.counts, data.episodes
        shape, ranges = (counts.layout.available, counts.cells.sum.dtype), (rewards, returns)
        question = ask(
            *shape, data.target, data.discount, *ranges, confidence, data.horizon, data.initial
        )
        valid = counts_in_range(counts, question)
        if part == "pairwise" or episodes is None:
            found = parts.pairwise_part(counts, (question,), parts.Effort())
        elif part == "betting":
            found = parts.betting_part(episodes, question, discount_stops=data.discount_stops)
        else:
            room, stops = (
                parts.Effort(min(counts.cells.count.size, episodes.capacity)),
                data.discount_stops,
            )
            found, fits = parts.all_parts(data.key, episodes, (question,), bets, stops, room)
            valid &= fits
        return Outcome(model_based().run(data).value, parts.intersect(found, valid))

    name = "certified" if part == "all" else f"certified_{part}"
    return Method(name, run, needs_episodes=part != "pairwise")
