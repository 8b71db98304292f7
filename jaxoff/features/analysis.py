"""The intervals of a linear model, which allow for the basis's bias and for leaving the data."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.data.episodes import cut_off
from jaxoff.features.model import Model, fit, learn
from jaxoff.features.sample import Sample, in_blocks
from jaxoff.features.support import unsupported
from jaxoff.features.terms import Terms, arrivals_of, cluster_sums, step_terms, values_at
from jaxoff.intervals import corrections
from jaxoff.intervals.analysis import Error, Interval, sampling_error
from jaxoff.intervals.corrections import OUTWARD
from jaxoff.intervals.problem import hull
from jaxoff.runtime import divide


@dataclasses.dataclass(frozen=True, eq=False)
class LinearAnalysis:
    """M policies fitted to one log. It answers as an `Analysis` of a table does.

    Attributes:
        model: The fitted model.
        terms: Each step's terms.
        starts: Each policy's value at each episode's start, or 0 if that is not shown.
        sums: Each cluster's part of each policy's error.
        moves: How far each estimate lies from those on two smaller bases.
        lacking: The pairs that lie beyond the log.
        arrivals: Each policy's expected discounted visits to each state.
        beyond: Each policy's use of the pairs that lie beyond the log.
        guesses: The mean value that the model gives those.
        returns: The range of plausible returns.
        stated: The range of returns that was stated, which may be infinite.
    """

    model: Model
    terms: Terms
    starts: Float[np.ndarray, "M N"]
    sums: Float[np.ndarray, "M G"]
    moves: Float[np.ndarray, "2 M"]
    lacking: Bool[np.ndarray, "S A"]
    arrivals: Float[np.ndarray, "M S"]
    beyond: Float[np.ndarray, " M"]
    guesses: Float[np.ndarray, " M"]
    returns: Float[np.ndarray, " 2"]
    stated: Float[np.ndarray, " 2"]

    @property
    def num_policies(self) -> int:
        return len(self.sums)

    @property
    def num_clusters(self) -> np.ndarray:
        return np.asarray(self.sums.shape[1])

    @property
    def solved(self) -> Bool[np.ndarray, " M"]:
        """Marks the policies with a value. Weights that do not add up to an episode give none."""
        values, steps = [x.value for x in self.model.solutions], self.terms.weight.sum(axis=1)
        return np.isfinite(values) & np.isfinite(self.sums).all(axis=1) & (steps > 0.5)

    def use_beyond(self, index: int) -> Float[np.ndarray, "S A"]:
        """Return a policy's use of each pair that lies beyond the log."""
        return _use(self.model, self.lacking, self.arrivals, index)

    def plausible(self, index: int) -> Float[np.ndarray, " 2"]:
        """Return the range of returns that a policy may plausibly have."""
        return self.returns

    def estimate(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a policy's value, its clusters' errors, and its effective number of episodes."""
        x = self.model.sample.episodes
        weights = np.bincount(x.episode, self.terms.weight[index], x.num_episodes)
        size = divide(weights.sum() ** 2, (weights**2).sum())
        return self.model.solutions[index].value, self.sums[index], np.asarray(size)

    def bias(self, signs: Float[np.ndarray, " M"]) -> float:
        """Return the allowance for the basis's bias in a signed sum of the estimates.

        If the whole basis has at most half of a smaller one's bias, the move bounds what is left.
        """
        return float(abs(self.moves[:, signs != 0] @ signs[signs != 0]).max(initial=0))

    def interval(self, index: int, baseline: int | None, confidence: float) -> Interval:
        """Return the value of one policy, or its paired gain over a `baseline` policy."""
        signs, values = self.signs(index, baseline), [x.value for x in self.model.solutions]
        value = values[index] - (0 if baseline is None else values[baseline])
        error = self._error(signs, confidence)
        missed = corrections.typical_miss(self._missed(signs, confidence), error.margin)
        known = np.maximum(error.margin, missed) + self.bias(signs)
        known = corrections.unbounded(known, np.asarray(signs.any() and not self.returns.any()))
        share = np.minimum(self.beyond, 1)[:, None]
        reach = share * np.maximum(OUTWARD * (self.returns[None] - self.guesses[:, None]), 0)
        reach = np.maximum(signs, 0) @ reach + np.maximum(-signs, 0) @ reach[:, ::-1]
        plausible, stated = (
            np.maximum(OUTWARD * ((x if baseline is None else x - x[::-1]) - value), 0)
            for x in (self.returns, self.stated)
        )
        margin = np.minimum(np.clip(plausible, known, known + reach), stated)
        lower, upper = value + OUTWARD * margin
        anything = np.where(margin > known, margin, 0).sum() - known[margin > known].sum()
        chance = np.asarray(share[signs != 0].max(initial=0))
        return Interval(np.asarray(value), np.sqrt(error.variance), lower, upper, chance, anything)

    def signs(self, index: int, baseline: int | None) -> Float[np.ndarray, " M"]:
        """Return each policy's sign in a value or a gain."""
        places = np.arange(self.num_policies)
        return 1.0 * (places == index) - (places == baseline)

    def _error(self, signs: Float[np.ndarray, " M"], confidence: float) -> Error:
        model, used = self.model, signs != 0
        sums, influence = (signs[used] @ x[used] for x in (self.sums, self.terms.influence))
        # A lone cluster cannot show how far its steps err together, so they all may.
        alone = self.num_clusters == 1 and model.sample.episodes.cluster is not None
        by_step = abs(influence).sum() ** 2 if alone else influence @ influence
        # The ridge shrinks the weights where data are thin, and the prior says at what risk.
        weights = np.stack([x.weights.sum(axis=0) for x in model.solutions])
        shrunk = (signs * model.noise)[used] @ weights[used]
        hidden = max(by_step - sums @ sums, 0) + shrunk @ model.ridge @ shrunk
        return sampling_error(sums, self.num_clusters, confidence, hidden)

    def _missed(self, signs: Float[np.ndarray, " M"], confidence: float) -> Float[np.ndarray, " 2"]:
        """Return how far the largest surprise would move the estimate, had an action missed it."""
        x, used = self.model.sample.episodes, np.flatnonzero(signs)
        weight = signs[used] @ self.terms.weight[used]
        errors = self.terms.error[used][:, self.model.sample.used]
        mass, squares = (np.bincount(x.action, y, x.num_actions) for y in (weight, weight**2))
        effects = mass * corrections.missable(np.maximum(divide(mass**2, squares), 1), confidence)
        paid = np.array([x.reward.min(), x.reward.max()])
        surprises = np.append(errors, corrections.opened(paid, OUTWARD * np.inf) - paid)
        moves = np.outer(effects, [surprises.min(), surprises.max()])
        return np.array([-moves.min(), moves.max()])


def analyse(sample: Sample, stated: Float[np.ndarray, " 2"], seed: int) -> LinearAnalysis:
    """Choose a basis, estimate each policy's value on it, and find each cluster's influence."""
    model = fit(sample, learn(sample, seed))
    return analyse_model(model, unsupported(sample, model.basis, seed), stated)


def analyse_model(
    model: Model, lacking: Bool[np.ndarray, "S A"], stated: Float[np.ndarray, " 2"]
) -> LinearAnalysis:
    """Do the rest of that for a fitted model, given the pairs that lie beyond the log."""
    sample, x = model.sample, model.sample.episodes
    values, started = np.array([y.value for y in model.solutions]), x.initial_state >= 0
    with np.errstate(all="ignore"):  # A policy without a value gets NaN.
        terms, starts = step_terms(model), np.zeros((len(values), x.num_episodes))
        starts[:, started] = values_at(model, sample.starts).T
        sums, arrivals = cluster_sums(x, terms, starts), arrivals_of(sample, terms)
        smaller = [model.within(y) for y in model.basis.smaller]
        moves = np.nan_to_num(values[None] - smaller, nan=np.inf)
        returns = np.where(np.isfinite(stated), stated, _returns(model, terms))
        beyond, guesses = _beyond(model, lacking, arrivals)
    return LinearAnalysis(
        model, terms, starts, sums, moves, lacking, arrivals, beyond, guesses, returns, stated
    )


def _beyond(
    model: Model, lacking: Bool[np.ndarray, "S A"], arrivals: Float[np.ndarray, "M S"]
) -> tuple[Float[np.ndarray, " M"], Float[np.ndarray, " M"]]:
    """Return each policy's use of the `lacking` pairs, and their mean value in the model."""
    states = np.flatnonzero(lacking.any(axis=1))
    if not states.size:
        return np.zeros(len(arrivals)), np.zeros(len(arrivals))

    use = np.array([_use(model, lacking, arrivals, i).sum() for i in range(len(arrivals))])
    worth = (arrivals[:, states].T * values_at(model, states, lacking)).sum(axis=0)
    return use, divide(worth, use)


def _use(
    model: Model, lacking: Bool[np.ndarray, "S A"], arrivals: Float[np.ndarray, "M S"], index: int
) -> Float[np.ndarray, "S A"]:
    use, states = np.zeros(lacking.shape), np.flatnonzero(lacking.any(axis=1))
    if states.size:
        laws = in_blocks(lambda x: model.sample.laws(x, model.basis)[index], states)
        use[states] = np.concatenate(list(laws)) * lacking[states] * arrivals[index, states, None]
    return use


def _returns(model: Model, terms: Terms) -> Float[np.ndarray, " 2"]:
    """Return the range of the logged returns, with cut episodes finished by the model."""
    sample, x = model.sample, model.sample.episodes
    decay = sample.discount**sample.step * (sample.step < (sample.horizon or np.inf))
    returns = np.bincount(x.episode, decay * x.reward, x.num_episodes)
    if sample.horizon is None and sample.discount > 0 and (cut := cut_off(x)).any():
        last = x.boundaries[1:][cut] - 1
        left = np.where(x.next_state[last] >= 0, x.next_state[last], x.state[last])
        returns[cut] += np.nan_to_num(sample.discount * decay[last] * values_at(model, left)[:, -1])
    fitted = terms.fitted[-1, sample.used]
    seen = np.array([returns.min(), returns.max()])
    seen = hull(seen, np.quantile(fitted, [0.01, 0.99])) if np.isfinite(fitted).all() else seen
    return corrections.stretched(
        corrections.opened(seen, OUTWARD * np.inf), np.float64(len(returns))
    )
