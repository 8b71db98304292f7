"""Policies, in each form, against a log's labels."""

from types import SimpleNamespace

import numpy as np
import pytest

import jaxoff as jo


def make_log(states, actions, **options):
    columns = {"episode": range(len(states)), "state": states, "action": actions}
    return jo.logs.read(columns | {"reward": range(len(states))}, ends="terminated", **options)


def as_dict(log, policy):
    log, [policy] = jo.logs.read_policies(log, [policy])
    assert (policy.omitted == (policy.probabilities.sum(1) == 0)).all()
    pairs = zip(*np.nonzero(policy.probabilities), strict=True)
    return {(log.states[s], log.actions[a]): policy.probabilities[s, a] for s, a in pairs}


@pytest.fixture(scope="module")
def log():
    return make_log([0, 2, 2], [0, 0, 2])


def test_all_forms_agree(log, tmp_path):
    (path := tmp_path / "policy.csv").write_text(
        "Plan;;\nState;Action;Probability\n0;0;25%\n0;1;0,75\n\n2;2;1\n2;0;0\n"
    )
    forms = [
        {0: {0: 0.25, 1: 0.75}, 2: 2},
        {"0": {"0": 0.25, "1": 0.75}, np.int64(2): {2.0: np.float32(1)}},
        np.array([[0.25, 0.75, 0], [0, 0, 0], [0, 0, 1]], np.float32),
        path,
    ]
    for form in forms:
        assert as_dict(log, form) == {(0, 0): 0.25, (0, 1): 0.75, (2, 2): 1}
    assert as_dict(log, [2, 0, 1]) == {(0, 2): 1, (1, 0): 1, (2, 1): 1}


def test_frames_and_series(log):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"state": [2, 0], "action": [0, 2]})
    for form in (frame, frame.set_index("state"), frame.set_index("state").action):
        assert as_dict(log, form) == {(0, 2): 1, (2, 0): 1}


def test_several_policies_extend_the_log_and_keep_its_data(log):
    policies = [{1: 0, 0: {1: 0.5, 2: 0.5, 0: 0}}, {5: -1}]
    wider, (first, second) = jo.logs.read_policies(log, policies)
    assert (wider.states, wider.actions) == ((0, 1, 2, 5), (-1, 0, 1, 2))
    assert wider.counts.visits.tolist() == [[0, 1, 0, 0], [0] * 4, [0, 1, 0, 1], [0] * 4]
    assert wider.counts.starts.tolist() == [1, 0, 2, 0]
    assert wider.episodes.available.all()
    assert (wider.episodes.next_state == -1).all()
    assert first.omitted.tolist() == [False, False, True, True]
    assert (first.num_pairs, second.num_pairs, second.probabilities[3, 0]) == (3, 1, 1)


def test_labels_match_only_if_written_alike():
    log = make_log(["007", "7", "NA", "250", "250.0", "0,5", "TRUE", "e\u0301"], ["x"] * 8)
    for label, expected in [(7, "7"), (7.0, "7"), (0.5, "0,5"), (True, "TRUE"), ("é", "e\u0301")]:
        assert as_dict(log, {label: "x"}) == {(expected, "x"): 1}
    for label in ("007", "NA", "250", "250.0", "07"):
        assert as_dict(log, {label: "x"}) == {(label, "x"): 1}
    assert make_log([7], [0]).find_states(["007", "7", 7.5]).tolist() == [-1, 0, -1]


def test_states_of_several_columns(tmp_path):
    log = make_log([1, 2], ["a", "b"], columns={"state": ["state", "reward"]})
    (path := tmp_path / "policy.csv").write_text("reward,state,action\n0,1.0,b\n7,1.0,a\n")
    expected = {((1, 0), "b"): 1, ((1, 7), "a"): 1}
    assert as_dict(log, path) == as_dict(log, {("1", 0): "b", (1, 7): "a"}) == expected


def test_boolean_actions_are_0_and_1():
    log = make_log([0, 1], [True, False])
    for policy in ([1, 0], {0: 1, 1: 0}, {0: "TRUE", 1: False}):
        wider, [read] = jo.logs.read_policies(log, [policy])
        assert (wider, read.probabilities.tolist()) == (log, [[0, 1], [1, 0]])


def test_a_spreadsheets_apostrophe_is_not_part_of_a_label(tmp_path):
    log = make_log(["=A1", "'@home"], [-1, 2])
    (path := tmp_path / "policy.csv").write_text("state,action\n'=A1,'-1\n'@home,2\n")
    assert as_dict(log, path) == {("=A1", -1): 1, ("'@home", 2): 1}


def test_typed_thirds_are_thirds(log):
    policy = as_dict(log, {0: dict.fromkeys(range(3), 0.333)})
    assert list(policy.values()) == pytest.approx([1 / 3] * 3, rel=1e-12)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({2: {0: 0.5, 2: 0.4}}, "state 2 sum to 0.9"),
        ({2: {0: 1.5, 2: -0.5}}, "action 2 in state 2 the probability -0.5"),
        ({2: {0: np.nan}}, "probability nan"),
        ({2: {0: "1"}}, "probability in state 2"),
        ({2: None}, "missing"),
        ({2: [0.5, 0.5]}, "a list"),
        ({(2, 1): 0}, r"state \(2, 1\)"),
        ({}, "empty"),
        ([0, 0], "no place for the log's state 2"),
        (np.full((3, 2), 0.5), "no place for the log's action 2"),
        ([0, -1, 0], r"policy\[1\] is -1"),
        ([0.5, 0, 0], "integer"),
        ("state,action\n0,0\n0,2", r"policy.csv, column 'state', row 2 \(line 3\).*repeated"),
        ("state,action,probability\n0,0,.5\n0,0,.5", "row 2 .*repeated"),
        ("state,action,probability\n0,0,50", "row 1 .*no probability"),
        ("state,choice\n0,0", "no column 'action'"),
    ],
)
def test_bad_policies(log, tmp_path, policy, message):
    if isinstance(policy, str):
        (tmp_path / "policy.csv").write_text(policy)
        policy = tmp_path / "policy.csv"
    with pytest.raises(ValueError, match=message):
        as_dict(log, policy)


def test_text_labels_refuse_an_array_and_a_misspelled_action():
    log = make_log(["a"], ["wait"])
    with pytest.raises(ValueError, match="integers from 0"):
        as_dict(log, [0])
    with pytest.raises(ValueError, match="'Wait' where the log has 'wait'"):
        as_dict(log, {"a": "Wait"})


def test_a_misspelled_state_or_action_is_refused():
    log = make_log(["At risk", "1-2"], ["E-mail", "wait"])
    with pytest.raises(ValueError, match="state 'at-risk' where the log has 'At risk'"):
        as_dict(log, {"at-risk": "wait"})
    with pytest.raises(ValueError, match="action 'Email' where the log has 'E-mail'"):
        as_dict(log, {"At risk": "Email"})
    assert len(as_dict(log, dict.fromkeys(["At risk", "at risk", "12"], "wait"))) == 3


def test_a_result_is_no_policy(log):
    with pytest.raises(TypeError, match=r"pass its \.policy"):
        as_dict(log, SimpleNamespace(policy={0: 0}))
