"""Files that any release wrote still open whole. Never write the files in stored/ again."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from tests.helpers import REF_BEHAVIOR, REF_TARGET

STORED = Path(__file__).parent / "stored"
ROW = np.arange(400)
OFFERS = {
    "episode": ROW,
    "state": np.array(["=new", "007"])[ROW % 2],
    "discount": np.array([0, 0.25])[ROW // 2 % 2],
    "action": np.array(["-mail", 'call, "now"'])[ROW // 4 % 2],
    "reward": 1.0 * ((ROW % 2 == ROW // 4 % 2) ^ (ROW % 7 == 0)),
}


def table(log, policy):
    same, [read] = jo.logs.read_policies(log, [policy])
    assert (same.states, same.actions) == (log.states, log.actions)
    return read.probabilities.tolist()


@pytest.mark.parametrize(("workflow", "least"), [("improve", 0), ("plan", 0.125)])
@pytest.mark.parametrize(
    ("labels", "state"), [("single", ["state"]), ("parts", ["state", "discount"])]
)
def test_a_policy_without_its_discount_opens_whole(workflow, least, labels, state):
    log = jo.logs.read(OFFERS, columns={"state": state}, ends="terminated")
    expected = np.repeat([[least, 1 - least], [1 - least, least]], len(state), axis=0)
    assert table(log, STORED / f"{workflow}_{labels}_v1.csv") == expected.tolist()


@pytest.mark.parametrize(
    ("name", "state", "heading"),
    [
        ("discount", ["discount"], "discount"),
        ("discount", ["state", "discount"], "discount_factor"),
        ("Discount %", ["state", "Discount %"], "discount_factor"),
    ],
)
def test_a_logs_own_discount_column_stays_a_label(name, state, heading, tmp_path):
    frame = pd.DataFrame(OFFERS).rename(columns={"discount": name})
    log = jo.logs.read(frame, columns={"state": state}, ends="terminated")
    plan = jo.plan(log, dict.fromkeys(log.states, "-mail"), 0.5, width=0.02)
    plan.to_csv(path := tmp_path / "policy.csv")
    assert set(pd.read_csv(path)[heading]) == {0.5}
    assert table(log, path) == table(log, plan.behavior)


def test_a_study_opens_whole():
    study = jo.load_study(STORED / "study_v1.jsonl")
    assert (study.num_episodes, study.estimator) == ((20, 200), "sample_mean")
    assert study.estimates.shape == study.missed.shape == study.truths.shape == (2, 48)
    assert study.truth == pytest.approx(6.0131516, abs=1e-7)
    assert study.estimates.mean(axis=1) == pytest.approx([5.9301781, 6.0020992], abs=1e-7)


def test_a_study_resumes(tmp_path):
    path = shutil.copy(STORED / "study_v1.jsonl", tmp_path)
    problem = jax.random.key(3), jo.envs.chain(), REF_BEHAVIOR, REF_TARGET, [20, 200], 64
    with jax.default_device("cpu"):  # A CPU wrote the file, and a GPU draws other datasets.
        resumed = jo.study(*problem, output=path)
        np.testing.assert_allclose(resumed.estimates, jo.study(*problem).estimates, rtol=1e-9)
    assert jo.load_study(path).num_datasets == 64
    assert Path(path).read_bytes().startswith((STORED / "study_v1.jsonl").read_bytes())


@pytest.mark.parametrize("labels", ["single", "parts"])
def test_a_policy_on_a_built_state_needs_only_its_file(labels):
    """These are of version 2, whose headings describe the parts of the state."""
    rows = {"episode": [1, 1, 2], "dose": [-3, 7, 4.9], "action": ["-mail", None, None]}
    wanted = [{"-mail": 1.0}, {'call, "now"': 1.0}, {"-mail": 1.0}]
    assert jo.logs.decide(STORED / f"improve_{labels}_v2.csv", rows) == wanted


def test_a_built_state_is_saved_with_its_edges(tmp_path):
    state = jo.logs.binned("dose", 2)
    offers = OFFERS | {"dose": 5 * (ROW % 2)}
    better = jo.improve(offers, columns={"state": state}, ends="terminated")
    better.to_csv(path := tmp_path / "policy.csv")
    assert path.read_bytes() == (STORED / "improve_single_v2.csv").read_bytes()
    new = {"dose": [4, 100, 5]}
    wanted = [{"-mail": 1.0}, {'call, "now"': 1.0}, {'call, "now"': 1.0}]
    assert jo.logs.decide(path, new) == better.decide(new) == wanted
