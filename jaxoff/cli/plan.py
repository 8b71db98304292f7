"""Find how many more episodes give an interval of a wanted width, and how to log them."""

import argparse

import jaxoff as jo
from jaxoff.cli.options import add_shared, check_csv, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    add = parser.add_argument
    add("--policy", required=True, metavar="FILE", help="the policy that is to be evaluated")
    add("--width", type=float, required=True, help="of the wanted interval, from end to end")
    add("--step-limit", type=int, metavar="N",
        help="cut new episodes after N steps (default: as the pilot's were)")  # fmt: skip
    add("--exploration", type=float, default=0, metavar="P",
        help="the least probability of every action")  # fmt: skip
    add("--max-loss", type=float, metavar="X",
        help="the most return that a new episode may earn less than the policy's")  # fmt: skip
    add("--behavior", metavar="FILE", help="the present logging policy (default: estimated)")
    add("--csv", metavar="FILE", help="also write the planned behavior to this policy table")
    add_shared(parser, without=("independent",))


def run(args: argparse.Namespace) -> "jo.Plan":
    """Make the plan."""
    check_csv(args, args.policy, args.behavior)
    options = keywords(args, "width", "step_limit", "exploration", "max_loss", "behavior")
    return jo.plan(args.log, args.policy, **options)
