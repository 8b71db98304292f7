"""Solves and searches large chains with SciPy, on the host.

One array operation moves information by one step of a chain, so a line of S states needs S
operations on a device. Sparse elimination and graph search avoid that cost, but JAX cannot compile
them because their shapes are not fixed.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxoff.runtime import Array, anywhere
from jaxoff.solvers.chain import ACCEPTABLE, ENOUGH, Chain, row_states

# A chain of up to this many states never leaves its device. JAX can neither export nor keep in
# its persistent cache a program that may call the host.
DEVICE_STATES = 1024
# Incomplete factors: the relative size below which an entry is dropped, and the most fill.
_INCOMPLETE = (0.02, 5), (1e-5, 20)
# A chain's system is diagonally dominant, so it needs no pivoting. Its factors have thin columns.
_SUPERLU = {"diag_pivot_thresh": 0, "relax": 1, "panel_size": 2}


def solve(
    chain: Chain,
    discount: Float[Array, " S"],
    rhs: Float[Array, " S"],
    needed: Bool[Array, ""],
    *,
    transposed: bool,
    anchor: Int[Array, " S"] | None = None,
) -> Float[Array, " S"]:
    """Solve (I - discount x P) x = rhs, or its transpose. It gives NaN if that fails.

    Unless it is `needed`, nothing is computed and the result is meaningless. Each state's equation
    also has x at its `anchor` on the left, if it has one.
    """

    def prepare(parts: tuple) -> Callable[[np.ndarray], np.ndarray]:
        return _System(parts[0], parts[1], parts[2], transposed).solve

    return _call(prepare, (_links(chain), discount, anchor), rhs, needed, rhs.dtype)


def distances(
    chain: Chain, marked: Bool[Array, " S"], needed: Bool[Array, ""], *, forward: bool
) -> Int[Array, " S"]:
    """Count the fewest moves to a marked state, or `forward` from one. S means unreachable."""

    def prepare(links: tuple) -> Callable[[np.ndarray], np.ndarray]:
        from scipy.sparse.csgraph import dijkstra

        graph = _graph(links)

        def search(marked: np.ndarray) -> np.ndarray:
            sources = np.flatnonzero(marked)
            found = dijkstra(graph if forward else graph.T, indices=sources, min_only=True)
            return np.minimum(found[: len(marked)], len(marked))

        return search

    return _call(prepare, _links(chain), marked, needed, np.dtype(np.int32))


def anchors(chain: Chain, needed: Bool[Array, ""]) -> Int[Array, " S"]:
    """Do what `reachability.anchors` does, from the strongly connected components."""

    def search(links: tuple, may_end: np.ndarray) -> np.ndarray:
        from scipy.sparse.csgraph import connected_components, dijkstra

        graph, size = _graph(links), len(may_end)
        label, edges = connected_components(graph, connection="strong")[1], graph.tocoo()
        leaving = label[edges.row[label[edges.row] != label[edges.col]]]
        classes, first = np.unique(label[:size], return_index=True)
        closed = first[~np.isin(classes, np.append(leaving, label[:size][may_end]))]
        ends = np.append(closed, np.flatnonzero(may_end))
        found = dijkstra(graph.T, indices=ends, min_only=True, return_predecessors=True)[2][:size]
        return np.where(may_end[found], -1, found)

    def prepare(links: tuple) -> Callable[[np.ndarray], np.ndarray]:
        return functools.partial(search, links)

    return _call(prepare, _links(chain), chain.may_end, needed, np.dtype(np.int32))


def _graph(links: tuple) -> Any:
    """Return a chain's moves. A background law is an extra node, at distance 1/2 in and out."""
    from scipy import sparse

    own, jump, laws = (sparse.csr_array(x > 0, dtype=float) for x in _matrices(links))
    return sparse.block_array([[own, jump / 2], [laws / 2, None]], format="csr")


def _links(chain: Chain) -> tuple[Array, ...]:
    rows, columns = row_states(chain), chain.next_state.astype(np.int32)
    return rows.astype(np.int32), columns, chain.flow, chain.jump, chain.background


def _matrices(links: tuple) -> tuple[Any, Float[np.ndarray, "S B"], Float[np.ndarray, "B S"]]:
    """Return the sparse part of P, and the two factors of its shared part."""
    from scipy import sparse

    rows, columns, flow, jump, laws = links
    kept = flow != 0
    index = np.broadcast_to(rows, flow.shape)[kept], columns[kept]
    own = sparse.csr_array((flow[kept].astype(float), index), (len(jump), len(jump)))
    return own, jump.astype(float), laws.astype(float)


def _call(
    prepare: Callable[[Any], Callable[[np.ndarray], np.ndarray]],
    shared: Any,
    vector: Array,
    needed: Bool[Array, ""],
    dtype: np.dtype,
) -> Array:
    """Compute `prepare(shared)(vector)` in NumPy. A batch that shares `shared` prepares it once."""
    leaves, tree = jax.tree.flatten((shared, vector))
    # The callback's thread does not share `jax.enable_x64`, so floats travel as 32-bit words.
    dtypes, ranks = [x.dtype for x in leaves], [x.ndim for x in leaves]
    words = jax.eval_shape(_words, jax.ShapeDtypeStruct(vector.shape, dtype))

    def run(needed: Any, *sent: Any) -> np.ndarray:
        arrays = [_from_words(np.asarray(x), kind) for x, kind in zip(sent, dtypes, strict=True)]
        batches = [x.shape[: x.ndim - rank] for x, rank in zip(arrays, ranks, strict=True)]
        batch = np.broadcast_shapes(np.shape(needed), *batches)
        result, prepared_at, function = np.zeros((*batch, *words.shape[:1]), dtype), None, None
        for index in np.argwhere(np.broadcast_to(needed, batch)):
            places = [tuple(index % np.array(shape, int)) for shape in batches]
            own, vector = jax.tree.unflatten(tree, map(np.ndarray.__getitem__, arrays, places))
            with np.errstate(all="ignore"):
                if function is None or prepared_at != places[:-1]:
                    prepared_at, function = places[:-1], prepare(own)
                result[tuple(index)] = function(vector)
        return result.view(words.dtype).reshape(*batch, *words.shape)

    def call() -> Array:
        sent = jax.lax.stop_gradient([_words(x) for x in leaves])
        found = jax.pure_callback(run, words, needed, *sent, vmap_method="expand_dims")
        return jax.lax.bitcast_convert_type(found, dtype)

    return jax.lax.cond(anywhere(needed), call, lambda: jnp.zeros(vector.shape, dtype))


def _words(x: Array) -> Array:
    return jax.lax.bitcast_convert_type(x, np.uint32) if x.dtype.itemsize == 8 else x


def _from_words(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.ascontiguousarray(x).view(dtype)[..., 0] if dtype.itemsize == 8 else x


class _System:
    """I - discount x P in float64, with the preconditioners that it has needed so far.

    Complete factors solve a line or a grid at once, but fill the memory on a well-connected graph.
    So such a graph gets cheaper preconditioners first, for as long as they make progress.
    """

    def __init__(self, links: tuple, discount: np.ndarray, anchor: Any, transposed: bool) -> None:
        from scipy import sparse

        own, jump, self.laws = _matrices(links)
        own.data *= np.repeat(discount, np.diff(own.indptr))
        self.jump = jump * discount[:, None]
        self.own = sparse.eye_array(len(jump), format="csr") - own
        if anchor is not None:
            tied = np.flatnonzero(anchor >= 0)
            self.own += sparse.csr_array((np.ones(len(tied)), (tied, anchor[tied])), own.shape)
            self.ladder = functools.partial(_with_pivoting, self.own, own, transposed)
        else:
            self.ladder = functools.partial(
                _preconditioners, self.own.T if transposed else self.own
            )
        if transposed:
            self.own, self.jump, self.laws = self.own.T, self.laws.T, self.jump.T
        self.order = 1 if transposed else np.inf
        # A residual is itself a sum, which can be off by one rounding for each of its terms.
        terms = max(np.diff(own.indptr).max(), np.bincount(own.indices, minlength=1).max())
        self.acceptable = ACCEPTABLE + terms + np.count_nonzero(self.laws)
        self.remaining = self.ladder()
        self.precondition: Callable[[np.ndarray], np.ndarray] | None = None

    def times(self, x: np.ndarray) -> np.ndarray:
        return self.own @ x - self.jump @ (self.laws @ x)

    def solve(self, rhs: np.ndarray) -> np.ndarray:
        """Return the solution, or NaN if no preconditioner brings the residual to rounding."""
        rhs = rhs.astype(float)
        while np.isfinite(rhs).all() and np.isfinite(self.own.data).all():
            self.precondition = self.precondition or next(self.remaining, None)
            if self.precondition is None:
                break
            x, roundings = self._refined(self.precondition, rhs)
            if roundings <= self.acceptable:
                return x
            self.precondition = None
        self.remaining = self.ladder()  # The batch's next vector may still be solved.
        return np.full_like(rhs, np.nan)

    def _refined(self, precondition: Callable, rhs: np.ndarray) -> tuple[np.ndarray, float]:
        """Refine a solution until progress stalls; also return its residual in rounding errors."""
        from scipy.sparse.linalg import LinearOperator, gcrotmk

        def size(x: np.ndarray) -> float:
            return float(np.linalg.norm(x, self.order))

        system, inverse = (
            LinearOperator(self.own.shape, f, dtype=float) for f in (self.times, precondition)
        )
        x, before, recycled = precondition(rhs), np.inf, []  # type: ignore[var-annotated]
        while True:
            residual = rhs - self.times(x)
            # In units of float64's rounding, since a long episode multiplies the residual.
            roundings = size(residual) / (np.finfo(float).eps * (size(x) + size(rhs)) or 1)
            if not (roundings > ENOUGH and np.linalg.norm(residual) < before / 4):
                return x, roundings
            before, goal = float(np.linalg.norm(residual)), max(1 / roundings, 1e-8)
            step = gcrotmk(
                system, residual / before, rtol=goal, maxiter=5, M=inverse, k=10, CU=recycled
            )
            x = x + before * step[0]


def _preconditioners(matrix: Any) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Yield ever closer approximations of a sparse matrix's inverse."""
    from scipy import sparse
    from scipy.sparse.linalg import spilu, splu

    size = matrix.shape[0]
    if _mean_bandwidth(matrix) > 2 * np.sqrt(size):  # That of a square grid is below sqrt(S).
        diagonal = np.maximum(matrix.diagonal(), np.finfo(float).eps)
        yield lambda x: x / diagonal
        for dropped, fill in _INCOMPLETE:
            yield from _factors(spilu, matrix, drop_tol=dropped, fill_factor=fill)
    yield from _factors(splu, matrix)
    # Rounding can erase a tiny chance of ending, which makes the matrix singular. This shift gives
    # those states huge episode lengths, which the caller then refuses.
    yield from _factors(splu, matrix + 2 * np.finfo(float).eps * sparse.eye_array(size))


def _with_pivoting(matrix: Any, moves: Any, transposed: bool) -> Iterator[Callable]:
    """Do the same for a system with anchors, which is not diagonally dominant.

    An anchor's column is dense, which costs nothing. As a row it would fill the factors.
    """
    from scipy.sparse.linalg import spilu, splu

    attempts: list[tuple[Callable, dict]] = [(splu, {})]
    if _mean_bandwidth(moves) > 2 * np.sqrt(matrix.shape[0]):
        yield lambda x: x
        attempts[:0] = [(spilu, {"drop_tol": x, "fill_factor": fill}) for x, fill in _INCOMPLETE]
    for factorise, options in attempts:
        for solve in _factors(factorise, matrix, diag_pivot_thresh=0.1, **options):
            yield functools.partial(solve, trans="T" if transposed else "N")


def _factors(factorise: Callable, matrix: Any, **options: float) -> list[Callable]:
    """Return the factors' solve, or nothing if they are singular or do not fit in memory."""
    try:
        return [factorise(matrix.tocsc(), **_SUPERLU | options).solve]
    except (RuntimeError, MemoryError):
        return []


def _mean_bandwidth(matrix: Any) -> float:
    """Return how far apart linked states lie on average, in a numbering that keeps them close."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    place = np.empty(matrix.shape[0], np.int32)
    place[reverse_cuthill_mckee(matrix)] = np.arange(len(place))
    return abs(np.repeat(place, np.diff(matrix.indptr)) - place[matrix.indices]).mean()
