"""Rollouts and buffers that are not laid out as stated, and those that are."""

import jax
import numpy as np
import pytest

import jaxoff as jo
from tests.logs.test_adapters import steps


def rollout(seed, limit=10**6, ending=0.0, states=5, shape=(60, 40)):
    """Walk on a ring from state 0. Episodes end only from their third step on."""
    random, rows = np.random.default_rng(seed), []
    state = age = np.zeros(shape[1], int)
    for _ in range(shape[0]):
        action = random.integers(2, size=shape[1])
        terminated = (random.random(shape[1]) < ending * (1 + action)) & (age > 1)
        truncated = (age + 1 == limit) & ~terminated
        rows.append((state, action, 1.0 + action, terminated, truncated))
        moved = (state + action + (random.random(shape[1]) < 0.2)) % states
        state, age = (np.where(terminated | truncated, 0, x) for x in (moved, age + 1))
    return list(map(np.array, zip(*rows, strict=True)))


def both(columns, **options):
    options = {"autoreset": "same_step"} | options
    yield lambda: jo.logs.from_rollout(*columns, **options)
    yield lambda: jo.logs.count_rollout(*columns, num_states=5, num_actions=2, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"states": 1, "limit": 60},
        {"states": 1, "limit": 9, "ending": 0.03},
        {"states": 1, "ending": 0.15},
    ],
)
def test_transposed_rollouts_are_refused(options):
    for seed in range(3):
        columns = rollout(seed, **options)
        transposed = [x.T for x in columns]
        for run in *both(columns), *both(transposed, check=False):
            run()
        for run in both(transposed):
            with pytest.raises(ValueError, match="transpose"):
                run()


def test_swapped_flags_are_refused():
    state, action, reward, terminated, truncated = rollout(0, limit=9, shape=(200, 40))
    goal = (state == 4) & (action == 1)
    flat = [x.T.ravel() for x in (state, action, reward, goal, terminated)]
    jo.logs.from_arrays(*flat)
    jo.logs.from_arrays(*flat[:3], flat[4], truncated.T.ravel())
    with pytest.raises(ValueError, match=r"swapped.*check=False"):
        jo.logs.from_arrays(*flat[:3], flat[4], flat[3])


@pytest.mark.parametrize("name", ["SAME_STEP", "NEXT_STEP"])
def test_gymnasiums_modes_are_read_and_told_apart(name):
    gymnasium = pytest.importorskip("gymnasium")
    mode = gymnasium.vector.AutoresetMode[name]
    kwargs = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 6}
    envs = gymnasium.make_vec("FrozenLake-v1", 3, "sync", reward_schedule=(1, -1, -0.1), **kwargs)
    state, rows, finals = envs.reset(seed=0)[0], [], []
    for action in np.random.default_rng(0).integers(4, size=(100, 3)):
        following, *outcome, info = envs.step(action)
        rows.append((state, action, *outcome))
        finals.append(info.get("final_obs"))
        state = following
    columns, same = list(map(np.array, zip(*rows, strict=True))), name == "SAME_STEP"
    shown = {"last_state": state, "final_state": finals if same else None, "fresh": True}
    log, model = jo.logs.from_rollout(*columns, autoreset=mode, **shown), envs.envs[0].unwrapped.P
    assert all((n, r, t) in [x[1:] for x in model[s][a]] for s, a, r, n, t in steps(log))
    with pytest.raises(ValueError, match=f"seem to be.*'{name.lower()}'"):
        jo.logs.from_rollout(*columns, autoreset="next_step" if same else "same_step", fresh=True)


def test_a_traced_rollout_in_the_wrong_mode_is_invalid():
    def valid(*columns):
        options = {"num_states": 5, "num_actions": 2, "autoreset": "next_step"}
        return jo.logs.count_rollout(*columns, **options).valid

    state, action, reward, *flags = rollout(0, limit=4, shape=(9, 2))
    run, idle = jax.jit(valid), np.roll(flags[1], 1, axis=0)
    assert run(state, action, reward * ~idle, *flags)
    assert not run(state, action, reward, *flags)


@pytest.mark.parametrize("timed", [True, False])
def test_runs_of_terminals(timed):
    state, terminals = np.tile([0, 1, 2, 3, 3, 3], 10), np.tile([0, 0, 1, 1, 1, 1], 10)
    arrays = state, 0 * state, 1.0 * terminals, terminals, *[np.arange(60) % 6 == 5] * timed
    with pytest.raises(ValueError, match=r"terminals\[3\].*terminal_runs='first'"):
        jo.logs.from_arrays(*arrays)
    log = jo.logs.from_arrays(*arrays, terminal_runs="first")
    assert steps(log) == [(0, 0, 0, 1, False), (1, 0, 0, 2, False), (2, 0, 1, None, True)] * 10
    assert list(log.unused.values()) == [30]
    assert jo.logs.from_arrays(*arrays, terminal_runs="episodes").episodes.num_episodes == 40
    assert jo.logs.from_arrays(state * (state < 3), *arrays[1:]).episodes.num_episodes == 40


def test_an_item_buffer_is_refused_and_one_environment_is_not():
    flashbax = pytest.importorskip("flashbax")
    buffer = flashbax.make_item_buffer(400, 1, 1, add_batches=True)
    names = "state", "action", "reward", "terminated", "truncated"

    def filled(shape):
        items = {x: y.ravel() for x, y in zip(names, rollout(0, 20, shape=shape), strict=True)}
        empty = buffer.init(jax.tree.map(lambda x: jax.numpy.asarray(x[0]), items))
        return buffer.add(empty, items)

    with pytest.raises(ValueError, match="item buffer"):
        jo.logs.from_flashbax(filled((50, 8)), autoreset="same_step")
    assert (
        jo.logs.from_flashbax(filled((400, 1)), autoreset="same_step").episodes.num_episodes == 20
    )


def test_a_python_float_is_the_same_label_as_a_float32():
    state, none = np.float32([0.1, 0.2]), np.zeros(2, bool)
    log = jo.logs.from_rollout(state, none, none, none, none, autoreset="same_step", last_state=0.1)
    assert log.states == (0.1, 0.2)


def test_the_parts_of_a_dict_keep_their_names():
    observations = {"y": np.array([1, 2]), "x": np.array([[3, 4], [5, 6]])}
    log = jo.logs.from_arrays(observations, [0, 1], [0, 1], [0, 1])
    assert repr(log.states[0]) == "(x_0=3, x_1=4, y=1)"
    _, [policy] = jo.logs.read_policies(log, [lambda rows: rows["y"] - 1])
    assert policy.probabilities.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "terminals"])
def test_a_masked_value_is_missing(name):
    arrays = dict.fromkeys(["observations", "actions", "rewards", "terminals"], np.zeros(2))
    with pytest.raises(ValueError, match=rf"{name}\[1\] is missing"):
        jo.logs.from_arrays(**arrays | {name: np.ma.masked_array([0, 0], [False, True])})
