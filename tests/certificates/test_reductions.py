"""Questions that are reduced to a plain one: differences, horizons, and logs in time order."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxoff as jo
from experiments.certificates.cases import LADDER, Case
from jaxoff.certificates import batches, coupling, outcomes, parts
from jaxoff.data.tally import count_cells
from tests.certificates.test_certificates import CASE, UNIT, certified, one_log
from tests.certificates.test_inequalities import question
from tests.helpers import logged

KEY = jax.random.key(0)
LARGE = dataclasses.replace(CASE, num_episodes=5000, steps=40)


def exact_log():
    """Return a log whose frequencies are the ladder's probabilities, with starts as in `CASE`."""
    steps = [
        (*pair, reward, following or 0, "terminated" if following is None else "")
        for pair, rows in LADDER.items()
        for chance, following, reward in rows
        for _ in range(round(10 * chance))
    ]
    first = np.resize([0, 0, 0, 1, 1], len(steps))
    return dataclasses.replace(logged(steps, 3, 2), initial_state=first)


def plug_in(atoms, side):
    """Return the start's gap if the frequencies are the truth, and unknown gaps are 0."""
    share = atoms.count[side] / atoms.per_atom(atoms.per_pair(atoms.count[side])).clip(min=1e-9)
    gaps = np.zeros(len(atoms.policy))
    for _ in range(300):
        pairs = atoms.per_pair(share * (atoms.base[side] + atoms.onward(gaps)))
        gaps = atoms.mixed(pairs + atoms.settled[side])
    return atoms.initial @ gaps


@pytest.mark.parametrize("targets", [(0.9, 0.7), (0.0, 1.0), (0.3, 0.3), (1.0, 0.5)])
def test_the_three_layers_are_worth_the_difference(targets):
    cases = [dataclasses.replace(CASE, target=x) for x in targets]
    first, second = (question(x.policy, 0.9, (-1, 2)) for x in cases)
    atoms = coupling.coupled(jo.count(exact_log()), first, second, None, None)
    for form in atoms, *outcomes.compacted(atoms):
        gaps = np.array([plug_in(form, side) for side in (0, 1)])
        ends = coupling.difference_of(first, second).interval(gaps)
        np.testing.assert_allclose(ends, cases[0].truth - cases[1].truth, atol=1e-12)


def test_what_both_policies_omit_does_not_cancel():
    first = question(CASE.policy * [[1], [0], [1]], 0.9, (-1, 2), initial=1)
    atoms = coupling.coupled(jo.count(exact_log()), first, first, None, None)
    assert plug_in(atoms, 0) == plug_in(atoms, 1) == 0


@pytest.mark.parametrize("targets", [(0.9, 0.7), (0.0, 1.0), (1.0, 0.5)])
def test_the_layers_share_each_step_of_a_bet(x64, targets):
    log = exact_log()
    counts, cell = count_cells(log)
    dealt = batches.of_episodes(log, counts, cell, batches.at_random(KEY, log))
    asked = (question(dataclasses.replace(CASE, target=x).policy) for x in targets)
    atoms = coupling.coupled(counts, *asked, None, dealt)
    for side in 0, 1:
        visits = atoms.per_pair(atoms.count[:, side].sum(axis=0)).reshape(3, 4, 3).sum(axis=0)
        np.testing.assert_allclose(visits, [[10, 10, 0]] * 3 + [[60, 0, 0]])


@pytest.mark.slow
def test_similar_policies_differ_by_less_than_either_is_known():
    log, other = one_log(LARGE), dataclasses.replace(CASE, target=0.85)
    log = dataclasses.replace(log, behavior_probability=None)
    lower, upper = certified(log, baseline=other.policy).interval
    assert lower < CASE.truth - other.truth < upper
    assert upper - lower < 0.6 * np.ptp(certified(log).interval)


@pytest.mark.slow
def test_the_gain_subtracts_a_bound_on_the_mean_return(x64):
    log, behavior = one_log(LARGE), dataclasses.replace(CASE, target=0.8)
    known = {"discount_stops": False, "confidence": 0.975, **UNIT}
    own = jo.certificates.intersection(KEY, log, CASE.policy, 0.9, **known)
    logged = jo.certificates.betting(log, behavior.policy, 0.9, **known)
    gain = jo.certificates.difference(
        KEY, log, CASE.policy, None, 0.9, discount_stops=False, **UNIT
    )
    assert gain == pytest.approx((own[0] - logged[1], own[1] - logged[0]), abs=1e-6)
    assert gain[0] < CASE.truth - behavior.truth < gain[1]


@pytest.mark.parametrize(
    ("options", "reason"), [({"initial": 0}, "own starts"), ({"in_order": True}, "independent")]
)
def test_a_gain_that_is_not_proved_is_refused(options, reason):
    result = certified(one_log(), baseline="logged", **options)
    assert result.interval is None
    assert reason in result.notes[0]


@pytest.mark.parametrize("horizon", [1, 2, 3, 100])
def test_the_step_in_the_state_keeps_the_value(horizon):
    """Each path of this log is certain, so its frequencies are the truth."""
    table = {(0, 0): [(1.0, 1, 0.1)], (1, 0): [(1.0, 2, 0.3)], (2, 0): [(1.0, 0, -0.2)]}
    case = Case(table, 0.5, (-1, 1), horizon, behavior=1.0, num_episodes=2, steps=60)
    log, (asked,) = batches.unrolled(one_log(case), [question(case.policy, 0.5, (-1, 1), horizon)])
    atoms = outcomes.both_sides(jo.count(log), asked, None)
    ends = asked.interval(np.array([plug_in(atoms, side) for side in (0, 1)]))
    np.testing.assert_allclose(ends, case.truth, atol=1e-12)
    assert asked.num_pairs == 3 * horizon


@pytest.mark.slow
def test_under_a_horizon_the_joint_part_is_the_narrower_one():
    case, other = (dataclasses.replace(LARGE, horizon=4, target=x) for x in (0.9, 0.7))
    for baseline, truth in (None, case.truth), (other.policy, case.truth - other.truth):
        found = certified(one_log(LARGE), case, baseline=baseline).parts
        assert found["joint"][0] < truth < found["joint"][1]
        assert np.ptp(found["joint"]) < 0.6 * np.ptp(found["pairwise"])


def test_a_log_in_time_order_is_cut_at_places_that_its_length_barely_decides():
    def dealt(size):
        return batches.in_time(logged([(0, 0, 0, 0, "terminated")] * size, 3, 2))

    short, long = dealt(1024), dealt(1448)
    np.testing.assert_array_equal(short.steps, long.steps[:1024])
    np.testing.assert_array_equal(short.starts, short.steps)
    assert (np.diff(long.steps) >= 0).all()
    assert (long.steps < 32).sum() == 1024
    assert (dealt(1449).steps < 32).all()


def test_a_log_in_time_order_pays_for_every_length(x64):
    log = one_log(LARGE)
    asked = (question(CASE.policy, 0.9),)
    found = parts.ordered_parts(log, asked, parts.Effort())[0]
    counts, cell = count_cells(log)
    dealt = batches.of_episodes(log, counts, cell, batches.in_time(log))
    fixed = parts.joint_parts(counts, dealt, asked, parts.Effort())
    np.testing.assert_array_equal(found["pairwise"], fixed["pairwise"])
    expected = np.sqrt(np.log(62 * 2 / 0.035) / np.log(2 / 0.035))
    assert np.ptp(found["joint"]) / np.ptp(fixed["joint"]) == pytest.approx(expected, rel=0.05)
    assert found["pairwise"][0] < found["joint"][0] < CASE.truth < found["joint"][1]


def test_a_model_too_large_for_the_joint_part_leaves_its_risk_unused(monkeypatch):
    timed = dataclasses.replace(CASE, horizon=3)
    usual = certified(one_log()).parts
    monkeypatch.setattr(parts, "_MOST_OUTCOMES", 1)
    monkeypatch.setattr(batches, "_MOST_UNROLLED", 1)
    found = certified(one_log()).parts
    assert found["joint"] == found["pairwise"] == pytest.approx(usual["pairwise"], abs=1e-12)
    found = certified(one_log(), timed).parts
    assert "joint" not in found
    alone = certified(one_log(), timed, independent=False, confidence=1 - 0.05 / 4).interval
    assert found["pairwise"] == pytest.approx(alone, abs=1e-12)


def test_censored_steps_have_room_where_they_end_the_horizon(x64):
    log = logged([(state, 0, 0.5, -1, "") for state in range(3)] * 200, 3, 2)
    lower, upper = jo.certificates.intersection(
        KEY, log, [0, 0, 0], 1, discount_stops=False, horizon=1, capacity=1, **UNIT
    )
    assert 0.4 < lower < 0.5 < upper < 0.6
