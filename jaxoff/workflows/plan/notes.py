"""A plan's assumptions and warnings, in plain words."""

from collections.abc import Iterator

import numpy as np

from jaxoff.planning.forecast import Forecast
from jaxoff.planning.search import Candidate, Limits
from jaxoff.workflows.plan.result import Option
from jaxoff.workflows.plan.sources import FEW_STEPS, Goal, Source

_GUESSED, _SHAKY = 0.25, 0.1


def notes(
    source: Source, goal: Goal, limits: Limits, best: Candidate, options: dict[str, Option]
) -> Iterator[str]:
    """Yield those that apply to the `best` behavior."""
    parts, episodes = source.forecast, options["planned"].episodes
    if source.refuted:
        yield (
            "The pilot refutes its model, and these widths are those of that model. More data will "
            "not mend it: see what evaluate says, and add to the state what it leaves out."
        )
    if not episodes:
        yield "The pilot's interval is narrow enough already."
        return
    if source.num_episodes:
        yield from _on_pilot(parts, best.visits, episodes)
    if goal.step_limit is None:
        how = "like the pilot's, and at the latest " if source.num_episodes else ""
        yield (
            f"New episodes are taken to be cut off {how}after step {source.step_limit:,}. If they "
            "are not, state step_limit (--step-limit)."
        )
    if parts.cluster_size > 1:
        yield (
            f"New episodes are taken to come in new clusters of about {parts.cluster_size:.3g}, "
            "which widen the interval by the same factor as the pilot's."
        )
    if never := [name for name, x in options.items() if x.episodes is None]:
        yield f"Never enough, for want of pairs that the policy needs: {', '.join(never)}."
    if (source.target < limits.floor).any():
        yield "The target explores less than was asked for, so it may need fewer episodes."
    if source.num_episodes and limits.max_loss is not None:
        yield "The return given up is within max_loss in the model fitted to the pilot."


def _on_pilot(parts: Forecast, visits: np.ndarray, episodes: int) -> Iterator[str]:
    if (thin := parts.thin_share(visits, episodes, FEW_STEPS)) > _GUESSED:
        cause = f"{thin:.0%} of the variance is judged from pairs with under {FEW_STEPS} steps"
    elif (added := parts.fragility(visits, episodes)) > _SHAKY:
        cause = f"one more step of one pair could add {added:.0%} to the variance"
    else:
        return
    yield (
        f"The pilot is too thin for a firm forecast: {cause}. Collect a third of the episodes, "
        "then plan again."
    )
