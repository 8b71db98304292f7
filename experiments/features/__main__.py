"""Measures the coverage and the width of `jo.evaluate` with features, under default settings."""

import argparse
import time

import numpy as np

import jaxoff as jo
from experiments.calibration.summaries import interval_summary
from experiments.features.problems import DEVELOP, REPORT, STRAYS, Problem
from experiments.output import save

SETS = {"develop": DEVELOP, "report": REPORT, "strays": STRAYS}
SIMULATED = 200_000  # The episodes behind each truth.


def _report(problem: Problem, seed: int) -> jo.Report | None:
    options = {"features": problem.features, "horizon": problem.horizon}
    try:
        return jo.evaluate(problem.log(seed), problem.rule, problem.discount, **options)
    except ValueError as error:
        if "has no value in the fitted model" not in str(error):
            raise
        return None


def measure(problem: Problem, number: int) -> dict[str, float]:
    truth, error = problem.truth(problem.target, SIMULATED)
    gain = truth - problem.truth(problem.logger, SIMULATED)[0]
    reports = list(filter(None, (_report(problem, seed) for seed in range(number))))
    value, gains = (
        interval_summary(wanted, *np.array([(x.value, *x.interval) for x in found]).T)
        for wanted, found in ((truth, reports), (gain, [x.gain for x in reports]))
    )
    return {
        "features": len(problem.features),
        "episodes": problem.episodes,
        "logs": number,
        "declined": number - len(reports),
        "truth": truth,
        "truth_stderr": error,
        "bias": np.mean([x.value for x in reports]) - truth,
        **{name: value[name] for name in ("spread", "coverage", "width_ratio")},
        "gain_coverage": gains["coverage"],
        "gain_width_ratio": gains["width_ratio"],
        "alarm": np.mean([x.basis != "model" for x in reports]),
        "unseen_probability": np.median([x.unseen_probability for x in reports]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.features", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROBLEM", help="all by default")
    parser.add_argument("--set", choices=SETS, default="develop")
    parser.add_argument("--logs", type=int, default=40)
    args, rows = parser.parse_args(), []
    for name in args.names or SETS[args.set]:
        start = time.perf_counter()
        row = measure(SETS[args.set][name](), args.logs)
        shown = "  ".join(f"{k} {x:.4g}" for k, x in row.items())
        print(f"{name}: {shown}  ({time.perf_counter() - start:.0f} s)", flush=True)
        rows.append({"problem": name} | row)
        if not args.names and args.set != "develop":
            save(f"features_{args.set}", rows)


if __name__ == "__main__":
    main()
