"""The options that the subcommands which read a log share."""

import argparse
import os
import re
from typing import Any

from jaxoff.workflows.shared.files import check_writable, same_file

_ENDS = {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")}
_SHARED: dict[str, tuple[str, dict[str, Any]]] = {
    "discount": (
        "from 0 to 1, where 1 gives the plain total; needed unless every episode is a single "
        "terminated step",
        {"type": float},
    ),
    "confidence": ("of each interval (default: %(default)s)", {"type": float, "default": 0.95}),
    "reward-range": ("bounds on a step's reward; they bring a certified interval", _ENDS),
    "return-range": ("bounds on the discounted return from any step on; likewise", _ENDS),
    "horizon": ("count only this many steps towards the value", {"type": int}),
    "initial": ("start here (default: as the logged episodes do)", {"metavar": "STATE"}),
    "follow-logged": ("act as the log does in omitted states", {"action": "store_true"}),
    "independent": (
        "for the certificate: turn off if the logger adapted, if outcomes decided when it stopped, "
        "or for pieces of one path",
        {"action": argparse.BooleanOptionalAction, "default": True},
    ),
    "columns": (
        "the log's own column names, as in episode=patient state=x,y",
        {"nargs": "+", "action": "extend", "default": [], "metavar": "ROLE=NAME"},
    ),
    "ends": (
        "how an episode ended if its last row has no flag",
        {"choices": ["terminated", "truncated"]},
    ),
    "decimal": ("the decimal mark, if ambiguous", {"choices": [".", ","], "metavar": "MARK"}),
    "encoding": ("of text files that are not UTF-8, such as cp1252", {}),
}


def add_shared(parser: argparse.ArgumentParser, *, without: tuple[str, ...] = ()) -> None:
    """Declare the log, and the options that say how to read and evaluate it."""
    log = "a CSV or Parquet file with the columns episode, state, action and reward"
    parser.add_argument("log", help=log)
    group = parser.add_argument_group("reading and evaluating the log")
    for name, (text, settings) in _SHARED.items():
        if name not in without:
            group.add_argument(f"--{name}", help=text, **settings)


def keywords(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """Return the shared options and these of a subcommand's own, as its workflow takes them."""
    names = [*(name.replace("-", "_") for name in _SHARED), *own]
    options = {name: getattr(args, name) for name in names if name in args}
    pairs = (pair for text in args.columns for pair in re.split(r",(?=\w+=)", text))
    return options | {"columns": dict(map(_column, pairs)) or None}


def check_csv(args: argparse.Namespace, *others: str | None) -> None:
    """Refuse a `--csv` that cannot be written, or that names the log or another input."""
    if args.csv:
        protect_inputs("--csv", args.csv, args.log, *others)
        check_writable(args.csv)


def protect_inputs(option: str, output: str, *inputs: str | None) -> None:
    """Refuse an output that is an input file, by whatever name."""
    for name in filter(None, inputs):
        if os.path.isfile(output) and same_file(output, os.path.expanduser(name)):
            raise ValueError(f"{option} {output} would overwrite the input {name}")


def _column(text: str) -> tuple[str, list[str]]:
    role, equals, names = text.partition("=")
    if not equals:
        raise ValueError(f"--columns takes ROLE=NAME, as in episode=patient; got {text!r}")
    return role, names.split(",") if names else []
