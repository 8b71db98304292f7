"""What the commands and `to_csv` do to a user's files and streams."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxoff as jo
from jaxoff.cli.main import main, make_parser
from jaxoff.runtime import chunks

EVALUATE = ["evaluate", "log.csv", "--policy", "policy.csv"]
HEADER = '"quantity","state","action"'


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """A log in which neither action is better, and a policy."""
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{i},s,{'ab'[i % 2]},1,true\n" for i in range(40))
    Path("log.csv").write_text("episode,state,action,reward,terminated\n" + rows)
    Path("policy.csv").write_text("state,action\ns,a\n")


@pytest.mark.slow
def test_the_command_saves_no_rejected_policy(capsys):
    for name in ("policy.csv", "new.csv"):
        assert main(["improve", "log.csv", "--csv", name]) == 0
        assert f"nothing is recommended, so {name} was not written" in capsys.readouterr().err
    assert Path("policy.csv").read_text() == "state,action\ns,a\n"
    assert not Path("new.csv").exists()


def test_a_rejected_policy_replaces_no_other():
    rejected = jo.improve("log.csv")
    with pytest.raises(FileExistsError, match="not recommended"):
        rejected.to_csv("policy.csv")
    assert Path("policy.csv").read_text() == "state,action\ns,a\n"
    rejected.to_csv("new.csv")
    rejected.to_csv("new.csv")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_its_symbolic_link(mode):
    (target := Path("x" * 250)).touch()
    target.chmod(mode)
    os.symlink(target, "out.csv")
    assert main([*EVALUATE, "--csv", "out.csv"]) == 0
    assert target.read_text().startswith(HEADER)
    assert (target.stat().st_mode & 0o777, Path("out.csv").is_symlink()) == (mode, True)


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    report = jo.evaluate("log.csv", "policy.csv")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        report.to_csv("policy.csv")
    assert Path("policy.csv").read_text() == "state,action\ns,a\n"
    assert sorted(os.listdir()) == ["log.csv", "policy.csv"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("evaluate log.csv --policy policy.csv --csv", "log.csv"),
        ("evaluate log.csv --policy ~/policy.csv --csv", "policy.csv"),
        ("improve log.csv --allowed policy.csv --csv", "policy.csv"),
        ("plan log.csv --policy policy.csv --width 1 --csv", "policy.csv"),
        ("study --env chain --target target.npy --output", "target.npy"),
    ],
)
def test_no_name_of_an_input_is_written(command, name, link, capsys, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    np.save("target.npy", np.ones(5, int))
    link(name, "other")
    assert main([*command.split(), "other"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("absent/out.csv", "there is no folder"), (".", "it is a folder")]
)
def test_the_destination_is_checked_before_the_log_is_read(name, message, capsys):
    assert main(["improve", "absent.csv", "--csv", name]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
@pytest.mark.parametrize("locked", ["out", "out/old.csv"])
def test_permission_is_checked_before_the_log_is_read(locked, capsys):
    os.mkdir("out")
    Path("out/old.csv").touch()
    os.chmod(locked, 0o555)
    assert main(["improve", "absent.csv", "--csv", "out/old.csv"]) == 2
    assert "cannot write out/old.csv" in capsys.readouterr().err


def test_standard_output_gets_the_table_alone_after_what_it_held(capfd):
    print("before")
    assert main([*EVALUATE, "--csv", "/dev/stdout"]) == 0
    out, err = capfd.readouterr()
    assert out.startswith("before\n" + HEADER)
    assert "40 episodes" in err
    assert "40 episodes" not in out


def test_a_pipe_gets_the_table():
    reader, writer = os.pipe()
    assert main([*EVALUATE, "--csv", f"/dev/fd/{writer}"]) == 0
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read().startswith(HEADER)


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "jaxoff", *EVALUATE]
    done = subprocess.run(words, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 141
    assert "BrokenPipe" not in done.stderr


@pytest.mark.parametrize("low", ["-1e3", "-1.5E-3", "-.5", "-2.", "-inf", "-Infinity"])
def test_negative_numbers_are_read(low):
    args = make_parser().parse_args([*EVALUATE, "--reward-range", low, "2e3", "--initial", "-1"])
    assert (args.reward_range, args.initial) == ([float(low), 2000], "-1")


@pytest.mark.parametrize(
    ("members", "shown"),
    [({}, False), ({"isatty": lambda _: True}, True), ({"__module__": "ipykernel.iostream"}, True)],
    ids=["file", "terminal", "notebook"],
)
def test_a_progress_bar_shows_only_where_it_is_watched(members, shown, monkeypatch):
    monkeypatch.setattr(chunks, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream := type("Stream", (io.StringIO,), members)())
    chunks.map_chunks(lambda numbers: numbers, 10, bytes_each=1)
    assert bool(stream.getvalue()) == shown
