"""Assesses policies on a log with features, and reports on them in the log's own columns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxoff.data import checks
from jaxoff.data.episodes import cut_off
from jaxoff.features import checks as model_checks
from jaxoff.features.analysis import LinearAnalysis, analyse
from jaxoff.features.sample import Sample
from jaxoff.features.trees import Leaf, grow
from jaxoff.features.weighted import observed
from jaxoff.intervals.problem import stated_returns
from jaxoff.logs import conditions
from jaxoff.logs.conditions import Condition
from jaxoff.logs.features import Feature
from jaxoff.logs.log import Log
from jaxoff.logs.points import Inputs, Points, name_state, needs_rows, points, read_choices
from jaxoff.verdicts.verdict import UNJUDGED, Verdict
from jaxoff.workflows.shared import findings, notes
from jaxoff.workflows.shared.assessment import LOGGED, Judged, refuse_survival
from jaxoff.workflows.shared.certify import check_ranges
from jaxoff.workflows.shared.diagnostics import p_value
from jaxoff.workflows.shared.figures import Calibration, UnseenPair
from jaxoff.workflows.shared.options import Options, settled
from jaxoff.workflows.shared.report import PairTables, Report
from jaxoff.workflows.shared.result import number

MAX_HORIZON = 1000
_FOR_TABLES = "reward", "initial", "estimator", "unseen", "confounding", "curve", "bootstrap"
_DESCRIBED, _DEPTH = 2**13, 2


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LinearAssessment(Judged):
    """Named policies fitted to a log with features, with the logged behavior's name last."""

    log: Log
    points: Points
    names: tuple[str, ...]
    verdict: Verdict[LinearAnalysis]
    options: Options


def check_options(log: Log, options: Options) -> float:
    """Refuse what only a table can do, and return the discount."""
    usual = Options(None, 0.95, None, None)
    for name in _FOR_TABLES:
        if (given := getattr(options, name)) is not (default := getattr(usual, name)) and not (
            isinstance(given, int | str) and given == default
        ):
            raise ValueError(f"{name} is for a table of states; leave it out, or bin the features")
    if (options.horizon or 0) > MAX_HORIZON:
        raise ValueError(
            f"horizon is {options.horizon:,}, and with features the limit is {MAX_HORIZON:,}"
        )
    x, discount = log.episodes, settled(options.discount, log.episodes)
    settings = options.settings(discount, None, None)
    check_ranges(x, settings, log.name_step)
    refuse_survival(log, settings)
    if discount == 1 and options.horizon is None and not x.terminated.any():
        raise ValueError(
            "no episode of the log ends, so at discount 1 no policy has a value. Use a "
            "discount below 1, or a horizon"
        )
    checks.require(
        (x.initial_state >= 0).any(),
        "no episode shows its start; give the rows a step column, whose first steps are the starts",
    )
    return discount


def sample_of(
    found: Points, policies: list[np.ndarray], discount: float, options: Options
) -> Sample:
    """Return the data for these policies, followed by the logged behavior."""
    logged = np.broadcast_to(0.0, found.episodes.available.shape)
    inputs = Inputs.of(found.columns, policies)
    sample = Sample(found.episodes, inputs, [*policies, logged], discount, options.horizon)
    if len(sample.used) < 10:
        raise ValueError(
            f"only {len(sample.used)} steps show their outcome, and features need at least 10. A "
            "cut episode's last step shows it only with a closing row, or with next_ columns"
        )
    return sample


def assess(log: Log, policies: Mapping[str, Any], options: Options) -> LinearAssessment:
    """Read the policies, analyse them and the logged behavior, and judge the model."""
    if LOGGED in policies:
        raise ValueError(f"the name {LOGGED!r} stands for the logged behavior; choose another")
    discount = check_options(log, options)
    found = points(log, options.features, closing=not any(map(needs_rows, policies.values())))
    text = {"decimal": options.decimal, "encoding": options.encoding}
    found, choices = read_choices(found, list(policies.values()), **text)
    for name, (table, follows) in zip(policies, choices, strict=True):
        if not (follows or options.follow_logged or (acts := table.any(axis=1)).all()):
            at = int(acts.argmin())
            raise ValueError(
                f"{_who(name, policies)} gives no action where {name_state(found, at)}. "
                "Add one, or pass follow_logged=True (--follow-logged) to act there as the log does"
            )
    sample = sample_of(found, [x.probabilities for x in choices], discount, options)
    stated = stated_returns(options.settings(discount, None, None), np.dtype(np.float64))[1]
    analysis = analyse(sample, stated, options.seed)
    for name, solved in zip(policies, analysis.solved, strict=False):
        if not solved:
            raise ValueError(
                f"{_who(name, policies)} has no value in the fitted model: the log shows no way "
                "for it to end, or it strays too far. Use a lower discount, or a horizon"
            )
    verdict = model_checks.judge(analysis, options.seed)
    return LinearAssessment(found.log, found, (*policies, LOGGED), verdict, options)


def _who(name: str, policies: Mapping[str, Any]) -> str:
    return "the policy" if len(policies) == 1 else f"the policy {name!r}"


def report(assessment: LinearAssessment, name: str) -> Report:
    """Return a policy's report."""
    analysis, index = assessment.verdict.analysis, assessment.names.index(name)
    fields, actions = findings.headline(assessment, name), len(assessment.log.actions)
    scores = model_checks.dependence(analysis, index)
    tested = assessment.verdict.tests.possible and analysis.model.sample.step.any()
    remarks = (
        *_notes(assessment, index),
        *notes.on_clusters(int(analysis.num_clusters), assessment.log.episodes.cluster is not None),
        *notes.on_weights(assessment, name),
        *notes.on_log(assessment),
    )
    return Report(
        **fields,
        certified=None,
        unseen=_regions(assessment, index),
        curve=(),
        calibration=_calibration(analysis) if assessment.behavior_ends else None,
        dependence={k: p_value(x) if tested else None for k, x in scores.items()},
        variance_sources=(),
        notes=remarks,
        discount=analysis.model.sample.discount,
        estimator="linear",
        unseen_rule="extrapolate",
        bootstrap=0,
        states=(),
        pairs=PairTables(np.zeros((0, actions)), np.zeros((0, actions), np.int64), None),
        features=tuple(assessment.points.columns),
        bias_allowance=analysis.bias(analysis.signs(index, None)),
    )


def _notes(assessment: LinearAssessment, index: int) -> Iterator[str]:
    analysis, options = assessment.verdict.analysis, assessment.options
    sample, chance = analysis.model.sample, min(analysis.beyond[index], 1)
    if chance > 0:
        low, high = (number(x, np.ptp(analysis.returns) / 10) for x in analysis.returns)
        yield (
            f"{'The log cannot judge this policy. ' * bool(chance >= UNJUDGED)}With probability "
            f"{chance:.3g} it acts where the log never shows that action. The value extrapolates "
            f"there, and the interval lets such a step be worth anything from {low} to {high}."
        )
    if not analysis.returns.any():
        yield notes.SCALELESS
    if (size := analysis.estimate(index)[2]) < min(30, sample.episodes.num_episodes / 2):
        yield f"The estimate rests on an effective {size:.1f} episodes, and may be far off."
    if lost := sample.episodes.capacity - len(sample.used):
        yield (
            f"{lost:,} steps at which episodes were cut off serve only as what followed the step "
            "before, since the log does not show what followed them."
        )
    if options.reward_range is not None or options.return_range is not None:
        yield "No certified interval: there is none for features."


def _calibration(analysis: LinearAnalysis) -> Calibration:
    sample, x = analysis.model.sample, analysis.model.sample.episodes
    cut = (cut_off(x) & (x.lengths < (sample.horizon or np.inf)))[x.initial_state >= 0]
    plain, completed = observed(analysis)
    completed = completed if cut.any() else plain
    return Calibration(
        fitted=float(analysis.model.solutions[-1].value),
        observed=float(plain.value),
        completed=float(completed.value),
        stderr=float(np.linalg.norm(completed.sums)) if analysis.num_clusters > 1 else None,
        cut_share=float(cut.mean()),
    )


def questions(columns: Mapping[str, Feature]) -> tuple[list[Condition], np.ndarray]:
    """Return the conditions that a tree may test, and each row's answers to them."""
    asked = list(conditions.candidates(columns))
    answers = np.zeros((len(next(iter(columns.values())).values), len(asked) + 1), bool)
    for i, x in enumerate(asked):
        answers[:, i] = x.holds(columns[x.column])
    return asked, answers


def path_of(
    leaf: Leaf, asked: list[Condition], columns: Mapping[str, Feature]
) -> tuple[Condition, ...]:
    """Return the conditions that lead to a leaf."""
    return conditions.tightest(
        asked[i] if answer else asked[i].opposite(columns[asked[i].column])
        for i, answer in leaf.path
    )


def _regions(assessment: LinearAssessment, index: int) -> tuple[UnseenPair, ...]:
    """Describe, by a shallow tree for each action, where the policy leaves the log."""
    analysis, columns = assessment.verdict.analysis, assessment.points.columns
    use, found, random = analysis.use_beyond(index), [], np.random.default_rng(0)
    for action in np.flatnonzero(use.any(axis=0)):
        lacking = analysis.lacking[:, action]
        sides = np.flatnonzero(use[:, action]), np.flatnonzero(~lacking)
        rows = np.concatenate([random.permutation(x)[:_DESCRIBED] for x in sides])
        asked, answers = questions({name: x.at(rows) for name, x in columns.items()})
        inside = lacking[rows]
        gains = np.stack([~inside / max((~inside).sum(), 1), inside / inside.sum()], axis=1)
        share = use[rows, action] * use[:, action].sum() / use[rows, action].sum()
        for leaf in grow(answers, gains, _DEPTH):
            if leaf.option:
                place = conditions.described(path_of(leaf, asked, columns))
                chance = min(float(share[leaf.holds(answers)].sum()), 1)
                found.append(UnseenPair(place, assessment.log.actions[action], chance))
    return tuple(sorted(found, key=lambda x: -x.probability)[:10])
