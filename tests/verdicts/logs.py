"""Logs whose state leaves something out, each with its true values."""

import numpy as np


def table(alive, **columns):
    """Turn [episode, step] arrays into a log of the steps that are `alive`."""
    episode = np.indices(alive.shape)[0]
    return {
        k: np.broadcast_to(x, alive.shape)[alive]
        for k, x in ({"episode": episode} | columns).items()
    }


def sick(size=20_000, seed=0, odds=4):
    """One decision, in which the logger sees who is sick. Treating gains 0.1 for everyone.

    Never treating is worth 0.55, the logger 0.6, and always treating 0.65.
    """
    random = np.random.default_rng(seed)
    ill = random.random(size) < 0.5
    chance = np.where(ill, odds, 1) / (odds + 1)
    treated = random.random(size) < chance
    return {
        "episode": np.arange(size),
        "state": np.zeros(size, int),
        "action": 1 * treated,
        "reward": 1.0 * (random.random(size) < 0.8 - 0.5 * ill + 0.1 * treated),
        "behavior_probability": np.where(treated, chance, 1 - chance),
        "terminated": np.ones(size, bool),
    }


def aliased(size=2000, seed=0):
    """Two steps show one state, and the second pays 1 or -1 by the first action."""
    action = 1 * (np.random.default_rng(seed).random((size, 2)) < 0.12)
    return table(
        np.ones((size, 2), bool), state=0, action=action, terminated=np.array([False, True]),
        reward=(1.0 - 2 * action[:, :1]) * [0, 1],
        behavior_probability=np.where(action, 0.12, 0.88),
    )  # fmt: skip


def hazard(month):
    return 0.004 + 0.11 * np.exp(-month / 5)


def cohort(size=150, seed=0, rate=hazard, months=120):
    """Survival with staggered entry, in which a death pays 1; each time; and who died."""
    random = np.random.default_rng(seed)
    dies = random.random((size, months)) < rate(np.arange(months))
    death = np.where(dies.any(axis=1), dies.argmax(axis=1) + 1, np.inf)
    time = np.minimum(death, random.integers(1, months, size))
    step = np.arange(1, months + 1)
    last, died = step == time[:, None], (death == time)[:, None]
    log = table(
        step <= time[:, None],
        state=0,
        action=0,
        reward=1.0 * (last & died),
        terminated=last & died,
        truncated=last & ~died,
    )
    return log, time, died[:, 0]


def ward(policy=None, size=10_000, seed=0):
    """Three visible grades of illness, and a hidden frailty that the logger sees and treats.

    Treatment helps everyone. An episode ends in discharge, which pays 1, or death, which pays -1.
    """
    random, steps = np.random.default_rng(seed), 40
    frail, grade, on = random.random(size) < 0.4, np.ones(size, int), np.ones(size, bool)
    rows = []
    for _ in range(steps):
        chance = np.where(frail, 0.85, 0.15) if policy is None else policy[grade.clip(0, 2)]
        action = 1 * (random.random(size) < chance)
        after = grade + np.where(random.random(size) < 0.35 + 0.4 * frail - 0.12 * action, 1, -1)
        reward = 1.0 * (after < 0) - (after > 2)
        rows.append((on, grade, action, reward, np.where(action, chance, 1 - chance)))
        grade, on = after, on & (reward == 0)
    alive, state, action, reward, chance = np.transpose(rows, (1, 2, 0))
    return table(
        alive > 0, state=state.astype(int), action=action.astype(int), reward=reward,
        terminated=reward != 0, truncated=(reward == 0) & (np.arange(steps) == steps - 1),
        behavior_probability=chance,
    )  # fmt: skip


def unweighted(log):
    return {k: x for k, x in log.items() if k != "behavior_probability"}
