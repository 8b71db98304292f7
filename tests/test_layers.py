"""Imports follow the layers of docs/architecture.md, and never go round in a circle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "jaxoff"
API = "__init__"  # `import jaxoff` reaches every public name, so only the faces may use it.
KERNELS = (
    "solvers sampling estimators robust bounds derivatives importance intervals certificates "
    "verdicts features decisions planning methods"
)
LAYERS = ["runtime", "data extras", KERNELS, "logs envs", "workflows", f"plot cli __main__ {API}"]
LAYER = {name: index for index, names in enumerate(LAYERS) for name in names.split()}


def imports(root):
    """Yield (importer, imported) for the package at `root`, as tuples of names below it."""
    files = {
        path: path.relative_to(root).with_suffix("").parts
        for path in sorted([*root.rglob("*.py"), *root.rglob("*.pyi")])
    }
    modules = {parts[:size] for parts in files.values() for size in range(1, len(parts) + 1)}
    for path, importer in files.items():
        yield importer, importer
        for node in ast.walk(ast.parse(path.read_text())):
            for name in named(node, ".".join([root.name, *importer[:-1]])):
                top, *parts = name.split(".")
                while parts and tuple(parts) not in modules:
                    parts.pop()
                if top == root.name:
                    yield importer, tuple(parts) or (API,)


def named(node, package):
    """Return the full names that a statement or a call of `import_module` imports."""
    match node:
        case ast.Import():
            return [alias.name for alias in node.names]
        case ast.ImportFrom():
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            return [f"{module}.{alias.name}" for alias in node.names]
        case ast.Call(args=[ast.Constant(str(name)), *_]):
            if ast.unparse(node.func).endswith(("import_module", "__import__")):
                return [importlib.util.resolve_name(name, package)]
    return []


def faults(root):
    """Return the packages without a layer, the imports of a later layer, and a cycle if any."""
    found, siblings = set(), graphlib.TopologicalSorter()
    for importer, imported in imports(root):
        if unknown := {importer[0], imported[0]} - LAYER.keys():
            found |= {f"{name} has no layer" for name in unknown}
        elif LAYER[imported[0]] > LAYER[importer[0]]:
            found.add(f"{'.'.join(importer)} imports {'.'.join(imported)}")
        # An import joins the two packages or modules at which the paths part. The faces and the
        # API name each other, which lazy loading allows.
        depths = [i + 1 for i, (x, y) in enumerate(zip(importer, imported, strict=False)) if x != y]
        if depths and imported != (API,):
            siblings.add(".".join(importer[: depths[0]]), ".".join(imported[: depths[0]]))
    try:
        siblings.prepare()
    except graphlib.CycleError as error:
        found.add(f"cycle of {' and '.join(sorted(set(error.args[1])))}")
    return sorted(found)


def test_imports_follow_the_layers():
    assert (("solvers", "evaluation"), ("data", "mdp")) in set(imports(PACKAGE))
    assert faults(PACKAGE) == []


@pytest.mark.parametrize(
    ("path", "code", "fault"),
    [
        ("data/x.py", "import jaxoff.logs.read as r", "data.x imports logs.read"),
        ("data/x.py", "from jaxoff import logs", "data.x imports logs"),
        ("data/x.py", "from jaxoff.logs import read", "data.x imports logs.read"),
        ("data/x.py", "def f():\n from ..logs.read import f", "data.x imports logs.read"),
        ("data/x.py", "importlib.import_module('jaxoff.logs')", "data.x imports logs"),
        ("data/__init__.pyi", "from .. import logs", "data.__init__ imports logs"),
        ("data/deep/x.py", "from ...logs import *", "data.deep.x imports logs"),
        ("extras.py", "from . import logs", "extras imports logs"),
        ("workflows/x.py", "import jaxoff as jo", "workflows.x imports __init__"),
        ("workflows/x.py", "from jaxoff import value", "workflows.x imports __init__"),
        ("workflows/x.py", "from jaxoff.plot import f", "workflows.x imports plot"),
        ("utils/x.py", "", "utils has no layer"),
        ("helpers.py", "", "helpers has no layer"),
        ("robust/y.py", "import jaxoff.bounds.y", "cycle of bounds and robust"),
        ("bounds/y.py", "from . import x", "cycle of bounds.x and bounds.y"),
    ],
)
def test_the_check_finds_each_kind_of_fault(tmp_path, path, code, fault):
    root = tmp_path / "jaxoff"

    def write(path, code):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(code)

    for name in ("logs/read.py", "robust/x.py", "bounds/y.py"):
        write(name, "")
    write("bounds/x.py", "from jaxoff.robust import x\nfrom . import y")
    write("plot.py", "import jaxoff as jo")
    assert faults(root) == []
    write(path, code)
    assert faults(root) == [fault]
