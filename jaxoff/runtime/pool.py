"""The library's thread pool, and the functions that run work on it.

XLA runs a loop on one CPU core, so using every core takes several Python threads. A job runs with
the JAX settings of the thread that started it. It may start jobs of its own: a worker that needs
the result of a job that has not begun runs that job itself, so the pool cannot deadlock.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
_INHERITED: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)
_this_thread = threading.local()


def in_parallel(function: Callable[[U], T], items: Iterable[U]) -> list[T]:
    """Return `[function(item) for item in items]`, computed on every core.

    If a call raises, the calls that have not begun are cancelled.
    """
    jobs = [Job(functools.partial(function, item)) for item in items]
    try:
        return [job.result() for job in jobs]
    finally:
        abandon(jobs)


class Job(Generic[T]):
    """A call that starts in the background as soon as a thread is free.

    It shares `workers` threads with other jobs; by default, there is one for each core.
    """

    def __init__(self, call: Callable[[], T], *, workers: int | None = None) -> None:
        self._call = inheriting(call)
        self._future = threads(workers or num_cores()).submit(self._call)

    def result(self) -> T:
        """Wait for the call, and return its result or raise its error. Ask only once."""
        if getattr(_this_thread, "is_worker", False) and self._future.cancel():
            # Another thread would not have been inside the caller's `jit` or `vmap`.
            with jax.core.eval_context():
                return self._call()
        return self._future.result()


def abandon(jobs: Iterable[Job]) -> None:
    """Cancel the jobs that have not begun, and wait for the others to finish."""
    concurrent.futures.wait([job._future for job in jobs if not job._future.cancel()])


@functools.cache
def threads(count: int) -> concurrent.futures.ThreadPoolExecutor:
    """Return the pool of `count` threads. It is kept, since new threads cost a millisecond.

    All work shares the pool with a thread for each core, unless it must run on fewer to stay
    within a memory budget or to suit the devices.
    """
    return concurrent.futures.ThreadPoolExecutor(count, "jaxoff", initializer=_become_worker)


def _become_worker() -> None:
    _this_thread.is_worker = True


def num_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def inheriting(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run, in whatever thread, with the JAX settings that this thread has now."""
    settings = [(setting, setting.value) for setting in _INHERITED]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return call
