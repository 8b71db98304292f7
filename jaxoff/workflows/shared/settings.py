"""The options that the workflows on a log share."""

from typing import Any

import numpy as np

from jaxoff.data import checks
from jaxoff.intervals.problem import read_range

Range = tuple[float, float] | None


def read_settings(
    discount: float,
    confidence: float,
    horizon: int | None,
    reward_range: Range,
    return_range: Range,
    seed: int,
) -> dict[str, Any]:
    """Check the options before a long log is read."""
    ranges = {"reward_range": reward_range, "return_range": return_range}
    for name, ends in ranges.items():
        read_range(name, ends, np.dtype(np.float64))
    return ranges | {
        "discount": float(checks.discount_factor(discount, np.True_)),
        "confidence": checks.confidence_level(confidence),
        "horizon": checks.limit("horizon", horizon),
        "seed": checks.whole_number("seed", seed, 0),
    }
