import csv
import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.decisions import advice
from jaxoff.decisions.proposal import Search
from jaxoff.intervals.problem import Settings
from jaxoff.workflows.improve.driver import NAME, advised, shuffled
from jaxoff.workflows.shared.certify import certify
from jaxoff.workflows.shared.options import Options

# Two decisions in a row. Waiting pays best at first, but calling opens the better second state.
PAYS = {"new": (0.4, 0.2), "cold": (0.1, 0.3), "warm": (0.9, 0.5)}
ACTIONS = "wait", "call"
COLUMNS = "episode", "step", "state", "action", "reward", "terminated"


def offers(size, seed=0, pays=PAYS):
    random, rows = np.random.default_rng(seed), []
    for episode, actions in enumerate(random.integers(2, size=(size, 2))):
        for step, state in enumerate(["new", ("cold", "warm")[actions[0]]]):
            reward = float(random.random() < pays[state][actions[step]])
            rows.append((episode, step, state, ACTIONS[actions[step]], reward, step == 1))
    return pd.DataFrame(rows, columns=COLUMNS)


def true_value(policy, pays=PAYS):
    p = {s: [policy.get(s, dict.fromkeys(ACTIONS, 0.5)).get(a, 0) for a in ACTIONS] for s in pays}
    later = [np.dot(p[s], pays[s]) for s in ("cold", "warm")]
    return np.dot(p["new"], np.add(pays["new"], later))


@pytest.fixture(scope="module")
def table():
    return offers(8000)


@pytest.fixture(scope="module")
def better(table):
    return jo.improve(table, discount=1)


def test_ample_data_gives_the_optimal_policy_and_its_true_gain(better):
    assert better.recommended is True
    assert better.policy == {"new": {"call": 1}, "cold": {"call": 1}, "warm": {"wait": 1}}
    assert better.report.interval[0] < 1.1 < better.report.interval[1]
    assert (
        0 < better.report.gain.interval[0] < 1.1 - true_value({}) < better.report.gain.interval[1]
    )
    assert (better.report.num_episodes, better.num_fitted) == (1600, 6400)
    assert (better.changes[0].state, better.changes[0].action) == ("new", "call")
    assert repr(better).startswith("Recommended.")


@pytest.mark.slow
def test_luck_is_not_recommended_and_the_value_is_not_inflated():
    flat = dict.fromkeys(PAYS, (0.5, 0.5))
    log, random = jo.logs.read(offers(120, pays=flat)), np.random.default_rng(0)
    results = []
    for _ in range(40):
        episodes = dataclasses.replace(log.episodes, reward=1.0 * (random.random(240) < 0.5))
        results.append(jo.improve(dataclasses.replace(log, episodes=episodes), discount=1))
    values = np.array([x.report.value for x in results])
    assert sum(x.recommended for x in results) <= 2
    assert sum(x.report.interval[0] <= 1 <= x.report.interval[1] for x in results) >= 36
    assert abs(values.mean() - 1) < 3 * values.std() / 40**0.5


def advice_on(log, place, discount):
    options, search = Options(discount, 0.95, None, None), Search(log.episodes.available)
    return advised(log, place, Settings(discount), options, search)


def test_held_out_outcomes_do_not_touch_the_policy():
    log = jo.logs.read(offers(200))
    place = shuffled(log.episodes, 0)
    held = advice.held_out(place)

    def flipped(chosen):
        reward = log.episodes.reward
        reward = np.where(chosen[log.episodes.episode], 1 - reward, reward)
        other = dataclasses.replace(log, episodes=dataclasses.replace(log.episodes, reward=reward))
        return advice_on(other, place, 1)[0]

    plain, scoring, fitting = map(flipped, (place < 0, held, ~held))
    np.testing.assert_array_equal(scoring.target.probabilities, plain.target.probabilities)
    assert plain.gain.answer().value > scoring.gain.answer().value
    assert abs(fitting.target.probabilities - plain.target.probabilities).max() > 0.5


def test_a_gain_that_is_all_luck_is_taken_off():
    random = np.random.default_rng(0)
    columns = {"state": random.integers(200, size=8000), "action": random.integers(4, size=8000)}
    log = jo.logs.read(
        columns | {"episode": range(8000), "reward": random.normal(size=8000)}, ends="terminated"
    )
    found = jo.improve(log)
    assert jo.evaluate(log, found.policy, follow_logged=True).gain.interval[0] > 0.1
    assert found.report.gain.interval[0] < 0 < found.report.gain.interval[1]
    assert abs(found.report.gain.value) < 3 * found.report.gain.stderr < 0.1
    assert not found.recommended


def test_a_horizon_gives_the_best_policy_within_it(table):
    found = jo.improve(table, 1, horizon=1)
    assert found.recommended
    assert found.policy["new"] == {"wait": 1}
    assert found.report.gain.interval[0] < 0.4 - 0.3 < found.report.gain.interval[1]
    assert found.report.horizon == 1


def test_a_deterministic_policy_has_one_action_even_where_none_is_better():
    table = offers(8000, pays=PAYS | {"cold": (0.2, 0.2)})
    found = jo.improve(table, 1, deterministic=True)
    assert found.recommended
    assert [list(x.values()) for x in found.policy.values()] == [[1]] * 3
    assert true_value(found.policy) == pytest.approx(1.1)


@pytest.mark.parametrize("clustered", [False, True])
def test_the_split_follows_the_seed_and_not_the_row_order(clustered):
    table = offers(200).assign(**({"cluster": lambda x: x.episode % 25} if clustered else {}))
    mixed = table.sample(frac=1, random_state=0).assign(episode=lambda x: 999 - x.episode)
    first, again = (jo.improve(x, 1).report for x in (table, mixed))
    assert again.value == pytest.approx(first.value, rel=1e-12)
    assert again.interval == pytest.approx(first.interval, rel=1e-9)
    assert jo.improve(table, 1, seed=1).report.value != first.value
    if clustered:
        assert (first.num_clusters, first.num_episodes) == (5, 5 * 8)


def test_splits_vary_between_logs_as_independent_samples_do():
    log, gaps = jo.logs.read(offers(400).query("step == 1")), []
    for random in map(np.random.default_rng, range(200)):
        episodes = dataclasses.replace(log.episodes, reward=1.0 * (random.random(400) < 0.5))
        held = advice.held_out(shuffled(episodes, 0))
        gaps.append(episodes.reward[held].mean() - episodes.reward[~held].mean())
    assert np.mean(gaps) == pytest.approx(0, abs=0.015)
    assert np.std(gaps) == pytest.approx(0.5 * (1 / 80 + 1 / 320) ** 0.5, rel=0.2)


def test_thin_states_are_left_as_logged(table, better):
    rare = [(-1 - i, 0, "rare", ACTIONS[i], 9.0 * i, True) for i in range(2)]
    rare += [(-3 - i, 0, "lucky", ACTIONS[i < 2], 9.0 * (i < 2), True) for i in range(99)]
    found = jo.improve(pd.concat([table, pd.DataFrame(rare, columns=table.columns)]), 1)
    assert found.policy.pop("lucky", {}).get("call", 0) < 0.05
    assert found.policy == better.policy


def test_a_tiny_log_advises_no_change(tmp_path):
    found = jo.improve(offers(2), 1)
    assert (found.recommended, found.policy) == (False, {})
    assert "keep the current behavior" in repr(found)
    found.to_csv(path := tmp_path / "policy.csv")
    assert jo.evaluate(found.held_out, path, 1, follow_logged=True).value == found.report.value


def test_only_allowed_actions_are_taken(table, tmp_path):
    found = jo.improve(table, 1, allowed={"warm": ["call"], "cold": ["wait"], "new": [*ACTIONS]})
    assert found.policy == {"new": {"call": 1}, "cold": {"wait": 1}, "warm": {"call": 1}}
    (path := tmp_path / "allowed.csv").write_text("state,action\nwarm,call\nlost,call\nlost,wait\n")
    found = jo.improve(
        table.assign(action=table.action.where(table.state != "warm", "wait")), 1, allowed=path
    )
    assert found.policy["warm"] == {"call": 1}
    assert "lost" not in found.policy  # Anything is allowed there, so it stays as logged.
    assert not found.recommended


def test_steps_without_outcomes_count_at_discount_zero(table):
    found = jo.improve(table.drop(columns="terminated"), 0, ends="truncated")
    assert found.recommended
    assert found.policy == {"new": {"wait": 1}, "cold": {"call": 1}, "warm": {"wait": 1}}


def test_the_saved_policy_is_inert_and_reads_back(table, tmp_path):
    names = {"new": "=1+1", "cold": "007", "warm": 'a,"b"', "wait": "-x", "call": "@SUM(A1)"}
    found = jo.improve(table.replace(names), 1)
    found.to_csv(path := tmp_path / "policy.csv")
    cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
    assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    again = jo.evaluate(found.held_out, path, 1)
    assert (again.value, again.interval) == (found.report.value, found.report.interval)

    saved = path.read_bytes()
    with pytest.raises(ValueError, match=r"'warm '.*would not read back"):
        jo.improve(table.replace({"warm": "warm "}), 1).to_csv(path)
    assert path.read_bytes() == saved
    assert list(tmp_path.iterdir()) == [path]


def test_the_command_prints_the_fields_and_saves_the_policy(table, better, tmp_path, capsys):
    log, policy = tmp_path / "log.csv", tmp_path / "policy.csv"
    table.rename(columns={"state": "mood"}).to_csv(log, index=False)
    options = [str(log), "--discount", "1", "--columns", "state=step,mood", "step=step", "--json"]
    assert main(["improve", *options, "--csv", str(policy)]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["recommended"] is True
    assert printed["policy"]["step=0, mood=new"] == {"call": 1}
    assert printed["report"].keys() == better.report.to_dict().keys()
    assert main(["evaluate", *options, "--policy", str(policy)]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(1.1, abs=0.06)
    assert main(["improve", *options, "--csv", str(log)]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_the_certificate_is_of_held_out_episodes(table, monkeypatch):
    seen = []

    def spy(episodes, counts, policy, settings, **options):
        seen.append((episodes.num_episodes, counts.starts.sum(), options["num_pairs"]))
        return certify(episodes, counts, policy, settings, **options | {"independent": False})

    monkeypatch.setattr("jaxoff.workflows.improve.driver.certify", spy)
    lower, upper = jo.improve(table, 1, return_range=(0, 2)).report.certified
    assert 0.55 < lower < 1.1 < upper < 1.7
    assert seen == [(1600, 1600, 3)] * 2  # The value, and the gain.
    assert jo.improve(table, 1, return_range=(0, 2), independent=False).report.certified is None


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (1, {}, "there is only one"),
        (9, {"discount": 2}, "discount is 2"),
        (9, {"seed": -1}, "seed must be"),
        (9, {"reward_range": (0, 0.5)}, "outside reward_range"),
        (9, {"allowed": {"new": "call"}}, "expected a list of actions"),
        (9, {"allowed": {"new": ["Call"]}}, "where the log has 'call'"),
    ],
)
def test_bad_input_is_named(size, options, message):
    with pytest.raises(ValueError, match=message):
        jo.improve(offers(size), **{"discount": 0.95} | options)


@pytest.mark.slow
def test_a_study_gets_the_same_advice_as_a_log(x64):
    mdp, behavior = jo.envs.chain(3), np.array([[0.5, 0.5], [0.2, 0.8], [0.7, 0.3]])
    episodes = jo.sample_episodes(jax.random.key(0), mdp, behavior, 60, capacity=1024)
    episodes = jax.tree.map(np.asarray, episodes)
    counts = jo.count(episodes, capacity=36)
    batch = np.stack([episodes.reward, np.random.default_rng(0).random(1024) * episodes.mask])

    def run(reward):
        steps = dataclasses.replace(episodes, reward=reward)
        known = behavior, behavior, mdp.discount, None, None, "pooled", None, None
        return jo.methods.safe_improvement().run(jo.methods.Dataset(counts, steps, None, *known))

    outcomes = jax.jit(jax.vmap(run))(batch)
    for i, reward in enumerate(batch):
        log = jo.logs.read(dataclasses.replace(episodes, reward=reward))
        found, tested = advice_on(log, np.arange(60), 0.9)
        assert found.recommended == (i == 0)
        expected = tested.interval(NAME if found.recommended else "logged")
        ours = [x[i] for x in (outcomes.value, *outcomes.interval)]
        np.testing.assert_allclose(ours, [expected.value, expected.lower, expected.upper], 1e-9)
        policy = behavior if i else found.target.probabilities[:3]
        np.testing.assert_allclose(outcomes.policy[i], policy, atol=1e-9)


def test_episodes_that_differ_only_in_their_probability_are_split_in_any_order_alike():
    probability = np.random.default_rng(0).choice([0.25, 0.75], 200)

    def held_out(column):
        table = {
            "episode": range(200),
            "state": [0] * 200,
            "action": [0] * 200,
            "reward": [1] * 200,
        }
        log = jo.logs.read(table | {"behavior_probability": column}, ends="terminated")
        return sorted(column[advice.held_out(shuffled(log.episodes, 0))])

    assert held_out(probability) == held_out(np.sort(probability))
