"""Measures how often the approximate 95% interval holds the truth.

Simulated datasets go through `jo.study`. Logs, whose episodes end or are cut as real ones are, go
one by one through the code behind `jo.evaluate`. Rewards and starts are estimated throughout.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jaxoff as jo
from experiments.output import save
from jaxoff.workflows.shared.assessment import LOGGED, assess
from jaxoff.workflows.shared.blocks import select
from jaxoff.workflows.shared.result import text_table

Change = Callable[[jo.Episodes, np.random.Generator], jo.Episodes]
Measured = tuple[float, np.ndarray]  # The truth, and each dataset's estimate, lower and upper end.


def uniform(mdp: jo.MDP) -> np.ndarray:
    return np.full(mdp.available.shape, 1 / mdp.num_actions)


def near_optimal(mdp: jo.MDP, noise: float = 0.2) -> np.ndarray:
    best = np.eye(mdp.num_actions)[np.asarray(jo.solve(mdp).policy)]
    return (1 - noise) * best + noise * uniform(mdp)


def simulated(mdp: jo.MDP, episodes: int, datasets: int) -> Measured:
    """Episodes that the discount stops."""
    result = jo.study(
        jax.random.key(0), mdp, uniform(mdp), near_optimal(mdp), episodes, datasets,
        estimator=jo.methods.approximate_interval(),
        estimate_reward=True, estimate_initial=True, progress=False,
    )  # fmt: skip
    return result.truth, np.stack([result.estimates, result.lower, result.upper], axis=1)


def logged(
    mdp: jo.MDP,
    episodes: int,
    datasets: int,
    *,
    limit: int | None = None,
    change: Change | None = None,
    baseline: str | None = None,
    **options: object,
) -> Measured:
    """Episodes that end by termination, or are cut after `limit` steps."""
    policies = {"target": near_optimal(mdp), "other": near_optimal(mdp, 0.5), LOGGED: uniform(mdp)}
    value = functools.partial(jo.value, mdp, horizon=options.get("horizon"))
    truth = value(policies["target"]) - (value(policies[baseline]) if baseline else 0)
    policies = {x: policies[x] for x in ("target", baseline) if x not in (None, LOGGED)}
    endless, random = dataclasses.replace(mdp, discount=np.float64(1)), np.random.default_rng(0)
    rows, batch = [], 100
    for index in range(datasets):
        if index % batch == 0:
            many = jo.sample_episodes(
                jax.random.key(index), endless, uniform(mdp), batch * episodes, step_limit=limit
            )
            many = jax.tree.map(np.asarray, many)
        first = index % batch * episodes
        data, _ = select(many, slice(first, first + episodes))
        log = jo.logs.read(change(data, random) if change else data)
        found = assess(log, policies, mdp.discount, seed=index, **options)
        interval = found.interval("target", baseline)
        rows.append((interval.value, interval.lower, interval.upper))
    return float(truth), np.array(rows)


def noisy(data: jo.Episodes, random: np.random.Generator) -> jo.Episodes:
    return dataclasses.replace(data, reward=data.reward + random.normal(size=data.capacity))


def censored(data: jo.Episodes, random: np.random.Generator) -> jo.Episodes:
    """What a log without a `next_state` column shows."""
    return dataclasses.replace(data, next_state=np.where(data.truncated, -1, data.next_state))


def users(number: int, *, marked: bool = True) -> Change:
    """Give each user a lasting effect on rewards, and an uneven share of the episodes."""

    def change(data: jo.Episodes, random: np.random.Generator) -> jo.Episodes:
        user = random.choice(number, data.num_episodes, p=random.dirichlet(np.full(number, 4.0)))
        reward = noisy(data, random).reward + random.normal(0, 0.5, number)[user][data.episode]
        return dataclasses.replace(data, reward=reward, cluster=user if marked else None)

    return change


def rare(chance: float) -> Change:
    """Keep each mean reward, but pay it as a seldom jackpot."""

    def change(data: jo.Episodes, random: np.random.Generator) -> jo.Episodes:
        won = random.random(data.capacity) < chance * data.reward
        return dataclasses.replace(data, reward=won / chance)

    return change


def cases() -> Iterator[tuple[str, str, Callable[[int], Measured]]]:
    """Yield the kind, the description, and a function of the number of datasets."""
    chain, garnet = jo.envs.chain(), jo.envs.garnet(0, 10, 3)
    grid = jo.envs.gridworld(3, pits=[(1, 1)], discount=1)
    offer = jo.MDP.from_edges([0, 0], [0, 1], [0, 0], [1, 1], [0.5, 1], 1, terminated=[True, True])
    sim, log = (functools.partial(functools.partial, x) for x in (simulated, logged))
    cut = functools.partial(log, garnet, limit=10)

    kind = "well visited"
    yield kind, "chain, 500 simulated episodes", sim(chain, 500)
    yield kind, "garnet, 500 simulated episodes", sim(garnet, 500)
    yield kind, "gridworld at discount 1, 5,000 episodes", log(grid, 5000)
    yield kind, "garnet, 500 episodes cut at 10 steps, no next state", cut(500, change=censored)
    yield kind, "garnet, 500 episodes, horizon 5", cut(500, horizon=5)
    yield kind, "garnet, one path of 5,000 steps", log(garnet, 1, limit=5000, change=noisy)
    yield kind, "difference of two policies", cut(500, change=noisy, baseline="other")
    yield kind, "gain over the logged behavior", cut(500, change=noisy, baseline=LOGGED)
    yield kind, "50 users, 500 episodes", cut(500, change=users(50))
    yield kind, "the same by bootstrap", cut(500, change=users(50), bootstrap=256)
    yield "for contrast", "the same without clusters", cut(500, change=users(50, marked=False))
    kind = "small"
    yield kind, "chain, 10 simulated episodes", sim(chain, 10)
    yield kind, "garnet, 10 episodes of 10 steps", cut(10, change=noisy)
    yield kind, "garnet, 40 episodes of 10 steps", cut(40, change=noisy)
    yield kind, "gridworld at discount 1, 30 episodes", log(grid, 30)
    yield kind, "gridworld, 1,000 episodes, 70 steps in a key pair", log(grid, 1000)
    yield kind, "one looping state, 10 episodes", log(jo.envs.figure_one(0.2), 10)
    yield kind, "6 users, 100 episodes", cut(100, change=users(6))
    yield kind, "one decision, 12 episodes", log(offer, 12, change=noisy)
    kind = "rare rewards"
    for wins in (1, 3, 10, 30):
        yield kind, f"one decision, {wins} expected", log(offer, 1000, change=rare(wins / 750))
    yield kind, "garnet, 5 expected", cut(200, change=rare(0.005))


def summary(truth: float, rows: np.ndarray) -> dict[str, float]:
    """A dataset without an interval counts as a miss. Widths are medians, as some are infinite."""
    estimate, lower, upper = rows.T
    width = float(np.nanmedian(upper - lower))
    ideal = float(np.ptp(np.nanquantile(estimate, [0.025, 0.975])))
    coverage = float(np.mean((lower <= truth) & (truth <= upper)))
    return {"coverage": coverage, "width": width, "width_ratio": width / ideal}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=2000)
    datasets = parser.parse_args().datasets
    with jax.enable_x64():
        rows = [
            {"kind": kind, "case": case, "datasets": datasets} | summary(*run(datasets))
            for kind, case, run in cases()
        ]
    save("interval_coverage", rows)
    shown = [
        {k: f"{x:.3f}" if isinstance(x, float) else str(x) for k, x in r.items()} for r in rows
    ]
    print(text_table(shown))


if __name__ == "__main__":
    main()
