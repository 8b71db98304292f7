"""Rewrites each `text` block of the manual with what the Python block before it prints."""

import contextlib
import io
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_LINES = r"(?:(?!```).*\n)*"
EXAMPLE = re.compile(
    rf"^```python\n(?P<code>{_LINES})```\n(?:\n*```text\n(?P<output>{_LINES})```)?", re.MULTILINE
)


def run(text: str, name: str) -> Iterator[tuple[re.Match[str], str]]:
    """Run a page's Python blocks as one program, and yield each with what it printed."""
    names: dict[str, object] = {}
    for example in EXAMPLE.finditer(text):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example["code"], name, "exec"), names)
        yield example, "".join(line.rstrip() + "\n" for line in printed.getvalue().splitlines())


def refreshed(text: str, name: str) -> str:
    """Return the page with its `text` blocks up to date. Its examples run in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = list(run(text, name))
    for example, printed in reversed(results):
        if example["output"] is not None:
            text = text[: example.start("output")] + printed + text[example.end("output") :]
    return text


if __name__ == "__main__":
    for page in [Path(name) for name in sys.argv[1:]] or PAGES:
        if "```text" in (text := page.read_text(encoding="utf-8")):
            page.write_text(refreshed(text, page.name), encoding="utf-8")
