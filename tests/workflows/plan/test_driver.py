import json

import numpy as np
import polars as pl
import pytest

import jaxoff as jo
from experiments.planning import collect, greedy, joined, reported_width
from jaxoff.cli.main import main
from tests.helpers import REF_BEHAVIOR, REF_TARGET
from tests.verdicts.logs import aliased

CHAIN, LIMIT, Z = jo.envs.chain(), 20, 1.959964
BEST = np.tile([0.0, 1.0], (5, 1))


def pilot(behavior=REF_BEHAVIOR, number=200, seed=0):
    return collect(np.random.default_rng(seed), CHAIN, behavior, number, LIMIT)


def carried_out(log, behavior, episodes):
    return joined(log, pilot(behavior, episodes, seed=1))


def test_frozen_lake_needs_under_half_of_uniform_logging(x64):
    gymnasium = pytest.importorskip("gymnasium")
    lake = jo.envs.from_gymnasium(gymnasium.make("FrozenLake8x8-v1"), discount=0.99)
    target, random = greedy(lake, 0), np.random.default_rng(0)
    plan = jo.plan(lake, target, width=0.03, step_limit=200)
    assert plan.episodes < plan.options["target"].episodes < plan.options["uniform"].episodes / 2
    assert (plan.probabilities[(target > 0) & lake.available] > 0).all()
    log = collect(random, lake, plan.probabilities, plan.episodes, 200)
    assert reported_width(log, target, 0.99) == pytest.approx(0.03, rel=0.15)

    settings = {"estimate_reward": True, "discount_stops": False, "step_limit": 200}
    variance = jo.derivatives.asymptotic_variance(lake, target, target, **settings)
    ample = jo.plan(lake, target, width=1e-4, step_limit=200).options["target"].episodes
    assert ample == pytest.approx(float(variance) * (2 * Z / 1e-4) ** 2, rel=0.005)


@pytest.mark.parametrize("logging", ["planned", "logged", "target"])
def test_the_episodes_give_the_width_with_the_pilot_counted(logging):
    log = pilot(number=400)
    plan = jo.plan(log, REF_TARGET, 0.9, width=0.08)
    assert (plan.step_limit, plan.num_episodes) == (LIMIT, 400)
    assert plan.present_width == pytest.approx(reported_width(log, REF_TARGET, 0.9))
    assert plan.episodes == min(x.episodes for x in plan.options.values())
    behavior = {"planned": plan.probabilities, "logged": REF_BEHAVIOR, "target": REF_TARGET}
    option = plan.options[logging]
    assert option.steps == LIMIT * option.episodes
    whole = carried_out(log, behavior[logging], option.episodes)
    assert reported_width(whole, REF_TARGET, 0.9) == pytest.approx(0.08, rel=0.05)


def test_a_pilot_that_is_enough_needs_nothing():
    plan = jo.plan(pilot(), REF_TARGET, 0.9, width=5)
    assert {x.episodes for x in plan.options.values()} == {0}


def test_a_pair_that_the_logger_never_takes_is_named_and_collected():
    behavior = REF_BEHAVIOR.copy()
    behavior[3] = 1, 0
    log, target = pilot(behavior), dict.fromkeys(range(5), 1)
    plan = jo.plan(log, target, 0.9, width=0.1, behavior=behavior)
    first = plan.lacking[0]
    assert (first.state, first.action, first.steps) == (3, 1, 0)
    assert first.planned_steps > 0
    assert plan.options["logged"].episodes is None
    assert plan.behavior[4] == {1: 1.0}
    assert "too thin" in plan.notes[0]
    assert (
        jo.evaluate(carried_out(log, plan.probabilities, 50), target, 0.9).unseen_probability == 0
    )
    assert jo.plan(pilot(BEST), REF_TARGET, 0.9, width=0.1).options["logged"].episodes is None


def steady(number, noise=0):
    """Episodes that take action 0 in state 0, and then action 1 in state 1, which pays."""
    episode, state = divmod(np.arange(2 * number), 2)
    reward = state * (1.0 + noise * (episode % 2))
    return {"episode": episode, "state": state, "action": state, "reward": reward}


def test_a_pilot_without_spread_is_not_taken_to_be_certain():
    options = {"discount": 0.95, "ends": "terminated"}
    plan = jo.plan(steady(20), {0: 0, 1: 1}, width=0.0005, **options)
    lower, upper = jo.evaluate(steady(20 + plan.episodes), {0: 0, 1: 1}, **options).interval
    assert plan.episodes > 500
    assert upper - lower == pytest.approx(0.0005, rel=0.15)


@pytest.mark.parametrize(
    ("size", "noise", "policy", "width", "options"),
    [
        (20, 0, {0: 0}, 0.05, {"follow_logged": True, "reward_range": (-1, 1)}),
        (4, 1, {0: 0, 1: 1}, 4, {"return_range": (-10, 10)}),
    ],
    ids=["an action that the followed logger never takes", "a handful of episodes"],
)
def test_the_forecast_has_the_intervals_allowance(size, noise, policy, width, options):
    options = options | {"discount": 0.95, "ends": "terminated"}
    needed = size + jo.plan(steady(size, noise), policy, width=width, **options).episodes
    fewer, more = (
        np.ptp(jo.evaluate(steady(round(needed * x), noise), policy, **options).interval)
        for x in (0.94, 1.02)
    )
    assert more <= width < fewer


def test_clusters_raise_the_need():
    def clustered(number, seed):
        log, random = pilot(number=number, seed=seed), np.random.default_rng(seed)
        log["cluster"] = log["episode"] // 5 + 10**6 * seed
        return log | {"reward": log["reward"] + random.normal(0, 0.2, number)[log["episode"] // 5]}

    log = clustered(1000, 0)
    plan = jo.plan(log, REF_TARGET, 0.9, width=0.25)
    whole = joined(log, clustered(plan.options["logged"].episodes, 1))
    assert reported_width(whole, REF_TARGET, 0.9) == pytest.approx(0.25, rel=0.15)
    del log["cluster"]
    assert jo.plan(log, REF_TARGET, 0.9, width=0.25).episodes < plan.episodes / 3


def test_exploration_holds_and_followed_states_stay_as_logged():
    log = pilot(np.tile([0.3, 0.7], (5, 1)))
    options = {"width": 0.05, "follow_logged": True}
    plan = jo.plan(log, {0: 1, 1: 1, 2: 1}, 0.9, exploration=0.2, **options)
    assert plan.probabilities.min() >= 0.2
    assert plan.behavior[3][1] == pytest.approx(log["action"][log["state"] == 3].mean())
    with pytest.raises(ValueError, match="follows the log in state 3"):
        jo.plan(log, {0: 1, 1: 1, 2: 1}, 0.9, exploration=0.4, **options)


def test_the_return_given_up_is_limited():
    free, held = (jo.plan(pilot(), BEST, 0.9, width=0.05, max_loss=x) for x in (10, 0.2))
    assert held.options["planned"].loss <= 0.2 < free.options["planned"].loss
    assert free.episodes < held.episodes < held.options["target"].episodes
    values = [jo.value(CHAIN, x, horizon=LIMIT) for x in (BEST, held.probabilities)]
    assert values[0] - values[1] == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "width is 0"),
        ({"width": np.nan}, "width is nan"),
        ({"exploration": 0.6}, "exploration is 0.6"),
        ({"step_limit": 2, "width": 1e-12}, "raise step_limit"),
        ({"confidence": 1}, "confidence is 1"),
        ({"max_loss": -1}, "max_loss is -1"),
        ({"step_limit": 0}, "step_limit must be at least 1"),
        ({"step_limit": 10**10}, "the limit is 1,000,000,000"),
        ({"log": CHAIN, "ends": "truncated"}, "ends is for reading a log"),
        ({"log": pilot() | {"reward": np.zeros(200 * LIMIT)}}, "state reward_range"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jo.plan(**{"log": pilot(), "policy": REF_TARGET, "discount": 0.95, "width": 0.1} | options)


def test_the_command_prints_the_fields_and_saves_a_policy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log, actions = pilot(), np.array(["=left", "right"])
    del log["next_state"]
    state = log.pop("state")
    log |= {"x": state // 2, "y": state % 2, "action": actions[log["action"]]}
    pl.DataFrame(log).write_csv("log.csv")
    places = np.arange(5)
    pl.DataFrame({"x": places // 2, "y": places % 2, "action": ["right"] * 5}).write_csv("p.csv")
    command = ["plan", "log.csv", "--policy", "p.csv", "--width", "0.1", "--columns", "state=x,y"]
    command += ["--discount", "0.95", "--exploration", "0.1"]
    assert main([*command, "--json", "--csv", "next.csv"]) == 0
    columns = {"state": ["x", "y"]}
    plan = jo.plan("log.csv", "p.csv", 0.95, width=0.1, exploration=0.1, columns=columns)
    printed = json.loads(capsys.readouterr().out)
    assert printed == plan.to_dict()
    assert printed["episodes"] == plan.episodes > 0
    assert f"{plan.episodes:,} more episodes" in repr(plan)
    _, [saved] = jo.logs.read_policies(jo.logs.read("log.csv", columns=columns), ["next.csv"])
    np.testing.assert_allclose(saved.probabilities, plan.probabilities)
    assert main([*command, "--csv", "p.csv"]) == 2


def test_a_narrow_pilot_gets_one_sentence_and_a_label_must_read_back(tmp_path):
    log = pilot()
    log["action"] = np.array(["left", "right "])[log["action"]]
    plan = jo.plan(log, dict.fromkeys(range(5), "right "), 0.95, width=100)
    assert (plan.episodes, plan.lacking, len(plan.sections())) == (0, (), 1)
    assert repr(plan).startswith("No more episodes are needed for width 100")
    with pytest.raises(ValueError, match="would not read back"):
        plan.to_csv(tmp_path / "next.csv")
    assert not list(tmp_path.iterdir())


def test_luck_in_the_pilot_is_not_taken_for_a_gain():
    random, size = np.random.default_rng(0), 20_000
    log = {
        "episode": np.arange(size),
        "state": random.integers(0, 4, size),
        "action": random.integers(0, 40, size),
        "reward": 1.0 * (random.random(size) < 0.005),
    }
    policy = {state: dict.fromkeys(range(40), 1 / 40) for state in range(4)}
    planned = jo.plan(log, policy, width=0.001, ends="terminated").options["planned"]
    assert abs(planned.loss) < min(2 * planned.loss_stderr, 0.0005)


def test_a_pilot_that_refutes_its_model_is_named():
    plan = jo.plan(aliased(), {0: {0: 0.12, 1: 0.88}}, 1, width=0.01)
    assert "refutes" in plan.notes[0]
