"""No workflow guesses a discount, and every export states the one that was used."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.cli.main import main

POLICY = {"new": "call"}
WORKFLOWS = {
    "evaluate": lambda log, **options: jo.evaluate(log, POLICY, **options),
    "compare": lambda log, **options: jo.compare(log, {"call": POLICY}, **options),
    "improve": jo.improve,
    "plan": lambda log, **options: jo.plan(log, POLICY, width=0.1, **options),
}
CLICKS = pd.DataFrame(
    {
        "episode": range(200),
        "state": "new",
        "action": ["mail", "call"] * 100,
        "reward": [0, 1, 0, 1, 0, 0, 1, 1] * 25,
        "terminated": True,
    }
)
LONGER = CLICKS.assign(episode=np.arange(200) // 2, terminated=[False, True] * 100)


@pytest.mark.parametrize("workflow", WORKFLOWS)
@pytest.mark.parametrize(
    "log",
    [
        LONGER,
        CLICKS.assign(terminated=np.arange(200) > 0, truncated=np.arange(200) == 0),
        CLICKS.assign(step=[0] * 199 + [5]),
    ],
    ids=["several steps", "one cut off", "one joined late"],
)
def test_a_missing_discount_is_asked_for(workflow, log):
    with pytest.raises(ValueError, match=r"discount=1 \(--discount 1\) for the plain total"):
        WORKFLOWS[workflow](log)


@pytest.mark.parametrize(
    "command", ["evaluate --policy p.csv", "improve", "plan --policy p.csv --width 1"]
)
def test_the_commands_ask_too(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    LONGER.to_csv("log.csv")
    (tmp_path / "p.csv").write_text("state,action\nnew,call\n")
    assert main([*command.split(), "log.csv"]) == 2
    assert "--discount 1" in capsys.readouterr().err


@pytest.mark.parametrize("workflow", WORKFLOWS)
@pytest.mark.parametrize(
    ("given", "used", "heading"), [(None, 0, "A one-step problem"), (0.5, 0.5, "Discount 0.5")]
)
def test_every_export_states_the_discount(workflow, given, used, heading, tmp_path):
    result = WORKFLOWS[workflow](CLICKS, discount=given)
    assert heading in " ".join(repr(result).split())
    assert json.loads(result.to_json())["discount"] == used
    assert {row["discount"] for row in result.rows()} == {used}
    result.to_csv(tmp_path / "result.csv")
    assert set(pd.read_csv(tmp_path / "result.csv").discount) == {used}


def test_a_click_rate_is_certified_as_a_probability():
    lower, upper = jo.evaluate(CLICKS, POLICY, reward_range=(0, 1)).certified
    assert 0.5 < lower < 0.75 < upper < 0.95
    assert jo.evaluate(CLICKS, {"new": "untried"}, reward_range=(0, 1)).certified == (0, 1)
