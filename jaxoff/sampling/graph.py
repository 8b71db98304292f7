"""A model under a behavior policy, as the graph that every sampler moves on."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Bool, Float, Int

from jaxoff.data import checks
from jaxoff.data.checks import read_probabilities
from jaxoff.data.layout import Layout, first_alike
from jaxoff.data.mdp import MDP, check_model
from jaxoff.runtime import (
    Array,
    ArrayLike,
    cast,
    concrete,
    divide,
    kernel,
    lookup,
    namespace,
    possible,
    pytree,
    run_starts,
    scatter,
    sort_order,
)
from jaxoff.runtime.memo import remembering
from jaxoff.sampling.bits import Word
from jaxoff.solvers.backup import on_device
from jaxoff.solvers.chain import induce
from jaxoff.solvers.checked import from_start, traps
from jaxoff.solvers.linear.resolvent import resolvent
from jaxoff.solvers.reachability import surely_ends

# A planned sampler. It maps a random stream and a number of episodes to each arc's count, and
# whether the counts fitted their dtype. It is a pytree, so its tables are arguments of the compiled
# code and not constants in it.
Draw = Callable[[tuple[Word, Int[Array, ""]]], tuple[Int[Array, " E"], Bool[Array, ""]]]


@pytree
class Graph:
    """E arcs between the S states and a node S, where one episode ends and the next begins.

    An arc is a step with its outcome, a step that the discount stops, or a start. Arcs are sorted
    by source and then by target, and those of a node sum to 1.

    Attributes:
        step_limit: The most steps in an episode, if there is a limit.
    """

    source: Int[Array, " E"]
    target: Int[Array, " E"]
    probability: Float[Array, " E"]
    step_limit: Int[Array, ""] | None
    num_states: int = jax.tree.static()


@pytree
class Legend:
    """What a graph's arcs mean in the model.

    Each arc is an *event*. With C cells, event c below C is the outcome of cell c. Event C + c is a
    step of that cell which the discount stopped. Event 2 C + s is a start in state s.

    Attributes:
        event: The event of each arc.
        arc: The arc of each event, or E for one that cannot happen.
        twin: For each cell, the first cell with the same outcome. None if no two cells differ only
            in their reward.
    """

    layout: Layout
    reward: Float[Array, "R K"]
    behavior: Float[Array, "S A"]
    event: Int[Array, " E"]
    arc: Int[Array, " 2*R*K+S"]
    twin: Int[Array, "R K"] | None


def build(
    mdp: MDP,
    behavior: Float[Array, "S A"],
    step_limit: int | None,
    *,
    discount_stops: bool = True,
    like: Legend | None = None,
    merge_stops: bool = True,
) -> tuple[Graph, Legend]:
    """Return the graph of a checked policy. Concrete arcs of probability 0 are left out.

    With `like`, the graph gets that one's arcs, which must include all that are possible, and so
    shares its compiled code. Without `merge_stops`, each cell has its own arc for stopped steps.
    """
    mdp = _logged(mdp.unshared(), discount_stops)
    xp, layout, end = namespace(mdp, behavior), mdp.layout, mdp.num_states
    extra = 0 * mdp.probability if mdp.cell_reward is None else mdp.cell_reward
    reward = layout.per_cell(mdp.pair_reward) + extra
    taken = layout.per_cell(behavior) * mdp.probability
    stops = _stop_weights(layout, taken, reward) if merge_stops else taken
    weights = [mdp.discount * taken, (1 - mdp.discount) * stops, mdp.initial]
    probability = xp.concatenate([x.ravel() for x in weights])

    state = (layout.cell_pair // mdp.num_actions).ravel()
    entered = xp.where(mdp.terminal, end, np.arange(end))
    successor = xp.where(layout.terminated, end, lookup(entered, layout.next_state)).ravel()
    source = xp.concatenate([state, state, np.full(end, end)])
    target = xp.concatenate([successor, np.full(state.size, end), entered])
    if like is None:
        event = possible(probability > 0)
        event = event if discount_stops else event[(event < state.size) | (event >= 2 * state.size)]
        order = sort_order([source[event], target[event]], [end + 1, end + 1])
        event, twin = cast(lookup(event, order), np.int32), _twins(layout, taken)
    else:
        event, twin = like.event, like.twin

    source, target = (cast(lookup(x, event), np.int32) for x in (source, target))
    limit = None if step_limit is None else np.int32(min(step_limit, 2**31 - 1))
    graph = Graph(source, target, lookup(probability, event), limit, end)
    arc = scatter(
        np.full(len(probability), len(event), np.int32), event, np.arange(len(event)), "set"
    )
    return graph, Legend(layout, reward, behavior, event, arc, twin)


def _stop_weights(layout: Layout, taken: Array, reward: Array) -> Float[Array, "R K"]:
    """Return the weights of the arcs for steps that the discount stops.

    Such a step reveals only its reward, so a pair whose cells all pay the same needs only one arc.
    """
    xp = namespace(layout, taken, reward)
    alike = layout.per_pair((reward != reward[:, :1]) & (taken > 0), "max") == 0
    alike &= layout.per_pair(reward[:, :1], "max") == layout.per_pair(reward[:, :1], "min")
    rows, columns = np.indices(taken.shape, sparse=True)
    first = (rows < layout.available.size) & (columns == 0)
    merged = xp.where(first, layout.per_cell(layout.per_pair(taken)), 0)
    return xp.where(layout.per_cell(alike), merged, taken)


def _twins(layout: Layout, taken: Array) -> Int[Array, "R K"] | None:
    if concrete(layout, taken):
        # Few models have twins, and ruling them out takes a fraction of the time to find them.
        keys = (layout.pair[:, None] * np.int64(layout.num_states) + layout.next_state) * 2
        if run_starts(np.sort((keys + layout.terminated)[taken > 0])).all():
            return None
    pair = namespace(layout, taken).where(taken > 0, layout.cell_pair, layout.available.size)
    outcomes = pair.ravel(), layout.next_state.ravel(), layout.terminated.ravel()
    return cast(first_alike(*outcomes, layout.available).reshape(taken.shape), np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A checked model, behavior policy and step limit.

    Attributes:
        discount_stops: Whether each step stops its episode with probability 1 - discount.
        valid: False if traced inputs are invalid, or their episodes might never end.
    """

    mdp: MDP
    behavior: Float[Array, "S A"]
    step_limit: int | None
    discount_stops: bool
    graph: Graph
    legend: Legend
    valid: Bool[Array, ""]

    @property
    def logged(self) -> MDP:
        """The model whose discount is the chance that a logged step is not stopped."""
        return _logged(self.mdp, self.discount_stops)

    @property
    def length_bound(self) -> float:
        """A bound on the mean episode length that needs no solve; infinite if none is known."""
        discount = float(self.logged.discount) if concrete(self.logged.discount) else 1.0
        return min(1 / (1 - discount) if discount < 1 else np.inf, self.step_limit or np.inf)

    @functools.cached_property
    def lengths(self) -> tuple[float, float]:
        """The mean episode length from the start, and from the state where it is longest.

        It takes a solve. For traced inputs, or if that fails, both are `length_bound`.
        """
        if not concrete(self.mdp, self.behavior):
            return self.length_bound, self.length_bound
        with jax.ensure_compile_time_eval():
            mean, longest = np.asarray(episode_lengths(self.logged, self.behavior), float)
        return float(np.fmin(mean, self.length_bound)), float(np.fmin(longest, self.length_bound))


def read_request(
    mdp: MDP,
    behavior: ArrayLike,
    step_limit: int | None,
    dtype: type[np.floating] | None = None,
    *,
    discount_stops: bool = True,
    like: Legend | None = None,
    merge_stops: bool = True,
) -> Request:
    """Check the inputs, convert the model to any `dtype`, and build their graph.

    A call that repeats the one before gets the same object, and so whatever was planned for it.
    `like` and `merge_stops` are those of `build`.
    """
    check_model(mdp)
    behavior = checks.numeric("behavior", behavior)
    limit = checks.limit("step_limit", step_limit)
    return _request(mdp, behavior, limit, dtype, bool(discount_stops), like, merge_stops)


@remembering
def _request(
    mdp: MDP,
    behavior: Array,
    step_limit: int | None,
    dtype: type[np.floating] | None,
    discount_stops: bool,
    like: Legend | None,
    merge_stops: bool,
) -> Request:
    mdp = mdp if dtype is None else mdp.astype(dtype)
    behavior, valid = read_probabilities(behavior, mdp.available, mdp.probability.dtype, "behavior")
    mdp, behavior = jax.tree.map(_plain, (mdp, behavior))
    message = "this model was built from invalid traced data; build it outside jit to see why"
    valid &= checks.require((mdp.discount >= 0) & (mdp.discount <= 1), message)
    logged = _logged(mdp, discount_stops)
    if step_limit is None and not (concrete(logged.discount) and _below_one(logged)):
        valid &= _check_ending(logged, behavior, discount_stops)
    built = build(
        mdp, behavior, step_limit, discount_stops=discount_stops, like=like, merge_stops=merge_stops
    )
    return Request(mdp, behavior, step_limit, discount_stops, *built, valid)


def rebuilt(request: Request, mdp: MDP, behavior: ArrayLike) -> Request:
    """Make a request differentiable: it was read from these, without tangents or merged stops.

    Rows are divided by their sums, so that derivatives stay among distributions.
    """
    mdp = on_device(mdp)
    behavior, _ = read_probabilities(behavior, mdp.available, mdp.probability.dtype, "behavior")
    behavior = divide(behavior, behavior.sum(axis=1, keepdims=True))
    mdp, limit, stops = rescaled(mdp), request.step_limit, request.discount_stops
    graph, legend = build(
        mdp, behavior, limit, discount_stops=stops, like=request.legend, merge_stops=False
    )
    return dataclasses.replace(request, mdp=mdp, behavior=behavior, graph=graph, legend=legend)


def rescaled(mdp: MDP) -> MDP:
    """Divide the start distribution and each row of an unshared model by its sum."""
    total = mdp.layout.per_cell(mdp.layout.per_pair(mdp.probability))
    initial = mdp.initial / mdp.initial.sum()
    return dataclasses.replace(mdp, probability=divide(mdp.probability, total), initial=initial)


def _logged(mdp: MDP, discount_stops: bool) -> MDP:
    if discount_stops:
        return mdp
    return dataclasses.replace(mdp, discount=np.ones((), np.result_type(mdp.discount)))


def _plain(x: Array) -> Array:
    return np.asarray(x) if concrete(x) else _undifferentiable(x)


@jax.custom_jvp
def _undifferentiable(x: Array) -> Array:
    """Return `x`, and raise if a derivative is taken through it, which would come out as 0."""
    return x


@functools.partial(_undifferentiable.defjvp, symbolic_zeros=True)
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    if isinstance(tangents[0], SymbolicZero) or tangents[0].dtype == jax.dtypes.float0:
        return primals[0], tangents[0]
    raise TypeError(
        "a sample cannot be differentiated with respect to the model or the behavior that drew it: "
        "counts are whole numbers, so the derivative would be 0 although their mean moves. To hold "
        "the data fixed, pass jax.lax.stop_gradient(mdp) and jax.lax.stop_gradient(behavior) to "
        "the sampler. For the slope of an estimate's error, use jo.study_error, or for many "
        "episodes jo.derivatives.asymptotic_variance"
    )


def _below_one(mdp: MDP) -> bool:
    return bool(np.asarray(mdp.discount, jax.dtypes.canonicalize_dtype(mdp.probability.dtype)) < 1)


def _check_ending(mdp: MDP, behavior: Array, discount_stops: bool) -> Bool[Array, ""]:
    if not concrete(mdp, behavior):
        return _ends(mdp, behavior)
    with jax.ensure_compile_time_eval():
        trapped = np.asarray(traps(mdp, behavior))
    never = "the behavior never ends once it reaches state {0}"
    if discount_stops:
        message = f"at discount 1 {never}; use a discount below 1, or set step_limit"
    else:
        message = f"with discount_stops=False {never}; set step_limit"
    return checks.require(~trapped, message)


@kernel()
def _ends(mdp: MDP, behavior: Array) -> Bool[Array, ""]:
    mdp = on_device(mdp)
    return from_start(mdp, surely_ends(induce(mdp, behavior)))


@kernel()
def episode_lengths(mdp: MDP, behavior: Array) -> Float[Array, " 2"]:
    """Return the mean length from the start and the longest from any state, or NaN."""
    mdp = on_device(mdp)
    inverse = resolvent(induce(mdp, behavior))
    lengths = inverse.apply((~mdp.terminal).astype(mdp.initial.dtype)) * inverse.ends
    both = jnp.stack([(mdp.initial * lengths).sum(), lengths.max()])
    return jnp.where(from_start(mdp, inverse.trusted), both, jnp.nan)
