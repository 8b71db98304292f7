"""Logs that refute their model get a sounder answer or none, and other logs keep the model's."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.verdicts import verdict
from tests.verdicts.logs import aliased, cohort, hazard, sick, table, unweighted, ward

FLIPPED = {0: {0: 0.12, 1: 0.88}}


def holds(interval, truth):
    return interval[0] <= truth <= interval[1]


def test_a_logger_that_saw_more_gets_the_doubly_robust_answer():
    found = jo.improve(sick())
    assert (found.recommended, found.report.basis) == (False, "doubly_robust")
    assert holds(found.report.gain.interval, -0.05)
    assert holds(found.report.interval, 0.55)
    assert found.report.model.interval[0] > 0.65
    assert "The log refutes the model" in repr(found).split("\n\n")[0].replace("\n", " ")


def test_a_gain_that_the_weights_confirm_is_recommended_on_a_refuted_model():
    log = sick()
    log["reward"] = log["reward"] + 0.5 * log["action"]
    found = jo.improve(log)
    assert (found.recommended, found.report.basis) == (True, "doubly_robust")
    assert holds(found.report.gain.interval, 0.3)


def test_weighted_estimates_have_paired_intervals_and_an_effective_size():
    log = sick()
    both = jo.compare(log, {"never": {0: 0}, "always": {0: 1}}, baseline="never")
    weight = [(log["action"] == a) / log["behavior_probability"] for a in (0, 1)]
    terms = (weight[1] - weight[0]) * log["reward"]
    paired = both.weighted_differences["always"]["per_decision"]
    assert (paired.value, paired.stderr) == pytest.approx((terms.mean(), stats.sem(terms)), 1e-3)
    assert paired.interval == pytest.approx(stats.ttest_1samp(terms, 0).confidence_interval(), 0.01)
    assert holds(both.differences["always"].interval, 0.1)
    assert both.differences["always"] == both.weighted_differences["always"]["doubly_robust"]
    own = both["always"].importance["per_decision"]
    assert own.effective_size == pytest.approx(weight[1].sum() ** 2 / (weight[1] ** 2).sum())
    assert own.gain.value == pytest.approx(((weight[1] - 1) * log["reward"]).mean())
    assert "doubly_robust_difference" in {row["quantity"] for row in both.rows()}


def test_weights_allow_for_an_action_that_the_logger_never_takes():
    log = sick() | {"action": np.zeros(20_000, int), "behavior_probability": np.ones(20_000)}
    own = jo.evaluate(log, {0: {0: 0.5, 1: 0.5}}).importance["per_decision"]
    assert own.beyond == pytest.approx(0.5)
    assert holds(own.interval, 0.3)  # The other action may always fail,
    assert holds(own.interval, 0.79)  # or always succeed.


@pytest.mark.parametrize(("weighted", "basis"), [(True, "doubly_robust"), (False, "history")])
def test_an_aliased_state_is_seen_through(weighted, basis):
    log = aliased() if weighted else unweighted(aliased())
    report = jo.evaluate(log, FLIPPED, 1, return_range=None if weighted else (-1, 1))
    assert report.basis == basis
    assert holds(report.interval, -0.76)
    assert holds(report.gain.interval, -1.52)
    assert report.interval[1] < 0 < report.model.interval[0]
    assert report.alternatives["history"].value == pytest.approx(-0.76)
    assert repr(report).startswith("The log refutes the model")
    assert report.certified is None


def test_history_alone_is_no_ground_for_advice():
    found = jo.improve(unweighted(aliased()), 1, horizon=2, deterministic=True)
    assert (found.recommended, found.report.basis) == (False, "history")
    assert found.report.gain.interval[0] > 0
    assert "only the logger saw" in " ".join(repr(found).split())


def test_a_hidden_state_gets_no_verdict_and_no_advice():
    found = jo.improve(unweighted(ward()), 1)
    policy = np.array([found.policy[s].get(1, 0) for s in range(3)])
    value, logged = (ward(x, 50_000)["reward"].sum() / 50_000 for x in (policy, None))
    assert value < logged - 0.1
    assert found.report.model.interval[0] > logged + 0.1
    assert (found.recommended, found.report.basis) == (False, "none")
    assert holds(found.report.interval, value)
    assert holds(found.report.gain.interval, value - logged)
    assert "No verdict" in repr(found).split("\n")[0]


def test_the_model_with_the_step_is_the_plain_model_of_a_state_that_holds_it():
    random, shape = np.random.default_rng(0), (3000, 3)
    state, action, step = *random.integers(2, size=(2, *shape)), np.arange(3)
    state[:, 1:] = random.random((3000, 2)) < 0.2 + 0.5 * action[:, :-1]
    reward = random.normal(step * state + action)
    log = table(np.ones(shape, bool), state=state, action=action, reward=reward)
    rows = [{0: 0.3, 1: 0.7}, {0: 1}]
    report = jo.evaluate(log, dict(enumerate(rows)), 0.9, ends="terminated")
    timed = log | {"state": (state + 2 * step).ravel()}
    right = jo.evaluate(timed, dict(enumerate(rows * 3)), 0.9, ends="terminated")
    assert (report.basis, right.basis) == ("step", "model")
    for ours, theirs in (report.estimate, right.estimate), (report.gain, right.gain):
        assert ours.value == pytest.approx(theirs.value, rel=1e-9)
        assert ours.stderr == pytest.approx(theirs.stderr, rel=0.03)


def test_a_long_log_is_screened_on_a_sample_and_then_read_whole(monkeypatch):
    whole = jo.evaluate(unweighted(aliased()), FLIPPED, 1)
    monkeypatch.setattr(verdict, "MAX_SCREENED", 1000)
    assert jo.evaluate(unweighted(aliased()), FLIPPED, 1).gain == whole.gain


def test_a_logger_that_changes_with_time_moves_the_gain_but_not_the_value():
    random, step = np.random.default_rng(0), np.arange(10)
    action = 1 * (random.random((1000, 10)) < np.where(step < 2, 0.9, 0.1))
    log = table(np.ones((1000, 10), bool), state=0, action=action, reward=random.normal(action))
    report = jo.evaluate(log, {0: 1}, 0.5, ends="truncated")
    earned = 0.9 * 1.5 + 0.1 * 0.5
    assert (report.basis, report.estimate) == ("model", report.model)
    assert "the logger changed" in report.verdict
    assert report.gain.value == pytest.approx(2 - earned, abs=0.1)
    assert holds(report.behavior.interval, earned)


def test_rounding_alone_refutes_nothing():
    log = table(np.ones((40, 8), bool), state=0, action=0, reward=0.1, behavior_probability=0.999)
    assert jo.evaluate(log, {0: {0: 0.9999, 1: 0.0001}}, 0.9, ends="truncated").verdict is None


def kaplan_meier(time, died):
    return stats.ecdf(stats.CensoredData(uncensored=time[died], right=time[~died])).cdf


def test_a_falling_hazard_gives_the_curve_of_kaplan_and_meier():
    log, time, died = cohort()
    report = jo.evaluate(log, {0: 0}, 1, horizon=60, curve=6)
    expected = kaplan_meier(time, died)
    assert report.basis == "step"
    assert report.model.value > expected.evaluate(60) + 0.1
    assert holds(report.interval, 1 - np.prod(1 - hazard(np.arange(60))))
    assert report.calibration.completed == pytest.approx(expected.evaluate(60))
    low, high = (x.evaluate(60) for x in expected.confidence_interval())  # Greenwood's formula.
    assert report.stderr == pytest.approx((high - low) / 2 / 1.96, rel=0.03)
    assert [x.horizon for x in report.curve] == [10, 20, 30, 40, 50, 60]
    for point in report.curve:
        assert point.estimate.value == pytest.approx(expected.evaluate(point.horizon))
    axis = jo.plot.curve(report)
    np.testing.assert_allclose(axis.lines[1].get_ydata(), expected.evaluate(np.arange(10, 61, 10)))
    band = axis.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (report.curve[0].estimate.interval[0], report.interval[1])


def test_a_constant_hazard_keeps_the_model_and_its_closed_form_curve(tmp_path, capsys):
    log, time, died = cohort(rate=lambda month: 0.015)
    pd.DataFrame(log).to_csv(path := tmp_path / "log.csv", index=False)
    (policy := tmp_path / "policy.csv").write_text("state,action\n0,0\n")
    command = ["evaluate", str(path), "--policy", str(policy), "--discount", "1", "--json"]
    assert main([*command, "--horizon", "60", "--curve", "4"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["basis"], report["verdict"], len(report["curve"])) == ("model", None, 4)
    for point in report["curve"]:
        steps, estimate = point["horizon"], point["estimate"]
        assert estimate["value"] == pytest.approx(1 - (1 - died.sum() / time.sum()) ** steps)
        assert holds(estimate["interval"], 1 - 0.985**steps)
        assert point["observed"] == pytest.approx(kaplan_meier(time, died).evaluate(steps))
    assert main(command) == 2
    assert "pass a horizon" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"curve": True}, "needs the horizon"),
        ({"curve": 5000, "horizon": 9}, "the limit is 1,000"),
        ({"confounding": 0.5}, "confounding is 0.5"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jo.evaluate("no such file.csv", {0: 0}, 1, **options)


@pytest.mark.parametrize("cut", [0, 0.1])
def test_scores_far_from_zero_get_the_same_width(cut):
    random, step = np.random.default_rng(0), np.arange(3)
    state, action = random.integers(12, size=(40, 3)) + 12 * step, random.integers(3, size=(40, 3))
    score, left = random.normal(0, 30, (40, 1)), random.random((40, 1)) < cut
    ends = {"terminated": step == 2, "truncated": left & (step == 1)}
    columns = ends | {"state": state, "action": action}
    logs = (table(step < 3 - left, **columns, reward=(score + x) * (step == 2)) for x in (620, 0))
    first, second = (jo.evaluate(x, dict.fromkeys(range(36), 0), 1) for x in logs)
    assert first.unseen_probability > 0.5
    assert np.subtract(first.interval, 620) == pytest.approx(second.interval)


@pytest.mark.slow
def test_the_kernel_under_vmap_gives_the_reports_headline(x64):
    log = jo.logs.read(aliased(1500))
    noise = np.random.default_rng(0).normal(size=3000)
    steps = log.episodes.terminated
    rewards = np.stack([log.episodes.reward + noise, noise + 3.0 * steps, noise])
    unended = dataclasses.replace(log.episodes, terminated=steps & False)

    def run(reward):
        episodes = dataclasses.replace(unended, reward=reward)
        options = {"discount_stops": False, "baseline": "logged", "confounding": 1.5, "horizon": 2}
        return jo.verdicts.answer(episodes, [[0.3, 0.7]], 0.9, **options)

    found = jax.jit(jax.vmap(run))(rewards)
    assert [jo.verdicts.BASES[x] for x in found.basis] == ["doubly_robust", "step", "model"]
    for i, reward in enumerate(rewards):
        episodes = dataclasses.replace(unended, reward=reward)
        report = jo.evaluate(episodes, [[0.3, 0.7]], 0.9, horizon=2, confounding=1.5)
        ours = found.interval.lower[i], found.interval.upper[i], *found.confounded[i]
        assert ours == pytest.approx((*report.gain.interval, *report.confounded_gain), rel=1e-3)


@pytest.mark.slow
def test_a_study_of_a_right_model_seldom_leaves_it():
    mdp, uniform = jo.envs.chain(3), np.full((3, 2), 0.5)
    methods = [jo.methods.verdict(), jo.methods.approximate_interval()]
    result = jo.study(jax.random.key(0), mdp, uniform, [1, 1, 0], 60, 300, estimator=methods)
    ends = np.asarray(result.lower).reshape(2, -1)
    assert np.mean(~np.isclose(*ends, rtol=1e-4)) <= 0.02
