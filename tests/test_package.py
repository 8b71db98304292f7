import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxoff.cli.main import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def output_of(code):
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout


def test_the_api_changes_no_setting_and_loads_no_optional_library():
    code = """
import sys, jax
before = dict(jax.config.values)
from jaxoff import *
assert all(jax.config.values[name] == x for name, x in before.items())
print(sorted({"duckdb", "gymnasium", "matplotlib", "pandas", "polars"} & set(sys.modules)))
"""
    assert output_of(code) == "[]\n"


def test_the_command_parses_without_jax():
    assert output_of("import sys, jaxoff.cli.main; print('jax' in sys.modules)") == "False\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import gymnax" in page.read_text():
        pytest.importorskip("gymnax")
    names = {}
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), names)
    assert "jo" in names


def test_no_block_escapes_the_tests():
    """The cluster's script, fenced as `py`, is run by two processes in test_study_runs.py."""
    fences = [(x.name, re.findall(r"^ *```(.*)", x.read_text(), re.MULTILINE)) for x in PAGES]
    others = [(name, x) for name, found in fences for x in found[::2] if x not in ("python", "sh")]
    assert others == [("studies.md", "py")]


def test_the_commands_of_the_pages_parse():
    text = "\n".join(page.read_text() for page in PAGES)
    lines = [x for x in re.findall(r"(?:^|`)jaxoff ([^`\n]*)", text, re.MULTILINE) if "--" in x]
    assert len(lines) >= 10
    for line in lines:
        make_parser().parse_args(shlex.split(line, comments=True))
