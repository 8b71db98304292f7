"""Draws a setting's model, policies and logs.

Problems of one size share their compiled code. For that, every model has the same number of
outcomes, and whatever cannot happen gets the probability `NEVER` in place of 0.
"""

import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxoff as jo

NEVER = 1e-9


@dataclasses.dataclass(frozen=True)
class Setting:
    """The recipe for one problem. Its name seeds the model, the policies and the logs.

    A step goes on to one of three states, or ends the episode in the usual or in a rare way.
    """

    name: str
    family: str
    num_episodes: int
    num_states: int = 8
    num_actions: int = 3
    step_limit: int = 8
    discount: float = 0.9
    horizon: int | None = None
    one_start: bool = False
    one_decision: bool = False  # Every episode ends at its first step.
    stay: float = 0  # The least chance that a step that goes on stays in its state.
    ending: float = 1e-6  # The mean chance of the usual end.
    num_rare: float = 0  # About this many rare ends are expected in a log.
    step_reward: float = 1  # Each pair pays its own amount, between 0 and this.
    end_reward: float = 0  # What the usual end adds to that.
    rare_reward: float = 0  # What the rare end adds.
    harmful: float = 0  # The share of actions that bring the rare end half the time.
    logger: str = "uniform"  # Or "habit", "expert" or "uneven".
    slip: float = NEVER  # The factor on the logger's probabilities of harmful actions.
    shift: float = 0.7  # The target's weight on the best of the logger's usual actions.
    stray: float = 0  # Its weight on all actions alike. The rest goes to the behavior.
    noise: float = 0  # This and the next five are those of `Distortion`.
    skew: float = 0
    num_clusters: int = 0
    by_start: bool = False
    effect: float = 0
    hide_last: bool = False
    stated: str | None = None  # Or "reward_range" or "return_range".


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distortion:
    """Adds to episodes what the sampler lacks, and keeps every policy's true value.

    Attributes:
        noise: The standard deviation of a term with mean 0 that is added to each reward.
        skew: Noise and effects are lognormal with this sigma, mirrored below 0, and normal at 0.
        num_clusters: Episodes fall at random into this many clusters, of uneven sizes.
        by_start: Each start state is a cluster instead.
        effect: The standard deviation of a cluster's hidden effect on each action's rewards.
        hide_last: Whether a cut episode hides its last next state.
        clustered: Whether the log names its clusters.
    """

    noise: float
    skew: float
    num_clusters: int
    by_start: bool
    effect: float
    hide_last: bool
    clustered: bool = jax.tree.static()

    def __call__(self, key: jax.Array, episodes: jo.Episodes) -> jo.Episodes:
        noise_key, cluster_key, effect_key = jax.random.split(key, 3)
        added = self.noise * self._standard(noise_key, (episodes.capacity,))
        cluster = None
        if self.clustered:
            place = jax.random.uniform(cluster_key, (episodes.num_episodes,)) ** 1.5
            drawn = (self.num_clusters * place).astype(np.int32)
            cluster = jnp.where(self.by_start, episodes.initial_state, drawn)
            effects = self._standard(effect_key, (episodes.num_episodes, episodes.num_actions))
            owner = jnp.append(cluster, 0)[episodes.episode]
            added += self.effect * effects[owner, episodes.action]
        return dataclasses.replace(
            episodes,
            reward=episodes.reward + added * episodes.mask,
            next_state=jnp.where(self.hide_last & episodes.truncated, -1, episodes.next_state),
            cluster=cluster,
        )

    def _standard(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Draw numbers with mean 0 and variance 1."""
        normal, sigma = jax.random.normal(key, shape), jnp.where(self.skew == 0, 1, self.skew)
        skewed = jnp.expm1(sigma * normal - sigma**2 / 2) / jnp.sqrt(jnp.expm1(sigma**2))
        return jnp.where(self.skew == 0, normal, jnp.sign(sigma) * skewed)


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a setting draws. `options` holds the keywords of `jo.evaluate` that it states."""

    key: jax.Array
    mdp: jo.MDP
    behavior: np.ndarray
    target: np.ndarray
    num_episodes: int
    step_limit: int
    options: dict[str, object]
    distort: Distortion

    @property
    def undiscounted(self) -> jo.MDP:
        """The model to sample from: as in a real log, the discount stops no episode."""
        return dataclasses.replace(self.mdp, discount=np.float64(1))

    def value(self, policy: np.ndarray) -> float:
        """Return a policy's true value."""
        with jax.enable_x64():
            return float(jo.value(self.mdp, policy, horizon=self.options.get("horizon")))

    def draw(self, index: int) -> jo.Episodes:
        """Return the log that the suite measures as its dataset `index`."""
        with jax.enable_x64():
            key = jax.random.fold_in(self.key, index)
            sizes = self.num_episodes, self.num_episodes * self.step_limit
            episodes = jo.sample_episodes(
                key, self.undiscounted, self.behavior, *sizes, step_limit=self.step_limit
            )
            return jax.device_get(self.distort(jax.random.fold_in(key, 0), episodes))


def problem(setting: Setting) -> Problem:
    """Draw a setting's problem."""
    seed = zlib.crc32(setting.name.encode())
    random = np.random.default_rng(seed)
    harmful = random.random((setting.num_states, setting.num_actions)) < setting.harmful
    harmful[np.arange(len(harmful)), random.integers(setting.num_actions, size=len(harmful))] = 0
    mdp, rewards = _model(setting, random, harmful)
    with jax.enable_x64():
        best = np.asarray(jo.action_values(mdp, jo.solve(mdp).policy))
    behavior = _behavior(setting, random, best) * np.where(harmful, setting.slip, 1)
    behavior = _normalised(behavior)
    greedy = _greedy(np.where(behavior > 0.1 / setting.num_actions, best, -np.inf))
    target = (1 - setting.shift - setting.stray) * behavior + setting.shift * greedy
    target += setting.stray / setting.num_actions

    options = {} if setting.horizon is None else {"horizon": setting.horizon}
    if setting.stated:
        # Only where an episode is paid once do its rewards bound its return.
        assert setting.stated == "reward_range" or not setting.step_reward
        assert setting.noise == setting.effect == 0
        options[setting.stated] = min(float(rewards.min()), 0.0), float(rewards.max())
    distort = Distortion(
        float(setting.noise), float(setting.skew), setting.num_clusters, setting.by_start,
        float(setting.effect), setting.hide_last, setting.by_start or setting.num_clusters > 0,
    )  # fmt: skip
    sizes = setting.num_episodes, setting.step_limit
    return Problem(jax.random.key(seed), mdp, behavior, target, *sizes, options, distort)


def _model(
    setting: Setting, random: np.random.Generator, harmful: np.ndarray
) -> tuple[jo.MDP, np.ndarray]:
    """Return the model, and the rewards that it can pay."""
    shape, size = harmful.shape, len(harmful)
    state, action, outcome = np.indices((*shape, 5))
    offsets = 1 + random.random((*shape, size - 1)).argsort()[..., :2]
    next_state = (state + np.dstack([np.zeros(shape, int), offsets, offsets])) % size

    rare = setting.num_rare / setting.num_episodes / (1 if setting.one_decision else 6)
    rare = np.where(harmful, 0.5, rare * random.uniform(0, 2, shape))
    ending = setting.ending * random.uniform(0.5, 1.5, shape)
    ending[0] = 1 if setting.one_decision else ending[0]
    onward = (1 - setting.stay) * random.dirichlet([0.3, 1, 1], shape)
    onward[..., 0] += setting.stay
    usual = np.dstack([onward * (1 - ending[..., None]), ending])
    probability = _normalised(np.dstack([usual * (1 - rare[..., None]), rare]))

    reward = setting.step_reward * random.random((*shape, 1))
    reward = reward + np.array([0, 0, 0, setting.end_reward, setting.rare_reward])
    one_start = setting.one_start or setting.one_decision
    initial = _normalised(np.eye(size)[0] if one_start else random.dirichlet(np.ones(size)))
    edges = (x.ravel() for x in (state, action, next_state, probability, reward))
    return jo.MDP.from_edges(*edges, setting.discount, initial, outcome.ravel() >= 3), reward


def _behavior(setting: Setting, random: np.random.Generator, best: np.ndarray) -> np.ndarray:
    """Return the logger's probabilities, given the optimal action values."""
    uniform = np.full(best.shape, 1 / setting.num_actions)
    habit = np.where(random.random((len(best), 1)) < 0.5, best, random.random(best.shape))
    return {
        "uniform": uniform,
        "habit": 0.6 * _greedy(habit) + 0.4 * uniform,
        "expert": 0.9 * _greedy(best) + 0.1 * uniform,
        "uneven": 0.99 * random.dirichlet(2 * uniform[0], len(best)) + 0.01 * uniform,
    }[setting.logger]


def _greedy(values: np.ndarray) -> np.ndarray:
    return np.eye(values.shape[1])[values.argmax(axis=1)]


def _normalised(weights: np.ndarray) -> np.ndarray:
    weights = np.maximum(weights, NEVER)
    return weights / weights.sum(axis=-1, keepdims=True)
