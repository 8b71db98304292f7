"""One log in each layout that people save it in."""

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from tests.logs.funnel import BARE, STEP, expected, found, funnel

read = jo.logs.read


def with_closing_rows(table):
    ends = table[table.terminated]
    closing = ends.assign(step=ends.step + 1, state=ends.next_state, action=None, reward=np.nan)
    return pd.concat([table.assign(terminated=False), closing]).sort_values(["episode", "step"])


def paid_on_arrival(table):
    table = with_closing_rows(table)
    return table.assign(reward=table.groupby("episode").reward.shift())


def collapsed(table, name="count"):
    path = table.groupby("episode").apply(lambda x: str(x[STEP].values.tolist()))
    count = path.map(path.value_counts())[~path.duplicated()]
    return table.assign(**{name: table.episode.map(count)}).dropna()[[*BARE, name]]


def outcome_last(table):
    return table.assign(reward=table.reward.where(table.terminated))


LAYOUTS = {
    "flags only": lambda x: x[[*STEP, "terminated"]],
    "flags and next states": lambda x: x.drop(columns=["episode", "step"]),
    "steps that restart": lambda x: x[["step", *STEP]],
    "closing row": lambda x: with_closing_rows(x)[[*BARE, "step"]],
    "closing row with the flag": lambda x: with_closing_rows(x)[[*STEP, "terminated"]],
    "closing row without steps": lambda x: with_closing_rows(x)[BARE].fillna({"reward": 0}),
    "reward on arrival": lambda x: paid_on_arrival(x)[BARE],
    "outcome on the closing row": lambda x: outcome_last(paid_on_arrival(x))[BARE],
    "outcome last": lambda x: outcome_last(x)[BARE],
    "count": collapsed,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_as_the_clean_one(layout, tmp_path):
    for seed, blank in enumerate([None, "", "NA"]):
        table = LAYOUTS[layout](clean := funnel(seed=seed))
        if blank is not None:
            table.to_csv(table := tmp_path / "log.csv", index=False, na_rep=blank)
        log = read(table, ends="terminated")
        assert (found(log), log.unused) == (expected(clean), {})
        assert (log.episodes.initial_state == log.states.index("new")).all()


def test_a_closing_row_shows_where_a_cut_episode_went():
    log = read(with_closing_rows(funnel())[BARE], ends="truncated")
    assert [log.states[s] for s in log.episodes.next_state] == list(funnel().next_state)


def test_rewards_on_closing_and_other_rows_are_ambiguous():
    table = with_closing_rows(funnel())[BARE].assign(reward=1)
    with pytest.raises(ValueError, match=r"'reward'.*which step earned"):
        read(table, ends="terminated")


def test_a_cut_episode_has_no_outcome_yet_but_a_finished_one_needs_it():
    table = outcome_last(funnel())[[*BARE, "terminated"]]
    lost = table.index[table.terminated][3]
    table.loc[lost, "reward"] = np.nan
    with pytest.raises(ValueError, match=f"'reward', row {lost} .*missing"):
        read(table)
    table.loc[lost, "terminated"] = False
    assert read(table).episodes.reward.tolist() == table.reward.fillna(0).tolist()


def test_numpys_savetxt(tmp_path):
    table = funnel()[BARE].assign(
        state=lambda x: x.state == "warm", action=lambda x: x.action == "call"
    )
    for options in [{"delimiter": ","}, {"delimiter": " "}, {"delimiter": ",", "fmt": "%.2f"}]:
        header = options["delimiter"].join(BARE)
        np.savetxt(path := tmp_path / "log.txt", table.to_numpy(float), header=header, **options)
        log, [policy] = jo.logs.read_policies(read(path, ends="terminated"), [{0: 1, 1: 1}])
        assert policy.probabilities.tolist() == [[0, 1], [0, 1]]
        assert log.counts.visits.tolist() == pd.crosstab(table.state, table.action).values.tolist()


@pytest.mark.parametrize("flags", [True, False])
def test_shuffled_transitions_have_the_counts_but_no_starts(flags):
    table = funnel().sample(frac=1, random_state=0)[[*STEP, "next_state", *["terminated"] * flags]]
    log, clean = read(table, ends="terminated"), read(funnel())
    np.testing.assert_equal(vars(log.counts.cells), vars(clean.counts.cells))
    np.testing.assert_equal(vars(log.counts.layout), vars(clean.counts.layout))
    assert not log.counts.starts.any()
    with pytest.raises(ValueError, match="initial='"):
        jo.evaluate(log, {"new": "call", "warm": "call"}, 1)


def test_shuffled_transitions_with_other_columns():
    table = funnel().sample(frac=1, random_state=0)
    assert read(table.drop(columns="episode")).counts.starts.tolist() == [0, 60, 0, 0]
    with pytest.raises(ValueError, match=r"'next_state'.*'episode': None"):
        read(table[~table.terminated].drop(columns="step"))
    with pytest.raises(ValueError, match="none says whether it ended"):
        read(table[[*STEP, "next_state"]])


def test_each_row_may_be_a_decision_or_all_one_path():
    table = funnel()[STEP]
    with pytest.raises(ValueError, match="nothing tells where episodes end"):
        read(table)
    for log in read(table, ends="terminated"), read(table, columns={"episode": None}):
        assert (log.episodes.lengths == 1).all()
        assert log.episodes.terminated.all()
    assert read(table.assign(next_state="over"), ends="terminated").counts.starts.sum() == len(
        table
    )
    assert read(table, ends="truncated").episodes.lengths.tolist() == [len(table)]


def test_a_log_without_actions_takes_no_policy():
    log = read(funnel().rename(columns={"action": "offer"}))
    assert log.counts.visits[:, 0].sum() == len(funnel())
    with pytest.raises(ValueError, match="no column 'action'"):
        jo.logs.read_policies(log, [{"new": "call"}])


def test_a_column_named_count_may_count_something_else():
    table, clean = funnel()[BARE], expected(funnel())
    assert found(read(table.assign(count=funnel().step + 1), ends="terminated")) == clean
    table = table.assign(count=table.episode % 3)
    with pytest.raises(ValueError, match=r"'count', row .*identical.*'count': None"):
        read(table, ends="terminated")
    assert found(read(table, columns={"count": None}, ends="terminated")) == clean
    log = read(table, columns={"count": "count"}, ends="terminated")
    assert log.episodes.capacity == table["count"].sum()
    assert log.unused == {"rows whose count is 0": (table["count"] == 0).sum()}


@pytest.mark.parametrize(
    ("count", "message"),
    [(0.5, "no number of episodes"), (10**9, "limit is 50,000,000"), (funnel().step, "changes")],
)
def test_bad_counts(count, message):
    with pytest.raises(ValueError, match=message):
        read(funnel().assign(n=count), columns={"count": "n"})


def test_a_count_by_another_name_is_not_passed_over():
    table = collapsed(funnel(), "n")
    clicks = {"state": [0] * 4, "action": [0, 0, 1, 1], "reward": [0, 1] * 2, "n": [9, 1, 8, 2]}
    for source in table, clicks:
        with pytest.raises(ValueError, match="'count': 'n'"):
            read(source, ends="terminated")
    assert found(read(table, columns={"count": "n"}, ends="terminated")) == expected(funnel())


@pytest.mark.parametrize("fault", ["state", "action", "reward", "terminated", "gap"])
@pytest.mark.parametrize("shown", [[], ["next_state"]])
def test_an_episode_can_be_cut_at_a_missing_value(fault, shown):
    clean = funnel().query("episode < 30")
    bad = (clean.step == 1) & ~clean.terminated
    table = (
        clean[~bad]
        if fault == "gap"
        else clean.assign(**{fault: clean[fault].astype(object).mask(bad)})
    )
    table = table[[*BARE, "step", "terminated", *shown]]
    with pytest.raises(ValueError, match="missing='cut'"):
        read(table)
    log, kept = read(table, missing="cut"), clean[~bad.groupby(clean.episode).cummax()]
    assert found(log) == expected(kept)
    assert list(log.unused.values()) == [len(table) - len(kept)]
    visible = shown or fault not in ("state", "gap")
    following = [
        log.states[s] if s >= 0 else None for s in log.episodes.next_state[log.episodes.truncated]
    ]
    assert following == [x if visible else None for x in clean.state[bad]]


def test_the_reward_may_be_computed_from_other_columns(tmp_path):
    table = funnel().assign(price=lambda x: x.reward * 100.5).drop(columns="reward")
    table.to_csv(path := tmp_path / "log.csv", sep=";", decimal=",")
    log = read(path, columns={"reward": lambda x: x["price"] - (x["action"] == "call")})
    assert log.episodes.reward.tolist() == list(table.price - (table.action == "call"))
    with pytest.raises(ValueError, match="no column 'cost'"):
        read(path, columns={"reward": lambda x: x["cost"]})
    with pytest.raises(ValueError, match="a number for each of the"):
        read(path, columns={"reward": lambda x: [1, 2]})
