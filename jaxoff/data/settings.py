"""JAX's settings that are local to a thread: which a workflow sets, and which its threads share."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
_INHERITED: tuple[Any, ...] = (
    jax.enable_x64,
    jax.default_device,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


@contextlib.contextmanager
def workflow_settings() -> Iterator[None]:
    """Compute in float64, apart from any mesh that the caller has set for a program of theirs."""
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.set_mesh(None):
        yield


def inheriting(function: Callable[P, T]) -> Callable[P, T]:
    """Make a function run, in whatever thread, with the settings that this thread has now."""
    settings = [(setting, setting.value) for setting in _INHERITED]

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return function(*args, **kwargs)

    return call


def local_devices() -> list[Any]:
    """Return this process's devices, or those that `jax.default_device` names."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def on_cpu() -> bool:
    """Tell whether new arrays go to a CPU."""
    return local_devices()[0].platform == "cpu"
