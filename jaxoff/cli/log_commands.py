"""The subcommands that read a log (`evaluate`, `improve` and `plan`), and their shared options."""

import argparse
import contextlib
import os
import re
from typing import Any

import jaxoff as jo
from jaxoff.workflows.shared.files import check_writable, same_file

ESTIMATORS = ("sample_mean", "projected", "deterministic_favored", "minimax", "dirichlet")
UNSEEN: dict[str, Any] = {
    "default": "pooled",
    "choices": ["pooled", "self_loop", "terminate"],
    "help": "the rule for pairs without data (default: %(default)s)",
}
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
    "features": (
        "columns of numbers or categories, for a linear model in place of a table of states",
        {"nargs": "+", "action": "extend", "metavar": "NAME"},
    ),
    "horizon": ("count only this many steps towards the value", {"type": int}),
    "confounding": (
        "also allow for a hidden cause that changes an action's odds by up to this factor",
        {"type": float, "metavar": "G"},
    ),
    "initial": ("start here (default: as the logged episodes do)", {"metavar": "STATE"}),
    "follow-logged": ("act as the log does in omitted states", {"action": "store_true"}),
    "independent": (
        "for the certificate: turn off if the logger adapted, if outcomes decided when it stopped, "
        "or for pieces of one path",
        {"action": argparse.BooleanOptionalAction, "default": True},
    ),
    "in-order": (
        "for the certificate: the rows are in time order and episodes do not overlap; it then "
        "holds for any logger, and on a large log is narrower than with --no-independent",
        {"action": "store_true"},
    ),
    "columns": (
        "the log's own column names, as in episode=patient state=x,y. The state may have "
        "parts such as bin(age,40,60), quantiles(age,4), previous(action) and step()",
        {"nargs": "+", "action": "extend", "default": [], "metavar": "ROLE=NAME"},
    ),
    "ends": (
        "how an episode ended if its last row has no flag",
        {"choices": ["terminated", "truncated"]},
    ),
    "missing": (
        "whether a missing value or a gap is an error, or cuts its episode off (default: error)",
        {"choices": ["error", "cut"], "default": "error"},
    ),
    "decimal": ("the decimal mark, if ambiguous", {"choices": [".", ","], "metavar": "MARK"}),
    "encoding": ("of text files that are not UTF-8, such as cp1252", {}),
}


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `jaxoff evaluate`."""
    add = parser.add_argument
    add("--policy", action="append", default=[], metavar="FILE",
        help="a table with the columns state, action and optionally probability, or with "
        "--features a rule; repeat the option to compare several (default: the logged "
        "behavior)")  # fmt: skip
    add("--always", action="append", default=[], metavar="ACTION",
        help="the policy that takes this action in every state; likewise")  # fmt: skip
    add("--share", type=float, metavar="P",
        help="act as logged, but leave this share of the decisions to the policy")  # fmt: skip
    add("--baseline", metavar="FILE", help="the policy to compare with (default: the logged one)")
    add("--estimator", default="sample_mean", choices=ESTIMATORS, metavar="NAME",
        help=f"one of {', '.join(ESTIMATORS)} (default: %(default)s)")  # fmt: skip
    add("--unseen", **UNSEEN)
    add("--curve", type=int, nargs="?", default=0, const=20, metavar="N",
        help="also give the value at N horizons up to --horizon (default: 20)")  # fmt: skip
    add("--bootstrap", type=int, default=0, metavar="N", help="resample N times for the interval")
    add("--seed", type=int, default=0, help="of the bootstrap (default: %(default)s)")
    add("--csv", metavar="FILE", help="also write the figures to this table")
    add_shared(parser)


def run_evaluate(args: argparse.Namespace) -> "jo.Report | jo.Comparison":
    """Evaluate the policy, or compare the policies."""
    options = keywords(args, "unseen", "curve", "bootstrap", "seed")
    check_csv(args, *args.policy, args.baseline)
    options["estimator"] = getattr(jo.estimators, args.estimator)
    policies: dict[str, Any] = {path: path for path in args.policy}
    policies |= {f"always {x}": jo.logs.always(_label(args, "action", x)) for x in args.always}
    if not policies and (args.baseline or args.share is not None):
        raise ValueError("--baseline and --share need a policy: give --policy or --always")
    if args.share is not None:
        policies = {name: jo.logs.shift(x, args.share) for name, x in policies.items()}
    if args.baseline:
        policies[args.baseline] = args.baseline
    if len(policies) < 2:
        return jo.evaluate(args.log, *policies.values(), **options)
    baseline = {"baseline": args.baseline} if args.baseline else {}
    return jo.compare(args.log, policies, **baseline, **options)


def add_improve_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `jaxoff improve`."""
    add = parser.add_argument
    add("--csv", metavar="FILE",
        help="if the policy is recommended, write it to this table, which evaluate "
        "--follow-logged reads")  # fmt: skip
    add("--save", metavar="FILE",
        help="the same, but with --features it writes the rule, as JSON")  # fmt: skip
    add("--depth", type=int, default=3, help="the most conditions in a rule's case (default: 3)")
    add("--allowed", metavar="FILE",
        help="a table of states and actions; in its states, no other action is taken")  # fmt: skip
    add("--seed", type=int, default=0, help="draws the splits (default: %(default)s)")
    add("--deterministic", action="store_true", help="propose one action for each state")
    add_shared(parser, without=("follow-logged", "in-order"))


def run_improve(args: argparse.Namespace) -> "jo.Improvement":
    """Propose and test a policy."""
    check_csv(args, args.allowed)
    if args.features and (args.csv or not (args.save or ".json").lower().endswith(".json")):
        raise ValueError("with --features the policy is a rule; write it with --save FILE.json")
    return jo.improve(args.log, **keywords(args, "allowed", "deterministic", "depth", "seed"))


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `jaxoff plan`."""
    add = parser.add_argument
    either = parser.add_mutually_exclusive_group().add_argument
    either("--policy", metavar="FILE", help="the policy to evaluate (default: the logged behavior)")
    either("--always", metavar="ACTION", help="the policy that takes this action in every state")
    add("--width", type=float, required=True, help="of the wanted interval, from end to end")
    add("--step-limit", type=int, metavar="N",
        help="cut new episodes after N steps (default: as the log's were)")  # fmt: skip
    add("--exploration", type=float, default=0, metavar="P",
        help="the least probability of every action")  # fmt: skip
    add("--max-loss", type=float, metavar="X",
        help="the most return that a new episode may earn less than the policy's")  # fmt: skip
    add("--behavior", metavar="FILE", help="the present logging policy (default: estimated)")
    add("--csv", metavar="FILE", help="also write the planned behavior to this policy table")
    add_shared(parser, without=("independent", "in-order", "confounding", "features"))


def run_plan(args: argparse.Namespace) -> "jo.Plan":
    """Make the plan."""
    check_csv(args, args.policy, args.behavior)
    options = keywords(args, "width", "step_limit", "exploration", "max_loss", "behavior")
    policy = (
        args.policy if args.always is None else jo.logs.always(_label(args, "action", args.always))
    )
    return jo.plan(args.log, policy, **options)


def add_shared(parser: argparse.ArgumentParser, *, without: tuple[str, ...] = ()) -> None:
    """Declare the log, and the options that say how to read and evaluate it."""
    log = "a table with the columns episode, state, action and reward, or a folder of them"
    parser.add_argument("log", help=log)
    group = parser.add_argument_group("reading and evaluating the log")
    for name, (text, settings) in _SHARED.items():
        if name not in without:
            group.add_argument(f"--{name}", help=text, **settings)


def keywords(args: argparse.Namespace, *own: str) -> dict[str, Any]:
    """Return the shared options and a subcommand's `own` as keyword arguments for its workflow."""
    names = [*(name.replace("-", "_") for name in _SHARED), *own]
    options = {name: getattr(args, name) for name in names if name in args}
    initial = args.initial and _label(args, "state", args.initial)
    if options.get("features"):
        options["features"] = [name for text in args.features for name in _split(text)]
    return options | {"columns": _columns(args) or None, "initial": initial}


def _columns(args: argparse.Namespace) -> dict[str, list[str]]:
    return dict(_column(x) for text in args.columns for x in re.split(r",(?=\w+=)", text))


def _label(args: argparse.Namespace, role: str, text: str) -> str | tuple[str, ...]:
    """Read a state or an action. If it has several columns, commas separate their values."""
    return tuple(_split(text)) if len(_columns(args).get(role, ())) > 1 else text


def check_csv(args: argparse.Namespace, *others: str | None) -> None:
    """Refuse an output that cannot be written, or that names the log or another input."""
    for option in ("csv", "save"):
        if path := getattr(args, option, None):
            protect_inputs(f"--{option}", path, args.log, *others)
            check_writable(path)


def protect_inputs(option: str, output: str, *inputs: str | None) -> None:
    """Refuse an output that is an input file, or one in an input folder, by whatever name."""
    from jaxoff.logs.tables.files import list_files, with_sheet

    for name in filter(None, inputs) if os.path.isfile(output) else ():
        with contextlib.suppress(FileNotFoundError):  # Reading will say so.
            if any(same_file(output, x) for x in list_files(with_sheet(name)[0])[1]):
                raise ValueError(f"{option} {output} would overwrite the input {name}")


def _column(text: str) -> tuple[str, list[str]]:
    role, equals, names = text.partition("=")
    if not equals:
        raise ValueError(f"--columns takes ROLE=NAME, as in episode=patient; got {text!r}")
    return role, _split(names) if names else []


def _split(names: str) -> list[str]:
    """Split at the commas that are outside brackets, since bin(age,40,60) is one name."""
    found: list[str] = []
    for piece in names.split(","):
        if found and sum(map(found[-1].count, "([")) > sum(map(found[-1].count, ")]")):
            found[-1] += f",{piece}"
        else:
            found.append(piece)
    return found
