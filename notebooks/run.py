"""Runs the notebooks, each in an empty folder, and fails if a cell does."""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

ROOT = Path(__file__).resolve().parents[1]
_PROGRESS_BARS = re.compile(r"(\s*\d+%\|[^\n]*\n)+")


def run(path: Path) -> nbformat.NotebookNode:
    """Return the notebook with new outputs, which must not name a folder of this machine."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        # The kernel talks over sockets in the folder, and opens no port.
        sockets = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"})
        client = NotebookClient(
            notebook, config=sockets, timeout=600, record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=folder)
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [x for x in cell.outputs if not _PROGRESS_BARS.fullmatch(x.get("text", ""))]
        for private in (folder, str(ROOT), sys.prefix):
            if private + "/" in json.dumps(cell.outputs):
                raise SystemExit(f"{path.name}: an output names {private}:\n{cell.outputs}")
    return notebook


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, help="(default: all of them)")
    parser.add_argument("--store", action="store_true", help="replace the stored outputs")
    args = parser.parse_args()
    for path in args.paths or sorted((ROOT / "notebooks").glob("*.ipynb")):
        start = time.perf_counter()
        notebook = run(path)
        if args.store:
            draft = path.with_suffix(".tmp")
            nbformat.write(notebook, draft)
            draft.replace(path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
