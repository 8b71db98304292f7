"""Keeps Ctrl-C from being lost.

Python raises KeyboardInterrupt in whatever code is running, and drops it if that is a finaliser or
a garbage-collection callback. JAX has such a callback, and it runs often.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_raised: list[BaseException] = []


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Make sure that Ctrl-C takes effect, at the latest when this block ends."""
    handler, hook = signal.getsignal(signal.SIGINT), sys.unraisablehook
    if not (_in_main_thread() and callable(handler)):
        yield
        return

    def remember(number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            _raised.append(error)
            raise

    def report(dropped: Any) -> None:
        if dropped.exc_value not in _raised:
            hook(dropped)

    try:
        signal.signal(signal.SIGINT, remember)
        sys.unraisablehook = report
        yield
    finally:
        sys.unraisablehook = hook
        signal.signal(signal.SIGINT, handler)
        try:
            stop_if_interrupted()
        finally:
            _raised.clear()


def stop_if_interrupted() -> None:
    """Raise an interrupt that was dropped inside `interruptible`."""
    if _raised and _in_main_thread():
        raise _raised[0]


def _in_main_thread() -> bool:
    """Python gives signals to the main thread alone."""
    return threading.current_thread() is threading.main_thread()
