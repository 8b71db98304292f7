"""`jo.evaluate` on logs whose answers are known: by hand, from a model, or as published."""

import dataclasses
import importlib.util

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxoff as jo
from jaxoff.intervals.influence import _unoptimised as linearise
from tests.helpers import public_data, uniform


def table(*episodes):
    """Take lists of (state, action, reward). A last item of "cut" or "end" says how it ended."""
    rows = [
        (number, *step, steps[-1] == "end" and index == len(steps) - 2)
        for number, steps in enumerate(episodes)
        for index, step in enumerate(steps[:-1])
    ]
    return pd.DataFrame(rows, columns=["episode", "state", "action", "reward", "terminated"])


def decisions(rewards, actions="a", **columns):
    """One-step episodes in the state "s"."""
    size = len(rewards)
    action = np.resize(list(actions), size)
    fixed = {"episode": np.arange(size), "state": ["s"] * size, "terminated": np.ones(size, bool)}
    return {**fixed, "action": action, "reward": np.asarray(rewards, float), **columns}


def holds(report, truth):
    return report.interval[0] <= truth <= report.interval[1]


def noted(report, text):
    return any(text in note for note in report.notes)


def test_codiacs_matches_the_published_values_and_standard_errors():
    trial = pd.read_csv(public_data("codiacs_smart.csv"))
    rows = trial.itertuples()
    log = table(*([("start", x.A1, 0), (f"{x.A1}{x.O2}", x.A2, x.Y), "end"] for x in rows))
    later = dict.fromkeys(["00", "01", "10", "11"], 0)
    for first, value, stderr in [(0, 6.27, 1.11), (1, 15.45, 6.03)]:
        report = jo.evaluate(log, {"start": first, **later}, discount=1)
        assert report.value == pytest.approx(value, abs=0.005)
        assert report.stderr == pytest.approx(stderr, rel=0.01)
    assert report.variance_sources[0].steps == 2
    assert noted(report, "fewer than 10 steps")


def test_rusts_buses_read_as_they_are():
    buses = pd.read_csv(public_data("rust_bus.csv"))
    buses["cost"] = -np.where(buses["replace"] == 1, 10, 0.002 * buses.state)
    columns = {"episode": "bus_id", "step": "period", "action": "replace", "reward": "cost"}
    policies = {f"at {k}": {s: int(s >= k) for s in range(90)} for k in (10, 50)}
    found = jo.compare(buses, policies, 0.99, columns=columns, ends="truncated")
    assert found["at 10"].unseen_probability > 0.5 > found["at 50"].unseen_probability
    assert (found["at 10"].unseen[0].state, found["at 10"].unseen[0].action) == (10, 1)
    assert noted(found["at 10"], "cannot judge")
    assert found["at 50"].num_steps == 8260


@pytest.fixture(scope="module")
def sepsis():
    if importlib.util.find_spec("icu_sepsis") is None:
        pytest.skip("needs the sepsis extra")
    with jax.enable_x64():
        mdp, expert = jo.envs.icu_sepsis(), jo.envs.icu_sepsis_expert()
        data = jo.sample_episodes(jax.random.key(0), mdp, expert, 17_000)
        optimal = np.asarray(jo.solve(mdp).policy)
    data = dataclasses.replace(jax.tree.map(np.asarray, data), behavior_probability=None)
    frame = pd.DataFrame({x: getattr(data, x) for x in jo.logs.roles.ROLES[:7]})
    return frame, {"expert": expert, "uniform": uniform(mdp), "optimal": optimal}


@pytest.mark.parametrize("limit", [np.inf, 20])
@pytest.mark.slow
def test_icu_sepsis_intervals_hold_the_truth(sepsis, limit):
    frame, policies = sepsis
    found = jo.compare(frame[frame.step < limit], policies, discount=1)
    for name, truth in {"expert": 0.7818449, "uniform": 0.7800709, "optimal": 0.8751417}.items():
        assert holds(found[name], truth), name
    assert found["expert"].value == pytest.approx(0.782, abs=0.02)  # Cuts as ends give 0.69.
    assert np.ptp(found["expert"].interval) < 0.02
    assert found["uniform"].value > 0.7  # Unseen pairs scored 0 give 0.04.
    assert noted(found["uniform"], "cannot judge")
    assert not noted(found["expert"], "cannot judge")
    assert not noted(found["optimal"], "chosen on this log")


def test_a_policy_chosen_on_the_log_is_pointed_out():
    random = np.random.default_rng(0)
    log = pd.DataFrame(decisions(random.normal(size=480), "abc", state=np.arange(480) % 8))
    chosen = log.groupby(["state", "action"]).reward.mean().unstack().idxmax(axis=1)
    assert noted(jo.evaluate(log, chosen), "chosen on this log")
    assert not noted(jo.evaluate(log, dict.fromkeys(range(8), "a")), "chosen on this log")


def test_one_decision_gives_students_interval():
    rewards = stats.norm.ppf(np.arange(0.5, 40) / 40) + 3
    report = jo.evaluate(decisions(rewards), {"s": "a"})
    assert report.stderr == pytest.approx(stats.sem(rewards))
    assert report.interval == pytest.approx(stats.t.interval(0.95, 39, 3, report.stderr), rel=1e-4)
    assert report.certified is None
    assert noted(report, "reward_range")


def test_equal_clusters_give_the_standard_error_of_their_means():
    random, user = np.random.default_rng(0), np.arange(200) % 10
    rewards = random.normal(size=10)[user] + random.normal(size=200)
    report = jo.evaluate(decisions(rewards, cluster=user), {"s": "a"})
    assert report.stderr == pytest.approx(stats.sem(rewards.reshape(20, 10).mean(axis=0)))
    assert report.num_clusters == 10
    alone = jo.evaluate(decisions(rewards, cluster=0 * user), {"s": "a"})
    assert alone.stderr == pytest.approx(rewards.std(ddof=1))


def coverage(draw, truth, datasets=300):
    random, log = np.random.default_rng(0), jo.logs.read(decisions(np.zeros(400)))
    held = 0
    for _ in range(datasets):
        data = dataclasses.replace(log.episodes, **draw(random))
        found = jo.intervals.delta_method(data, [0], 1)
        held += found.lower <= truth <= found.upper
    return held / datasets


@pytest.mark.parametrize(("marked", "low", "high"), [(True, 0.92, 0.98), (False, 0, 0.7)])
@pytest.mark.slow
def test_users_with_many_episodes_need_their_clusters(marked, low, high):
    def draw(random):
        user = random.integers(25, size=400)
        reward = random.normal(size=25)[user] + random.normal(size=400)
        return {"reward": reward, "cluster": user if marked else None}

    assert low < coverage(draw, 0) < high


@pytest.mark.slow
def test_rare_rewards_are_covered():
    # With 3.5 expected, the plain normal interval covers about 86%.
    assert coverage(lambda random: {"reward": 1.0 * (random.random(400) < 0.00875)}, 0.00875) > 0.93


def test_no_spread_never_gives_a_point():
    exact = stats.binomtest(0, 50).proportion_ci().high
    stated = jo.evaluate(
        decisions(np.zeros(50), cluster=np.arange(50)), {"s": "a"}, 1, 0.95, (0, 1)
    )
    assert stated.interval == pytest.approx((0, exact))
    elsewhere = jo.evaluate(decisions([0, 1] * 50, "ab"), {"s": "a"})
    assert elsewhere.interval == pytest.approx((0, exact))
    blind = jo.evaluate(decisions(np.zeros(50)), {"s": "a"})
    assert blind.interval == (-np.inf, np.inf)
    assert noted(blind, "Every reward in the log is 0")
    assert np.ptp(jo.evaluate(decisions(np.full(50, 0.1)), {"s": "a"}).interval) > 0.01


def test_a_single_sample_borrows_the_spread_of_the_others():
    rewards = np.random.default_rng(0).normal(0, 2, 1000)
    report = jo.evaluate(decisions(rewards, "a" + 999 * "b"), {"s": "a"})
    assert report.value == pytest.approx(rewards[0])
    assert report.stderr == pytest.approx(2, rel=0.1)


def test_unseen_pairs_are_named_and_widen_the_interval():
    log = table(*([("s", "a", 0), ("t", "a", x), "end"] for x in [0, 1] * 5000))
    policy = {"s": {"a": 0.9, "new": 0.1}, "t": {"a": 0.5, "other": 0.5}}
    report = jo.evaluate(log, policy, discount=1)
    assert report.value == pytest.approx(0.5)
    assert report.unseen_probability == pytest.approx(0.55)
    assert [(x.state, x.action) for x in report.unseen] == [("t", "other"), ("s", "new")]
    margin = 1.96 * 0.45 * 0.005
    assert report.interval == pytest.approx((0.225 - margin, 0.775 + margin), abs=1e-3)
    clustered = log.assign(cluster=log.episode)  # It spares the test a certificate.
    stated = jo.evaluate(clustered, policy, discount=1, return_range=(-1, 3))
    assert stated.interval == pytest.approx((0.225 - 0.55, 0.225 + 1.65), abs=0.01)
    unknown = jo.evaluate(log, {"s": "new", "t": "a"}, discount=1)
    assert unknown.interval == pytest.approx((0, 1), abs=1e-3)
    assert noted(unknown, "cannot judge")


def test_termination_belongs_to_the_transition():
    log = table(*[[("s", "a", 1), ("s", "a", 1), "end"]] * 20).assign(next_state="s")
    report = jo.evaluate(log, {"s": "a"}, discount=0.99)
    assert report.model.value == pytest.approx(1 / (1 - 0.99 / 2))
    assert (report.basis, report.value) == ("step", pytest.approx(1.99))  # All end at one step.


def test_a_censored_step_counts_as_going_on():
    log = table(*[[("s", "a", 1), ("s", "a", 1), x] for x in ["end", "cut"] * 10])
    report = jo.evaluate(log, {"s": "a"}, discount=1)
    assert report.value == pytest.approx(4)
    assert report.unseen_probability == 0
    assert dataclasses.astuple(report.calibration)[:3] == pytest.approx((4, 2, 4))
    assert jo.evaluate(log, {"s": "a"}, 1, horizon=3).value == pytest.approx(1 + 0.75 + 0.75**2)


def test_what_follows_the_horizon_is_not_unseen():
    log = table(*[[("s", "a", 1), ("t", "a", x), ("u", "a", 1), "cut"] for x in [0, 2] * 200])
    policy = dict.fromkeys("stu", "a")
    within = jo.evaluate(log, policy, discount=1, horizon=3)
    assert (within.value, within.unseen_probability) == pytest.approx((3, 0))
    assert np.ptp(within.interval) == pytest.approx(2 * 1.96 / 20, rel=0.01)
    assert jo.evaluate(log, policy, discount=0.5).unseen_probability == pytest.approx(0.25)


def test_a_policy_that_never_ends_is_refused():
    log = table(*[[("s", "stay", 1), ("s", "stay", 1), ("s", "go", 0), "end"]] * 5)
    with pytest.raises(ValueError, match="no way for it to end from state 's'"):
        jo.evaluate(log, {"s": "stay"}, discount=1)
    assert jo.evaluate(log, {"s": "stay"}, discount=0.5).value == pytest.approx(2)


def test_a_loop_seen_once_counts_as_unseen_and_one_seen_often_does_not():
    def log(times):
        looping = [("t", "wait", 0), ("t", "go", 1), "end"]
        return table(*[[("s", "go", x), "end"] for x in [0, 1] * 45], *[looping] * times)

    report = jo.evaluate(log(1), {"s": "go", "t": "wait"}, discount=1)
    assert report.unseen_probability == pytest.approx(1 / 91)
    assert noted(report, "way out of a loop")
    with pytest.raises(ValueError, match="no way for it to end from state 't'"):
        jo.evaluate(log(30), {"s": "go", "t": "wait"}, discount=1)


def test_it_computes_in_float64_with_x64_off():
    path = {"episode": np.zeros(10**6, int), "reward": np.full(10**6, 0.1)}
    log = path | {"state": path["episode"], "action": path["episode"]}
    assert jo.evaluate(log, [0], 0.9999, ends="truncated").value == pytest.approx(1000, rel=1e-9)
    assert not jax.config.jax_enable_x64


def test_an_omitted_state_is_an_error_only_if_reached():
    through = ([("s", "a", 0), ("t", x, x == "a"), "end"] for x in "aaab")
    log = table(*through, [("s", "b", 2), "end"]).astype({"reward": float})
    assert jo.evaluate(log, {"s": "b"}, 1).value == pytest.approx(2)
    with pytest.raises(ValueError, match=r"no action: 't'.*follow_logged"):
        jo.evaluate(log, {"s": "a"}, 1)
    assert jo.evaluate(log, {"s": "a"}, 1, follow_logged=True).value == pytest.approx(0.75)


def test_given_rewards_and_starts_replace_the_logs():
    log = table(*([("s", "a", x), ("t", "a", x), "end"] for x in [0, 2] * 50))
    policy, reward = {"s": "a", "t": "a", "u": "a"}, {"s": {"a": 5}, "t": {"a": 7}}
    assert jo.evaluate(log, policy, 1, initial="t").value == pytest.approx(1)
    known = jo.evaluate(log, policy, 1, reward=reward, initial={"s": 0.5, "t": 0.5})
    assert (known.value, known.stderr) == pytest.approx((9.5, 0))
    elsewhere = jo.evaluate(log, policy, 1, initial={"s": 0.75, "u": 0.25})
    assert elsewhere.unseen_probability == pytest.approx(0.25)
    with pytest.raises(ValueError, match="no entry for action 'a' in state 't'"):
        jo.evaluate(log, policy, 1, reward={"s": {"a": 5}})
    with pytest.raises(ValueError, match=r"initial sums to 0\.5"):
        jo.evaluate(log, policy, 1, initial={"s": 0.5})


def test_shared_error_cancels_in_a_paired_difference():
    random = np.random.default_rng(0)
    first, second = random.normal(0, 30, 400), random.normal(size=400) + np.arange(400) % 2
    steps = enumerate(zip(first, second, strict=True))
    log = table(*([("s", "a", x), ("t", "ab"[i % 2], y), "end"] for i, (x, y) in steps))
    policies = {name: {"s": "a", "t": name[0]} for name in ("a", "b", "b again")}
    found = jo.compare(log, policies, discount=1, baseline="a")
    welch = np.hypot(stats.sem(second[::2]), stats.sem(second[1::2]))
    assert found.differences["b"].value == pytest.approx(second[1::2].mean() - second[::2].mean())
    assert found.differences["b"].stderr == pytest.approx(welch)
    assert found["b"].stderr > 10 * welch
    assert found.difference("b", "logged") == found["b"].gain
    assert found.difference("b", "b again").interval == (0, 0)
    with pytest.raises(ValueError, match="no policy is named 'c'"):
        found.difference("b", "c")


def wandering(seed, effect):
    """Ten steps among three states, whose rewards get `effect(step, previous state)`."""
    random = np.random.default_rng(seed)
    path, (episode, step) = random.integers(3, size=(300, 11)), np.indices((300, 10))
    reward = path[:, :-1] + random.normal(size=step.shape) + effect(step, np.roll(path, 1)[:, :-1])
    columns = episode, path[:, :-1], random.integers(2, size=step.shape), reward, path[:, 1:]
    names = "episode", "state", "action", "reward", "next_state"
    log = {name: x.ravel() for name, x in zip(names, columns, strict=True)}
    return jo.evaluate(log, [0, 0, 0], 0.7, ends="truncated")


@pytest.mark.slow
def test_the_checks_find_dependence_and_keep_their_level():
    drifting = wandering(0, lambda step, previous: 0.3 * step)
    assert drifting.dependence["step"] < 1e-6
    assert "refutes the model" in drifting.verdict
    remembering = wandering(0, lambda step, previous: 0.5 * previous)
    assert remembering.dependence["previous_state"] < 1e-6 < 1e-3 < remembering.dependence["step"]
    assert "refutes the model" in remembering.verdict
    markov = [wandering(seed, lambda step, previous: 0) for seed in range(40)]
    assert not any(x.verdict for x in markov)
    for name in ("step", "previous_state"):
        assert stats.kstest([x.dependence[name] for x in markov], "uniform").pvalue > 0.01


def test_importance_sampling_stands_beside_the_model():
    rewards = np.random.default_rng(0).normal(1, 1, 300)
    report = jo.evaluate(decisions(rewards, "aabb", behavior_probability=[0.4] * 300), {"s": "a"})
    terms = rewards * np.resize([2.5, 2.5, 0, 0], 300)
    weighted = report.importance["per_decision"]
    assert (weighted.value, weighted.stderr) == pytest.approx((terms.mean(), stats.sem(terms)))
    assert "doubly robust" in str(report)
    # The probabilities are wrong, but the model is right.
    assert report.importance["doubly_robust"].value == pytest.approx(report.value, abs=0.1)


def test_a_stated_range_is_certified_and_enforced():
    log = decisions([0, 1, 1, 1] * 100)
    report = jo.evaluate(log, {"s": "a"}, return_range=(0, 1), independent=False)
    assert 0.5 < report.certified[0] < report.interval[0] < report.interval[1] < report.certified[1]
    with pytest.raises(ValueError, match="reward_range"):
        jo.evaluate(log, {"s": "a"}, reward_range=(0, 0.5))


def test_logs_of_similar_size_share_a_compilation():
    linearise.__wrapped__.clear_cache()
    for states, size in ((3, 40), (11, 90)):
        random = np.random.default_rng(size)
        state, action, next_state = random.integers([[states], [2], [states]], size=(3, size))
        log = {"state": state, "action": action, "next_state": next_state}
        log |= {"episode": np.arange(size), "reward": random.random(size)}
        jo.evaluate(log, [0] * states, 0.7, ends="truncated")
    assert linearise.__wrapped__._cache_size() == 1


@pytest.mark.parametrize(
    "option",
    [{"discount": 1.5}, {"confidence": 95}, {"horizon": 0}, {"bootstrap": 3}, {"seed": -1},
     {"reward_range": (1, 0)}, {"return_range": 5}],
)  # fmt: skip
def test_bad_options_are_refused_before_the_log_is_read(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        jo.evaluate("absent.csv", {"s": "a"}, **option)


def test_following_a_short_log_allows_for_an_action_that_it_has_not_shown():
    # A logger that takes the ruinous action one time in four hides it from 24% of such logs.
    reward = [1.0, 0.9, 1.0, 1.1, 1.0]
    log = {"episode": range(5), "state": ["s"] * 5, "action": ["safe"] * 5, "reward": reward}
    log = jo.logs.read(log, ends="terminated").extended(actions=["ruin"])
    report = jo.evaluate(log, {"s": "safe"}, return_range=(-9, 2))
    assert report.behavior.interval[0] < 0.75 * 1 + 0.25 * -9 < report.behavior.interval[1]
    assert report.gain.interval[0] < 0.25 * 10 < report.gain.interval[1]
