"""Propose a better policy from a log, and say whether held-out episodes show a gain."""

import argparse

import jaxoff as jo
from jaxoff.cli.options import add_shared, check_csv, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--csv", metavar="FILE",
        help="if the policy is recommended, write it to this table, which evaluate "
        "--follow-logged reads")  # fmt: skip
    add("--allowed", metavar="FILE",
        help="a table of states and actions; in its states, no other action is taken")  # fmt: skip
    add("--seed", type=int, default=0, help="draws the held-out half (default: %(default)s)")
    add_shared(parser, without=("horizon", "follow-logged"))


def run(args: argparse.Namespace) -> "jo.Improvement":
    """Propose and test a policy."""
    check_csv(args, args.allowed)
    return jo.improve(args.log, **keywords(args, "allowed", "seed"))
