"""Tests a model by whether anything in the past predicts its errors.

In a Markov model, a step's error has mean 0 whatever came before it. So each test sums the errors
times a prediction made from the past, and divides by the sum's standard error. The result is a
*score*, which is about standard normal if the model is right.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.data.episodes import cluster_of
from jaxoff.intervals import corrections
from jaxoff.runtime import Array, cast, divide, lookup, namespace, pytree, rounding, scatter
from jaxoff.verdicts.contexts import Timeline, totals

FEWEST_UNITS = 20
_STRETCH, _PRIOR_STEPS = 8, 4
_GOLDEN = np.uint32(2654435769)  # Its multiples modulo 2**32 are spread evenly but irregularly.


@pytree
class Terms:
    """A sum that has mean 0 if the model is right.

    Attributes:
        terms: Each step's part of it.
        spread: The standard deviation that the steps of the same cell lead one to expect of it.
        scale: The factor by which the cell's own mean has shrunk the term's variance.
    """

    terms: Float[Array, " T"]
    spread: Float[Array, " T"]
    scale: Float[Array, " T"]

    def __sub__(self, other: "Terms") -> "Terms":
        return Terms(self.terms - other.terms, self.spread - other.spread, self.scale)

    def score(self, unit: Int[Array, " T"]) -> Float[Array, ""]:
        """Standardise the sum by the largest of its variances: by step, by unit and as expected."""
        xp, terms = namespace(self, unit), self.terms * self.scale
        parts = terms, scatter(xp.zeros(len(unit) + 1, terms.dtype), unit, terms), self.spread
        variance = xp.stack([(x**2).sum() for x in parts]).max()
        score = divide(self.terms.sum(), xp.sqrt(variance))
        return xp.where(xp.isfinite(score), score, 0)


def units(steps: Timeline) -> tuple[Int[Array, " T"], Bool[Array, ""]]:
    """Return each step's cluster, or with too few a stretch of steps, and whether they suffice."""
    xp, episodes = namespace(steps), steps.episodes
    cluster, position = cluster_of(episodes), xp.arange(episodes.capacity, dtype=np.int32)
    by_cluster = xp.minimum(lookup(xp.append(cluster, 0), steps.episode), episodes.capacity)
    unit = xp.where(cluster.max() + 1 >= FEWEST_UNITS, by_cluster, position // _STRETCH)
    return unit * episodes.mask, (unit * episodes.mask).max() + 1 >= FEWEST_UNITS


@pytree
class Cells:
    """Groups of steps within which a model takes all errors to be alike.

    Attributes:
        index: Each step's cell, numbered below T.
        used: The steps that take part.
        size: How many of those each step's cell has.
    """

    index: Int[Array, " T"]
    used: Bool[Array, " T"]
    size: Float[Array, " T"]

    @classmethod
    def of(cls, index: Int[Array, " T"], used: Bool[Array, " T"], dtype: np.dtype) -> "Cells":
        """Count the steps of each cell."""
        return cls(index, used, totals(used, index, dtype))

    def mean(self, x: Float[Array, " T"]) -> Float[Array, " T"]:
        """Give each step its cell's mean."""
        return divide(totals(x * self.used, self.index, self.size.dtype), self.size)

    def centred(self, x: Float[Array, " T"]) -> Float[Array, " T"]:
        """Subtract each cell's mean, and clear what only rounding leaves."""
        return _cleared(x - self.mean(x), x) * self.used

    def predicted(
        self, prediction: Float[Array, " T"], error: Float[Array, " T"], terms: Array | None = None
    ) -> Terms:
        """Return the `terms`, by default the products of the centred predictions and errors."""
        xp, prediction, error = (
            namespace(self, prediction, error),
            *map(self.centred, (prediction, error)),
        )
        scale = xp.sqrt(corrections.bessel(self.size))
        noise = xp.sqrt(self.mean(error**2)) * scale * self.used
        # Where all errors agree, only rounding is left, and it could have one sign throughout.
        terms = prediction * error if terms is None else terms * (noise > 0)
        return Terms(terms, prediction * noise, scale)


def _cleared(x: Float[Array, " T"], size: Float[Array, " T"]) -> Float[Array, " T"]:
    return namespace(x, size).where(abs(x) > rounding(abs(size).max()), x, 0)


def gap(
    cells: Cells,
    weight: Float[Array, " T"],
    error: Float[Array, " T"],
    unit_effect: Float[Array, " T"] | None,
) -> Terms:
    """Return the terms of the gap between the model's estimate and one with these weights.

    The gap is the sum of weight * error. Part of each error has already moved the model's
    estimate, by `unit_effect` for each unit of its cell's mean weight, and so cannot add to it.
    Without `unit_effect`, each cell's mean error is left out instead.
    """
    if unit_effect is None:
        return cells.predicted(weight, error)
    own = weight * error
    return cells.predicted(weight, error, _cleared(own - cells.mean(weight) * unit_effect, own))


def learnt(
    cells: Cells,
    contexts: list[Int[Array, " T"]],
    error: Float[Array, " T"],
    unit: Int[Array, " T"],
) -> Float[Array, ""]:
    """Learn to predict errors from each context on half of the units, and score on the others.

    Unlike a chi-squared test, this keeps its level with sparse cells and unequal variances. Only a
    positive score counts against the model.
    """
    xp, dtype, size = namespace(cells, contexts, error, unit), error.dtype, len(error)
    tested = cast(unit, np.uint32) * _GOLDEN < np.uint32(2**31)
    first, second = (Cells.of(cells.index, cells.used & x, dtype) for x in (~tested, tested))
    residual, prediction = first.centred(error), xp.zeros_like(error)
    for context in contexts:
        # Contexts that share a key by chance cost some power, but not the test's level.
        mixed = (cast(context, np.uint32) * _GOLDEN >> 8) + cast(cells.index, np.uint32)
        guess = xp.zeros_like(error)
        for key in (cast(context % size, np.intp), cast(mixed % np.uint32(size), np.intp)):
            # The mean for a cell and a context shrinks to the context's.
            total, count = totals(residual, key, dtype), totals(first.used, key, dtype)
            guess = (total + _PRIOR_STEPS * guess) / (count + _PRIOR_STEPS)
        prediction += guess
    return second.predicted(_cleared(prediction, error), error).score(unit)
