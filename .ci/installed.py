"""Uses a jaxoff that was installed with no extras. `.ci/install` runs it in an empty folder."""

import importlib.metadata
import json
import math
import subprocess
import sys
from pathlib import Path

import duckdb

import jaxoff as jo


def command(line: str, status: int = 0) -> str:
    done = subprocess.run(["jaxoff", *line.split()], capture_output=True, text=True)
    assert done.returncode == status, f"jaxoff {line}: status {done.returncode}\n{done.stderr}"
    return done.stderr if status else done.stdout


def check_files() -> None:
    package = Path(jo.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    assert (package / "py.typed").is_file()
    for name in jo.__all__:
        getattr(jo, name)


def check_study() -> None:
    result = json.loads(command("study --env figure_one --num-datasets 64 --json"))
    assert math.isclose(result["truth"], 2), result["truth"]
    assert 0 < result["rmse"] < 0.1, result["rmse"]


def check_evaluate() -> None:
    rows = [f"{i},new,{'call' if i % 2 else 'mail'},{int(i % 8 > 1)},true" for i in range(200)]
    Path("log.csv").write_text("\n".join(["episode,state,action,reward,terminated", *rows]))
    Path("policy.csv").write_text("state,action\nnew,call\n")
    duckdb.read_csv("log.csv").write_parquet("log.parquet")
    for log in ("log.csv", "log.parquet"):
        report = json.loads(command(f"evaluate {log} --policy policy.csv --json"))
        assert math.isclose(report["value"], 0.75), report


def check_extras() -> None:
    advice = {
        ("gymnasium", "gymnasium"): command("study --env FrozenLake-v1", status=2),
        ("sepsis", "icu-sepsis"): command("study --env icu_sepsis", status=2),
    }
    try:
        jo.plot.intervals(jo.evaluate("log.csv", "policy.csv"))
    except ModuleNotFoundError as error:
        advice["plot", "matplotlib"] = str(error)
    else:
        raise AssertionError("matplotlib came without its extra")
    declared = importlib.metadata.requires("jaxoff")
    for (extra, package), message in advice.items():
        assert f"pip install {package}," in message, message
        assert f'pip install ".[{extra}]"' in message, message
        assert any(x.startswith(package) and f"extra == '{extra}'" in x for x in declared), extra


check_files()
check_study()
check_evaluate()
check_extras()
