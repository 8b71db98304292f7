"""Random models: Garnets, and the problems of SPIBB's benchmark. Both work under `vmap`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from jaxoff.data import checks
from jaxoff.data.layout import Layout, check_cells
from jaxoff.data.mdp import MDP
from jaxoff.runtime import (
    Array,
    ArrayLike,
    anywhere,
    concrete,
    kernel,
    lookup,
    namespace,
    promoting,
    scatter,
)
from jaxoff.runtime.batching import tiled
from jaxoff.sampling.bits import check_key
from jaxoff.solvers.backup import lookahead
from jaxoff.solvers.checked import start_value

Shape = tuple[int, int, int]
# The benchmark's constants: a goal must be worth more than one that is this many steps away, the
# inverse temperature starts at _COLD, and each turn multiplies it, or an action's odds, by _FACTOR.
_FARTHEST, _COLD, _FACTOR = 50, 2e6, 0.9
_WARMINGS, _NUDGES_PER_STATE = 256, 64  # The most turns of each kind.
_MAX_GOAL_CELLS, _UNROLLED = 2**26, 32


@promoting
def garnet(
    key: PRNGKeyArray | int,
    num_states: int = 20,
    num_actions: int = 4,
    branching: int = 4,
    *,
    discount: ArrayLike = 0.9,
) -> MDP:
    """Return a random model that starts at 0, from a JAX key or an integer seed.

    Each pair has `branching` different successors, probabilities uniform on the simplex, and a
    reward uniform on [0, 1]. NumPy draws the numbers, under `jit` and `vmap` too, so that a key
    gives the same model everywhere.

    >>> jo.envs.garnet(0, num_states=30, num_actions=2, branching=3).probability.shape
    (60, 3)
    """
    shape = _read_shape(num_states, num_actions, branching, 1)
    seed = _seed(key)
    picks, probability, reward = (_draws if concrete(seed) else _traced_draws)(seed, shape)
    layout = _layout(_distinct(picks, shape[0]), shape)
    start, _ = checks.start_law(0, shape[0], probability.dtype)
    return MDP(layout, probability, reward, None, start, checks.discount_factor(discount, np.True_))


def _seed(key: ArrayLike) -> ArrayLike:
    if isinstance(key, int) or (
        np.ndim(key) == 0 and jnp.issubdtype(getattr(key, "dtype", float), jnp.integer)
    ):
        return key
    check_key(key)
    return jax.random.key_data(key)


def _read_shape(num_states: int, num_actions: int, branching: int, least: int) -> Shape:
    size = checks.whole_number("num_states", num_states, least)
    actions = checks.whole_number("num_actions", num_actions, least)
    branching = checks.whole_number("branching", branching, 1)
    if branching > size:
        raise ValueError(f"branching is {branching}, but there are only {size} states")
    check_cells(size * actions * branching)
    return size, actions, branching


def _draws(seed: ArrayLike, shape: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the picks for `_distinct`, the probabilities and the rewards."""
    random, (size, actions, branching) = np.random.default_rng(np.asarray(seed).tolist()), shape
    picks = np.empty((size * actions, branching), np.int32)
    for slot in range(branching):
        picks[:, slot] = random.integers(0, size - branching + slot + 1, len(picks))
    return picks, random.dirichlet(np.ones(branching), len(picks)), random.random(shape[:2])


def _traced_draws(seed: Array, shape: Shape) -> tuple[Array, Array, Array]:
    """Call `_draws` on the host. Its thread does not share x64, so floats travel as words."""
    dtype, rank = jax.dtypes.canonicalize_dtype(float), seed.ndim
    cells, words = (shape[0] * shape[1], shape[2]), dtype.itemsize // 4

    def host(seeds: Array) -> tuple[np.ndarray, ...]:
        seeds = np.asarray(seeds)
        batch = seeds.shape[: seeds.ndim - rank]
        drawn = zip(*(_draws(seeds[i], shape) for i in np.ndindex(batch)), strict=True)
        picks, *floats = (np.reshape(x, batch + x[0].shape) for x in drawn)
        return picks, *(x.astype(dtype)[..., None].view(np.uint32) for x in floats)

    shapes = [jax.ShapeDtypeStruct((*x, words), np.uint32) for x in (cells, shape[:2])]
    results = jax.ShapeDtypeStruct(cells, np.int32), *shapes
    picks, *floats = jax.pure_callback(host, results, seed, vmap_method="expand_dims")
    probability, reward = (x.view(dtype)[..., 0] for x in floats)
    return picks, probability, reward


def _distinct(picks: Int[Array, "R K"], size: int) -> Int[Array, "R K"]:
    """Make each row a uniform subset of the states, by Floyd's method, in increasing order.

    Column k must be uniform on the first `size` - K + k + 1 states.
    """
    xp, columns = namespace(picks), [picks[:, :1]]
    for slot in range(1, picks.shape[1]):
        pick = picks[:, slot : slot + 1]
        taken = (xp.hstack(columns) == pick).any(axis=1, keepdims=True)
        columns.append(xp.where(taken, size - picks.shape[1] + slot, pick))
    return xp.sort(xp.hstack(columns), axis=1)


def _layout(next_state: Int[Array, "R K"], shape: Shape) -> Layout:
    # The rows are already laid out, and `from_edges` would take several times their memory.
    none = np.zeros(0, np.int32)
    return Layout(next_state, np.zeros(next_state.shape, bool), none, np.ones(shape[:2], bool))


@promoting
def random_goal(
    key: PRNGKeyArray,
    num_states: int = 50,
    num_actions: int = 4,
    branching: int = 4,
    *,
    quality: ArrayLike = 0.9,
    discount: ArrayLike = 0.95,
) -> tuple[MDP, Float[Array, "S A"], Float[Array, "S A"]]:
    """Draw a problem of SPIBB's random-MDP benchmark: a model, and its baseline policy twice.

    It follows Laroche, Trichelair and Tachet des Combes (2019), and `jo.study` takes it as it is.
    The transitions are a Garnet's. Entering the goal pays 1 and ends the episode, and the goal is
    the state whose optimal value from state 0 is least, though above discount ** 50.

    The baseline is a softmax of the optimal action values, warmed until it has lost half of what
    it should. Then the best action of one random state after another is made less likely, until
    the value has fallen to `quality`: 0 for the uniform policy's, and 1 for the optimum.

    >>> mdp, baseline, _ = jo.envs.random_goal(jax.random.key(0), 8, 2, 2)
    >>> int(mdp.terminal.sum()), baseline.shape
    (1, (8, 2))
    """
    check_key(key)
    shape = _read_shape(num_states, num_actions, branching, 2)
    if shape[0] ** 2 * shape[1] * shape[2] > _MAX_GOAL_CELLS:
        raise ValueError(
            "every state is tried as the goal, so num_states ** 2 x num_actions x branching is "
            f"limited to {_MAX_GOAL_CELLS:,}"
        )
    quality = checks.scalar("quality", quality, 0, 1)
    discount = checks.scalar("discount", discount, 0, 1, "()")
    # Its loops end at different times, so a CPU is quicker with one problem at a time.
    mdp, baseline = tiled(_drawing(shape), _MAX_GOAL_CELLS, 1, key, quality, discount)
    message = "no state can be reached soon enough to be the goal; use another key"
    checks.require(~jnp.isnan(mdp.discount), message)
    return mdp, baseline, baseline


@functools.lru_cache(maxsize=64)
def _drawing(shape: Shape) -> Callable[..., tuple[MDP, Array]]:
    return kernel()(functools.partial(_random_goal, shape=shape))


def _random_goal(
    key: PRNGKeyArray, quality: Array, discount: Array, shape: Shape
) -> tuple[MDP, Float[Array, "S A"]]:
    (size, actions, branching), keys = shape, jax.random.split(key, 3)
    tops = np.arange(size - branching + 1, size + 1, dtype=np.int32)[None]
    picks = jax.random.randint(keys[0], (size * actions, branching), 0, tops, np.int32)
    next_state, weight = _distinct(picks, size), jax.random.exponential(keys[1], picks.shape)
    probability = weight / weight.sum(axis=1, keepdims=True)
    goal = _hardest_goal(next_state, probability, discount, size)
    layout, live = _layout(next_state, shape), jnp.arange(size) != goal
    available, ends = layout.available & live[:, None], next_state == goal
    layout = dataclasses.replace(layout, terminated=ends, available=available)
    probability *= layout.per_cell(available)
    unpaid, start = jnp.zeros(shape[:2]), jnp.zeros(size).at[0].set(1)
    discount = jnp.where((goal > 0) & (quality >= 0), discount, jnp.nan)
    mdp = MDP(layout, probability, unpaid, ends.astype(unpaid.dtype), start, discount)
    return mdp, _baseline(keys[2], mdp, quality)


def _best_means(
    next_state: Int[Array, "R K"], probability: Float[Array, "R K"], values: Float[Array, "S G"]
) -> Float[Array, "S G"]:
    """Return each state's largest mean of `values`, for G goals. Few terms fuse into one loop."""
    successors, chances = (
        x.reshape(len(values), -1, x.shape[1]) for x in (next_state, probability)
    )
    if successors[0].size > _UNROLLED:
        return (chances[..., None] * lookup(values, successors)).sum(axis=2).max(axis=1)
    actions, slots = map(range, successors.shape[1:])
    means = (
        sum(chances[:, a, k, None] * lookup(values, successors[:, a, k]) for k in slots)
        for a in actions
    )
    return functools.reduce(jnp.maximum, means)


def _hardest_goal(
    next_state: Int[Array, "R K"], probability: Float[Array, "R K"], discount: Array, size: int
) -> Int[Array, ""]:
    """Return the goal, or 0 if none will do, by value iteration for all goals at once.

    The values rise to the optimal ones, and are followed until their bounds settle the choice.
    """
    there, floor = jnp.eye(size, dtype=bool), discount**_FARTHEST

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        values, goal, settled = carry
        best = _best_means(next_state, probability, values)
        new = jnp.where(there, 1, discount * best)
        low, gap = best[0].at[0].set(jnp.inf), (new - values).max(axis=0) / (1 - discount)
        pick = jnp.where(low > floor, low, jnp.inf).argmin()
        rivals = (low + gap > floor) & (low < low[pick] + gap[pick]) & (jnp.arange(size) != pick)
        done = ~rivals.any() | ~(gap.max() > 0)
        return new, jnp.where(settled, goal, pick), settled | done

    start = there.astype(probability.dtype), jnp.zeros((), int), jnp.array(False)
    return jax.lax.while_loop(lambda carry: anywhere(~carry[2]), sweep, start)[1]


def _optimal_action_values(mdp: MDP) -> Float[Array, "S A"]:
    """Run value iteration until it stands still. Here that is quicker than `solve`."""

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        values = lookahead(mdp, carry[0]).max(axis=1)
        return values, (values > carry[0]).any()

    start = jnp.zeros_like(mdp.initial), jnp.array(True)
    return lookahead(mdp, jax.lax.while_loop(lambda carry: carry[1], sweep, start)[0])


def _baseline(key: PRNGKeyArray, mdp: MDP, quality: Array) -> Float[Array, "S A"]:
    q = _optimal_action_values(mdp)
    plain = start_value(mdp, checks.uniform(mdp.available), None)[0]

    def policy(logits: Array) -> Array:
        return jax.nn.softmax(logits, axis=1) * mdp.available

    def lowered(logits: Callable[[Array], Array], most: int, share: Array) -> Array:
        """Return the logits at the turn where the value falls to its target, by bisection."""

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1] + 1) // 2
            value = start_value(mdp, policy(logits(middle)), None)[0]
            fallen = value <= plain + share * (q[0].max() - plain)
            return jnp.where(fallen, ends[0], middle), jnp.where(fallen, middle, ends[1])

        ends = jnp.int32(0), jnp.int32(most)
        return logits(jax.lax.fori_loop(0, (most - 1).bit_length(), halve, ends)[1])

    soft = lowered(lambda turns: _COLD * _FACTOR**turns * q, _WARMINGS, (1 + quality) / 2)
    states = jax.random.randint(key, (_NUDGES_PER_STATE * len(q),), 0, len(q), np.int32)
    greedy = jax.nn.one_hot(q.argmax(axis=1), q.shape[1], dtype=q.dtype)

    def nudged(turns: Array) -> Array:
        times = scatter(jnp.zeros_like(q[:, 0]), states, jnp.arange(len(states)) < turns)
        return soft + float(np.log(_FACTOR)) * times[:, None] * greedy

    return policy(lowered(nudged, len(states), quality))
