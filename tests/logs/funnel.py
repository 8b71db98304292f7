"""One small log, a sales funnel, for tests to save in many layouts."""

import functools

import numpy as np
import pandas as pd

STEP = ["state", "action", "reward"]
BARE = ["episode", *STEP]
_MOVES = {  # The chances of new, warm, won and lost.
    ("new", "mail"): [0.3, 0.4, 0.1, 0.2],
    ("new", "call"): [0.2, 0.3, 0.25, 0.25],
    ("warm", "mail"): [0.2, 0.4, 0.3, 0.1],
    ("warm", "call"): [0.1, 0.2, 0.6, 0.1],
}


@functools.cache
def _rows(episodes, seed):
    random, rows = np.random.default_rng(seed), []
    for episode in range(episodes):
        state, step = "new", 0
        while state in ("new", "warm"):
            action = ("mail", "call")[random.integers(2)]
            following = ("new", "warm", "won", "lost")[random.choice(4, p=_MOVES[state, action])]
            ended = following in ("won", "lost")
            rows.append((episode, step, state, action, 10 * (following == "won"), following, ended))
            state, step = following, step + 1
    return rows


def funnel(episodes=60, seed=0):
    columns = ["episode", "step", *STEP, "next_state", "terminated"]
    return pd.DataFrame(_rows(episodes, seed), columns=columns)


def expected(table):
    """Return a full table's episodes as lists of (state, action, reward, terminated)."""
    episodes = {}
    for episode, *step in table[[*BARE, "terminated"]].itertuples(index=False):
        episodes.setdefault(episode, []).append(tuple(step))
    return sorted(episodes.values())


def found(log):
    """Return the same of a log, having checked that each step leads to the next."""
    x = log.episodes
    inside = ~x.terminated & ~x.truncated
    assert (x.next_state[inside] == np.roll(x.state, -1)[inside]).all()
    columns = x.state, x.action, x.reward, x.terminated
    steps = [(log.states[s], log.actions[a], r, t) for s, a, r, t in zip(*columns, strict=True)]
    return sorted(steps[a:b] for a, b in zip(x.boundaries, x.boundaries[1:], strict=False))


def with_extras(table, seed=0):
    """Add columns that logs often have, none of which changes how the rows are read."""
    random, size = np.random.default_rng(seed), len(table)
    episode, step = pd.factorize(table.episode)[0], table.groupby("episode").cumcount()
    length = table.groupby("episode").episode.transform("size")

    def of_episode(values):
        return random.choice(values, episode.max() + 1)[episode]

    return table.assign(
        age=of_episode(np.arange(18, 90)),
        region=of_episode(["north", "south", "east", "west", "isles", "abroad"]),
        user_id=of_episode([f"u{i}" for i in range(25)]),
        born=of_episode(pd.date_range("1950", "2000", freq="YS")),
        countdown=length - step - 1,
        budget=100 - 3 * step,
        stock=of_episode(np.arange(50, 500)) - 2 * step,
        id=np.arange(size),
        uuid=random.integers(2**62, size=size),
        order_number=random.integers(10**9, 2 * 10**9, size),
        length=length,
        total=table.groupby("episode").reward.transform("sum"),
        channel=random.choice(["web", "app", "shop"], size),
        phase=step // 2,
        pressure=random.normal(120, 10, size),
        wait=pd.to_timedelta(random.integers(10**6, size=size), "s"),
        weekday=(of_episode(np.arange(7)) + step) % 7,
        last_action=table.groupby("episode").action.shift(),
        version=3,
        note=None,
    )
