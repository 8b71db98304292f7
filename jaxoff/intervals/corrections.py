"""What small samples need beyond the delta method. docs/intervals.md derives each function.

A *margin* is how far an interval reaches down and up from its estimate.
"""

import functools
import statistics

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, divide, lookup, namespace, rounding, scatter

OUTWARD = np.array([-1, 1], np.int8)
_IMPLAUSIBLE = 1e-3  # A run of steps without an end that is rarer than this is no accident.
_STRATA = 16  # Pairs are grouped by their occupancy, in steps of a factor of 4.
_FREEDOM = 1 / np.linspace(1 / 128, 1, 128)


def normal_quantile(confidence: float) -> float:
    """Return the z for which a standard normal lies in (-z, z) with this probability."""
    return -statistics.NormalDist().inv_cdf((1 - confidence) / 2)


def student_quantile(confidence: float, freedom: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the same for Student's law, to about four digits. Freedom below 1 counts as 1."""
    xp, grid = namespace(freedom), np.append(0, 1 / _FREEDOM).astype(freedom.dtype)
    table = _log_quantiles(confidence).astype(freedom.dtype)
    return xp.exp(xp.interp(1 / xp.maximum(freedom, 1), grid, table)).astype(freedom.dtype)


@functools.lru_cache(maxsize=64)
def _log_quantiles(confidence: float) -> Float[np.ndarray, " F"]:
    """JAX has no Student quantile, so a traced freedom is looked up in this table."""
    from scipy.special import stdtrit

    quantiles = -stdtrit(_FREEDOM, (1 - confidence) / 2)
    return np.log(np.append(normal_quantile(confidence), quantiles))


# The variance


def leverage(share: Float[Array, " T"]) -> Float[Array, " T"]:
    """Return 1 / sqrt(1 - h), by which to scale a step whose cluster holds a share h of its pair.

    The cluster pulls the pair's mean towards itself, which shrinks its residuals (Bell and
    McCaffrey, 2002).
    """
    return divide(1, namespace(share).sqrt(1 - share))


def bessel(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return n / (n - 1), which makes a sum of n squared residuals unbiased."""
    return namespace(size).where(size >= 2, divide(size, size - 1), 1)


def single_step_variance(
    error: Float[Array, "S A"], size: Float[Array, "S A"]
) -> Float[Array, "S A"]:
    """Give a pair with one sample, which shows no spread, the typical `error` of one sample."""
    return divide(error**2, size) * ((size > 0) & (size < 2))


def single_cluster_variance(
    variances: Float[Array, "S A"], alone: Bool[Array, "S A"], size: Float[Array, "S A"] | int
) -> Float[Array, "S A"]:
    """Return the variance of the pairs that one cluster `alone` shows, whose residuals cancel.

    Their variance by step is multiplied by `size`, the number of steps that may act as one.
    """
    return alone * variances * size


def shared_cluster_variance(
    variances: Float[Array, "S A"], num_clusters: Int[Array, ""]
) -> Float[Array, ""]:
    """Return the variance of such pairs if those of one cluster err together.

    Their standard errors then add up within each cluster. This is the least that can give.
    """
    return namespace(variances).sqrt(variances).sum() ** 2 / num_clusters.astype(variances.dtype)


def stepwise_floor(
    by_cluster: Float[Array, "*shape"], by_step: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """Keep an error at least that of uncorrelated steps, which a few clusters can fall below."""
    return namespace(by_cluster, by_step).maximum(by_cluster, by_step)


def resampling_factor(freedom: Float[Array, ""]) -> Float[Array, ""]:
    """Scale up resampled errors. Those of G clusters have (G - 1) / (G + 1) of the variance."""
    return namespace(freedom).sqrt((freedom + 2) / freedom)


# The quantile. `parts` are the clusters' sums of influences, over the standard error.


def degrees_of_freedom(parts: Float[Array, " N"], num_clusters: Int[Array, ""]) -> Float[Array, ""]:
    """Return Satterthwaite's degrees of freedom, so that a few dominant clusters count as few."""
    xp, squares = namespace(parts, num_clusters), parts**2
    clusters = xp.maximum(num_clusters - 1, 1).astype(parts.dtype)
    inverse = xp.maximum((squares**2).sum() / 3, squares.sum() ** 2 / clusters)
    return 1 / xp.maximum(inverse, 1e-9)


def skewness(parts: Float[Array, " N"], confidence: float) -> Float[Array, " 2"]:
    """Return the standard errors to add on the side of the longer tail.

    This is the first term of the Edgeworth expansion of a studentised mean.
    """
    shift = (parts**2 * parts).sum() * (2 * normal_quantile(confidence) ** 2 + 1) / 6
    return namespace(shift).maximum(OUTWARD * shift, 0)


# What the samples may have missed. An `effect` is how far a miss could have moved the estimate,
# and `margin` is that of the sampling error.


def missable(samples: Float[Array, "*shape"], confidence: float) -> Float[Array, "*shape"]:
    """Return 1 - (alpha / 2) ** (1 / n), a chance that n samples miss with risk alpha / 2."""
    return -namespace(samples).expm1(divide(-_events(confidence), samples)) * (samples > 0)


def _events(confidence: float) -> float:
    """Return the expected number of events at which seeing none has the risk alpha / 2."""
    return float(-np.log((1 - confidence) / 2))


def typical_miss(effect: Float[Array, " 2"], margin: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """Return the margin for an outcome like those elsewhere in the log, or a stated reward.

    It exceeds `margin` once the miss could move the estimate by more than the interval's width.
    """
    return effect - margin


def extreme_miss(
    effect: Float[Array, " 2"], margin: Float[Array, " 2"], confidence: float
) -> Float[Array, " 2"]:
    """Return the margin for the most extreme outcome possible.

    Each of the missed steps counts only for as much as it exceeds the sampling margin. That is
    taken at 95% for every `confidence`, or else a lower confidence could give a wider interval.
    """
    usual = margin * normal_quantile(0.95) / normal_quantile(confidence)
    return effect - _events(confidence) * usual


def trusted_margin(
    margin: Float[Array, " 2"], num_returns: Float[Array, ""], confidence: float
) -> Float[Array, " 2"]:
    """Scale a margin by the share of all returns that those in the log are sure to span."""
    spanned = 1 - 2 * missable(num_returns, confidence)
    return margin * namespace(spanned).maximum(spanned, 0)


def missed_action(effect: Float[Array, "2 S"], chance: Float[Array, " S"]) -> Float[Array, " 2"]:
    """Return the effect of an action that the logger takes with this `chance`, but has not yet."""
    return namespace(effect, chance).where(chance[None] > 0, chance[None] * effect, 0).max(axis=1)


def explained_by_chance(
    occupancy: Float[Array, "S A"], steps: Float[Array, "S A"]
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Return how much occupancy of unseen pairs chance explains, and its standard error.

    By Good and Turing's argument, the logger's own use of unseen pairs is f1, the number of pairs
    seen once, and its use of those seen once or twice is 2 f2 + 3 f3. The policy's use has the same
    proportion among pairs that it uses about as much. An insignificant result explains nothing.
    """
    xp, dtype = namespace(occupancy, steps), occupancy.dtype
    ratio = xp.fmax(divide(occupancy, occupancy.max()), 4.0 ** (1 - _STRATA))
    stratum = (-xp.log2(ratio) / 2).astype(np.int32)
    once, more = (steps == 1) & (occupancy > 0), steps * ((steps >= 2) & (steps <= 3))
    terms = once, occupancy * ((steps >= 1) & (steps <= 2)), more * (occupancy > 0)
    number, used, logged = (
        scatter(xp.zeros(_STRATA, dtype), stratum.ravel(), x.ravel()) for x in terms
    )
    logged = logged + 2  # As if one more pair were seen twice, which offsets the ratio's bias.
    slopes = used / logged, number / logged, -number * used / logged**2
    parts: Array = sum(lookup(slope, stratum) * x for slope, x in zip(slopes, terms, strict=True))
    explained, stderr = (number * used / logged).sum(), xp.sqrt((parts**2).sum())
    return explained * (explained > normal_quantile(0.95) * stderr), stderr


def unsampled_tilt(
    excess: Float[Array, "S A"], strength: Array, noise: Array, steps: Float[Array, "S A"]
) -> Float[Array, "S A"]:
    """Return how much further confounding may move a pair's mean than its samples show.

    n samples show about 1 - 1 / n of a law's spread. With densities up to 1 + `excess`, Cantelli's
    inequality bounds the whole move by excess / sqrt(strength) standard deviations.
    """
    xp = namespace(excess, strength, noise, steps)
    return excess / xp.sqrt(strength) * noise / xp.maximum(steps, 1)


# The range of what is possible, where the user states none.


def stretched(ends: Float[Array, " 2"], number: Float[Array, ""]) -> Float[Array, " 2"]:
    """Move the extremes of so many returns out to the 97.5% bound on the ends of a uniform law."""
    growth = 40 ** (1 / namespace(number).maximum(number, 3)) - 1
    return ends + OUTWARD * (ends[1] - ends[0]) * growth


def opened(seen: Float[Array, " 2"], stated: Float[Array, " 2"]) -> Float[Array, " 2"]:
    """Where all samples agree, their size is the only scale, so allow that much either way."""
    xp, size = namespace(seen, stated), abs(seen).max()
    flat = seen[1] - seen[0] <= rounding(size)
    return xp.where(flat, xp.clip(seen + size * OUTWARD, stated[0], stated[1]), seen)


def unbounded(margin: Float[Array, " 2"], scaleless: Bool[Array, ""]) -> Float[Array, " 2"]:
    """Where every reward is 0, nothing bounds one that the log has missed."""
    return namespace(margin, scaleless).where(scaleless, np.inf, margin)


def accidental(visits: Float[Array, "S A"], rate: Float[Array, ""]) -> Bool[Array, "S A"]:
    """Tell whether so many steps could all go on by chance, at the log's `rate` of ending."""
    return (1 - rate) ** visits > _IMPLAUSIBLE
