"""Runs the experiments of a package: each of its modules that has a `run()`."""

import importlib
import pkgutil
import sys
import time
from types import ModuleType

import jax


def main(package: ModuleType) -> None:
    """Run those named on the command line, or all of them."""
    names = [found.name for found in pkgutil.iter_modules(package.__path__) if found.name[0] != "_"]
    modules = {name: importlib.import_module(f"{package.__name__}.{name}") for name in names}
    known = [name for name, module in modules.items() if hasattr(module, "run")]
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no experiment named {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or known:
        start = time.perf_counter()
        modules[name].run()
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
