"""Finds optional packages, and says which extra brings a missing one."""

import importlib
import importlib.util
from pathlib import Path
from types import ModuleType


def locate_extra(package: str, extra: str) -> Path:
    """Return an optional package's folder without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"this needs the package {package}: run pip install {package.replace('_', '-')}, or "
            f'pip install ".[{extra}]" in a clone of jaxoff',
            name=package,
        )
    return Path(spec.origin).parent


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or a module of one."""
    locate_extra(module.partition(".")[0], extra)
    return importlib.import_module(module)
