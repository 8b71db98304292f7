"""Logs whose other columns show a misreading, and clean logs whose other columns do not."""

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.logs.audit import spare
from tests.logs.funnel import BARE, STEP, expected, found, funnel, with_extras


def read(table, **columns):
    return jo.logs.read(table, columns=columns, ends="terminated")


@pytest.mark.parametrize(("seed", "episodes"), [(0, 60), (1, 15), (2, 400)])
@pytest.mark.parametrize("order", ["episode", "step"])
def test_a_clean_log_with_other_columns_needs_no_option(seed, episodes, order, tmp_path):
    clean = funnel(episodes, seed)
    table = with_extras(clean[BARE], seed).loc[clean.sort_values(order, kind="stable").index]
    table.to_csv(path := tmp_path / "log.csv")
    assert found(read(table if order == "step" else path)) == expected(clean)


def test_other_layouts_with_other_columns_need_no_option():
    table = with_extras(funnel(200)).drop(columns=["episode", "step", "next_state"])
    assert found(read(table)) == expected(funnel(200))
    decisions = (
        table.drop(columns="terminated").sample(frac=1, random_state=0).sort_values("region")
    )
    assert read(decisions).episodes.terminated.all()


def clocks(table):
    hours = 30 * table.episode + table.step
    stamp = pd.Timestamp("2026-01-25") + pd.to_timedelta(hours, "h")
    return {
        "time": stamp,
        "text": stamp.dt.strftime("%m/%d/%Y %H:%M"),
        "unix": 1_760_000_000 + 3600 * hours,
        "counter": table.step + 1,
        "row id": table.index + 500,
    }


@pytest.mark.parametrize("clock", clocks(funnel()))
@pytest.mark.parametrize("order", ["reversed", "shuffled"])
def test_a_clock_by_any_name_may_not_contradict_the_order(clock, order):
    table = funnel()[BARE].assign(x=clocks(funnel())[clock], age=funnel().episode % 7)
    assert found(read(table)) == expected(funnel())
    table = table[::-1] if order == "reversed" else table.sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match=r"column 'x', row \d+.*'time': 'x'"):
        read(table)
    assert found(read(table, time="x")) == expected(funnel())
    assert found(read(table, ignore="x")) == found(read(table, step=None)) != expected(funnel())


def test_a_few_late_rows_are_out_of_order_too():
    table = funnel()[BARE].assign(seen=clocks(funnel())["time"])
    late = funnel().query("step == 0 and not terminated").index[:2]
    with pytest.raises(ValueError, match="'time': 'seen'"):
        read(pd.concat([table.drop(late), table.loc[late]]))


def test_a_countdown_does_not_vouch_for_a_reversed_log():
    table = with_extras(funnel()[BARE]).assign(seen=clocks(funnel())["time"])
    with pytest.raises(ValueError, match="earlier than"):
        read(table[::-1])


def test_without_evidence_only_its_name_tells_a_countdown_from_a_reversed_counter():
    random = np.random.default_rng(0)
    table = {name: random.integers(3, size=200) for name in STEP} | {"episode": np.arange(200) // 5}
    falling = 4 - np.arange(200) % 5
    assert read(table | {"steps_left": falling}).episodes.state.tolist() == list(table["state"])
    with pytest.raises(ValueError, match="'time': 't'"):
        read(table | {"t": falling})


def test_reversed_rows_are_not_taken_for_padding():
    with pytest.raises(ValueError, match="newest row came first"):
        read(funnel()[[*BARE, "terminated"]][::-1])


@pytest.mark.parametrize("order", [["who", "episode"], ["episode", "who"], ["slot", "step"]])
@pytest.mark.parametrize("clock", [None, "seen"])
def test_ids_that_restart_are_not_merged(order, clock):
    table = funnel(120).assign(seen=clocks(funnel(120))["time"], slot=lambda x: x.episode // 20)
    table = table.assign(who=table.episode // 10, episode=table.episode % 10)
    table = table.sort_values(order, kind="stable")[["who", *BARE, *[clock] * bool(clock)]]
    with pytest.raises(ValueError, match=r"column 'who'.*'episode': \['who', 'episode'\]"):
        read(table, time=clock)
    assert found(read(table, episode=["who", "episode"], time=clock)) == expected(funnel(120))


def test_episodes_that_go_on_from_day_to_day_are_not_restarts():
    step, episode = np.indices((12, 30)).reshape(2, -1)
    state = np.random.default_rng(0).integers(1, 4, 360) * (step > 0)
    table = pd.DataFrame({"episode": episode, "state": state, "reward": 1, "d": step // 3})
    assert (read(table.sort_values(["d", "episode"], kind="stable")).episodes.lengths == 12).all()


def test_ids_restart_also_if_each_user_starts_in_a_state_of_their_own():
    table = funnel(200).assign(who=lambda x: x.episode // 40, episode=lambda x: x.episode % 40)
    table = table.assign(state=(table.step > 0).astype(str) + table.who.astype(str) + table.state)
    with pytest.raises(ValueError, match="restart for each"):
        read(table[["who", *BARE]])


def test_ids_or_flags_by_another_name_are_not_passed_over():
    table = funnel().rename(columns={"episode": "lead", "terminated": "done"})
    flagged = table.assign(terminated=table.done & (table.lead % 5 > 0))[
        ["lead", *STEP, "terminated"]
    ]
    interleaved = flagged.loc[table.sort_values("step", kind="stable").index]
    by_time = funnel(200).sort_values("step", kind="stable").rename(columns={"episode": "lead"})
    for source in table[["lead", *STEP]], flagged, interleaved, by_time[["lead", *STEP]]:
        with pytest.raises(ValueError, match=r"column 'lead'.*'episode'"):
            read(source)
    with pytest.raises(ValueError, match=r"column 'done'.*'terminated' or 'truncated'"):
        read(table[[*STEP, "done"]])


def trial(seed, groups=50, *, assigned, effect=None, name="g"):
    """Return 5,000 decisions whose rewards depend on the group, and not on the action."""
    random = np.random.default_rng(seed)
    group = random.integers(groups, size=5000)
    action = random.integers(2, size=groups)[group] if assigned else random.integers(2, size=5000)
    level = random.normal(0, 0.4, groups) if effect is None else effect(np.arange(groups))
    reward = level[group] + random.normal(size=5000)
    return {"state": 0 * group, "action": action, "reward": reward, name: group}


@pytest.mark.parametrize(
    "options",
    [
        {"assigned": True},
        {"assigned": True, "groups": 12},
        {"assigned": False, "groups": 300},
        {"assigned": False, "name": "userId"},
    ],
)
def test_groups_that_earn_alike_must_be_named(options):
    name = options.get("name", "g")
    for seed in range(3):
        with pytest.raises(ValueError, match=f"column '{name}'.*'cluster': '{name}'"):
            read(table := trial(seed, **options))
    assert read(table, cluster=name).episodes.cluster.tolist() == list(table[name])
    assert read(table, cluster=None).episodes.cluster is None


@pytest.mark.parametrize("groups", [5, 25])
def test_the_arms_of_an_experiment_are_no_clusters_unless_they_differ_otherwise(groups):
    for seed in range(3):
        random, episode = np.random.default_rng(seed), np.arange(8000) // 4
        arm, state = random.integers(groups, size=2000)[episode], random.integers(5, size=8000)
        action = random.integers(2, size=(groups, 5))[arm, state]
        table = {"episode": episode, "state": state, "action": action, "arm": arm}
        reward = random.normal(action)
        assert read(table | {"reward": reward}).episodes.num_episodes == 2000
        with pytest.raises(ValueError, match=r"column 'arm'.*act and earn alike"):
            read(table | {"reward": reward + np.linspace(-1, 1, groups)[arm]})


@pytest.mark.parametrize(
    "options",
    [
        {"assigned": False, "name": "region"},
        {"assigned": False, "groups": 200, "effect": lambda x: x / 50, "name": "income"},
        {"assigned": True, "effect": lambda x: 0 * x, "name": "user_id"},
    ],
)
def test_a_covariate_or_a_group_without_effect_is_no_cluster(options):
    for seed in range(3):
        table = trial(seed, **options)
        table["reward"] = table["reward"].round()
        table["profit"] = 10 * table["reward"] - table["action"]
        assert read(table).episodes.num_episodes == 5000


def test_a_long_log_is_judged_on_a_sample(monkeypatch):
    monkeypatch.setattr(spare, "_MOST_ROWS", 400)
    table = funnel(1500)
    side_by_side = table.sort_values("step", kind="stable").assign(t=lambda x: x.step)[[*BARE, "t"]]
    assert found(read(with_extras(side_by_side))) == expected(table)
    for wrong in side_by_side[::-1], side_by_side.sample(frac=1, random_state=0):
        with pytest.raises(ValueError, match="'time': 't'"):
            read(wrong)
    with pytest.raises(ValueError, match=r"\['run', 'episode'\]"):
        read(table[BARE].assign(run=table.episode // 500, episode=table.episode % 500))


@pytest.mark.parametrize("shown", [[], ["next_state"]])
def test_swapped_flags_are_refused(shown):
    table = funnel(400).query("step < 4")
    table = table.assign(truncated=(table.step == 3) & ~table.terminated)
    table = table[[*BARE, "terminated", "truncated", *shown]]
    assert found(jo.logs.read(table)) == expected(table)
    with pytest.raises(ValueError, match=r"'terminated', row .*swapped"):
        jo.logs.read(table, columns={"terminated": "truncated", "truncated": "terminated"})


def test_loss_to_follow_up_is_not_a_swap():
    random = np.random.default_rng(0)
    episode, step = np.indices((500, 6)).reshape(2, -1)
    state = random.integers(3, size=3000)
    lost = (random.random(3000) < 0.05 + 0.05 * state) & (step < 5)
    table = pd.DataFrame({"episode": episode, "state": state, "action": 0, "reward": 1.0 * state})
    table = table.assign(terminated=step == 5, truncated=lost)
    table = table[table.truncated.groupby(episode).cumsum() - lost == 0]
    assert found(jo.logs.read(table)) == expected(table)
