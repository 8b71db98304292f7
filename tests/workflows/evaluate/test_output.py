"""How reports are shown and exported, and the command that prints them."""

import csv
import io
import json

import pandas as pd
import pytest

import jaxoff as jo
from jaxoff.cli.main import main

STATE, ACTION = "<script>alert(1)</script>", "=1+1"


@pytest.fixture
def report():
    log = {"episode": range(40), "state": [STATE, "\x1b[2J"] * 20, "action": ["007"] * 40}
    policy = {STATE: {ACTION: 0.5, "007": 0.5}, "\x1b[2J": "007"}
    return jo.evaluate(log | {"reward": range(40)}, policy, ends="terminated")


def test_labels_stay_text_in_a_notebook_and_a_terminal(report):
    page = report._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert STATE in str(report)
    assert "\x1b" not in str(report)
    assert max(map(len, str(report).splitlines())) <= 100


def test_tables_keep_labels_as_text(report, tmp_path):
    report.to_csv(tmp_path / "report.csv")
    with open(tmp_path / "report.csv", newline="") as file:
        rows = list(csv.DictReader(file, quoting=csv.QUOTE_NONNUMERIC))
    assert {row["action"] for row in rows} == {"", "007", "'" + ACTION}
    assert (rows[0]["lower"], rows[0]["upper"]) == report.interval
    frame = pd.DataFrame(report.rows()).set_index("quantity")
    assert frame.loc["unseen", ["state", "action"]].tolist() == [STATE, ACTION]
    assert frame.loc["unseen", "value"] == pytest.approx(0.25)
    with pytest.raises(ValueError, match="cannot write"):
        report.to_csv(tmp_path / "absent" / "report.csv")


def test_json_has_no_infinity():
    log = {"episode": [1], "state": [2**63 - 1], "action": ["a"], "reward": [0]}
    data = json.loads(jo.evaluate(log, {2**63 - 1: "b"}, ends="terminated").to_json())
    assert data["interval"] == [None, None]
    assert data["unseen"] == [{"state": 2**63 - 1, "action": "b", "probability": 1}]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{i};s;{'ab'[i % 2]};{i % 4},5\n" for i in range(40))
    (tmp_path / "log.csv").write_text("id;state;action;reward\n" + rows + ";;;\n")
    for action in "ab":
        (tmp_path / f"{action}.csv").write_text(f"state,action\ns,{action}\n")
    return ["evaluate", "log.csv", "--policy", "a.csv", "--columns", "episode=id"]


def test_the_command_prints_the_reports_fields(files, capsys):
    assert main([*files, "--ends", "terminated", "--discount", "0.9", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    report = jo.evaluate("log.csv", "a.csv", 0.9, columns={"episode": "id"}, ends="terminated")
    assert printed == report.to_dict()
    assert printed["value"] == pytest.approx(1.5)
    assert {"stderr", "interval", "certified", "unseen_probability"} < set(printed)


def test_the_command_compares_policies(files, capsys):
    assert main([*files, "--ends", "terminated", "--baseline", "b.csv", "--csv", "out.csv"]) == 0
    assert "Paired gain over b.csv" in capsys.readouterr().out
    last = pd.read_csv("out.csv").iloc[-1]
    assert (last.policy, last.quantity, last.value) == ("a.csv", "difference", pytest.approx(-1))


@pytest.mark.parametrize(
    ("extra", "message"),
    [([], "--ends"), (["--csv", "log.csv"], "overwrite"), (["--columns", "id"], "ROLE=NAME")],
)
def test_the_command_explains_a_mistake(files, capsys, extra, message):
    assert main([*files, *extra]) == 2
    assert message in capsys.readouterr().err


def test_the_command_notes_a_strange_state_in_any_encoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = {"id": range(40), "mood": ["calm", "cross"] * 20, "action": "x", "reward": range(40)}
    pd.DataFrame(log).to_csv("log.csv")
    pd.DataFrame({"state": ["calm", "cr\u00f6s"], "action": "x"}).to_csv("p.csv")
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    options = "--follow-logged --ends terminated --columns episode=id,state=mood"
    assert main(["evaluate", "log.csv", "--policy", "p.csv", *options.split()]) == 0
    out.seek(0)
    assert r"1 of the policy's states, such as 'cr\xf6s'" in out.read()


def test_the_command_takes_an_estimator_and_a_rule(tmp_path, capsys):
    rows = [f"{i},new,mail,{i % 2},true" for i in range(20)]
    log, policy = tmp_path / "log.csv", tmp_path / "policy.csv"
    log.write_text("\n".join(["episode,state,action,reward,terminated", *rows]))
    policy.write_text("state,action,probability\nnew,mail,0.5\nnew,call,0.5\n")
    options = ["--estimator", "minimax", "--unseen", "terminate", "--json"]
    assert main(["evaluate", str(log), "--policy", str(policy), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["estimator"], report["unseen_rule"]) == ("minimax", "terminate")
    assert report["value"] == pytest.approx(0.25)  # The unseen call earns nothing.
