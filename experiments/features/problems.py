"""Simulated decision problems with features. The truth of each comes from simulating its target.

The method was chosen on `DEVELOP`. The figures in the docs are those of `REPORT` and `STRAYS`.
"""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from scipy.special import expit, softmax

Policy = Callable[[np.ndarray], np.ndarray]  # From [rows, features] to [rows, actions].
normal = np.random.Generator.standard_normal


@dataclasses.dataclass(frozen=True)
class Problem:
    """A simulator, with its logger and its target. Logged episodes are cut at `limit` steps."""

    start: Callable  # (random, number) -> features
    step: Callable  # (random, features, actions) -> next features, rewards, terminated
    logger: Policy
    target: Policy
    episodes: int
    discount: float
    limit: int
    horizon: int | None = None

    def walk(self, policy: Policy, seed: int, number: int, limit: int):
        """Yield, for each step, the columns of the episodes that are still running."""
        random, episode = np.random.default_rng(seed), np.arange(number)
        x = self.start(random, number)
        for step in range(limit):
            action = (random.random((len(x), 1)) > policy(x).cumsum(axis=1)[:, :-1]).sum(axis=1)
            after, reward, ended = self.step(random, x, action)
            yield {
                "episode": episode, "step": 0 * episode + step, "action": action, "reward": reward,
                "terminated": ended, "truncated": ~ended & (step == limit - 1),
                **{f"x{i}": column for i, column in enumerate(x.T)},
            }  # fmt: skip
            x, episode = after[~ended], episode[~ended]
            if not len(x):
                return

    def log(self, seed: int) -> dict[str, np.ndarray]:
        steps = list(self.walk(self.logger, seed, self.episodes, self.limit))
        table = {name: np.concatenate([x[name] for x in steps]) for name in steps[0]}
        order = np.argsort(table["episode"], kind="stable")
        return {name: column[order] for name, column in table.items()}

    @functools.cached_property
    def features(self) -> list[str]:
        return [f"x{i}" for i in range(self.start(np.random.default_rng(0), 1).shape[1])]

    def rule(self, rows: dict[str, np.ndarray]) -> dict[int, np.ndarray]:
        """The target, as `jo.evaluate` takes it."""
        return dict(enumerate(self.target(np.stack([rows[x] for x in self.features], axis=1)).T))

    def truth(self, policy: Policy, number: int) -> tuple[float, float]:
        """Return a policy's value, and its Monte Carlo error."""
        limit = self.horizon or (int(-9 / np.log(self.discount)) if self.discount < 1 else 1000)
        returns = np.zeros(number)
        for step, x in enumerate(self.walk(policy, 2**31, number, limit)):
            returns[x["episode"]] += self.discount**step * x["reward"]
        return returns.mean(), returns.std() / np.sqrt(number)


def binary(chance: Callable[[np.ndarray], np.ndarray]) -> Policy:
    return lambda x: np.stack([1.0 - (p := chance(x)), 1.0 * p], axis=1)


def gaussian(size: int) -> Callable:
    return lambda random, number: normal(random, (number, size))


def cohort(size: int, episodes: int) -> Problem:
    """The sick are treated more, and treatment changes how sick they will be."""

    def step(random, x, a):
        after = 0.6 * x + 0.6 * normal(random, x.shape)
        after[:, 0] += 0.3 * np.tanh(x[:, 1]) - 0.6 * a + 0.3
        after[:, 1] += 0.3 * np.sin(2 * x[:, 2]) + 0.3 * a
        reward = -np.abs(x[:, 0]) - 0.3 * x[:, 1] ** 2 + 0.5 * x[:, 2] * x[:, 3] + 0.4 * a * x[:, 0]
        ended = random.random(len(x)) < expit(x[:, 0] - 2)
        return after, reward + 0.5 * normal(random, len(x)), ended

    logger = binary(lambda x: 0.05 + 0.9 * expit(x[:, 0] + x[:, 2] * x[:, 3] - 0.4 * x[:, 1] ** 2))
    target = binary(lambda x: x[:, 0] > -0.3)
    return Problem(gaussian(size), step, logger, target, episodes, 1, 1000)


def network(seed: int, size: int, used: int, actions: int, episodes: int) -> Problem:
    """Random networks on the first `used` features, of which the logger shares the hidden units."""
    draw = np.random.default_rng(seed)
    first, bias = normal(draw, (used, 12)) * 1.3 / used**0.5, normal(draw, 12) * 0.7
    moves, pays = normal(draw, (actions, 12, used)) / 5, normal(draw, (actions, 12)) / 4
    pays, habits = pays + normal(draw, 12) / 2, normal(draw, (12, actions)) / 3
    aims = normal(draw, (used, actions))

    def hidden(x):
        return np.tanh(x[:, :used] @ first + bias)

    def step(random, x, a):
        h, after = hidden(x), 0.6 * x + 0.6 * normal(random, x.shape)
        after[:, :used] += np.einsum("nh,nhf->nf", h, moves[a])
        reward = (h * pays[a]).sum(axis=1) + 0.5 * normal(random, len(x))
        return after, reward, np.zeros(len(x), bool)

    def logger(x):
        return 0.85 * softmax(hidden(x) @ (habits + pays.T / 2), axis=1) + 0.15 / actions

    def target(x):
        return softmax(2 * x[:, :used] @ aims, axis=1)

    return Problem(gaussian(size), step, logger, target, episodes, 0.8, 10)


def transformed(episodes: int) -> Problem:
    """One decision, whose linear causes are seen only through Kang and Schafer's distortions."""

    def start(random, number):
        z = normal(random, (4, number))
        seen = np.exp(z[0] / 2), z[1] / (1 + np.exp(z[0])) + 10, (z[0] * z[2] / 25 + 0.6) ** 3
        return np.stack([*seen, (z[1] + z[3] + 20) ** 2], axis=1)

    def causes(x):
        a = 2 * np.log(x[:, 0])
        b = (x[:, 1] - 10) * (1 + np.exp(a))
        return np.stack([a, b, (np.cbrt(x[:, 2]) - 0.6) * 25 / a, np.sqrt(x[:, 3]) - 20 - b], 1)

    def step(random, x, a):
        reward = 210 + causes(x) @ [27.4, 13.7, 13.7, 13.7] + 10 * normal(random, len(x))
        return x, reward, np.ones(len(x), bool)

    logger = binary(lambda x: expit(causes(x) @ [-1, 0.5, -0.25, -0.1]))
    return Problem(start, step, logger, binary(lambda x: np.ones(len(x))), episodes, 1, 1)


def steps(size: int, episodes: int) -> Problem:
    """Thresholds, which no smooth basis holds, drive both the logger and the outcomes."""

    def risk(x):
        return 1.0 * (x[:, 0] > 0.5) + (x[:, 1] > 0) * (x[:, 2] < 0.3) + 0.5 * (abs(x[:, 3]) > 1)

    def step(random, x, a):
        after = 0.7 * x + 0.7 * normal(random, x.shape)
        after[:, 0] -= 0.5 * a - 0.3 * risk(x)
        reward = 1 - risk(x) * (1 - 0.4 * a) - 0.3 * a + normal(random, len(x))
        return after, reward, np.zeros(len(x), bool)

    logger = binary(lambda x: expit(1.2 * risk(x) - 1.2))
    target = binary(lambda x: x[:, 0] + x[:, 1] > 0)
    return Problem(gaussian(size), step, logger, target, episodes, 1, 6, horizon=6)


def swing(episodes: int) -> Problem:
    """A ball in a double well, without noise, which fails if it rolls too far."""

    def start(random, number):
        return random.uniform(-1, 1, (number, 4))

    def step(random, x, a):
        speed = 0.97 * x[:, 1] + 0.15 * (x[:, 0] - x[:, 0] ** 3 + 1.5 * (a - 1))
        after = np.stack([x[:, 0] + 0.15 * speed, speed, *(0.9 * x[:, 2:].T)], axis=1)
        return after, np.exp(-(x[:, 0] ** 2)), abs(after[:, 0]) > 1.7

    def steer(x, share):
        return share * np.eye(3)[np.where(x[:, 0] + 0.5 * x[:, 1] > 0, 0, 2)] + (1 - share) / 3

    logger, target = (functools.partial(steer, share=x) for x in (0.15, 0.7))
    return Problem(start, step, logger, target, episodes, 0.96, 40)


def cart_pole(target: Policy) -> Problem:
    """Gymnasium's CartPole. The logger steers by the pole, but acts at random 70% of the time."""
    from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

    def start(random, number):
        return random.uniform(-0.05, 0.05, (number, 4))

    def step(random, x, a):
        carts = CartPoleVectorEnv(len(x))
        carts.reset(seed=0)
        carts.state = x.T.copy()
        _, reward, ended, *_ = carts.step(a)
        return carts.state.T, reward.astype(float), ended

    return Problem(start, step, steered(0.3, 0.7), target, 1000, 0.98, 500)


def steered(lead: float, noise: float) -> Policy:
    return binary(lambda x: (1 - noise) * (x[:, 2] + lead * x[:, 3] > 0) + noise / 2)


def pendulum() -> Problem:
    """Gymnasium's Pendulum with three torques, and three more features that are only noise."""
    from gymnasium.envs.classic_control.pendulum import PendulumEnv

    def seen(random, angle, speed):
        noise = normal(random, (3, len(angle)))
        return np.stack([np.cos(angle), np.sin(angle), speed, *noise], axis=1)

    def start(random, number):
        return seen(random, random.uniform(-np.pi, np.pi, number), random.uniform(-1, 1, number))

    def step(random, x, a):
        arms = PendulumEnv()
        arms.state = np.arctan2(x[:, 1], x[:, 0]), x[:, 2]
        reward = arms.step(2.0 * (a[None] - 1))[1]
        return seen(random, *arms.state), reward, np.zeros(len(x), bool)

    def pump(x, share):
        push = np.where(x[:, 0] > 0.7, -4 * x[:, 1] - x[:, 2], x[:, 2])
        return share * np.eye(3)[2 * (push > 0)] + (1 - share) / 3

    logger, target = (functools.partial(pump, share=x) for x in (0.2, 0.6))
    return Problem(start, step, logger, target, 1000, 0.9, 30)


def glucose() -> Problem:
    """Three doses act with a delay, by a sensitivity that the logger also goes by."""

    def step(random, x, a):
        sugar, stored, sensitivity, meal = x.T[:4]
        after = 0.5 * x + 0.85 * normal(random, x.shape)
        after[:, 0] = (
            0.7 * sugar + 0.5 * np.maximum(meal, 0) - stored * expit(2 * sensitivity) + 0.2
        )
        after[:, 0] += 0.4 * normal(random, len(x))
        after[:, 1], after[:, 2] = 0.4 * stored + 0.5 * a, sensitivity
        reward = -np.log1p(after[:, 0] ** 2) - 2.0 * (after[:, 0] < -1.5)
        return after, reward, np.zeros(len(x), bool)

    def start(random, number):
        x = normal(random, (number, 8))
        x[:, 1] = random.uniform(0, 1.2, number)
        return x

    def logger(x):
        need = np.tanh(x[:, 0]) - 0.5 * np.tanh(x[:, 2]) + 0.3 * x[:, 0] * (x[:, 3] > 0)
        return 0.85 * softmax(np.outer(need, [-1, 0, 1]), axis=1) + 0.05

    def target(x):
        return np.eye(3)[np.digitize(x[:, 0] + 0.5 * x[:, 3] - 0.5 * x[:, 1], [-0.3, 0.6])]

    return Problem(start, step, logger, target, 5000, 0.85, 10)


def churn() -> Problem:
    """Offers go to customers who are about to leave. The features are skewed, or are flags."""

    def start(random, number):
        x = normal(random, (number, 30))
        return np.hstack([np.exp(0.7 * x[:, :10]), x[:, 10:20] > 0.5, x[:, 20:]])

    def unrest(x):
        return np.log(x[:, 1] / x[:, 0]) + x[:, 10] * np.abs(x[:, 20]) - 0.5 * x[:, 11]

    def step(random, x, a):
        after = np.where(random.random(x.shape) < 0.3, start(random, len(x)), x)
        after[:, 0] *= 1 + 0.3 * a
        leaves = random.random(len(x)) < 0.15 + 0.6 * expit(unrest(x) - 0.8 * a - 0.5)
        return after, np.sqrt(x[:, 0]) * random.exponential(1, len(x)) - 0.3 * a, leaves

    logger = binary(lambda x: 0.1 + 0.7 * expit(1.5 * unrest(x) - 1))
    return Problem(start, step, logger, binary(lambda x: x[:, 1] > x[:, 0]), 20_000, 1, 1000)


def shelves() -> Problem:
    """Four order sizes meet a seasonal demand, of which the logger has a forecast."""

    def start(random, number):
        x = normal(random, (number, 6))
        x[:, 0], x[:, 1] = random.uniform(0, 6, number), random.uniform(0, 1, number)
        return x

    def demand(x):
        return (1.5 + np.sin(2 * np.pi * x[:, 1])) * np.exp(0.3 * x[:, 2])

    def step(random, x, a):
        stock, after = np.minimum(x[:, 0] + a, 6), 0.7 * x + 0.7 * normal(random, x.shape)
        sold = np.minimum(stock, demand(x) * random.gamma(4, 0.25, len(x)))
        after[:, 0], after[:, 1] = stock - sold, (x[:, 1] + 0.13) % 1
        return after, 2 * sold - 0.7 * a - 0.2 * (stock - sold), np.zeros(len(x), bool)

    def order(x, extra, sharpness):
        wanted = np.clip(demand(x) + extra - x[:, 0], 0, 3)
        return softmax(-sharpness * abs(np.arange(4) - wanted[:, None]), axis=1)

    logger, target = functools.partial(order, extra=2, sharpness=0.6), lambda x: order(x, 1, 3)
    return Problem(start, step, logger, target, 1000, 1, 9, horizon=8)


def friedman() -> Problem:
    """Friedman's test function of five features, among fifteen, is the risk of each step."""

    def risk(x):
        return np.sin(np.pi * x[:, 0] * x[:, 1]) + 2 * (x[:, 2] - 0.5) ** 2 + x[:, 3] + x[:, 4] / 2

    def step(random, x, a):
        after = (x + random.random(x.shape)) / 2
        after[:, 0] *= 1 - 0.3 * a
        reward = -risk(x) * (1 - 0.3 * a) - 0.4 * a + 0.5 * normal(random, len(x))
        return after, reward, random.random(len(x)) < 0.1 + 0.1 * risk(x)

    logger = binary(lambda x: expit(2 * (risk(x) - 1.4)))
    target = binary(lambda x: expit(8 * (x[:, 3] - 0.5)))
    return Problem(lambda r, n: r.random((n, 15)), step, logger, target, 2000, 0.95, 100)


def forbidden(frail: Callable[[np.ndarray], np.ndarray]) -> Problem:
    """The logger never treats the frail, whom it would harm, and the target treats everyone."""

    def step(random, x, a):
        reward = np.sin(x[:, 0]) + a * (0.5 - 2 * frail(x)) + 0.5 * normal(random, len(x))
        return 0.7 * x + 0.7 * normal(random, x.shape), reward, random.random(len(x)) < 0.4

    logger = binary(lambda x: ~frail(x) * expit(x[:, 1]))
    return Problem(gaussian(6), step, logger, binary(lambda x: np.ones(len(x))), 3000, 1, 100)


REPORT = {
    "CartPole": lambda: cart_pole(steered(0.3, 0.5)),
    "Pendulum": pendulum,
    "glucose": glucose,
    "churn": churn,
    "shelves": shelves,
    "Friedman": friedman,
    "network 16": lambda: network(7, 16, 6, 2, 3000),
}
# These targets leave the data, so their intervals need only cover.
STRAYS = {
    "CartPole, by the angle alone": lambda: cart_pole(steered(0, 0)),
    "CartPole, never at random": lambda: cart_pole(steered(0.3, 0)),
    "forbidden by one column": lambda: forbidden(lambda x: x[:, 2] > 1.3),
    "forbidden by another score": lambda: forbidden(lambda x: x[:, :5] @ [1, 1, -2, 0.5, 1] > 3.5),
    "forbidden in a disc": lambda: forbidden(lambda x: np.hypot(x[:, 2] - 1, x[:, 5]) < 0.7),
    "forbidden in a corner": lambda: forbidden(lambda x: (x[:, 0] > 0.5) & (x[:, 3] < -0.3)),
}
DEVELOP = {
    "cohort 6": lambda: cohort(6, 2000),
    "cohort 30": lambda: cohort(30, 2000),
    "cohort 12, large": lambda: cohort(12, 20_000),
    "network 8": lambda: network(0, 8, 4, 2, 1000),
    "network 20": lambda: network(1, 20, 10, 3, 4000),
    "transformed": lambda: transformed(2000),
    "steps": lambda: steps(10, 5000),
    "forbidden by a score": lambda: forbidden(lambda x: x[:, 2] + x[:, 3] - x[:, 4] > 2),
    "swing": lambda: swing(1000),
}
