"""Measures the coverage of the 95% interval for the average reward, from one path.

python -m experiments.long_run [paths for each row]
"""

import sys

import jax
import numpy as np

import jaxoff as jo


def _even(mdp):
    return mdp.available / mdp.available.sum(axis=1, keepdims=True)


def _ring(size=12):
    """A chain of period 2 that pays on one move."""
    state, action, move = np.indices((size, 2, 2)).reshape(3, -1)
    chance = np.where(move == action, 0.8, 0.2)
    paid = 1.0 * (state == 0) * move
    return jo.MDP.from_edges(state, action, (state + 2 * move - 1) % size, chance, paid, 1)


def _queue(size=15):
    """A heavily loaded queue, with a holding cost and a faster server that costs more."""
    state, action, move = np.indices((size, 2, 2)).reshape(3, -1)
    chance = np.where(move, 0.48 - 0.08 * action, 0.52 + 0.08 * action)
    ahead = np.clip(state + 2 * move - 1, 0, size - 1)
    return jo.MDP.from_edges(state, action, ahead, chance, -1.0 * state - 2 * action, 1)


def _jackpot():
    """Most of the average comes from a reward that one step in 500 pays."""
    chances = [0.499, 0.499, 0.002] * 2
    return jo.MDP.from_edges([0] * 3 + [1] * 3, [0] * 6, [0, 1, 0] * 2, chances, [0, 1, 500] * 2, 1)


def problems():
    """Yield a name, a model, a behavior and a target."""
    small, large, river = jo.envs.garnet(5), jo.envs.garnet(6, 200), jo.envs.riverswim(6)
    yield "Random, 20 states", small, _even(small), np.arange(20) % 4
    yield "The same, logged policy", small, _even(small), "logged"
    yield "Random, 200 states", large, _even(large), np.arange(200) % 4
    yield "RiverSwim", river, np.tile([0.2, 0.8], (6, 1)), np.ones(6, int)
    yield "Periodic ring", _ring(), _even(_ring()), np.ones(12, int)
    yield "Queue", _queue(), _even(_queue()), 1 * (np.arange(15) > 4)
    yield "Rare jackpot", _jackpot(), _even(_jackpot()), np.zeros(2, int)


def measure(mdp, behavior, target, steps, paths, seed=0):
    """Return the coverage, and the median width over that of the errors' central 95%."""
    mdp = mdp.replace(discount=1)
    truth = jo.average_reward(mdp, behavior if isinstance(target, str) else target)

    def one(key):
        path = jo.sample_episodes(key, mdp, behavior, 1, steps, step_limit=steps)
        return jo.intervals.average_reward(path, target, capacity=mdp.probability.size)

    keys = jax.random.split(jax.random.key(seed), paths)
    found = jax.jit(lambda keys: jax.lax.map(one, keys))(keys)
    covered = (found.lower <= truth) & (truth <= found.upper)
    spread = np.ptp(np.quantile(found.value, [0.025, 0.975]))
    return float(covered.mean()), float(np.median(found.upper - found.lower) / spread)


def main(paths=1000):
    print("| Problem | 1,000 steps | 10,000 steps | 100,000 steps |\n" + "| --- " * 4 + "|")
    for name, *problem in problems():
        results = [measure(*problem, 10**power, paths) for power in (3, 4, 5)]
        print(
            f"| {name} | " + " | ".join(f"{c:.1%} ({w:.2f})" for c, w in results) + " |", flush=True
        )


if __name__ == "__main__":
    with jax.enable_x64():
        main(*map(int, sys.argv[1:]))
