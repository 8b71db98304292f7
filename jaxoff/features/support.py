"""Finds the pairs that lie beyond anything in the log, where a model could only extrapolate."""

import numpy as np
from jaxtyping import Bool, Float

from jaxoff.features.basis import LINEAR, Basis
from jaxoff.features.sample import Sample, in_blocks

_STATES = 2**15  # The edges are found on at most this many.
_NEIGHBOURS = 8
_FALSE_ALARM = 0.02


def unsupported(sample: Sample, basis: Basis, seed: int) -> Bool[np.ndarray, "S A"]:
    """Mark the pairs beyond an edge, on one side of which the log never shows that action.

    States are ordered by each input, and by the network's probability of the action. The last
    logged use of the action is an edge if too many states lie beyond it for chance to explain.
    """
    x, random = sample.episodes, np.random.default_rng(seed)
    shown, met = np.full(x.num_states, -1), np.zeros(x.num_states, bool)
    shown[x.state[sample.used]] = x.action[sample.used]
    met[sample.starts] = met[x.state[sample.used]] = True
    if sample.discount > 0:
        met[x.next_state[~x.terminated & (x.next_state >= 0)]] = True
    states = np.flatnonzero(met)

    def orders(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = sample.inputs(states)
        return np.hstack([inputs, -inputs]), -basis.behavior(inputs)

    some = random.choice(states, min(len(states), _STATES), replace=False)
    inputs, rarity = orders(some)
    level = _FALSE_ALARM / (x.num_actions * (2 * np.sum(basis.groups == LINEAR) + 1))
    edges = [
        _edges(np.column_stack([inputs, rarity[:, a]]), shown[some] == a, level)
        for a in range(x.num_actions)
    ]

    def beyond(states: np.ndarray) -> np.ndarray:
        inputs, rarity = orders(states)
        return np.stack(
            [
                (inputs > y[None, :-1]).any(axis=1) | (rarity[:, a] > y[-1])
                for a, y in enumerate(edges)
            ],
            1,
        )

    marked = np.zeros(x.available.shape, bool)
    if np.min(edges) < np.inf:
        marked[states] = np.concatenate(list(in_blocks(beyond, states)))
    return marked


def _edges(
    values: Float[np.ndarray, "B O"], hit: Bool[np.ndarray, " B"], level: float
) -> Float[np.ndarray, " O"]:
    """Return each column's highest value at a hit if that is an edge, and otherwise infinity.

    If the top k hits lie among m states, then n more all miss with chance about (m / (m + n))^k.
    """
    if not hit.any():
        return np.full(values.shape[1], -np.inf)
    hits = values[hit]
    last, near = (
        hits.max(axis=0),
        -np.partition(-hits, (k := min(_NEIGHBOURS, len(hits)) - 1), axis=0)[k],
    )
    found, among, after = (
        x.sum(axis=0) for x in (hits >= near[None], values >= near[None], values > last[None])
    )
    # Rounding must not move a state that is on the edge beyond it.
    margin = 1e-5 * (1 + abs(last))
    return np.where(found * np.log1p(-after / among) < np.log(level), last + margin, np.inf)
