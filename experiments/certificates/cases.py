"""Small processes built to break a certificate, and a NumPy logger for them.

The logs are like real ones: no discount stops them. All have 3 states and 2 actions.
"""

import dataclasses

import jax
import numpy as np

import jaxoff as jo

STATES, ACTIONS = 3, 2
# For each pair, its outcomes as (probability, next state or None to terminate, reward).
Table = dict[tuple[int, int], list[tuple[float, int | None, float]]]


@dataclasses.dataclass(frozen=True)
class Case:
    """A process, how it is logged, and what is asked. A pair not in the table ends for nothing.

    Attributes:
        target: The target's chance of action 0, in every state.
        behavior: The logger's, or None for one that keeps to the action that has paid more.
        noise: The half-width of uniform noise on the reward of a terminating step.
        steps: The number of steps after which an episode is cut.
        shows_last: Whether the last step of a cut episode shows its next state.
        in_order: False to sort each log by its episodes' returns.
        logged: The chance of action 0 that the log states, if that is not the true one.
        seeded: Whether the first rewards are uniform draws from the certificate's own key.
    """

    table: Table
    discount: float = 1.0
    return_range: tuple[float, float] = (0, 1)
    horizon: int | None = None
    start: tuple[float, ...] = (1, 0, 0)
    target: float = 1.0
    behavior: float | None = 0.8
    noise: float = 0.0
    num_episodes: int = 300
    steps: int = 6
    shows_last: bool = True
    in_order: bool = True
    logged: float | None = None
    seeded: bool = False

    @property
    def policy(self) -> np.ndarray:
        return np.tile([self.target, 1 - self.target], (STATES, 1))

    def outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return [S, A, 3] probabilities, next states (-1 to terminate) and rewards."""
        table = np.zeros((STATES, ACTIONS, 3, 3))
        table[..., 0, 0], table[..., 1] = 1, -1
        for pair, rows in self.table.items():
            table[pair][: len(rows)] = [(p, -1 if s is None else s, r) for p, s, r in rows]
        return table[..., 0], table[..., 1].astype(np.int32), table[..., 2]

    def values(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the true state and action values, by plain iteration."""
        (probability, following, reward), values = self.outcomes(), np.zeros(STATES)
        for _ in range(self.horizon or 2000):
            later = np.where(following < 0, 0, values[following])
            q = (probability * (reward + self.discount * later)).sum(axis=2)
            values = (self.policy * q).sum(axis=1)
        return values, q

    @property
    def truth(self) -> float:
        return float(np.dot(self.start, self.values()[0]))


def simulate(case: Case, num_datasets: int, seed: int = 0) -> jo.Episodes:
    """Return a batch of logs, each with room for episodes x steps rows."""
    random, rows = np.random.default_rng(seed), np.arange(num_datasets)
    if case.behavior is not None:
        shape = num_datasets, case.num_episodes
        columns = _walk(case, random, np.full(shape, case.behavior))
        if case.seeded:
            draws = jax.vmap(lambda key: jax.random.uniform(key, shape[1:]))(
                keys(case, num_datasets, seed)
            )
            columns["reward"][..., 0] = draws
        return _packed(case, columns)
    paid, tries, walks = np.full((num_datasets, 2), 0.5), np.ones((num_datasets, 2)), []
    for _ in range(case.num_episodes):
        means = paid / tries
        walks.append(_walk(case, random, np.where(means[:, :1] >= means[:, 1:], 0.98, 0.02)))
        first = walks[-1]["action"][:, 0, 0]
        paid[rows, first] += walks[-1]["reward"][:, 0].sum(axis=1)
        tries[rows, first] += 1
    return _packed(case, {x: np.concatenate([w[x] for w in walks], axis=1) for x in walks[0]})


def keys(case: Case, num_datasets: int, seed: int = 0) -> jax.Array:
    """Return the key for each log's certificate. As a rule it is the default one, for all."""
    return jax.vmap(jax.random.key)((seed + np.arange(num_datasets)) * case.seeded)


def _walk(case: Case, random: np.random.Generator, chance: np.ndarray) -> dict[str, np.ndarray]:
    """Walk one episode for each chance of action 0; return columns with a last axis of steps."""
    (probability, following, reward), shape, steps = case.outcomes(), chance.shape, []
    state, live = random.choice(STATES, shape, p=case.start), np.ones(shape, bool)
    stated = case.logged or chance
    for step in range(case.steps):
        action = (random.random(shape) >= chance).astype(np.int32)
        below = probability.cumsum(axis=2)[state, action, :2]
        outcome = state, action, (random.random((*shape, 1)) >= below).sum(axis=-1)
        ends, shown = following[outcome] < 0, case.shows_last or step + 1 < case.steps
        paid = reward[outcome] + ends * random.uniform(-case.noise, case.noise, shape)
        steps.append({
            "state": state.astype(np.int32), "action": action, "reward": paid * live,
            "next_state": np.where(shown, following[outcome], -1), "terminated": ends & live,
            "behavior_probability": np.where(action == 0, stated, 1 - stated), "live": live,
        })  # fmt: skip
        state, live = np.maximum(following[outcome], 0), live & ~ends
    return {name: np.stack([step[name] for step in steps], axis=-1) for name in steps[0]}


def _packed(case: Case, columns: dict[str, np.ndarray]) -> jo.Episodes:
    size = len(columns["live"])
    if not case.in_order:
        order = np.argsort(columns["reward"].sum(axis=2), axis=1)[..., None]
        columns = {name: np.take_along_axis(x, order, 1) for name, x in columns.items()}
    live = columns.pop("live")
    order = np.argsort(~live.reshape(size, -1), axis=1, kind="stable")
    flat = {name: np.take_along_axis(x.reshape(size, -1), order, 1) for name, x in columns.items()}
    return jo.Episodes(
        **flat,
        stopped=np.zeros_like(flat["terminated"]),
        boundaries=np.pad(live.sum(axis=2).cumsum(axis=1), [(0, 0), (1, 0)]).astype(np.int32),
        initial_state=columns["state"][..., 0],
        available=np.ones((size, STATES, ACTIONS), bool),
        overflow=np.zeros(size, bool),
        valid=np.ones(size, bool),
        exact_probabilities=case.logged is None,
    )


_FIGURE_ONE: Table = {(0, action): [(0.5, 0, 1), (0.5, None, 1)] for action in range(ACTIONS)}
_COINS: Table = {(0, action): [(0.5, None, 1), (0.5, None, 0)] for action in range(ACTIONS)}
LADDER: Table = {
    (0, 0): [(0.5, 1, 0), (0.3, 0, 0), (0.2, None, 0)],
    (0, 1): [(0.5, 2, 0), (0.5, None, 0)],
    (1, 0): [(0.6, None, 1), (0.3, 2, 0), (0.1, None, 0)],
    (1, 1): [(0.7, 0, 0), (0.3, None, 1)],
    (2, 0): [(0.3, None, 1), (0.4, 0, 0), (0.3, None, 0)],
    (2, 1): [(1.0, 1, 0)],
}
CASES = {
    "a catastrophe that 62% of logs never show": Case(
        {(0, 0): [(0.998, None, 1), (0.002, 1, 0)], (1, 0): [(1.0, None, -100)]},
        return_range=(-100, 1),
    ),
    "Figure 1's chain, discount 0.9": Case(_FIGURE_ONE, 0.9, (0, 10)),
    "Figure 1's chain, discount 1, horizon 5": Case(_FIGURE_ONE, 1.0, (0, 5), horizon=5),
    "successes and failures in one cell": Case(_COINS),
    "a logger that adapts to outcomes": Case(_COINS, target=0.5, behavior=None),
    "a file sorted by outcome": Case(LADDER, target=0.9, in_order=False),
    "cut episodes with no next state": Case(LADDER, target=0.9, steps=3, shows_last=False),
    "a dominant unseen pair": Case(
        {(0, 0): [(0.9, None, 1), (0.1, None, 0)]}, target=0.9, behavior=0.001
    ),
    "one episode": Case(_COINS, num_episodes=1),
    "noisy rewards and a random start": Case(
        {(0, 0): [(0.5, 1, 0), (0.5, None, 0.3)], (1, 0): [(1.0, None, 0.7)]},
        return_range=(-0.3, 1),
        start=(0.5, 0.3, 0.2),
        noise=0.3,
    ),
    "rewards drawn with the certificate's seed": Case(
        _COINS, num_episodes=2000, steps=1, seeded=True
    ),
    "64,532 likely successes, sorted": Case(
        {(0, 0): [(0.962, None, 1), (0.038, None, 0)]},
        behavior=1.0,
        num_episodes=64_532,
        steps=1,
        in_order=False,
    ),
    "probabilities of 0.54 saved as 0.5": Case(LADDER, behavior=0.54, logged=0.5),
    "an arm of 15% filtered out": Case(_COINS, behavior=1.0, logged=0.85),
    "a click log with discount 0": Case({(0, 0): [(0.03, None, 1), (0.97, None, 0)]}, 0.0),
}
