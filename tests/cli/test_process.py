import os
import subprocess
import sys

import pytest

from jaxoff.cli import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_CACHE_HOME")


@pytest.mark.slow
def test_a_repeated_command_compiles_nothing_new_and_prints_the_same(tmp_path):
    (log := tmp_path / "log.csv").write_text("state,action,reward\n" + "a,x,1\na,y,0\na,x,0\n" * 9)
    environment = {k: x for k, x in os.environ.items() if "CACHE" not in k}

    def run():
        words = [sys.executable, "-m", "jaxoff", "evaluate", log, "--ends", "terminated"]
        done = subprocess.run(
            words,
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
            capture_output=True,
            check=True,
        )
        return done.stdout, {x: x.stat().st_mtime_ns for x in tmp_path.glob("jaxoff/*/*-cache")}

    first = run()
    assert first[1]
    assert run() == first
    assert (tmp_path / "jaxoff").stat().st_mode & 0o777 == 0o700


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert process._private_folder().startswith(str(tmp_path))
    (tmp_path / "jaxoff").chmod(0o777)
    assert process._private_folder() is None
