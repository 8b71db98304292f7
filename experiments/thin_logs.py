"""Measures `evaluate` and `improve` on the clinicians' logs of ICU-Sepsis, under default settings.

The logs have no logging probabilities. In the "harmful" model, each action that the clinicians
never take kills half the time. Its logs are the same, since they never show such an action.
"""

import argparse
import dataclasses

import jax
import numpy as np

import jaxoff as jo
from experiments.output import save
from jaxoff.workflows.shared.result import text_table

USUAL = 0.05  # The clinicians take a usual action at least this often.


def harmful(mdp: jo.MDP, behavior: np.ndarray) -> jo.MDP:
    """Make half of each never-logged pair's mass end the episode without a reward."""
    layout, avoided = mdp.layout, (behavior == 0) & mdp.available
    used = mdp.probability > 0
    kept = mdp.probability * (1 - layout.per_cell(avoided) / 2)
    reward = layout.per_cell(mdp.pair_reward) + mdp.cell_reward
    cells = *divmod(layout.cell_pair, mdp.num_actions), layout.next_state, kept, reward
    state, action = np.nonzero(avoided)
    deaths = state, action, state, np.full(len(state), 0.5), np.zeros(len(state))
    edges = (np.append(x[used], y) for x, y in zip(cells, deaths, strict=True))
    ends = np.append(layout.terminated[used], np.ones(len(state), bool))
    return jo.MDP.from_edges(*edges, mdp.discount, mdp.initial, ends)


def targets(mdp: jo.MDP, behavior: np.ndarray) -> dict[str, np.ndarray]:
    q = np.where(behavior >= USUAL, jo.action_values(mdp, behavior), -np.inf)
    best = np.eye(mdp.num_actions)[q.argmax(axis=1)] * mdp.available
    uniform, half = mdp.available / mdp.num_actions, (behavior + best) / 2
    return {
        "the clinicians": behavior,
        "20% shift": 0.8 * behavior + 0.2 * best,
        "50% shift": half,
        "2% uniform, harmful": 0.98 * behavior + 0.02 * uniform,
        "50% shift and 0.5% uniform, harmful": 0.995 * half + 0.005 * uniform,
    }


def draw(mdp: jo.MDP, behavior: np.ndarray, size: int, seed: int) -> jo.logs.Log:
    episodes = jo.sample_episodes(jax.random.key(seed), mdp, behavior, size, 12 * size)
    return jo.logs.read(dataclasses.replace(episodes, behavior_probability=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=17_000)
    parser.add_argument("--logs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1000, help="of the first log")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    mdp, behavior = jo.envs.icu_sepsis(), np.asarray(jo.envs.icu_sepsis_expert())
    policies, worse = targets(mdp, behavior), harmful(mdp, behavior)
    truths = {name: float(jo.value(worse, x)) for name, x in policies.items()}
    logged, best = (float(jo.value(mdp, x)) for x in (behavior, jo.solve(mdp).policy))
    reports, gains = {name: [] for name in policies}, []
    for seed in range(args.seed, args.seed + args.logs):
        log = draw(mdp, behavior, args.episodes, seed)
        for name, report in jo.compare(log, policies, 1).reports.items():
            reports[name].append(report)
        advice, policy = jo.improve(log, 1), behavior.copy()
        for state, row in advice.policy.items() if advice.recommended else ():
            policy[state] = [row.get(action, 0) for action in range(mdp.num_actions)]
        gains.append((float(jo.value(mdp, policy)) - logged) / (best - logged))
    rows = [summary(name, found, truths[name], logged) for name, found in reports.items()]
    save(f"thin_logs_{args.episodes}", rows)
    print(
        text_table(
            [{k: x if k == "target" else f"{x:.3f}" for k, x in row.items()} for row in rows]
        )
    )
    error = np.std(gains, ddof=1) / np.sqrt(len(gains))
    print(
        f"\nimprove: {np.mean(gains):.1%} of the possible gain (standard error {error:.1%}); "
        f"recommended in {np.count_nonzero(gains)} logs, and harmful in {np.less(gains, 0).sum()}"
    )


def summary(name: str, reports: list[jo.Report], truth: float, logged: float) -> dict[str, object]:
    (low, high), (least, most) = np.array(
        [(x.interval, x.gain.interval) for x in reports]
    ).transpose(1, 2, 0)
    return {
        "target": name,
        "median_width": np.median(high - low),
        "largest_width": (high - low).max(),
        "unseen_width": np.median([x.unseen_width for x in reports]),
        "covers": np.mean((low <= truth) & (truth <= high)),
        "true_gain": truth - logged,
        "gain_covers": np.mean((least <= truth - logged) & (truth - logged <= most)),
        "gain_found": np.mean(least > 0),
        "alarm": np.mean([x.verdict is not None for x in reports]),
    }


if __name__ == "__main__":
    main()
