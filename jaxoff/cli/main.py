"""The entry point. Subcommands import JAX only when they run, so that `--help` is quick."""

import argparse
import gc
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxoff.cli import log_commands, process, study
from jaxoff.runtime.interrupts import interruptible
from jaxoff.workflows.shared.files import STDOUT, same_file


class _Subcommand(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], Any]  # Its result has a `to_dict` method.


_SUBCOMMANDS = {
    "evaluate": _Subcommand(
        "Estimate a policy's value from a log of episodes, with an interval.",
        log_commands.add_evaluate_arguments,
        log_commands.run_evaluate,
    ),
    "improve": _Subcommand(
        "Propose a better policy from a log, and say whether held-out episodes show a gain.",
        log_commands.add_improve_arguments,
        log_commands.run_improve,
    ),
    "plan": _Subcommand(
        "Find how many more episodes give an interval of a wanted width, and how to log them.",
        log_commands.add_plan_arguments,
        log_commands.run_plan,
    ),
    "study": _Subcommand(
        "Estimate a policy's value from many simulated datasets, and compare with the truth.",
        study.add_arguments,
        study.run,
    ),
}
_NEGATIVE = re.compile(r"-(\.?\d|inf(inity)?$)", re.IGNORECASE)


def make_parser() -> argparse.ArgumentParser:
    """Declare the subcommands and their options."""
    parser = argparse.ArgumentParser(
        prog="jaxoff", description="Tabular, model-based offline reinforcement learning."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _SUBCOMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        # By its own pattern, argparse takes -1e3 and -inf for options.
        subparser._negative_number_matcher = _NEGATIVE
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def command() -> int:
    """Run the command as a process of its own."""
    process.prepare()
    status = main()
    gc.freeze()  # Python would otherwise walk every object again as it exits.
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    try:
        try:
            return _run(make_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The pipe's reader has closed it. Python flushes again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(args: argparse.Namespace) -> int:
    table, policy = (getattr(args, x, None) for x in ("csv", "save"))
    try:
        with interruptible():
            result = _SUBCOMMANDS[args.command].run(args)
        if table:
            _save(result, result.to_csv, table)
        if policy:
            _save(result, result.save, policy)
    except BrokenPipeError:
        raise
    except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
        print(f"jaxoff {args.command}: error: {error}", file=sys.stderr)
        return 2
    text = json.dumps(result.to_dict(), allow_nan=False) if args.json else str(result)
    # A table on standard output must not run on into the report.
    stream = sys.stderr if table and same_file(table, STDOUT) else sys.stdout
    encoding = stream.encoding or "utf-8"  # A pipe on Windows cannot take every label.
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)
    return 0


def _save(result: Any, write: Callable[[str], None], path: str) -> None:
    if getattr(result, "recommended", True):
        write(path)
    else:
        print(f"jaxoff improve: nothing is recommended, so {path} was not written", file=sys.stderr)
