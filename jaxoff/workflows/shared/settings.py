"""The options that the workflows on a log share."""

from typing import Any

import numpy as np

from jaxoff.data import checks
from jaxoff.data.episodes import Episodes
from jaxoff.intervals.problem import read_range

Range = tuple[float, float] | None


def read_settings(
    discount: float | None,
    confidence: float,
    horizon: int | None,
    reward_range: Range,
    return_range: Range,
    seed: int,
) -> dict[str, Any]:
    """Check the options before a long log is read. A missing discount awaits `settled`."""
    if discount is not None:
        discount = float(checks.discount_factor(discount, np.True_))
    ranges = {"reward_range": reward_range, "return_range": return_range}
    for name, ends in ranges.items():
        read_range(name, ends, np.dtype(np.float64))
    return ranges | {
        "discount": discount,
        "confidence": checks.confidence_level(confidence),
        "horizon": checks.limit("horizon", horizon),
        "seed": checks.whole_number("seed", seed, 0),
    }


def settled(discount: float | None, episodes: Episodes) -> float:
    """Return the given discount. Only a one-step problem, which gets 0, can do without one."""
    if discount is not None:
        return discount
    # An episode that was joined after its start had earlier steps, even if it shows only one.
    single = (episodes.lengths <= 1) & (episodes.initial_state >= 0)
    if single.all() and episodes.terminated.all():
        return 0.0
    raise ValueError(
        "a discount is needed, since not every episode of this log is a single terminated step. "
        "Pass discount=1 (--discount 1) for the plain total of the rewards, or a number below 1, "
        "such as discount=0.95 (--discount 0.95), to count later rewards less"
    )
