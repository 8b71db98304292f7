"""The commands, each from a cold start: a new process, and nothing compiled."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from experiments.benchmarks.timing import compare


def _write_log(folder):
    random = np.random.default_rng(0)
    lines = ["episode,state,action,reward,terminated"]
    for row in range(2000):
        state, action = random.integers(8), random.integers(2)
        lines.append(f"{row // 5},s{state},a{action},{random.random() + action:.3f},{row % 5 == 4}")
    (folder / "log.csv").write_text("\n".join(lines))
    (folder / "policy.csv").write_text("state,action\n" + "".join(f"s{s},a1\n" for s in range(8)))


def rows():
    commands = [
        "--help",
        "study",
        "evaluate log.csv --policy policy.csv --discount 0.95",
        "evaluate log.csv --policy policy.csv --discount 0.95 --reward-range 0 2",
        "improve log.csv --discount 0.95",
        "plan log.csv --policy policy.csv --discount 0.95 --width 0.05",
    ]
    with tempfile.TemporaryDirectory() as folder:
        _write_log(Path(folder))
        for command in commands:
            words = [sys.executable, "-m", "jaxoff", *command.split()]

            def run(words=words):
                subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)

            yield compare(f"`jaxoff {command}`", run, repeats=1)
