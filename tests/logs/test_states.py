"""States that are built from raw columns, against the same states built in pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.logs import binned, decide, previous, step_number
from tests.logs.test_policies import as_dict

STATE = [
    binned("bp", [110, 130.5]),
    previous("action"),
    previous(binned("bp", [120]), 2),
    step_number(2),
]
COLUMNS = {"episode": "patient", "step": "visit", "action": "drug", "state": STATE}


def visits(seed=0):
    random = np.random.default_rng(seed)
    patient = np.repeat(np.arange(40), random.integers(1, 6, 40))
    table = pd.DataFrame({"patient": patient, "bp": random.normal(120, 15, len(patient)).round()})
    drug, reward = random.choice(["a", "b"], len(table)), random.normal(size=len(table))
    return table.assign(visit=table.groupby("patient").cumcount() + 1, drug=drug, reward=reward)


def by_hand(table):
    def cut(x, edges, names):
        return pd.cut(x, [-np.inf, *edges, np.inf], right=False, labels=names).astype(object)

    earlier = table.groupby("patient")
    parts = [
        cut(table.bp, [110, 130.5], ["[-inf, 110)", "[110, 130.5)", "[130.5, inf)"]),
        earlier.drug.shift(),
        cut(earlier.bp.shift(2), [120], ["[-inf, 120)", "[120, inf)"]),
        (table.visit - 1).clip(upper=2),
    ]
    return list(zip(*(x.fillna("(none)") for x in parts), strict=True))


def read(table, **columns):
    return jo.logs.read(table, columns=COLUMNS | columns, ends="truncated")


def states(log, which="state"):
    return [log.states[s] if s >= 0 else None for s in getattr(log.episodes, which)]


@pytest.mark.parametrize("seed", range(3))
def test_parts_agree_with_pandas_in_any_order_of_the_rows(seed):
    table = visits(seed)
    assert states(read(table.sample(frac=1, random_state=seed))) == by_hand(table)


def test_the_next_state_is_built_alike():
    table = visits()
    table = table.assign(next_bp=table.groupby("patient").bp.shift(-1))
    later = [x for x, visit in zip(by_hand(table), table.visit, strict=True) if visit > 1]
    assert states(read(table.dropna()), "next_state") == later


def test_an_episode_that_is_joined_late_keeps_its_step_but_lacks_its_past():
    table = visits().query("not (patient == 0 and visit < 3)")
    assert states(read(table))[0][1:] == ("(unknown)", "(unknown)", 2)


def test_quantiles_become_edges():
    table = visits().assign(bp=lambda x: np.arange(len(x))).head(100)
    log = read(table, state=binned("bp", 4))
    assert log.columns["state"] == ["bin(bp, 25, 50, 75)"]
    assert log.counts.visits.sum(axis=1).tolist() == [25] * 4


def test_a_state_shows_its_names_and_is_still_a_tuple():
    state = pickle.loads(pickle.dumps(read(visits()))).states[0]
    assert state == ("[-inf, 110)", "(none)", "(none)", 0)
    assert str(state) == "bp=[-inf, 110), previous_drug=(none), previous_2_bp=(none), step=0"


def test_a_rule_sees_the_numbers_behind_the_bins():
    log = read(visits())

    def rule(threshold):
        return lambda x: np.where((x["bp"] >= threshold) | (x["previous_2_bp"] >= 120), "a", "b")

    high = {s: s[0] == "[130.5, inf)" or s[2] == "[120, inf)" for s in log.states}
    assert as_dict(log, rule(130.5)) == {(s, "a" if x else "b"): 1 for s, x in high.items()}
    with pytest.raises(ValueError, match=r"bp='\[110, 130.5\)'.*edges of the bins"):
        as_dict(log, rule(125))


def test_a_policy_is_applied_to_new_raw_rows():
    log, new = read(visits()), visits(1)
    policy = {state: {"ab"[i % 2]: 1.0} for i, state in enumerate(log.states[1:])}
    wanted = [policy.get(state, {}) for state in by_hand(new)]
    new.loc[new.groupby("patient").tail(1).index, "drug"] = None
    raw = new.drop(columns="reward")[::-1]
    assert decide(policy, raw, columns=COLUMNS) == wanted[::-1]
    assert {} in wanted
    with pytest.raises(ValueError, match="rows from its start"):
        decide(policy, raw.query("visit > 1"), columns=COLUMNS)
    with pytest.raises(ValueError, match="no column 'episode'"):
        decide(policy, raw, columns={"state": previous("drug")})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("bin(bp, 3, 2)", "rising order"),
        ("bin(bp)", "finite edges"),
        ("previous(bp, 0)", "whole number"),
        ("bin(drug, 1)", "'drug', row 0 .*not a finite number"),
        ("bin(pulse, 1)", "no column 'pulse'"),
        (["bp", "bin(bp, 1)"], "one name"),
    ],
)
def test_bad_parts(state, message):
    with pytest.raises(ValueError, match=message):
        read(visits(), state=state)


def test_a_columns_own_name_wins_and_may_hold_anything():
    table = visits().rename(columns={"bp": "bp (mm, Hg)"}).assign(**{"bin(x, 1)": "odd"})
    log = read(table, state=["bin(x, 1)", binned("bp (mm, Hg)", [-1e-9])])
    assert log.states == (("odd", "[-1e-09, inf)"),)
