"""Text files as people save them."""

import gzip

import pytest

import jaxoff as jo

CLEAN = """episode,state,action,reward,terminated
1,007,wait,0.5,false
1,7,tréat,-1250.75,true
2,NA,wait,2,false
"""
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return jo.logs.read(path, **options)

    return read


def column(name, cells, separator=";"):
    """Return one cut episode with these cells in one column."""
    rows = [{"episode": 1, "state": i, "action": 0, "reward": 0, "terminated": 0} for i in range(9)]
    rows = [row | {name: cell} for row, cell in zip(rows, cells, strict=False)]
    return "\n".join(separator.join(map(str, x)) for x in [rows[0], *(r.values() for r in rows)])


FORMS = {
    "clean": CLEAN,
    "decimal comma": SEMICOLONS,
    "thousands": SEMICOLONS.replace("-1250", "\N{MINUS SIGN}1.250"),
    "quoted thousands": CLEAN.replace("-1250.75", '"-1,250.75"'),
    "percent": SEMICOLONS.replace("0,5", "50 %"),
    "a very long cell": CLEAN.replace("ted\n", "ted,note\n").replace(
        "true", "true," + "x" * 3 * 10**6
    ),
    "spaces before quotes": CLEAN.replace(",wait", ',   "wait"', 1),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "titles": 'sep=;\nThe "state and action log;;;;\n\n' + SEMICOLONS,
    "case": CLEAN.replace("reward", "Reward").replace("false", "FALSE").replace("true", "True"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n"),
    "trailing separators": CLEAN.replace("e\n", "e,\n"),
    "row names": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_alike(read, form):
    log = read(FORMS[form])
    assert [log.states[i] for i in log.episodes.state] == ["007", "7", "NA"]
    assert log.actions == ("tréat", "wait")
    assert log.episodes.reward.tolist() == [0.5, -1250.75, 2]
    assert log.episodes.terminated.tolist() == [False, True, False]
    assert log.unused == {}


def test_other_encodings_and_gzip(read):
    assert read(gzip.compress(CLEAN.encode()), "log.csv.gz").actions == ("tréat", "wait")
    assert read(CLEAN.encode("cp1252"), encoding="cp1252").actions == ("tréat", "wait")
    with pytest.raises(ValueError, match="encoding='cp1252'"):
        read(CLEAN.encode("cp1252"))


@pytest.mark.parametrize(
    ("cell", "decimal", "value"), [("1.234", ",", 1234), ("1,234", ",", 1.234)]
)
def test_an_ambiguous_number_needs_its_mark(read, cell, decimal, value):
    with pytest.raises(ValueError, match=r"'reward', row 2 \(line 3\).*ambiguous.*decimal="):
        read(column("reward", [1, cell]))
    assert read(column("reward", [1, cell]), decimal=decimal).episodes.reward[1] == value
    assert read(column("reward", ["0,5", cell])).episodes.reward[1] == value


@pytest.mark.parametrize(
    "cells",
    [
        ["10", "9"],
        ["1,5", "0,5"],
        ["1700000000000000001", "1700000000000000000"],
        ["2024-01-01T10:00:00Z", "2024-01-01T11:00:00+02:00"],
        ["01/02/2024 09:00", "31/01/2024 10:00"],
        ["2/1/2024 9:00 AM", "1/31/2024 1:00 PM"],
        ["02.01.2024", "03.02.2023"],
        ["2024-01-01 00:00:00.000000002", "2024-01-01 00:00:00.000000001"],
        ["10:00:00", "9:30:00"],
        ["1 Feb 2024", "31 Jan 2024"],
        ["01-Feb-24", "31-Jan-24"],
        ["Feb 1, 2024", "Jan 31, 2024"],
        ["2024-01", "2023-12"],
        ["Feb 2024", "Jan 2024"],
        ["01/2024", "12/2023"],
    ],
)
def test_steps_are_ordered_by_value(read, cells):
    assert read(column("step", cells)).episodes.state.tolist() == [1, 0]


@pytest.mark.parametrize("blank", ["", "NA"])
def test_integer_states_meet_a_next_state_saved_as_floats(read, blank):
    log = read(column("next_state", ["1.0", "2.0", blank]))
    assert (log.states, log.episodes.next_state.tolist()) == ((0, 1, 2), [1, 2, -1])


def test_labels_stay_as_typed(read):
    cells = ["250", "250.0", "#1", "it's", '"a;""b""\nc"', "1e3"]
    log = read(column("state", cells))
    assert [log.states[i] for i in log.episodes.state] == [*cells[:4], 'a;"b"\nc', "1e3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace("2,NA,wait,2", "\n2,NA,wait,"), r"row 3 \(line 7\).*missing"),
        (CLEAN.replace("0.5", "0,5"), "line 2: there are more cells"),
        (CLEAN.replace("0.5", "0,5,1,2"), r"(?i)line:? 2"),
        (CLEAN.replace("0.5", "n/a"), "'reward', row 1 .*'n/a' is not a finite number"),
        (CLEAN.replace("NA", '"NA'), "line 4: a quote is never closed"),
        (CLEAN.replace("ted", "ted,note").replace("true", 'true,"oh'), "line 3: a quote is never"),
        (CLEAN + "3,a,wait", "'reward', row 4 .*missing"),
        (CLEAN.replace("terminated", "state"), "2 columns that could be 'state'"),
        (column("step", ["01/02/2024", "02/01/2024"]), "day or the month"),
        (column("state", [1, "NA", 2]), "row 2 .*is missing.*missing='cut'"),
        (column("action", ["Wait", "wait"]), "row 2 .*'wait' differs from 'Wait'"),
        (column("reward", ["1", "2", "3 €"]), "row 3 .*'3 €'.*without units or currency signs"),
        (column("reward", ["1", "(2)"]), "row 2 .*plain numbers"),
        (column("terminated", ["onwaar"]), "row 1 .*'onwaar'.*write true or false"),
        ("Export, Q4;;\nid;mood;offer\n1;a;b", "'id', 'mood', 'offer'.*state=... reward=..."),
        (CLEAN + "1,a,wait,1,false", "need a step column"),
        (column("episode", ["1.23457E+17"]), "rounded"),
        (column("reward", ["0,5", "0.5"]), "not a finite number"),
        (CLEAN.splitlines()[0], "has no rows"),
        ("", "is empty"),
        (b"PAR1 and no more", "cannot be read"),
    ],
)
def test_errors_name_the_file_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(content)
    assert "log.csv" in str(error.value)


def test_names_and_paths_are_only_names_and_paths(read, tmp_path):
    name = "it's; a -- 100% (state)"
    log = read(CLEAN.replace("state", name), "o'brien [1].csv", columns={"state": name})
    assert log.states == ("7", "007", "NA")
    with pytest.raises(FileNotFoundError):
        jo.logs.read(tmp_path / "*.tsv")


def test_an_accent_typed_in_two_ways_is_one_action(read):
    log = read(column("action", ["tr\u00e9at", "tre\u0301at"]))
    assert (len(log.actions), log.episodes.action.tolist()) == (1, [0, 0])


def test_a_state_that_is_once_typed_otherwise_is_refused(tmp_path):
    def read(*states):
        (path := tmp_path / "log.csv").write_text("state,reward\n" + ",1\n".join([*states, ""]))
        return jo.logs.read(path, ends="terminated")

    with pytest.raises(ValueError, match=r"row 31.*'New\.' differs from 'new'"):
        read(*["new"] * 30, "New.", "warm")
    assert len(read(*["new", "New"] * 30).states) == 2
    assert len(read(*["AaBb"] * 30, "AABb", "aabb").states) == 3
