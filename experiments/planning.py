"""Does a plan keep its promise? Run `python -m experiments.planning [repeats]`.

Each plan is carried out in the true model, and the width that `jo.evaluate` then reports is set
against the wanted one. Plans are made from the true model, and from pilot logs.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

import jaxoff as jo
from jaxoff.workflows.shared.result import text_table

MOST_STEPS = 3_000_000  # A plan with more steps than this is reported, but not carried out.


class Case(NamedTuple):
    """A model, a target, a wanted width, and pilots. A large case gets a tenth of the runs."""

    name: str
    mdp: jo.MDP
    target: np.ndarray
    step_limit: int
    width: float
    pilot: np.ndarray
    pilot_sizes: tuple[int, ...]
    large: bool = False


def cases() -> Iterator[Case]:
    import gymnasium

    lake = jo.envs.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), discount=0.99)
    yield Case("FrozenLake 8x8", lake, greedy(lake, 0), 200, 0.02, greedy(lake, 0.3), (100, 1000))
    grid = jo.envs.gridworld(6, pits=[(1, 3), (3, 1), (4, 4)])
    yield Case("Gridworld", grid, greedy(grid, 0.1), 100, 0.03, greedy(grid, 1), (100, 1000))
    garnet = jo.envs.garnet(0, 50)
    yield Case("Garnet", garnet, greedy(garnet, 0.2), 50, 0.04, greedy(garnet, 1), (20, 200))
    river = jo.envs.riverswim()
    yield Case("RiverSwim", river, greedy(river, 0), 50, 1000, greedy(river, 0.5), (100, 1000))
    sepsis, expert = jo.envs.icu_sepsis(), jo.envs.icu_sepsis_expert()
    yield Case("ICU-Sepsis", sepsis, greedy(sepsis, 0), 100, 0.02, expert, (17_000,), large=True)


def greedy(mdp: jo.MDP, noise: float) -> np.ndarray:
    """Return the optimal policy, mixed with the uniform one."""
    with jax.enable_x64():
        best = np.eye(mdp.num_actions)[np.asarray(jo.solve(mdp).policy)]
    return (1 - noise) * best + noise / mdp.num_actions


def collect(
    random: np.random.Generator, mdp: jo.MDP, behavior: np.ndarray, number: int, step_limit: int
) -> dict[str, np.ndarray]:
    """Log episodes as a real system would, unstopped by the discount. It compiles nothing."""
    layout = mdp.layout
    chance = (layout.per_cell(behavior) * mdp.probability).ravel()
    pair = layout.cell_pair.ravel()
    cells = np.flatnonzero(chance)[np.argsort(pair[chance > 0], kind="stable")]
    edges = np.append(0, chance[cells].cumsum())
    first = edges[np.searchsorted(pair[cells] // mdp.num_actions, np.arange(mdp.num_states))]
    episode, state = np.arange(number), random.choice(mdp.num_states, number, p=mdp.initial)
    steps = []
    for _ in range(step_limit):
        cell = cells[np.searchsorted(edges, first[state] + random.random(len(state))) - 1]
        steps.append((episode, cell))
        going = ~layout.terminated.ravel()[cell]
        episode, state = episode[going], layout.next_state.ravel()[cell][going]
    episode, cell = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(episode, kind="stable")
    episode, cell = episode[order], cell[order]
    extra = 0 if mdp.cell_reward is None else mdp.cell_reward.ravel()[cell]
    return {
        "episode": episode,
        "state": pair[cell] // mdp.num_actions,
        "action": pair[cell] % mdp.num_actions,
        "reward": mdp.pair_reward.ravel()[pair[cell]] + extra,
        "next_state": layout.next_state.ravel()[cell],
        "terminated": layout.terminated.ravel()[cell],
    }


def joined(pilot: dict[str, np.ndarray], more: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Append new episodes to a log."""
    more = more | {"episode": more["episode"] + pilot["episode"].max() + 1}
    return {name: np.concatenate([pilot[name], more[name]]) for name in pilot}


def reported_width(log: dict[str, np.ndarray], target: np.ndarray, discount: float) -> float:
    lower, upper = jo.evaluate(log, target, discount).interval
    return upper - lower


def from_model(case: Case, repeats: int) -> Iterator[dict[str, object]]:
    mdp, random = case.mdp, np.random.default_rng(0)
    plan = jo.plan(mdp, case.target, width=case.width, step_limit=case.step_limit)
    policies = {"planned": plan.probabilities, "uniform": greedy(mdp, 1), "target": case.target}
    for name, option in plan.options.items():
        number = 0 if option.steps > MOST_STEPS else min(repeats, 3 * MOST_STEPS // option.steps)
        logs = (
            collect(random, mdp, policies[name], option.episodes, case.step_limit)
            for _ in range(number)
        )
        widths = [reported_width(log, case.target, float(mdp.discount)) for log in logs]
        yield _row(case, 0, name, [option.episodes], widths)


def from_pilots(case: Case, size: int, repeats: int, rounds: int = 1) -> dict[str, object]:
    """Follow a plan to its end; or collect a third of it and plan again, while it advises that."""
    mdp, discount, random = case.mdp, float(case.mdp.discount), np.random.default_rng(size)
    episodes, widths, warned = [], [], []
    for _ in range(repeats):
        log = collect(random, mdp, case.pilot, size, case.step_limit)
        for left in reversed(range(rounds)):
            plan = jo.plan(log, case.target, discount, width=case.width, step_limit=case.step_limit)
            thin = any("too thin" in note for note in plan.notes)
            number = plan.episodes // 3 if thin and left else plan.episodes
            log = joined(log, collect(random, mdp, plan.probabilities, number, case.step_limit))
            if not thin:
                break
        episodes.append(log["episode"].max() + 1 - size)
        widths.append(reported_width(log, case.target, discount))
        warned.append(thin)
    missed = abs(np.array(widths) / case.width - 1) > 0.15
    flags = {
        "warned": float(np.mean(warned)),
        "missed_unwarned": np.mean(missed > np.array(warned)),
    }
    return _row(case, size, "planned" if rounds == 1 else "replanned", episodes, widths) | flags


def _row(case: Case, pilot: int, logging: str, episodes: list, widths: list) -> dict[str, object]:
    row = {"model": case.name, "width": case.width, "pilot": pilot, "logging": logging}
    row |= {"episodes": round(np.median(episodes)), "runs": len(widths)}
    if not widths:
        return row
    ratio = np.array(widths) / case.width
    low, middle, high = np.quantile(ratio, [0.05, 0.5, 0.95])
    within = float(np.mean(abs(ratio - 1) <= 0.15))
    return row | {"ratio": middle, "ratio_5": low, "ratio_95": high, "within_15": within}


def main(repeats: int = 20) -> None:
    from experiments.output import save

    rows = []
    for case in cases():
        runs = max(repeats // 10, 1) if case.large else repeats
        rows += from_model(case, runs)
        rows += [from_pilots(case, size, runs) for size in case.pilot_sizes]
        rows.append(from_pilots(case, case.pilot_sizes[0], runs, rounds=2 if case.large else 5))
    save("planning", rows)
    names = {name: "" for row in rows for name in row}
    print(text_table([names | {name: _text(x) for name, x in row.items()} for row in rows]))


def _text(x: object) -> str:
    return f"{x:.3g}" if isinstance(x, float) else str(x)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
