"""Trials that are stored with one row for each patient."""

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from tests.logs.funnel import found
from tests.logs.test_policies import as_dict

NONE = "(none)"
TRIAL = pd.DataFrame(
    {
        "age": [30, 70, 50],
        "first": ["pill", "talk", "pill"],
        "cost": [-1, -2, -1],
        "better": [0, 0, 1],
        "second": ["talk", "both", None],
        "score": [5, 7, 9],
    }
)
STAGES = [
    {"state": jo.logs.binned("age", [60]), "action": "first", "reward": "cost"},
    {"state": ["first", "better"], "action": "second", "reward": "score"},
]
YOUNG, OLD = (1, "[-inf, 60)", NONE, NONE), (1, "[60, inf)", NONE, NONE)


@pytest.mark.parametrize("blank", [None, "", "NA"])
def test_each_stage_is_a_step_and_one_that_is_skipped_passes_its_reward_back(blank, tmp_path):
    TRIAL.to_csv(path := tmp_path / "trial.csv", na_rep=blank or "")
    assert found(jo.logs.from_wide(TRIAL if blank is None else path, STAGES)) == [
        [(YOUNG, "pill", -1, False), ((2, NONE, "pill", 0), "talk", 5, True)],
        [(YOUNG, "pill", 8, True)],
        [(OLD, "talk", -2, False), ((2, NONE, "talk", 0), "both", 7, True)],
    ]


def test_a_rule_sees_the_stage_and_its_columns():
    def rule(rows):
        return np.where(
            rows["stage"] == 1, np.where(rows["age"] >= 60, "pill", "talk"), rows["first"]
        )

    policy = as_dict(jo.logs.from_wide(TRIAL, STAGES), rule)
    assert [action for _, action in policy] == ["talk", "pill", "pill", "talk"]


def test_an_episode_that_stops_without_an_outcome_needs_its_end():
    lost = TRIAL.assign(score=[5, 7, None])
    with pytest.raises(ValueError, match=r"'score', row 2 .*ends='truncated'"):
        jo.logs.from_wide(lost, STAGES)
    for ends in "terminated", "truncated":
        x = jo.logs.from_wide(lost, STAGES, ends=ends).episodes
        assert (x.reward[-1], x.terminated[-1]) == (-1, ends == "terminated")


def test_a_missing_outcome_is_an_error_or_a_cut():
    table = TRIAL.assign(score=[None, 7, 9])
    with pytest.raises(ValueError, match=r"'score', row 0 .*missing='cut'"):
        jo.logs.from_wide(table, STAGES)
    log = jo.logs.from_wide(table, STAGES, missing="cut")
    assert (log.episodes.lengths.tolist(), log.episodes.truncated[0]) == ([1, 2, 1], True)


def test_clusters_counts_and_probabilities():
    stages = [stage | {"behavior_probability": p} for stage, p in zip(STAGES, "pq", strict=True)]
    table = TRIAL.assign(site=list("xyx"), n=[2, 1, 1], p=0.5, q=[0.25, 0.25, None])
    x = jo.logs.from_wide(table, stages, columns={"cluster": "site", "count": "n"}).episodes
    assert x.cluster.tolist() == [0, 0, 1, 0]
    assert x.behavior_probability.tolist() == [0.5, 0.25] * 3 + [0.5]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "needs one action"),
        (["first"], r"stages\[0\] is 'first'"),
        ([{"action": "first"}], "no stage has a reward"),
        ([{"action": "third", "reward": "score"}], "no column 'third'"),
        ([{"action": "second", "reward": "score"}], "'second', row 2 .*missing"),
    ],
)
def test_bad_stages(stages, message):
    with pytest.raises(ValueError, match=message):
        jo.logs.from_wide(TRIAL, stages)
