import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "jaxoff"
KERNELS = 1
LAYERS = {"data": 0, "extras": 0, "tables": 0, "envs": 2, "logs": 2, "workflows": 3, "cli": 4}


def test_imports_point_to_the_same_or_an_earlier_layer():
    wrong = []
    for path in PACKAGE.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("jaxoff."):
                imported = LAYERS.get(node.module.split(".")[1], KERNELS)
                if imported > LAYERS.get(path.parent.name, KERNELS):
                    wrong.append(f"{path.parent.name}/{path.name} imports {node.module}")
    assert not wrong
