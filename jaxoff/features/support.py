"""Finds the pairs that lie beyond anything in the log, where a model could only extrapolate."""

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.features.basis import Basis
from jaxoff.features.sample import Sample, in_blocks
from jaxoff.features.trees import Leaf, grow
from jaxoff.runtime import divide

_STATES, _FITTED = 2**15, 2**12  # The most that edges are found on, and that scores are fitted to.
_NEIGHBOURS, _RARER = 8, 10
_FALSE_ALARM = 0.02
_PRICES = 2, 10  # A box is searched if it has so many times fewer hits than the trend expects.
_BOXES = 8  # The most that are searched.
_THRESHOLDS = 16
Score = Callable[[Float[np.ndarray, "B F"]], Float[np.ndarray, "B ..."]]


def unsupported(sample: Sample, basis: Basis, seed: int) -> Bool[np.ndarray, "S A"]:
    """Mark the pairs beyond an edge, on one side of which the log never shows that action.

    States are ordered by each input, by the network's probability of the action, and by how deep
    they lie in a half-space and in boxes that seem to lack it. The action's last logged use, or
    *hit*, is an edge if too many states lie beyond it for chance to explain.
    """
    x, random = sample.episodes, np.random.default_rng(seed)
    shown, met = np.full(x.num_states, -1), np.zeros(x.num_states, bool)
    shown[x.state[sample.used]] = x.action[sample.used]
    met[sample.starts] = met[x.state[sample.used]] = True
    if sample.discount > 0:
        met[x.next_state[~x.terminated & (x.next_state >= 0)]] = True
    states, marked = np.flatnonzero(met), np.zeros(x.available.shape, bool)
    some = random.choice(states, min(len(states), _STATES), replace=False)
    inputs = sample.inputs(some)
    level = _FALSE_ALARM / (x.num_actions * (2 * inputs.shape[1] + 2 + _BOXES))
    for action in range(x.num_actions):
        rarity = functools.partial(_rarity, basis, action)
        if test := _region(inputs, shown[some] == action, rarity, level):
            marked[states, action] = _applied(test, sample, states)
    return marked


def _rarity(basis: Basis, action: int, x: Float[np.ndarray, "B F"]) -> Float[np.ndarray, " B"]:
    return -basis.behavior(x)[:, action]


def _applied(test: Callable, sample: Sample, states: np.ndarray) -> Bool[np.ndarray, " B"]:
    return np.concatenate(list(in_blocks(lambda x: test(sample.inputs(x)), states)))


def _region(
    x: Float[np.ndarray, "B F"], hit: Bool[np.ndarray, " B"], rarity: Score, level: float
) -> Callable | None:
    """Return a test for lying beyond an edge of the hits, if they have one."""
    part = min(len(x) // 2, _FITTED)
    varies = hit[part:].any() and 0 < hit[:part].sum() < part
    fitted = [f(x[:part], hit[:part]) for f in (_half_space, _boxes)] if varies else []

    def orders(y: np.ndarray) -> np.ndarray:
        return np.column_stack([y, -y, rarity(y), *(score(y) for score in fitted)])

    # A fitted score is tested on the states that it was not fitted to.
    values, plain = orders(x), 2 * x.shape[1] + 1
    edges = _edges(values[:, :plain], hit, level)
    if fitted:
        edges = np.append(edges, _edges(values[part:, plain:], hit[part:], level))
    return (lambda y: (orders(y) > edges[None]).any(axis=1)) if edges.min() < np.inf else None


def _half_space(x: Float[np.ndarray, "B F"], hit: Bool[np.ndarray, " B"]) -> Score:
    """Fit the chance of a hit as a product of two logistic curves, and return the steeper's score.

    One curve alone would blend a hard limit with the logger's soft preferences.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    rows = np.column_stack([x, np.ones(len(x))])

    def loss(w: np.ndarray) -> tuple[float, np.ndarray]:
        curves = expit(w.reshape(2, -1) @ rows.T)
        chance = np.clip(curves.prod(axis=0), 1e-12, 1 - 1e-12)
        slopes = np.where(hit, -1, chance / (1 - chance))[None] * (1 - curves)
        return -np.log(np.where(hit, chance, 1 - chance)).mean(), (slopes @ rows).ravel() / len(x)

    towards = x[hit].mean(axis=0) - x[~hit].mean(axis=0)
    towards = divide(towards, (x @ towards).std())
    start = np.concatenate([0 * towards, [1], 2 * towards, [3]])
    found = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
    direction = max(found.reshape(2, -1)[:, :-1], key=lambda w: w @ w)
    return lambda y: -y @ direction


def _boxes(x: Float[np.ndarray, "B F"], hit: Bool[np.ndarray, " B"]) -> Score:
    """Grow a tree whose leaves hold many states and few hits, and score by the depth in each."""
    cuts = np.quantile(x, np.arange(1, _THRESHOLDS) / _THRESHOLDS, axis=0)
    answers = (x[:, None] <= cuts[None]).reshape(len(x), -1)
    # Dividing by the linear trend keeps the tree from spending its splits on that.
    rows = np.column_stack([x, np.ones(len(x))])
    trend = rows @ np.linalg.lstsq(rows.T @ rows, rows.T @ hit)[0]
    leaves: list[Leaf] = []
    for price in _PRICES:
        gain = 1 - price * hit / np.maximum(trend, hit.mean() / 2)
        found = [y for y in grow(answers, np.stack([0 * gain, gain], axis=1), 4, 1e-3) if y.option]
        sizes = np.array([gain[y.holds(answers)].sum() for y in found])
        leaves += [found[i] for i in np.argsort(-sizes)[: _BOXES // 2]]

    def depth(y: np.ndarray, question: int, below: bool) -> np.ndarray:
        return (cuts.flat[question] - y[:, question % x.shape[1]]) * (1 if below else -1)

    def score(y: np.ndarray) -> np.ndarray:
        inside = [
            np.min([depth(y, *side) for side in leaf.path], axis=0) for leaf in leaves if leaf.path
        ]
        return np.stack(inside or [np.zeros(len(y))], axis=1)

    return score


def _edges(
    values: Float[np.ndarray, "B O"], hit: Bool[np.ndarray, " B"], level: float
) -> Float[np.ndarray, " O"]:
    """Return each column's highest value at a hit if that is an edge, and otherwise infinity.

    If the top k hits lie among m states, then n more all miss with chance about (m / (m + n))^k.
    Hits that thin out before they stop pass that test, so they count as at least a tenth as
    frequent as they are overall.
    """
    if not hit.any():
        return np.full(values.shape[1], -np.inf)
    hits, k = values[hit], min(_NEIGHBOURS, hit.sum()) - 1
    last, near = hits.max(axis=0), -np.partition(-hits, k, axis=0)[k]
    found, among = ((y >= near[None]).sum(axis=0) for y in (hits, values))
    after = (values > last[None]).sum(axis=0)
    chance = np.minimum(found * np.log1p(-after / among), -after * hit.mean() / _RARER)
    # Rounding must not move a state that is on the edge beyond it.
    return np.where(chance < np.log(level), last + 1e-5 * (1 + abs(last)), np.inf)
