"""Measures the intervals' coverage and width, false alarms, and the advice's gain and harm."""

import argparse
import csv
import os
import sys
import time
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np

from experiments.calibration import studies
from experiments.calibration.families import SETS, settings
from experiments.calibration.problems import Setting, problem
from experiments.calibration.removals import NEUTRAL, without
from experiments.calibration.summaries import violation

REPORT = Path(__file__).parents[1] / "results" / "calibration.csv"
PARTS = {
    "intervals": (studies.intervals, 400),
    "verdict": (studies.verdicts, 200),
    "improve": (studies.advice, 100),
}
SHOWN = "coverage", "below", "above", "width_ratio", "gain", "harm", "alarm", "failed"
# The quick slice compiles for two sizes of log, and advises on one.
QUICK = {
    "intervals": {
        "plain/40/0", "right_skew/40/0", "rare_reward/40/0", "catastrophe_stated/40/0",
        "slips_stated/40/0", "hidden_last/40/0", "terminating/40/0", "loops/40/0",
        "plain/300/0", "strays_stated/300/0",
    },
    "verdict": {"plain/40/0", "rare_reward/40/0", "terminating/40/0"},
    "improve": {"habit/300/0", "expert/300/0"},
}  # fmt: skip
EXACT = "plain/300/0"  # So well visited that covering too often is a fault too.


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.calibration", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="all by default")
    parser.add_argument("--set", choices=SETS, default="develop")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--quick", action="store_true", help="a slice that fails outside limits")
    parser.add_argument("--datasets", type=int, help="400 for intervals, and fewer for the rest")
    parser.add_argument("--without", choices=NEUTRAL, metavar="CORRECTION", help="remove this one")
    parser.add_argument("--bootstrap", type=int, default=0, help="resamples for each interval")
    parser.add_argument("--output", type=Path, help=f"the full report set goes to {REPORT.name}")
    args = parser.parse_args()
    if unknown := set(args.families) - set(SETS[args.set]):
        parser.error(f"no family {', '.join(sorted(unknown))}; choose {', '.join(SETS[args.set])}")
    if args.datasets is not None and args.datasets < 2:
        parser.error("--datasets must be at least 2")
    if not any(chosen(args, part) for part in PARTS):
        parser.error("these options leave no setting to run")
    changed = args.families, args.only, args.quick, args.datasets, args.without, args.bootstrap
    if args.set == "report" and not any(changed):
        args.output = args.output or REPORT
    return args


def chosen(args: argparse.Namespace, part: str) -> list[Setting]:
    return [
        setting
        for setting in settings(args.set)
        if args.only in (None, part)
        and (not args.families or setting.family in args.families)
        and (not args.quick or setting.name.partition("/")[2] in QUICK[part])
        and (part != "improve" or studies.can_advise(setting))
    ]


def compile_quickly() -> None:
    """The suite spends more time compiling than running what it compiled."""
    jax.config.update("jax_disable_most_optimizations", True)
    if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know.
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)


def measure(setting: Setting, part: str, args: argparse.Namespace) -> list[dict[str, object]]:
    run, usual = PARTS[part]
    if part == "improve" and setting.name.split("/")[2] == "large":  # These take ten times as long.
        usual //= 4
    head = {
        "setting": setting.name,
        "family": setting.family,
        "episodes": setting.num_episodes,
        "states": setting.num_states,
        "stated": setting.stated,
        "strays": setting.stray > 0,
        "datasets": args.datasets or usual,
    }
    options = {"bootstrap": args.bootstrap} if part == "intervals" else {}
    with without(args.without):
        found = run(problem(setting), head["datasets"], **options)
    return [head | {"measure": name} | figures for name, figures in found.items()]


def line(label: str, measure: str, figures: dict[str, object]) -> str:
    shown = "  ".join(f"{name} {figures[name]:6.3f}" for name in SHOWN if name in figures)
    return f"{label:38}{measure:12}{shown}"


def overall(rows: list[dict[str, object]]) -> dict[str, float]:
    """Return the mean of each share over the settings, and the median of the width ratios."""
    columns = {name: [row[name] for row in rows] for name in SHOWN if name in rows[0]}
    return {k: (np.nanmedian if k == "width_ratio" else np.nanmean)(x) for k, x in columns.items()}


def write(path: Path, rows: list[dict[str, object]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({k: 0 for x in rows for k in x}), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: f"{x:.6g}" if isinstance(x, float) else x for k, x in row.items()})


def main() -> None:
    args, rows, start = arguments(), [], time.perf_counter()
    jax.config.update("jax_enable_x64", True)
    compile_quickly()
    for part in PARTS:
        for setting in chosen(args, part):
            for row in measure(setting, part, args):
                print(line(setting.name, row["measure"], row), flush=True)
                rows.append(row)
            if args.output:
                write(args.output, rows)
    print()
    for name in dict.fromkeys(row["measure"] for row in rows):
        own = [row for row in rows if row["measure"] == name]
        print(line(f"all {len(own)} settings", name, overall(own)))
    violations = [violation(row, exact=row["setting"].endswith(f"/{EXACT}")) for row in rows]
    print("", *filter(None, violations), f"{time.perf_counter() - start:.0f} s", sep="\n")
    sys.exit(args.quick and any(violations))


if __name__ == "__main__":
    main()
