"""Every form of one log with features gives the same rows, and a rule keeps its meaning."""

import dataclasses
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.logs.conditions import Condition, candidates, tightest
from jaxoff.logs.features import Feature, FeatureRows
from jaxoff.logs.points import Inputs, points, read_choices

NAMES = ["age", "ward"]
STORED = Path(__file__).parents[1] / "stored" / "rule_v1.json"


def clean(episodes=40):
    """Three steps each. The fourth row is what followed them."""
    random = np.random.default_rng(0)
    episode, step = np.divmod(np.arange(4 * episodes), 4)
    return pd.DataFrame({
        "episode": episode, "step": step, "age": random.uniform(20, 90, len(step)).round(3),
        "ward": random.choice(["north", "south"], len(step)),
        "action": random.choice(["treat", "wait"], len(step)), "reward": 1.0 * step,
    })  # fmt: skip


def with_next(table):
    table = table.assign(**{f"next_{x}": table[x].shift(-1) for x in NAMES})
    return table[table.step < 3]


def closing(table):
    return table.assign(
        action=table.action.mask(table.step == 3), reward=table.reward.mask(table.step == 3)
    )


def transitions(log):
    found = points(log, None)
    x, rows = found.episodes, FeatureRows(found.columns)
    labels = list(zip(rows["age"].tolist(), rows["ward"].tolist(), strict=True))
    steps = zip(x.state, x.action, x.reward, x.next_state, strict=True)
    seen = sorted(
        (labels[s], log.actions[a], r, labels[n] if n >= 0 else None) for s, a, r, n in steps
    )
    return seen, sorted(labels[s] for s in x.initial_state if s >= 0)


def expected(table, closed=True):
    labels = list(zip(table.age, table.ward, strict=True))
    steps = [
        (labels[i], x.action, x.reward, labels[i + 1] if closed or x.step < 2 else None)
        for i, x in table.iterrows()
        if x.step < 3
    ]
    return sorted(steps), sorted(labels[::4])


@pytest.mark.parametrize(
    "form",
    [
        closing,
        with_next,
        lambda x: with_next(x).sample(frac=1, random_state=0),
        lambda x: with_next(x).sample(frac=1, random_state=0).drop(columns="episode"),
        lambda x: closing(x)[::-1].rename(columns=str.upper),
    ],
)
def test_each_layout_gives_the_same_transitions(form, tmp_path):
    form(clean()).to_csv(path := tmp_path / "log.csv", index=False, sep=";")
    assert transitions(jo.logs.read(path, features=NAMES, ends="truncated")) == expected(clean())


def test_a_last_step_without_a_successor_is_censored():
    log = jo.logs.read(clean().query("step < 3"), features=NAMES, ends="truncated")
    assert transitions(log) == expected(clean(), closed=False)


def test_a_subset_keeps_its_own_rows():
    log = jo.logs.read(closing(clean()), features=NAMES, ends="truncated")
    assert transitions(log.selected(np.arange(10)[::-1])) == expected(clean()[:40])


def test_vector_observations_become_features():
    seen = np.random.default_rng(0).normal(size=(50, 4, 2)).astype(np.float32)
    flags = np.zeros(3, bool)
    log = jo.logs.from_minari([
        SimpleNamespace(
            id=i, observations=x, actions=np.arange(3) % 2, rewards=np.ones(3),
            terminations=flags, truncations=flags,
        )
        for i, x in enumerate(seen)
    ])  # fmt: skip
    found = points(log, None)
    matrix = FeatureRows(found.columns)["features"]
    np.testing.assert_array_equal(matrix[found.episodes.state], seen[:, :3].reshape(-1, 2))
    np.testing.assert_array_equal(matrix[found.episodes.next_state], seen[:, 1:].reshape(-1, 2))
    with pytest.raises(ValueError, match="has features"):
        _ = log.counts


def test_every_form_of_a_policy_gives_the_same_probabilities():
    table = clean().query("step < 3").assign(p=lambda x: 1.0 * (x.ward == "north"))
    log = jo.logs.read(table, features=["age"], columns={"state": "ward"}, ends="terminated")
    case = {"if": [["ward", "is", "north"]], "then": "treat"}, {"if": [], "then": "wait"}
    policies = [
        {"north": "treat", "south": "wait"},
        lambda rows: np.where(rows["ward"] == "north", "treat", "wait"),
        lambda rows: {"wait": 1.0 * (rows["ward"] != "north"), "treat": rows["ward"] == "north"},
        lambda rows: np.eye(2)[1 * (rows["ward"] != "north")],
        jo.logs.per_row({"treat": "p", "wait": 1 - table.p.to_numpy()}),
        jo.logs.per_row(np.where(table.action == "treat", table.p, 1 - table.p)),
        jo.logs.Rule.from_json(json.dumps({"format": "jaxoff-rule", "version": 1, "cases": case})),
    ]
    *plain, shifted = read_choices(
        points(log, None), [*policies, jo.logs.shift(policies[0], 0.25)]
    )[1]
    for choice in plain:
        np.testing.assert_array_equal(choice.probabilities, np.stack([table.p, 1 - table.p], 1))
    np.testing.assert_array_equal(shifted.probabilities, plain[0].probabilities / 4)


def test_inputs_do_not_depend_on_units_and_an_outlier_does_not_flatten_them():
    x = np.append(np.random.default_rng(0).normal(size=999), [1e9, np.nan])
    first, second = (Inputs.of({"x": Feature(y)}, [])(np.arange(1001)) for y in (x, 1e6 + 50 * x))
    np.testing.assert_allclose(first, second, atol=1e-4)
    assert first[:999, 0].std() > 0.3
    assert first[:, 1].argmax() == 1000


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"features": ["height"]}, "no column 'height'"),
        ({}, {"features": ["age", "reward"]}, "'reward' is the reward"),
        ({"age": np.inf}, {}, "column 'age'.*not a finite number"),
        ({"next_age": 1.0, "next_ward": "north"}, {}, "differ from the next row"),
        ({}, {"bootstrap": 100}, "bootstrap is for a table"),
        ({}, {"discount": 1}, "no episode of the log ends"),
        ({}, {"horizon": 5000}, "the limit is 1,000"),
        ({}, {"policy": lambda rows: rows["height"]}, "asks for 'height'"),
        ({}, {"policy": lambda rows: "Treat"}, "Treat"),
        ({}, {"policy": lambda rows: {"treat": rows["age"]}}, "where age=.*sum to 1"),
        ({}, {"policy": lambda rows: {"treat": rows["age"] > 50}}, "gives no action where age="),
    ],
)
def test_bad_input_is_refused(change, options, message):
    usual = {"policy": jo.logs.always("treat"), "discount": 0.9, "features": NAMES}
    with pytest.raises(ValueError, match=message):
        jo.evaluate(clean().assign(**change), **usual | options, ends="truncated")


def test_a_first_cell_does_not_decide_what_a_column_holds(tmp_path):
    def read(**first):
        table = clean().astype({"age": object})
        table.loc[0, list(first)] = list(first.values())
        table.to_csv(tmp_path / "log.csv", index=False)
        return jo.logs.read(tmp_path / "log.csv", features=NAMES, ends="truncated").features

    np.testing.assert_array_equal(
        read(age="NaN").columns["age"].values[:2], [np.nan, clean().age[1]]
    )
    with pytest.raises(ValueError, match="'about 50' is not a finite number"):
        read(age="about 50")
    with pytest.raises(ValueError, match="'North' differs from 'north'"):
        read(ward="North")


def test_a_column_of_ids_is_no_category():
    table = clean(200).assign(ward=lambda x: "bed " + x.index.astype(str))
    with pytest.raises(ValueError, match="'ward' has 800 different values"):
        jo.evaluate(table, None, 0.9, features=NAMES, ends="truncated")


def test_a_stored_rule_of_version_1_decides_as_it_did(tmp_path):
    rule = jo.logs.Rule.load(STORED)
    (path := tmp_path / "rows.csv").write_text(
        "Ward,age,dose\nnorth,60,1\nsouth,,1\nnorth,85,NA\nnorth,,1\nsouth,60.5,1\n"
    )
    assert rule.decide(path) == [{"wait": 1}, {"treat": 1}, {"treat": 1}, {}, {}]
    assert rule.to_json() == STORED.read_text()
    assert dataclasses.replace(rule, cases=()).decide(path) == [{}] * 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("jaxoff-rule", "other", "is no rule"),
        ('"<=", 60', '"<=", "sixty"', "case 1: '<=' needs a number"),
        ('"is not"', '"like"', "case 2: expected"),
        ("\n]}", "", "is no JSON"),
    ],
)
def test_a_damaged_rule_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        jo.logs.Rule.from_json(STORED.read_text().replace(old, new))


@pytest.mark.parametrize("seed", range(5))
def test_a_path_and_its_tightest_form_hold_on_the_same_rows(seed):
    random = np.random.default_rng(seed)
    numbers = np.where(random.random(300) < 0.1, np.nan, random.normal(size=300) * 10.0**seed)
    columns = {"x": Feature(numbers), "c": Feature(random.integers(-1, 3, 300), "abc")}
    asked, path, rows = list(candidates(columns)), [], np.ones(300, bool)
    for _ in range(6):
        splits = [x for x in asked if 0 < x.holds(columns[x.column])[rows].mean() < 1]
        chosen = splits[random.integers(len(splits))]
        other = chosen.opposite(columns[chosen.column])
        assert (other.holds(columns[other.column]) != chosen.holds(columns[chosen.column])).all()
        path.append(max(chosen, other, key=lambda x: x.holds(columns[x.column])[rows].sum()))
        rows &= path[-1].holds(columns[path[-1].column])
    assert (np.all([x.holds(columns[x.column]) for x in tightest(path)], axis=0) == rows).all()
    assert str(Condition("a\nb", "<=", 0.5)) == "'a\\nb' <= 0.5"
