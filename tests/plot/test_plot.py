import dataclasses
import io
import sys

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure

import jaxoff as jo
from tests.helpers import REF_TARGET

# Mathtext would refuse the first, and a legend would drop it.
HOSTILE, LONG = r"_cost $\nope$ 5%", "a policy with a very long name indeed, " * 3 + "v2"


@pytest.fixture
def axis():
    return Figure().subplots()


@pytest.fixture
def study():
    """Errors run evenly over +-1/100 and +-1/10, and are doubled for the second estimator."""
    errors = np.multiply.outer([[0.01, 0.02], [0.1, 0.2]], np.linspace(-1, 1, 201))
    rest = np.zeros(errors.shape, bool), np.full(errors.shape, 3.0), None, None, None, None
    return jo.Study(3.0, (100, 10), (HOSTILE, "other"), {}, 3 + errors, *rest)


@pytest.fixture(scope="module")
def comparison():
    log = {"episode": range(200), "state": ["new"] * 200, "action": ["mail", "call"] * 100}
    log["reward"] = [0, 1, 1, 1, 0, 0, 0, 1] * 25
    policies = {HOSTILE: {"new": "mail"}, LONG: {"new": "call"}}
    return jo.compare(log, policies, ends="terminated", baseline=HOSTILE)


def drawn(axis):
    """Return an axis's lines and collections by their labels as shown."""
    return {shown(x.get_label()): x for x in [*axis.lines, *axis.collections]}


def shown(label):
    return label.replace(r"\$", "$").strip()


def rows(axis):
    return [shown(x.get_text()) for x in axis.get_yticklabels()]


def spans(collection):
    return [list(x[:, 0]) if len(x) else None for x in collection.get_segments()]


def test_errors_are_quantiles_in_order_of_size_beside_the_bounds(study, axis):
    assert jo.plot.errors(study, {"bound": [0.5, np.inf]}, confidence=0.5, axis=axis) is axis
    lines = drawn(axis)
    np.testing.assert_allclose(lines[HOSTILE].get_xydata(), [[10, 0.05], [100, 0.005]])
    np.testing.assert_allclose(lines["other"].get_ydata(), [0.1, 0.01])
    np.testing.assert_equal(lines["bound (infinite at 1 of 2 sizes)"].get_ydata(), [np.nan, 0.5])
    assert (axis.get_xscale(), axis.get_yscale()) == ("log", "log")
    axis.clear()
    line = drawn(jo.plot.errors(study, confidence=None, axis=axis))["other"]
    np.testing.assert_allclose(line.get_ydata(), np.array([0.2, 0.02]) / 3**0.5, rtol=0.01)


def test_failed_datasets_are_shown(study):
    study.estimates[0, 1, :50], study.estimates[1, 1] = np.nan, np.nan
    first, second = Figure().subplots(2)
    lines = drawn(jo.plot.errors(study, axis=first))
    marks = lines["failed datasets left out (up to 201 of 201)"].get_xydata()
    np.testing.assert_equal(marks, lines["other (no value at 1 of 2 sizes)"].get_xydata())
    labels = rows(jo.plot.spread(study, axis=second))
    assert labels[1::2] == ["other\n100 episodes, 50 failed", "other\n10 episodes, 201 failed"]
    assert len(second.patches) == 3


def test_the_spread_has_each_row_s_quantiles_and_ignores_a_wild_estimate(study, axis):
    study.estimates[0, 0, -1], study.truths[1, 1] = 1e9, 2.5
    marks = drawn(jo.plot.spread(study, axis=axis))
    widths = np.array([0.01, 0.02, 0.1, 0.2])
    np.testing.assert_allclose(spans(marks["middle 90%"]), 3 + np.outer(widths, [-0.9, 0.9]))
    np.testing.assert_allclose([np.ptp(x.get_data().edges) for x in axis.patches], 2 * widths, 0.02)
    assert marks["true value"].get_xdata() == [3, 3]
    assert marks["mean of what it estimates"].get_xydata().round().tolist() == [[2, 3]]


def test_intervals_are_those_of_the_reports(comparison):
    first, second = Figure().subplots(2)
    marks, mail = drawn(jo.plot.intervals(comparison, axis=first)), comparison[HOSTILE]
    np.testing.assert_allclose(marks["estimate"].get_xdata(), [0.25, 0.75, 0.5])
    expected = mail.interval, comparison[LONG].interval, mail.behavior.interval
    np.testing.assert_allclose(spans(marks["95% interval"]), expected)
    assert rows(first) == [HOSTILE, "a policy with a very lo…e indeed, v2", "logged behavior"]
    marks = drawn(jo.plot.intervals(comparison, gain=True, axis=second))
    assert spans(marks["95% interval"]) == [list(comparison.differences[LONG].interval)]
    assert shown(second.get_xlabel()) == f"paired gain over {HOSTILE}"
    assert second.get_xlim()[0] < 0


def test_an_infinite_end_is_an_arrow_at_the_edge(comparison, axis):
    report = dataclasses.replace(comparison[LONG], certified=(0.1, np.inf))
    (low, high), _ = spans(drawn(jo.plot.intervals(report, axis=axis))["95% certified"])
    (arrow,) = (x for x in axis.lines if x.get_marker() == ">")
    assert (low, arrow.get_xydata().tolist()) == (0.1, [[high, 0]])
    assert report.interval[1] < high < axis.get_xlim()[1] < 1.1


def test_coverage_sets_steps_against_occupancy_and_names_the_worst(axis):
    steps = {"state": [HOSTILE] * 3 + ["b"], "action": ["x", "x", "y", "x"], "reward": [0] * 4}
    log = jo.logs.read(steps | {"episode": range(4)}, ends="terminated")
    marks = drawn(jo.plot.coverage(log, [[3, 1e-9], [0, 1]], axis=axis))
    np.testing.assert_allclose(
        marks["2 logged pairs: 75% of use"].get_xydata(), [[3, 2], [3e-6, 1]], rtol=1e-6
    )
    assert marks["1 unseen pair: 25% of use"].get_xydata().tolist() == [[1, 0]]
    assert list(marks)[-3:] == ["b, y", f"{HOSTILE}, x", f"{HOSTILE}, y"]
    assert "1 smaller" in axis.get_xlabel()
    with pytest.raises(ValueError, match=r"occupancy.*\(2, 2\)"):
        jo.plot.coverage(log, np.ones((3, 2)), axis=axis)
    with pytest.raises(ValueError, match="not finite"):
        jo.plot.coverage(log.counts, np.full((2, 2), np.nan), axis=axis)


def test_sensitivity_is_drawn_by_pair_and_by_state():
    result, (first, second) = jo.sensitivity(jo.envs.chain(), REF_TARGET), Figure().subplots(2)
    importance = np.asarray(result.importance)
    jo.plot.sensitivity(result, limit=3, states="abcde", axis=first)
    largest = np.sort(importance, axis=None)[::-1][:3]
    np.testing.assert_allclose([bar.get_width() for bar in first.patches], largest)
    state, action = divmod(importance.argmax(), 2)
    assert rows(first)[0] == f"{'abcde'[state]}, action {action}"
    assert f"with {1 - largest.sum() / importance.sum():.1%}" in first.get_xlabel()
    image = jo.plot.sensitivity_grid(result, (1, 5), axis=second).images[0].get_array()
    np.testing.assert_allclose(image[0], 100 * importance.sum(1) / importance.sum(), rtol=1e-5)
    with pytest.raises(ValueError, match="5 states"):
        jo.plot.sensitivity_grid(result, (2, 2))
    with pytest.raises(ValueError, match="actions has 3 labels"):
        jo.plot.sensitivity(result, actions="abc")


def test_labels_stay_text_whatever_the_style(study, comparison):
    first, second = Figure().subplots(2)
    with rc_context({"text.usetex": True, "text.parse_math": False}):
        jo.plot.errors(study, axis=first)
    jo.plot.intervals(comparison, gain=True, axis=second)
    with rc_context({"svg.fonttype": "none"}):
        first.figure.savefig(page := io.StringIO(), format="svg")
    assert page.getvalue().count(HOSTILE + "</text>") == 2


def test_bad_input_is_refused(study, comparison):
    with pytest.raises(ValueError, match="'b' has 3 numbers; expected 2"):
        jo.plot.errors(study, {"b": [1, 2, 3]})
    with pytest.raises(ValueError, match="confidence is 95"):
        jo.plot.errors(study, confidence=95)
    with pytest.raises(TypeError, match="study has the type Comparison"):
        jo.plot.spread(comparison)
    with pytest.raises(TypeError, match="one matplotlib axis"):
        jo.plot.spread(study, axis=Figure())
    with pytest.raises(ValueError, match="202 rows"):
        jo.plot.intervals(dict.fromkeys(map(str, range(201)), comparison[LONG]))
    other = dataclasses.replace(comparison[LONG], confidence=0.9)
    with pytest.raises(ValueError, match="different confidence"):
        jo.plot.intervals({"a": comparison[LONG], "b": other})


def test_a_missing_matplotlib_names_what_to_install(study, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install matplotlib, or .*"\.\[plot\]"'):
        jo.plot.spread(study)


def test_coverage_takes_a_report_even_with_a_loop_by_accident(axis):
    # The one step of (b, x) stays in b, so the fitted model alone has no occupancy at discount 1.
    log = {
        "episode": [*range(8), 8, 8, 8],
        "state": [*"a" * 9, "b", "b"],
        "reward": [1] * 8 + [0] * 3,
    }
    log["action"] = [*"x" * 10, "y"]
    report = jo.evaluate(log, {"a": "x", "b": "x"}, 1, ends="terminated")
    assert report.visits.tolist() == [[9, 0], [1, 1]]
    marks = drawn(jo.plot.coverage(report, axis=axis))
    np.testing.assert_allclose(marks["a, x"].get_xydata(), [[1, 9]])
    # It enters b one time in nine, where the log's mean return stands in for the rest.
    np.testing.assert_allclose(marks["b, x"].get_xydata(), [[1 / 9, 1]])
    assert "occupancy" not in report.to_dict()
    with pytest.raises(TypeError, match="with an occupancy"):
        jo.plot.coverage(jo.logs.read(log, ends="terminated"))


def test_a_short_logarithmic_axis_has_plain_ticks(study, axis):
    jo.plot.errors(study, axis=axis).figure.draw_without_rendering()
    assert {"10", "20", "50", "100"} <= {x.get_text() for x in axis.get_xticklabels()}
    assert not any(x.get_text() for x in axis.get_xticklabels(minor=True))
