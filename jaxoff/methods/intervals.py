"""The approximate interval of `jo.evaluate`, for a study to measure."""

import functools

from jaxoff.data import checks
from jaxoff.intervals import estimates
from jaxoff.methods.method import Dataset, Method, Outcome


@functools.lru_cache(maxsize=64)
def approximate_interval(
    confidence: float = 0.95,
    *,
    reward_range: tuple[float, float] | None = None,
    return_range: tuple[float, float] | None = None,
    bootstrap: int = 0,
) -> Method:
    """Give each dataset the interval that `jo.evaluate` would report with these options.

    `jo.evaluate` estimates rewards and starts unless they are given; for the same, pass
    `estimate_reward=True` and `estimate_initial=True` to the study. The rule is always "pooled".

    >>> jo.methods.approximate_interval(bootstrap=200).name
    'bootstrap'
    """
    confidence = checks.confidence_level(confidence)
    resamples = checks.whole_number("bootstrap", bootstrap, 2) if bootstrap else 0

    def run(data: Dataset) -> Outcome:
        assert data.episodes is not None
        interval = functools.partial(estimates.bootstrap, data.key, num_resamples=resamples)
        result = (interval if resamples else estimates.delta_method)(
            data.episodes,
            data.target,
            data.discount,
            confidence=confidence,
            capacity=min(data.counts.layout.next_state.size, data.episodes.capacity),
            horizon=data.horizon,
            reward=data.reward,
            initial=data.initial,
            reward_range=reward_range,
            return_range=return_range,
        )
        return Outcome(result.value, (result.lower, result.upper))

    return Method("bootstrap" if resamples else "delta_method", run, needs_episodes=True)
