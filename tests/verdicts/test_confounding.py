"""The bounds under hidden confounding, against a linear program and a simulator."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.intervals.problem import Settings
from jaxoff.verdicts.confounding import extreme, outcomes
from jaxoff.workflows.shared.assessment import analysed
from tests.verdicts.logs import sick, table, unweighted

POLICY = np.array([[0.2, 0.8], [1, 0]])


def confounded(odds, size=3000, seed=0, policy=None):
    """At each step a fresh coin raises the odds of action 1, and worsens the outcome."""
    random, shape = np.random.default_rng(seed), (size, 60)
    coin, state = random.random(shape) < 0.5, np.zeros(shape, int)
    action, luck = np.zeros(shape, int), random.random((3, *shape))
    for step in range(shape[1]):
        chance = np.where(coin[:, step], odds, 1) / (odds + 1)
        chance = chance if policy is None else policy[state[:, step], 1]
        action[:, step] = luck[0, :, step] < chance
        state[:, step + 1 :] = (
            luck[1, :, step] < 0.6 + 0.2 * action[:, step] - 0.5 * coin[:, step]
        )[:, None]
    reward, ends = state + 0.5 * action - 2.0 * coin, luck[2] < 0.3
    return table(
        ends.cumsum(axis=1) - ends == 0, state=state, action=action, reward=reward, terminated=ends
    )


def by_linear_program(log, discount, strength, side):
    """Choose the flow through each logged step, whose density in its pair has to keep in bounds."""
    episodes, size = log.episodes, log.episodes.capacity
    state, action = episodes.state, episodes.action
    visits, starts = log.counts.visits, log.counts.starts
    share, used = (visits / visits.sum(axis=1, keepdims=True))[state, action], POLICY[state, action]
    # The variables are each step's flow, and then each state's occupancy.
    own = np.eye(2)[state] * (used / visits[state, action])[:, None]
    low, high = (own * (share + x * (1 - share))[:, None] for x in (1 / strength, strength))
    arriving = np.eye(2)[episodes.next_state].T * ~episodes.terminated
    leaving = np.eye(4)[2 * state + action].T
    chosen = np.repeat(np.eye(2), 2, 0) * POLICY.reshape(4, 1)
    found = optimize.linprog(
        np.append(-side * episodes.reward, [0, 0]),
        np.block([[-np.eye(size), low], [np.eye(size), -high]]), np.zeros(2 * size),
        np.block([[-discount * arriving, np.eye(2)], [leaving, -chosen]]),
        np.append(starts / starts.sum(), np.zeros(4)),
    )  # fmt: skip
    return -side * found.fun


@pytest.mark.parametrize("discount", [0.9, 1])
def test_the_extreme_values_are_those_of_a_linear_program(x64, monkeypatch, discount):
    monkeypatch.setattr(
        "jaxoff.intervals.corrections.unsampled_tilt", lambda excess, *_: 0 * excess
    )
    columns = confounded(2, size=60)
    columns["reward"] = (
        columns["reward"]
        + np.random.default_rng(0).normal(size=len(columns["reward"])) * columns["state"]
    )
    log = jo.logs.read(columns)
    data, analysis = analysed(log, {"policy": POLICY}, Settings(discount))
    found = outcomes(data, analysis.problem)
    for strength, side in (1, 1), (1.5, -1), (1.5, 1), (3, -1):
        ours = extreme(found, analysis.problem, analysis.fits[0], strength, side).value
        assert ours == pytest.approx(by_linear_program(log, discount, strength, side), abs=1e-4)


@pytest.mark.slow
def test_the_bounds_hold_the_truth_of_a_simulator_whose_model_misses_it():
    truth, logged = (confounded(3, 100_000, 1, x)["reward"].sum() / 100_000 for x in (POLICY, None))
    report = jo.evaluate(confounded(3), POLICY, 1, confounding=3)
    assert report.basis == "model"  # A fresh coin leaves no trace in the log.
    assert not report.interval[0] < truth < report.interval[1]
    assert report.confounded[0] < truth < report.confounded[1]
    assert report.confounded_gain[0] < truth - logged < report.confounded_gain[1]


def test_a_binary_outcome_has_closed_form_bounds_and_errors(tmp_path, capsys):
    log = unweighted(sick())
    pd.DataFrame(log).to_csv(path := tmp_path / "log.csv", index=False)
    (policy := tmp_path / "policy.csv").write_text("state,action\n0,0\n")
    assert (
        main(["evaluate", str(path), "--policy", str(policy), "--confounding", "1.5", "--json"])
        == 0
    )
    report, took = json.loads(capsys.readouterr().out), log["action"] == 0

    def lowest(rows):
        """The failures get the largest density."""
        share = took[rows].mean()
        return 1 - (1 - log["reward"][rows][took[rows]].mean()) * (share + 1.5 * (1 - share))

    error = np.std(
        [lowest(x) for x in np.random.default_rng(0).integers(20_000, size=(400, 20_000))]
    )
    assert (lowest(slice(None)) - report["confounded"][0]) / error == pytest.approx(1.96, rel=0.1)

    least = report["erasing_confounding"]
    weaker, stronger = (jo.evaluate(log, {0: 0}, confounding=x * least) for x in (0.99, 1.01))
    assert stronger.confounded_gain[0] < 0 < weaker.confounded_gain[0]
    plain = jo.evaluate(log, {0: 1}, confounding=1)
    assert plain.confounded == pytest.approx(plain.interval, abs=1e-4)
    assert plain.erasing_confounding == 1


@pytest.mark.slow
def test_improve_recommends_only_a_gain_that_survives_the_confounding():
    weak, true = (jo.improve(unweighted(sick()), confounding=x) for x in (1.2, 4))
    assert (weak.recommended, true.recommended) == (True, False)
    assert true.report.confounded_gain[0] < -0.05


def test_a_shift_is_confounded_only_in_the_decisions_that_it_takes():
    log = unweighted(sick(odds=1))
    whole, part = (
        jo.evaluate(log, jo.logs.shift({0: 1}, share), confounding=3) for share in (1, 0.2)
    )
    reach = [x.gain.interval[0] - x.confounded_gain[0] for x in (whole, part)]
    assert reach[1] == pytest.approx(0.2 * reach[0], rel=0.1)
