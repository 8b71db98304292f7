import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo
from tests.helpers import dense_values, random_tables

T, R, START, POLICY = random_tables(0)
EDGES = {
    "state": [0, 0, 0, 1],
    "action": [0, 0, 1, 0],
    "next_state": [0, 1, 1, 1],
    "probability": [0.5, 0.5, 1.0, 1.0],
    "reward": [1.0, 0.0, 2.0, 0.0],
    "discount": 0.9,
}


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize("seed", range(5))
def test_both_constructors_keep_the_tables(seed):
    transition, _, start, _ = random_tables(seed, states=9, density=0.1 + 0.2 * seed)
    transition[0, 0] = 1 / 9
    reward = np.random.default_rng(seed).normal(size=transition.shape)
    index = tuple(x[::-1] for x in np.nonzero(transition))
    dense = jo.MDP.from_dense(transition, reward, 0.9, start)
    sparse = jo.MDP.from_edges(*index, transition[index], reward[index], 0.9, start)
    for mdp in (dense, sparse):
        np.testing.assert_allclose(mdp.to_dense(), transition, atol=1e-15)
        np.testing.assert_allclose(mdp.reward, (transition * reward).sum(-1), atol=1e-14)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_repeated_and_impossible_entries_keep_their_law(seed):
    random = np.random.default_rng(seed)
    state = random.permutation(np.repeat(range(3), [60, 8, 2]))
    after, reward, ends = random.integers(3, size=(3, 70))
    weight = random.random(70) * ((random.random(70) < 0.8) | (state == 2))
    weight /= np.bincount(state, weight)[state]
    mdp = jo.MDP.from_edges(state, 0 * state, after, weight, reward, 0.9, 0, ends == 0)
    expected, found = np.zeros((2, 3, 3, 3, 2))
    np.add.at(expected, (state, after, reward, 1 * (ends == 0)), weight)
    layout, paid = mdp.layout, mdp.cell_reward.astype(int)
    cells = layout.cell_pair, layout.next_state, paid, 1 * layout.terminated
    np.add.at(found, cells, mdp.probability)
    np.testing.assert_allclose(found, expected)
    assert np.count_nonzero(mdp.probability) == np.count_nonzero(expected)


def test_building_from_edges_takes_a_few_times_the_models_memory():
    build = jo.envs.gridworld  # Importing it takes memory too.
    tracemalloc.start()
    size = sum(x.nbytes for x in jax.tree.leaves(build(150)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4.5 * size


def test_entries_merge_only_if_reward_and_termination_agree():
    zeros = [0] * 5
    mdp = jo.MDP.from_edges(
        zeros, zeros, zeros, [0.1, 0.2, 0.3, 0.4, 0], [1, 2, 1, 1, 7], 1, terminated=[0, 0, 0, 1, 0]
    )
    cells = zip(mdp.probability[0], mdp.cell_reward[0], mdp.layout.terminated[0], strict=True)
    assert sorted(cells) == [(0.2, 2, False), (0.4, 1, False), (0.4, 1, True)]


def test_memory_follows_the_transitions_with_a_hub(x64):
    size = 20_000
    state = np.r_[np.zeros(size, int), 1:size]
    next_state, probability = np.r_[:size, np.zeros(size - 1, int)], np.ones(2 * size - 1)
    probability[:size] /= size
    mdp = jo.MDP.from_edges(state, 0 * state, next_state, probability, 1.0 * (state == 0), 0.9)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 60 * len(state)
    expected = 1 / (1 - 0.9 / size - 0.81 * (size - 1) / size)
    assert jo.value(mdp, np.zeros(size, int)) == pytest.approx(expected, rel=1e-11)


def test_precision_follows_the_inputs_with_x64_off():
    assert jo.MDP.from_dense(T, R, 0.999).probability.dtype == np.float64
    assert jo.MDP.from_dense(T, R, 0.999).discount == 0.999
    assert jo.MDP.from_dense(jnp.asarray(T), jnp.asarray(R), 0.9).probability.dtype == np.float32


def test_terminal_rows_are_ignored():
    terminal = np.arange(6) == 2
    mdp = jo.MDP.from_dense(changed(T, 2, np.nan), changed(R, 2, np.nan), 0.9, START, terminal)
    expected = dense_values(T * ~terminal, R, 0.9, POLICY) * ~terminal
    values = jo.state_values(mdp, changed(POLICY, 2, np.nan))
    np.testing.assert_allclose(values, expected, atol=1e-5)


def test_models_of_one_width_stack(x64):
    tables = [random_tables(seed) for seed in range(3)]
    models = [jo.MDP.from_dense(t, r, 0.9, s, width=6) for t, r, s, _ in tables]
    values = jax.vmap(jo.value, (0, None))(jax.tree.map(lambda *x: np.stack(x), *models), POLICY)
    np.testing.assert_allclose(
        values, [s @ dense_values(t, r, 0.9, POLICY) for t, r, s, _ in tables]
    )


@pytest.mark.parametrize("width", [None, 6])
def test_constructors_work_on_traced_data(width):
    index = np.nonzero(T)

    @jax.jit
    def build(transition, index):
        columns = *index, transition[index], jnp.asarray(R)[index[:2]]
        sparse = jo.MDP.from_edges(*columns, 0.9, num_states=6, num_actions=3, width=width)
        dense = jo.MDP.from_dense(transition, R, 0.9, width=width)
        return [(mdp.to_dense(), mdp.discount) for mdp in (sparse, dense)]

    for table, discount in build(T, index):
        np.testing.assert_allclose(table, T, atol=1e-6)
        assert discount == pytest.approx(0.9)
    assert all(np.isnan(discount) for _, discount in build(1.01 * T, index))
    assert np.isnan(build(T, (index[0], index[1], index[2] - 1))[0][1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"transition": changed(T, (1, 2), T[1, 2] * 0.9)}, r"transition\[1, 2\] sums to 0.9"),
        ({"transition": changed(T, (1, 2), 0)}, r"transition\[1, 2\] sums to 0.0.*available="),
        ({"transition": changed(T, (1, 2, 3), np.nan)}, r"transition\[1, 2, 3\] is nan"),
        ({"transition": changed(T, (0, 1, 2), -0.1)}, r"transition\[0, 1, 2\] is -0.1"),
        ({"transition": T[:, :, :5]}, r"shape \(6, 3, 5\)"),
        ({"transition": [[[1]], [[0.5, 0.5]]]}, "transition is not a rectangular"),
        ({"reward": R.T}, r"reward has shape \(3, 6\); expected \(6, 3\) or \(6, 3, 6\)"),
        ({"reward": changed(R, (4, 0), np.inf)}, r"reward\[4, 0\] is inf"),
        ({"discount": 1.5}, "discount is 1.5"),
        ({"discount": np.nan}, "discount is nan"),
        ({"initial": 6}, "initial is 6; expected an index from 0 to 5"),
        ({"initial": 0.5}, "initial is 0.5; expected an integer"),
        ({"initial": START / 2}, "initial sums to 0.5"),
        ({"terminal": [0, 0, 2, 0, 0, 0]}, r"terminal\[2\] is 2"),
        ({"available": np.arange(18).reshape(6, 3) > 2}, "state 0 has no available action"),
        ({"width": 2}, "outcomes, more than width=2"),
    ],
)
def test_bad_tables_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jo.MDP.from_dense(**{"transition": T, "reward": R, "discount": 0.9} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probability": [0.5, 0.4, 1, 1]}, "state 0, action 0 sum to 0.9"),
        ({"next_state": [0, -1, 1, 1]}, r"next_state\[1\] is -1"),
        ({"next_state": [0, 1, 5, 1], "num_states": 2}, r"next_state\[2\] is 5"),
        ({"next_state": [0, 1, 5, 1]}, "entry 2 enters state 5, which has no action"),
        ({"action": [0, 0, 1.5, 0]}, r"action\[2\] is 1.5"),
        ({"reward": [0, np.nan, 0, 0]}, r"reward\[1\] is nan"),
        ({"reward": [0, 0]}, r"reward has shape \(2,\)"),
        ({"state": [0, 0, 0, 2**40]}, "without gaps"),
    ],
)
def test_bad_edges_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        jo.MDP.from_edges(**EDGES | change)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 1], "uses action 1 in state 1, where it is not available"),
        ([[1, 0], [0.5, 0.5]], "uses action 1 in state 1"),
        ([2, 0], r"policy\[0\] is 2"),
        ([-1, 0], r"policy\[0\] is -1"),
        ([[0.5, 0.6], [1, 0]], r"policy\[0\] sums to 1.1"),
        ([[np.nan, 1], [1, 0]], r"policy\[0, 0\] is nan"),
    ],
)
def test_a_bad_policy_is_named_or_flagged(policy, message):
    mdp = jo.MDP.from_edges(**EDGES)
    with pytest.raises(ValueError, match=message):
        jo.value(mdp, policy)
    assert np.isnan(jax.jit(jo.value)(mdp, np.array(policy)))
