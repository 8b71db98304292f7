"""Lists the oldest libraries that pyproject.toml allows, or checks that jaxoff works with them."""

import math
import sys
import tomllib
from pathlib import Path


def list_floors() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    for requirement in project["dependencies"] + project["optional-dependencies"]["plot"]:
        assert ">=" in requirement, f"{requirement} has no floor"
        print(requirement.replace(">=", "=="))


def check() -> None:
    """Use the files that installed.py left in this folder."""
    import jax
    import numpy as np
    import pandas as pd

    import jaxoff as jo

    for log in ("log.csv", "log.parquet", pd.read_csv("log.csv")):
        report = jo.evaluate(log, "policy.csv")
        assert math.isclose(report.value, 0.75), report
    mdp, uniform = jo.envs.chain(), np.full((5, 2), 0.5)
    study = jo.study(jax.random.key(0), mdp, uniform, uniform, 100, 64, output="study.jsonl")
    plot = jo.plot
    for axis in (
        plot.errors(study),
        plot.spread(study),
        plot.intervals(report),
        plot.coverage(report),
    ):
        axis.figure.savefig("plot.png")


{"list": list_floors, "check": check}[sys.argv[1]]()
