"""`evaluate`, `compare` and `improve` with features, against values known in closed form."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxoff as jo
from experiments.features.problems import DEVELOP
from jaxoff.cli.main import main
from tests.helpers import public_data
from tests.verdicts.logs import aliased, cohort, hazard, sick, table

TREAT = jo.logs.always(1)
ONE_STEP = {"features": ["x", "z"], "ends": "terminated"}


def holds(found, truth):
    return found.interval[0] <= truth <= found.interval[1]


def decisions(size=1500, seed=0, never=np.inf):
    """Those with a large |x| do worse, and are treated more. Treating adds z, and on average 0."""
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, size))
    action = 1 * ((random.random(size) < 0.1 + 0.8 * expit(2 * x**2 - 2)) & (z < never))
    reward = -np.minimum(x**2, 4) + action * np.where(z < never, z, -3) + random.normal(size=size)
    return pd.DataFrame({"x": x, "z": z, "action": action, "reward": reward})


def drifting(size=600, length=5, seed=0):
    """A step pays x. Then x halves, and treating adds 1; so always treating earns 2 - 2^(1-t)."""
    random = np.random.default_rng(seed)
    x, action = np.zeros((2, size, length + 1))
    x[:, 0] = random.normal(size=size)
    for t in range(length):
        action[:, t] = random.random(size) < 0.2 + 0.6 * expit(-x[:, t])
        x[:, t + 1] = x[:, t] / 2 + action[:, t] + 0.5 * random.normal(size=size)
    return table(
        np.ones((size, length), bool), x=x[:, :-1], next_x=x[:, 1:],
        action=action[:, :-1].astype(int), reward=x[:, :-1],
    )  # fmt: skip


def test_nonlinear_confounding_is_removed():
    log = decisions()
    found = jo.compare(log, {"all": TREAT, "none": jo.logs.always(0)}, baseline="none", **ONE_STEP)
    assert np.diff(log.groupby("action").reward.mean()) < -0.7
    assert holds(found.differences["all"], 0)
    assert np.ptp(found.differences["all"].interval) < 0.5
    assert found["all"].behavior.value == pytest.approx(log.reward.mean(), abs=1e-3)
    assert found["all"].unseen == ()


def test_the_log_itself_gains_nothing_and_offsets_change_nothing():
    log = decisions()
    same = jo.evaluate(log, jo.logs.shift(TREAT, 0), **ONE_STEP)
    assert same.gain.interval == pytest.approx((0, 0), abs=1e-9)
    first, moved = (
        jo.evaluate(log.assign(reward=log.reward + x), TREAT, **ONE_STEP) for x in (0, 1e6)
    )
    assert np.subtract(moved.interval, 1e6) == pytest.approx(first.interval, abs=0.01)


def test_a_policy_that_leaves_the_log_is_covered_and_told_where():
    log = decisions(never=1)
    report = jo.evaluate(log, TREAT, **ONE_STEP)
    truth = (-np.minimum(log.x**2, 4) + np.where(log.z < 1, log.z, -3)).mean()
    assert report.value - truth > 5 * report.stderr
    assert holds(report, truth)
    assert report.unseen_probability == pytest.approx((log.z > 1).mean(), abs=0.03)
    column, test, edge = report.unseen[0].state.split()
    assert (column, test, report.unseen[0].action) == ("z", ">", 1)
    assert float(edge) == pytest.approx(1, abs=0.1)


def test_a_region_that_no_single_column_marks_is_found():
    log = decisions(never=1)
    turned = log.assign(x=log.x + log.z, z=log.x - log.z)
    assert jo.evaluate(turned, TREAT, **ONE_STEP).unseen_probability > 0.9 * (log.z > 1).mean()


def test_clusters_widen_the_interval():
    log = decisions().assign(site=lambda x: x.index % 30)
    log["reward"] += np.random.default_rng(1).normal(size=30)[log.site]
    plain, grouped = (
        jo.evaluate(log, TREAT, columns={"cluster": x}, **ONE_STEP) for x in (None, "site")
    )
    assert grouped.stderr == pytest.approx(np.hypot(plain.stderr, 30**-0.5), rel=0.3)
    assert grouped.stderr > 2 * plain.stderr


@pytest.mark.parametrize(("discount", "horizon"), [(0.7, None), (1, 8)])
def test_cut_episodes_are_finished_by_the_model(discount, horizon):
    steps = np.arange(horizon or 200)
    report = jo.evaluate(
        drifting(), TREAT, discount, features="x", horizon=horizon, ends="truncated"
    )
    assert holds(report, discount**steps @ (2 - 2.0 ** (1 - steps)))
    assert np.ptp(report.interval) < 0.25 * report.value
    assert report.basis == "model"


def test_improve_finds_the_rule_and_the_command_saves_and_reads_it(tmp_path, capsys):
    decisions().to_csv(log := tmp_path / "log.csv", index=False)
    shared = [str(log), "--features", "x,z", "--ends", "terminated", "--json"]
    saved = tmp_path / "rule.json"
    assert main(["improve", *shared, "--save", str(saved)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["recommended"]
    assert found["policy"] == json.loads(saved.read_text())
    new = decisions(20_000, 1)
    chosen = [
        next(iter(x), own)
        for x, own in zip(jo.logs.Rule.load(saved).decide(new), new.action, strict=True)
    ]
    gain = ((chosen - new.action) * new.z).mean()
    assert gain > 0.9 * (2 * np.pi) ** -0.5
    assert found["report"]["gain"]["interval"][0] < gain < found["report"]["gain"]["interval"][1]
    assert main(["evaluate", *shared, "--policy", str(saved)]) == 0
    assert json.loads(capsys.readouterr().out)["gain"]["value"] == pytest.approx(gain, abs=0.15)
    assert main(["improve", *shared, "--csv", str(tmp_path / "rule.csv")]) == 2


@pytest.mark.slow
def test_improve_seldom_recommends_where_actions_do_not_matter():
    logs = (decisions(600, seed).eval("reward = reward - action * z") for seed in range(20))
    assert sum(jo.improve(x, **ONE_STEP).recommended for x in logs) <= 2


@pytest.mark.slow
def test_improve_looks_ahead():
    """Treating pays nothing at once, and is always best."""
    better = jo.improve(drifting(), 0.7, features="x", ends="truncated")
    assert better.recommended
    assert better.decide({"x": [-1.0, 0.0, 1.0]}) == [{1: 1.0}] * 3


def with_noise(log):
    log = {name: x for name, x in log.items() if name != "state"}
    return log | {"x": np.random.default_rng(0).normal(size=len(log["reward"]))}


@pytest.mark.slow
def test_a_logger_that_saw_more_moves_the_headline_to_its_probabilities():
    report = jo.evaluate(with_noise(sick()), TREAT, features="x")
    assert not holds(report.model, 0.65)
    assert report.basis == "doubly_robust"
    assert holds(report, 0.65)


@pytest.mark.slow
def test_history_that_matters_moves_the_headline():
    log = with_noise(aliased())
    del log["behavior_probability"]
    report = jo.evaluate(log, jo.logs.always({0: 0.12, 1: 0.88}), 1, features="x")
    assert not holds(report.model, -0.76)
    assert report.basis == "history"
    assert holds(report, -0.76)


@pytest.mark.slow
def test_a_hazard_that_falls_with_time_moves_the_headline():
    report = jo.evaluate(with_noise(cohort(1500)[0]), None, 1, features="x", horizon=20)
    truth = 1 - np.prod(1 - hazard(np.arange(20)))
    assert not holds(report.model, truth)
    assert report.basis == "step"
    assert holds(report, truth)


@pytest.mark.slow
def test_intervals_cover_under_time_varying_confounding():
    problem = DEVELOP["cohort 6"]()
    truth = problem.truth(problem.target, 100_000)[0]
    reports = [
        jo.evaluate(problem.log(x), problem.rule, 1, features=problem.features) for x in range(16)
    ]
    assert sum(holds(x, truth) for x in reports) >= 13
    assert np.median([np.ptp(x.interval) for x in reports]) < 8 * np.std([x.value for x in reports])


@pytest.mark.slow
def test_quitting_adds_what_weighting_says_on_nhefs():
    path = public_data("nhefs.csv")
    roles = {"action": "qsmk", "reward": "wt82_71"}
    features = pd.read_csv(path).columns.drop(roles.values())
    policies = {"quit": TREAT, "smoke": jo.logs.always(0)}
    found = jo.compare(
        path, policies, baseline="smoke", features=features, columns=roles, ends="terminated"
    )
    assert found.differences["quit"].value == pytest.approx(3.44, abs=0.4)
    assert np.ptp(found.differences["quit"].interval) < 2.6


def test_rewards_that_never_vary_and_a_lone_cluster_are_not_taken_for_certainty():
    log = decisions()
    flat = jo.evaluate(log.assign(reward=1.0), TREAT, **ONE_STEP)
    assert 1 - flat.interval[0] > 3 / log.action.sum()
    assert np.ptp(jo.evaluate(log.assign(cluster=0), TREAT, **ONE_STEP).interval) > 2
