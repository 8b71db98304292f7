"""Studies that are stopped and resumed, spread over devices and processes, or swept."""

import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxoff as jo
from jaxoff.workflows.study import kernels as study_kernels
from tests.helpers import REF_BEHAVIOR, REF_TARGET

PROBLEM = jax.random.key(0), jo.envs.chain(), REF_BEHAVIOR, REF_TARGET
SETUP = """
import sys, filelock, jax, numpy as np, jaxoff as jo
def study(*sizes, **options):
    policies = np.full((5, 2), 0.5), np.tile([0.2, 0.8], (5, 1))
    return jo.study(jax.random.key(0), jo.envs.chain(), *policies, *sizes, **options)
"""
VERSION_1 = (
    '{"format":"jaxoff-study","version":1,"truth":2.0,"num_episodes":[9,3],"estimator":"mine",'
    '"optimum":null,"settings":{}}\n'
    '{"first":0,"estimates":[[[1.5],[2.5]],[[null],[1.0]]],"missed":[[[false],[false]],[[true],'
    '[false]]],"truths":[[[2.0],[2.0]],[[2.0],[2.0]]],"achieved":null,"lower":[[[1.0],[2.25]],'
    '[["-inf"],[0.5]]],"upper":[[[3.0],[2.75]],[["inf"],[2.5]]]}\n'
)


def test_a_killed_study_resumes_to_the_same_result(tmp_path):
    path = tmp_path / "study.jsonl"
    code = SETUP + "study(100, 10**7, output=sys.argv[1], progress=False)"
    with subprocess.Popen([sys.executable, "-c", code, path]) as process:
        while process.poll() is None and not (path.exists() and path.read_bytes().count(b"\n") > 3):
            time.sleep(0.01)
        process.kill()
    with open(path, "ab") as file:
        file.write(b'{"first":123,"estim')
    total = jo.load_study(path).num_datasets + 1500
    resumed = jo.study(*PROBLEM, 100, total, output=path)
    np.testing.assert_array_equal(resumed.estimates, jo.study(*PROBLEM, 100, total).estimates)
    assert jo.load_study(path).to_dict() == resumed.to_dict()


def test_a_file_of_another_study_is_left_as_it_is(tmp_path):
    path = tmp_path / "study.jsonl"
    jo.study(*PROBLEM, 100, output=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another num_episodes"):
        jo.study(*PROBLEM, 50, output=path)
    with pytest.raises(ValueError, match="another mdp"):
        jo.study(PROBLEM[0], jo.envs.chain(success=0.7), *PROBLEM[2:], 100, output=path)
    impostor = jo.methods.Method("sample_mean", lambda data: jo.methods.Outcome(data.discount))
    with pytest.raises(ValueError, match="do not come out the same"):
        jo.study(*PROBLEM, 100, output=path, estimator=impostor)
    assert jo.study(*PROBLEM, 100, 1000, output=path).num_datasets == 1000
    assert path.read_bytes() == before


def test_version_1_opens_whole(tmp_path):
    (tmp_path / "old.jsonl").write_text(VERSION_1)
    study = jo.load_study(tmp_path / "old.jsonl")
    np.testing.assert_array_equal(study.estimates, [[2.5, 1], [1.5, np.nan]])
    np.testing.assert_array_equal(study.lower, [[2.25, 0.5], [1, -np.inf]])
    assert (study.coverage.tolist(), study.missed_share.tolist()) == ([0.5, 1], [0, 0.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state,action\n", "is not a study's output file"),
        (VERSION_1.replace('"version":1', '"version":3'), "format version 3"),
        (VERSION_1.replace('"first":0', '"first":5'), "line 2 is not the chunk from dataset 0"),
    ],
    ids=["foreign", "newer", "damaged"],
)
def test_other_files_are_refused_untouched(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ValueError, match=message):
        jo.study(*PROBLEM, 100, output=tmp_path / "file")
    assert (tmp_path / "file").read_text() == text


@pytest.mark.slow
def test_two_processes_of_two_devices_give_the_result_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    page = (Path(__file__).parents[3] / "docs" / "studies.md").read_text()
    [script] = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    launch = f"""initialize(
    "{address}", 2, int(sys.argv[1]), coordinator_bind_address="{address}",
    cluster_detection_method="deactivate",
)"""
    script = script.replace("initialize()", launch).replace("10**7", "300, memory=2**21")
    code = f"""{SETUP}
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
{script}
assert (jax.local_device_count(), jax.device_count()) == (2, 4)
study([100, 10**9], 300, memory=2**21, output="study.jsonl")
np.save(sys.argv[1], study([100, 10**9], 1001, memory=2**21, output="study.jsonl").estimates)
with open("study.jsonl", "rb") as held:
    if jax.process_index() == 0:
        assert filelock.lock_descriptor(held.fileno())
    with np.testing.assert_raises_regex(ValueError, "another study is writing"):
        study([100, 10**9], 2000, memory=2**21, output="study.jsonl")
"""
    processes = [subprocess.Popen([sys.executable, "-c", code, x], cwd=tmp_path) for x in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert jo.load_study(tmp_path / "large.jsonl").num_datasets == 300
    results = [np.load(tmp_path / f"{x}.npy") for x in "01"]
    results.append(jo.load_study(tmp_path / "study.jsonl").estimates)
    with jax.default_device("cpu"):
        alone = jo.study(*PROBLEM, [100, 10**9], 1001).estimates
    np.testing.assert_allclose(results, [alone] * 3, 1e-13)


def test_a_sweep_compiles_once_for_each_sampler():
    def sweep(seed, discount, sizes):
        mdp = jo.envs.chain(discount=discount)
        for size in sizes:
            jo.study(jax.random.key(seed), mdp, REF_BEHAVIOR, REF_TARGET, size)
        return [
            x.__wrapped__._cache_size() for x in (study_kernels._draw, study_kernels._score_counts)
        ]

    assert sweep(0, 0.9, [10, 10**6]) == sweep(1, 0.8, [1, 30, 10**5, 10**12])
