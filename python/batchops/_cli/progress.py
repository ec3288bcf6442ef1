"""A line that keeps moving while a slow call runs."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Shows the seconds spent, and the share done if the yielded function is told it."""
    start, finished, share_done = time.perf_counter(), threading.Event(), ""
    on_terminal = sys.stderr.isatty()

    def report(share: float) -> None:
        nonlocal share_done
        share_done = f", {share:.0%}"

    def show() -> None:
        while not finished.wait(0.25 if on_terminal else 2):
            line = f"  running {label}: {time.perf_counter() - start:.0f} s{share_done}"
            print(line, end="\r" if on_terminal else "\n", file=sys.stderr, flush=True)
        if on_terminal:
            print("\x1b[K", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show)
    ticker.start()
    try:
        yield report
    finally:
        finished.set()
        ticker.join()
