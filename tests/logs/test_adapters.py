"""Other libraries' layouts, by hand and from the libraries themselves."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff as jo


def steps(log):
    x, states = log.episodes, (*log.states, None)
    columns = x.state, x.action, x.reward, x.next_state, x.terminated
    return [
        (states[s], log.actions[a], r, states[n], t) for s, a, r, n, t in zip(*columns, strict=True)
    ]


def test_flat_arrays_never_cross_an_end():
    """The shapes and dtypes are d3rlpy's. Both flags are set at step 1."""
    observations = np.array([[1, 0], [2, 0], [1, 0], [3, 1], [2, 0]], np.float32)
    flags = np.array([[0, 1, 0, 0, 0], [0, 1, 0, 1, 0]], np.float32)
    log = jo.logs.from_arrays(observations, np.ones((5, 1), int), np.arange(5.0)[:, None], *flags)
    assert steps(log) == [
        ((1, 0), 1, 0, (2, 0), False),
        ((2, 0), 1, 1, None, True),
        ((1, 0), 1, 2, (3, 1), False),
        ((3, 1), 1, 3, None, False),
        ((2, 0), 1, 4, None, False),
    ]
    assert log.episodes.boundaries.tolist() == [0, 2, 4, 5]
    assert log.counts.starts.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": [0, 1, 2]}, r"observations has shape \(3,\)"),
        ({"observations": [0, np.nan]}, r"state\[1\] is nan"),
        ({"observations": np.zeros((2, 84, 84))}, "7,056 numbers"),
        ({"rewards": [0, np.nan]}, r"rewards\[1\] is nan"),
        ({"terminals": [0, 2]}, r"terminals\[1\] is 2"),
        ({"behavior_probability": [1, 0]}, r"behavior_probability\[1\]"),
    ],
)
def test_bad_arrays(changes, message):
    names = "observations", "actions", "rewards", "terminals", "timeouts"
    with pytest.raises(ValueError, match=message):
        jo.logs.from_arrays(**dict.fromkeys(names, np.zeros(2)) | changes)


def test_a_rollout_by_hand():
    state = np.array([["a", "b"], ["b", "c"], ["a", "c"]])
    terminated, truncated = np.array([[[0, 0], [1, 0], [0, 0]], [[0, 1], [0, 0], [0, 0]]])
    columns = state, 0 * terminated, np.arange(6).reshape(3, 2), terminated, truncated
    shown = {"last_state": ["d", "a"], "final_state": np.array([["?", "e"], ["f", "?"], ["?"] * 2])}
    log = jo.logs.from_rollout(*columns, autoreset="same_step", fresh=[True, False], **shown)
    assert ["".join(step[::3]) for step in steps(log)] == ["ab", "bf", "ad", "be", "cc", "ca"]
    assert log.episodes.reward.tolist() == [0, 2, 4, 1, 3, 5]
    assert log.states == tuple("abcdef")
    assert log.episodes.initial_state.tolist() == [0, 0, -1, 2]


@pytest.mark.parametrize("fresh", [True, False])
def test_gymnasiums_reset_rows_are_not_transitions(fresh):
    gymnasium = pytest.importorskip("gymnasium")
    envs = gymnasium.make_vec("FrozenLake-v1", 3, "sync", max_episode_steps=6)
    state, rows = envs.reset(seed=0)[0], []
    for action in np.random.default_rng(0).integers(4, size=(200, 3)):
        following, *outcome, _ = envs.step(action)
        rows.append((state, action, *outcome))
        state = following
    columns = list(map(np.array, zip(*rows, strict=True)))
    options = {"autoreset": "next_step", "last_state": state, "fresh": fresh}
    log = jo.logs.from_rollout(*columns, **options)
    model = envs.envs[0].unwrapped.P
    assert all((n, r, t) in [x[1:] for x in model[s][a]] for s, a, r, n, t in steps(log))
    ends = (columns[3] | columns[4]).astype(int)
    assert list(log.unused.values()) == [ends[:-1].sum() + 3 * (not fresh)]
    assert log.counts.starts[0] == log.counts.starts.sum() == ends[:-2].sum() + 3 * fresh
    counts = jo.logs.count_rollout(*columns, num_states=16, num_actions=4, **options)
    np.testing.assert_array_equal(counts.to_dense(), log.extended(range(16)).counts.to_dense())


def test_gymnax_rollouts_follow_the_environments_own_moves():
    gymnax = pytest.importorskip("gymnax")
    env, params = gymnax.make("FourRooms-misc")
    params = params.replace(fail_prob=0.0, max_steps_in_episode=7)

    def step(carry, key):
        observation, state = carry
        action = jax.random.randint(key, (4,), 0, 4)
        move = jax.vmap(env.step, (0, 0, 0, None))
        *carry, reward, terminated, truncated, info = move(
            jax.random.split(key, 4), state, action, params
        )
        return tuple(carry), (
            observation,
            action,
            reward,
            terminated,
            truncated,
            info["final_observation"],
        )

    start = jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(0), 4), params)
    (last, _), (*columns, final) = jax.lax.scan(
        step, start, jax.random.split(jax.random.key(1), 30)
    )
    options = {"autoreset": "same_step", "fresh": True}
    log = jo.logs.from_rollout(*columns, last_state=last, final_state=final, **options)
    assert log.episodes.lengths.tolist() == [7, 7, 7, 7, 2] * 4
    assert not log.episodes.terminated.any()
    directions, free = np.asarray(env.directions), np.asarray(env.env_map)
    for state, action, _, following, _ in steps(log):
        target = tuple(state[:2] + directions[action])
        assert following[:2] == (target if free[target] else state[:2])

    @jax.jit
    def count(state, last, final):
        state, last, final = (jnp.int32(x[..., 0] * 13 + x[..., 1]) for x in (state, last, final))
        shown = {"last_state": last, "final_state": final, "num_states": 169, "num_actions": 4}
        return jo.logs.count_rollout(state, *columns[1:], **shown, **options)

    cells = [row * 13 + column for row, column, *_ in log.states]
    dense = count(columns[0], last, final).to_dense()
    np.testing.assert_array_equal(dense[cells,][:, :, cells], log.counts.to_dense())


@pytest.mark.parametrize("kind", ["trajectory", "flat"])
def test_flashbax_skips_unwritten_slots_and_unwinds_the_ring(kind):
    flashbax = pytest.importorskip("flashbax")
    sizes = {"add_batch_size": 2, "sample_batch_size": 1}
    if kind == "flat":
        buffer = flashbax.make_flat_buffer(16, 2, add_sequences=True, **sizes)
    else:
        sizes |= {"sample_sequence_length": 2, "period": 1, "min_length_time_axis": 2}
        buffer = flashbax.make_trajectory_buffer(max_length_time_axis=8, **sizes)

    def batch(time):
        clock = np.arange(time, time + 4, dtype=np.int32) + np.int32([[1], [101]])
        flags = {"terminated": clock % 5 == 0, "truncated": clock < 0}
        return {"obs": clock, "action": clock % 2, "reward": np.float32(clock)} | flags

    def read(state):
        return jo.logs.from_flashbax(state, autoreset="same_step", columns={"state": "obs"})

    state, add = (
        buffer.init(jax.tree.map(lambda x: jnp.asarray(x[0, 0]), batch(0))),
        jax.jit(buffer.add),
    )
    with pytest.raises(ValueError, match="empty"):
        read(state)
    for newest in (4, 8, 12):
        state = add(state, batch(newest - 4))
        clocks = [base + t for base in (1, 101) for t in range(max(newest - 8, 0), newest)]
        hidden = [s % 5 == 0 or s % 100 == newest for s in clocks]
        expected = [
            (s, s % 2, s, None if h else s + 1, s % 5 == 0)
            for s, h in zip(clocks, hidden, strict=True)
        ]
        assert steps(log := read(state)) == expected
        assert log.counts.starts.sum() == sum(s % 5 == 0 for s in clocks)
    with pytest.raises(ValueError, match="no field 'state'"):
        jo.logs.from_flashbax(state, autoreset="same_step")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_gives_back_what_was_collected(tmp_path, monkeypatch):
    minari, gymnasium = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    pytest.importorskip("h5py")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gymnasium.make("Blackjack-v1", max_episode_steps=2))
    random, expected, flags = np.random.default_rng(0), [], set()
    for seed in range(20):
        state, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = int(random.random() < 0.8)
            following, reward, terminated, truncated, _ = env.step(action)
            expected.append((state, action, reward, following, terminated))
            state, ended = following, terminated or truncated
            flags.add((terminated, truncated))
    log = jo.logs.from_minari(env.create_dataset("blackjack/random-v0"))
    assert len(flags) == 4
    assert (steps(log), log.episodes.num_episodes) == (expected, 20)


def test_malformed_minari_episodes():
    def episode(observations):
        flags = {"terminations": [False] * 2, "truncations": [False] * 2}
        observations = {"x": np.array(observations)}
        return types.SimpleNamespace(
            id=7, observations=observations, actions=[0, 0], rewards=[1, 2], **flags
        )

    episodes = [episode([0, 1]), episode([2, 3, 4])]
    assert [step[3] for step in steps(jo.logs.from_minari(episodes))] == [1, None, 3, 4]
    assert jo.logs.from_minari(episodes).counts.censored.count.sum() == 1
    assert jo.logs.from_minari(episodes, ends="terminated").episodes.terminated.sum() == 2
    with pytest.raises(ValueError, match="episode 7 has 1 observations for 2 steps"):
        jo.logs.from_minari([episode([0])])


def test_a_rollout_with_time_on_its_second_axis_is_refused():
    path = np.random.default_rng(0).integers(9, size=(21, 10))
    state, final, end = path[:-1], path[1:], np.zeros((20, 10), bool)
    columns = state, 0 * state, 1.0 * state, end, end
    log = jo.logs.from_rollout(*columns, final_state=final, autoreset="same_step")
    assert log.episodes.num_episodes == 10
    with pytest.raises(ValueError, match="transpose"):
        jo.logs.from_rollout(*(x.T for x in columns), final_state=final.T, autoreset="same_step")


def test_counts_are_no_log_and_a_batch_of_them_is_no_dataset():
    counts = jo.logs.empty_counts(2, 2)
    with pytest.raises(TypeError, match="from_rollout"):
        jo.logs.read(counts)
    with pytest.raises(ValueError, match="batch"):
        jo.estimate(jax.tree.map(lambda x: np.stack([x, x]), counts), 0.9)
