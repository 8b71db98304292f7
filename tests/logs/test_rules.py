"""Policies that are stated by a rule, against the same policies written out."""

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from tests.logs.test_policies import as_dict

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "age": RANDOM.choice([30, 50, 70], 90),
        "sex": RANDOM.choice(["f", "m"], 90),
        "action": RANDOM.choice(["treat", "wait"], 90),
        "reward": RANDOM.normal(size=90),
    }
)
STATES = [(age, sex) for age in (30, 50, 70) for sex in "fm"]
OLD = {(state, "treat" if state[0] > 60 else "wait"): 1 for state in STATES}


def read(table=TABLE, state=("age", "sex"), **columns):
    return jo.logs.read(table, columns={"state": list(state), **columns}, ends="terminated")


@pytest.fixture(scope="module")
def log():
    return read()


def test_every_way_to_state_a_rule_agrees(log):
    old = TABLE.age > 60
    forms = [
        lambda rows: np.where(rows["age"] > 60, "treat", "wait"),
        lambda rows: ["treat" if age > 60 else "wait" for age in rows["age"]],
        lambda rows: {"treat": rows["age"] > 60, "wait": rows["age"] <= 60},
        pd.DataFrame({"Age": [70, 30, 50, 90], "action": ["treat", "wait", "wait", "treat"]}),
        jo.logs.per_row(action=old.map({True: "treat", False: "wait"})),
        jo.logs.per_row({"treat": old, "wait": ~old}),
        jo.logs.per_row(old == (TABLE.action == "treat")),
    ]
    for form in forms:
        assert as_dict(log, form) == OLD


def test_a_policy_may_ignore_the_state(log, tmp_path):
    (path := tmp_path / "policy.csv").write_text("action\ntreat\n")
    for form in path, jo.logs.always("treat"), lambda rows: "treat":
        assert as_dict(log, form) == {(state, "treat"): 1 for state in STATES}
    path.write_text("action,probability\ntreat,0.25\nwait,0.75\n")
    shares = {"treat": 0.25, "wait": 0.75}
    for form in path, jo.logs.always(shares):
        assert as_dict(log, form) == {(s, a): p for s in STATES for a, p in shares.items()}


def test_columns_of_the_source_follow_its_rows_however_they_are_moved(tmp_path):
    table = TABLE.assign(episode=np.arange(90) % 7, p=TABLE.age / 100, q=1 - TABLE.age / 100)
    table.assign(best=np.where(TABLE.age > 60, "treat", "wait")).to_csv(path := tmp_path / "x.csv")
    log = read(path)
    assert as_dict(log, jo.logs.per_row(action="best")) == OLD
    for part in log, log.selected(np.array([5, 1, 2, 3])):
        policy = as_dict(part, jo.logs.per_row({"treat": "p", "wait": table.q}))
        assert [policy[state, "treat"] for state in STATES] == [age / 100 for age, _ in STATES]
    table[1:].to_csv(path)
    with pytest.raises(ValueError, match="has changed"):
        as_dict(log, jo.logs.per_row("p"))


def test_unlogged_actions_share_what_the_logged_ones_leave():
    table = {"state": list("aabb"), "action": list("xxyz"), "reward": [0] * 4}
    policy = as_dict(read(table, ["state"]), jo.logs.per_row([0.5, 0.5, 0.25, 0.75]))
    assert list(policy.values()) == [0.5, 0.25, 0.25, 0.25, 0.75]


def test_a_rule_is_not_asked_about_states_that_only_end_episodes():
    table = {"state": ["a", "b"], "action": [0, 1], "reward": [0, 1], "next_state": ["b", "won"]}
    log = read(table | {"episode": [0, 0]}, ["state"])
    assert as_dict(log, lambda rows: [{"a": 1, "b": 0}[x] for x in rows["state"]]) == {
        ("a", 1): 1,
        ("b", 0): 1,
    }
    assert as_dict(log, lambda rows: rows["state"] == "a") == {("a", 1): 1, ("b", 0): 1}
    assert as_dict(log, lambda rows: np.where(rows["state"] == "a", 1, None)) == {("a", 1): 1}


def test_an_action_of_several_columns():
    log = read(state=["age"], action=["action", "sex"])
    policy = as_dict(log, lambda rows: (np.where(rows["age"] > 60, "treat", "wait"), "f"))
    assert list(policy) == [(30, ("wait", "f")), (50, ("wait", "f")), (70, ("treat", "f"))]


def test_a_shift_keeps_the_rest_as_logged(log):
    half = jo.logs.shift({(30, "f"): "treat"}, 0.5)
    _, [once, twice, none] = jo.logs.read_policies(log, [half, jo.logs.shift(half, 0.5), None])
    assert [x.probabilities.sum(axis=1).tolist() for x in (once, twice, none)] == [
        [share, 0, 0, 0, 0, 0] for share in (0.5, 0.25, 0)
    ]
    with pytest.raises(ValueError, match="share is 20"):
        jo.logs.shift(None, 20)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda rows: rows["weight"], "asks for 'weight', but gets only 'age', 'sex'"),
        (lambda rows: rows["age"] > 60, "only actions that the log never shows.*'treat'"),
        (lambda rows: np.where(rows["age"] > 60, "Treat", "wait"), "'Treat' where the log has"),
        (lambda rows: np.full((6, 2), 0.5), r"shape \(6, 2\).*\{action: probabilities\}"),
        (lambda rows: {"treat": 0.3}, r"state \(age=30, sex='f'\) sum to 0.3"),
        (lambda rows: {"treat": np.nan}, "probability nan"),
        (lambda rows: None, "returned None"),
        (pd.DataFrame({"years": [30], "action": "treat"}), "no column 'age' or 'sex'.*'years'"),
        (pd.DataFrame({"sex": ["female"], "action": "treat"}), "matches no state"),
        (pd.DataFrame({"action": ["treat", "wait"]}), "add the column 'probability'"),
        (jo.logs.per_row(action=TABLE.action), r"differently in two rows of the state \(age="),
        (jo.logs.per_row(np.ones(5)), r"shape \(5,\); expected \(\) or \(90,\)"),
        (jo.logs.per_row("p"), "no column 'p'"),
    ],
)
def test_bad_rules(log, policy, message):
    with pytest.raises(ValueError, match=message):
        as_dict(log, policy)
