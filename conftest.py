"""Settings shared by the tests and the docstring examples."""

import os
from importlib import import_module
from importlib.metadata import version

# The tests spend their time compiling, and little of it running what they compiled.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1" and version("jaxlib").startswith("0.10."):
    # XLA aborts on a flag that it does not know, so other versions go without.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
os.environ["MPLBACKEND"] = "agg"
# Commands that the tests start must not write to the user's cache.
os.environ.setdefault(
    "JAX_ENABLE_COMPILATION_CACHE", str("JAX_COMPILATION_CACHE_DIR" in os.environ)
)

import jax
import numpy as np
import pytest

from tests import shapes

shapes.install("jaxoff")


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jax.numpy, jo=import_module("jaxoff"), np=np)


@pytest.fixture
def x64():
    """Run in float64. Without this, a test runs with x64 off, as most users do."""
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Run in each float width."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param
