import re
import shlex
import subprocess
import sys
from decimal import Decimal

import pytest

from docs.write_outputs import EXAMPLE, PAGES, refreshed, run
from jaxoff.cli.main import make_parser
from jaxoff.logs import Rule

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)")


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


def close(shown, printed):
    """Allow a count 2%, and any other number 2 in its last digit: JAX's versions round apart."""
    shown, printed = (Decimal(x.replace(",", "")) for x in (shown, printed))
    last = shown.as_tuple().exponent
    return abs(shown - printed) <= (abs(shown) / 50 if last == 0 else Decimal(2).scaleb(last))


def alike(shown, printed):
    """Tell whether two outputs have the same words, however spaced, and close numbers."""
    ours, theirs = NUMBER.split(shown), NUMBER.split(printed)
    same_words = [x.split() for x in ours[::2]] == [x.split() for x in theirs[::2]]
    return same_words and all(map(close, ours[1::2], theirs[1::2]))


SLOW = "walkthrough.md", "studies.md", "models.md", "verdict.md", "training.md"
WITH_EXAMPLES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW))
    for name, text in TEXTS.items()
    if EXAMPLE.search(text)
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_of_a_page_run_and_print_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import gymnax" in TEXTS[name]:
        pytest.importorskip("gymnax")
    for example, printed in run(TEXTS[name], name):
        if example["output"] is not None:
            assert alike(example["output"], printed), f"run make docs; {name} prints:\n{printed}"


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ("gain 6.017 (3e-05) from 2,000", True),
        ("gain   6.019 (4e-05)\nfrom 2,030", True),
        ("gain 6.021 (3e-05) from 2,000", False),
        ("gain -6.017 (3e-05) from 2,000", False),
        ("gain 6.017 (3e-04) from 2,000", False),
        ("gain 6.017 (3e-05) from 2,100", False),
        ("loss 6.017 (3e-05) from 2,000", False),
        ("gain 6.017 (3e-05) from 2,000 1", False),
    ],
)
def test_outputs_may_differ_only_in_spacing_and_last_digits(printed, expected):
    assert alike("gain 6.017 (3e-05) from 2,000", printed) == expected


def test_refreshing_rewrites_only_the_outputs():
    page = "```python\nx = 1\nprint(x)\n```\n\n```python\nprint(x + 1)\n```\n\n```text\n{}```\n"
    assert refreshed(page.format("stale\n"), "page") == page.format("2\n")
    assert refreshed(page.format(""), "page") == page.format("2\n")


def test_no_block_escapes_the_tests():
    """The cluster's script, fenced as `py`, is run by tests/workflows/study/test_runs.py.

    The two examples on public data are run by tests/workflows/test_everyday_logs.py.
    """
    others = [
        (name, fence)
        for name, text in TEXTS.items()
        for fence in re.findall(r"^ *```(.*)", EXAMPLE.sub("", text), re.MULTILINE)[::2]
        if fence not in ("sh", "json")
    ]
    assert others == [("logs.md", "py"), ("logs.md", "py"), ("studies.md", "py")]


def test_the_rule_that_the_manual_shows_can_be_read():
    [text] = re.findall(r"```json(.*?)```", "\n".join(TEXTS.values()), re.DOTALL)
    assert Rule.from_json(text).columns == ["age", "ward"]


def test_the_commands_of_the_pages_parse():
    text = "\n".join(TEXTS.values())
    lines = [x for x in re.findall(r"(?:^|`)jaxoff ([^`\n]*)", text, re.MULTILINE) if "--" in x]
    assert len(lines) >= 10
    for line in lines:
        make_parser().parse_args(shlex.split(line, comments=True))
