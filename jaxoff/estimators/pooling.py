"""The estimator's rules for censored steps and for pairs without data, on sums over pairs.

`estimate` applies them to [S, A] arrays, and the bootstrap to a list of pairs with its resamples
on the last axis.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

from jaxtyping import Float

from jaxoff.data.counts import Counts
from jaxoff.runtime import Array, divide, namespace


class PairSteps(NamedTuple):
    """Each pair's steps, by what they show of their outcome.

    Attributes:
        continued: The steps that went on, to a successor that they show.
        ended: The steps that terminated.
        censored: The steps that went on, to a successor that they do not show.
        stopped: The steps that the discount stopped, which show nothing.
    """

    continued: Float[Array, "*pairs"]
    ended: Float[Array, "*pairs"]
    censored: Float[Array, "*pairs"]
    stopped: Float[Array, "*pairs"]

    @classmethod
    def of(cls, counts: Counts) -> Self:
        """Sum the counts of each pair."""
        layout, count = counts.layout, counts.cells.count
        shown = (layout.per_pair(count * x) for x in (~layout.terminated, layout.terminated))
        return cls(next(shown), next(shown), counts.censored.count, counts.stopped.count)

    @property
    def decided(self) -> Float[Array, "*pairs"]:
        """The steps that show whether they went on."""
        return self.continued + self.ended + self.censored

    @property
    def visits(self) -> Float[Array, "*pairs"]:
        """The steps of every kind."""
        return self.decided + self.stopped

    @property
    def growth(self) -> Float[Array, "*pairs"]:
        """How many steps each continuing one stands for, since censored steps went where it did."""
        return 1 + divide(self.censored, self.continued) * (self.continued > 0)

    @property
    def undirected(self) -> Float[Array, "*pairs"]:
        """The chance of going on, for a pair that is known to but never shows where to."""
        return divide(self.censored, self.decided) * (self.continued == 0)


class Grouping(NamedTuple):
    """How to sum an array over each state's pairs, and how to give each pair its state's entry."""

    per_state: Callable[[Array], Array]
    per_pair: Callable[[Array], Array]


TABLE = Grouping(lambda x: x.sum(axis=1, keepdims=True), lambda x: x)


def pooled_mean(total: Array, steps: Array, grouping: Grouping) -> Array:
    """Return the mean over each pair's state, or over the whole dataset if that has no step."""
    total, steps = grouping.per_state(total), grouping.per_state(steps)
    overall = divide(total.sum(axis=0, keepdims=True), steps.sum(axis=0, keepdims=True))
    return grouping.per_pair(
        namespace(total, steps).where(steps > 0, divide(total, steps), overall)
    )


def mean_reward(paid: Array, visits: Array, grouping: Grouping) -> Float[Array, "*pairs"]:
    """Return each pair's mean reward, which is pooled if it has no step."""
    pooled = pooled_mean(paid, visits, grouping)
    return namespace(paid, visits).where(visits > 0, divide(paid, visits), pooled)


def ending_rate(steps: PairSteps, grouping: Grouping) -> Array:
    """Return the chance that a pair without data terminates."""
    return pooled_mean(steps.ended, steps.decided, grouping)


def arrival_law(arrivals: Float[Array, "S B"]) -> Float[Array, "S B"]:
    """Return where steps led. If none did, every state is equally likely."""
    arrivals = arrivals + (arrivals.sum(axis=0, keepdims=True) == 0)
    return arrivals / arrivals.sum(axis=0, keepdims=True)
