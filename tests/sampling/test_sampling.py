import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff.runtime import tuning
from jaxoff.sampling import eliminate_states, move_crowd, tallies, walk
from jaxoff.sampling.counts import choose
from jaxoff.sampling.graph import read_request
from tests.helpers import assert_lowers_for_cuda, dense_values, keys, random_tables, uniform

# (state, action, successor, probability, reward, terminated): loops, a successor that repeats with
# another reward, both kinds of entry into a state, an unavailable action, and an unreachable trap.
ENTRIES = [
    (0, 0, 0, 0.3, 1.0, False),
    (0, 0, 1, 0.5, 0.0, False),
    (0, 0, 1, 0.2, -2.0, False),
    (0, 1, 1, 0.6, 3.0, True),
    (0, 1, 2, 0.4, 3.0, False),
    (1, 0, 0, 0.7, 0.0, False),
    (1, 0, 1, 0.3, 0.0, False),
    (2, 1, 0, 1.0, 1.0, False),
    (3, 0, 3, 1.0, 0.0, False),
]
*COLUMNS, TERMINATED = zip(*ENTRIES, strict=True)
DISCOUNT, START = 0.6, np.array([0.75, 0.25, 0, 0])
MDP = jo.MDP.from_edges(*COLUMNS, DISCOUNT, START, TERMINATED)
BEHAVIOR = np.array([[0.7, 0.3], [1, 0], [0, 1], [1, 0]])
# A dataset is summed up as its [4, 2, 4] transitions, [4, 2] stops, [4] starts, and total reward.
FEATURES = np.eye(45)


def features(counts):
    reward = counts.cells.sum.sum() + counts.stopped.sum.sum()
    parts = counts.to_dense(), counts.stopped.count, counts.starts, reward
    return jnp.concatenate([jnp.ravel(x).astype(float) for x in parts])


def moves(state):
    """List (probability, features, next state or None) from a state, or from None for a start."""
    if state is None:
        return [(START[s], FEATURES[40 + s], s) for s in np.flatnonzero(START)]
    result = []
    for s, a, successor, p, reward, terminated in ENTRIES:
        if s == state:
            chance, paid = BEHAVIOR[s, a] * p, reward * FEATURES[44]
            shown = FEATURES[8 * s + 4 * a + successor] + paid
            result.append((chance * DISCOUNT, shown, None if terminated else successor))
            result.append((chance * (1 - DISCOUNT), FEATURES[32 + 2 * s + a] + paid, None))
    return result


def enumerated(num_episodes, step_limit):
    """Return the exact probability of each dataset with at most 4 steps."""
    law, table = collections.Counter(), {s: moves(s) for s in (None, 0, 1, 2)}

    def extend(chance, total, state, left, age):
        state = None if age == step_limit else state
        if state is None and not left:
            law[tuple(total)] += chance
        elif total[:40].sum() < 4:
            for p, change, successor in table[state]:
                rest = (left - 1, 0) if state is None else (left, age + 1)
                extend(chance * p, total + change, successor, *rest)

    extend(1.0, np.zeros(45), None, num_episodes, 0)
    return law


def episode_moments():
    """Return the mean and covariance of one episode's features, by first-step analysis."""
    flow, first = np.zeros((5, 5)), np.zeros((5, 45))
    nodes = list(enumerate([0, 1, 2, 3, None]))
    for i, state in nodes:
        for p, change, successor in moves(state):
            first[i] += p * change
            if successor is not None:
                flow[i, successor] += p
    green = np.linalg.inv(np.eye(5) - flow)
    mean, second = green @ first, 0
    for i, state in nodes:
        for p, change, successor in moves(state):
            cross = np.outer(change, 0 * change if successor is None else mean[successor])
            second += green[4, i] * p * (np.outer(change, change) + cross + cross.T)
    return mean[4], second - np.outer(mean[4], mean[4])


def joint_fit(datasets, law):
    """Return the chi-square p-value over whole datasets, with the rare ones in one bin."""
    seen = collections.Counter(map(tuple, np.asarray(datasets, float).tolist()))
    common = [dataset for dataset, p in law.items() if p * len(datasets) >= 10]
    observed, expected = [seen[x] for x in common], [law[x] * len(datasets) for x in common]
    assert len(common) > 100
    assert all(dataset in law for dataset in seen if sum(dataset[:40]) <= 4)
    rest = len(datasets) - sum(observed), len(datasets) - sum(expected)
    return stats.chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue


def assert_moments(datasets, num_episodes):
    """Check the mean, and the covariance in every direction, including those with none."""
    mean, covariance = episode_moments()
    variances, directions = np.linalg.eigh(covariance)
    free = variances > 1e-9
    centred = (np.asarray(datasets, float) - num_episodes * mean) / np.sqrt(num_episodes)
    white = centred @ directions[:, free] / np.sqrt(variances[free])
    assert np.abs(centred @ directions[:, ~free]).max() < 0.02
    assert np.abs(white.mean(0)).max() < 4.5 / np.sqrt(len(white))
    assert np.abs(np.cov(white.T) - np.eye(free.sum())).max() < 6 / np.sqrt(len(white))


@pytest.mark.parametrize("sampler", [walk, move_crowd, eliminate_states])
@pytest.mark.slow
def test_counts_have_the_exact_joint_law(sampler, dtype):
    def sample(key, num_episodes):
        return features(jo.sample_counts(key, MDP, BEHAVIOR, num_episodes, sampler=sampler))

    batch = jax.jit(jax.vmap(sample, (0, None)))
    datasets = np.concatenate([batch(keys(4096, seed), 2) for seed in range(10)])
    assert joint_fit(datasets, enumerated(2, None)) > 1e-3
    many = 300 if sampler is walk else 10**8 if dtype == np.float32 else 10**12
    assert_moments(batch(keys(4096), many), many)
    assert_lowers_for_cuda(batch, keys(4096), 2)


def test_the_checks_catch_pairs_that_are_drawn_independently():
    sample = jax.jit(
        jax.vmap(
            lambda key, n: features(jo.sample_counts(key, MDP, BEHAVIOR, n, sampler=walk)),
            (0, None),
        )
    )

    def shuffled(datasets):
        datasets = np.array(datasets)
        datasets[:, :4] = np.roll(datasets[:, :4], 1, axis=0)
        return datasets

    with pytest.raises(AssertionError):
        assert_moments(shuffled(sample(keys(4096), 300)), 300)
    with pytest.raises(AssertionError):
        joint_fit(shuffled(sample(keys(4096), 2)), enumerated(2, None))


@pytest.mark.parametrize(
    ("sampler", "step_limit"), [(walk, 2), (move_crowd, 2), (eliminate_states, None)]
)
def test_traced_models_and_step_limits_keep_the_law(sampler, step_limit):
    def sample(key, mdp, behavior):
        counts = jo.sample_counts(key, mdp, behavior, 2, step_limit=step_limit, sampler=sampler)
        return features(counts)

    datasets = jax.jit(jax.vmap(sample, (0, None, None)))(keys(30_000), MDP, BEHAVIOR)
    assert joint_fit(datasets, enumerated(2, step_limit)) > 1e-3


@pytest.mark.parametrize("step_limit", [None, 2])
@pytest.mark.slow
def test_episodes_have_the_law_of_the_counts(step_limit):
    def sample(key):
        episodes = jo.sample_episodes(key, MDP, BEHAVIOR, 2, 40, step_limit=step_limit)
        return features(jo.count(episodes))

    datasets = jax.jit(jax.vmap(sample))(keys(20_000))
    assert joint_fit(datasets, enumerated(2, step_limit)) > 1e-3
    assert_lowers_for_cuda(sample, keys(1)[0])


def test_episodes_are_paths(dtype):
    episodes = jo.sample_episodes(keys(1)[0], MDP, BEHAVIOR, 5000, step_limit=4)
    assert episodes.reward.dtype == dtype
    episodes = jax.tree.map(np.asarray, episodes)
    ends = episodes.terminated | episodes.stopped | episodes.truncated
    assert np.flatnonzero(ends).tolist() == (episodes.boundaries[1:] - 1).tolist()
    assert (episodes.step[episodes.truncated] == 3).all()
    assert (episodes.next_state[~ends] == episodes.state[1:][~ends[:-1]]).all()
    assert (episodes.state[episodes.step == 0] == episodes.initial_state).all()
    assert np.bincount(episodes.episode).tolist() == episodes.lengths.tolist()
    fields = (
        episodes.state,
        episodes.action,
        episodes.next_state,
        episodes.reward,
        episodes.terminated,
    )
    shown = set(zip(*(x[~episodes.stopped].tolist() for x in fields), strict=True))
    assert shown == {entry[:3] + entry[4:] for entry in ENTRIES[:-1]}
    np.testing.assert_allclose(episodes.behavior_probability, BEHAVIOR[fields[:2]], rtol=1e-6)


def test_overflow_is_flagged_and_cannot_be_counted():
    episodes = jo.sample_episodes(keys(1)[0], MDP, BEHAVIOR, 100, capacity=50)
    assert episodes.overflow
    with pytest.raises(ValueError, match="incomplete"):
        jo.count(episodes)
    assert np.isnan(jax.jit(lambda e: jo.estimate(jo.count(e), 0.5).discount)(episodes))


def test_cells_hold_reward_summaries():
    counts = jax.tree.map(np.asarray, jo.sample_counts(keys(1)[0], MDP, BEHAVIOR, 200))
    layout = counts.layout
    (cell,) = np.argwhere(
        (layout.cell_pair == 0) & (layout.next_state == 1) & (counts.cells.count > 0)
    )
    tally = jax.tree.map(lambda x: x[tuple(cell)], counts.cells)
    assert (tally.minimum, tally.maximum) == (-2, 0)
    assert tally.variance == pytest.approx(-2 * tally.mean - tally.mean**2, rel=1e-5)
    assert (counts.stopped.minimum[0, 0], counts.stopped.maximum[0, 0]) == (-2, 1)


@pytest.mark.parametrize("sampler", [move_crowd, eliminate_states])
def test_rare_transitions_come_at_their_rate_and_impossible_ones_never(x64, sampler):
    base = jo.envs.garnet(3, 30, 3, 4).to_dense()
    base[0, 0] = np.eye(30)[1] * (1 - 1e-9) + np.eye(30)[2] * 1e-9
    mdp, behavior = jo.MDP.from_dense(base, np.zeros((30, 3)), 0.8), np.tile([0.5, 0.5, 0], (30, 1))
    sample = jax.vmap(lambda key: jo.sample_counts(key, mdp, behavior, 10**12, sampler=sampler))
    total = np.asarray(jax.jit(lambda k: sample(k).to_dense().sum(0))(keys(8)))
    green = np.linalg.inv(np.eye(30) - 0.8 * np.einsum("sa,saq->sq", behavior, base))
    expected = 8e12 * 0.8 * (green[0, :, None] * behavior)[..., None] * base
    assert (total[base * behavior[..., None] == 0] == 0).all()
    assert (np.abs(total - expected) <= 8 * np.sqrt(np.abs(expected)) + 1e-3).all()


def test_few_episodes_of_a_large_model_get_cells_of_their_own():
    # Forty rewards for each entry make the model large, and every outcome repeat.
    entries = [(*x[:3], x[3] / 40, x[4] + k, x[5]) for x in ENTRIES for k in range(0, 4000, 100)]
    entries += [(3, 1, 3, 1 / 3000, k, False) for k in range(3000)]
    *columns, terminated = zip(*entries, strict=True)
    mdp = jo.MDP.from_edges(*columns, DISCOUNT, START, terminated)
    counts = jo.sample_counts(keys(1)[0], mdp, BEHAVIOR, 20)
    assert counts.cells.count.size < mdp.probability.size / 4
    expected = jo.count(jo.sample_episodes(keys(1)[0], mdp, BEHAVIOR, 20))

    def cells(counts):
        layout, seen = counts.layout, np.asarray(counts.cells.count) > 0
        fields = (
            layout.cell_pair,
            layout.next_state,
            layout.terminated,
            *jax.tree.leaves(counts.cells),
        )
        return np.array(sorted(zip(*(np.asarray(x)[seen] for x in fields), strict=True)))

    np.testing.assert_allclose(cells(counts), cells(expected), rtol=1e-6)
    chex.assert_trees_all_close(
        (counts.stopped, counts.starts), (expected.stopped, expected.starts)
    )


def test_equal_keys_are_found_however_they_collide():
    random = np.random.default_rng(0)
    # The hash takes multiples of this number to the same slot.
    colliding = np.arange(1, 4000, dtype=np.uint32) * np.uint32(pow(0x9E3779B1, -1, 2**32))
    pools = colliding[colliding < 2**30][:300], random.integers(2**30, size=300)
    batch = np.stack([random.choice(pool, 500) for pool in pools]).astype(np.int32)
    wanted = random.random(batch.shape) < 0.8
    found = jax.jit(jax.vmap(tallies._first_equal))(batch, wanted)
    same = (batch[:, :, None] == batch[:, None]) & wanted[:, None]
    np.testing.assert_array_equal(found, np.where(wanted, same.argmax(-1), np.arange(500)))


def test_an_estimated_model_can_be_sampled(x64):
    counts = jo.sample_counts(keys(1)[0], jo.envs.garnet(0, 8, 2, 2), np.full((8, 2), 0.5), 1)
    model = jo.estimate(counts, 0.9, estimator=jo.estimators.projected)
    again = jo.sample_counts(keys(1)[0], model, uniform(model), 30_000, sampler=walk)
    expected = np.asarray(jo.occupancy(model, uniform(model)))[..., None] * model.to_dense() * 0.9
    np.testing.assert_allclose(again.to_dense() / 30_000, expected, rtol=0.05, atol=0.01)


def test_the_choice_follows_the_cost(x64):
    def chosen(mdp, sizes, step_limit=None):
        draws = choose(read_request(mdp, uniform(mdp), step_limit), sizes)
        return [draw.func.__module__.rsplit(".")[-1] for draw in draws]

    assert chosen(jo.envs.garnet(0), [100, 10**6]) == ["walking", "elimination"]
    assert chosen(jo.envs.garnet(0), [100, 10**6], 5) == ["walking", "crowd"]
    assert chosen(jo.envs.garnet(0, 600), [10**4, 10**9]) == ["walking", "crowd"]


def test_what_the_dtype_cannot_hold_is_refused_or_flagged():
    mdp = jo.envs.figure_one(1e-3)
    with pytest.raises(ValueError, match=r"int32 counts are exact up to.*enable x64"):
        jo.sample_counts(keys(1)[0], mdp, [0, 0], 10**7)
    with jax.enable_x64(), pytest.raises(ValueError, match="int64 counts are exact"):
        jo.sample_counts(keys(1)[0], mdp, [0, 0], 1e16)
    with pytest.raises(ValueError, match="sample_counts has no such limit"):
        jo.sample_episodes(keys(1)[0], mdp, [0, 0], 10**7)
    valid = jax.vmap(lambda n: jo.sample_counts(keys(1)[0], mdp, [0, 0], n).valid)
    assert valid(jnp.array([10**6, 3 * 10**6, 5 * 10**6, -1])).tolist() == [
        True,
        False,
        False,
        False,
    ]


def test_a_behavior_that_never_ends_is_refused_or_flagged():
    mdp = jo.MDP.from_edges(*COLUMNS, 1, START, TERMINATED)
    with pytest.raises(ValueError, match="never ends once it reaches state 0"):
        jo.sample_counts(keys(1)[0], mdp, [0, 0, 1, 0], 5)
    flags = jax.jit(jax.vmap(lambda policy: jo.sample_counts(keys(1)[0], mdp, policy, 5).valid))
    assert flags(np.array([[0, 0, 1, 0], [1, 0, 1, 0], [1, 1, 1, 0]])).tolist() == [
        False,
        True,
        False,
    ]
    assert jo.sample_counts(keys(1)[0], mdp, [0, 0, 1, 0], 5, step_limit=3).visits.sum() == 15


@pytest.mark.parametrize("num_episodes", [-1, 2.5, np.nan, "many", True])
def test_a_bad_number_of_episodes_is_named(num_episodes):
    with pytest.raises(ValueError, match="num_episodes must be"):
        jo.sample_counts(keys(1)[0], MDP, BEHAVIOR, num_episodes)


@pytest.mark.slow
def test_an_accelerators_constants_keep_the_law_and_the_values(monkeypatch, x64):
    monkeypatch.setattr(tuning, "_CPU", tuning._ACCELERATOR)
    # No other test has these shapes, so none shares their compiled code.
    transition, reward, start, policy = random_tables(3, 7, 5)
    mdp = jo.MDP.from_dense(transition, reward, 0.8, start)
    exact = dense_values(transition, reward, 0.8, policy)
    np.testing.assert_allclose(jo.state_values(mdp, policy), exact)
    for sampler in (jo.sampling.walk, jo.sampling.eliminate_states):

        def earned(key, sampler=sampler):
            counts = jo.sample_counts(key, mdp, policy, 37, sampler=sampler)
            return (counts.visits * reward).sum() / 37, counts.starts.sum()

        returns, starts = jax.jit(jax.vmap(earned))(keys(200))
        assert (starts == 37).all()
        assert abs(returns.mean() - start @ exact) < 4 * returns.std() / 200**0.5
