"""How far each step and each start moves an estimate, and the variance that follows."""

import jax
from jaxtyping import Bool, Float

from jaxoff.intervals.problem import Problem, over_bins
from jaxoff.intervals.slopes import Slopes, Solved
from jaxoff.runtime import Array, divide, lookup, namespace, pytree


@pytree
class Influence:
    """The first-order terms of an estimate's error. Those of two estimates can be subtracted.

    A step in bin b of pair p, with reward r, contributes
    `outcome[b] + reward[p] * (r - mean reward of b) + choice[p]`.

    Attributes:
        outcome: What a step's bin, and the bin's mean reward, contribute.
        reward: The weight of a reward.
        choice: What taking the action contributes, where the policy is the logged one.
        start: What a start in each state contributes.
        guess: The error of one sample of each pair, judged from the other pairs.
    """

    outcome: Float[Array, " B"]
    reward: Float[Array, "S A"]
    choice: Float[Array, "S A"]
    start: Float[Array, " S"]
    guess: Float[Array, "S A"]

    def __sub__(self, other: "Influence") -> "Influence":
        return jax.tree.map(lambda x, y: x - y, self, other)


def influence(
    problem: Problem, solved: Solved, logged: Bool[Array, " S"], noise: Float[Array, ""]
) -> Influence:
    """Apply the chain rule from the model's parameters to the data.

    `logged` marks the states whose policy is the logged frequencies, and so an estimate too.
    `noise` is the standard deviation of a typical sample.
    """
    counts, slopes = problem.counts, solved.slopes
    advantage = slopes.choice - (problem.behavior * slopes.choice).sum(axis=1, keepdims=True)
    choice = divide(advantage * logged[:, None], counts.visits.sum(axis=1, keepdims=True))
    start = divide(solved.values - solved.value, counts.starts.sum()) * (not problem.known_initial)
    return Influence(*_of_samples(problem, slopes), choice, start, noise * slopes.occupancy)


def _of_samples(problem: Problem, slopes: Slopes) -> tuple[Array, Array]:
    """A row is the chance of going on, from all steps not stopped, times a law of successors."""
    counts, layout, bins = problem.counts, problem.counts.layout, problem.bins
    xp, per_cell = namespace(problem, slopes), layout.per_cell
    known, continued = problem.known, problem.continued
    going_on = divide(continued + counts.censored.count, known)
    if_going_on = divide(slopes.onward, going_on)
    went_on, ended = divide(if_going_on - slopes.onward, known), divide(-slopes.onward, known)
    where_to = per_cell(divide(going_on, continued)) * (slopes.outcome - per_cell(if_going_on))
    cells = xp.where(layout.terminated, per_cell(ended), per_cell(went_on) + where_to)
    outcome = xp.concatenate([cells.ravel(), 0 * ended.ravel(), went_on.ravel()])

    reward = divide(slopes.occupancy, counts.visits) * (not problem.known_reward)
    excess = bins.mean - problem.per_bin(problem.model.pair_reward)
    return outcome + problem.per_bin(reward) * excess, reward


def sample_sizes(problem: Problem) -> Float[Array, "S A"]:
    """Return 1 over the largest weight that a step has in each pair's estimate."""
    counts, xp = problem.counts, namespace(problem)
    known, continued = problem.known, problem.continued
    shown = xp.where(continued > 0, divide(continued, continued + counts.censored.count), 1)
    return xp.where(known > 0, known * shown, counts.visits)


def pair_variances(problem: Problem, terms: Influence) -> Float[Array, "S A"]:
    """Return each pair's part of the variance, if steps are uncorrelated, as in a Markov model.

    Squares are divided by n - 1, not n. A pair with one sample shows no spread, and is guessed.
    """
    size = sample_sizes(problem)
    unbiased = namespace(size).where(size >= 2, divide(size, size - 1), 1)
    own = unbiased * _squares(problem, terms.outcome, terms.reward)
    return own + guessed_variances(problem, terms) + problem.counts.visits * terms.choice**2


def guessed_variances(problem: Problem, terms: Influence) -> Float[Array, "S A"]:
    """Return the variance given to the pairs that have data, but too little to show a spread."""
    size = sample_sizes(problem)
    return divide(terms.guess**2, size) * ((size > 0) & (size < 2))


def markov_variance(problem: Problem, terms: Influence) -> Float[Array, ""]:
    """Return the variance from all pairs and from the starts."""
    starts = problem.counts.starts
    of_starts = (starts * terms.start**2).sum() * divide(starts.sum(), starts.sum() - 1)
    return pair_variances(problem, terms).sum() + of_starts


def _squares(problem: Problem, outcome: Array, reward: Array) -> Float[Array, "S A"]:
    between = over_bins(problem.counts.layout, problem.bins.count * outcome**2)
    return between + reward**2 * problem.within


def typical_noise(problem: Problem, solved: Solved, width: Float[Array, ""]) -> Float[Array, ""]:
    """Pool the standard deviation of r + discount * v(s') within pairs.

    The widest spread that fits in `width` gets one degree of freedom, for logs that have none.
    """
    layout, xp = problem.counts.layout, namespace(problem, solved)
    ones = xp.ones_like(solved.expected)
    at_cells = problem.model.discount * lookup(solved.later, layout.next_state)
    unit = Slopes(ones, ones, at_cells, solved.expected, ones)
    size = sample_sizes(problem)
    squares = _squares(problem, *_of_samples(problem, unit)) * size**2 * (size >= 2)
    return xp.sqrt((squares.sum() + width**2 / 4) / (((size - 1) * (size >= 2)).sum() + 1))
