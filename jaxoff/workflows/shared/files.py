"""Writes a user's file whole or not at all. A pipe or a device is written to as it is."""

import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

Destination = str | os.PathLike[str]
STDOUT, STDERR = 1, 2


def same_file(first: Destination | int, second: Destination | int) -> bool:
    """Tell whether two names or descriptors lead to one existing file."""
    return os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)


def check_writable(path: Destination) -> None:
    """Raise if `write_whole` could not write here, so that no work is done in vain."""
    if _standard_streams(path):
        return
    if os.path.isdir(path):
        raise ValueError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    if _is_stream(path):
        return
    folder = Path(os.path.realpath(path)).parent
    if not folder.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {folder}")
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"cannot write {path}: no file can be made in {folder} ({error.strerror})"
        raise type(error)(message) from None


def would_replace(path: Destination, data: bytes) -> bool:
    """Tell whether `write_whole` would lose what a file holds."""
    kept = not os.path.isfile(path) or _standard_streams(path)
    return not kept and Path(path).read_bytes() not in (b"", data)


def write_whole(path: Destination, data: bytes) -> None:
    """Write a file, which keeps its mode. A symbolic link stays, and its target is written."""
    check_writable(path)
    streams = _standard_streams(path)
    if streams or _is_stream(path):
        # Opening /dev/stdout anew would empty a file that the shell is appending to.
        sys.stdout.flush()
        with open(os.dup(streams[0]) if streams else path, "wb") as file:
            file.write(data)
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".jaxoff-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _standard_streams(path: Destination) -> list[int]:
    return [stream for stream in (STDOUT, STDERR) if same_file(path, stream)]


def _is_stream(path: Destination) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)
