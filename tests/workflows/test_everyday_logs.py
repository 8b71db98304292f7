"""Logs and policies as people have them, through the workflows and the command."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.logs import narrowing
from tests.helpers import public_data
from tests.logs.funnel import funnel, with_extras

CALL = {"new": "call", "warm": "call"}


def solved(table, share=1.0):
    """Return the funnel's value if `share` of the decisions are "call" and the rest as logged."""
    called = table.action == "call"
    logged = called.groupby(table.state).transform("mean")
    weight = (share * called / logged + 1 - share) / table.groupby("state").state.transform("size")
    moves = pd.crosstab(table.state, table.next_state, weight, aggfunc="sum").fillna(0)
    paid = (weight * table.reward).groupby(table.state).sum()
    return np.linalg.solve(np.eye(2) - moves[["new", "warm"]], paid)[0]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with_extras(funnel()).to_csv("log.csv", index=False)

    def run(name, *options, log="log.csv"):
        status = main([name, log, "--discount", "1", "--json", *options])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: np.where(rows["state"] == "lost", "mail", "call"),
        lambda rows: {"call": 1},
        jo.logs.always("call"),
        jo.logs.per_row(action="advice"),
        pd.DataFrame({"action": ["call"]}),
    ],
)
def test_every_form_of_a_policy_has_the_same_value(policy):
    table = with_extras(funnel()).assign(advice="call")
    assert jo.evaluate(table, policy, 1).value == pytest.approx(solved(table))


def test_a_plan_takes_a_rule_or_no_policy_but_no_shift(command):
    plan = command("plan", "--always", "call", "--width", "1")
    assert plan["episodes"] == jo.plan(funnel(), CALL, 1, width=1).episodes
    as_logged = command("plan", "--width", "1")
    wanted = 60 * (2 * 1.96 * funnel().groupby("episode").reward.sum().std() / 60**0.5) ** 2
    assert as_logged["episodes"] + 60 == pytest.approx(wanted, rel=0.15)
    with pytest.raises(ValueError, match="give the whole policy"):
        jo.plan(funnel(), jo.logs.shift(CALL, 0.5), 1, width=1)


def test_without_a_policy_the_report_is_of_the_logged_behavior(command):
    returns = funnel().groupby("episode").reward.sum()
    for table in funnel(), funnel().drop(columns="action"):
        report = jo.evaluate(table, discount=1, return_range=(0, 10))
        assert report.value == pytest.approx(returns.mean())
        assert report.stderr == pytest.approx(returns.sem(), rel=0.05)
        assert (report.gain, report.certified) == (None, None)
        assert not re.search(r"^ *(policy|gain)", str(report), re.MULTILINE)
    assert command("evaluate")["value"] == pytest.approx(returns.mean())
    with pytest.raises(ValueError, match="10"):
        jo.evaluate(funnel(), discount=1, reward_range=(0, 1))


def test_one_flag_says_always_and_another_shifts(command):
    assert command("evaluate", "--always", "call")["value"] == pytest.approx(solved(funnel()))
    both = command("evaluate", "--always", "call", "--always", "mail", "--share", "0.3")
    assert both["reports"]["always call"]["value"] == pytest.approx(solved(funnel(), 0.3))
    assert "need a policy" in command("evaluate", "--share", "0.3")
    assert "never shows, such as 'cal'" in command("evaluate", "--always", "cal")


def test_a_shift_of_one_decision_gains_its_share_with_its_share_of_the_error():
    random = np.random.default_rng(0)
    state, action = random.integers(2, size=(2, 4000))
    table = {"state": state, "action": action, "reward": random.normal(3 * action * state)}
    always = jo.logs.always(1)
    found = jo.compare(
        table, {"all": always, "some": jo.logs.shift(always, 0.1)}, ends="terminated"
    )
    whole, part = found.differences["all"], found.differences["some"]
    assert part.value == pytest.approx(0.1 * whole.value)
    assert part.stderr == pytest.approx(0.1 * whole.stderr, rel=0.01)


def test_a_shift_is_refused_if_the_logger_saw_more_than_the_state():
    random = np.random.default_rng(0)
    sick = random.random(4000) < 0.5
    chance = np.where(sick, 0.8, 0.2)
    treated = random.random(4000) < chance
    table = {"state": [0] * 4000, "action": treated, "reward": 0.1 * treated - sick}
    table["behavior_probability"] = np.where(treated, chance, 1 - chance)
    some = jo.logs.shift(jo.logs.always(True), 0.1)
    with pytest.raises(ValueError, match="went by more than the state"):
        jo.evaluate(table, some, ends="terminated")
    with pytest.raises(ValueError, match="no bootstrap"):
        jo.evaluate(table, some, ends="terminated", bootstrap=100)


def test_a_policy_that_omits_a_state_gets_no_leave_from_another():
    with pytest.raises(ValueError, match="'short' reaches states for which it gives no action"):
        jo.compare(funnel(), {"short": {"new": "call"}, "as now": None}, 1)


@pytest.mark.parametrize(
    "words", [["evaluate"], ["improve"], ["plan", "--always", "call", "--width", "2"]]
)
def test_every_command_can_cut_at_a_missing_value(words, command):
    table = funnel()
    table.assign(reward=table.reward.mask(table.index == 5)).to_csv("holed.csv", index=False)
    assert "--missing cut" in command(*words, log="holed.csv")
    assert command(*words, "--missing", "cut", log="holed.csv")["discount"] == 1


def test_a_policy_on_a_built_state_is_found_saved_and_applied(command):
    random = np.random.default_rng(0)
    age, drug = random.integers(20, 80, 2000).repeat(2), random.choice(["treat", "wait"], 4000)
    reward = (drug == "treat") * np.sign(age - 49.5) + random.normal(size=4000)
    visits = {"episode": np.arange(4000) // 2, "age": age, "drug": drug, "reward": reward}
    pd.DataFrame(visits).to_csv("visits.csv", index=False)
    options = "--ends", "terminated", "--columns", "state=bin(age,40,50),step(),action=drug"
    found = command("improve", *options, "--csv", "better.csv", log="visits.csv")
    assert found["policy"]["age=[50, inf), step=0"] == {"treat": 1}
    today = {"episode": ["ann", "ann", "bo"], "age": [71, 71, 23]}
    assert jo.logs.decide("better.csv", today) == [{"treat": 1}, {"treat": 1}, {"wait": 1}]
    again = command("evaluate", *options, "--policy", "better.csv", log="visits.csv")
    assert again["interval"][0] < 1 < again["interval"][1]
    other = "--ends", "terminated", "--columns", "state=bin(age,45),step(),action=drug"
    advice = command("evaluate", *other, "--policy", "better.csv", log="visits.csv")
    assert "--columns 'state=bin(age, 40, 50),step()'" in advice
    old = command("evaluate", *other, "--initial", "[45, inf),0", log="visits.csv")
    returns = reward.reshape(-1, 2).sum(axis=1)
    assert old["value"] == pytest.approx(returns[age[::2] >= 45].mean())


def test_a_policy_or_a_start_must_have_the_parts_and_the_bins_of_the_log():
    table = {"age": [30, 70], "sex": ["f", "m"], "action": [0, 1], "reward": [0, 1]}
    log = jo.logs.read(table, columns={"state": ["sex", "bin(age, 50)"]}, ends="terminated")
    with pytest.raises(ValueError, match="none of the bins"):
        jo.evaluate(log, {("m", "[49, inf)"): 1}, follow_logged=True)
    with pytest.raises(ValueError, match="initial has the state 'f', but the log's are like"):
        jo.improve(log, initial="f")
    with pytest.raises(ValueError, match="no column 'action'"):
        jo.improve(funnel().drop(columns="action"), 1)


def test_false_in_a_text_file_is_false_to_a_rule(command):
    table = funnel()
    table.assign(state=table.state == "warm").drop(columns="next_state").to_csv("warm.csv")
    found = jo.evaluate("warm.csv", lambda rows: np.where(rows["state"], "call", "mail"), 1)
    assert found.value == pytest.approx(jo.evaluate(table, CALL | {"new": "mail"}, 1).value)


def test_an_action_of_several_columns_on_the_command_line(command):
    found = command("evaluate", "--columns", "action=action,version", "--always", "call,3")
    assert found["value"] == pytest.approx(solved(funnel()))


@pytest.mark.parametrize("log", [".", "*.csv"])
def test_no_file_of_an_input_folder_is_written(log, command):
    assert "would overwrite the input" in command("evaluate", "--csv", "log.csv", log=log)


def wide_log():
    random = np.random.default_rng(0)
    state = random.integers(30, size=600)
    action = (7 * state + random.integers(3, size=600)) % 60
    reward = random.normal(action % 3)
    return {"episode": np.arange(600) // 4, "state": state, "action": action, "reward": reward}


def test_states_that_number_their_own_actions_give_the_same_report(monkeypatch):
    def rule(rows):
        return {0: 0.1, 59: 0.9 * (rows["state"] > 28)} | {
            7 * s % 60 + 1: 0.9 * (rows["state"] == s) for s in range(29)
        }

    def report():
        return jo.evaluate(wide_log(), rule, 0.9, ends="truncated")

    whole = report()
    monkeypatch.setattr(narrowing, "WIDE_FROM", 0)
    narrow = report()
    assert narrow.pairs.visits.shape[1] < 10 < whole.pairs.visits.shape[1]
    for name in "value", "stderr", "interval", "unseen_probability", "occupancy", "visits":
        np.testing.assert_allclose(getattr(narrow, name), getattr(whole, name), atol=1e-9)
    assert narrow.gain.interval == pytest.approx(whole.gain.interval)
    for name in "unseen", "variance_sources":
        ours, theirs = (getattr(x, name)[0] for x in (narrow, whole))
        assert (ours.state, ours.action) == (theirs.state, theirs.action)


@pytest.mark.slow
def test_they_give_the_same_improvement_too(monkeypatch):
    def better():
        return jo.improve(wide_log(), 0.9, ends="truncated", allowed={3: [21, 22]})

    whole = better()
    monkeypatch.setattr(narrowing, "WIDE_FROM", 0)
    narrow = better()
    assert narrow.report.pairs.slots is not None
    assert narrow.held_out.slots is None
    assert narrow.policy.keys() == whole.policy.keys()
    assert all(narrow.policy[s] == pytest.approx(row) for s, row in whole.policy.items())
    assert narrow.report.gain.value == pytest.approx(whole.report.gain.value)
    assert narrow.changes[0].action == whole.changes[0].action


@pytest.mark.slow
def test_and_the_same_plan(monkeypatch, tmp_path):
    def plan():
        return jo.plan(wide_log(), lambda x: 7 * x["state"] % 60, 0.9, width=0.5, ends="truncated")

    whole = plan()
    monkeypatch.setattr(narrowing, "WIDE_FROM", 0)
    narrow = plan()
    assert set(whole.options) - set(narrow.options) == {"logged", "uniform"}
    assert narrow.episodes == pytest.approx(whole.episodes, rel=0.01)
    np.testing.assert_allclose(narrow.probabilities, whole.probabilities, atol=0.01)
    assert narrow.lacking[0].action == whole.lacking[0].action
    narrow.to_csv(tmp_path / "plan.csv")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("codiacs_smart.csv", r"policy +15\.4 +6\.0 "), ("rust_bus.csv", "104 episodes, 8,260 steps")],
)
def test_the_manual_reads_public_data_as_shipped(name, expected, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "logs.md").read_text(encoding="utf-8")
    [code] = [x for x in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if name in x]
    assert len(code.splitlines()) <= 5
    monkeypatch.chdir(public_data(name).parent)
    exec(code, {"jo": jo, "np": np})
    assert re.search(expected, capsys.readouterr().out)
