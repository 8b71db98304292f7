"""Estimate a policy's value from a log of episodes, with an interval."""

import argparse

import jaxoff as jo
from jaxoff.cli.options import add_shared, check_csv, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--policy", required=True, action="append", metavar="FILE",
        help="a table with the columns state, action and optionally probability; repeat the "
        "option to compare several")  # fmt: skip
    add("--baseline", metavar="FILE", help="the policy to compare with (default: the logged one)")
    add("--bootstrap", type=int, default=0, metavar="N", help="resample N times for the interval")
    add("--seed", type=int, default=0, help="of the bootstrap (default: %(default)s)")
    add("--csv", metavar="FILE", help="also write the figures to this table")
    add_shared(parser)


def run(args: argparse.Namespace) -> "jo.Report | jo.Comparison":
    """Evaluate the policy, or compare the policies."""
    options = keywords(args, "bootstrap", "seed")
    paths = list(dict.fromkeys(args.policy + ([args.baseline] if args.baseline else [])))
    check_csv(args, *paths)
    if len(paths) == 1:
        return jo.evaluate(args.log, paths[0], **options)
    baseline = {"baseline": args.baseline} if args.baseline else {}
    return jo.compare(args.log, {path: path for path in paths}, **baseline, **options)
