"""The entry point. Subcommands import JAX only when they run, so that `--help` is quick."""

import argparse
import json
import sys
from collections.abc import Sequence

from jaxoff.cli import evaluate, improve, plan, study

# Each has `add_arguments(parser)`, and `run(args)`, which returns a result with `to_dict`.
_SUBCOMMANDS = {"evaluate": evaluate, "improve": improve, "plan": plan, "study": study}


def make_parser() -> argparse.ArgumentParser:
    """Declare the subcommands and their options."""
    parser = argparse.ArgumentParser(
        prog="jaxoff", description="Tabular, model-based offline reinforcement learning."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = make_parser().parse_args(argv)
    try:
        result = _SUBCOMMANDS[args.command].run(args)
        if getattr(args, "csv", None):
            result.to_csv(args.csv)
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"jaxoff {args.command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    text = json.dumps(result.to_dict(), allow_nan=False) if args.json else str(result)
    encoding = sys.stdout.encoding or "utf-8"  # A pipe on Windows cannot take every label.
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0
