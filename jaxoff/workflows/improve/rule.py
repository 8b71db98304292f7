"""`improve` on a log with features: a tree is grown on half of it, and tested on the other half."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Int

from jaxoff.data import checks
from jaxoff.decisions.advice import held_out, shows_gain
from jaxoff.features.proposal import MAX_ROWS, propose
from jaxoff.features.trees import Leaf
from jaxoff.logs.conditions import Case, Rule, described
from jaxoff.logs.features import Feature
from jaxoff.logs.labels import Label
from jaxoff.logs.log import Log
from jaxoff.logs.parts import parse
from jaxoff.logs.points import Points, points, read_choices
from jaxoff.verdicts.verdict import HISTORY
from jaxoff.workflows.improve.result import Change, Improvement
from jaxoff.workflows.shared import linear
from jaxoff.workflows.shared.assessment import LOGGED
from jaxoff.workflows.shared.options import Options
from jaxoff.workflows.shared.result import Section, quoted

MAX_DEPTH = 5
_NAME = "policy"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RuleImprovement(Improvement):
    """An improvement whose policy is a `Rule`. Its `changes` are the rule's cases."""

    policy: Rule  # type: ignore[assignment]
    _TEST: ClassVar[str] = "the held-out half"

    def rows(self) -> list[dict[str, Any]]:
        """Return the rule's cases as records."""
        return [{"where": x.state, "action": x.action, "logged": x.logged} for x in self.changes]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Refuse, since a rule is no table."""
        raise ValueError("a rule on features is no table; write it with save (--save)")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, with the rule as its file has it."""
        return super().to_dict() | {"policy": json.loads(self.policy.to_json())}

    def _file(self) -> bytes:
        return self.policy.to_json().encode()

    def decide(self, rows: Any, **text: Any) -> list[dict[Label, float]]:
        """Return the rule's `{action: 1.0}` for each new row, or `{}` for "as logged"."""
        return self.policy.decide(rows, **text)

    def _proposal(self) -> Section:
        cases = [
            {"where": x.state, "action": quoted(x.action), "logged there": f"{x.logged:.1%}"}
            for x in self.changes
        ]
        scope = f"The rule was fitted to {self.num_fitted:,} episodes. Elsewhere, act as logged."
        return Section(scope, cases)


def improved(
    log: Log, place: Int[np.ndarray, " N"], options: Options, depth: int, *, deterministic: bool
) -> RuleImprovement:
    """Return the advice, given the places of the episodes' clusters in a shuffle."""
    if checks.whole_number("depth", depth, 0) > MAX_DEPTH:
        raise ValueError(f"depth is {depth}, and the limit is {MAX_DEPTH}")
    discount, held = linear.check_options(log, options), held_out(place, 2)
    fitting, testing = (log.selected(np.flatnonzero(x)) for x in (~held, held))
    found = points(fitting, options.features)
    rule = _proposed(found, discount, options, depth, deterministic)
    assessment = linear.assess(
        testing, {_NAME: rule}, dataclasses.replace(options, discount=discount)
    )
    report, sure = linear.report(assessment, _NAME), False
    if assessment.behavior_ends:
        gain = assessment.question(_NAME, LOGGED)
        sure = gain.basis() < HISTORY and shows_gain(gain.answer(), np.asarray(report.value))
    return RuleImprovement(
        bool(sure), rule, report, _changes(found, rule), 0, int((~held).sum()), testing, discount
    )


def _proposed(
    found: Points, discount: float, options: Options, depth: int, deterministic: bool
) -> Rule:
    sample, columns = linear.sample_of(found, [], discount, options), _readable(found)
    steps = sample.shuffled(MAX_ROWS, options.seed)
    asked, answers = linear.questions({name: x.at(steps) for name, x in columns.items()})

    def rule_of(tree: tuple[Leaf, ...]) -> Rule:
        acting = (x for x in tree if x.option >= 0)
        return Rule(
            tuple(
                Case(linear.path_of(x, asked, columns), found.log.actions[x.option]) for x in acting
            )
        )

    def policy_of(tree: tuple[Leaf, ...]) -> np.ndarray:
        return read_choices(found, [rule_of(tree)])[1][0].probabilities

    return rule_of(
        propose(sample, steps, answers, policy_of, depth, options.seed, deterministic=deterministic)
    )


def _readable(found: Points) -> Mapping[str, Feature]:
    """Leave out the parts of the state that were built, which a new raw row does not have."""
    parts = map(parse, found.log.columns.get("state", ()))
    built = {x.name for x in parts if x.remembers or x.edges}
    own = found.log.features.columns if found.log.features else {}
    return {k: x for k, x in found.columns.items() if k in own or k not in built} or found.columns


def _changes(found: Points, rule: Rule) -> tuple[Change, ...]:
    action = found.episodes.action
    chosen = np.broadcast_to(rule.chosen(found.columns), len(found.labels))[: len(action)]
    taken = found.log.find_actions(x.action for x in rule.cases)
    return tuple(
        Change(
            described(x.conditions), x.action, float(np.mean(action[chosen == i] == taken[i])), 1.0
        )
        for i, x in enumerate(rule.cases)
    )
