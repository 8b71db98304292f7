"""Rows that are out of order, or missing, as only their dates show."""

import numpy as np
import pandas as pd
import pytest

import jaxoff as jo

MONTHS = pd.period_range("2023-11", periods=8, freq="M")
TABLE = pd.DataFrame({"episode": np.arange(48) // 8, "state": np.arange(48) % 8})
TABLE = TABLE.assign(Month=MONTHS[TABLE.state], action=0, reward=1)


def states(table, **columns):
    return jo.logs.read(table, columns=columns, ends="truncated").episodes.state.tolist()


@pytest.mark.parametrize("table", [TABLE.sample(frac=1, random_state=0), TABLE[::-1]])
def test_an_unnamed_clock_may_not_contradict_the_order(table):
    with pytest.raises(ValueError, match="'time': 'Month'"):
        states(table)
    assert states(table, time="Month") == states(table, step="Month") == states(TABLE)
    assert states(table, step=None) == table.sort_values("episode", kind="stable").state.tolist()


def test_a_calendar_month_or_text_is_no_contradiction():
    assert states(TABLE.assign(Month=TABLE.Month.dt.month, day="Monday")) == list(TABLE.state)


def test_regular_dates_may_not_skip_a_period():
    lost = TABLE.drop(11)
    with pytest.raises(ValueError, match=r"row 11 .*skipped.*episode 1"):
        states(lost, step="Month")
    assert states(lost, time="Month") == list(lost.state)
    days = np.random.default_rng(0).integers(1, 30, 48).cumsum().astype("M8[D]")
    assert states(TABLE.assign(step=days)) == list(TABLE.state)
