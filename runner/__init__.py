"""What only runs the study: folders, options, devices and the terminal. It decides nothing."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def on_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Ctrl-C and SIGTERM call `handler` with their number."""
    signals = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, lambda number, _: handler(number)) for number in signals]
    try:
        yield
    finally:
        for number, old in zip(signals, before, strict=True):
            signal.signal(number, old)


@contextmanager
def starting() -> Iterator[None]:
    """Around a program's imports, which take seconds and cannot be unwound half way."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        print("error: this needs Linux or macOS: on Windows, use WSL", file=sys.stderr)
        raise SystemExit(2) from None

    def leave(number: int) -> None:
        print("Stopped before anything was done.", file=sys.stderr, flush=True)
        os._exit(128 + number)

    with on_signals(leave):
        yield
