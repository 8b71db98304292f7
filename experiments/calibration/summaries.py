"""Reduces a setting's datasets to a few figures, and says which of them chance cannot explain."""

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
FALSE_ALARM = 1e-4  # The chance that a figure at its nominal level is outside a limit.
ROUNDING = 1e-7  # It also absorbs what events of probability `NEVER` add to the truth.


def interval_summary(
    truth: float, estimates: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> dict[str, float]:
    """Return the shares of intervals that hold the truth, lie below or above it, or are missing.

    `width_ratio` is the median width over 2 x 1.96 x the estimates' standard deviation, and NaN
    if they do not vary.
    """
    given = ~np.isnan(estimates + lower) & ~np.isnan(upper)
    below, above = given & (upper < truth - ROUNDING), given & (lower > truth + ROUNDING)
    width = np.median((upper - lower)[given]) if given.any() else np.nan
    spread = estimates[given].std(ddof=1) if given.sum() > 1 else np.nan
    ideal = 2 * stats.norm.ppf((1 + CONFIDENCE) / 2) * spread
    return {
        "coverage": np.mean(given & ~below & ~above),
        "below": below.mean(),
        "above": above.mean(),
        "failed": np.mean(~given),
        "width_ratio": width / ideal if spread > ROUNDING else np.nan,
        "width": width,
        "spread": spread,
    }


def advice_summary(achieved: np.ndarray, behavior: float, optimum: float) -> dict[str, float]:
    """Return the share of the possible gain, and the share of logs whose advice does harm.

    A method that fails on a log is credited with the behavior.
    """
    failed = np.isnan(achieved)
    gains = np.where(failed, 0, achieved - behavior)
    shares = gains / (optimum - behavior) if optimum - behavior > ROUNDING else np.nan * gains
    return {
        "gain": shares.mean(),
        "gain_stderr": shares.std(ddof=1) / np.sqrt(len(shares)),
        "worst": shares.min(),
        "harm": np.mean(gains < -ROUNDING),
        "failed": failed.mean(),
    }


def limits(nominal: float, num_datasets: int) -> tuple[float, float]:
    """Return the lowest and highest share that chance explains, if the true one is `nominal`."""
    low, high = stats.binom.ppf([FALSE_ALARM, 1 - FALSE_ALARM], num_datasets, nominal)
    return low / num_datasets, high / num_datasets


def violation(row: dict[str, object], *, exact: bool) -> str | None:
    """Describe a figure that is outside its limits. Only an `exact` interval can cover too often.

    Harm needs the gain's interval to miss on one side, which has half of the nominal risk.
    """
    if row["measure"] in ("value", "gain"):
        figure, (low, high) = "coverage", limits(CONFIDENCE, row["datasets"])
        high = high if exact else 1
    elif row["measure"] == "improve":
        figure, low, high = "harm", 0, limits((1 - CONFIDENCE) / 2, row["datasets"])[1]
    elif row["measure"] == "verdict":
        figure, low, high = "alarm", 0, limits(0.02, row["datasets"])[1]
    else:
        return None
    if low <= row[figure] <= high:
        return None
    found = f"{figure} is {row[figure]:.1%}, outside {low:.1%} to {high:.1%}"
    return f"{row['setting']}, {row['measure']}: {found}"
