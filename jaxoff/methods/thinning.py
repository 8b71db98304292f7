"""The paper's two ways to estimate transitions without bias. The value stays biased."""

import dataclasses
import functools
from collections.abc import Callable

from jaxoff.data import checks
from jaxoff.data.counts import Counts
from jaxoff.estimators.thinning import first_sample_counts, fixed_sample_counts
from jaxoff.methods.method import Dataset, Method, Outcome, model_based


@functools.lru_cache(maxsize=1)
def first_sample() -> Method:
    """Evaluate the target from each episode's first sample of each pair.

    >>> jo.methods.first_sample().name
    'first_sample'
    """
    return _thinned("first_sample", first_sample_counts)


@functools.lru_cache(maxsize=64)
def fixed_samples(num_samples: int) -> Method:
    """Evaluate the target from each pair's first `num_samples`; a pair with fewer is unseen.

    >>> jo.methods.fixed_samples(10).name
    'fixed_samples_10'
    """
    size = checks.whole_number("num_samples", num_samples, 1)
    return _thinned(
        f"fixed_samples_{size}", functools.partial(fixed_sample_counts, num_samples=size)
    )


def _thinned(name: str, thin: Callable[..., Counts]) -> Method:
    def run(data: Dataset) -> Outcome:
        counts = thin(data.episodes, capacity=data.counts.cells.count.size)
        return model_based().run(dataclasses.replace(data, counts=counts))

    return Method(name, run, needs_episodes=True)
