"""A second writer and Ctrl-C cannot damage a study's file."""

import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.cli.main import main
from jaxoff.runtime import chunks
from jaxoff.workflows.study import file as study_file
from tests.helpers import REF_BEHAVIOR, REF_TARGET

PROBLEM = jax.random.key(0), jo.envs.chain(), REF_BEHAVIOR, REF_TARGET, 100, 4096


@pytest.fixture
def midway(monkeypatch):
    """Give a way to run something once, while a study is writing its first chunk."""
    actions, listed = [], study_file._listed

    def spy(x):
        if actions:
            actions.pop()()
        return listed(x)

    monkeypatch.setattr(study_file, "_listed", spy)
    return actions.append


@pytest.fixture(autouse=True)
def _default_handler():
    """A test run in the background inherits an ignored Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def interrupt_a_collection():
    def callback(phase, _):
        if phase == "start":
            signal.raise_signal(signal.SIGINT)

    gc.callbacks.append(callback)
    gc.collect(0)
    gc.callbacks.remove(callback)


def test_a_second_study_is_refused_by_any_name(tmp_path, midway):
    def intrude():
        os.link(path, tmp_path / "hard")
        os.symlink(path, tmp_path / "soft")
        for name in ("study.jsonl", "hard", "soft"):
            with pytest.raises(ValueError, match="another study is writing"):
                jo.study(*PROBLEM, output=tmp_path / name)

    midway(intrude)
    first = jo.study(*PROBLEM, output=(path := tmp_path / "study.jsonl"))
    np.testing.assert_array_equal(jo.load_study(path).estimates, first.estimates)
    assert sorted(os.listdir(tmp_path)) == ["hard", "soft", "study.jsonl"]


def test_a_pipe_is_refused_as_output(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="must be a file"):
        jo.study(*PROBLEM, output=tmp_path / "pipe")


def test_an_interrupt_during_garbage_collection_stops_a_study(tmp_path, midway):
    path, hook = tmp_path / "study.jsonl", sys.unraisablehook
    midway(interrupt_a_collection)
    with pytest.raises(KeyboardInterrupt):
        jo.study(*PROBLEM, output=path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert sys.unraisablehook is hook
    assert jo.load_study(path).num_datasets < 4096
    resumed = jo.study(*PROBLEM, output=path)
    np.testing.assert_array_equal(resumed.estimates, jo.study(*PROBLEM).estimates)


def test_it_stops_any_command(monkeypatch):
    monkeypatch.setattr(jo, "improve", lambda *_, **__: interrupt_a_collection())
    assert main(["improve", "log.csv"]) == 130


def test_a_users_own_handler_decides(tmp_path, midway):
    heard = []
    signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    midway(interrupt_a_collection)
    assert jo.study(*PROBLEM, output=tmp_path / "study.jsonl").num_datasets == 4096
    assert heard == [signal.SIGINT]


def test_a_study_runs_in_another_thread(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(jo.study, *PROBLEM, output=tmp_path / "x").result().num_datasets == 4096


def test_chunks_that_nobody_takes_do_not_run_on():
    started = []
    options = {"bytes_each": 1, "memory": 1, "progress": False}
    parts = chunks.chunks(lambda x: started.append(x) or x, range(1000), **options)
    next(parts)
    chunks.Job(int, workers=1).result()
    assert len(started) < 10
