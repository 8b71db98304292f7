"""Episodes from tables: their order, ends and labels, and each way in which a log goes wrong."""

import collections
import subprocess
import sys

import duckdb
import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.runtime.distinct import distinct
from tests.helpers import public_data

read = jo.logs.read
TABLE = {
    "episode": [1, 1, 1, 2, 2],
    "step": [0, 1, 2, 0, 1],
    "state": ["a", "b", "a", "b", "b"],
    "action": [0, 1, 0, 1, 1],
    "reward": [0.5, 1.0, 2.0, -1.0, 0.0],
    "next_state": ["b", "a", "end", "b", "a"],
    "terminated": [False, False, True, False, False],
    "truncated": [False, False, False, False, True],
}


def table(**changes):
    return {name: x for name, x in (TABLE | changes).items() if x is not None}


def random_table(seed, episodes=40):
    random = np.random.default_rng(seed)
    rows = []
    for episode in random.choice(2**62, episodes):
        path = random.choice([-1, 3, 2**53, 2**53 + 1, 2**32 + 3], random.integers(2, 8))
        ends = random.random() < 0.5
        for step in range(len(path) - 1):
            last = step == len(path) - 2
            action, reward = random.integers(3), random.integers(-3, 4) / 4
            outcome = path[step + 1], last and ends, last and not ends
            rows.append((episode, step, path[step], action, reward, *outcome))
    return dict(zip(TABLE, map(np.array, zip(*rows, strict=True)), strict=True))


def paths(log):
    """Return the episodes in labels, in an order of their own."""
    x, states = log.episodes, (*log.states, None)
    steps = [
        (states[s], log.actions[a], r, states[n], t)
        for s, a, r, n, t in zip(
            x.state, x.action, x.reward, x.next_state, x.terminated, strict=True
        )
    ]
    return sorted(
        (steps[a:b] for a, b in zip(x.boundaries, x.boundaries[1:], strict=False)), key=str
    )


def test_a_table_by_hand():
    log = read(table(behavior_probability=[0.5, 1, 0.5, 1, 1], cluster=list("vvvuu")))
    assert paths(log) == [
        [("a", 0, 0.5, "b", False), ("b", 1, 1, "a", False), ("a", 0, 2, "end", True)],
        [("b", 1, -1, "b", False), ("b", 1, 0, "a", False)],
    ]
    assert log.episodes.cluster.tolist() == [1, 0]
    assert log.episodes.behavior_probability.tolist() == [0.5, 1, 0.5, 1, 1]
    assert log.counts.starts.tolist() == [1, 1, 0]
    assert (log.unused, read(log)) == ({}, log)


@pytest.mark.parametrize("seed", range(3))
def test_counts_match_a_counter_in_any_row_order(seed):
    """The labels include -1 and ids that collide in 32 bits or as floats."""
    columns = random_table(seed)
    order = np.random.default_rng(seed).permutation(len(columns["step"]))
    log, shuffled = read(columns), read({name: x[order] for name, x in columns.items()})
    assert log.states == shuffled.states == (-1, 3, 2**32 + 3, 2**53, 2**53 + 1)
    assert paths(log) == paths(shuffled)

    rewards = collections.defaultdict(list)
    for _, _, s, a, r, n, t, _ in zip(*columns.values(), strict=True):
        rewards[log.states.index(s) * 3 + a, log.states.index(n), t].append(r)
    layout, cells = shuffled.counts.layout, shuffled.counts.cells
    assert np.count_nonzero(cells.count) == len(rewards)
    for at in zip(*np.nonzero(cells.count), strict=True):
        r = np.array(rewards[layout.cell_pair[at], layout.next_state[at], layout.terminated[at]])
        summary = [len(r), r.sum(), pytest.approx(len(r) * r.var()), r.min(), r.max()]
        assert [x[at] for x in jax.tree.leaves(cells)] == summary
    assert (layout.next_state.ravel()[shuffled.cell] == shuffled.episodes.next_state).all()


@pytest.mark.parametrize("keep_step", [True, False])
def test_interleaved_episodes_keep_their_own_successors(keep_step):
    columns = random_table(0)
    del columns["next_state"]
    order = np.argsort(columns["step"], kind="stable")
    by_time = {name: x[order] for name, x in columns.items() if keep_step or name != "step"}
    assert paths(read(by_time)) == paths(read(columns))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64, np.float32])
def test_distinct_agrees_with_numpy(dtype):
    random = np.random.default_rng(0)
    wide = random.integers(0, 2**64, 300, np.uint64)
    repeated = np.repeat(wide, 5), np.tile(wide, 5)
    for values in (wide, wide % 7 * 3 + 2, wide >> 30, wide % 9 + 2**63, *repeated):
        values = values.astype(dtype)
        for ours, theirs in zip(
            distinct(values), np.unique(values, return_inverse=True), strict=True
        ):
            assert ours.tolist() == theirs.tolist()


def test_a_cut_episodes_last_row_is_censored_and_not_dropped(x64):
    """Each step pays 1 and terminates with chance 0.3; episodes are cut after three steps."""
    lengths, ends = np.repeat([1, 2, 3, 3], [300, 210, 147, 343]), np.arange(1000) < 657
    episode = np.repeat(np.arange(1000), lengths)
    last, zero = np.append(np.diff(episode) > 0, True), 0 * episode
    flags = {"terminated": last & ends[episode], "truncated": last & ~ends[episode]}
    log = read({"episode": episode, "state": zero, "action": zero, "reward": zero + 1} | flags)
    assert log.counts.censored.count.sum() == 343
    assert jo.value(jo.estimate(log.counts, 1.0), [0]) == pytest.approx(1 / 0.3)


@pytest.mark.parametrize(
    ("changes", "ends", "expected"),
    [
        ({"truncated": [0, 0, 1, 0, 1]}, None, [True, False]),
        ({"truncated": None}, None, [True, False]),
        ({"truncated": None}, "terminated", [True, True]),
        ({"terminated": None}, "terminated", [True, False]),
        ({"terminated": None, "truncated": [0, 0, 1, 0, 1]}, None, [False, False]),
        ({"terminated": None, "truncated": None}, "truncated", [False, False]),
        ({"terminated": ["False", "no", "TRUE", "0", "False"]}, None, [True, False]),
    ],
)
def test_ends(changes, ends, expected):
    episodes = read(table(**changes), ends=ends).episodes
    assert episodes.terminated.tolist() == [False, False, expected[0], False, expected[1]]
    assert episodes.truncated[[2, 4]].tolist() == [not x for x in expected]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminated": None, "truncated": None}, r"row 2 .*ends='terminated'"),
        ({"terminated": None}, r"row 2 .*ends='truncated'"),
        ({"step": [1, 0, 1, 0, 1]}, r"'step', row 2 .*repeated \(episode 1\)"),
        ({"step": [3, 0, 1, 0, 1]}, "'step', row 0 .*gap between steps 1 and 3"),
        ({"next_state": list("babaa")}, "'next_state', row 3 .*it is 'a'.* state is 'b'"),
        ({"next_state": ["", *"abba"]}, "'next_state', row 0 .*missing"),
        ({"reward": [0, np.nan, 0, 0, 0]}, "'reward', row 1 .*missing"),
        ({"reward": [0, 0, np.inf, 0, 0]}, "'reward', row 2 .*finite"),
        ({"state": [*"aba", np.nan, "b"]}, "'state', row 3 .*missing"),
        ({"action": [0, 0, 0, np.nan, 0]}, "'action', row 3 .*missing"),
        ({"episode": [2.0**60] * 3 + [1] * 2}, "'episode', row 0 .*too large for a float"),
        ({"terminated": [0, 0, 2, 0, 0]}, "row 2 .*neither true nor false"),
        ({"terminated": [0, 1, 1, 0, 0]}, "row 2 .*reward follows"),
        ({"truncated": [1, 0, 0, 0, 1]}, "'truncated', row 0 .*later rows"),
        ({"cluster": [0, 0, 1, 1, 1]}, "'cluster', row 2 .*changes"),
        ({"behavior_probability": [1, 0, 1, 1, 1]}, "'behavior_probability', row 1"),
        ({"reward": None}, "no column 'reward'; it has 'episode'"),
        ({"reward": [1]}, "equally long"),
    ],
)
def test_errors_name_the_column_and_row(changes, message):
    with pytest.raises(ValueError, match=message):
        read(table(**changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"patient": "episode"}}, "maps roles"),
        ({"columns": {"cluster": "user"}}, "no column 'user'"),
        ({"columns": {"reward": ["step", "reward"]}}, "one column"),
        ({"columns": {"state": ["state", "step"], "next_state": "next_state"}}, "same number"),
        ({"ends": "done"}, "ends is 'done'"),
        ({"decimal": ";"}, "decimal is"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        read(TABLE, **options)


def test_padding_after_termination_is_counted():
    log = read(table(terminated=[0, 0, 1, 1, 1]))
    assert log.unused == {"rows after their episode's termination": 1}
    assert paths(log)[1] == [("b", 1, -1, "b", True)]


def test_a_clock_may_have_gaps():
    expected, step = paths(read(TABLE)), np.array([0, 5, 7, 1, 9])
    for clock in (step + 0.5, step + 1_700_000_000, step.astype("datetime64[ns]")):
        backwards = {name: x[::-1] for name, x in table(step=clock).items()}
        assert paths(read(backwards)) == expected
    assert paths(read(table(step=step), columns={"time": "step"})) == expected


def test_an_episode_without_its_first_steps_shows_no_start():
    assert read(table(step=[0, 1, 2, 4, 5])).episodes.initial_state.tolist() == [0, -1]
    single = table(episode=range(5), terminated=None, truncated=None)
    assert read(single | {"step": range(5)}, ends="truncated").counts.starts.sum() == 5
    with pytest.raises(ValueError, match="most episodes lack step 0"):
        read(single | {"step": [0, 0, 3, 4, 7]}, ends="truncated")


def test_several_columns_make_one_label():
    columns = table(
        x=[1, 1, 2, 1, 1], next_x=[1, 2, np.nan, 1, 3], episode=[1] * 5, u=list("pppqq")
    )
    log = read(columns, columns={"state": ["state", "x"], "episode": ["u", "episode"]})
    assert log.states == (("a", 1), ("a", 2), ("a", 3), ("b", 1))
    assert log.episodes.next_state.tolist() == [3, 1, -1, 3, 2]


def test_frames_and_parquet_agree(tmp_path):
    pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))
    frame = pd.DataFrame(TABLE)
    pl.DataFrame(TABLE).write_parquet(path := tmp_path / "it's [a] *.parquet")
    pl.DataFrame(table(reward=[9] * 5)).write_parquet(tmp_path / "it's a b.parquet")
    sources = [
        path,
        frame.assign(other=1j, more=pd.period_range("2020", periods=5)),
        frame.set_index(["episode", "step"]).iloc[::-1],
        frame.convert_dtypes(),
        frame.astype(object),
        frame.astype({"state": "category", "action": "category"}),
        pl.DataFrame(TABLE).cast({"state": pl.Categorical, "reward": pl.Float32}),
        pl.LazyFrame(TABLE),
        pa.table(TABLE),
        duckdb.from_df(frame),
    ]
    for source in sources:
        assert paths(read(source)) == paths(read(TABLE))


def test_a_missing_next_state_in_pandas_is_not_state_0():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(table(state=[0, 5, 0, 5, 5], next_state=[5, 0, None, 5, None]))
    log = read(frame)
    assert (frame.next_state.dtype, list(map(repr, log.states))) == (float, ["0", "5"])
    assert log.episodes.next_state.tolist() == [1, 0, -1, 1, -1]
    tuples = read(frame.assign(state=[(s, 1) for s in frame.state]), columns={"next_state": None})
    assert tuples.states == ((0, 1), (5, 1))
    assert read(frame.assign(action=pd.cut(frame.action, [-1, 0, 1]))).actions == (
        "(-1, 0]",
        "(0, 1]",
    )
    with pytest.raises(ValueError, match=r"'terminated', row 1 .*missing"):
        read(frame.assign(terminated=[False, None, True, False, False]))


def test_a_long_log_keeps_its_precision_with_x64_off():
    zero = np.zeros(10**6, np.int8)
    columns = {"episode": zero, "state": zero, "action": zero, "reward": zero + 0.1}
    assert read(columns, ends="truncated").counts.cells.sum.sum() == pytest.approx(99999.9, 1e-9)


def test_measurements_and_huge_tables_are_refused():
    index = np.arange(8000)
    columns = {"episode": index, "state": index, "action": 0 * index, "reward": index}
    with pytest.raises(ValueError, match="another measurement"):
        read(columns | {"state": index + 0.5}, ends="terminated")
    with pytest.raises(ValueError, match="8,000 states and 8,000 actions"):
        read(columns | {"action": index}, ends="terminated").counts  # noqa: B018


def test_simulated_episodes_become_a_log():
    mdp = jo.envs.figure_one(0.5)
    episodes = jo.sample_episodes(jax.random.key(0), mdp, [0, 0], 10, capacity=500)
    log = read(episodes)
    assert log.episodes.capacity == episodes.boundaries[-1] < 500
    assert log.episodes.reward.dtype == np.float64
    np.testing.assert_array_equal(log.counts.to_dense(), jo.count(episodes).to_dense())


def test_rusts_buses_show_the_published_increments(tmp_path):
    header, *rows = public_data("rust_bus.csv").read_text().splitlines()
    path = tmp_path / "buses.csv"
    path.write_text("\n".join([header + ",cost", *(row + ",0" for row in rows if row[0] == "4")]))
    columns = {"episode": "bus_id", "step": "period", "action": "replace", "reward": "cost"}
    log = read(path, columns=columns, ends="truncated")
    state, action, following = np.nonzero(dense := log.counts.to_dense())
    labels = np.array(log.states)
    increments = labels[following] - labels[state] * (action == 0)
    assert np.bincount(increments, dense[dense > 0]).tolist() == [1715, 2522, 55]


def test_files_need_no_frame_library(tmp_path):
    (tmp_path / "log.csv").write_text("episode,state,action,reward,terminated\n1,a,b,2,true\n")
    script = """
import sys
sys.modules.update(pandas=None, polars=None, pyarrow=None, pytz=None)
import jaxoff as jo
assert jo.logs and "duckdb" not in sys.modules
import duckdb
duckdb.sql("FROM 'log.csv'").write_parquet("log.parquet")
print(*(jo.logs.read(name).states for name in ("log.csv", "log.parquet")))
"""
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout == "('a',) ('a',)\n", run.stderr
