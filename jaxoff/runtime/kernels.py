"""Compiles functions so that they work under whatever JAX settings the caller has made."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import jaxlib.version

from jaxoff.runtime.arrays import Array, fresh

P = ParamSpec("P")
T = TypeVar("T")


def kernel(*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return `jax.jit` with these static arguments, made safe from the caller's JAX settings."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        compiled = jax.jit(promoting(function), static_argnames=static)

        @functools.wraps(compiled, updated=())
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return _with_automatic_sharding(functools.partial(compiled, **kwargs), *fresh(args))

        return call

    return decorate


def promoting(function: Callable[P, T]) -> Callable[P, T]:
    """Run a function under standard dtype promotion, even if the caller has chosen strict.

    The formulas need this because they multiply floats by boolean masks. It decorates every public
    function that can be traced. Custom `vmap` and derivative rules need it too, since JAX traces
    them after the function has returned.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return call


def unoptimised(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function of concrete arrays for a CPU, with XLA's optimisations off.

    On a small problem, they would cost seconds and save a millisecond.
    """
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    if jaxlib.version.__version__.startswith(
        "0.10."
    ):  # Later versions have dropped the quicker emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    compiled = jax.jit(promoting(function), compiler_options=options)

    @functools.wraps(compiled, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.core.eval_context():  # JAX takes such options only outside any other `jit`.
            return compiled(*fresh(args), **kwargs)

    return call


def _with_automatic_sharding(function: Callable[..., T], *args: Any) -> T:
    """Leave sharding to XLA. On a mesh's explicit axes, JAX refuses loops, gathers and reshapes."""
    traced = (x for x in jax.tree.leaves(args) if isinstance(x, jax.core.Tracer))
    meshes = (jax.typeof(x).sharding.mesh for x in traced)
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), jax.sharding.get_abstract_mesh())
    if not mesh.explicit_axes:
        return function(*args)
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def call(arrays: dict[int, Array]) -> T:
        return function(*jax.tree.unflatten(tree, [arrays.get(i, x) for i, x in enumerate(leaves)]))

    with jax.sharding.use_abstract_mesh(mesh):
        # A gradient can be resharded only to an array that knows the mesh, which a product does.
        arrays = {
            i: x * 1 if jnp.issubdtype(x.dtype, jnp.floating) else x for i, x in arrays.items()
        }
        return jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=jax.P())(arrays)


@contextlib.contextmanager
def workflow_settings() -> Iterator[None]:
    """Compute in float64 with standard dtype promotion, ignoring the caller's device mesh."""
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"), jax.set_mesh(None):
        yield


def local_devices() -> list[Any]:
    """Return this process's devices, or those that `jax.default_device` names."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if isinstance(chosen, str | None) else [chosen]


def on_cpu() -> bool:
    """Tell whether new arrays go to a CPU."""
    return local_devices()[0].platform == "cpu"
