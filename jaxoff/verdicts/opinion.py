"""The form that all estimates share, and the allowance for a policy that was fitted to the log."""

import dataclasses
from typing import Protocol

import numpy as np
from jaxtyping import Float, Int

from jaxoff.intervals.analysis import Interval
from jaxoff.runtime import Array, namespace, pytree


class Evidence(Protocol):
    """What a verdict needs of an analysis, whether its model is a table or is linear."""

    @property
    def num_policies(self) -> int: ...

    @property
    def num_clusters(self) -> Int[Array, ""]: ...

    @property
    def stated(self) -> Float[Array, " 2"]: ...

    def plausible(self, index: int) -> Float[Array, " 2"]: ...

    def estimate(self, index: int) -> tuple[Array, Array, Array]: ...

    def interval(self, index: int, baseline: int | None, confidence: float) -> Interval: ...


@pytree
class Opinion:
    """A policy's estimated value. Subtracting another policy's gives their paired difference.

    Attributes:
        value: The estimate, or NaN if there is none.
        sums: Each cluster's part of its error, and perhaps some zeros after those.
        beyond: The discounted chance that an episode goes where this estimate cannot follow it.
        size: The effective number of episodes.
    """

    value: Float[Array, ""]
    sums: Float[Array, " N"]
    beyond: Float[Array, ""]
    size: Float[Array, ""]

    def __sub__(self, other: "Opinion") -> "Opinion":
        xp, length = namespace(self, other), max(len(self.sums), len(other.sums))
        ours, theirs = (xp.pad(x.sums, (0, length - len(x.sums))) for x in (self, other))
        size = xp.minimum(self.size, other.size)
        return Opinion(self.value - other.value, ours - theirs, self.beyond + other.beyond, size)

    @classmethod
    def of_model(cls, analysis: Evidence, index: int) -> "Opinion":
        """Return the model's own estimate."""
        value, sums, size = analysis.estimate(index)
        return cls(value, sums, np.zeros((), value.dtype), size)


@pytree
class Optimism:
    """How much too good a policy looks on the log that it was fitted to.

    Attributes:
        bias: Its gain there, less the cross-validated gain.
        variance: The variance that the cross-validated gain has beyond the policy's own.
        quantile: The number of standard errors by which the interval is to reach down.
    """

    bias: Float[Array, ""]
    variance: Float[Array, ""]
    quantile: Float[Array, ""]

    def removed(self, interval: Interval) -> Interval:
        """Lower an estimate, and stretch its interval down to hold the new one's error.

        The upper end stays, since policies that are fitted to halves gain less than the final one.
        """
        xp, value = namespace(self, interval), interval.value - self.bias
        stderr = xp.sqrt(interval.stderr**2 + self.variance)
        lower = xp.minimum(interval.lower, value - self.quantile * stderr)
        return dataclasses.replace(interval, value=value, stderr=stderr, lower=lower)
